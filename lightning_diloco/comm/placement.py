"""Which ranks of a replica hold which part of each parameter."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.topology import Axis

MESH_AXES: dict[str, Axis] = {"data_parallel": "data", "tensor_parallel": "tensor"}


@dataclass(frozen=True)
class Tie:
    """A parameter that several pipeline stages use: its names in the unsplit model, in order, and those stages."""

    names: tuple[str, ...]
    stages: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Placed:
    """A parameter under its first name in the unsplit model, and the ranks of this replica that hold the same part."""

    name: str
    parameter: nn.Parameter
    holders: Context


class Slice(NamedTuple):
    """Flat `values` of some `kind` that belong to a parameter's local part, from position `start` on."""

    kind: str
    placed: Placed
    start: int
    values: Tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, outside autograd and sharing its memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_offset(tensor: Tensor) -> tuple[int, ...]:
    """Where `local(tensor)` starts in the whole tensor."""
    if isinstance(tensor, DTensor):
        return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])
    return (0,) * tensor.dim()


def as_bytes(tensor: Tensor) -> memoryview:
    return local(tensor).cpu().contiguous().view(-1).view(torch.uint8).numpy().data


@contextmanager
def flat_views(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Writable 1-D views of local parts, in logical order. Strided ones (channels-last) go through a copy."""
    parts = [local(tensor) for tensor in tensors]
    views = [part.contiguous().view(-1) for part in parts]
    yield views
    for part, view in zip(parts, views, strict=True):
        if not part.is_contiguous():
            part.copy_(view.view(part.shape))


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in stored}


def reshard(model: nn.Module) -> None:
    """Drop FSDP2's gathered copies, which hide the shards and ignore writes to them."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def place_parameters(model: nn.Module, groups: Groups, ties: Sequence[Tie] = ()) -> list[Placed]:
    """Describe the parameters on this rank, each once. Collective over the world."""
    reshard(model)
    tie_of = {name: tie for tie in ties for name in tie.names}
    found = {}
    for name, parameter in model.named_parameters():
        tie = tie_of.get(name, Tie((name,), (groups.position.stage,)))
        found[tie.names[0]] = (parameter, (tie.stages, _replicated_along(parameter)))
    needed = groups.world.gather_objects({key for _, key in found.values()})
    holders = {key: groups.along("stage", *key[1], stages=key[0]) for key in sorted(set().union(*needed))}
    return [Placed(name, parameter, holders[key]) for name, (parameter, key) in found.items()]


def align(placed: Sequence[Placed], buffers: Sequence[Tensor], groups: Groups) -> None:
    """Give every rank the first replica's values. Tensors that already agree don't travel."""
    # Stages that share parameters must enter their common contexts in one order.
    for holders in sorted({item.holders for item in placed}, key=lambda context: context.ranks):
        held = sorted((item for item in placed if item.holders is holders), key=lambda item: item.name)
        _copy_from_first([item.parameter for item in held], holders)
    _copy_from_first(buffers, groups.data)
    _copy_from_first([*(item.parameter for item in placed), *buffers], groups.peers)


def _copy_from_first(tensors: Sequence[Tensor], context: Context) -> None:
    if context.size > 1:
        marks = context.gather_objects([(tuple(tensor.shape), zlib.crc32(as_bytes(tensor))) for tensor in tensors])
        for tensor, *its_marks in zip(tensors, *marks, strict=True):
            # Only caches can differ in shape, and those are each rank's own business.
            if len(set(its_marks)) > 1 and len({shape for shape, _ in its_marks}) == 1:
                context.broadcast(local(tensor)).wait()


def _replicated_along(parameter: Tensor) -> tuple[Axis, ...]:
    sharded = set()
    if isinstance(parameter, DTensor):
        names = parameter.device_mesh.mesh_dim_names or ()
        if not names or not set(names) <= set(MESH_AXES):
            raise ValueError(
                f"A parameter is sharded over a mesh with dimensions {names}. Shard over `self.device_mesh`, "
                f"whose dimensions are {tuple(MESH_AXES)}."
            )
        sharded = {name for name, how in zip(names, parameter.placements, strict=True) if not how.is_replicate()}
    return tuple(axis for name, axis in MESH_AXES.items() if name not in sharded)
