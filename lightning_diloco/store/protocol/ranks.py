"""The ranks of one site, as the protocol sees them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from torch import Tensor

from lightning_diloco.storage.clock import Clock

T = TypeVar("T")


class SingleRank:
    """One rank alone, and the base of several. Every rank calls the same methods in the same order."""

    rank, size = 0, 1

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def batch(self, number: int) -> int:
        """The slices of one wave have different owners. They count from 1, and the first rank also has slice 0."""
        return max(0, number - 1) // self.size

    def owner(self, number: int) -> int:
        """The rank that moves a slice. The turns shift, so that they don't fall in with those of the mergers."""
        return (max(0, number - 1) + self.batch(number)) % self.size

    def own(self, numbers: range) -> list[int]:
        return [number for number in numbers if self.owner(number) == self.rank]

    def gather(self, value: T) -> list[T]:
        return [value]

    def share(self, value: T) -> T:
        """The first rank's."""
        return value

    def send_receive(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Of bytes in host memory, by rank."""

    def wait(self, future: "Future[Any] | None", meanwhile: Callable[[], None] | None = None) -> Any:
        """This rank's result, once all have theirs. An error on one is raised on all. `meanwhile` is collective."""
        return future and self.clock.wait(future)

    def on_each(self, action: Callable[[], T]) -> T:
        return self.wait(self.clock.submit(action))

    def on_first(self, action: Callable[[], T]) -> T:
        return self.share(self.wait(None if self.rank else self.clock.submit(action)))
