"""Makes sure that only one job writes to a checkpoint folder. See docs/storage.md."""

import logging
import os
import random
import re
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from typing_extensions import override

from lightning_diloco.checkpoint.catalog import Catalog
from lightning_diloco.checkpoint.node import process_table
from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.lease import MISSED_BEATS, Lease, living_holders
from lightning_diloco.storage.records import Count, DamagedError, Period, Record
from lightning_diloco.storage.retries import RetryPolicy

log = logging.getLogger("lightning_diloco")

BEAT_SECONDS = 5.0
_POLLS_PER_BEAT = 5
_RELEASE_SECONDS = 5.0
_FILE = re.compile(r"\.writer\.([0-9a-f]{8})\.(claim|beat)")
# The tokens of the claims that this process holds.
_held: set[str] = set()


def _file(token: str, kind: str) -> str:
    return f".writer.{token}.{kind}"


@dataclass
class ClaimHolder(Record):
    """The contents of a claim file, which identify the writer."""

    host: str
    pid: Count
    process_table: str | None
    beat_seconds: Period
    is_brief: bool

    @property
    def is_visible(self) -> bool:
        return self.process_table is not None and self.process_table == process_table()

    @property
    def has_exited(self) -> bool:
        return self.is_visible and not os.path.exists(f"/proc/{self.pid}")


class WriterClaim(Lease):
    """A claim on a folder: a file that is written once, and a heartbeat counter that shows that the writer is alive.

    A job that takes the folder over removes the claim file. That is how a writer that was only frozen finds out.
    This needs no common clock and no create-if-absent write.
    A brief claim lasts for one save, and other jobs wait for it to end.
    """

    def __init__(self, folder: Folder, is_brief: bool) -> None:
        super().__init__(Clock(), BEAT_SECONDS)
        self._folder = folder
        self.token = ""
        self._own = ClaimHolder(socket.gethostname(), os.getpid(), process_table(), BEAT_SECONDS, is_brief)
        self._beats = count()
        self._is_held = False
        self._sides_at_start: set[str] = set()
        # How often the folder was found removed, and was claimed again.
        self.renewals = 0

    def acquire(self) -> None:
        if self.is_lost:
            raise self._lost_error()
        self._claim_folder()
        self._sides_at_start = set(Catalog(self._folder).sides())

    def _claim_folder(self) -> None:
        while True:
            earlier = self._tokens(self._folder)
            if shared := [token for token in earlier & _held if self._is_own(self._holder(token))]:
                self.token = shared[0]  # the same folder under another name
                return
            for token in earlier:
                self._await_end_of(token)
            self.token = uuid.uuid4().hex[:8]
            self._folder.write(_file(self.token, "claim"), self._own.dump())
            # If two jobs claim the folder at once, at least one of them sees the other's file.
            if self._tokens(self._folder) <= {self.token, *earlier}:
                break
            self._remove(self._folder, self.token)
            self._clock.sleep(random.SystemRandom().uniform(0, BEAT_SECONDS / _POLLS_PER_BEAT))
        _held.add(self.token)
        self._is_held = True
        self._start_heartbeat()
        for token in earlier:
            self._remove(self._folder, token)

    def check(self, policy: RetryPolicy | None = None) -> None:
        """Raise if the claim is lost. Call this before anything that could harm the job that took the folder over.

        If the claim's file is gone and no other job has been here, the folder was removed. It is then made again.
        """
        folder = self._folder.with_policy(policy or self._folder.policy)
        try:
            folder.read_record(_file(self.token, "claim"))
        except FileNotFoundError:
            self.is_lost = self.is_lost or self._has_successor(folder)
            if self.is_lost:
                raise self._lost_error() from None
            folder.write(_file(self.token, "claim"), self._own.dump())
            self.renewals += 1

    def _has_successor(self, folder: Folder) -> bool:
        new_sides = set(Catalog(folder).sides()) - self._sides_at_start
        return bool(self._tokens(folder) - {self.token}) or any(not side.endswith(self.token) for side in new_sides)

    def release(self) -> None:
        """Give up the claim. This never raises, because a claim that stays behind only delays the next writer."""
        if self._is_held:
            _held.discard(self.token)
        self._clock.stop(min(_RELEASE_SECONDS, self._folder.policy.timeout_seconds / 2))

    @override
    def _renew(self) -> None:
        with suppress(OSError):
            self._folder.with_policy(RetryPolicy()).write(_file(self.token, "beat"), b"%d" % next(self._beats))

    @override
    def _give_up(self) -> None:
        self._remove(self._folder.with_policy(RetryPolicy()), self.token)

    def _await_end_of(self, token: str) -> None:
        """Wait until the writer of claim `token` has released it, exited or stopped its heartbeat.

        Raise if that writer is alive, unless its claim is brief and ends within the timeout.
        """
        holder = self._holder(token)
        if holder is None or holder.has_exited or self._is_own(holder):
            return
        url = self._folder.url()
        writer = f"process {holder.pid} on {holder.host}"
        silence_seconds = MISSED_BEATS * holder.beat_seconds
        if not holder.is_brief:
            log.warning(
                f"DiLoCo: {writer} has claimed {url}. "
                f"Watching for up to {silence_seconds:g} s to see whether it is alive."
            )
        deadline = self._clock.now() + self._folder.policy.timeout_seconds
        read_seconds: list[float] = []

        def read_heartbeat(_: object = None) -> dict[str, bytes | None]:
            started = self._clock.now()
            heartbeat = self._read(token, "beat") or b""
            has_left = self._read(token, "claim") is None
            read_seconds.append(self._clock.now() - started)
            return {token: None if has_left else heartbeat}

        while (seen := read_heartbeat())[token] is not None:
            is_alive = living_holders(
                self._clock, seen, read_heartbeat, silence_seconds, holder.beat_seconds / _POLLS_PER_BEAT
            )
            has_time = self._clock.now() < deadline
            if is_alive and not (holder.is_brief and has_time):
                raise FileExistsError(
                    f"Another job is writing checkpoints to {url}: {writer}. Two would delete each other's files. "
                    "Give each job its own folder, or stop the other one first."
                )
            # If storage was slow to answer, it may have delayed the heartbeats too.
            was_slow = max(read_seconds) > holder.beat_seconds
            if not is_alive and not (was_slow and has_time):
                return
            read_seconds.clear()

    def _lost_error(self) -> OSError:
        return FileNotFoundError(
            f"This job's claim to {self._folder.url()} is gone, so it has stopped writing there. Another job has taken "
            f"the folder over while this one was frozen or cut off."
        )

    def _is_own(self, holder: ClaimHolder | None) -> bool:
        return holder is not None and holder.is_visible and holder.pid == os.getpid()

    def _holder(self, token: str) -> ClaimHolder | None:
        data = self._read(token, "claim")
        with suppress(DamagedError, ValueError):
            return None if not data else ClaimHolder.parse(data, self._folder.url(_file(token, "claim")))
        return ClaimHolder("an unknown host", 0, None, BEAT_SECONDS, is_brief=False)

    @staticmethod
    def _tokens(folder: Folder) -> set[str]:
        return {found[1] for found in map(_FILE.fullmatch, folder.entries()) if found}

    def _read(self, token: str, kind: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._folder.read_record(_file(token, kind))
        return None

    @staticmethod
    def _remove(folder: Folder, token: str) -> None:
        for kind in ("claim", "beat"):
            folder.remove(_file(token, kind))
