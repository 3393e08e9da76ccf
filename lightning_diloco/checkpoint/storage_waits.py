"""Lets all ranks wait for storage together, however long a transfer that makes progress takes."""

from collections.abc import Callable
from typing import TypeVar

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import gather_or_raise
from lightning_diloco.tasks import LongWait, Task

T = TypeVar("T")

# The ranks meet this often, so none runs into the `timeout` of a collective while another's storage is slow.
POLL_SECONDS = 0.5


def gather_from_storage(world: Context, action: Callable[[], T], purpose: str) -> list[T]:
    """`gather_or_raise` for an action that uses storage and holds no collective. `purpose` starts with a verb."""
    task, wait = Task(action), LongWait()
    try:
        while True:
            results = gather_or_raise(world, lambda: [task.result()] if task.join(POLL_SECONDS) else [])
            if all(results):
                return [result for (result,) in results]
            if world.rank == 0:
                wait.report_if_due(f"for ranks {[rank for rank, done in enumerate(results) if not done]} to {purpose}.")
    finally:
        task.abandon()


def on_first_rank(world: Context, action: Callable[[], T], purpose: str) -> T:
    """Like `gather_from_storage`, where only rank 0 acts. Every rank gets its result."""
    return gather_from_storage(world, lambda: [] if world.rank else [action()], purpose)[0][0]
