"""Access to the private parts of Lightning's own callbacks."""

from typing import Any
from weakref import proxy

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer, WeightAveraging
from torch import nn
from typing_extensions import override

from lightning_diloco.trainer.namespaces import AnyModelCheckpoint


class QueueingCheckpoint(AnyModelCheckpoint):
    """A ModelCheckpoint that queues its saves and removals, so that several files can share one snapshot."""

    queued_saves: list[str]
    queued_removals: list[str]

    @override
    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self.queued_saves.append(filepath)
        self._last_global_step_saved = trainer.global_step
        self._last_checkpoint_saved = filepath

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
    """Tell the loggers of a save. Call it only once the save is committed, because a logger may read the file."""
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.after_save_checkpoint(proxy(callback))


def mark_step_saved(callback: ModelCheckpoint, global_step: int) -> None:
    """Tell the callback that `global_step` is saved already.

    Lightning doesn't restore this on a resume, and would save again in the middle of the next accumulation.
    """
    callback._last_global_step_saved = global_step


def checks_every_step(timer: Timer) -> bool:
    return timer._interval == "step" and timer._duration is not None


def saves_by_clock(callback: ModelCheckpoint) -> bool:
    return callback._train_time_interval is not None


def average_model(callback: WeightAveraging) -> Any:
    return callback._average_model


def average_missed_steps(callback: WeightAveraging, module: nn.Module, global_step: int) -> None:
    """Update the weight average once for each step since its last update, so that its decay still counts in steps."""
    for step in range(callback._latest_update_step, global_step):
        if callback.should_update(step_idx=step):
            average_model(callback).update_parameters(module)
    callback._latest_update_step = global_step
