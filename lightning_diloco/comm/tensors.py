"""Helpers for tensors and modules that may be sharded or wrapped: DTensors, FSDP2 and DDP."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

# Reads the counter of a tensor's in-place writes. Mapped over many tensors, it makes no Python call.
version_of = attrgetter("_version")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of `tensor`. The result is detached from autograd and shares the tensor's memory."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def local_reals(tensor: Tensor) -> Tensor:
    """Like `local`, but view each complex value as two real values in a new last dimension."""
    return torch.view_as_real(local(tensor)) if tensor.is_complex() else local(tensor)


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def whole(tensor: Tensor) -> Tensor:
    """Return the full tensor. This is a collective if `tensor` is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def describe_sharding(tensor: Tensor) -> str:
    if not isinstance(tensor, DTensor):
        return "not sharded"
    return f"sharded as {tensor.placements} over {tensor.device_mesh.mesh_dim_names}"


def redistribute_gradient(parameter: Tensor) -> None:
    """Give the gradient its parameter's placements. Sequence parallelism, for example, leaves partial sums."""
    gradient = parameter.grad
    if isinstance(parameter, DTensor) and isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(placements=parameter.placements)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    copier(targets, sources)()


def copier(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
    """Return a function that copies each source to its target, in few kernels.

    There is one call for each dtype, because on CUDA older releases of torch take all tensors for the first one's.
    """
    by_dtypes: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        same_targets, same_sources = by_dtypes.setdefault((target.dtype, source.dtype), ([], []))
        same_targets.append(target)
        same_sources.append(source)

    def copy() -> None:
        for same_targets, same_sources in by_dtypes.values():
            torch._foreach_copy_(same_targets, same_sources)

    return copy


def buffer_dicts(model: nn.Module) -> list[dict[str, Any]]:
    """Return the dicts in which the modules keep their buffers. Reading those is far quicker than `named_buffers`."""
    return [module._buffers for module in model.modules()]


def as_bytes(tensor: Tensor) -> memoryview:
    return local(tensor).cpu().contiguous().view(-1).view(torch.uint8).numpy().data


@contextmanager
def flat_views(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield a writable 1-D view of each tensor's local part, in logical order.

    A part that is not contiguous, such as a channels-last weight, is copied, and is written back on exit.
    """
    parts = [local(tensor) for tensor in tensors]
    views = [part.contiguous().view(-1) for part in parts]
    yield views
    for part, view in zip(parts, views, strict=True):
        if not part.is_contiguous():
            part.copy_(view.view(part.shape))


def mesh_ranks(tensor: Tensor) -> dict[Any, tuple[int, ...]]:
    """Return the ranks along each dimension of a DTensor's mesh, or an empty dict for a plain tensor."""
    if not isinstance(tensor, DTensor):
        return {}
    mesh = tensor.device_mesh
    dimensions = mesh.mesh_dim_names or range(mesh.ndim)
    return {dimension: tuple(get_process_group_ranks(mesh.get_group(dimension))) for dimension in dimensions}


def process_groups_of(model: nn.Module) -> set[ProcessGroup]:
    """Return the groups that the model's DTensors are sharded over, or that its modules hold in attributes."""
    held = [value for module in model.modules() for value in vars(module).values()]
    held += [tensor.device_mesh for tensor in (*model.parameters(), *model.buffers()) if isinstance(tensor, DTensor)]
    mesh_groups = {group for mesh in held if isinstance(mesh, DeviceMesh) for group in mesh.get_all_groups()}
    return mesh_groups | {group for group in held if isinstance(group, ProcessGroup)}


def sharded_dimensions(tensor: Tensor) -> set[str]:
    if not isinstance(tensor, DTensor):
        return set()
    names = tensor.device_mesh.mesh_dim_names or ()
    return {name for name, placement in zip(names, tensor.placements, strict=True) if not placement.is_replicate()}


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are bit-equal. Unlike in `torch.equal`, a NaN equals itself."""
    if first is second or (first.shape, first.dtype) != (second.shape, second.dtype):
        return first is second
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (first, second)))


def reshard(model: nn.Module) -> None:
    """Free FSDP2's gathered parameters. While they exist, they hide the shards and miss any write to the shards."""
    for module in fsdp_modules(model):
        module.reshard()


def fsdp_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def is_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is a DDP or FSDP1 wrapper, whose process group was fixed when it was built."""
    return isinstance(module, nn.parallel.DistributedDataParallel | FullyShardedDataParallel)


def ddp_ranks(model: nn.Module) -> set[int]:
    """Return the ranks over which the DDP or FSDP1 wrappers in `model` average gradients."""
    wrappers: list[Any] = [module for module in model.modules() if is_wrapper(module)]
    return {rank for wrapper in wrappers for rank in get_process_group_ranks(wrapper.process_group)}


def register_forward_methods(model: nn.Module, methods: Iterable[str]) -> None:
    """Make these methods gather the parameters as `forward` does, if `model` itself is under FSDP2."""
    for name in methods:
        if isinstance(model, FSDPModule) and name not in vars(model):
            register_fsdp_forward_method(model, name)
