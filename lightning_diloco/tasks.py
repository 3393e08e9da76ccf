"""Runs actions on background threads, and reports waits that take long. Every thread of a run is a `Task`."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger("lightning_diloco")

# A wait is first reported after this long, and again whenever its length has doubled.
NOTICE_SECONDS = 30.0

_current: ContextVar["Task[Any] | None"] = ContextVar("current task", default=None)


class Cancelled(BaseException):
    """Raised inside an abandoned task to end it."""


class Task(Future[T]):
    """Starts an action on a thread of its own, and holds the action's result.

    The thread is a daemon, so that the process can exit while a peer or the storage hangs.
    The standard library's thread pool can't be used, because it joins its threads at exit.
    """

    def __init__(self, action: Callable[[], T], name: str = "diloco-storage") -> None:
        super().__init__()
        # True while the storage that the task waits for has made no progress for `NOTICE_SECONDS`.
        self.is_stalled = False
        self._is_abandoned = threading.Event()
        self._thread = threading.Thread(target=copy_context().run, args=[self._run, action], name=name, daemon=True)
        self._thread.start()

    def join(self, seconds: float | None = None) -> bool:
        """Wait for at most `seconds`, and return whether the task has ended."""
        if has_ended := bool(wait([self], seconds).done):
            self._thread.join()
        return has_ended

    def abandon(self) -> None:
        """Make the task raise `Cancelled` at its next `pause`."""
        self._is_abandoned.set()

    def _run(self, action: Callable[[], T]) -> None:
        _current.set(self)
        try:
            self.set_result(action())
        except BaseException as error:
            self.set_exception(error)


def side_by_side(actions: Iterable[Callable[[], T]], at_once: int) -> Iterator[T]:
    """Run so many actions at a time, and yield their results in order. No action outlives a failure of another."""
    running: deque[Task[T]] = deque()
    try:
        for action in actions:
            running.append(Task(action))
            if len(running) == at_once:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)


def is_in_task() -> bool:
    return _current.get() is not None


def pause(seconds: float = 0) -> None:
    """Sleep. In a task that has been abandoned, raise `Cancelled` instead."""
    task = _current.get()
    if task is None:
        time.sleep(seconds)
    elif task._is_abandoned.wait(seconds):
        raise Cancelled


def note_stall(is_stalled: bool) -> None:
    """Set `is_stalled` on the task that calls this. Outside a task, do nothing."""
    if task := _current.get():
        task.is_stalled = is_stalled


class LongWait:
    """Logs what a wait is for once it has lasted `first_seconds`, and again whenever its length has doubled."""

    def __init__(self, waiter: str = "", first_seconds: float | None = None) -> None:
        self._prefix = f"DiLoCo: {waiter}".strip()
        self._began_at = time.monotonic()
        self._due_seconds = NOTICE_SECONDS if first_seconds is None else first_seconds
        self.was_reported = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began_at

    def report_if_due(self, purpose: str) -> None:
        """Log the wait if a report is due. `purpose` completes the sentence "... has waited 30 s"."""
        seconds = self.seconds
        if seconds >= self._due_seconds:
            self._due_seconds = 2 * seconds
            self.was_reported = True
            log.warning(f"{self._prefix} has waited {seconds:.0f} s {purpose}")
