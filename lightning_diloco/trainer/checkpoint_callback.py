"""A ModelCheckpoint that saves in the background."""

import math
import os
import time
from datetime import timedelta
from functools import partial
from inspect import signature
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_diloco.checkpoint.saver import SaveRequest
from lightning_diloco.checkpoint.storage_waits import on_first_rank
from lightning_diloco.comm.topology import check_count
from lightning_diloco.engine.loop import Loop
from lightning_diloco.mistakes import require_known_options
from lightning_diloco.patches import replaced
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.urls import checked_url, is_remote
from lightning_diloco.trainer.compat.callbacks import QueueingCheckpoint, announce_save
from lightning_diloco.trainer.compat.strategy import OpenDDPStrategy
from lightning_diloco.trainer.compat.trainer_state import fresh_metrics
from lightning_diloco.trainer.namespaces import PUBLIC_MODULE, namespace_of, overrides
from lightning_diloco.trainer.stock_callbacks import is_dry_run

DEFAULT_INTERVAL = timedelta(minutes=10)


def awaits_epoch_end(trainer: Trainer) -> bool:
    """Return whether a save must wait until the module's `on_train_epoch_end` has run.

    That hook often needs values that the epoch's steps collected in memory, so a resumed run must not start with it.
    """
    loop = trainer.strategy.loop  # type: ignore[attr-defined]
    # A replica that has skipped steps can finish at another batch than the rest.
    ends_epoch = trainer.is_last_batch or (loop is not None and loop.finished)
    return ends_epoch and overrides(trainer.lightning_module, "on_train_epoch_end")


class CheckpointMixin(QueueingCheckpoint):
    """Keeps a `last.ckpt` to resume from, and uploads it while training goes on. Takes ModelCheckpoint's options too.

    If no option says when to save, it saves at the first sync after every 10 minutes.
    It always saves when training ends.

    Args:
        dirpath: A folder that all ranks see, or a URL such as "s3://bucket/run". Default: "checkpoints" in the
            Trainer's `default_root_dir`. Unlike a logger's folder, that stays the same when a job is run again.
        every_n_rounds: Save every time this many rounds have passed.
        storage_options: Passed to fsspec, for example `{"endpoint_url": ...}`.
        train_time_interval: Save at the first sync after this much time.
    """

    # True while the ranks are known to be at the same save.
    _has_met = False

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,
        *,
        every_n_rounds: int | None = None,
        storage_options: dict[str, Any] | None = None,
        train_time_interval: timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        known = {*signature(CheckpointMixin).parameters, *signature(ModelCheckpoint).parameters}
        require_known_options("DiLoCoCheckpoint", kwargs, known)
        if every_n_rounds is not None:
            check_count("every_n_rounds", every_n_rounds)
        if not isinstance(train_time_interval, timedelta | None):
            raise ValueError(
                f"`train_time_interval` must be a `datetime.timedelta`, such as `timedelta(minutes=10)`, but is "
                f"{train_time_interval!r}."
            )
        if kwargs.get("save_weights_only") or kwargs.get("save_last") not in (None, True):
            raise ValueError(
                "DiLoCoCheckpoint always keeps a last.ckpt that a run can resume from. "
                "For `save_weights_only`, or another `save_last`, add a ModelCheckpoint beside it."
            )
        stock_trigger = kwargs.get("every_n_train_steps") or kwargs.get("every_n_epochs")
        if sum(trigger is not None for trigger in (every_n_rounds, train_time_interval, stock_trigger or None)) > 1:
            raise ValueError(
                "Give at most one of `every_n_rounds`, `train_time_interval`, `every_n_train_steps` and "
                "`every_n_epochs`. For several triggers, add a callback for each."
            )
        kwargs.update(save_last=True, every_n_epochs=kwargs.get("every_n_epochs") or 0)
        url = checked_url(dirpath) if dirpath else None
        # Don't pass a remote folder to ModelCheckpoint, which would open it without the storage options.
        super().__init__(dirpath=None if url and is_remote(url) else url, **kwargs)
        if url and is_remote(url):
            self.dirpath = url
            self._fs = Folder(url, storage_options).fs
        self.has_default_folder = url is None
        self.every_n_rounds = every_n_rounds
        self.storage_options = storage_options
        self.interval = train_time_interval
        if not stock_trigger and every_n_rounds is None and train_time_interval is None:
            self.interval = DEFAULT_INTERVAL
        self._uses_stock_trigger = bool(stock_trigger)
        self.queued_saves = []
        self.queued_removals = []
        self._saved_at = math.inf
        self._is_overdue = False

    @property
    @override
    def state_key(self) -> str:
        return f"{super().state_key}, rounds={self.every_n_rounds}"

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Skip `ModelCheckpoint.setup`, which lists the folder without the storage options.
        # The strategy checks the folder instead.
        if not isinstance(trainer.strategy, OpenDDPStrategy):
            raise ValueError('DiLoCoCheckpoint needs `strategy="diloco"`. Set that, or use ModelCheckpoint.')
        if (own := namespace_of(self)) != (wanted := namespace_of(trainer)):
            raise TypeError(
                f"This DiLoCoCheckpoint is for {own}, so a Trainer from {wanted} doesn't take it for a checkpoint "
                f"callback. Use `{PUBLIC_MODULE[wanted]}.DiLoCoCheckpoint`."
            )

    @override
    def file_exists(self, filepath: Any, trainer: Trainer) -> bool:
        strategy: Any = trainer.strategy
        if not self._has_met:
            strategy.meet("a save")
        strategy.saver.wait()
        folder, name = strategy.saver.folder(os.fspath(filepath), self.storage_options)
        return on_first_rank(strategy.groups.world, lambda: name in folder.entries(), f"list {folder.url()}")

    def begin(self, steps: int) -> None:
        """Reset the triggers when training starts. `steps` is the outer loop's step count at that point."""
        self._steps_checked = steps
        self._saved_at = time.monotonic()
        self._is_overdue = False
        # The `global_step` of the last save, if that save was made after the loop had finished.
        self._final_save_step: int | None = None

    def is_due(self) -> bool:
        seconds = math.inf if self.interval is None else self.interval.total_seconds()
        return self._is_overdue or time.monotonic() - self._saved_at >= seconds

    def after_batch(self, trainer: Trainer, loop: Loop, timed_save: bool) -> None:
        """Queue a save if one is due by time or by rounds.

        This is not done in a hook, because the save must include the work of the module's `on_train_batch_end`.
        """
        now, before = map(loop.schedule.rounds_by, (loop.steps, self._steps_checked))
        if timed_save or (self.every_n_rounds and now // self.every_n_rounds > before // self.every_n_rounds):
            strategy: Any = trainer.strategy
            strategy.meet("a save")
            # If the previous upload is stalled, training doesn't wait. The save is made at the first sync after that.
            with loop.blocking.saving():
                self._is_overdue = not strategy.saver.wait(unless_stalled=True)
            if not self._is_overdue:
                with replaced(self, "_has_met", True):
                    self._queue(trainer, ranked=self._is_monitor_fresh(trainer, or_counter=True))
        self._steps_checked = loop.steps

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        self._rank_if_scored(trainer)
        if not awaits_epoch_end(trainer):
            self.flush(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._rank_if_scored(trainer)
        self.flush(trainer)

    def _rank_if_scored(self, trainer: Trainer) -> None:
        """Queue a ranked save if the monitored metric has just been logged.

        The score must be stored with the weights that it measured, not with the weights of the next periodic save.
        """
        is_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_training and not self._uses_stock_trigger and self._is_monitor_fresh(trainer, or_counter=False):
            self._queue(trainer, ranked=True)

    def _is_monitor_fresh(self, trainer: Trainer, or_counter: bool) -> bool:
        """Return whether the monitored metric has just been logged.

        If `monitor` is unset, a counter or one of DiLoCo's own metrics, return `or_counter` instead.
        """
        if self.monitor is None or self.monitor in ("step", "epoch") or self.monitor.startswith("diloco/"):
            return or_counter
        return self.monitor in fresh_metrics(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._final_save_step != trainer.global_step:
            self._queue(trainer, ranked=self.monitor is None)
        self.flush(trainer)
        if self.monitor is not None and self.save_top_k != 0 and not self.best_k_models and not is_dry_run(trainer):
            rank_zero_warn(f"DiLoCoCheckpoint kept no best model, because {self.monitor!r} was never logged.")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.queued_saves = []
        self.queued_removals = []
        super().on_exception(trainer, pl_module, exception)
        self.flush(trainer, in_background=False)

    def _queue(self, trainer: Trainer, ranked: bool) -> None:
        if not is_dry_run(trainer):
            self.queue(trainer, ranked)

    def flush(self, trainer: Trainer, in_background: bool = True) -> None:
        """Save what is queued, with one snapshot for all the files of a folder."""
        strategy: Any = trainer.strategy
        saves = list(dict.fromkeys(self.queued_saves))
        removals = self.queued_removals
        self.queued_saves = []
        self.queued_removals = []
        folders = list(dict.fromkeys(os.path.dirname(url) for url in saves))
        for folder in folders:
            request = SaveRequest(
                saves=[url for url in saves if os.path.dirname(url) == folder],
                removals=[url for url in removals if url not in saves and folder == folders[-1]],
                in_background=in_background,
                on_commit=partial(announce_save, trainer, self),
            )
            with strategy.saver.with_request(request):
                trainer.save_checkpoint(request.saves[0], weights_only=False, storage_options=self.storage_options)
            self._saved_at = time.monotonic()
            self._is_overdue = False
            self._final_save_step = trainer.global_step if strategy.loop and strategy.loop.finished else None


class DiLoCoCheckpoint(CheckpointMixin, ModelCheckpoint):
    __doc__ = CheckpointMixin.__doc__
