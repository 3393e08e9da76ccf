"""Turns a save into an ordinary Lightning checkpoint, which any strategy can resume from."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_diloco.checkpoint.catalog import KEY
from lightning_diloco.checkpoint.ordinary import is_finite, settled_loops
from lightning_diloco.checkpoint.rank_files import RankFiles
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import is_dtensor
from lightning_diloco.comm.topology import Topology
from lightning_diloco.migrations import parameter_order

# An optimizer's state, by parameter name and key.
NamedState = dict[str, dict[str, Any]]


def as_ordinary(checkpoint: Mapping[str, Any], parts: RankFiles, topology: Topology, url: str) -> dict[str, Any]:
    """Return an ordinary checkpoint for a save.

    `checkpoint` is the save's .ckpt, including its `state_dict`.
    """
    first = parts.values(0)
    ordinary = {key: value for key, value in checkpoint.items() if key != KEY}
    ordinary["optimizer_states"] = [
        _optimizer_state(saved, _first_sound_state(parts, topology, index), topology, url)
        for index, saved in enumerate(first["optimizers"])
    ]
    # Drop the state of `DiLoCoCheckpoint`, because it lists the files of the old run.
    ordinary["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if ", rounds=" not in key}
    ordinary["loops"] = settled_loops(first["trainer"]["loops"], first["progress"])
    ordinary["epoch"] = ordinary["loops"]["fit_loop"]["epoch_progress"]["current"]["completed"]
    return ordinary


def _first_sound_state(parts: RankFiles, topology: Topology, index: int) -> NamedState:
    """Return the optimizer state of the first replica whose state is finite and not empty.

    The replicas' states aren't averaged, because a mean is not a valid state for every optimizer.
    A replica that has diverged holds NaNs until the next sync, and an empty state after it.
    """
    for replica in range(topology.replicas):
        state = _state_of(parts, topology, index, replica)
        if state and is_finite(state):
            return state
    return _state_of(parts, topology, index, 0)


def _state_of(parts: RankFiles, topology: Topology, index: int, replica: int) -> NamedState:
    state: NamedState = {}
    for rank in range(replica * topology.ranks_per_replica, (replica + 1) * topology.ranks_per_replica):
        for name, plain in parts.values(rank)["optimizers"][index]["by_name"].items():
            state.setdefault(name, plain)
    prefix = f"inner/{index}/"
    for kind in (kind for kind in parts.kinds() if kind.startswith(prefix)):
        for name, entry in state.items():
            if piece := parts.describe(kind, replica, name):
                whole = torch.empty(piece.shape, dtype=getattr(torch, piece.dtype))
                entry[kind.removeprefix(prefix)] = whole
                parts.read(kind, replica, name, Shard.whole(piece.shape), 0, whole.view(-1))
    return state


def _optimizer_state(saved: Mapping[str, Any], state: NamedState, topology: Topology, url: str) -> dict[str, Any]:
    """Return the `state_dict` for the optimizer that `configure_optimizers` builds over the unsplit model."""
    if sharded := {key for entry in state.values() for key, value in entry.items() if is_dtensor(value)}:
        raise ValueError(
            f"The optimizer in {url} has sharded state that is not element-wise ({', '.join(sorted(sharded))}), which "
            "can't be put together. Export without --resumable, and start a new optimizer."
        )
    order = parameter_order(saved, list(state), topology.stages)
    if order is None:
        raise ValueError(
            f"{url} doesn't tell in which order its optimizer lists the parameters. If release 0.1.0 saved it, resume "
            "from it, save again and export that. Otherwise export without --resumable."
        )
    names = [name for group in order for name in group]
    positions = iter(range(len(names)))
    groups = [
        # Drop "param_names": under a pipeline they cover only one stage. The optimizer then keeps its own names.
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [next(positions) for _ in group_names]}
        for group, group_names in zip(saved["extras"]["param_groups"], order, strict=True)
    ]
    by_position = {position: state[name] for position, name in enumerate(names) if name in state}
    return saved["extras"] | {"state": by_position, "param_groups": groups}
