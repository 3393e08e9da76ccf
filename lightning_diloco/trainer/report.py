"""Reports a run to its user: the layout, each round's metrics, and a summary."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.metrics import RoundMetrics
from lightning_diloco.engine.transport import SyncReport
from lightning_diloco.names import counted
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.lockstep import planned_steps_left
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type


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
        topology = loop.groups.topology
        sizes = {"pipeline": topology.stages, "data": topology.data_size, "tensor": topology.tensor_size}
        is_split = topology.data_size < topology.ranks_per_replica
        layout = f" ({' x '.join(f'{axis} {size}' for axis, size in sizes.items() if size > 1)})" * is_split
        samples = batch_size(batch)
        per_step = topology.data_size * self._trainer.accumulate_grad_batches
        step = counted(samples * per_step, "sample") if samples else f"{per_step} of its loader's batches"
        start = f"{loop.describe_replicas()}{layout}, {loop.settings.describe()}. A replica's step has {step}."
        self._log(f"DiLoCo: {start}{self._differences_from_ddp()}")
        # Start timing only now, so that the wait for the slowest loader's first batch isn't counted against the link.
        self._metrics.start_clocks()

    def _differences_from_ddp(self) -> str:
        """Return a sentence on the differences that concern this run, if any do."""
        modules = self._trainer.lightning_module.modules()
        applies = {
            "each replica clips its own gradients": self._trainer.gradient_clip_val,
            "BatchNorm's statistics are averaged": any(getattr(m, "track_running_stats", False) for m in modules),
        }
        found = " and ".join(difference for difference, holds in applies.items() if holds)
        return f" Unlike under DDP, {found}." if found and self._loop.transport.replicas > 1 else ""

    def add(self, syncs: list[SyncReport]) -> None:
        for metrics in self._metrics.add(syncs):
            self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
            for logger in self._trainer.loggers:
                logger.log_metrics(metrics, step=self._trainer.global_step)

    def note_validation(self) -> None:
        scores = trainer_state.fresh_metrics(self._trainer)
        losses = sorted((name for name in scores if "loss" in name.lower() and scores[name].numel() == 1), key=len)
        if losses:
            self._loop.note_validation(float(scores[losses[0]]))

    def figures(self) -> dict[str, float]:
        """Return what `inspect` shows of a save: the latest validation, and an estimate of the time left."""
        loop = self._loop
        # With dealt epochs, only the run's store knows how much is left.
        steps = None if loop.transport.is_site and self._trainer.max_steps < 0 else planned_steps_left(self._trainer)
        found = {
            "validation_loss": loop.counters.figures.get("validation_loss"),
            "validation_step": loop.counters.figures.get("validation_step"),
            "seconds_left": None if steps is None else self._metrics.seconds_for(steps),
        }
        return {name: value for name, value in found.items() if value is not None and math.isfinite(value)}

    def print_summary(self) -> None:
        self._log(self._metrics.summary())
        self._metrics.warn_of_lasting_faults()

    def _log(self, line: str) -> None:
        # tqdm leaves the cursor at the end of its bar.
        rank_zero_info(f"\n{line}" if callbacks_of_type(self._trainer, TQDMProgressBar) else line)
