"""Keeps a site's ranks in step while their background threads use the store."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lightning_diloco import tasks
from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.engine.front_end import Requests
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.engine.members import DivergedError
from lightning_diloco.engine.transport import PreemptedError
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.site import Site
from lightning_diloco.tasks import LongWait

T = TypeVar("T")
_SITE_FLAGS = [flag for flag in Flag if flag != Flag.STOP]
# How long a pre-empted site keeps waiting for a sync. This lets the sync finish if all replicas are already there.
_LEAVE_AFTER_SECONDS = 2.0


def on_first_rank(groups: Groups, action: Callable[[], T]) -> T:
    """Run an action on the job's first rank, and return its result or raise its error on all ranks."""
    return cast(T, gather_or_raise(groups.world, action if groups.rank == 0 else lambda: None)[0])


class SiteRanks(SingleRank):
    def __init__(self, groups: Groups, site: Site, requests: Requests) -> None:
        super().__init__(site.files.clock)
        self._context = groups.replica
        self._link = groups.replica_link
        self._timeout = groups.timeout
        self.rank = groups.replica.rank
        self.size = groups.replica.size
        self._site = site
        self._requests = requests
        # The flags of all the site's ranks, as of the last call to `agree`. Other sites never see them.
        self.flags = Flag.NONE
        self.begin_waiting(Flag.NONE)

    def begin_waiting(self, leave_on: Flag) -> None:
        """Make the following waits raise `PreemptedError` if one of the flags in `leave_on` is set."""
        self._leave_on = leave_on
        self._began_at = time.monotonic()

    def agree(self, *values: int) -> list[int]:
        """Return the maximum of each value over the ranks, and update `flags`."""
        own = self._requests()
        votes = torch.tensor([*(own & flag for flag in _SITE_FLAGS), *values], dtype=torch.int64, device="cpu")
        self._context.all_reduce(votes, "max").wait()
        agreed = votes.tolist()
        self.flags = Flag(sum(agreed[: len(_SITE_FLAGS)]))
        return agreed[len(_SITE_FLAGS) :]

    def gather(self, value: T) -> list[T]:
        return self._context.gather_objects(value)

    def share(self, value: T) -> T:
        return self._context.broadcast_object(value)

    def send_receive(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        self._link.send_receive(sends, receives).wait()

    def wait(self, future: "Future[Any] | None", meanwhile: Callable[[], None] | None = None) -> Any:
        """Wait for every rank's future, and return this rank's result.

        `timeout` counts from the last slice that any rank has moved. Bounded waits, such as the grace time, add to it.
        """
        activity = self._site.files.activity
        timeout = self._timeout.total_seconds()
        first_notice = min(self._site.options.grace + 1, timeout / 2, tasks.NOTICE_SECONDS)
        waiter = f"replica {self._site.replica}"
        long_wait = LongWait(waiter, first_notice)
        moved_at = time.monotonic()
        slices = activity.totals["slices"]
        while True:
            is_busy = future is not None and not wait([future], timeout=0.1).done
            has_failed = future is not None and not is_busy and future.exception() is not None
            now = time.monotonic()
            slices_before = slices
            slices = activity.totals["slices"]
            is_overdue = is_busy and now > max(moved_at, activity.waiting_until) + timeout
            may_leave = now - self._began_at > _LEAVE_AFTER_SECONDS
            anyone_busy, *agreed = self.agree(is_busy, has_failed, slices > slices_before, is_overdue, may_leave)
            anyone_failed, has_moved, is_over, leaves = agreed
            if anyone_failed:
                self._raise(future.exception() if future and has_failed else None)
            if not anyone_busy:
                return future and future.result()
            if has_moved:
                moved_at = now
                long_wait = LongWait(waiter, first_notice)
            elif is_over:
                self._raise(self._timed_out() if is_overdue else None)
            elif is_busy:
                long_wait.report_if_due(f"for {activity.cause}.")
            if leaves and self.flags & self._leave_on:
                raise PreemptedError(self.flags)
            if meanwhile:
                meanwhile()

    def _raise(self, error: BaseException | None) -> None:
        """Raise one rank's error on all ranks.

        DamagedError and DivergedError keep their class, because callers handle them. Any other error takes priority.
        """

        def raise_other() -> BaseException | None:
            if isinstance(error, DamagedError | DivergedError | None):
                return error
            raise error

        raise next(filter(None, gather_or_raise(self._context, raise_other)))

    def _timed_out(self) -> TimeoutError:
        files = self._site.files
        return TimeoutError(
            f"Replica {self._site.replica} waited for `timeout` ({self._timeout}) for {files.activity.cause}. The run "
            f"stays in {files.store.url()}: start the sites again to continue it."
        )
