"""Runs a site's epochs by the data that the run deals to it, and keeps its schedulers at the run's progress."""

import math
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_diloco.engine.loop import TUNING_STEP
from lightning_diloco.replica.replica import Replica
from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.assignment import Assignment, saved_ledger
from lightning_diloco.store.data.dealt_batches import longest_of, order_of
from lightning_diloco.store.data.ledger import DataLedger, SampleOrder, require_same_length
from lightning_diloco.store.data.loaders import batch_size_of, sampler_of
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.lockstep import is_last_epoch
from lightning_diloco.trainer.sites.loaders import DealtLoaders


class DealtEpochs:
    """Ends and skips a site's epochs, and steps its schedulers, as the dealt data runs out.

    `trainer.num_training_batches` stays what Lightning has computed for this site's fixed shard.
    That nominal epoch is what schedules and `val_check_interval` were given in, so progress is measured in it.
    `spans_run` says that the optimizers were configured with the run's length in hand.
    `saved` is the progress in the site's checkpoint, if it has one.
    """

    def __init__(
        self, trainer: Trainer, replica: Replica, store: StoreExchange, spans_run: bool, saved: dict[str, Any]
    ) -> None:
        self._trainer = trainer
        self._store = store
        shard = replica.groups.topology.data_shard(replica.groups.rank)
        self._ranks = shard[1]
        shards = store.replicas or store.number + 1
        order, batch_size, drops_last = self._measure_loaders(shards)
        max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        self.is_reloaded = bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

        state = next((data["dealt"] for data in saved.get("data") or () if "dealt" in data), None)
        ledger = saved_ledger(state) if state else None
        if ledger is None or (ledger.order.length != order.length and not self.is_reloaded):
            ledger = self._ledger_from_counters(order, batch_size)
            state = None
        accumulation = trainer.accumulate_grad_batches
        # A site that measures its link makes a few steps before it joins, on data that it deals to itself.
        ledger = ledger.dealt_ahead(TUNING_STEP * batch_size * accumulation * shards, max_epochs)
        self.assignment = Assignment(store.number, ledger, batch_size, drops_last, accumulation, max_epochs)
        self.assignment.may_change_length = self.is_reloaded
        if state:
            self.assignment.restore(state)
        self.loaders = DealtLoaders(self.assignment, trainer, shard)
        self.schedules_by_data = spans_run and max_epochs > 0 and trainer.lightning_module.automatic_optimization
        self._furthest = 0, 0
        # The steps that the schedulers have made, if they go by the data.
        self.scheduled_steps = saved.get("scheduled_steps", trainer.global_step)

    def _measure_loaders(self, shards: int) -> tuple[SampleOrder, int, bool]:
        """Note the nominal epoch of the present loaders. Return their order, the site's batch size and `drop_last`."""
        loader = longest_of(trainer_state.train_loaders(self._trainer))
        batch_size = batch_size_of(loader) * self._ranks
        self._nominal_batches = int(self._trainer.num_training_batches)
        limit = self._nominal_batches * batch_size if self._nominal_batches < len(loader) else None
        self._nominal_samples = limit or len(sampler_of(loader).dataset) / (self._store.replicas or 1)
        return order_of(loader, shards, limit), batch_size, getattr(loader.batch_sampler, "drop_last", False)

    def follow_reload(self) -> bool:
        """Take over the loaders of an epoch that begins. Return whether a sync must first tell the run their length."""
        assignment = self.assignment
        ledger = assignment.ledger
        epoch = self._trainer.current_epoch
        order, assignment.batch_size, assignment.drops_last = self._measure_loaders(ledger.order.shards)
        assignment.new_order = None
        if order.length != ledger.order.length and ledger.ordered_since < epoch == ledger.current_epoch:
            assignment.new_order = epoch, replace(order, seed=ledger.order.seed)
        elif epoch >= ledger.current_epoch:
            require_same_length(ledger.order, order, self._store.url)
        return assignment.new_order is not None

    @property
    def waits_for_epochs_end(self) -> bool:
        """Whether other sites have samples left in this epoch, which a later epoch's loaders may not hold."""
        is_unfinished = self.assignment.ledger.current_epoch <= self._trainer.current_epoch
        return self.is_reloaded and is_unfinished and not self.batches_left

    def _ledger_from_counters(self, order: SampleOrder, batch_size: int) -> DataLedger:
        """Return the ledger of a run that begins where this Trainer is, as after a checkpoint of a run under DDP."""
        trainer = self._trainer
        epoch = trainer.current_epoch
        done = trainer_state.batches_this_epoch(trainer) * batch_size if trainer_state.is_in_epoch(trainer) else 0
        ledger = DataLedger(order, next_epoch=epoch, ordered_since=epoch).dealt_ahead(1, max_epochs=epoch + 1)
        return ledger.without(ranges.union(*(ranges.first(own, done) for own in ledger.assigned)))

    @property
    def batches_left(self) -> int:
        return self.assignment.batches_left(self._trainer.current_epoch)

    @property
    def is_run_complete(self) -> bool:
        return self.assignment.ledger.is_complete(self.assignment.max_epochs)

    @property
    def is_out_of_data(self) -> bool:
        return self.assignment.next_epoch(self._trainer.current_epoch) is None

    def drop_short_batch(self) -> None:
        if self.assignment.drops_last and not self.batches_left:
            self.assignment.skip_rest(self._trainer.current_epoch)

    def skip_finished_epochs(self) -> None:
        """Before an epoch, pass those in which the other sites have left nothing for this one."""
        trainer = self._trainer
        for _ in range(trainer.current_epoch, self.assignment.next_epoch(trainer.current_epoch) or 0):
            trainer_state.step_epoch_schedulers(trainer)
            trainer_state.skip_epoch(trainer)

    @property
    def may_reopen(self) -> bool:
        return self.is_reloaded or is_last_epoch(self._trainer)

    def settle_epoch(self, has_stepped_schedulers: bool, is_cut_off: bool) -> None:
        """Tell Lightning whether the latest batch has ended the epoch, which a sync may have changed.

        An epoch reopens only if the next one can't take what is dealt late.
        With `is_cut_off`, the site stops before the run has ended.
        """
        trainer = self._trainer
        if has_stepped_schedulers:
            return
        has_ended = not self.batches_left and not (is_cut_off and is_last_epoch(trainer))
        if trainer.is_last_batch and not has_ended:
            trainer_state.reopen_epoch(trainer)
        elif has_ended:
            trainer_state.close_epoch(trainer)
            trainer_state.step_epoch_schedulers(trainer)

    def nominal_position(self) -> int:
        """Estimate how far the run is in this epoch, in nominal batches, as if all sites kept pace with this one."""
        if self._trainer.is_last_batch or not (own_batches := self.batches_left):
            return self._nominal_batches
        assignment = self.assignment
        remaining, own = assignment.dealt_by(self._trainer.current_epoch)
        scale = remaining / assignment.ledger.order.epoch_size * self._nominal_samples / own
        position = self._nominal_batches - min(max(1, round(own_batches * scale)), self._nominal_batches)
        # A sync may show that the others were slower, but what was due at this position has been done.
        self._furthest = max(self._furthest, (self._trainer.current_epoch, position))
        return self._furthest[1]

    def step_schedulers(self, has_run_ended: bool) -> None:
        """Bring the schedulers that step by steps to the share of the run that is done."""
        trainer = self._trainer
        if not self.schedules_by_data:
            return
        accumulation = trainer.accumulate_grad_batches
        epoch_steps = math.ceil(self._nominal_batches / accumulation)
        nominal_steps = trainer.current_epoch * epoch_steps + math.ceil(self.nominal_position() / accumulation)
        total = int(trainer.estimated_stepping_batches)
        due = nominal_steps * total // (epoch_steps * self.assignment.max_epochs)
        if trainer.max_steps > 0:
            due = max(due, trainer.global_step * total // trainer.max_steps)
        # A schedule often ends at a rate of 0, at which the samples that are still to come would not count.
        due = min(due, total if has_run_ended else total - 1)
        trainer_state.step_schedulers(trainer, range(self.scheduled_steps + 1, due + 1))
        self.scheduled_steps = max(self.scheduled_steps, due)
