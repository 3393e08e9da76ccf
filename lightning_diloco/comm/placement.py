"""Which ranks of a replica hold which part of each parameter."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import get_process_group_ranks
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import MESH_AXES, Groups, together
from lightning_diloco.comm.topology import Axis

T = TypeVar("T")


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
    # Those of the holders that have this rank's data rank.
    twins: Context


class Slice(NamedTuple):
    """Flat `values` of some `kind` that belong to a parameter's local part, from position `start` on."""

    kind: str
    placed: Placed
    start: int
    values: Tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, outside autograd and sharing its memory."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`. Collective if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def describe_sharding(tensor: Tensor) -> str:
    if not isinstance(tensor, DTensor):
        return "not sharded"
    return f"sharded as {tensor.placements} over {tensor.device_mesh.mesh_dim_names}"


def settle_gradient(parameter: Tensor) -> None:
    """Lay the gradient out like its parameter. Sequence parallelism, for one, leaves partial sums."""
    gradient = parameter.grad
    if isinstance(parameter, DTensor) and isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(placements=parameter.placements)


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
    transient = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in module._non_persistent_buffers_set
    }
    return {name: buffer for name, buffer in model.named_buffers() if name not in transient}


def live_state(model: nn.Module) -> dict[str, Any]:
    """A `state_dict` of the model's own tensors, whatever its overrides and hooks would filter, copy or cast."""
    live = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return {key: live.get(key, value) for key, value in nn.Module.state_dict(model, keep_vars=True).items()}


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, true of a NaN and itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (first, second)))


def reshard(model: nn.Module) -> None:
    """Drop FSDP2's gathered copies, which hide the shards and ignore writes to them."""
    for module in fsdp_modules(model):
        module.reshard()


def fsdp_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def ddp_ranks(model: nn.Module) -> set[int]:
    """The ranks that a DDP wrapper in `model` averages over."""
    wrappers = [module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
    return {rank for wrapper in wrappers for rank in get_process_group_ranks(wrapper.process_group)}


def gather_around(model: nn.Module, methods: Iterable[str]) -> None:
    """If `model` itself is under FSDP2, let these methods see whole parameters, as its `forward` does."""
    for name in methods:
        if isinstance(model, FSDPModule) and name not in vars(model):
            register_fsdp_forward_method(model, name)


def by_context(items: Iterable[tuple[Context, str, T]]) -> list[tuple[Context, list[T]]]:
    """Group (context, name, value) by context, in an order that stages which share parameters agree on."""
    grouped: dict[Context, list[T]] = {}
    for context, _, value in sorted(items, key=lambda item: (item[0].ranks, item[1])):
        grouped.setdefault(context, []).append(value)
    return list(grouped.items())


def place_parameters(model: nn.Module, groups: Groups, ties: Sequence[Tie] = ()) -> list[Placed]:
    """Describe the parameters on this rank, each once. Collective over the world."""
    reshard(model)
    together(groups.world, lambda: _check_meshes(model, groups))
    together(groups.world, lambda: _check_no_aliases(model))
    tie_of = {name: tie for tie in ties for name in tie.names}
    found = {}
    for name, parameter in model.named_parameters():
        tie = tie_of.get(name, Tie((name,), (groups.position.stage,)))
        found[tie.names[0]] = (parameter, (tie.stages, _replicated_along(parameter)))
    needed = groups.world.gather_objects({key for _, key in found.values()})
    contexts = {
        (stages, axes): [groups.along("stage", *some, stages=stages) for some in (axes, set(axes) - {"data"})]
        for stages, axes in sorted(set().union(*needed))
    }
    return [Placed(name, parameter, *contexts[key]) for name, (parameter, key) in found.items()]


def align(placed: Sequence[Placed], buffers: Sequence[Tensor], groups: Groups) -> None:
    """Give every rank the first replica's values. Tensors that already agree don't travel."""
    for holders, parameters in by_context((item.holders, item.name, item.parameter) for item in placed):
        _copy_from_first(parameters, holders)
    _copy_from_first(buffers, groups.data)
    _copy_from_first([*(item.parameter for item in placed), *buffers], groups.peers)


def _copy_from_first(tensors: Sequence[Tensor], context: Context) -> None:
    if context.size > 1:
        marks = context.gather_objects([(tuple(tensor.shape), zlib.crc32(as_bytes(tensor))) for tensor in tensors])
        for tensor, *its_marks in zip(tensors, *marks, strict=True):
            # Only caches can differ in shape, and those are each rank's own business.
            if len(set(its_marks)) > 1 and len({shape for shape, _ in its_marks}) == 1:
                context.broadcast(local(tensor)).wait()


def _check_meshes(model: nn.Module, groups: Groups) -> None:
    expected = {name: groups.along(axis).ranks for name, axis in MESH_AXES.items()}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            dimensions = mesh.mesh_dim_names or range(mesh.ndim)
            found = {each: tuple(get_process_group_ranks(mesh.get_group(each))) for each in dimensions}
            if not found.items() <= expected.items():
                raise ValueError(
                    f"Parameter {name} is sharded over the ranks {found}, but this replica's are {expected}. Shard "
                    'over `self.device_mesh`, as in `fully_shard(module, mesh=self.device_mesh["data_parallel"])`.'
                )


def _check_no_aliases(model: nn.Module) -> None:
    parts = [(name, local(parameter)) for name, parameter in model.named_parameters()]
    ranges = sorted(
        (str(p.device), p.data_ptr(), p.nbytes if p.is_contiguous() else 1, n) for n, p in parts if p.numel()
    )
    for (device, start, size, name), (other_device, other_start, _, other) in pairwise(ranges):
        if device == other_device and other_start < start + size:
            raise ValueError(
                f"Parameters {name} and {other} share memory, so the outer step would move it twice. "
                "Tie them as one parameter, with `a.weight = b.weight` and not through `.data`."
            )


def _replicated_along(parameter: Tensor) -> tuple[Axis, ...]:
    sharded = set()
    if isinstance(parameter, DTensor):
        names = parameter.device_mesh.mesh_dim_names or ()
        sharded = {name for name, how in zip(names, parameter.placements, strict=True) if not how.is_replicate()}
    return tuple(axis for name, axis in MESH_AXES.items() if name not in sharded)
