"""Runs one storage operation, and decides which failures are retried and for how long."""

import errno
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from botocore.exceptions import HTTPClientError

from lightning_diloco import tasks
from lightning_diloco.storage.urls import is_remote
from lightning_diloco.tasks import LongWait, Task

T = TypeVar("T")
# A transfer calls this with the number of bytes done so far.
ReportProgress = Callable[[int], None]

# The pause before each retry. The S3 client also retries each request by itself.
RETRY_SECONDS = (0.5, 2.0)
_PERMANENT_ERRORS = (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_PERMANENT_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ELOOP)
_WRONG_SETTINGS = (TypeError, ValueError, ImportError, NotImplementedError)
# The buckets in which an operation of this process has succeeded.
_working_buckets: set[str] = set()


@dataclass(frozen=True)
class RetryPolicy:
    # How long an operation may go without progress. The default is that of the strategy's `timeout`.
    timeout_seconds: float = 1800.0
    # Whether to keep retrying until the timeout. Otherwise there is one retry for each entry of `RETRY_SECONDS`.
    retries_until_timeout: bool = False
    # If given, every failure is retried. It is called with the cause of each failure, and can raise to stop retrying.
    on_failure: Callable[[str], None] | None = None


class StorageOperation(Generic[T]):
    """Runs `action` on a thread of its own, and retries it as `policy` says.

    `reconnect` must make the next try look up its credentials again.
    """

    def __init__(
        self,
        verb: str,
        url: str,
        action: Callable[[ReportProgress], T],
        policy: RetryPolicy,
        reconnect: Callable[[], None],
    ) -> None:
        self._description = f"{verb} {url}"
        self._action = action
        self._policy = policy
        self._reconnect = reconnect
        self._is_write = verb in ("write", "create")
        self._bucket = url.split("/")[2] if is_remote(url) else None
        self._active_at = time.monotonic()
        self._furthest = 0
        # These describe the failures since the transfer last made progress.
        self._failures = 0
        self._failing_since = math.inf
        self._cause = ""

    def run(self) -> T:
        """Return the action's result. Every failure is raised as an OSError that names the URL and the cause."""
        tasks.pause()
        task = Task(self._keep_trying)
        wait = LongWait()
        try:
            while not task.join(0.1):
                tasks.pause()
                now = time.monotonic()
                if now - self._active_at > self._policy.timeout_seconds:
                    raise self._timed_out()
                is_stalled = now - min(self._active_at, self._failing_since) >= tasks.NOTICE_SECONDS
                tasks.note_stall(is_stalled)
                # A background transfer that makes progress keeps nobody waiting, so it is not reported.
                should_report = is_stalled or threading.current_thread() is threading.main_thread()
                if should_report and self._policy.on_failure is None:
                    wait.report_if_due(f"to {self._description}: {self._state()}")
            return task.result()
        finally:
            task.abandon()
            tasks.note_stall(False)

    def _state(self) -> str:
        if self._cause:
            return self._cause
        return f"{self._furthest / 1e6:.0f} MB are done." if self._furthest else "no answer yet."

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(
            f"Could not {self._description}: it got no further within `timeout` ({self._policy.timeout_seconds:g} s). "
            + (self._cause or "The storage does not answer.")
        )

    def _note_progress(self, position: int) -> None:
        tasks.pause()
        self._active_at = time.monotonic()
        if position > self._furthest:
            self._furthest = position
            self._failures = 0
            self._failing_since = math.inf
            self._cause = ""

    def _keep_trying(self) -> T:
        while True:
            try:
                result = self._action(self._note_progress)
            except Exception as error:
                self._prepare_next_try(error)
            else:
                if self._bucket:
                    _working_buckets.add(self._bucket)
                return result

    def _prepare_next_try(self, error: Exception) -> None:
        """Record a failure and pause before the next try, or raise if the failure is not to be retried."""
        earlier_failures = self._failures
        code = getattr(error, "errno", None)
        kind = next((kind for kind in _PERMANENT_ERRORS if isinstance(error, kind)), OSError)
        if kind is OSError and str(error).startswith("Forbidden"):  # gcsfs has no other sign of a 403
            kind = PermissionError
        # The session keys may have expired and been renewed.
        # S3's reply to a HEAD request has no body, so it reports expired keys only as a status of 400.
        may_be_keys = self._bucket is not None and (kind is PermissionError or code == errno.EINVAL)
        awaits_keys = may_be_keys and (not earlier_failures or "expired" in str(error).lower())
        is_permanent = (kind is not OSError and not awaits_keys) or code in _PERMANENT_CODES
        cause = f"{type(error).__name__}: {error}"
        # A missing file is a valid answer, except in a write, where it means that the file's folder is missing.
        if self._policy.on_failure and (self._is_write or kind is not FileNotFoundError):
            self._policy.on_failure(f"Could not {self._description}: {cause}")
        elif is_permanent or (earlier_failures >= len(RETRY_SECONDS) and not self._is_outage(error)):
            raise kind(f"Could not {self._description}: {cause}") from error
        self._failures = earlier_failures + 1
        self._cause = cause
        self._failing_since = min(self._failing_since, time.monotonic())
        if time.monotonic() - self._failing_since > self._policy.timeout_seconds:
            raise self._timed_out() from error
        tasks.pause(RETRY_SECONDS[min(earlier_failures, len(RETRY_SECONDS) - 1)])
        if may_be_keys:
            self._reconnect()

    def _is_outage(self, error: Exception) -> bool:
        if not self._policy.retries_until_timeout or isinstance(error, _WRONG_SETTINGS):
            return False
        # If the bucket has never worked, wrong settings are the likelier cause, unless its server shows trouble.
        reply = getattr(error.__cause__, "response", None)
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(reply, dict) else 0
        return self._bucket in (None, *_working_buckets) or status >= 500 or isinstance(error, HTTPClientError)
