"""Collects what one rank puts into a save."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.checkpoint import optimizers
from lightning_diloco.checkpoint.ordinary import settled_loops
from lightning_diloco.checkpoint.rank_files import StoredSlice
from lightning_diloco.checkpoint.repeats import leave_out_repeated_buffers
from lightning_diloco.checkpoint.stored_weights import describe_shards
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import local_reals
from lightning_diloco.engine import state
from lightning_diloco.engine.loop import Loop
from lightning_diloco.replica.placement import StateSlice, live_state, persistent_buffers
from lightning_diloco.replica.replica import Replica


class SaveContents(NamedTuple):
    """Everything that a front end passes to `Saver.save`."""

    step: int
    # What goes into the .ckpt, apart from the optimizers' states.
    main: dict[str, Any]
    settings: Settings
    # None while no model is set up to train.
    replica: Replica | None
    # None before training starts.
    loop: Loop | None
    optimizers: Sequence[Optimizer]
    # A `state_dict` for each of `optimizers`, or None in a save of the weights alone.
    optimizer_states: list[dict[str, Any]] | None
    # This rank's own values for some entries of `main`. A resume gives these values back to the same rank.
    own_entries: dict[str, Any]
    # Returns any other state that the front end needs to continue exactly. It may run the user's code.
    progress: Callable[[], dict[str, Any]]
    slurm_job: str | None = None
    experiment: str | None = None
    # What `inspect` shows beside the step.
    figures: Mapping[str, float] = MappingProxyType({})
    # Whether `main` is a Trainer's checkpoint. Fabric's has the user's own keys, the optimizers among them.
    is_trainers: bool = True

    @property
    def is_resumable(self) -> bool:
        return self.optimizer_states is not None and self.loop is not None

    @property
    def is_sharded(self) -> bool:
        """Whether the weights must be put together from the ranks' files. Fabric gathers them into `main`."""
        return self.replica is not None and self.replica.is_sharded and self.is_trainers

    @property
    def has_whole_optimizers(self) -> bool:
        return self.replica is None or not (self.replica.splits_optimizer or self.replica.is_sharded)

    def checkpoint(self, progress: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the entries of the .ckpt. `progress` is the result of the function of that name, if it was called."""
        main = {key: value for key, value in self.main.items() if not (self.is_sharded and key == "state_dict")}
        if self.is_trainers and self.optimizer_states is not None and self.has_whole_optimizers:
            main["optimizer_states"] = self.optimizer_states
            if progress:
                main["loops"] = settled_loops(main["loops"], progress)
        return main


class RankSnapshot(NamedTuple):
    """One rank's part of a save: plain values, and views of live tensors that have not been copied yet."""

    values: dict[str, Any]
    slices: list[tuple[StoredSlice, Tensor]]


def take_snapshot(contents: SaveContents, replica: Replica, progress: dict[str, Any]) -> RankSnapshot:
    """Collect this rank's part of a save. Collective. A save that can't be resumed holds only the weights."""
    loop = contents.loop
    position = replica.groups.position
    world = replica.groups.world
    resumable = contents.is_resumable
    written = progress.pop("written", ())
    values: dict[str, Any] = {}
    shared: list[StateSlice] = []
    per_replica: list[StateSlice] = []
    # After `fit`, a save of the weights alone takes them from the module, because they may have been changed since.
    if loop is not None and (resumable or not loop.finished):
        values["outer"], slices = state.export(loop, once=True)
        slices = _without_repeats(slices, contents, loop)
        slices = [_as_written(part) if part.source.name in written else part for part in slices]
        shared = [
            part for part in slices if part.kind not in state.PER_REPLICA and (resumable or part.kind == "global")
        ]
        per_replica = [part for part in slices if part.kind in state.PER_REPLICA and resumable]
    if resumable:
        values["trainer"] = contents.own_entries
        values["progress"] = progress
        values["optimizers"] = []
        with_states = zip(contents.optimizers, contents.optimizer_states or (), strict=True)
        for index, (optimizer, saved) in enumerate(with_states):
            is_in_ckpt = contents.has_whole_optimizers and position.replica == 0
            plain, slices = optimizers.export(optimizer, saved, replica.parameters, is_in_ckpt)
            values["optimizers"].append(plain)
            per_replica += [part._replace(kind=f"inner/{index}/{part.kind}") for part in slices]
    if contents.is_sharded and position.replica == 0:
        outer = values.get("outer", {"by_name": {"tracked": {}, "global_buffers": {}}})["by_name"]
        whole = live_state(replica.model)
        persistent = persistent_buffers(replica.model)
        kept = {name: value for name, value in outer["global_buffers"].items() if name in persistent}
        values["shards"] = describe_shards(whole | kept, replica.parameters)
        untracked = [
            item for item in replica.parameters if item.name not in outer["tracked"] and item.holders.rank == 0
        ]
        shared += [StateSlice("global", item, 0, local_reals(item.parameter).reshape(-1)) for item in untracked]
    if "outer" in values:
        leave_out_repeated_buffers(values["outer"]["by_name"], contents.checkpoint().get("state_dict", {}), world)
    pieces = [_stored(part, None) for part in shared] + [_stored(part, position.replica) for part in per_replica]
    return RankSnapshot(values, [(piece, tensor) for piece, tensor in pieces if piece.count])


def _without_repeats(slices: list[StateSlice], contents: SaveContents, loop: Loop) -> list[StateSlice]:
    """Leave out local weights that equal `G`, and give `G` to the replica that writes the .ckpt.

    That replica's first rank can then leave out what the .ckpt holds. Collective over the replica.
    """
    whole = state.global_slices(loop)
    if min(loop.synced_at) == loop.steps:
        own = [part.values for part in slices if part.kind == "local"]
        pairs = zip(own, (part.values for part in whole), strict=False)
        if all(loop.groups.replica.gather_objects(all(torch.equal(x, g.to(x)) for x, g in pairs))):
            slices = [part for part in slices if part.kind != "local"]
    if contents.is_sharded:
        return slices
    return [part for part in slices if part.kind != "global"] + (whole if loop.weights.is_first_replica else [])


def _as_written(part: StateSlice) -> StateSlice:
    """Return `part` with the values that a hook has written into the parameter.

    A save must hold these values, although the loop has not adopted them as the global weights yet.
    """
    if part.kind not in ("global", "local"):
        return part
    values = local_reals(part.source.parameter).reshape(-1)[part.start : part.start + len(part.values)]
    return part._replace(values=values.to(part.values.dtype))


def _stored(part: StateSlice, replica: int | None) -> tuple[StoredSlice, Tensor]:
    parameter = part.source.parameter
    dtype = str(part.values.dtype).removeprefix("torch.")
    shape = tuple(parameter.shape)
    box = Shard.of(parameter)
    piece = StoredSlice(part.kind, replica, part.source.name, dtype, shape, box, part.start, len(part.values))
    return piece, part.values
