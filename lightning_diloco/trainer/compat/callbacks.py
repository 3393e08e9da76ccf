"""The private parts of Lightning's own callbacks."""

from typing import Any
from weakref import proxy

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer, WeightAveraging
from torch import nn
from typing_extensions import override

from lightning_diloco.trainer.namespaces import AnyModelCheckpoint


class QueueingCheckpoint(AnyModelCheckpoint):
    """ModelCheckpoint that queues its saves and removals, so that one snapshot can serve several files."""

    queued_saves: list[str]
    queued_removals: list[str]

    @override
    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self.queued_saves.append(filepath)
        self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, filepath

    @override
    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self.queued_removals.append(filepath)

    def queue(self, trainer: Trainer, ranked: bool) -> None:
        """Queue last.ckpt and, if `ranked`, a file that competes for `save_top_k`."""
        candidates = self._monitor_candidates(trainer)
        if ranked:
            self._save_topk_checkpoint(trainer, candidates)
        self._save_last_checkpoint(trainer, candidates)


def announce_save(trainer: Trainer, callback: ModelCheckpoint) -> None:
    """Loggers may read the file, so they hear of a background save only once it is committed."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.after_save_checkpoint(proxy(callback))


def mark_step_saved(callback: ModelCheckpoint, global_step: int) -> None:
    """Lightning doesn't restore this, and would save again in the middle of the next accumulation."""
    callback._last_global_step_saved = global_step


def checks_every_step(timer: Timer) -> bool:
    return timer._interval == "step" and timer._duration is not None


def saves_by_clock(callback: ModelCheckpoint) -> bool:
    return callback._train_time_interval is not None


def average_model(callback: WeightAveraging) -> Any:
    return callback._average_model


def average_missed_steps(callback: WeightAveraging, module: nn.Module, global_step: int) -> None:
    """Update once for each step since the last update, so that the decay still counts in steps."""
    for step in range(callback._latest_update_step, global_step):
        if callback.should_update(step_idx=step):
            average_model(callback).update_parameters(module)
    callback._latest_update_step = global_step
