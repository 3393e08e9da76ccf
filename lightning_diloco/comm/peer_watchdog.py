"""Reports long waits for peers, and ends them on Ctrl-C.

A thread that is blocked inside Gloo can do neither, and handing each wait to another thread would slow every sync.
So a wait only registers itself, and one background thread checks the registered waits.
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

# After Ctrl-C, a wait gets this long to end by itself, so that healthy ranks stay connected for `on_exception`.
_DISCONNECT_AFTER_SECONDS = 1.0
_EXIT_AFTER_SECONDS = 10.0
_TICK_SECONDS = 0.25
# The thread ends when there has been no wait for this long. The next wait starts a new thread.
_IDLE_SECONDS = 2.0
# This byte is written to the thread's socket to end the thread. No signal has this number.
_STOP = b"\0"


def watch(rank: int, what: str, action: Callable[[], T]) -> T:
    """Call `action`, in which `rank` waits for `what`.

    This is not a context manager, because a pending Ctrl-C would skip its exit.
    """
    wait = _Wait(rank, what)
    watchdog = _watchdog(os.getpid())
    # Lightning ignores a second Ctrl-C, but its `on_exception` hooks may wait for a peer and need interrupting too.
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
    """End the background thread now, unless a wait is still being watched."""
    _watchdog(os.getpid()).stop()


def _leave_to_watchdog(*_: object) -> None:
    """Do nothing on SIGINT, and leave the signal to the watchdog.

    The watchdog acts on a second Ctrl-C only after it has reported the wait, so a double press can't break a save.
    """


class _Wait(LongWait):
    def __init__(self, rank: int, what: str) -> None:
        super().__init__(f"rank {rank}")
        self._what = what
        self.is_on_main_thread = threading.current_thread() is threading.main_thread()
        self._interrupted_at: float | None = None

    def note_ctrl_c(self) -> None:
        # The user's own SIGINT handler may want training to go on. That handler runs when the wait ends.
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
        # The thread, and the socket that wakes it. Python writes each signal's number to that socket at once,
        # although it runs the signal's handler only between bytecodes.
        self._running: tuple[Task[None], socket.socket] | None = None
        # An event loop's wake-up descriptor. Signals that arrive during a wait are forwarded to it.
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
                # A pending KeyboardInterrupt is raised at the next call. This call takes it, so the clean-up runs.
                self._note_end()
        except KeyboardInterrupt:
            # Disconnect, or an `on_exception` hook and the exit itself would wait for the same peer again.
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
            task, wakeup = self._running
            self._running = None
            wakeup.send(_STOP)
        task.join()

    def _note_end(self) -> None:
        self._last_wait_at = time.monotonic()

    def _register(self, wait: _Wait) -> int:
        """Add `wait`, start the thread if needed, and return the descriptor that signals should be written to."""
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
            while not self._should_exit(wakeup):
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

    def _should_exit(self, wakeup: socket.socket) -> bool:
        """Return whether the thread of `wakeup` must end, because it was stopped or has been idle for long enough."""
        with self._lock:
            if self._running is None or self._running[1] is not wakeup:
                return True
            if not self._waits and time.monotonic() - self._last_wait_at > _IDLE_SECONDS:
                self._running = None
            return self._running is None


@cache
def _watchdog(pid: int) -> _Watchdog:
    """Return the watchdog of process `pid`. Each process needs its own, because a fork doesn't copy threads."""
    return _Watchdog()
