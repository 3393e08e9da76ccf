"""Reports long waits for peers, and ends them on Ctrl-C.

A thread that waits inside Gloo can do neither, and handing each wait to another thread would slow every sync.
So a wait only registers itself, and one background thread looks at the waits that last.
"""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TypeVar

from lightning_diloco.comm import sockets
from lightning_diloco.tasks import LongWait, Task

T = TypeVar("T")
log = logging.getLogger("lightning_diloco")

# After Ctrl-C a wait has this long to end by itself, so that healthy ranks stay connected for `on_exception`.
_DISCONNECT_AFTER_SECONDS = 1.0
_EXIT_AFTER_SECONDS = 10.0
_TICK_SECONDS = 0.25
# The thread ends when there has been no wait for this long, and the next wait starts another.
_IDLE_SECONDS = 2.0
# Written to the thread's socket to end it. No signal has this number.
_STOP = b"\0"


def watch(rank: int, what: str, action: Callable[[], T]) -> T:
    """Call `action`, in which `rank` waits for `what`.

    This is no context manager, because a pending Ctrl-C would skip its exit.
    """
    wait = _Wait(rank, what)
    watchdog = _watchdog(os.getpid())
    # After one Ctrl-C Lightning ignores the next, but its `on_exception` hooks may wait for a peer too.
    if (
        wait.is_on_main_thread
        and isinstance(sys.exc_info()[1], KeyboardInterrupt)
        and signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    ):
        signal.signal(signal.SIGINT, _leave_to_watchdog)
        try:
            return watchdog.watch(wait, action)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    return watchdog.watch(wait, action)


def stop() -> None:
    """End the background thread now, unless some rank's wait is still being watched."""
    _watchdog(os.getpid()).stop()


def _leave_to_watchdog(*_: object) -> None:
    """The watchdog heeds a second Ctrl-C only once it has reported the wait, so a double press breaks no save."""


class _Wait(LongWait):
    def __init__(self, rank: int, what: str) -> None:
        super().__init__(f"rank {rank}")
        self._what = what
        self.is_on_main_thread = threading.current_thread() is threading.main_thread()
        self._interrupted_at: float | None = None

    def note_ctrl_c(self) -> None:
        # A handler of the user's own may mean to go on. It runs when the wait ends.
        handler = signal.getsignal(signal.SIGINT)
        ends_training = handler is signal.default_int_handler or (handler is _leave_to_watchdog and self.was_reported)
        if self.is_on_main_thread and ends_training:
            self._interrupted_at = self._interrupted_at or time.monotonic()

    def check(self) -> None:
        self.report_if_due(f"for {self._what}.")
        if self._interrupted_at is None:
            return
        seconds = time.monotonic() - self._interrupted_at
        if seconds > _EXIT_AFTER_SECONDS:
            log.error(f"DiLoCo: exiting at once, because Ctrl-C could not end the wait for {self._what}.")
            os._exit(128 + signal.SIGINT)
        if seconds > _DISCONNECT_AFTER_SECONDS:
            sockets.disconnect_all()


class _Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waits: set[_Wait] = set()
        self._last_wait_at = 0.0
        # The thread, and the socket that wakes it. Python writes each signal's number there at once,
        # although it runs the signal's handler only between bytecodes.
        self._running: tuple[Task[None], socket.socket] | None = None
        # The wake-up descriptor of an event loop, which must still learn of the signals that come during a wait.
        self._replaced_wakeup = -1

    def watch(self, wait: _Wait, action: Callable[[], T]) -> T:
        replaced = None
        try:
            wakeup = self._register(wait)
            replaced = signal.set_wakeup_fd(wakeup) if wait.is_on_main_thread else None
            if replaced is not None and replaced != wakeup:
                self._replaced_wakeup = replaced
            try:
                return action()
            finally:
                # A pending KeyboardInterrupt strikes at the next call. Let that be this one, and not the clean-up.
                self._note_end()
        except KeyboardInterrupt:
            # Otherwise an `on_exception` hook, and the exit itself, would wait for the same peer again.
            if wait.seconds > _DISCONNECT_AFTER_SECONDS:
                sockets.disconnect_all()
            raise
        finally:
            if replaced is not None:
                signal.set_wakeup_fd(replaced)
            self._waits.discard(wait)

    def stop(self) -> None:
        with self._lock:
            if self._running is None or self._waits:
                return
            (task, wakeup), self._running = self._running, None
            wakeup.send(_STOP)
        task.join()

    def _note_end(self) -> None:
        self._last_wait_at = time.monotonic()

    def _register(self, wait: _Wait) -> int:
        """Returns the descriptor to which signals are to be written."""
        with self._lock:
            self._waits.add(wait)
            if self._running is None:
                signals, wakeup = socket.socketpair()
                signals.settimeout(_TICK_SECONDS)
                wakeup.setblocking(False)
                self._running = Task(partial(self._run, signals, wakeup), "diloco-watchdog"), wakeup
            return self._running[1].fileno()

    def _run(self, signals: socket.socket, wakeup: socket.socket) -> None:
        with signals, wakeup:
            while not self._retires(wakeup):
                numbers = b""
                with suppress(TimeoutError):
                    numbers = signals.recv(64).replace(_STOP, b"")
                if numbers and self._replaced_wakeup >= 0:
                    with suppress(OSError):
                        os.write(self._replaced_wakeup, numbers)
                for wait in self._waits.copy():
                    if signal.SIGINT in numbers:
                        wait.note_ctrl_c()
                    wait.check()

    def _retires(self, wakeup: socket.socket) -> bool:
        """Whether the thread that `wakeup` wakes has been stopped, or has been idle for long enough."""
        with self._lock:
            if self._running is None or self._running[1] is not wakeup:
                return True
            if not self._waits and time.monotonic() - self._last_wait_at > _IDLE_SECONDS:
                self._running = None
            return self._running is None


@cache
def _watchdog(pid: int) -> _Watchdog:
    """Each process has its own, because a fork copies no thread."""
    return _Watchdog()
