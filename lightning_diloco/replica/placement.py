"""Finds which ranks of a replica hold which part of each parameter, and makes their values equal."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from lightning_diloco.comm.checksums import checksum
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import MESH_AXES, Groups, gather_or_raise
from lightning_diloco.comm.tensors import flat_views, local, mesh_ranks, reshard, sharded_dimensions
from lightning_diloco.comm.topology import Axis
from lightning_diloco.comm.work import Work

log = logging.getLogger("lightning_diloco")
T = TypeVar("T")


@dataclass(frozen=True)
class Tie:
    """A parameter that several pipeline stages use: its names in the unsplit model, in order, and those stages."""

    names: tuple[str, ...]
    stages: tuple[int, ...]


@dataclass(eq=False)
class LocalParameter:
    """A parameter on this rank, and the ranks of this replica that hold the same part of it.

    `name` is the parameter's first name in the unsplit model.
    """

    name: str
    parameter: nn.Parameter
    holders: Context
    holders_in_data_rank: Context


class StateSlice(NamedTuple):
    """A flat range of one `kind` of state for a parameter. It begins at `start` in the parameter's local part."""

    kind: str
    source: LocalParameter
    start: int
    values: Tensor


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    transient = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in module._non_persistent_buffers_set
    }
    return {name: buffer for name, buffer in model.named_buffers() if name not in transient}


def private_names(model: nn.Module, broadcasts_buffers: bool = True) -> set[str]:
    """Return the names of the parameters and buffers that DDP would leave to each rank."""
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    return ignored if broadcasts_buffers else ignored | dict(model.named_buffers()).keys()


def shared_buffers(model: nn.Module, broadcasts_buffers: bool) -> dict[str, Tensor]:
    """Return the persistent buffers that all ranks must agree on."""
    private = private_names(model, broadcasts_buffers)
    return {name: buffer for name, buffer in persistent_buffers(model).items() if name not in private}


def live_state(model: nn.Module) -> dict[str, Any]:
    """Return a `state_dict` of the model's own tensors, without the filters, copies and casts of overrides or hooks."""
    live = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return {key: live.get(key, value) for key, value in nn.Module.state_dict(model, keep_vars=True).items()}


def by_context(items: Iterable[tuple[Context, str, T]]) -> list[tuple[Context, list[T]]]:
    """Group (context, name, value) items by context. The order is the same on all stages that share parameters."""
    grouped: dict[Context, list[T]] = {}
    for context, _, value in sorted(items, key=lambda item: (item[0].ranks, item[1])):
        grouped.setdefault(context, []).append(value)
    return list(grouped.items())


def describe_parameters(model: nn.Module, groups: Groups, ties: Sequence[Tie] = ()) -> list[LocalParameter]:
    """Describe the parameters on this rank, each once, without private ones. Collective over the world."""
    reshard(model)
    gather_or_raise(groups.world, lambda: _check_meshes(model, groups))
    gather_or_raise(groups.world, lambda: _check_no_aliases(model))
    tie_of = {name: tie for tie in ties for name in tie.names}
    private = private_names(model)
    found = {}
    for name, parameter in model.named_parameters():
        if name in private:
            continue
        tie = tie_of.get(name, Tie((name,), (groups.position.stage,)))
        found[tie.names[0]] = (parameter, (tie.stages, _replicated_along(parameter)))
    needed = groups.world.gather_objects({key for _, key in found.values()})
    contexts = {
        (stages, axes): [groups.along("stage", *subset, stages=stages) for subset in (axes, set(axes) - {"data"})]
        for stages, axes in sorted(set().union(*needed))
    }
    return [LocalParameter(name, parameter, *contexts[key]) for name, (parameter, key) in found.items()]


def align(local_parameters: Sequence[LocalParameter], buffers: Sequence[Tensor], groups: Groups) -> None:
    """Give every rank the first replica's values. A tensor is sent to each replica once, and only if it differs."""
    held: list[tuple[Context, Sequence[Tensor]]] = [
        *by_context((item.holders, item.name, item.parameter) for item in local_parameters),
        (groups.data, buffers),
    ]
    differing = [
        (holders, tensor) for holders, tensors in held for tensor in _align_holders(tensors, holders, groups.peers)
    ]
    if groups.peers.size > 1:
        own_bytes = sum(local(tensor).nbytes / holders.size for holders, tensor in differing)
        size = sum(groups.replica.gather_objects(own_bytes))
        if size and groups.rank == 0:
            log.warning(
                f"DiLoCo: the replicas start from different weights, so the first sends {size / 1e6:.3g} MB to each of "
                "the others. To skip this, seed all ranks alike before building the model."
            )
    for holders, tensor in differing:
        with flat_views([tensor]) as (flat,):
            shares = flat.tensor_split(holders.size)
            if len(shares[holders.rank]):
                groups.peers.broadcast(shares[holders.rank]).wait()
            Work(*(holders.broadcast(share, rank) for rank, share in enumerate(shares) if len(share))).wait()


def _align_holders(tensors: Sequence[Tensor], holders: Context, peers: Context) -> list[Tensor]:
    """Copy the first holder's values to the others. Return the tensors that still differ between replicas."""
    if holders.size == peers.size == 1:
        return []
    signatures = holders.gather_objects([(tuple(tensor.shape), checksum(tensor)) for tensor in tensors])
    first_signatures = []
    for tensor, *by_holder in zip(tensors, *signatures, strict=True):
        if _must_copy(by_holder):
            holders.broadcast(local(tensor)).wait()
        first_signatures.append(by_holder[0] if len({shape for shape, _ in by_holder}) == 1 else (None, 0))
    by_replica = peers.gather_objects(first_signatures)
    return [tensor for tensor, *by_peer in zip(tensors, *by_replica, strict=True) if _must_copy(by_peer)]


def _must_copy(signatures: Sequence[tuple[object, int]]) -> bool:
    # A signature is a shape and a checksum. Only caches can differ in shape, and each rank keeps its own cache.
    return len(set(signatures)) > 1 and len({shape for shape, _ in signatures}) == 1


def _check_meshes(model: nn.Module, groups: Groups) -> None:
    expected = {name: groups.along(axis).ranks for name, axis in MESH_AXES.items()}
    for name, parameter in model.named_parameters():
        found = mesh_ranks(parameter)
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
    return tuple(axis for name, axis in MESH_AXES.items() if name not in sharded_dimensions(parameter))
