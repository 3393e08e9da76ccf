"""Drives the rounds from Lightning's loop."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.data import has_iterable_dataset
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_diloco.outer.engine import Engine
from lightning_diloco.outer.exchange import Sync
from lightning_diloco.outer.header import STOP_REQUEST, Flag, agreed_flags
from lightning_diloco.outer.store.engine import StoreEngine
from lightning_diloco.trainer import checks, internals, rng, site, stock_callbacks
from lightning_diloco.trainer.outer_strategy import OuterStrategy
from lightning_diloco.trainer.report import Report, batch_size
from lightning_diloco.trainer.run import Run


class DiLoCoCallback(Callback):
    """Counts steps, runs the syncs and logs them. `DiLoCoStrategy` adds it, ahead of all others, unless you did."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer.strategy, OuterStrategy):
            raise ValueError('DiLoCoCallback needs `strategy="diloco"`. Set that, or remove the callback.')

    def begin(self, strategy: OuterStrategy, run: Run, engine: Engine) -> None:
        """Called by the strategy, after every `on_train_start` has had its chance to change the weights."""
        trainer = strategy.module.trainer
        if isinstance(engine, StoreEngine):
            site.join(strategy, run, engine)
        self._trainer, self._strategy, self._run, self._engine = trainer, strategy, run, engine
        self._report = Report(trainer, engine)
        self._is_first_batch, self._stepped, self._synced = True, False, False
        self._stop_is_asked = False
        self._frozen = checks.sample_frozen(strategy.placed)
        self._validated_at: int | None = None
        self._scored_sync = 0 if engine.steps == 0 else -1
        for patch in (
            internals.around_validation(trainer, self._validation),
            internals.around_batch_aftermath(trainer, self._after_batch),
            internals.around_epoch_end(trainer, self._epoch_end),
            *stock_callbacks.adaptations(trainer, engine, lambda: self._synced),
        ):
            strategy.patches.enter_context(patch)
        for optimizer in trainer.optimizers:
            # Sees the steps that bypass Lightning. The hook below sees those that a GradScaler skips.
            strategy.patches.callback(optimizer.register_step_pre_hook(self._note_step).remove)
        strategy.patches.callback(self._forget_run)

    def _forget_run(self) -> None:
        del self._trainer, self._strategy, self._run, self._engine, self._report

    def _note_step(self, *_: Any) -> None:
        self._stepped = True
        self._engine.weights.note_trainable()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._note_step()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checks.check_epoch_lengths(trainer, self._engine.groups)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._strategy.in_epoch, self._engine.batches = True, internals.batches_seen(trainer)
        if self._may_run_dry() and self._anyone_in_replica(False):
            self._engine.meet("a batch with more to come")
        if self._is_first_batch:
            self._is_first_batch = False
            self._engine.meet("its first batch")
            checksum = checks.first_batch_checksum(trainer, batch, self._strategy.data_shard)
            checks.check_first_batches_differ(self._engine.groups.all_data.gather_objects(checksum))
            if isinstance(self._engine, StoreEngine):
                self._engine.first_batch = checksum
            self._report.print_layout(batch)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        engine, loss = self._engine, outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            # Lightning hands over the loss divided by the accumulation count.
            engine.note_loss(loss.detach().float() * trainer.accumulate_grad_batches)
        if isinstance(engine, StoreEngine):
            engine.note_samples(batch_size(batch) or 1)
        if not self._is_out_of_steps():
            self._check_data_ends_together()

        self._synced, self._strategy.agreed = False, Flag.NONE
        if self._stepped:
            self._stepped = False
            wants_to_stop = self._stop_is_asked or stock_callbacks.is_out_of_time(trainer)
            engine.flags = self._run.own_flags() | self._stop_flag(wants_to_stop)
            self._advance(engine.step)
        if self._strategy.agreed & Flag.STOP:
            trainer.should_stop = True
        is_last_batch = self._is_out_of_steps() or (trainer.is_last_batch and self._is_last_epoch())
        if is_last_batch or self._strategy.agreed & Flag.STOP:
            self._advance(engine.finish)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._strategy.in_epoch = False
        if self._may_run_dry():
            self._anyone_in_replica(True)
        self._engine.meet("the end of an epoch")
        # The last batch's hook is skipped when `on_train_batch_start` returns -1.
        if self._is_last_epoch() and not trainer.should_stop:
            self._advance(self._engine.finish)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._engine.finished and self._validated_at == self._engine.steps:
            self._advance(self._engine.abandon_round)  # an early stop keeps the weights that were scored
        elif not self._engine.finished:
            self._advance(self._engine.finish)
        if not self._engine.finished:  # a site was pre-empted while it waited
            self._run.after_batch(self._engine, is_train_end=True)
        self._report.print_summary()

    def _advance(self, action: Callable[[], list[Sync] | None]) -> None:
        engine = self._engine
        if isinstance(engine, StoreEngine):
            syncs = site.advance(self._strategy, self._run, engine, action)
        else:
            syncs = action() or []
        self._report.add(syncs)
        if syncs and self._frozen:
            checks.check_frozen_stayed(self._frozen, engine)
            self._frozen = {}
        for sync in syncs:
            self._synced = True
            self._strategy.agreed |= Flag(sync.flags)

    def _is_out_of_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self._trainer.global_step

    def _is_last_epoch(self) -> bool:
        max_epochs = self._trainer.max_epochs
        return max_epochs is not None and 0 <= max_epochs <= self._trainer.current_epoch + 1

    def _stop_flag(self, wanted: bool) -> Flag:
        return Flag.STOP if wanted and internals.can_stop_early(self._trainer) else Flag.NONE

    def _anyone_in_replica(self, fact: bool) -> bool:
        votes = torch.tensor([int(fact)])
        self._engine.groups.replica.all_reduce(votes, "max").wait()
        return bool(votes)

    def _may_run_dry(self) -> bool:
        """A stream can end before its stated length without notice, and would leave its peers waiting for gradients."""
        is_stream = any(map(has_iterable_dataset, internals.train_loaders(self._trainer)))
        return is_stream and math.isfinite(self._trainer.num_training_batches)

    def _check_data_ends_together(self) -> None:
        trainer, engine = self._trainer, self._engine
        ends = trainer.is_last_batch
        # A rank whose stream goes on must come to the meeting too, or it would wait for its replica's gradients.
        if self._anyone_in_replica(ends) if math.isinf(trainer.num_training_batches) else ends:
            engine.meet("the end of its data" if ends else "a batch with more to come", signature=engine.batches)

    @contextmanager
    def _after_batch(self) -> Iterator[None]:
        trainer, engine = self._trainer, self._engine
        if engine.finished:
            self._agree_on_stopping("the end of training")
        elif self._anyone_in_replica(bool(self._stop_flag(trainer.should_stop))):
            # If every rank asks at this step, stop now. Otherwise the wish travels with the next sync.
            trainer.should_stop = not self._stop_is_asked and bool(engine.meet(STOP_REQUEST))
            self._stop_is_asked = True
            if trainer.should_stop:
                self._advance(engine.finish)
        self._run.after_batch(self._engine)
        yield

    @contextmanager
    def _validation(self) -> Iterator[None]:
        engine, strategy = self._engine, self._strategy
        engine.meet("validation")
        if max(engine.synced_at) == self._scored_sync:
            rank_zero_warn(
                "Validation scores the global weights, and no sync has moved them since they were last scored or set. "
                f"Validate at most once in `sync_every` ({engine.settings.sync_every}) steps, or lower that."
            )
        self._scored_sync, self._validated_at = max(engine.synced_at), engine.steps
        with rng.isolated(strategy.root_device) as strategy.training_rng, engine.global_weights():
            yield
            if not engine.finished:
                checks.check_validation_kept_buffers(engine)
        strategy.training_rng = None
        self._agree_on_stopping("the end of validation")

    @contextmanager
    def _epoch_end(self) -> Iterator[None]:
        yield
        self._agree_on_stopping("the start of the next epoch")

    def _agree_on_stopping(self, occasion: str) -> None:
        self._engine.flags = Flag.STOP if self._trainer.should_stop else Flag.NONE
        self._trainer.should_stop = bool(agreed_flags(self._engine.meet(occasion)) & Flag.STOP)
