"""Keeps the ranks of a job at the same step, and makes them run out of data and stop together."""

import math
from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.utilities.data import has_iterable_dataset
from typing_extensions import override

from lightning_diloco.comm.votes import all_come
from lightning_diloco.engine.catch_up import CatchUp
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import STOP_REQUEST, Flag, Header, agreed_flags
from lightning_diloco.trainer import stock_callbacks
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.tuning.cost_model import ASSUMED_STEPS

# How long a rank that asks to stop waits for the others of its replica, which may still be in their hooks.
_PATIENCE_SECONDS = 5.0


def is_out_of_steps(trainer: Trainer) -> bool:
    return 0 <= trainer.max_steps <= trainer.global_step


def is_last_epoch(trainer: Trainer) -> bool:
    return trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch + 1


def has_limit(trainer: Trainer) -> bool:
    return trainer.max_steps >= 0 or trainer.max_epochs not in (None, -1)


def planned_steps_left(trainer: Trainer) -> int | None:
    """Estimate how many steps the run has left, or return None if it has no known end."""
    total = trainer.estimated_stepping_batches
    if not 0 <= total < math.inf:
        return None
    # `global_step` and `max_steps` count the steps of every optimizer.
    return max(0, int(total) - trainer.global_step) // max(1, len(trainer.optimizers))


def steps_left(trainer: Trainer) -> int | None:
    """Like `planned_steps_left`, but a run that may stop early is taken to be short."""
    steps = planned_steps_left(trainer)
    return min(steps, ASSUMED_STEPS) if steps and stock_callbacks.callbacks_of_type(trainer, EarlyStopping) else steps


def is_out_of_time(trainer: Trainer) -> bool:
    """Return whether `max_time` is what stops training. A timer that checks by epoch has set `should_stop` itself."""
    remaining = (timer.time_remaining() for timer in stock_callbacks.callbacks_of_type(trainer, Timer))
    has_stopped = trainer.should_stop and any(seconds is not None and seconds <= 0 for seconds in remaining)
    return (has_stopped or stock_callbacks.is_out_of_time(trainer)) and not is_out_of_steps(trainer)


def why_stopping(trainer: Trainer) -> str:
    if is_out_of_steps(trainer):
        return f"it reached `max_steps` ({trainer.max_steps})"
    for stopper in stock_callbacks.callbacks_of_type(trainer, EarlyStopping):
        if stopper.stopping_reason_message:
            return f"its EarlyStopping stopped it. {stopper.stopping_reason_message}".rstrip(".")
    if is_last_epoch(trainer) and not trainer.should_stop:
        return f"it reached `max_epochs` ({trainer.max_epochs})"
    return "`trainer.should_stop` was set there"


class TrainerCatchUp(CatchUp):
    """Counts the steps that this replica has skipped and others have taken, before a meeting that is due by batches.

    `step` counts one step, and returns whether the run goes on.
    `end_earlier_batch` joins the saves that the other replicas make after such a step.
    """

    def __init__(
        self, trainer: Trainer, loop: Loop, step: Callable[[], bool], end_earlier_batch: Callable[[], None]
    ) -> None:
        super().__init__(loop)
        self._trainer = trainer
        self._count_step = step
        self._end_earlier_batch = end_earlier_batch

    @override
    def _before_meeting(self, is_first: bool) -> Flag:
        counters = self._loop.counters
        counters.note_batch(counters.batches, self._trainer.global_step)
        return (Flag.STOP if is_out_of_steps(self._trainer) else Flag.NONE) | (Flag.SAVE if is_first else Flag.NONE)

    @override
    def _adopt_optimizer_steps(self, count: int) -> None:
        trainer_state.raise_global_step(self._trainer, count)

    @override
    def step(self) -> bool:
        return self._count_step()

    @override
    def _join_others(self, header: Header) -> None:
        if header.batches < self._loop.counters.batches:
            self._end_earlier_batch()


class Lockstep:
    def __init__(self, trainer: Trainer, loop: Loop) -> None:
        self._trainer = trainer
        self._loop = loop
        # Whether one replica may skip a step that the others take, which manual optimization allows.
        self.may_lag = not trainer.lightning_module.automatic_optimization and loop.groups.topology.replicas > 1
        self._may_end_early = self._data_may_end_early()
        self._stop_is_asked = False
        self._number = next(loop.groups.fits)

    def start_epoch(self) -> None:
        self._may_end_early = self._data_may_end_early()

    def start_batch(self) -> None:
        if self._may_end_early and self._anyone_in_replica(False):
            self._loop.meet("a batch with more to come")

    def data_meeting(self) -> str | None:
        """Return the occasion of the meeting that checks that the ranks' data ends together, if one is due.

        Call it after a batch.
        """
        trainer = self._trainer
        ends = trainer.is_last_batch
        is_endless = math.isinf(trainer.num_training_batches)
        if not (ends or is_endless) or is_out_of_steps(trainer):
            return None
        # A rank whose stream goes on must come to the meeting too, or it would wait for its replica's gradients.
        must_meet = self._anyone_in_replica(ends) if is_endless else ends
        if must_meet:
            return "the end of its data" if ends else "a batch with more to come"
        return None

    def end_epoch(self, catch_up: Callable[[], None]) -> None:
        if self._may_end_early:
            self._anyone_in_replica(True)
        if self.may_lag:
            catch_up()
        self._loop.meet("the end of an epoch")

    def stop_request(self) -> Flag:
        """Return the flags with which this rank asks to stop at the next sync."""
        flags = Flag.STOP if self._stop_is_asked else Flag.NONE
        if is_out_of_time(self._trainer):
            flags |= Flag.STOP | Flag.OUT_OF_TIME
        return flags if trainer_state.can_stop_early(self._trainer) else Flag.NONE

    def all_ask_to_stop(self) -> bool:
        """Return whether every replica has set `should_stop` in this batch, so that training stops now.

        If only some ranks have, `should_stop` is cleared, and their request waits for the next sync.
        """
        trainer = self._trainer
        if not (trainer.should_stop and trainer_state.can_stop_early(trainer)):
            return False
        trainer.should_stop = not self._stop_is_asked and self._replica_asks() and bool(self._loop.meet(STOP_REQUEST))
        self._stop_is_asked = True
        return trainer.should_stop

    def _replica_asks(self) -> bool:
        """Return whether the replica's other ranks ask to stop too. A vote at every step would slow every step."""
        loop = self._loop
        groups = loop.groups
        point = f"stop/{self._number}/{groups.position.replica}/{loop.counters.batches}"
        patience = min(_PATIENCE_SECONDS + 2 * loop.step_seconds, groups.timeout.total_seconds() / 2)
        return groups.replica.size == 1 or all_come(groups.store, point, groups.replica.size, patience)

    def agree_on_stopping(self, occasion: str, also: Flag = Flag.NONE) -> Flag:
        """Meet all ranks, and set `should_stop` on all of them if any has set it. Return the agreed flags."""
        own = also | (Flag.STOP if self._trainer.should_stop else Flag.NONE)
        agreed = agreed_flags(self._loop.meet(occasion, flags=own))
        self._trainer.should_stop = bool(agreed & Flag.STOP)
        return agreed

    def _anyone_in_replica(self, fact: bool) -> bool:
        votes = torch.tensor([int(fact)], device="cpu")
        self._loop.groups.replica.all_reduce(votes, "max").wait()
        return bool(votes)

    def _data_may_end_early(self) -> bool:
        """Return whether a loader is a stream with a stated length.

        Such a stream can end early without notice, which would leave the replica's other ranks waiting for gradients.
        """
        is_stream = any(map(has_iterable_dataset, trainer_state.train_loaders(self._trainer)))
        return is_stream and math.isfinite(self._trainer.num_training_batches)
