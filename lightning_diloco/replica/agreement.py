"""Checks that replicas train the same model in the same way."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_diloco.comm.checksums import checksum
from lightning_diloco.comm.context import RankSet
from lightning_diloco.comm.tensors import is_dtensor
from lightning_diloco.replica.placement import private_names, shared_buffers


def describe_model(model: nn.Module, broadcasts_buffers: bool = True) -> dict[str, str]:
    """Describe each shared parameter and persistent buffer. Raise for tensors that can't be copied between ranks."""
    private = private_names(model, broadcasts_buffers)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in private:
            continue
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} belongs to a lazy module and has no shape yet, so the replicas can't be given equal weights. "
                "Run one batch through the model first, under a Trainer in `setup`."
            )
        if tensor.layout != torch.strided:
            raise ValueError(
                f"{name} is sparse, and only dense tensors can be synced. Keep it as a plain attribute if it never "
                "changes, or register its indices and values."
            )
        if tensor.is_complex() and is_dtensor(tensor):
            raise ValueError(f"{name} is complex and sharded. Leave it unsharded, or store it as real numbers.")
    description = {
        f"parameter {name}": f"{tuple(value.shape)} {value.dtype}{'' if value.requires_grad else ', frozen'}"
        for name, value in model.named_parameters()
        if name not in private
    }
    buffers = shared_buffers(model, broadcasts_buffers)
    return description | {f"buffer {name}": f"{tuple(value.shape)} {value.dtype}" for name, value in buffers.items()}


def differences(first: Mapping[str, Any], second: Mapping[str, Any], labels: Sequence[str], most: int = 5) -> str:
    """Describe the first few entries that differ, or return an empty string if none do."""
    keys = [key for key in {**first, **second} if first.get(key, "missing") != second.get(key, "missing")]
    lines = [
        f"{key} is {first.get(key, 'missing')} {labels[0]} but {second.get(key, 'missing')} {labels[1]}"
        for key in keys[:most]
    ]
    if len(keys) > most:
        lines.append(f"and {len(keys) - most} more")
    return "; ".join(lines)


def require_same(what: str, description: Mapping[str, Any], world: RankSet, kind: int = 0) -> None:
    """Raise on every rank unless all ranks of one `kind` (a pipeline stage) give the same description."""
    checksums = set(world.gather_objects((kind, checksum(description))))
    if len(checksums) == len(dict(checksums)):
        return
    first_by_kind: dict[int, tuple[int, Mapping[str, Any]]] = {}
    for rank, (rank_kind, rank_description) in enumerate(world.gather_objects((kind, description))):
        first_rank, first = first_by_kind.setdefault(rank_kind, (rank, rank_description))
        if report := differences(first, rank_description, (f"on rank {first_rank}", f"on rank {rank}")):
            raise ValueError(f"The ranks' {what} differ: {report}. Start every rank with the same code and options.")
