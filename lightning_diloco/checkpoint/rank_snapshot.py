"""What one rank puts into a save."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_diloco.checkpoint import optimizers
from lightning_diloco.checkpoint.rank_files import StoredSlice, shard_bounds
from lightning_diloco.checkpoint.stored_weights import describe_shards, is_hyperparameter_key
from lightning_diloco.comm.tensors import local_reals
from lightning_diloco.outer import state
from lightning_diloco.outer.loop import Loop
from lightning_diloco.outer.settings import Settings
from lightning_diloco.replica.placement import StateSlice, live_state, persistent_buffers
from lightning_diloco.replica.replica import Replica

# Entries of Lightning's checkpoint that go into the .ckpt alone, or into pieces.
_NOT_PER_RANK = ("state_dict", "current_model_state", "optimizer_states")


class LiveRun(NamedTuple):
    """What a save is taken from. There is no `loop` before training starts."""

    replica: Replica
    optimizers: Sequence[Optimizer]
    settings: Settings
    loop: Loop | None
    # Gives what the driver of the loop needs to continue exactly.
    progress: Callable[[], dict[str, Any]]
    slurm_job: str | None


class RankSnapshot(NamedTuple):
    """Plain values, and views of live tensors."""

    values: dict[str, Any]
    slices: list[tuple[StoredSlice, Tensor]]


def take_loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    """Lightning's own record of stateful loaders, which is one batch ahead and skips an epoch at the end of one."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", [])


def take_snapshot(run: LiveRun, checkpoint: dict[str, Any], resumable: bool) -> RankSnapshot:
    """Unless `resumable`, only the weights. Collective."""
    replica, loop, position = run.replica, run.loop, run.replica.groups.position
    take_loader_states(checkpoint)
    progress = run.progress() if resumable else {}
    written = progress.pop("written", ())
    values: dict[str, Any] = {}
    shared: list[StateSlice] = []
    own: list[StateSlice] = []
    # After `fit` the module holds the weights to save, and they may have been changed since.
    if loop is not None and (resumable or not loop.finished):
        values["outer"], slices = state.export(loop, once=True)
        slices = [_as_written(part) if part.source.name in written else part for part in slices]
        shared = [
            part for part in slices if part.kind not in state.PER_REPLICA and (resumable or part.kind == "global")
        ]
        own = [part for part in slices if part.kind in state.PER_REPLICA and resumable]
    if resumable:
        values["trainer"] = {
            key: value
            for key, value in checkpoint.items()
            if key not in _NOT_PER_RANK and not is_hyperparameter_key(key)
        }
        values["progress"] = progress
        values["optimizers"] = []
        for index, (optimizer, saved) in enumerate(zip(run.optimizers, checkpoint["optimizer_states"], strict=True)):
            plain, slices = optimizers.export(optimizer, saved, replica.parameters)
            values["optimizers"].append(plain)
            own += [part._replace(kind=f"inner/{index}/{part.kind}") for part in slices]
    if replica.is_sharded and position.replica == 0:
        outer = values.get("outer", {"by_name": {"tracked": {}, "global_buffers": {}}})["by_name"]
        whole, persistent = live_state(replica.model), persistent_buffers(replica.model)
        kept = {name: value for name, value in outer["global_buffers"].items() if name in persistent}
        values["shards"] = describe_shards(whole | kept, replica.parameters)
        untracked = [
            item for item in replica.parameters if item.name not in outer["tracked"] and item.holders.rank == 0
        ]
        shared += [StateSlice("global", item, 0, local_reals(item.parameter).reshape(-1)) for item in untracked]
    pieces = [_stored(part, None) for part in shared] + [_stored(part, position.replica) for part in own]
    return RankSnapshot(values, [(piece, tensor) for piece, tensor in pieces if piece.count])


def _as_written(part: StateSlice) -> StateSlice:
    """What a hook has written over the global weights counts in a save before it does in the loop."""
    if part.kind not in ("global", "local"):
        return part
    values = local_reals(part.source.parameter).reshape(-1)[part.start : part.start + len(part.values)]
    return part._replace(values=values.to(part.values.dtype))


def _stored(part: StateSlice, replica: int | None) -> tuple[StoredSlice, Tensor]:
    parameter, dtype = part.source.parameter, str(part.values.dtype).removeprefix("torch.")
    shape, box = tuple(parameter.shape), shard_bounds(parameter)
    piece = StoredSlice(part.kind, replica, part.source.name, dtype, shape, box, part.start, len(part.values))
    return piece, part.values
