"""Handles pre-emption: a signal on any one rank makes all ranks save and exit."""

import atexit
import os
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.trainer import signals, slurm
from lightning_diloco.trainer.namespaces import counterpart, in_both_namespaces
from lightning_diloco.trainer.saves import Saves

_NOTABLE_SAVE_SECONDS = 5.0


def while_spawning(forward_signal: Callable[[int], None]) -> AbstractContextManager[None]:
    """Return a context in which the parent of spawned or forked ranks forwards pre-emption signals to them."""
    return signals.handling([*signals.numbers("SIGTERM", "SIGUSR1"), *signals.submitit_signals()], forward_signal)


class Preemption:
    """Handles the signals of one `fit`. A signal only sets `requests`, which the next sync carries to all ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.requests = Flag.NONE
        self._received: set[int] = set()
        environment = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        job = environment if isinstance(environment, in_both_namespaces(SLURMEnvironment)) else None
        self._may_requeue = job is None or job.auto_requeue
        own: list[int] = [job.requeue_signal] if job and job.requeue_signal else signals.numbers("SIGUSR1")
        self._requeue_signals = [*own, *signals.submitit_signals()]
        self._submitit_handlers = {number: signal.getsignal(number) for number in signals.submitit_signals()}
        # The duration of a save that the logged lead time was based on. None until a lead time has been logged.
        self._logged_save_seconds: float | None = None

    def handling_signals(self) -> AbstractContextManager[None]:
        return signals.handling([signal.SIGTERM, *self._requeue_signals], self._note_signal)

    def _note_signal(self, number: int) -> None:
        self._received.add(number)
        self.requests |= Flag.REQUEUE if number in self._requeue_signals else Flag.PREEMPT

    def begin(self, loop: Loop, saves: Saves) -> None:
        self._loop = loop
        self._saves = saves
        self._began_at = time.monotonic()
        self._first_step = loop.steps

    def exit_unsaved(self) -> NoReturn:
        """Exit without a save, after a signal that came before any training. Every rank must call this."""
        self._exit()

    def save_and_exit(self) -> NoReturn:
        """Save last.ckpt and exit. Every rank must call this, once the ranks have agreed to."""
        url = self._saves.save_last()
        advice = f" {self._lead_time()}" if self._logged_save_seconds is None else ""
        rank_zero_info(f"DiLoCo: pre-empted at step {self._trainer.global_step}, and saved {url}.{advice}")
        self._exit()

    def _exit(self) -> NoReturn:
        world = self._trainer.strategy.groups.world  # type: ignore[attr-defined]
        received = set().union(*world.gather_objects(self._received.copy()))
        number = signal.SIGTERM if signal.SIGTERM in received else min(received)
        # A launcher terminates all ranks as soon as one of them exits, which would replace their exit code.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        # Each step runs even if an earlier one has raised: a logger may fail, and submitit's handler exits.
        with ExitStack() as afterwards:
            # No rank exits before the job is requeued and the logs are written, or the launcher would end the first.
            afterwards.callback(world.gather_objects, None, "a barrier")
            if self._trainer.is_global_zero:
                for logger in self._trainer.loggers:
                    afterwards.callback(logger.save)
                self._requeue(received, terminated=number not in self._requeue_signals)
        # In later Lightning releases this exception takes no argument, so the exit code is set separately.
        exception = counterpart(SIGTERMException, self._trainer)()
        SystemExit.__init__(exception, 128 + number)
        raise exception from None

    def _requeue(self, received: set[int], terminated: bool) -> None:
        """Requeue the job if that is allowed.

        If submitit's signal has arrived, its handler does the requeueing, because submitit counts requeues itself.
        """
        submitit: Callable[[], object] | None = None
        for number, handler in self._submitit_handlers.items():
            if number in received and callable(handler):
                submitit = partial(handler, number, None)
                break
        if slurm.job_id() and (submitit or self._may_requeue):
            slurm.requeue(terminated, instead=submitit)
        elif submitit and not terminated:
            submitit()

    def log_lead_time(self) -> None:
        """Log how much notice a pre-emption needs, under the launchers that must be told so in advance.

        The line comes after the first round, and once more if a save then turns out to add much to it.
        """
        seconds = self._saves.saver.seconds
        logged = self._logged_save_seconds
        is_due = logged is None or (seconds > _NOTABLE_SAVE_SECONDS and not logged)
        is_due = is_due and bool(slurm.job_id() or _is_under_torchrun())
        if is_due and self._loop.schedule.rounds_by(self._loop.steps - self._first_step) > 0:
            self._logged_save_seconds = seconds
            rank_zero_info(f"DiLoCo: {self._lead_time()}")

    def _lead_time(self) -> str:
        step_seconds = (time.monotonic() - self._began_at) / max(1, self._loop.steps - self._first_step)
        wait = self._loop.steps_to_agree * step_seconds
        save = self._saves.saver.seconds
        sentences = [
            f"A pre-emption needs a lead time of about {wait + 2 * save:.1f} s: up to {wait:.1f} s to the next sync,",
            f"and {save:.1f} s each for its save and one in flight." if save else "plus a save, not timed yet.",
        ]
        if slurm.job_id():
            sentences.append("SLURM's `--signal` and `GraceTime` must cover that, and `KillWait` for a cancellation.")
        if _is_under_torchrun():
            sentences.append("torchrun gives 30 s. Raise its `--shutdown-timeout`, which torch 2.8 to 2.10 lack.")
        return " ".join(sentences)


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
