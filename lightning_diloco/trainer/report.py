"""Reports a run to its user: the layout, each round's metrics, and a summary."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.metrics import RoundMetrics
from lightning_diloco.engine.transport import SyncReport


def batch_size(batch: Any) -> int | None:
    try:
        return extract_batch_size(batch)
    except MisconfigurationException:
        return None


class Report:
    def __init__(self, trainer: Trainer, loop: Loop) -> None:
        self._trainer = trainer
        self._loop = loop
        self._metrics = RoundMetrics(loop)

    def print_layout(self, batch: Any) -> None:
        loop = self._loop
        topology = self._loop.groups.topology
        samples = batch_size(batch)
        per_step = topology.data_size * self._trainer.accumulate_grad_batches
        batch_per_replica = f"{samples * per_step} samples" if samples else f"{per_step} loader batches"
        options = loop.settings.describe()
        rank_zero_info(
            f"DiLoCo: {loop.describe_replicas()} (pipeline {topology.stages} "
            f"x data {topology.data_size} x tensor {topology.tensor_size}), batch per replica "
            f"{batch_per_replica}\nDiLoCo: {options}"
        )
        if loop.transport.replicas > 1:
            rank_zero_info(
                "DiLoCo: unlike under DDP, each replica clips its own gradients, `sync_dist` in a training step covers "
                "one replica, and BatchNorm's statistics are averaged."
            )
        # Start timing only now, so that the wait for the slowest loader's first batch isn't counted against the link.
        self._metrics.start_clocks()

    def add(self, syncs: list[SyncReport]) -> None:
        for metrics in self._metrics.add(syncs):
            self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
            for logger in self._trainer.loggers:
                logger.log_metrics(metrics, step=self._trainer.global_step)

    def print_summary(self) -> None:
        rank_zero_info("\n".join(f"DiLoCo: {line}" for line in self._metrics.summary()))
        self._metrics.warn_of_lasting_faults()
