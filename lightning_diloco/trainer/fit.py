"""Runs the outer loop from Lightning's hooks during one call of `fit`, and acts on what the ranks have agreed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_diloco import random_state
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.checkpoint.sources import CheckpointSource
from lightning_diloco.comm.peer_waits import PeerError
from lightning_diloco.comm.tensors import parameters_of
from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import SAVE, Flag
from lightning_diloco.engine.transport import PreemptedError
from lightning_diloco.patches import Patch
from lightning_diloco.replica.replica import Replica
from lightning_diloco.startup import build_loop
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.trainer import checks
from lightning_diloco.trainer.checkpoint_callback import awaits_epoch_end
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.hook_weights import HookWeights
from lightning_diloco.trainer.lockstep import (
    Lockstep,
    TrainerCatchUp,
    has_limit,
    is_last_epoch,
    is_out_of_steps,
    steps_left,
    why_stopping,
)
from lightning_diloco.trainer.preemption import Preemption
from lightning_diloco.trainer.report import Report, batch_size
from lightning_diloco.trainer.resume.data import DataPosition
from lightning_diloco.trainer.resume.hooks import HookProgress
from lightning_diloco.trainer.resume.progress import ProgressLog
from lightning_diloco.trainer.resume.reloads import Reloads
from lightning_diloco.trainer.resume.resumption import Resumption
from lightning_diloco.trainer.saves import Saves
from lightning_diloco.trainer.scores import UNTRAINED, Scores, Version
from lightning_diloco.trainer.sites.site import SiteFit
from lightning_diloco.trainer.stock_callbacks import (
    StockCallbacks,
    anyone_may_use_weights_in,
    callbacks_of_type,
)


class Phase(Enum):
    # Before the first batch of an epoch, and after the last.
    BETWEEN_EPOCHS = auto()
    IN_EPOCH = auto()
    # Between a batch's last hook and its validation.
    AFTER_BATCH = auto()


class Fit:
    """The state of one call of `fit`. `callback.py`, `compat/loops.py` and the strategy call its methods.

    The object outlives the call, so that the run can still be saved afterwards.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer = trainer
        self._settings = settings
        self._store: StoreExchange | None = None
        # Set when a site starts to train.
        self.site: SiteFit | None = None
        self._schedules_span_run = False
        self._until_return = ExitStack()
        self._preemption = Preemption(trainer)
        self.data = DataPosition(trainer.strategy.root_device, lambda: trainer.current_epoch)
        self.reloads = Reloads(trainer)
        self.hook_progress = HookProgress(trainer)
        self._resumption: Resumption | None = None
        # Where in an epoch the resumed save was made: before the end of a "batch" or a "validation", or "done".
        # None unless a resumed epoch is about to continue.
        self.resumed_phase: str | None = None
        self._is_set_up = False
        self.has_loop = False
        self.phase = Phase.BETWEEN_EPOCHS
        # The flags of the syncs that the latest batch applied.
        self._agreed_flags = Flag.NONE
        self._has_synced = False
        self._has_stepped = False
        self._must_exit = False
        self._is_first_batch = True
        # How many of the loop's steps Lightning has counted too.
        self._steps = 0
        self._validated_at: int | None = None
        # The random state that training will continue from. It is set only during validation and after training.
        self._training_rng: dict[str, Any] | None = None

    @contextmanager
    def running(self, is_searching: Callable[[], bool]) -> Iterator[None]:
        """Span the call of `fit`. `is_searching` tells whether the learning rate finder has taken the Trainer over."""
        with self._until_return:
            self._until_return.enter_context(self._preemption.handling_signals())
            self._until_return.enter_context(
                Patch.TRAINER_SAVE.surround(self._trainer, lambda: nullcontext() if is_searching() else self._saving())
            )
            try:
                yield
            except PeerError:
                # Collectives that are queued on the GPU would hold up every copy to the host until `timeout`.
                self._trainer.strategy.abort_groups()  # type: ignore[attr-defined]
                raise

    def setup(
        self, replica: Replica, saves: Saves, source: CheckpointSource | None, store: StoreExchange | None
    ) -> None:
        self._replica = replica
        self._store = store
        self._saves = saves
        self._resumption = Resumption(self._trainer, replica, source) if source else None
        self._progress = ProgressLog(self._trainer, replica, self.data, self.hook_progress)
        self._is_set_up = True

    def before_training(self, has_loaders: bool) -> None:
        # Lightning builds the loaders this early only to answer `estimated_stepping_batches`.
        self._schedules_span_run = has_loaders
        if self._resumption:
            self.resumed_phase = self._resumption.restore_loops()
            self._resumption.restore_loaders(self.reloads)

    def take_resumed_phase(self) -> str | None:
        phase = self.resumed_phase
        self.resumed_phase = None
        return phase

    def after_loops(self) -> None:
        """End a resumed run that had nothing left to train. Only in that case is `_resumption` still set."""
        if self._resumption and self._resumption.source.manifest:
            self._end_without_training(self._resumption.source)
            if is_out_of_steps(self._trainer):
                trainer_state.count_epoch_cut_short(self._trainer)

    def _end_without_training(self, source: CheckpointSource) -> None:
        """Build and end the loop without training, so that `trainer.save_checkpoint` still has the outer state."""
        loop = self._build_loop()
        if min(loop.synced_at) == loop.steps and not loop.owes_ending:
            if self._store:
                rank_zero_warn(
                    f"NOTHING WILL BE TRAINED: {source.url} is from the end of the run at {self._store.url}. Raise "
                    "`max_steps` or `max_epochs` to extend it, or give a new run a new URL and checkpoint folder."
                )
            loop.abandon_round()
            # A hook may have written to the weights after the last sync, as weight averaging does.
            if source.progress.get("has_ended"):
                source.load_weights(self._replica, strict=False)
            return
        # The checkpoint was saved before the run's last sync or during the wait for it, so make that sync now.
        self._join()
        loop.weights.note_moved()
        self._advance(loop.finish)
        if not loop.finished:
            self._preemption.exit_unsaved()
        if self._saves.callbacks:
            self._saves.save_last()

    def start_training(self) -> None:
        """Build the loop and join the run. This follows the `on_train_start` hooks, which may change the weights."""
        trainer = self._trainer
        if self._store:
            saved = dict(self._resumption.source.progress) if self._resumption else {}
            self.site = SiteFit(
                trainer, self._replica, self._store, self._schedules_span_run, saved, self._advance, self._must_leave
            )
        loop = self._build_loop()
        self._join()
        self._stock = StockCallbacks(trainer, loop, lambda: self._has_synced)
        for patch in chain(self._stock.patches(self._global_weights_for_save), self.hook_progress.patches()):
            self._until_return.enter_context(patch)
        self._scores.watch_callbacks()
        for optimizer in trainer.optimizers:
            # This hook sees the steps that bypass Lightning. Lightning's hook sees the steps that a GradScaler skips.
            self._until_return.callback(optimizer.register_step_pre_hook(self.note_optimizer_step).remove)
            self._until_return.callback(optimizer.register_step_post_hook(self._progress.note_weights_moved).remove)
        if self._resumption:
            self._resumption.restore_rank(self.data, loop.weights.buffers)
            if unfinished := self._resumption.unfinished_hook():
                self.hook_progress.resume(*unfinished)
        self._resumption = None  # frees the loaded checkpoint
        if self.site:
            self.site.after_joining(loop, self.data, is_in_epoch=self.resumed_phase is not None)
            if self._agreed_flags & (Flag.PREEMPT | Flag.REQUEUE):
                self._preemption.exit_unsaved()
            trainer.should_stop |= bool(self._agreed_flags & Flag.STOP)

    def _must_leave(self) -> bool:
        return bool(self._agreed_flags & (Flag.STOP | Flag.OUT_OF_TIME | Flag.PREEMPT | Flag.REQUEUE))

    def _build_loop(self) -> Loop:
        trainer = self._trainer
        replica = self._replica
        source = self._resumption.source if self._resumption else None
        if source:
            source.load_requires_grad(replica)
        self.loop = loop = build_loop(
            replica.model,
            replica.parameters,
            list(trainer.optimizers),
            replica.groups,
            self._settings,
            self._store,
            self._front_end(),
            self.site.data if self.site else None,
        )
        self._until_return.callback(loop.close)
        if source:
            source.load_outer_state(loop)
        self.has_loop = True
        self._steps = loop.steps
        saved = source.progress if source else {}
        self._lockstep = Lockstep(trainer, loop)
        self._hook_weights = HookWeights(loop, saved.get("rewrites", 0))
        self._scores = Scores(trainer, self._version, saved.get("scores", {}), self._until_return)
        return loop

    def _front_end(self) -> FrontEnd:
        trainer = self._trainer
        module = self._trainer.lightning_module
        return FrontEnd(
            requests=self._requests,
            # Where `configure_optimizers` returns None, Lightning puts in an optimizer without parameters.
            gives_all_optimizers=any(map(parameters_of, trainer.optimizers)),
            broadcast_buffers=self._replica.layout.broadcast_buffers,
            first_global_step=lambda: self._first_global_step if module.automatic_optimization else None,
            has_resumed=lambda: self._has_resumed,
            why_stopping=partial(why_stopping, trainer),
            steps_left=partial(steps_left, trainer),
        )

    def _version(self) -> Version:
        return max(self.loop.synced_at), self._hook_weights.rewrites

    def _join(self) -> None:
        """Join the run. A failure here triggers no save, because nothing has been trained yet."""
        trainer = self._trainer
        loop = self.loop
        self._first_global_step = trainer.global_step - loop.steps
        self._has_resumed = loop.steps > 0
        if loop.transport.is_site:
            checks.check_schedulers_can_jump(trainer)
        try:
            loop.join({"max_steps": trainer.max_steps})
        except PreemptedError:
            self._preemption.exit_unsaved()
        loop.take_results()
        self._follow_steps()
        self._report = Report(trainer, loop)
        self._saves.begin(loop.steps, self._resumption.source.url if self._resumption else None)
        self._preemption.begin(loop, self._saves)

    def _requests(self) -> Flag:
        flags = self._preemption.requests | self._saves.requests() | self._lockstep.stop_request()
        return flags | Flag.VALIDATE if trainer_state.is_validation_due_by_clock(self._trainer) else flags

    @property
    def is_validation_agreed(self) -> bool:
        return bool(self._agreed_flags & Flag.VALIDATE)

    def epoch_start(self) -> AbstractContextManager[None]:
        """Return the context for the `on_train_epoch_start` hooks, which a resumed epoch doesn't run again."""
        return self._around_epoch_hook("on_train_epoch_start") if self.resumed_phase is None else nullcontext()

    def _around_epoch_hook(self, hook: str) -> AbstractContextManager[None]:
        return (
            self._hook_weights.global_weights(f"`{hook}`")
            if anyone_may_use_weights_in(self._trainer, hook)
            else nullcontext()
        )

    def start_epoch(self) -> None:
        checks.check_epoch_lengths(self._trainer, self.loop.groups)
        self._lockstep.start_epoch()
        if self.site:
            self.site.start_epoch()

    def before_next_epoch(self) -> None:
        """Let a site wait for its next data before Lightning decides whether there is another epoch."""
        if self.site and self.site.epochs and not self.loop.finished:
            self._agreed_flags = Flag.NONE
            self.site.before_epoch()
            self._act_on_flags(at_once=True)

    def before_drawing_batch(self) -> None:
        if self.site:
            self.site.before_drawing_batch()
        self._progress.draw_batch(self.loop.counters)

    def start_batch(self, batch: Any) -> None:
        trainer = self._trainer
        loop = self.loop
        self.phase = Phase.IN_EPOCH
        self._global_step_at_batch_start = trainer.global_step
        loop.counters.note_batch(trainer_state.batches_seen(trainer), self._global_step_at_batch_start)
        self._lockstep.start_batch()
        if self._is_first_batch:
            self._is_first_batch = False
            loop.meet("its first batch")
            first_batch = checks.first_batch_checksum(trainer, batch, self._replica.training_shard)
            checks.check_first_batches_differ(loop.groups.all_data.gather_objects(first_batch))
            checks.check_batch_is_common(self._replica, batch)
            self._report.print_layout(batch)

    def note_backward(self, loss: Tensor) -> None:
        self._progress.note_backward()
        self.loop.weights.note_trainable()
        if not self._trainer.lightning_module.automatic_optimization:
            self.loop.counters.note_backward(loss)

    def note_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._has_stepped = True
        self.loop.add_optimizer(optimizer)

    def end_batch(self, outputs: Any, batch: Any) -> None:
        trainer = self._trainer
        loop = self.loop
        self._progress.end_batch()
        loop.counters.note_batch(loop.counters.batches, trainer.global_step)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            # Lightning has divided the loss by the accumulation count.
            loop.counters.add_loss(loss.detach().float() * trainer.accumulate_grad_batches)
        if loop.transport.is_site:
            loop.counters.add_samples(batch_size(batch) or 1)

        self._has_synced = False
        self._agreed_flags = Flag.NONE
        meeting = self._lockstep.data_meeting()
        if meeting and not self._lockstep.may_lag:
            loop.meet(meeting, signature=loop.counters.batches)
        # A custom `optimizer_step` may skip the step. It counts anyway, as `global_step` advances on every replica.
        if self._has_stepped or trainer.global_step > self._global_step_at_batch_start:
            self._step()
        if self._lockstep.may_lag and (meeting or is_out_of_steps(trainer) or trainer_state.is_validation_due(trainer)):
            self._catch_up(outputs, batch)
            if meeting and not (self._agreed_flags & Flag.STOP or is_out_of_steps(trainer)):
                loop.meet(meeting, signature=loop.counters.batches)
        if self.site:
            self.site.after_step()
        is_told_to_stop = bool(self._agreed_flags) and self._follow_stop()
        is_complete = is_out_of_steps(trainer) or (trainer.is_last_batch and is_last_epoch(trainer))
        if is_told_to_stop or is_complete:
            # A job that runs out of time leaves the rest of its run to a later job, or to the other sites.
            has_more = bool(self._store) or (has_limit(trainer) and not is_complete)
            self._advance(partial(loop.finish, is_pause=bool(self._agreed_flags & Flag.OUT_OF_TIME) and has_more))

    def _follow_stop(self) -> bool:
        """Stop the Trainer if the ranks have agreed to, and return whether they have."""
        steps = self.loop.steps
        if self._agreed_flags & Flag.OUT_OF_TIME and self._store:
            self._agreed_flags |= Flag.STOP
            rank_zero_info(f"DiLoCo: `max_time` is reached, so this site leaves at step {steps}. The run stays open.")
        elif self._agreed_flags & Flag.OUT_OF_TIME:
            rank_zero_info(f"DiLoCo: `max_time` is reached, so training stops with the sync at step {steps}.")
        self._trainer.should_stop |= Flag.STOP in self._agreed_flags
        return Flag.STOP in self._agreed_flags

    def _step(self) -> bool:
        """Count one step in the loop, and return whether the run goes on."""
        self._has_stepped = False
        self._steps = self._steps + 1
        if self.site:
            self.site.before_step()
        self._advance(self.loop.step)
        return Flag.STOP not in self._agreed_flags

    def _catch_up(self, outputs: Any = None, batch: Any = None) -> None:
        def end_earlier_batch() -> None:
            for callback in callbacks_of_type(self._trainer, ModelCheckpoint):
                callback.on_train_batch_end(self._trainer, self._trainer.lightning_module, outputs, batch, 0)
            self._stock.save_as_due()
            self._act_on_flags(at_once=True)
            self._agreed_flags = Flag.NONE

        if not (self._agreed_flags & Flag.STOP or self.loop.finished):
            TrainerCatchUp(self._trainer, self.loop, self._step, end_earlier_batch).run()

    def _advance(self, action: Callable[[], None]) -> None:
        """Call a method of the loop, and act on its results.

        The call may jump ahead, find that the run has ended, be pre-empted or time out.
        """
        try:
            action()
        except PreemptedError as error:
            self._agreed_flags |= error.flags
        except TimeoutError:  # unlike a failed collective, a timeout leaves a state that can be saved
            self._follow_steps()
            self._saves.save_last()
            raise
        self._follow_steps()
        results = self.loop.take_results()
        for result in results:
            self._agreed_flags |= result.flags
        if syncs := [result.sync for result in results if result.sync]:
            self._has_synced = True
            self._report.add(syncs)

    def _follow_steps(self) -> None:
        """Advance the Trainer to the loop's step if the loop has jumped, and stop the Trainer if the run is ending."""
        trainer = self._trainer
        loop = self.loop
        if loop.steps > self._steps:
            trainer_state.skip_steps(trainer, loop.steps - self._steps, self._intervals_that_jump())
            self._steps = loop.steps
        has_ended_last_epoch = loop.finished and trainer.is_last_batch and is_last_epoch(trainer)
        if loop.is_ending and not (is_out_of_steps(trainer) or has_ended_last_epoch):
            self._agreed_flags |= Flag.STOP
            trainer.should_stop = True

    def _intervals_that_jump(self) -> tuple[str, ...]:
        """Return the kinds of scheduler that follow the run's step. With dealt data, the others follow the data."""
        if not (self.site and self.site.epochs):
            return "step", "epoch"
        return () if self.site.epochs.schedules_by_data else ("step",)

    def after_batch(self) -> bool:
        """Save, stop or exit as the ranks have agreed.

        Return whether this rank must validate now, even if its own batch count doesn't call for it.
        """
        trainer = self._trainer
        agreed = Flag.NONE
        self.phase = Phase.AFTER_BATCH
        self._stock.save_as_due()
        if self.loop.finished:
            # A replica that has skipped steps ends at a later batch, where a validation may be due.
            due = Flag.VALIDATE if self._lockstep.may_lag and trainer_state.is_validation_due(trainer) else Flag.NONE
            agreed = self._lockstep.agree_on_stopping("the end of training", due)
        elif self._lockstep.all_ask_to_stop():
            self._advance(self.loop.finish)
        if self._agreed_flags or self._has_synced or self._must_exit or self._saves.callbacks:
            self._act_on_flags(at_once=not awaits_epoch_end(trainer))
        self.phase = Phase.IN_EPOCH
        return Flag.VALIDATE in agreed

    def _act_on_flags(self, at_once: bool) -> None:
        self._saves.queue_due(self.loop, self._agreed_flags)
        self._must_exit |= bool(self._agreed_flags & (Flag.PREEMPT | Flag.REQUEUE)) and not self.loop.finished
        if self._has_synced:
            self._preemption.log_lead_time()
        if at_once:
            self._save_and_exit_as_agreed()

    def _save_and_exit_as_agreed(self) -> None:
        if self._must_exit:
            self._preemption.save_and_exit()
        self._saves.flush()

    @contextmanager
    def validation(self) -> Iterator[None]:
        with random_state.isolated(self._replica.device) as self._training_rng:
            if self._trainer.sanity_checking:
                yield
            else:
                self.loop.meet("validation")
                self._scores.watch_schedulers()
                self._scores.start_validation(self.loop.settings.sync_every)
                self._validated_at = self.loop.steps
                self._progress.note_extra_state()
                with self._hook_weights.global_weights("validation"):
                    yield
                self._lockstep.agree_on_stopping("the step after validation")
        self._training_rng = None

    def start_scoring(self) -> None:
        if anyone_may_use_weights_in(self._trainer, "on_validation_start", "on_validation_epoch_start"):
            self._hook_weights.note_scored()

    def end_scoring(self) -> None:
        self._scores.end_validation()
        self._report.note_validation()

    def figures(self) -> dict[str, float]:
        return {} if self._is_first_batch else self._report.figures()

    @contextmanager
    def epoch_end(self) -> Iterator[None]:
        trainer = self._trainer
        self.phase = Phase.BETWEEN_EPOCHS
        self._progress.end_batch()
        # The last batch's hook is skipped when `on_train_batch_start` returns -1, or a stream ends early.
        self._lockstep.end_epoch(self._catch_up)
        if self.site:
            self.site.end_epoch()
        is_complete = is_out_of_steps(trainer) or (is_last_epoch(trainer) and not trainer.should_stop)
        if is_complete and not self.loop.finished:
            self._finish_outside_batch()
        self._scores.watch_schedulers()
        with self._around_epoch_hook("on_train_epoch_end"):
            yield
        self._save_and_exit_as_agreed()
        self._lockstep.agree_on_stopping("the start of the next epoch")

    def _finish_outside_batch(self) -> None:
        self._advance(self.loop.finish)
        self._stock.average_last_round()

    def end_training(self) -> None:
        loop = self.loop
        if not loop.finished and self._validated_at == loop.steps and self._version() != UNTRAINED:
            self._advance(loop.abandon_round)  # an early stop keeps the weights that were scored
        elif not loop.finished:
            self._finish_outside_batch()
        if not loop.finished:  # the job was pre-empted while it waited for the last sync
            self._act_on_flags(at_once=True)
        self._report.print_summary()

    def after_training(self) -> None:
        self._saves.saver.wait()
        self._hook_weights.check_ranks_agree(self._replica.layout.broadcast_buffers)
        self._training_rng = random_state.capture(self._replica.device)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        can_restore = self._resumption is None or self._resumption.has_restored_loops
        if self.has_loop:
            has_hooks = anyone_may_use_weights_in(self._trainer, "on_save_checkpoint")
            with (
                self.loop.blocking.saving(),
                self._stock.averages_swapped_out() if self._trainer.validating else nullcontext(),
                self._global_weights_for_save() if has_hooks else nullcontext(),
            ):
                yield
        elif self._is_set_up and can_restore and self._trainer.optimizers:
            # Before training, build a temporary loop for the save, because later hooks may still change the weights.
            loop = self._build_loop()
            try:
                yield
                loop.weights.overwrite_local()
            finally:
                loop.close()
                self.has_loop = False
        else:
            yield

    @contextmanager
    def _global_weights_for_save(self) -> Iterator[None]:
        """Put the global weights into the model for the hooks of a save.

        Within a training step the local weights stay in place, because the backward pass needs them.
        """
        if self._progress.is_in_batch or self.loop.finished:
            yield
            return
        self.loop.meet(SAVE)
        with self._hook_weights.global_weights("a save", survives_errors=True):
            yield

    def progress(self) -> dict[str, Any]:
        if self._resumption and "phase" in self._resumption.source.progress:  # nothing has been trained since
            return dict(self._resumption.source.progress)
        progress = self._progress.record(self.loop.counters, self.phase is Phase.AFTER_BATCH, self._training_rng)
        written = self._hook_weights.written_so_far()
        rewrites = self._hook_weights.rewrites
        progress |= self.site.progress() if self.site else {}
        progress |= {"reloads": self.reloads.built, "has_ended": self.loop.finished}
        return progress | {"scores": self._scores.state(), "written": written, "rewrites": rewrites + bool(written)}
