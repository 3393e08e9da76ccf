"""The ranks of one site, as the protocol sees them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from torch import Tensor

from lightning_diloco.storage.clock import Clock

T = TypeVar("T")


class SingleRank:
    """A site of one rank, and the base class for several. Every rank calls the same methods in the same order."""

    rank, size = 0, 1

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def batch(self, number: int) -> int:
        """Return the batch in which a slice is moved. The slices of a batch have different owners.

        Slices count from 1. Slice 0 is an extra one, which the first rank owns.
        """
        return max(0, number - 1) // self.size

    def owner(self, number: int) -> int:
        """Return the rank that moves a slice.

        The assignment shifts with each batch, so that a site's turns at merging don't all fall on one rank.
        """
        return (max(0, number - 1) + self.batch(number)) % self.size

    def own(self, numbers: range) -> list[int]:
        return [number for number in numbers if self.owner(number) == self.rank]

    def gather(self, value: T) -> list[T]:
        return [value]

    def share(self, value: T) -> T:
        """Return the first rank's value on every rank."""
        return value

    def send_receive(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Send and receive byte tensors in host memory. The keys are the peers' ranks."""

    def wait(self, future: "Future[Any] | None", meanwhile: Callable[[], None] | None = None) -> Any:
        """Wait for every rank's future, and return this rank's result. An error on one rank is raised on all.

        `meanwhile` is called repeatedly during the wait, and may use collectives.
        """
        return future and self.clock.wait(future)

    def on_each(self, action: Callable[[], T]) -> T:
        return self.wait(self.clock.submit(action))

    def on_first(self, action: Callable[[], T]) -> T:
        return self.share(self.wait(None if self.rank else self.clock.submit(action)))
