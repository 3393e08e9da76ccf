"""Lets all ranks wait for storage together, for as long as a transfer makes progress."""

from collections.abc import Callable
from typing import TypeVar

from lightning_diloco.comm.context import RankSet
from lightning_diloco.comm.groups import gather_or_raise
from lightning_diloco.tasks import LongWait, Task

T = TypeVar("T")

# The ranks meet this often, so that no collective runs into its `timeout` while one rank's storage is slow.
POLL_SECONDS = 0.5


def gather_from_storage(world: RankSet, action: Callable[[], T], purpose: str) -> list[T]:
    """Like `gather_or_raise`, for an `action` that uses storage and runs no collective.

    `purpose` completes the message "waiting for ranks ... to", so it must start with a verb.
    """
    task = Task(action)
    wait = LongWait()
    try:
        while True:
            results = gather_or_raise(world, lambda: [task.result()] if task.join(POLL_SECONDS) else [])
            if all(results):
                return [result for (result,) in results]
            if world.rank == 0:
                wait.report_if_due(f"for ranks {[rank for rank, done in enumerate(results) if not done]} to {purpose}.")
    finally:
        task.abandon()


def on_first_rank(world: RankSet, action: Callable[[], T], purpose: str) -> T:
    """Like `gather_from_storage`, but only rank 0 runs `action`. Every rank gets the result."""
    return gather_from_storage(world, lambda: [] if world.rank else [action()], purpose)[0][0]
