"""One operation on storage: which failures are tried again, and for how long."""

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
# A transfer calls it with the bytes done so far.
ReportProgress = Callable[[int], None]

# Pauses before each new try. The S3 client also retries each request by itself.
RETRY_SECONDS = (0.5, 2.0)
_LASTING = (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG, errno.ELOOP)
_WRONG_SETTINGS = (TypeError, ValueError, ImportError, NotImplementedError)
# The buckets that have worked in this process.
_answered: set[str] = set()


@dataclass(frozen=True)
class RetryPolicy:
    # How long an operation may go without progress. The default is that of the strategy's `timeout`.
    timeout_seconds: float = 1800.0
    # Whether failures are retried for all of that time, and not just after the pauses of `RETRY_SECONDS`.
    outlasts_outages: bool = False
    # If this is given, every failure is retried. It is called with each cause, and can raise to end the tries.
    on_failure: Callable[[str], None] | None = None


class StorageOperation(Generic[T]):
    """`reconnect` must make the next try look up its credentials again."""

    def __init__(
        self,
        verb: str,
        url: str,
        action: Callable[[ReportProgress], T],
        policy: RetryPolicy,
        reconnect: Callable[[], None],
    ) -> None:
        self._what, self._action, self._policy, self._reconnect = f"{verb} {url}", action, policy, reconnect
        self._is_write = verb in ("write", "create")
        self._bucket = url.split("/")[2] if is_remote(url) else None
        self._active_at, self._furthest = time.monotonic(), 0
        # Since the transfer last got further than before: how often it has failed, from when on, and the last cause.
        self._failures, self._failing_since, self._cause = 0, math.inf, ""

    def run(self) -> T:
        """Every failure is an OSError that names the URL and the cause."""
        tasks.pause()
        task, wait = Task(self._keep_trying), LongWait()
        try:
            while not task.join(0.1):
                tasks.pause()
                now = time.monotonic()
                if now - self._active_at > self._policy.timeout_seconds:
                    raise self._timed_out()
                is_stalled = now - min(self._active_at, self._failing_since) >= tasks.NOTICE_SECONDS
                tasks.note_stall(is_stalled)
                # A transfer that flows in the background keeps nobody waiting.
                is_noticed = is_stalled or threading.current_thread() is threading.main_thread()
                if is_noticed and self._policy.on_failure is None:
                    wait.report_if_due(f"to {self._what}: {self._state()}")
            return task.result()
        finally:
            task.abandon()
            tasks.note_stall(False)

    def _state(self) -> str:
        return self._cause or (f"{self._furthest / 1e6:.0f} MB are done." if self._furthest else "no answer yet.")

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(
            f"Could not {self._what}: it got no further within `timeout` ({self._policy.timeout_seconds:g} s). "
            + (self._cause or "The storage does not answer.")
        )

    def _note_progress(self, position: int) -> None:
        tasks.pause()
        self._active_at = time.monotonic()
        if position > self._furthest:
            self._furthest, self._failures, self._failing_since, self._cause = position, 0, math.inf, ""

    def _keep_trying(self) -> T:
        while True:
            try:
                result = self._action(self._note_progress)
            except Exception as error:
                self._prepare_next_try(error)
            else:
                _answered.update(filter(None, [self._bucket]))
                return result

    def _prepare_next_try(self, error: Exception) -> None:
        """Raises if there is to be none."""
        earlier, code = self._failures, getattr(error, "errno", None)
        kind = next((kind for kind in _LASTING if isinstance(error, kind)), OSError)
        # Session keys may have been renewed. S3's reply to HEAD has no body, so there expired ones give just a 400.
        may_be_keys = self._bucket is not None and (kind is PermissionError or code == errno.EINVAL)
        awaits_keys = may_be_keys and (not earlier or "expired" in str(error).lower())
        is_lasting = (kind is not OSError and not awaits_keys) or code in _LASTING_CODES
        cause = f"{type(error).__name__}: {error}"
        # A missing file is an answer and no failure, unless it is the folder of a file that is being written.
        if self._policy.on_failure and (self._is_write or kind is not FileNotFoundError):
            self._policy.on_failure(f"Could not {self._what}: {cause}")
        elif is_lasting or (earlier >= len(RETRY_SECONDS) and not self._is_outage(error)):
            raise kind(f"Could not {self._what}: {cause}") from error
        self._failures, self._cause = earlier + 1, cause
        self._failing_since = min(self._failing_since, time.monotonic())
        if time.monotonic() - self._failing_since > self._policy.timeout_seconds:
            raise self._timed_out() from error
        tasks.pause(RETRY_SECONDS[min(earlier, len(RETRY_SECONDS) - 1)])
        if may_be_keys:
            self._reconnect()

    def _is_outage(self, error: Exception) -> bool:
        if not self._policy.outlasts_outages or isinstance(error, _WRONG_SETTINGS):
            return False
        # A bucket that has never worked is more likely set up wrongly, unless a server is there and in trouble.
        reply = getattr(error.__cause__, "response", None)
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(reply, dict) else 0
        return self._bucket in (None, *_answered) or status >= 500 or isinstance(error, HTTPClientError)
