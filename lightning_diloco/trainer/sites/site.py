"""What a `Fit` does because it is a site: it takes its data from the run, and keeps to the run's progress."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.data import sized_len

from lightning_diloco.engine.loop import Loop
from lightning_diloco.replica.replica import Replica
from lightning_diloco.store.data.noise import script_seeds, seed_for_site
from lightning_diloco.store.data.streams import StreamTurns
from lightning_diloco.store.data.undealt import UndealtLoader
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.transport import SiteData
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.lockstep import is_last_epoch, is_out_of_steps
from lightning_diloco.trainer.resume.data import DataPosition
from lightning_diloco.trainer.sites.epochs import DealtEpochs
from lightning_diloco.trainer.sites.loaders import can_deal


class SiteFit:
    """Gets a site its data, its noise and its turns to validate during one `fit`.

    `advance` calls a method of the loop, and `must_leave` says whether the site was told to stop or exit.
    `spans_run` and `saved` are as for `DealtEpochs`.
    """

    _loop: Loop

    def __init__(
        self,
        trainer: Trainer,
        replica: Replica,
        store: StoreExchange,
        spans_run: bool,
        saved: dict[str, Any],
        advance: Callable[[Callable[[], None]], None],
        must_leave: Callable[[], bool],
    ) -> None:
        self._trainer = trainer
        self._replica = replica
        self._number = store.number
        self._advance = advance
        self._must_leave = must_leave
        is_dealt = can_deal(trainer, replica.training_shard)
        self._epochs = DealtEpochs(trainer, replica, store, spans_run, saved) if is_dealt else None
        self._script_seeds = script_seeds()
        self.stream_turns = StreamTurns(store, replica.groups)
        self.stream_turns.has_resumed = bool(saved)
        # The saves of earlier releases don't say whose noise they hold, and must resume exactly.
        self._has_own_noise = "random" in saved and saved.get("noise_of", store.number) == store.number
        self._jumps_before_epoch = 0
        self._validation_count: int | None = None

    @property
    def epochs(self) -> DealtEpochs | None:
        """The site's epochs, if the run deals its data."""
        return self._epochs if self._epochs and self._epochs.assignment.is_in_use else None

    @property
    def data(self) -> SiteData:
        return SiteData(self.epochs.assignment if self.epochs else None, self.stream_turns)

    def after_joining(self, loop: Loop, data: DataPosition, is_in_epoch: bool) -> None:
        """Connect the loaders to the run, before the first batch. `is_in_epoch` says that a saved epoch goes on."""
        trainer = self._trainer
        self._loop = loop
        self._jumps_before_epoch = self._jumps
        if not self._has_own_noise:
            seed_for_site(self._number, loop.steps)
        if (epochs := self.epochs) is None:
            self.stream_turns.sync = partial(self._advance, loop.sync_for_data)
            data.at_site = partial(UndealtLoader, turns=self.stream_turns, seeds=self._script_seeds)
            if trainer_state.has_sampler_for(trainer, self._replica.training_shard) and self._has_fixed_shard:
                self.stream_turns.checksum = 0
            elif trainer_state.injects_samplers(trainer):
                self.stream_turns.identify_by_sampler(trainer_state.train_loaders(trainer)[0])
            return
        data.dealt = epochs.loaders
        if not is_in_epoch:
            self.before_epoch()
            return
        # A save follows `after_step`, which has already waited for a reloaded epoch to end.
        has_ended = trainer.is_last_batch and not is_last_epoch(trainer)
        self._await_data()
        epochs.settle_epoch(has_ended or (trainer.is_last_batch and epochs.is_run_complete), self._is_cut_off)
        epochs.step_schedulers(loop.is_ending)

    @property
    def _has_fixed_shard(self) -> bool:
        site = self._replica.layout.site
        return bool(site and site[1])

    def before_epoch(self) -> None:
        trainer = self._trainer
        self._jumps_before_epoch = self._jumps
        if (epochs := self.epochs) and not trainer.should_stop:
            trainer_state.start_epoch_counters(trainer)
            self._await_data()
            trainer.should_stop |= self._loop.is_ending or epochs.is_out_of_data
            epochs.skip_finished_epochs()
            epochs.step_schedulers(self._loop.is_ending)

    def start_epoch(self) -> None:
        """Have the run deal this epoch by the length of the loaders that Lightning has just built."""
        epochs = self.epochs
        while epochs and epochs.is_reloaded and epochs.follow_reload() and self._sync_for_data(epochs):
            pass

    def before_drawing_batch(self) -> None:
        trainer = self._trainer
        self._validation_count = self._count_for_validation()
        if self.epochs:
            trainer_state.set_batches_left(trainer, self.epochs.batches_left)
        elif self.stream_turns.is_shared:
            self._end_epoch_at_last_turn()

    def _end_epoch_at_last_turn(self) -> None:
        trainer = self._trainer
        lengths = [sized_len(loader) for loader in trainer_state.train_loaders(trainer)]
        drawn = trainer_state.batches_drawn(trainer)[1]
        if len(lengths) == 1 and lengths[0] is not None and drawn:
            left = min(self.stream_turns.batches_left(lengths[0]), trainer.num_training_batches - drawn)
            trainer_state.set_batches_left(trainer, int(left))

    def before_step(self) -> None:
        if self.epochs:
            self.epochs.assignment.end_step()
            self.epochs.drop_short_batch()

    def after_step(self) -> None:
        """Get more data or end the epoch, after a batch and the syncs that were due."""
        if epochs := self.epochs:
            trainer = self._trainer
            self._await_data()
            epochs.settle_epoch(trainer.is_last_batch and not epochs.may_reopen, self._is_cut_off)
            if not epochs.assignment.is_within_step:
                epochs.step_schedulers(self._loop.is_ending or is_out_of_steps(trainer))

    def end_epoch(self) -> None:
        """Give up the rest of an epoch that a hook has ended by returning -1."""
        if self.epochs and trainer_state.was_batch_skipped(self._trainer):
            self.epochs.assignment.skip_rest(self._trainer.current_epoch)

    @property
    def _is_cut_off(self) -> bool:
        return not (self.epochs and self.epochs.is_run_complete) and not self._loop.finished

    def _await_data(self) -> None:
        """Sync until the site has a batch to train, or the run is over."""
        epochs = self.epochs
        assert epochs is not None
        while (epochs.is_out_of_data or epochs.waits_for_epochs_end) and not epochs.is_run_complete:
            assignment = epochs.assignment
            assignment.skip_rest(assignment.ledger.next_epoch if epochs.is_out_of_data else self._trainer.current_epoch)
            if not self._sync_for_data(epochs):
                return
        if epochs.is_run_complete:
            self._advance(self._loop.finish)

    def _sync_for_data(self, epochs: DealtEpochs) -> bool:
        """Make a sync without further steps. Return False instead if the site is to stop."""
        if self._loop.is_ending or is_out_of_steps(self._trainer) or self._must_leave():
            return False
        epochs.assignment.wait_in(partial(self._advance, self._loop.sync_for_data_or_end))
        return True

    @property
    def _jumps(self) -> int:
        """The steps of the run that this site has not made itself."""
        return self._loop.steps - self._loop.counters.steps_trained

    def _count_for_validation(self) -> int | None:
        """Return the run's progress in the batches that `val_check_interval` counts, or None if Lightning's own do."""
        trainer = self._trainer
        if trainer_state.validates_by_clock(trainer) or trainer.val_check_batch in (None, math.inf):
            return None
        total, in_epoch = trainer_state.batches_drawn(trainer)
        accumulation = trainer.accumulate_grad_batches
        if isinstance(trainer.val_check_interval, float):
            if self.epochs:
                return self.epochs.nominal_position()
            # A site that takes turns is at the end of its epoch before it has counted all the batches.
            return int(trainer.num_training_batches) if trainer.is_last_batch else in_epoch
        if trainer.check_val_every_n_epoch is None:
            return total + self._jumps * accumulation
        return in_epoch + (self._jumps - self._jumps_before_epoch) * accumulation

    def is_validation_due(self) -> bool | None:
        """Return whether the run has passed a point of validation with the latest batch, or None if Lightning knows."""
        if (count := self._count_for_validation()) is None:
            return None
        before = count - 1 if self._validation_count is None else self._validation_count
        interval = int(self._trainer.val_check_batch or 1)
        return count // interval > before // interval

    def progress(self) -> dict[str, Any]:
        scheduled = (
            {"scheduled_steps": self.epochs.scheduled_steps} if self.epochs and self.epochs.schedules_by_data else {}
        )
        return scheduled | {"noise_of": self._number}
