"""From a signal on one rank to a save and an exit on all."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.trainer import signals, slurm
from lightning_diloco.trainer.namespaces import counterpart, either
from lightning_diloco.trainer.saves import Saves


def while_spawning(forward_signal: Callable[[int], None]) -> AbstractContextManager[None]:
    """For the parent of ranks that are started by spawn or fork."""
    return signals.handling([*signals.numbers("SIGTERM", "SIGUSR1"), *signals.of_submitit()], forward_signal)


class Preemption:
    """Signals only set `requests`, which travel with the next sync."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.requests = Flag.NONE
        self._received: set[int] = set()
        environment = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        job = environment if isinstance(environment, either(SLURMEnvironment)) else None
        self._may_requeue = job is None or job.auto_requeue
        own: list[int] = [job.requeue_signal] if job and job.requeue_signal else signals.numbers("SIGUSR1")
        self._requeue_signals = [*own, *signals.of_submitit()]
        self._submitit_handlers = {number: signal.getsignal(number) for number in signals.of_submitit()}
        self._logged_for: float | None = None

    def handling_signals(self) -> AbstractContextManager[None]:
        return signals.handling([signal.SIGTERM, *self._requeue_signals], self._note_signal)

    def _note_signal(self, number: int) -> None:
        self._received.add(number)
        self.requests |= Flag.REQUEUE if number in self._requeue_signals else Flag.PREEMPT

    def begin(self, loop: Loop, saves: Saves) -> None:
        self._loop, self._saves = loop, saves
        self._began_at, self._first_step = time.monotonic(), loop.steps

    def exit_unsaved(self) -> NoReturn:
        """Collective. For a signal that comes before anything was trained."""
        self._exit()

    def save_and_exit(self) -> NoReturn:
        """Collective, once the ranks have agreed to."""
        url = self._saves.save_last()
        advice = f" {self._lead_time()}" if self._logged_for is None else ""
        rank_zero_info(f"DiLoCo: pre-empted at step {self._trainer.global_step}, and saved {url}.{advice}")
        self._exit()

    def _exit(self) -> NoReturn:
        world = self._trainer.strategy.groups.world  # type: ignore[attr-defined]
        received = set().union(*world.gather_objects(self._received.copy()))
        number = signal.SIGTERM if signal.SIGTERM in received else min(received)
        try:
            if self._trainer.is_global_zero:
                self._requeue(received, terminated=number not in self._requeue_signals)
        finally:
            # A launcher kills all ranks when the first one exits.
            world.barrier().wait()
        # Later Lightning releases build it without an argument.
        exception = counterpart(SIGTERMException, self._trainer)()
        SystemExit.__init__(exception, 128 + number)
        raise exception from None

    def _requeue(self, received: set[int], terminated: bool) -> None:
        """submitit's handler keeps its own count of requeues, so it does the job where its signal has come."""
        handlers = self._submitit_handlers.items()
        submitit = next((partial(call, n, None) for n, call in handlers if n in received and callable(call)), None)
        if slurm.job_id() and (submitit or self._may_requeue):
            slurm.requeue(terminated, instead=submitit)
        elif submitit and not terminated:
            submitit()

    def log_lead_time(self) -> None:
        """Once. Under SLURM, which needs the figure in advance, once more if no save had been timed by then."""
        seconds, logged = self._saves.saver.seconds, self._logged_for
        if slurm.job_id():
            is_due = logged is None or (seconds > 0 and not logged)
        else:
            is_due = logged is None and (seconds > 0 or _is_under_torchrun())
        if is_due and self._loop.schedule.rounds_by(self._loop.steps - self._first_step) > 0:
            self._logged_for = seconds
            rank_zero_info(f"DiLoCo: {self._lead_time()}")

    def _lead_time(self) -> str:
        step_seconds = (time.monotonic() - self._began_at) / max(1, self._loop.steps - self._first_step)
        wait, save = self._loop.steps_to_agree * step_seconds, self._saves.saver.seconds
        sentences = [
            f"A pre-emption needs a lead time of about {wait + 2 * save:.1f} s: up to {wait:.1f} s to the next sync,",
            f"and {save:.1f} s each for its save and one in flight." if save else "plus a save, not timed yet.",
        ]
        if slurm.job_id():
            sentences.append("SLURM's `--signal` and `GraceTime` must cover that, and `KillWait` for a cancellation.")
        if _is_under_torchrun():
            sentences.append("torchrun's `--shutdown-timeout`, 30 s by default, must cover that.")
        return " ".join(sentences)


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
