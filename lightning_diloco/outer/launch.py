"""Connects the ranks that a launcher has started."""

from datetime import timedelta

import torch

from lightning_diloco.comm.backends import cuda_backend_in
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.leftovers import internal
from lightning_diloco.comm.topology import Topology
from lightning_diloco.comm.world import join_world
from lightning_diloco.comm.world_defaults import unbind_world
from lightning_diloco.outer.settings import Settings
from lightning_diloco.replica.agreement import require_same
from lightning_diloco.replica.layout import Layout


def join_ranks(
    rank: int,
    topology: Topology,
    layout: Layout,
    settings: Settings,
    device: torch.device,
    inner_backend: str | None,
    timeout: timedelta,
) -> Groups:
    """Through MASTER_ADDR and MASTER_PORT."""
    on_cuda, outer_backend = device.type == "cuda", settings.outer_backend
    if outer_backend == "nccl" and not on_cuda:
        raise ValueError('`outer_backend="nccl"` needs CUDA devices. Use "gloo", or `accelerator="gpu"`.')
    join_world(rank, topology.world_size, timeout, outer_backend)
    summary = layout.summary() | settings.of_job()
    require_same("settings", summary, internal(Context(timeout=timeout, cuda_backend="gloo")))
    unbind_world(topology, outer_backend)
    inner = cuda_backend_in(inner_backend) if on_cuda else "gloo"
    return Groups(topology, timeout=timeout, inner_backend=inner, outer_backend=outer_backend)
