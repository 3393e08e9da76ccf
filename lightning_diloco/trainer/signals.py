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

# How a parent ends its workers, which no longer obey SIGTERM. No scheduler sends it.
_DISMISSAL = "SIGURG"
_SHIELDED = ("SIGTERM", "SIGUSR1", "SIGUSR2", _DISMISSAL)


def numbers(*names: str) -> list[int]:
    """Those of these signals that the platform has. Windows lacks most."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def of_submitit() -> list[int]:
    """In a job of submitit's, the signal on which its handler requeues the job and exits."""
    name = "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
    return numbers(name) if "SUBMITIT_EXECUTOR" in os.environ else []


@contextmanager
def handling(signals: Iterable[int], note: Callable[[int], None]) -> Iterator[None]:
    """Call `note` for these signals, and then any earlier handler but submitit's, which must wait for the save."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before: dict[int, Any] = {number: signal.getsignal(number) for number in signals if in_main_thread}

    def handle(number: int, frame: Any) -> None:
        note(number)
        if callable(before[number]) and number not in of_submitit():
            before[number](number, frame)

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class _Shielded(multiprocessing.process.BaseProcess):
    """A worker that only its parent can terminate. Schedulers signal every process of a job."""

    def start(self) -> None:
        # The child inherits the mask, so it is safe from its first instruction.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers(*_SHIELDED))
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # Both `terminate()` and the interpreter's exit go through this.
        popen = self._popen  # type: ignore[attr-defined]
        Patch.WORKER_TERMINATE.set(popen, partial(popen._send_signal, *numbers(_DISMISSAL)))

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers(*_SHIELDED))
        threading.Thread(target=self._obey_parent, daemon=True).start()
        super().run()

    def _obey_parent(self) -> None:
        signal.sigwait(numbers(_DISMISSAL))
        os._exit(0)


class _Spawn(_Shielded, context.SpawnProcess): ...


if hasattr(context, "ForkProcess"):

    class _Fork(_Shielded, context.ForkProcess): ...

    class _ForkServer(_Shielded, context.ForkServerProcess): ...


def shield_workers(loader: object) -> None:
    if isinstance(loader, DataLoader) and loader.num_workers > 0 and numbers(_DISMISSAL):
        shielded: Any = copy.copy(loader.multiprocessing_context or multiprocessing.get_context())
        shielded.Process = {"fork": _Fork, "spawn": _Spawn, "forkserver": _ForkServer}[shielded.get_start_method()]
        loader.multiprocessing_context = shielded
