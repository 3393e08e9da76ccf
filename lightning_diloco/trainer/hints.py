"""Adds the cause and the remedy to errors that a script meets only under DiLoCo."""

_GATHERED_IN_REPLICA = (
    "Under DiLoCo, `self.all_gather` in a training step covers one replica and not all ranks. If this error comes from "
    "an index or from targets that are offset by `global_rank`, offset them by `self.global_rank % len(gathered)`."
)
_STACKED_OVER_GLOO = (
    "Under DiLoCo the default process group is Gloo's, whose `all_gather_into_tensor` takes no stacked output. Pass "
    '`output.flatten(0, 1)`, or the replica\'s own group, `self.device_mesh.get_group("data_parallel")`.'
)


def add_hint(error: BaseException, has_gathered_in_replica: bool) -> None:
    if not error.args or not isinstance(message := error.args[0], str):
        return
    # On a GPU, an index that is out of range shows as a device-side assertion.
    if has_gathered_in_replica and (isinstance(error, IndexError) or "assert" in message or "out of bounds" in message):
        error.args = (f"{message}\n{_GATHERED_IN_REPLICA}", *error.args[1:])
    elif "ProcessGroupGloo::allgather" in message:
        error.args = (f"{message}\n{_STACKED_OVER_GLOO}", *error.args[1:])
