"""What one rank puts into a save."""

from typing import Any

from torch import Tensor

from lightning_diloco.checkpoint import optimizers
from lightning_diloco.checkpoint.parts import Piece, box_of
from lightning_diloco.checkpoint.weights import describe_shards, is_hyperparameter_key
from lightning_diloco.comm.placement import Slice, live_state, local
from lightning_diloco.outer import state
from lightning_diloco.trainer import internals_resume
from lightning_diloco.trainer.outer_strategy import OuterStrategy

Part = tuple[dict[str, Any], list[tuple[Piece, Tensor]]]
# Entries of Lightning's checkpoint that go into the .ckpt alone, or into pieces.
_NOT_PER_RANK = ("state_dict", "current_model_state", "optimizer_states")


def take_part(strategy: OuterStrategy, checkpoint: dict[str, Any], progress: dict[str, Any] | None) -> Part:
    """Plain values, and views of live tensors. Without `progress`, only the weights. Collective."""
    engine, position, resumable = strategy.engine, strategy.groups.position, progress is not None
    internals_resume.take_loader_states(checkpoint)
    values: dict[str, Any] = {}
    shared: list[Slice] = []
    own: list[Slice] = []
    # After `fit` the module holds the weights to save, and they may have been changed since.
    if engine is not None and (resumable or not engine.finished):
        values["outer"], slices = state.export(engine, once=True)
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
        for index, (optimizer, saved) in enumerate(
            zip(strategy.optimizers, checkpoint["optimizer_states"], strict=True)
        ):
            plain, slices = optimizers.export(optimizer, saved, strategy.placed)
            values["optimizers"].append(plain)
            own += [part._replace(kind=f"inner/{index}/{part.kind}") for part in slices]
    if strategy.is_sharded and position.replica == 0:
        outer = values.get("outer", {"by_name": {"tracked": {}, "global_buffers": {}}})["by_name"]
        whole = live_state(strategy.module)
        kept = {name: value for name, value in outer["global_buffers"].items() if name in whole}
        values["shards"] = describe_shards(whole | kept, strategy.placed)
        untracked = [item for item in strategy.placed if item.name not in outer["tracked"] and item.holders.rank == 0]
        shared += [Slice("global", item, 0, local(item.parameter).reshape(-1)) for item in untracked]
    pieces = [_piece(part, None) for part in shared] + [_piece(part, position.replica) for part in own]
    return values, [(piece, tensor) for piece, tensor in pieces if piece.count]


def _piece(part: Slice, replica: int | None) -> tuple[Piece, Tensor]:
    parameter, dtype = part.placed.parameter, str(part.values.dtype).removeprefix("torch.")
    shape, box = tuple(parameter.shape), box_of(parameter)
    return Piece(part.kind, replica, part.placed.name, dtype, shape, box, part.start, len(part.values)), part.values
