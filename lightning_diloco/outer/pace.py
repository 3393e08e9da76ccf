"""How long a rank's inner steps take, without the time for which it is blocked."""

import statistics
import time

from lightning_diloco.outer.blocking import Blocking


class Pace:
    def __init__(self, blocking: Blocking) -> None:
        self._blocking = blocking
        self._began, self._is_plain = self._now(), False
        # Plain steps follow another at once. The others also hold a start, a validation or a save.
        self._plain: list[float] = []
        self._others: list[float] = []
        self._mean = 0.0

    def end_steps(self, count: int) -> None:
        (self._plain if self._is_plain else self._others).extend([(self._now() - self._began) / count] * count)
        self._began, self._is_plain = self._now(), True

    def note_interruption(self) -> None:
        self._began, self._is_plain = self._now(), False

    @property
    def median(self) -> float:
        """Since the last `take_mean`. Unlike the mean, it leaves out a single slow or quick step."""
        return statistics.median_low(self._plain or self._others or [0.0])

    def take_mean(self) -> float:
        """Since the last call, or as then if no step has ended."""
        if steps := self._plain or self._others:
            self._mean, self._plain, self._others = statistics.fmean(steps), [], []
        return self._mean

    def _now(self) -> float:
        return time.perf_counter() - self._blocking.seconds
