"""Turns pre-emption signals into flags, and keeps them from killing loader workers."""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import context
from typing import Any

from torch.utils.data import DataLoader

from lightning_diloco.patches import Patch

# The signal with which a parent ends its loader workers, since they block SIGTERM. No scheduler sends it.
_EXIT_SIGNAL = "SIGURG"
_SHIELDED = ("SIGTERM", "SIGUSR1", "SIGUSR2", _EXIT_SIGNAL)


def numbers(*names: str) -> list[int]:
    """Return the numbers of the named signals that this platform has. Windows lacks most of them."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def submitit_signals() -> list[int]:
    """Return the signal on which submitit's handler requeues the job and exits, or [] outside a submitit job."""
    name = "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
    return numbers(name) if "SUBMITIT_EXECUTOR" in os.environ else []


@contextmanager
def handling(signals: Iterable[int], note: Callable[[int], None]) -> Iterator[None]:
    """Inside this context, call `note` for each of these signals, and then the signal's previous handler.

    submitit's handler is not called here, because it must wait until the save is done.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    before: dict[int, Any] = {number: signal.getsignal(number) for number in signals if in_main_thread}

    def handle(number: int, frame: Any) -> None:
        note(number)
        if callable(before[number]) and number not in submitit_signals():
            before[number](number, frame)

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class _Shielded(multiprocessing.process.BaseProcess):
    """A loader worker that only its parent can terminate, because schedulers signal every process of a job."""

    def start(self) -> None:
        # The child inherits the signal mask, so the signals are blocked from the moment that it starts.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers(*_SHIELDED))
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # Both `Process.terminate()` and the interpreter's exit call `_popen.terminate`.
        popen = self._popen  # type: ignore[attr-defined]
        Patch.WORKER_TERMINATE.set(popen, partial(popen._send_signal, *numbers(_EXIT_SIGNAL)))

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers(*_SHIELDED))
        threading.Thread(target=self._exit_on_signal, daemon=True).start()
        super().run()

    def _exit_on_signal(self) -> None:
        signal.sigwait(numbers(_EXIT_SIGNAL))
        os._exit(0)


class _Spawn(_Shielded, context.SpawnProcess): ...


if hasattr(context, "ForkProcess"):

    class _Fork(_Shielded, context.ForkProcess): ...

    class _ForkServer(_Shielded, context.ForkServerProcess): ...


def shield_workers(loader: object) -> None:
    if isinstance(loader, DataLoader) and loader.num_workers > 0 and numbers(_EXIT_SIGNAL):
        shielded: Any = copy.copy(loader.multiprocessing_context or multiprocessing.get_context())
        shielded.Process = {"fork": _Fork, "spawn": _Spawn, "forkserver": _ForkServer}[shielded.get_start_method()]
        loader.multiprocessing_context = shielded
