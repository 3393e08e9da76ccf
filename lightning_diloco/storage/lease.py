"""A lease gives one job the use of something, such as a checkpoint folder or a site's number, while the job lives.

The holder keeps rewriting a file, its heartbeat. Other jobs only watch whether the file changes, so no clocks are
compared.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

from lightning_diloco.storage.clock import Clock

K = TypeVar("K")

# A holder that misses this many heartbeats is considered dead.
MISSED_BEATS = 4


class Lease(ABC):
    """Writes a heartbeat every `period` seconds, until `clock` is stopped or the lease is lost.

    A subclass defines the lease's files, and how the lease is acquired.
    """

    def __init__(self, clock: Clock, period: float) -> None:
        self._clock = clock
        self.period = period
        # True if another job has taken over the lease while this job was frozen or cut off.
        self.is_lost = False

    @abstractmethod
    def _renew(self) -> None:
        """Write one heartbeat."""

    @abstractmethod
    def _give_up(self) -> None:
        """Mark the lease as free, so that the next job need not wait."""

    def _start_heartbeat(self) -> None:
        self._clock.spawn(self._beat_until_stopped)

    def _beat_until_stopped(self) -> None:
        try:
            while not self.is_lost:
                self._clock.sleep(self.period)
                self._renew()
        finally:
            with suppress(OSError):
                self._give_up()


def living_holders(
    clock: Clock,
    seen: Mapping[K, object],
    read: Callable[[Collection[K]], Mapping[K, object]],
    seconds: float,
    interval: float,
) -> set[K]:
    """Return the holders whose heartbeat changes from its value in `seen` within `seconds`.

    `read` is called every `interval` seconds with the holders that have shown no change yet.
    It returns their heartbeats, with None for a holder that has left.
    """
    undecided = dict(seen)
    living = set()
    deadline = clock.now() + seconds
    while undecided and clock.now() < deadline:
        clock.sleep(interval)
        for holder, heartbeat in read(list(undecided)).items():
            if heartbeat != undecided[holder]:
                del undecided[holder]
                if heartbeat is not None:
                    living.add(holder)
    return living
