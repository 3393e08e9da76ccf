"""Time and threads for one job, behind an interface that a simulation can replace."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from lightning_diloco.tasks import Cancelled, Task

T = TypeVar("T")
U = TypeVar("U")
log = logging.getLogger("lightning_diloco")

# The most requests that one transfer runs at the same time. The S3 client keeps ten connections.
REQUESTS_AT_ONCE = 8


class Clock:
    """Tells the time, and starts tasks that all end when the clock is stopped.

    The times of different jobs can't be compared.
    """

    def __init__(self) -> None:
        self._is_stopped = threading.Event()
        self._lock = threading.Lock()
        self._tasks: list[Task[Any]] = []

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or raise `Cancelled` as soon as the clock is stopped."""
        if self._is_stopped.wait(seconds):
            raise Cancelled

    def submit(self, action: Callable[[], T]) -> "Future[T]":
        task = Task(action, "diloco-store")
        with self._lock:
            self._tasks = [*(other for other in self._tasks if not other.done()), task]
        return task

    def spawn(self, action: Callable[[], object]) -> None:
        """Start an action that nobody waits for. If it fails, the error is logged."""
        self.submit(action).add_done_callback(_log_failure)

    def wait(self, future: "Future[T]") -> T:
        while not wait([future], timeout=0.1).done:
            self.sleep(0)
        return future.result()

    def map(self, function: Callable[[T], U], items: Iterable[T], at_once: int = REQUESTS_AT_ONCE) -> Iterator[U]:
        """Call `function` on up to `at_once` items concurrently, and yield the results in order."""
        running: deque[Future[U]] = deque()
        for item in items:
            if len(running) == at_once:
                yield self.wait(running.popleft())
            running.append(self.submit(partial(function, item)))
        while running:
            yield self.wait(running.popleft())

    def stop(self, patience: float) -> None:
        """Make each task end at its next `sleep`, and wait up to `patience` seconds for the tasks to end."""
        self._is_stopped.set()
        deadline = self.now() + patience
        for task in self._tasks:
            task.join(max(0.0, deadline - self.now()))


def poll_intervals(longest: float, shortest: float = 0.015) -> Iterator[float]:
    """Yield the seconds to sleep between polls.

    Each pause is an eighth of the total wait so far, which limits both the number of requests and the delay.
    """
    waited = 0.0
    while True:
        pause = min(max(shortest, waited / 8), longest)
        waited += pause
        yield pause


def _log_failure(task: "Future[Any]") -> None:
    if isinstance(error := task.exception(), Exception):
        log.error("DiLoCo: a background task failed.", exc_info=error)
