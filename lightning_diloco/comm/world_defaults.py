"""Handles the places where torch would use the default process group, which spans all replicas."""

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
    """Return whether `group` has ranks outside this replica. As everywhere in torch, None means the world."""
    return not set(_ranks_of(group)) <= set(groups.replica.ranks)


def group_in_replica(group: Any, groups: Groups, user: str) -> Any:
    """Return the group to use in place of `group`. `user` names the group's owner in the error message.

    A group of all ranks becomes the replica's data ranks. That holds even if these are the same ranks, because the
    default group has the backend that is meant for the slow link. Any other group must lie inside the replica.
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

    By torch's convention, such a state is a process group or an object with a `process_group`.
    """
    if isinstance(state, PostLocalSGDState):
        raise ValueError(
            "Post-local SGD averages gradients and weights over all ranks, which is the outer step's job. "
            "Remove its `ddp_comm_state` and `ddp_comm_hook`, and set `sync_every` to its period."
        )
    if state is None or isinstance(state, dist.ProcessGroup):
        yield group_in_replica(state, groups, "`ddp_comm_state`")
    elif hasattr(state, "process_group"):
        original = state.process_group
        state.process_group = group_in_replica(original, groups, "`ddp_comm_state`")
        try:
            yield state
        finally:
            state.process_group = original
    else:
        yield state


def start_rng_tracker(mesh: DeviceMesh) -> None:
    """Build DTensor's RNG tracker without communication.

    Otherwise the first random operation on a DTensor on a GPU would build it, and broadcast its state over the world.
    """
    if dtensor_random._rng_tracker is None and _has_generator(mesh):
        Patch.DTENSOR_RNG_TRACKER.set(dtensor_random, dtensor_random.OffsetBasedRNGTracker(mesh, run_state_sync=False))


def share_rng_state(mesh: DeviceMesh, tensor_ranks: Context) -> None:
    """Give the tensor ranks the same RNG state, in place of the broadcast that `start_rng_tracker` avoids.

    Only the tensor ranks need the same state, because they draw random numbers for the same activations.
    """
    if _has_generator(mesh):
        device = torch.get_device_module(mesh.device_type)
        device.set_rng_state(tensor_ranks.broadcast_object(device.get_rng_state()))


def _has_generator(mesh: DeviceMesh) -> bool:
    return hasattr(torch.get_device_module(mesh.device_type), "set_rng_state")


def unbind_world(topology: Topology, outer_backend: str) -> None:
    """Remove the default group's `device_id`. Call this before building groups.

    With a `device_id`, torch would split each new group off a communicator that spans the world.
    """
    default: Any = dist.group.WORLD
    if default is None or default.bound_device_id is None:
        return
    default.bound_device_id = None
    if topology.replicas > 1 and outer_backend == "gloo" and "nccl" in dist.get_backend():
        warn_on_first_rank(
            "The default process group was started with NCCL and a `device_id`, which has opened a communicator across "
            'replicas. DiLoCo does not use it. To avoid it, start that group with "gloo": under Fabric, use '
            '`strategy="diloco"`. Inside a replica NCCL is used either way.'
        )
