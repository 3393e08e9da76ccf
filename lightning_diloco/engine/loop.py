"""DiLoCo's loop: local steps, then `G -= outer_step(mean(G - x))` and `x = G`, one fragment at a time."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_diloco.algorithm.rule import Ending
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.groups import Groups
from lightning_diloco.engine.contribution import prepare_contribution
from lightning_diloco.engine.counters import Number, RoundCounters
from lightning_diloco.engine.front_end import Requests
from lightning_diloco.engine.left_out import LeftOutHandler
from lightning_diloco.engine.meetings import Flag, Header, meet
from lightning_diloco.engine.optimizer_hooks import OptimizerHooks
from lightning_diloco.engine.timing import BlockedTime, StepTimer
from lightning_diloco.engine.transport import (
    Contribution,
    PendingSync,
    PreemptedError,
    SyncReport,
    SyncResult,
    Transport,
    Tuner,
)
from lightning_diloco.weights.swap import WeightSwap

# The step after which the options are chosen, unless a sync is due before.
TUNING_STEP = 5


class Loop:
    """Counts inner steps and runs the syncs, for `Fit` and `ManualLoop`.

    Every rank must make the same calls in the same order.
    Tuning replaces `transport`, `weights`, `swap`, `settings` and `schedule`, so keep no reference to them.
    """

    def __init__(
        self,
        transport: Transport,
        optimizers: list[Optimizer],
        groups: Groups,
        requests: Requests,
        tuner: Tuner,
    ) -> None:
        self.groups = groups
        self._optimizers = optimizers
        self._requests = requests
        self._tuner = tuner
        self._use(transport)
        self.counters = RoundCounters(self.schedule.fragments, transport.is_site)
        self.blocking = BlockedTime(self.weights.device, groups)
        self._step_timer = StepTimer(self.blocking)
        self.tuning_seconds = 0.0
        self.steps = 0
        self._next_sync = 0
        # The syncs that have started but are not applied yet, oldest first.
        self._in_flight: deque[tuple[PlannedSync, PendingSync]] = deque()
        # The step at which each fragment last became `x = G`.
        self.synced_at = [0] * self.schedule.fragments
        # The last step at which the run ended or `G` was replaced. An ending at that step has no momentum to undo.
        self.ended_at = 0
        # Whether this replica has finished.
        self.finished = False
        # Whether the whole run is ending, and whether it is over. Another replica may have ended it.
        self.is_ending = False
        self._is_over = False
        self._applied: list[SyncResult] = []
        self._shared_settings: Mapping[str, Any] = {}
        self.writes = transport.weights.writes
        self.writes.due_in = self._due_in
        self.writes.is_watching = bool(optimizers)
        self._hooks = OptimizerHooks(self._before_optimizer, self.writes.after_optimizer)
        for optimizer in optimizers:
            self._hooks.add(optimizer)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Follow an optimizer that was built after the loop. One that is known already is ignored."""
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            self._hooks.add(optimizer)

    def _before_optimizer(self) -> None:
        self.writes.before_optimizer()
        self.weights.note_trainable(is_stepping=True)

    def _due_in(self, steps: int) -> Collection[str]:
        """Return the parameters whose sync is due exactly so many steps from now."""
        step = self.steps + steps
        if self.schedule.step_of(self._next_sync) > step:
            return ()
        due = self.schedule.due(self.schedule.syncs_by(step - 1), step)
        return sorted(self.weights.names_in([planned.fragment for planned in due]))

    def _use(self, transport: Transport) -> None:
        settings = transport.settings
        self.transport = transport
        self.weights = transport.weights
        self.swap = WeightSwap(transport.weights)
        self.settings = settings
        self.schedule = settings.schedule
        self.left_out = LeftOutHandler(self._optimizers, settings)

    def step(self, count: int = 1) -> None:
        """Count inner steps, start the syncs that are due, and apply the syncs whose overlap has passed."""
        self._step_timer.end_steps(count)
        sizes = self.writes.end_step()
        for _ in range(count):
            self._step(*sizes)
            sizes = 0.0, 0.0

    def _step(self, written_size: Number, stepped_size: Number) -> None:
        self.weights.note_trainable()
        try:
            if self.settings.to_tune and self.steps + 1 >= min(TUNING_STEP, self.schedule.step_of(0)):
                self._tune()
        finally:  # a site may be pre-empted while it joins, and its save must include this step
            self.steps = self.steps + 1
            self.finished = False
            self.counters.add_step(written_size, stepped_size)
        if self.settings.to_tune:
            self.blocking.wait_for_device()  # otherwise the steps would be timed too short
            return
        must_send_now = self.transport.is_site and self._keep_pace()
        if must_send_now or self.steps >= self.schedule.step_of(self._next_sync):
            self._start(self.schedule.due(self._next_sync, self.steps, at_least=must_send_now))
        self._apply_until(self.steps)
        if self.steps in self.schedule.opening_steps:
            self._review_options()

    def finish(self, is_pause: bool = False) -> None:
        """Sync the last, partial round. Afterwards the model holds the global weights.

        With `is_pause`, the rule's ending is skipped, so the run keeps its momentum.
        """
        if not self.finished:
            self._close_round(is_pause)
            self._end(is_pause)

    def sync_for_data(self) -> None:
        """Sync now, because this site has nothing left to train. That deals it more, unless the run is ending."""
        self._close_round(is_pause=False, at_least=1)

    def sync_for_data_or_end(self) -> None:
        self.sync_for_data()
        if self.is_ending:
            self._end()

    def _close_round(self, is_pause: bool, at_least: int = 0) -> None:
        self._tune()
        self._apply_until(math.inf)
        has_ending = self.weights.rule.has_ending and not is_pause
        count = max(at_least, sum(step < self.steps for step in self.synced_at))
        if has_ending and self.owes_ending:
            count = self.schedule.fragments
            self.weights.note_trainable()  # otherwise a fragment without new steps would count as frozen
        planned_syncs = self.schedule.due(self._next_sync, self.steps, at_least=count, is_closing=True)
        if has_ending:
            planned_syncs = [planned._replace(ending=self._ending_of(planned.fragment)) for planned in planned_syncs]
        self._start(planned_syncs)
        self._apply_until(math.inf)

    @property
    def owes_ending(self) -> bool:
        """Whether the rule has an ending that has not been applied at this step."""
        return self.weights.rule.has_ending and self.ended_at < self.steps

    def _ending_of(self, fragment: int) -> Ending:
        return Ending.PLAIN_MEAN if self.synced_at[fragment] < self.steps else Ending.UNDO_MOMENTUM

    def _start(self, planned_syncs: Sequence[PlannedSync]) -> None:
        """Start to send each fragment's `G - x`."""
        if self._is_over:
            return
        for planned in planned_syncs:
            with self._blocked(planned.step):
                pending = self.transport.start(planned, self._contribution_to(planned))
            self._in_flight.append((planned, pending))
            self._next_sync = planned.number + 1

    def _contribution_to(self, planned: PlannedSync) -> Contribution:
        has_peers = self.transport.is_site or self.transport.replicas > 1
        is_guarded = self.settings.outlier_factor is not None and has_peers
        step_seconds = self._step_timer.take_mean()
        return prepare_contribution(planned, self.weights, self.counters, self._requests(), is_guarded, step_seconds)

    def _apply_until(self, step: float) -> None:
        """Wait for the syncs in flight that are due by `step`, and apply them."""
        while self._in_flight and self._in_flight[0][0].apply_at <= step:
            planned, pending = self._in_flight[0]
            with self._blocked(planned.step):
                unsent = self.writes.unsent(self.weights.names_in([planned.fragment]), self.round)
                result = pending.result()
                self.weights.apply(result.fragments, result.buffers, result.step)
                self.writes.write(unsent)
            while self._in_flight and self._in_flight[0][0].number < result.next_sync:
                self._in_flight.popleft()
            self._note_applied(result)

    def _apply(self, result: SyncResult) -> None:
        with self._blocked(result.step):
            self.weights.apply(result.fragments, result.buffers, result.step)
        self._note_applied(result)

    def _note_applied(self, result: SyncResult) -> None:
        self.steps = max(self.steps, result.step)
        self._next_sync = max(self._next_sync, result.next_sync)
        for fragment in result.fragments:
            self.synced_at[fragment] = self.steps
            self.counters.clear(fragment)
        if result.is_over:
            self._in_flight.clear()
        self.is_ending = self.is_ending or result.is_ending
        self._is_over = result.is_over
        self._applied.append(result)
        if result.sync:
            self._restart_left_out(result.sync)

    def _keep_pace(self) -> bool:
        """Jump ahead if the others are closing a sync without this replica. Return whether it must send now."""
        progress = self.transport.poll(self.steps, self._next_sync)
        if progress.flags:
            self._applied.append(SyncResult(self._next_sync, self.steps, flags=progress.flags))
        if progress.applies_early:
            self._apply_until(math.inf)
        self.steps = max(self.steps, progress.closing_step)
        return bool(progress.closing_step)

    def _restart_left_out(self, sync: SyncReport) -> None:
        if self.left_out.announce(sync, self.transport.replica):
            with self._blocked():
                self.settle()
                self.weights.overwrite_local()
            self.weights.clear_error_feedback()
            self.left_out.reset_optimizers(sync, self.transport.replica)

    def join(self, settings: Mapping[str, Any]) -> None:
        """Join the run, before the first step. `settings` holds further settings that all replicas must share."""
        self._shared_settings = settings
        self.writes.restart()
        if self.settings.to_tune:  # a run can't be joined until its options are chosen
            return
        with self._blocked():
            result = self.transport.join(self.steps, settings)
        self.settings = self.settings.with_saved_rule(self.transport.settings.rule_options())
        self.schedule = self.settings.schedule
        self._apply(result)
        self._next_sync = result.next_sync
        if overdue := self.schedule.due(self._next_sync, self.steps):
            # The state was saved while waiting for these syncs.
            # Their first start has already consumed `weights.trained` and the error feedback.
            self.weights.note_moved()
            self.weights.clear_error_feedback()
            self._start(overdue)
            with suppress(PreemptedError):  # the first step will wait for these syncs again
                self._apply_until(self.steps)

    def _tune(self) -> None:
        """Choose the options that are still open, starting with the next step, and then join the run."""
        if self.settings.to_tune:
            step = self.steps + 1
            step_seconds = self._step_timer.median
            # Meet at the next step, so that a lagging replica catches up to that step.
            self._meet(Header("the choice of options", step))
            before = self.blocking.seconds
            with self._blocked():
                self.take_options(self._tuner.choose(self.settings, self.weights, step, step_seconds))
            self.tuning_seconds = self.blocking.seconds - before
            self.join(self._shared_settings)

    def _review_options(self) -> None:
        """Let the tuner revise its choice after a sync of the opening, when nothing is in flight and `x = G`."""
        sync = self._applied[-1].sync if self._applied else None
        if sync is None or sync.timing is None:
            return
        before = self.blocking.seconds
        with self._blocked():
            if settings := self._tuner.review(max(sync.timing.steps.values(), default=0.0)):
                self.take_options(settings)
                self._next_sync = self.schedule.syncs_by(self.steps)
        self.tuning_seconds += self.blocking.seconds - before

    def take_options(self, settings: Settings) -> None:
        """Switch to other options, which resets the outer momentum.

        All fragments must have had their last sync at the same step.
        """
        if settings.summary() == self.settings.summary():  # a second, identical layout would waste memory
            self.settings = settings
            return
        previous = self.transport
        with self.swap.global_weights():
            previous.weights.leave_device()  # so that the device never holds two layouts
            transport = self._tuner.build(settings)
            transport.weights.take_over(previous.weights)
        previous.close()
        self._use(transport)
        self.counters.split(settings.fragments)
        self.synced_at = self.synced_at[:1] * settings.fragments

    def abandon_round(self) -> None:
        """End the run with the global weights as they are, and drop the local steps since the last sync."""
        self._tune()
        self.finished = False
        self.settle()
        self._end()
        with self.writes.ignored():
            self.weights.overwrite_local()
        self.synced_at = [self.steps] * len(self.synced_at)

    def _end(self, is_pause: bool = False) -> None:
        with self._blocked():
            result = self.transport.end(self.steps)
        self._apply(result)
        self._next_sync = result.next_sync
        self.finished = True
        if not is_pause:
            self.ended_at = self.steps
        if self.schedule.overlap_steps:  # no sync will bring together what the replicas changed during the last one
            self.weights.buffers.adopt({})

    def take_results(self) -> list[SyncResult]:
        """Return the results that have been applied since the last call."""
        results = self._applied
        self._applied = []
        return results

    @property
    def step_seconds(self) -> float:
        return self._step_timer.latest

    @property
    def round(self) -> int:
        return self.schedule.round_of(self.steps)

    def meet(self, occasion: str, signature: int = 0, flags: Flag = Flag.NONE, fingerprint: int = 0) -> list[Header]:
        """Check that all ranks of the job are about to do the same thing."""
        return self._meet(Header(occasion, self.steps, signature=signature, flags=flags, fingerprint=fingerprint))

    def _meet(self, header: Header) -> list[Header]:
        header = replace(header, batches=self.counters.batches, optimizer_steps=self.counters.optimizer_steps)
        with self._blocked():
            self.settle()
            headers = meet(header, self.groups)
        self._step_timer.note_interruption()
        return headers

    def settle(self) -> list[tuple[PlannedSync, SyncResult]]:
        """Let the syncs in flight settle without applying them. Return the results that a save must store."""
        return [(planned, result) for planned, pending in self._in_flight if (result := pending.settle())]

    def continue_from(
        self, steps: int, synced_at: Sequence[int], in_flight: Sequence[tuple[PlannedSync, PendingSync]]
    ) -> None:
        self.steps = steps
        self._next_sync = self.schedule.syncs_by(steps)
        self.finished = False
        self.synced_at = list(synced_at)
        self._in_flight = deque(in_flight)

    def rebase(self, names: Collection[str]) -> bool:
        """Make these parameters' current values the new `G`. All ranks must have written the same values.

        Return False, and change nothing, at a site, which may not replace `G`.
        """
        if self.transport.is_site:
            return False
        self.weights.rebase(names)
        if self._in_flight:  # its update would otherwise move what was written
            self.writes.add(names)
        self.ended_at = self.steps  # a run that stops here must end with what was written
        return True

    def check_can_rewind(self) -> None:
        """Raise unless the outer state may be replaced by a saved one."""
        if self.transport.is_site:
            raise ValueError("With `exchange` the store holds the outer state. Restore only the inner optimizer's.")

    @property
    def steps_to_agree(self) -> int:
        """The most steps that it takes for a rank's request to reach all ranks of the job."""
        if self.transport.is_site:
            return 1
        return math.ceil(self.schedule.steps_between_syncs) + self.schedule.overlap_steps

    def describe_replicas(self) -> str:
        """Return a description such as "4 replicas of 8 ranks"."""
        return self.transport.describe_replicas(self.steps)

    def note_validation(self, loss: float) -> None:
        figures = {"validation_loss": loss, "validation_step": self.steps}
        self.counters.figures |= figures
        # No sync follows a run's last validation, so the counters alone would never pass that one on.
        self.transport.publish(figures)

    def note_ended_at(self, step: int) -> None:
        self.ended_at = step

    def global_weights(self, survives_errors: bool = False) -> AbstractContextManager[None]:
        """Return a context in which the model holds the global weights. It sends nothing between replicas."""
        return nullcontext() if self.finished else self.swap.global_weights(survives_errors)

    def close(self) -> None:
        self._hooks.remove()
        self.weights.leave_device()
        self.transport.close()

    @contextmanager
    def _blocked(self, step: int | None = None) -> Iterator[None]:
        """Time a block in which the replicas meet. What it writes to the weights is not the user's doing."""
        with self.blocking.during(self.schedule.round_of(self.steps if step is None else step)), self.writes.ignored():
            yield
