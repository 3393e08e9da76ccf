"""Where torch falls back on the default process group, which spans replicas."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _random as dtensor_random

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.topology import Topology
from lightning_diloco.comm.world import warn_on_first_rank, world
from lightning_diloco.patches import Patch


def crosses_replicas(group: Any, groups: Groups) -> bool:
    """None stands for the world, as everywhere in torch."""
    return not set(_ranks_of(group)) <= set(groups.replica.ranks)


def group_in_replica(group: Any, groups: Groups, user: str) -> Any:
    """The group that `user` should have in place of `group`: the replica's data ranks where DDP would take all.

    Also where those are all, because the default group has the backend that is meant for the slow link.
    """
    if len(_ranks_of(group)) == groups.world.size:
        return groups.data.group
    if crosses_replicas(group, groups):
        raise ValueError(
            f"{user} has a process group of the ranks {_ranks_of(group)}, but this replica's are "
            f"{list(groups.replica.ranks)}, so every step would cross the slow link. Leave its group at None."
        )
    return group


def _ranks_of(group: Any) -> list[int]:
    return list(range(world()[1])) if group is None else dist.get_process_group_ranks(group)


@contextmanager
def hook_state_in_replica(state: Any, groups: Groups) -> Iterator[Any]:
    """Yield the state of a DDP comm hook, with the replica's group in place of the world.

    By torch's convention, such a state is a process group or an object that has one.
    """
    if isinstance(state, PostLocalSGDState):
        raise ValueError(
            "Post-local SGD averages gradients and weights over all ranks, which is the outer step's job. "
            "Remove its `ddp_comm_state` and `ddp_comm_hook`, and set `sync_every` to its period."
        )
    if state is None or isinstance(state, dist.ProcessGroup):
        yield group_in_replica(state, groups, "`ddp_comm_state`")
    elif hasattr(state, "process_group"):
        own = state.process_group
        state.process_group = group_in_replica(own, groups, "`ddp_comm_state`")
        try:
            yield state
        finally:
            state.process_group = own
    else:
        yield state


def start_rng_tracker(mesh: DeviceMesh) -> None:
    """On a GPU, the first random operation on a DTensor would build it, and broadcast its state over the world."""
    if dtensor_random._rng_tracker is None and _has_generator(mesh):
        Patch.DTENSOR_RNG_TRACKER.set(dtensor_random, dtensor_random.OffsetBasedRNGTracker(mesh, run_state_sync=False))


def share_rng_state(mesh: DeviceMesh, tensor_ranks: Context) -> None:
    """In place of that broadcast. Only the tensor ranks need one state, because they draw for the same activations."""
    if _has_generator(mesh):
        device = torch.get_device_module(mesh.device_type)
        device.set_rng_state(tensor_ranks.broadcast_object(device.get_rng_state()))


def _has_generator(mesh: DeviceMesh) -> bool:
    return hasattr(torch.get_device_module(mesh.device_type), "set_rng_state")


def unbind_world(topology: Topology, outer_backend: str) -> None:
    """Call before building groups. With a `device_id`, each would be split off a communicator over the world."""
    default: Any = dist.group.WORLD
    if default is None or default.bound_device_id is None:
        return
    default.bound_device_id = None
    if topology.replicas > 1 and outer_backend == "gloo" and "nccl" in dist.get_backend():
        warn_on_first_rank(
            "The default process group was started with NCCL and a `device_id`, which has opened a communicator across "
            'replicas. DiLoCo leaves it idle. To do without it, start that group with "gloo": under Fabric, use '
            '`strategy="diloco"`. Inside a replica NCCL is used either way.'
        )
