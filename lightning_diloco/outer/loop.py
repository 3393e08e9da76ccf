"""DiLoCo's loop: local steps, then `G -= outer_step(mean(G - x))` and `x = G`, one fragment at a time."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_diloco.comm.groups import Groups
from lightning_diloco.outer.blocking import Blocking
from lightning_diloco.outer.header import CATCH_UP, Flag, Header, meet
from lightning_diloco.outer.offer import make_offer
from lightning_diloco.outer.pace import Pace
from lightning_diloco.outer.protocol import Exchange, Outcome, PreemptedError, Requests, Sync, Transfer, Tuner
from lightning_diloco.outer.restart import Restarts
from lightning_diloco.outer.rule import Ending
from lightning_diloco.outer.schedule import Slot
from lightning_diloco.outer.settings import Settings
from lightning_diloco.outer.swap import Swap
from lightning_diloco.outer.tally import Tally

# The step after which the options are chosen, unless a sync is due before.
TUNING_STEP = 5


class Loop:
    """`Fit` and `ManualLoop` drive this. Every rank must make the same calls in the same order.

    Tuning replaces `exchange`, `weights`, `swap`, `settings` and `schedule`, so keep no reference to them.
    """

    def __init__(
        self,
        exchange: Exchange,
        optimizers: Sequence[Optimizer],
        groups: Groups,
        requests: Requests,
        tuner: Tuner,
    ) -> None:
        self.groups, self._optimizers, self._requests, self._tuner = groups, optimizers, requests, tuner
        self._use(exchange)
        self._hooks = [opt.register_step_pre_hook(lambda *_: self.weights.note_trainable()) for opt in optimizers]
        self.tally = Tally(self.schedule.fragments, exchange.weighs_by_samples)
        self.blocking = Blocking(self.weights.device, groups)
        self._pace, self.tuning_seconds = Pace(self.blocking), 0.0
        self.steps = self._next_sync = 0
        # The syncs that have started but are not applied yet, oldest first.
        self._in_flight: deque[tuple[Slot, Transfer]] = deque()
        # The step at which each fragment last became `x = G`.
        self.synced_at = [0] * self.schedule.fragments
        # The last step at which the run has ended or `G` was replaced. An ending at that step has no momentum to undo.
        self.ended_at = 0
        # `finished` is this replica's state. The other two are the run's, which another replica may have ended.
        self.finished = self.is_ending = self._is_over = False
        self._applied: list[Outcome] = []
        self._shared_settings: Mapping[str, Any] = {}

    def _use(self, exchange: Exchange) -> None:
        settings = exchange.settings
        self.exchange, self.weights, self.swap = exchange, exchange.weights, Swap(exchange.weights)
        self.settings, self.schedule = settings, settings.schedule
        self.restarts = Restarts(self._optimizers, settings)
        self._is_guarded = settings.outlier_factor is not None and exchange.replicas > 1

    def step(self, count: int = 1) -> None:
        """Count inner steps, start the syncs that are due, and apply those whose time has come."""
        self._pace.end_steps(count)
        for _ in range(count):
            self._step()

    def _step(self) -> None:
        self.weights.note_trainable()
        try:
            if self.steps + 1 >= min(TUNING_STEP, self.schedule.step_of(0)):
                self._tune()
        finally:  # a site may be pre-empted while it joins, and its save holds this step
            self.steps, self.finished = self.steps + 1, False
            self.tally.add_step()
        if self.settings.to_tune:
            self.blocking.wait_for_device()  # or the steps would seem shorter than they are
            return
        is_hurried = self._keep_pace()
        self._start(self.schedule.due(self._next_sync, self.steps, at_least=is_hurried))
        self._apply_until(self.steps)
        if self.steps in self.schedule.opening_steps:
            self._review_options()

    def finish(self, is_pause: bool = False) -> None:
        """Sync the last, partial round. Afterwards the model holds the global weights.

        A run that only pauses goes without the rule's ending, and so keeps its momentum.
        """
        if self.finished:
            return
        self._tune()
        self._apply_until(math.inf)
        has_ending = self.weights.rule.has_ending and not is_pause
        count = sum(step < self.steps for step in self.synced_at)
        if has_ending and self.owes_ending:
            count = self.schedule.fragments
            self.weights.note_trainable()  # or a fragment without new steps would count as frozen
        slots = self.schedule.due(self._next_sync, self.steps, at_least=count, is_closing=True)
        self._start([slot._replace(ending=self._ending_of(slot.fragment)) for slot in slots] if has_ending else slots)
        self._apply_until(math.inf)
        self._end(is_pause)

    @property
    def owes_ending(self) -> bool:
        """Whether the rule's ending is still to be made."""
        return self.weights.rule.has_ending and self.ended_at < self.steps

    def _ending_of(self, fragment: int) -> Ending:
        return Ending.PLAIN_MEAN if self.synced_at[fragment] < self.steps else Ending.UNDO_MOMENTUM

    def _start(self, slots: Sequence[Slot]) -> None:
        for slot in () if self._is_over else slots:
            with self._blocked(slot.step):
                step_seconds = self._pace.take_mean()
                offer = make_offer(slot, self.weights, self.tally, self._requests(), self._is_guarded, step_seconds)
                self._in_flight.append((slot, self.exchange.start(slot, offer)))  # G - x
            self._next_sync = slot.number + 1

    def _apply_until(self, step: float) -> None:
        while self._in_flight and self._in_flight[0][0].apply_at <= step:
            slot, transfer = self._in_flight[0]
            with self._blocked(slot.step):
                outcome = transfer.result()  # G -= update
            while self._in_flight and self._in_flight[0][0].number < outcome.next_sync:
                self._in_flight.popleft()
            self._apply(outcome)

    def _apply(self, outcome: Outcome) -> None:
        with self._blocked(outcome.step):
            self.weights.apply(outcome.fragments, outcome.buffers)  # x = G
        self.steps, self._next_sync = max(self.steps, outcome.step), max(self._next_sync, outcome.next_sync)
        for fragment in outcome.fragments:
            self.synced_at[fragment] = self.steps
            self.tally.clear(fragment)
        if outcome.is_over:
            self._in_flight.clear()
        self.is_ending, self._is_over = self.is_ending or outcome.is_ending, outcome.is_over
        self._applied.append(outcome)
        if outcome.sync:
            self._restart_left_out(outcome.sync)

    def _keep_pace(self) -> bool:
        """A replica that sees a sync closing without it jumps to that step. Returns whether it must send now."""
        progress = self.exchange.poll(self.steps, self._next_sync)
        if progress.flags:
            self._applied.append(Outcome(self._next_sync, self.steps, flags=progress.flags))
        if progress.applies_early:
            self._apply_until(math.inf)
        self.steps = max(self.steps, progress.closing_step)
        return bool(progress.closing_step)

    def _restart_left_out(self, sync: Sync) -> None:
        if self.restarts.announce(sync, self.exchange.replica):
            with self._blocked():
                self.settle()
                self.weights.overwrite_local()
            self.weights.clear_error_feedback()
            self.restarts.reset_optimizers(sync, self.exchange.replica)

    def join(self, settings: Mapping[str, Any]) -> None:
        """Enter the run, before the first step. `settings` are further ones that all replicas must share."""
        self._shared_settings = settings
        if self.settings.to_tune:  # a run is defined by its options
            return
        with self._blocked():
            outcome = self.exchange.join(self.steps, settings)
        self.settings = self.settings.continuing(self.exchange.settings.rule_options())
        self.schedule = self.settings.schedule
        self._apply(outcome)
        self._next_sync = outcome.next_sync
        if overdue := self.schedule.due(self._next_sync, self.steps):
            # The state dates from the wait for these syncs, which has used up `trained` and the error feedback.
            self.weights.note_moved()
            self.weights.clear_error_feedback()
            self._start(overdue)
            with suppress(PreemptedError):  # the first step comes back to this wait
                self._apply_until(self.steps)

    def _tune(self) -> None:
        """Choose the options for the coming step on, and only then join the run."""
        if self.settings.to_tune:
            step, step_seconds = self.steps + 1, self._pace.median
            # At that step, which a replica that lags must catch up with.
            self._meet(Header("the choice of options", step))
            before = self.blocking.seconds
            with self._blocked():
                self.take_options(self._tuner.choose(self.settings, self.weights, step, step_seconds))
            self.tuning_seconds = self.blocking.seconds - before
            self.join(self._shared_settings)

    def _review_options(self) -> None:
        """Right after a sync of the opening, nothing is in flight and every fragment is `G`."""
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
        """Go on under other options, while all fragments date from the same step. The outer momentum starts again."""
        if settings.summary() == self.settings.summary():  # a second layout would take memory for nothing
            self.settings = settings
            return
        earlier = self.exchange
        with self.swap.global_weights():
            earlier.weights.leave_device()  # so that the device never holds two layouts
            exchange = self._tuner.build(settings)
            exchange.weights.take_over(earlier.weights)
        earlier.close()
        self._use(exchange)
        self.tally.split(settings.fragments)
        self.synced_at = self.synced_at[:1] * settings.fragments

    def abandon_round(self) -> None:
        """End with the global weights as they are, and drop the local steps since."""
        self._tune()
        self.finished = False
        self.settle()
        self._end()
        self.weights.overwrite_local()
        self.synced_at = [self.steps] * len(self.synced_at)

    def _end(self, is_pause: bool = False) -> None:
        with self._blocked():
            outcome = self.exchange.end(self.steps)
        self._apply(outcome)
        self._next_sync, self.finished = outcome.next_sync, True
        if not is_pause:
            self.ended_at = self.steps

    def take_outcomes(self) -> list[Outcome]:
        """What has been applied since the last call."""
        outcomes, self._applied = self._applied, []
        return outcomes

    @property
    def round(self) -> int:
        return self.schedule.round_of(self.steps)

    def meet(self, occasion: str, signature: int = 0, flags: Flag = Flag.NONE, fingerprint: int = 0) -> list[Header]:
        """Check that all ranks of the job are about to do the same thing."""
        return self._meet(Header(occasion, self.steps, signature=signature, flags=flags, fingerprint=fingerprint))

    def _meet(self, header: Header) -> list[Header]:
        header = replace(header, batches=self.tally.batches, optimizer_steps=self.tally.optimizer_steps)
        with self._blocked():
            self.settle()
            headers = meet(header, self.groups)
        self._pace.note_interruption()
        return headers

    def lag(self, has_ended: bool, may_owe_save: bool = False) -> tuple[Header, bool]:
        """For a replica that may have skipped steps. Gives the header to step up to, and whether that is the last.

        `may_owe_save` says that the saves which follow its latest step are still to come.
        """
        flags = (Flag.STOP if has_ended else Flag.NONE) | (Flag.SAVE if may_owe_save else Flag.NONE)
        headers = self.meet(CATCH_UP, flags=flags)
        if elsewhere := [header for header in headers if header.occasion != CATCH_UP]:
            return min(elsewhere, key=lambda header: header.step), False
        steps = max(header.step for header in headers)
        return Header(CATCH_UP, steps, optimizer_steps=max(header.optimizer_steps for header in headers)), True

    def settle(self) -> list[tuple[Slot, Outcome]]:
        """Bring the syncs in flight to rest without applying them. Returns what a save must keep of them."""
        return [(slot, outcome) for slot, transfer in self._in_flight if (outcome := transfer.settle())]

    def continue_from(self, steps: int, synced_at: Sequence[int], in_flight: Sequence[tuple[Slot, Transfer]]) -> None:
        self.steps, self._next_sync, self.finished = steps, self.schedule.syncs_by(steps), False
        self.synced_at, self._in_flight = list(synced_at), deque(in_flight)

    def rebase(self, names: Collection[str]) -> bool:
        """Take what all ranks have written to these parameters for `G`, if the run allows it."""
        is_allowed = self.exchange.rebase(names)
        if is_allowed:
            self.ended_at = self.steps  # a run that stops here must end with what was written
        return is_allowed

    def note_ended_at(self, step: int) -> None:
        self.ended_at = step

    def global_weights(self, survives_errors: bool = False) -> AbstractContextManager[None]:
        """A context in which the model holds the global weights. Crosses no slow link."""
        return nullcontext() if self.finished else self.swap.global_weights(survives_errors)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.weights.leave_device()
        self.exchange.close()

    def _blocked(self, step: int | None = None) -> AbstractContextManager[None]:
        return self.blocking.during(self.schedule.round_of(self.steps if step is None else step))
