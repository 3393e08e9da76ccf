"""Subclasses of Lightning's loops. They call a `Fit` at the points where Lightning has no hook."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from typing_extensions import override

from lightning_diloco.patches import Patch, overriding
from lightning_diloco.trainer.compat.fetcher import LazyFetcher
from lightning_diloco.trainer.compat.trainer_state import can_stop_early, train_loaders, validates_by_clock
from lightning_diloco.trainer.fit import Fit
from lightning_diloco.trainer.namespaces import in_both_namespaces

# The classes below are mixins, and have these bases only for type checking.
# At run time, `overriding` combines each with the class of the Trainer's own loop, from either namespace.
if TYPE_CHECKING:
    from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop
    from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
else:
    _EvaluationLoop = _FitLoop = _TrainingEpochLoop = _SignalConnector = object


@contextmanager
def calling_fit(trainer: Trainer, fit: Fit) -> Iterator[None]:
    """Make the Trainer's loops call the given `Fit` inside this context."""
    with ExitStack() as stack:
        stack.enter_context(overriding(trainer, "fit_loop", FitLoop, fit=fit))
        stack.enter_context(overriding(trainer.fit_loop, "epoch_loop", EpochLoop, fit=fit))
        stack.enter_context(overriding(trainer.fit_loop.epoch_loop, "val_loop", ValidationLoop, fit=fit))
        stack.enter_context(overriding(trainer, "_signal_connector", SignalConnector))
        yield


class FitLoop(_FitLoop):
    fit: Fit

    @override
    def run(self) -> None:
        """Call the `Fit` before and after training.

        Lightning has restored its counters by now. If nothing is left to train, Lightning calls no hook at all.
        """
        self.fit.before_training(has_loaders=self._combined_loader is not None)
        super().run()
        self.fit.after_loops()

    @override
    def setup_data(self) -> None:
        if self._combined_loader is None or (self._should_reload_train_dl and not self.fit.reloads.is_paused):
            self.fit.reloads.build("train", super().setup_data)
            self.fit.data.follow_samplers(train_loaders(self.trainer))

    @override
    def on_advance_start(self) -> None:
        self.fit.reloads.is_paused = False
        with self.fit.epoch_start():
            super().on_advance_start()

    @override
    def on_advance_end(self) -> None:
        with self.fit.epoch_end():
            super().on_advance_end()
        self.fit.before_next_epoch()

    @override
    def on_save_checkpoint(self) -> dict[str, Any]:
        """Don't ask the loaders for their state, which the `Fit` records.

        torchdata's loader would begin a pass in order to answer, which changes the order of the data.
        """
        return {}

    @property
    @override
    def restarted_mid_epoch(self) -> bool:
        """True in a resumed epoch, so that Lightning skips the hooks of the epoch's start."""
        return self.fit.resumed_phase is not None or super().restarted_mid_epoch

    @property
    @override
    def is_resuming(self) -> bool:
        """True in a resumed epoch, so that Lightning doesn't start a new pass over the data."""
        return self.fit.resumed_phase is not None or super().is_resuming

    @property
    @override
    def _data_fetcher(self) -> _DataFetcher | None:
        return vars(self)["_data_fetcher"]

    @_data_fetcher.setter
    def _data_fetcher(self, fetcher: _DataFetcher | None) -> None:
        """Replace Lightning's fetcher with one that tracks the position in the data.

        A step that takes a `dataloader_iter` has another kind of fetcher, which can't be tracked and is kept.
        """
        is_trackable = isinstance(fetcher, in_both_namespaces(_PrefetchDataFetcher))
        vars(self)["_data_fetcher"] = LazyFetcher(self.fit.data.track) if is_trackable else fetcher


class EpochLoop(_TrainingEpochLoop):
    fit: Fit
    _must_validate = False

    @override
    def reset(self) -> None:
        if self.fit.resumed_phase is None:
            super().reset()

    @override
    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        """In a resumed epoch, first do the work that was still due after the last batch before the save."""
        super().on_run_start(data_fetcher)
        phase = self.fit.take_resumed_phase()
        if phase in ("batch", "validation"):
            self._skip_next_val = phase == "validation"
            self.on_advance_end(data_fetcher)

    @override
    def advance(self, data_fetcher: _DataFetcher) -> None:
        self.fit.before_drawing_batch()
        super().advance(data_fetcher)

    @override
    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        """Call the `Fit` after the last `on_train_batch_end` hook, before Lightning decides to validate or stop."""
        self._must_validate = self.fit.after_batch()
        super().on_advance_end(data_fetcher)
        self._must_validate = False

    @override
    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        if self._must_validate:
            return True
        if self.fit.site and (is_due := self.fit.site.is_validation_due()) is not None:
            is_stopping = self.trainer.should_stop and can_stop_early(self.trainer)
            return self._should_check_val_epoch() and (is_due or is_stopping)
        if not validates_by_clock(self.trainer):
            return super()._should_check_val_fx(data_fetcher)
        # A sync carries the request of any rank whose time is up.
        with Patch.VALIDATION_CLOCK.replace(self.trainer, -math.inf if self.fit.is_validation_agreed else math.inf):
            return super()._should_check_val_fx(data_fetcher)

    @override
    def _num_ready_batches_reached(self) -> bool:
        """Let an epoch of dealt data have more batches than `num_training_batches`, or fewer."""
        if self.fit.site and self.fit.site.epochs:
            return self.batch_progress.is_last_batch
        return super()._num_ready_batches_reached()

    @override
    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Leave out the steps that a site makes after the batch's syncs, when it knows how far the run is."""
        epochs = self.fit.site.epochs if self.fit.site and not update_plateau_schedulers else None
        if not (epochs and (epochs.schedules_by_data if interval == "step" else epochs.may_reopen)):
            super().update_lr_schedulers(interval, update_plateau_schedulers)

    @override
    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing, because the next sync carries the signal.

        Lightning would broadcast a flag to all replicas before every batch.
        """


class ValidationLoop(_EvaluationLoop):
    fit: Fit

    @override
    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_val_dl:
            self.fit.reloads.build("validation", super().setup_data)

    @override
    def run(self) -> Any:
        """Run the whole validation inside `Fit.validation`.

        The validation hooks come too late: by then the loader has made random draws, and collectives have run.
        """
        with self.fit.validation():
            return super().run()


class SignalConnector(_SignalConnector):
    @override
    def register_signal_handlers(self) -> None:
        """Register no handlers. Lightning's run collectives wherever each rank happens to be, which can deadlock."""
