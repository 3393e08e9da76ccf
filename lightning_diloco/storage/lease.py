"""A right that one job holds for as long as its heartbeat goes on, such as a checkpoint folder or a site's number.

A heartbeat is a file that its holder keeps rewriting. Others only watch whether it changes, so no clocks are compared.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

from lightning_diloco.storage.clock import Clock

K = TypeVar("K")

# A holder that misses this many heartbeats is taken for dead.
MISSED_BEATS = 4


class Lease(ABC):
    """A subclass says which files stand for the lease, and how it is acquired. It lasts until `clock` is stopped."""

    def __init__(self, clock: Clock, period: float) -> None:
        self._clock = clock
        self.period = period
        # Another job has taken the lease over while this one was frozen or cut off.
        self.is_lost = False

    @abstractmethod
    def _renew(self) -> None:
        """Write one heartbeat."""

    @abstractmethod
    def _give_up(self) -> None:
        """Show that the lease is free, which spares the next job its wait."""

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
    """Return the holders whose heartbeat departs from the one in `seen` within `seconds`.

    `read` is called once an `interval` for the heartbeats that are still in doubt.
    It gives None for a holder that has left.
    """
    in_doubt = dict(seen)
    living = set()
    deadline = clock.now() + seconds
    while in_doubt and clock.now() < deadline:
        clock.sleep(interval)
        for holder, heartbeat in read(list(in_doubt)).items():
            if heartbeat != in_doubt[holder]:
                del in_doubt[holder]
                if heartbeat is not None:
                    living.add(holder)
    return living
