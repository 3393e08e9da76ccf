"""Sets a run up in the same way for the Trainer, Fabric and `OuterLoop`: first its process groups, then its loop."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.collective.transport import CollectiveTransport
from lightning_diloco.comm.checksums import checksum
from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.topology import Topology
from lightning_diloco.comm.world import cuda_backend_in, join_world
from lightning_diloco.comm.world_defaults import unbind_world
from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.optimizer_checks import check_optimizers
from lightning_diloco.engine.transport import Transport
from lightning_diloco.replica.agreement import require_same
from lightning_diloco.replica.layout import Layout
from lightning_diloco.replica.placement import LocalParameter, align, private_names
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.transport import SiteData, StoreTransport
from lightning_diloco.tuning.tuner import MeasuringTuner
from lightning_diloco.weights.frozen import OptimizedParameters


def connect_ranks(strategy: Any, layout: Layout, topology: Topology, settings: Settings, timeout: timedelta) -> Groups:
    """Connect the ranks that a launcher has started. `strategy` is the Trainer's or Fabric's."""
    on_cuda = strategy.root_device.type == "cuda"
    if settings.outer_backend == "nccl" and not on_cuda:
        raise ValueError('`outer_backend="nccl"` needs CUDA devices. Use "gloo", or `accelerator="gpu"`.')
    environment = strategy.cluster_environment
    os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
    join_world(strategy.global_rank, topology.world_size, timeout, settings.outer_backend)
    inner_backend = cuda_backend_in(strategy.process_group_backend) if on_cuda else "gloo"
    return build_groups(topology, settings, timeout, inner_backend, "settings", layout.summary() | asdict(topology))


def build_groups(
    topology: Topology, settings: Settings, timeout: timedelta, inner_backend: str, what: str, shared: Mapping[str, Any]
) -> Groups:
    """Build the process groups, and check that all ranks have the same `settings` and `shared` values.

    `what` names these values in the error message.
    """
    unbind_world(topology, settings.outer_backend)
    description = settings.job_summary() | dict(shared)
    return Groups(
        topology,
        timeout=timeout,
        inner_backend=inner_backend,
        outer_backend=settings.outer_backend,
        fingerprint=checksum(description),
        explain=partial(require_same, what, description),
    )


def build_loop(
    model: nn.Module,
    parameters: Sequence[LocalParameter],
    optimizers: list[Optimizer],
    groups: Groups,
    settings: Settings,
    store: StoreExchange | None,
    front_end: FrontEnd,
    site_data: SiteData | None = None,
) -> Loop:
    """Build the outer loop and its transport. Every rank must call this.

    The caller then restores the loop's saved state, if there is any, and calls `Loop.join`.
    """

    def build_transport(settings: Settings) -> Transport:
        if store is None:
            return CollectiveTransport(model, parameters, groups, settings)
        return StoreTransport(
            store, model, parameters, optimizers, groups, settings, front_end, site_data or SiteData()
        )

    gather_or_raise(groups.world, lambda: check_optimizers(optimizers, model, [item.parameter for item in parameters]))
    private = private_names(model, front_end.broadcast_buffers)
    align(parameters, [buffer for name, buffer in model.named_buffers() if name not in private], groups)
    tuner = MeasuringTuner(groups, store, build_transport, front_end.steps_left)
    loop = Loop(build_transport(tuner.at_start(settings)), optimizers, groups, front_end.requests, tuner)
    if front_end.gives_all_optimizers:
        loop.weights.train_only(OptimizedParameters(optimizers))
    if not front_end.broadcast_buffers:
        loop.weights.buffers.keep_buffers_private()
    return loop
