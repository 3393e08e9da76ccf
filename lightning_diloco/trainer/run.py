"""Keeps one call of `fit` alive across interruptions: finds its checkpoint, saves when due, and exits when told."""

import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_diloco.comm.groups import together
from lightning_diloco.comm.placement import local
from lightning_diloco.outer.engine import Engine
from lightning_diloco.outer.header import Flag
from lightning_diloco.outer.store.crew import PreemptedError
from lightning_diloco.outer.store.engine import StoreEngine
from lightning_diloco.trainer import checks, internals, internals_resume, rng, signals, slurm
from lightning_diloco.trainer.checkpoint_callback import DiLoCoCheckpoint, awaits_epoch_end
from lightning_diloco.trainer.data import DataPosition, is_stateful, warn_of_repeats
from lightning_diloco.trainer.folders import Folders
from lightning_diloco.trainer.outer_strategy import OuterStrategy
from lightning_diloco.trainer.resuming import Source, restore_rank_state
from lightning_diloco.trainer.saving import Saver
from lightning_diloco.trainer.stock_callbacks import of_kind

log = logging.getLogger("lightning_diloco")


class Run:
    def __init__(self, strategy: OuterStrategy, trainer: Trainer, saver: Saver, folders: Folders) -> None:
        self._strategy, self._trainer, self._saver, self._folders = strategy, trainer, saver, folders
        self._data = DataPosition()
        self.requires_grad_at_setup: dict[str, bool] = {}
        self.steps_at_batch_start = -1
        # Between a batch's last hook and its validation.
        self._is_after_batch = False
        self._signalled = self._agreed_exit = Flag.NONE
        self._continues_epoch = False
        self._logged_notice_for: float | None = None
        slurm_job = strategy.cluster_environment if isinstance(strategy.cluster_environment, SLURMEnvironment) else None
        self._may_requeue = slurm_job is None or slurm_job.auto_requeue
        self._requeue_signal = (slurm_job and slurm_job.requeue_signal) or signal.SIGUSR1

        for patch in (
            signals.handling([signal.SIGTERM, self._requeue_signal], self._note_signal),
            internals.without_signal_handlers(self._trainer),
            internals.without_sigterm_broadcast(self._trainer),
            internals_resume.tracking_loaders(self._trainer, self._data.track),
            internals.around_epoch_end(self._trainer, self._epoch_end),
        ):
            strategy.patches.enter_context(patch)

    def progress(self) -> dict[str, Any]:
        """What Lightning's own checkpoint lacks for an exact continuation."""
        strategy, trainer = self._strategy, self._trainer
        is_accumulating = strategy.engine is not None and strategy.engine.steps == self.steps_at_batch_start
        # Under manual optimization any optimizer may be in the middle of an accumulation.
        is_accumulating |= not strategy.module.automatic_optimization
        batch_is_open = self._is_after_batch or internals_resume.batch_is_ending(trainer)
        with_gradients = [item for item in strategy.placed if item.parameter.grad is not None and is_accumulating]
        return {
            "phase": "validation" if trainer.validating else "batch" if batch_is_open else "done",
            "random": strategy.training_rng or rng.capture(strategy.root_device),
            "data": self._data.state(),
            "data_shards": strategy.topology.data_shard(0)[1],
            # What a site's next payloads are weighed by.
            "samples": list(strategy.engine.samples) if isinstance(strategy.engine, StoreEngine) else [],
            "metrics": {name: value.detach().cpu() for name, value in internals_resume.known_metrics(trainer).items()},
            "gradients": {item.name: local(item.parameter.grad) for item in with_gradients},  # type: ignore[arg-type]
            # Only changes, so that a resumed script may still freeze other parameters.
            "requires_grad": {
                item.name: item.parameter.requires_grad
                for item in strategy.placed
                if item.parameter.requires_grad != self.requires_grad_at_setup.get(item.name)
            },
        }

    def start_engine(self, source: Source | None) -> Engine:
        strategy = self._strategy
        checks.check_optimizers(strategy.optimizers)
        if source is not None:
            source.load_requires_grad()
        parts = strategy.module, strategy.optimizers, strategy.placed, strategy.groups, strategy.settings
        strategy.engine = engine = StoreEngine(strategy.exchange, *parts) if strategy.exchange else Engine(*parts)
        strategy.patches.callback(engine.close)
        if source is not None:
            together(strategy.groups.world, lambda: source.load_engine(engine))
            if isinstance(engine, StoreEngine) and len(source.progress.get("samples", ())) == len(engine.samples):
                engine.samples = list(source.progress["samples"])
        return engine

    @contextmanager
    def training(self, source: Source | None) -> Iterator[None]:
        strategy = self._strategy
        if source is not None:
            internals_resume.known_metrics(self._trainer).update(source.progress.get("metrics", {}))
            self._continues_epoch = internals_resume.settle_counters(self._trainer)
            if self._continues_epoch:
                phase = source.progress.get("phase", "done")
                strategy.patches.enter_context(internals_resume.continuing_epoch(self._trainer, phase))
        yield
        if strategy.engine is None and source is not None and source.manifest is not None:
            self._end_untrained(source)

    def _end_untrained(self, source: Source) -> None:
        """Nothing was left to train. The state must still be there for `trainer.save_checkpoint`."""
        engine = self.start_engine(source)
        self._data.saved, self._strategy.training_rng = source.progress.get("data", []), source.progress.get("random")
        if not (isinstance(engine, StoreEngine) and min(engine.synced_at) < engine.steps):
            engine.abandon_round()
            return
        # The checkpoint dates from the wait for the last sync, which only the store can complete.
        self._begin_saving(engine, source)
        engine.crew.own_flags = self.own_flags
        try:
            engine.join({})
            engine.finish()
        except PreemptedError:
            raise SIGTERMException(128 + signal.SIGTERM) from None
        self.save_last()

    def _begin_saving(self, engine: Engine, source: Source | None) -> None:
        for callback in of_kind(self._trainer, DiLoCoCheckpoint):
            callback.begin(engine.steps)
        if source is not None:
            for callback in of_kind(self._trainer, ModelCheckpoint):
                internals_resume.mark_step_saved(callback, self._trainer.global_step)
                # Without its state, the callback would take the file for another run's and write last-v1.ckpt.
                if callback.save_last and source.url == os.path.join(callback.dirpath, "last.ckpt"):
                    callback.last_model_path = source.url

    def begin(self, engine: Engine, source: Source | None) -> None:
        trainer = self._trainer
        self._data.device = self._strategy.root_device
        self._began = time.monotonic(), engine.steps
        self._begin_saving(engine, source)
        if source is None:
            return
        # Lightning fires no `on_train_epoch_start` in an epoch that is under way, and these two depend on it.
        for callback in of_kind(trainer, (ProgressBar, GradientAccumulationScheduler)) if self._continues_epoch else ():
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self._position_data(source)
        source.warn_of_losses()
        restore_rank_state(source)

    def _position_data(self, source: Source) -> None:
        trainer, progress = self._trainer, source.progress
        self._data.saved = progress.get("data", [])
        batches = internals_resume.batches_this_epoch(trainer)
        within_epoch = self._continues_epoch and not trainer.is_last_batch
        if within_epoch and "data" in progress and not self._data.saved:
            warn_of_repeats("a loader that `training_step` reads through `dataloader_iter`")
        elif "data" not in progress:
            if within_epoch:
                # Lightning's sampler deals the same order to any number of shards, so about the same samples are left.
                shards = self._strategy.topology.data_shard(0)[1]
                batches = batches * progress.get("data_shards", shards) // shards
                batches = int(min(batches, trainer.num_training_batches))
                batches -= batches % trainer.accumulate_grad_batches
                internals_resume.set_batches_this_epoch(trainer, batches)
            states = iter(source.loader_states if self._strategy.data_shard[1] == 1 else ())
            self._data.saved = [
                {"yielded": batches, "loader": next(states, None) if is_stateful(loader) else None}
                for loader in internals.train_loaders(trainer)
            ]
        period = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        next_epoch = trainer.current_epoch + self._continues_epoch
        if period and not within_epoch and next_epoch % period == 0:
            self._data.saved = []  # the unbroken run would get new loaders now

    def _note_signal(self, number: int) -> None:
        self._signalled |= Flag.REQUEUE if number == self._requeue_signal else Flag.PREEMPT

    def own_flags(self) -> Flag:
        """What this rank asks of the others at the next sync."""
        is_due = self._strategy.is_global_zero and any(c.is_due() for c in of_kind(self._trainer, DiLoCoCheckpoint))
        return self._signalled | self._saver.flags() | (Flag.SAVE if is_due else Flag.NONE)

    def after_batch(self, engine: Engine, is_train_end: bool = False) -> None:
        """Act on the agreed flags, once all of a batch's hooks have run."""
        trainer, strategy, agreed = self._trainer, self._strategy, self._strategy.agreed
        if agreed & Flag.UPLOAD_FAILED:
            self._saver.wait()
        if agreed & (Flag.PREEMPT | Flag.REQUEUE) and not engine.finished:
            self._agreed_exit = agreed
        callbacks = of_kind(trainer, DiLoCoCheckpoint)
        timed = [False] * len(callbacks)
        if agreed & Flag.SAVE and not agreed & Flag.UPLOADING:
            timed = strategy.broadcast([callback.is_due() for callback in callbacks])
        for callback, is_due in zip(callbacks, timed, strict=True):
            callback.after_batch(trainer, is_due)
        self._log_notice(engine)
        if is_train_end or not awaits_epoch_end(trainer):
            self._is_after_batch = True
            self._save_and_exit_as_agreed()
            self._is_after_batch = False

    @contextmanager
    def _epoch_end(self) -> Iterator[None]:
        yield
        self._save_and_exit_as_agreed()

    def _save_and_exit_as_agreed(self) -> None:
        strategy, agreed = self._strategy, self._agreed_exit
        if not agreed:
            for callback in of_kind(self._trainer, DiLoCoCheckpoint):
                callback.flush(self._trainer)
            return
        url = self.save_last()
        rank_zero_info(f"DiLoCo: pre-empted at step {self._trainer.global_step}, and saved {url}. {self._notice()}")
        # A SIGTERM means a cancellation, or a pre-emption after which SLURM requeues by itself.
        terminated = strategy.reduce_boolean_decision(bool(self._signalled & Flag.PREEMPT), all=False)
        if strategy.is_global_zero and self._may_requeue and not terminated and (job := slurm.job_id()):
            slurm.requeue(job)
        # A launcher kills all ranks when the first one exits.
        strategy.groups.world.barrier().wait()
        raise SIGTERMException(128 + (signal.SIGTERM if terminated else self._requeue_signal))

    def save_last(self) -> str:
        """Commit a last.ckpt now, and return its URL."""
        trainer = self._trainer
        if callbacks := of_kind(trainer, DiLoCoCheckpoint):
            callbacks[0].queue(trainer, ranked=False)
            for callback in reversed(callbacks):
                callback.flush(trainer, in_background=False)
            return callbacks[0].last_model_path
        folder = self._folders.for_last()
        keepers = [c for c in of_kind(trainer, ModelCheckpoint) if c.save_last and str(c.dirpath) == folder.url()]
        url = next((keeper.last_model_path for keeper in keepers if keeper.last_model_path), folder.url("last.ckpt"))
        for keeper in keepers:
            keeper.last_model_path = url
        trainer.save_checkpoint(url, weights_only=False)
        return url

    def _log_notice(self, engine: Engine) -> None:
        """Once after the first round, and once more when a save has been timed."""
        seconds, logged = self._saver.seconds, self._logged_notice_for
        has_run_a_round = engine.steps - self._began[1] >= engine.settings.sync_every
        if has_run_a_round and (logged is None or (seconds and not logged)):
            self._logged_notice_for = seconds
            if "SLURM_JOB_ID" in os.environ or of_kind(self._trainer, DiLoCoCheckpoint):
                rank_zero_info(f"DiLoCo: {self._notice()}")

    def _notice(self) -> str:
        strategy, settings = self._strategy, self._strategy.settings
        assert strategy.engine is not None
        step_seconds = (time.monotonic() - self._began[0]) / max(1, strategy.engine.steps - self._began[1])
        steps = 1 if strategy.exchange else math.ceil(settings.sync_every / settings.fragments) + settings.overlap_steps
        wait, save = steps * step_seconds, self._saver.seconds
        return (
            f"A pre-emption needs a lead time of about {wait + 2 * save:.1f} s: up to {wait:.1f} s to the next sync, "
            + (f"and {save:.1f} s each for its save and one in flight." if save else "plus a save, not timed yet.")
        )
