"""Runs a site's epochs by the data that the run deals to it, and keeps its schedulers at the run's progress."""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightning_diloco.engine.loop import TUNING_STEP
from lightning_diloco.replica.replica import Replica
from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.assignment import Assignment, saved_ledger
from lightning_diloco.store.data.ledger import DataLedger, SampleOrder
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.lockstep import is_last_epoch
from lightning_diloco.trainer.sites.loader import DealtLoader, batch_size_of, sampler_of


class DealtEpochs:
    """Ends and skips a site's epochs, and steps its schedulers, as the dealt data runs out.

    `trainer.num_training_batches` stays what Lightning has computed for this site's fixed shard.
    That nominal epoch is what schedules and `val_check_interval` were given in, so progress is measured in it.
    `spans_run` says that the optimizers were configured with the run's length in hand.
    `saved` is the progress in the site's checkpoint, if it has one.
    """

    def __init__(
        self,
        trainer: Trainer,
        loader: Any,
        replica: Replica,
        store: StoreExchange,
        spans_run: bool,
        saved: dict[str, Any],
    ) -> None:
        self._trainer = trainer
        shard = replica.groups.topology.data_shard(replica.groups.rank)
        batch_size = batch_size_of(loader) * shard[1]
        sampler = sampler_of(loader)
        length = len(sampler.dataset)
        self._nominal_batches = int(trainer.num_training_batches)
        is_limited = self._nominal_batches < len(loader)
        self._nominal_samples = self._nominal_batches * batch_size if is_limited else length / (store.replicas or 1)
        shards = store.replicas or store.number + 1
        order = SampleOrder(
            length, sampler.seed, sampler.shuffle, shards, int(self._nominal_samples) if is_limited else length
        )
        max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        self._drops_last = getattr(loader.batch_sampler, "drop_last", False)

        state = next((data["dealt"] for data in saved.get("data") or () if "dealt" in data), None)
        ledger = saved_ledger(state) if state else None
        if ledger is None or ledger.order.length != length:
            ledger = self._ledger_from_counters(order, batch_size)
            state = None
        accumulation = trainer.accumulate_grad_batches
        # A site that measures its link makes a few steps before it joins, on data that it deals to itself.
        ledger = ledger.dealt_ahead(TUNING_STEP * batch_size * accumulation * shards, max_epochs)
        self.assignment = Assignment(store.number, ledger, batch_size, self._drops_last, accumulation, max_epochs)
        if state:
            self.assignment.restore(state)
        self.loader = DealtLoader(loader, self.assignment, trainer, shard, store.number)
        self.schedules_by_data = spans_run and max_epochs > 0 and trainer.lightning_module.automatic_optimization
        self._furthest = 0, 0
        # The steps that the schedulers have made, if they go by the data.
        self.scheduled_steps = saved.get("scheduled_steps", trainer.global_step)

    def _ledger_from_counters(self, order: SampleOrder, batch_size: int) -> DataLedger:
        """Return the ledger of a run that begins where this Trainer is, as after a checkpoint of a run under DDP."""
        trainer = self._trainer
        epoch = trainer.current_epoch
        done = trainer_state.batches_this_epoch(trainer) * batch_size if trainer_state.is_in_epoch(trainer) else 0
        ledger = DataLedger(order, next_epoch=epoch).dealt_ahead(1, max_epochs=epoch + 1)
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
        if self._drops_last and not self.batches_left:
            self.assignment.skip_rest(self._trainer.current_epoch)

    def skip_finished_epochs(self) -> None:
        """Before an epoch, pass those in which the other sites have left nothing for this one."""
        trainer = self._trainer
        for _ in range(trainer.current_epoch, self.assignment.next_epoch(trainer.current_epoch) or 0):
            trainer_state.step_epoch_schedulers(trainer)
            trainer_state.skip_epoch(trainer)

    def settle_epoch(self, has_stepped_schedulers: bool, is_cut_off: bool) -> None:
        """Tell Lightning whether the latest batch has ended the epoch, which a sync may have changed.

        An epoch before the last never reopens, because the next one can take what is dealt late.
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
