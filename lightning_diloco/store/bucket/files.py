"""Reads and writes a run's files, and keeps retrying while the store is down."""

import math
import re
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.parts import Chunk
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.storage.retries import RetryPolicy
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.records import MissingError, R, RunPosition, RunRecord, Snapshot, SyncManifest

T = TypeVar("T")
# The kinds of file that a job can post to a sync. If a job has posted several, the last in this order counts.
# IDLE is READY with nothing to send.
COMING, LEFT, IDLE, READY = _KINDS = "coming", "left", "idle", "ready"
# The subfolder for the new files of a run that was migrated from version 1.
_MIGRATED_PREFIX = "v2/"


class Store(Protocol):
    """The part of `storage.folder.Folder` that the protocol uses."""

    def url(self, name: str = "") -> str: ...

    def with_policy(self, policy: RetryPolicy) -> "Store": ...
    def read_small(self, name: str) -> bytes: ...
    def read_record(self, name: str) -> bytes: ...
    def write(self, name: str, *chunks: Chunk) -> None: ...
    def create(self, name: str, *chunks: Chunk) -> bool: ...
    def entries(self, name: str = "") -> Mapping[str, Mapping[str, Any]]: ...
    def remove(self, name: str, recursive: bool = False) -> None: ...


@dataclass
class SyncListing:
    """What one listing of a sync's folder shows."""

    decided: bool = False
    # By replica: the newest incarnation that has posted, and the kind of its post.
    latest: dict[int, tuple[int, str]] = field(default_factory=dict)
    # By replica: the newest incarnation that has left.
    left: dict[int, int] = field(default_factory=dict)
    # The numbers of the slices that have been merged.
    merged: set[int] = field(default_factory=set)

    def of_kind(self, kind: str) -> dict[int, int]:
        """Return the incarnation of each replica whose latest post is of this kind."""
        return {
            replica: incarnation for replica, (incarnation, posted) in sorted(self.latest.items()) if posted == kind
        }


class Activity:
    """Records what a rank has transferred, and what it is waiting for."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._waiting_for = "the store"
        self._trouble = ""
        # The time at which a bounded wait ends at the latest. `timeout` doesn't count the time before it.
        self.waiting_until = -math.inf
        # Counts of slices and bytes, and the seconds of each phase of a sync: the sums, and the latest amounts.
        self.totals: Counter[str] = Counter()
        self.latest: Counter[str] = Counter()

    @property
    def cause(self) -> str:
        return f"the store ({self._trouble})" if self._trouble else self._waiting_for

    def will_wait(self, what: str, seconds: float = 0) -> None:
        """Record what the rank waits for next. If the wait is bounded, `seconds` is the longest that it can last."""
        now = self._clock.now()
        self._waiting_for = what
        self.waiting_until = now + seconds if seconds else min(self.waiting_until, now)

    def note_trouble(self, error: str) -> None:
        self._trouble = error

    def add(self, what: str, amount: Any) -> None:
        with self._lock:
            self.totals[what] += amount
            self.latest[what] = amount

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        started = self._clock.now()
        yield
        self.add(what, self._clock.now() - started)


class RunFiles:
    """Reads and writes the records and slices of one run.

    With `retries_forever`, a failed request is retried until the clock stops.
    Requests made directly on `store` give up after a few tries.
    """

    def __init__(
        self, store: Store, clock: Clock, retries_forever: bool = True, activity: Activity | None = None
    ) -> None:
        self.store = store
        self.clock = clock
        self.activity = activity or Activity(clock)
        self._store = (
            store.with_policy(RetryPolicy(math.inf, on_failure=self._note_failure)) if retries_forever else store
        )
        self._prefix = ""

    def use_migrated_folder(self) -> None:
        """Use the subfolder of a migrated run from now on, which leaves the files of version 1 untouched."""
        self._prefix = _MIGRATED_PREFIX

    def path(self, name: str) -> str:
        return (self._prefix + name).rstrip("/")

    def read(self, name: str) -> bytes | None:
        read = (
            self._store.read_record if name.endswith((".json", ".ready", ".idle", ".need")) else self._store.read_small
        )
        try:
            return self._request(read, self.path(name))
        except FileNotFoundError:
            self.activity.note_trouble("")
            return None

    def write(self, name: str, *chunks: Chunk) -> None:
        self._request(self._store.write, self.path(name), *chunks)

    def create(self, name: str, *chunks: Chunk) -> bool:
        return self._request(self._store.create, self.path(name), *chunks)

    def remove(self, name: str) -> None:
        self._request(self._store.remove, self.path(name))

    def remove_folder(self, name: str) -> None:
        def walk(folder: str) -> Iterator[str]:
            for child, entry in sorted(self._request(self._store.entries, self.path(folder)).items()):
                if entry["type"] == "directory":
                    yield from walk(f"{folder}/{child}")
                else:
                    yield f"{folder}/{child}"

        list(self.clock.map(self.remove, walk(name)))
        self._request(self._store.remove, self.path(name), True)

    def names(self, folder: str, pattern: str, with_empty: bool = False) -> list[re.Match[str]]:
        """Match the names in a folder. Skip the empty files of kinds that are never empty, unless `with_empty`."""
        entries = self._request(self._store.entries, self.path(folder))
        names = (name for name, entry in sorted(entries.items()) if with_empty or not _is_stray(name, entry))
        return [match for name in names if (match := re.fullmatch(pattern, name))]

    def read_slice(self, name: str) -> memoryview:
        data = self.read(name)
        if data is None:
            raise MissingError(f"{name} is missing")
        if data[-4:] != _slice_crc(name, memoryview(data)[:-4]):
            raise DamagedError(f"{name} is damaged")
        self._count("down", name, data)
        return memoryview(data)[:-4]

    def write_slice(self, name: str, data: Chunk) -> None:
        self.write(name, data, _slice_crc(name, data))
        self._count("up", name, data)

    def create_slice(self, name: str, data: Chunk) -> bool:
        has_won = self.create(name, data, _slice_crc(name, data))
        self._count("up", name, data)
        return has_won

    def record(self, kind: type[R], name: str) -> R | None:
        data = self.read(name)
        return None if data is None else kind.parse(data, name)

    def intact_records(self, kind: type[R], folder: str) -> list[R]:
        """Read the records in a folder, and skip any that are damaged."""

        def read(match: re.Match[str]) -> R | None:
            with suppress(DamagedError):
                return self.record(kind, f"{folder}/{match[0]}")
            return None

        return list(filter(None, self.clock.map(read, self.names(folder, r"[\d-]+\.json"))))

    def version(self) -> int | None:
        data = self.read(records.RUN)
        return None if data is None else records.version_of(data)

    def run(self) -> RunRecord | None:
        run = self.record(RunRecord, records.RUN)
        if run is not None and run.is_carried_over:
            self.use_migrated_folder()
        return run

    def manifest(self, index: int) -> SyncManifest | None:
        """Return manifest `index`, or None if it has not been created yet."""
        manifest = self.stored_manifest(index)
        self.require_kept(index)
        return manifest

    def stored_manifest(self, index: int) -> SyncManifest | None:
        """Like `manifest`, but don't check whether clean-up has passed it."""
        attempt = 0
        while (data := self.read(name := records.manifest_name(index, attempt))) == b"":
            attempt += 1
        return None if data is None else _parse_manifest(data, name, index)

    def create_manifest(self, manifest: SyncManifest) -> bool:
        """Create a manifest unless another site has, and return whether this one counts."""
        return self._create_or_read(manifest) == manifest.dump()

    def settle_manifest(self, proposal: SyncManifest) -> SyncManifest | None:
        """Like `create_manifest`, but return the manifest that counts, or None if it has been removed meanwhile."""
        data = self._create_or_read(proposal)
        self.require_kept(proposal.index)
        return None if data is None else _parse_manifest(data, records.manifest_name(proposal.index), proposal.index)

    def _create_or_read(self, manifest: SyncManifest) -> bytes | None:
        attempt = 0
        while not self.create(name := records.manifest_name(manifest.index, attempt), own := manifest.dump()):
            if (data := self.read(name)) != b"":
                return data
            attempt += 1
        return own

    def require_kept(self, index: int) -> None:
        """Raise DamagedError if clean-up has passed sync `index`.

        Call this after reading a sync's file. Below the floor, a job that slept may have created a removed file again.
        """
        if self.floor() > index:
            raise DamagedError(f"sync {index} has been cleaned up")

    def floor(self) -> int:
        """Return the index below which syncs and snapshots are invalid, because clean-up may have removed them."""
        found = self.names("snapshots", r"(\d+)(\.floor|-.+)")
        floors = {int(match[1]) for match in found if match[2] == ".floor"}
        # A floor stands on a snapshot. Without one, it is a stray file.
        return max(floors & {int(match[1]) for match in found if match[2] != ".floor"}, default=0)

    def posts(self, index: int) -> SyncListing:
        found = self.names(
            records.sync_folder(index), rf"manifest(?:-\d+)?\.json|(\d+)-(\d+)\.({'|'.join(_KINDS)}|merged)"
        )
        by_jobs = (match for match in found if match[3] in _KINDS)
        posts = sorted((int(match[2]), _KINDS.index(match[3]), int(match[1])) for match in by_jobs)
        return SyncListing(
            decided=any(match[1] is None for match in found),
            latest={replica: (incarnation, _KINDS[kind]) for incarnation, kind, replica in posts},
            left={replica: incarnation for incarnation, kind, replica in posts if _KINDS[kind] == LEFT},
            merged={int(match[1]) for match in found if match[3] == "merged"},
        )

    def snapshots(self, run: RunRecord) -> list[Snapshot]:
        """List the snapshots that clean-up has kept and whose records are intact, newest first."""
        while True:
            floor = self.floor()
            found = [run.origin, *self.intact_records(Snapshot, "snapshots")]
            if kept := [snapshot for snapshot in reversed(found) if snapshot.index >= floor]:
                return kept
            if self.floor() == floor:
                raise DamagedError(f"{self.store.url()} has no snapshot left")

    def newest_head(self, run: RunRecord) -> RunPosition:
        """Return the run's newest position, even if some of the manifests that led there are damaged."""

        def read(index: int) -> SyncManifest | bool | None:
            try:
                return self.stored_manifest(index)
            except DamagedError:
                return True

        while True:
            head = start = self.snapshots(run)[0].head
            later = [int(match[0]) for match in self.names("syncs", r"\d+") if int(match[0]) >= head.next_index]
            for index, found in zip(later, self.clock.map(read, later), strict=True):
                if isinstance(found, SyncManifest):
                    head = head.after(found)
                elif found and index == head.next_index:  # beyond a gap, a damaged file is a stray one
                    head = head.after_lost(index)
            if self.floor() <= start.next_index:
                return head

    def _count(self, direction: str, name: str, data: Chunk) -> None:
        self.activity.add("slices", 1)
        self.activity.add(f"{'sync' if name.startswith('syncs') else 'snapshot'} bytes {direction}", len(data))

    def _request(self, request: Callable[..., T], *arguments: Any) -> T:
        self.clock.sleep(0)  # raises if the job is closing
        result = request(*arguments)
        self.activity.note_trouble("")
        return result

    def _note_failure(self, cause: str) -> None:
        self.activity.note_trouble(cause)
        self.clock.sleep(0)


def _parse_manifest(data: bytes, name: str, index: int) -> SyncManifest:
    manifest = SyncManifest.parse(data, name)
    if manifest.index != index:
        raise DamagedError(f"{name} belongs to another sync")
    return manifest


def _is_stray(name: str, entry: Mapping[str, Any]) -> bool:
    # An empty merged slice takes up its name, so it must be seen, and counts as a damaged attempt.
    is_meant = name.endswith((".floor", ".merged", COMING, LEFT))
    return entry["type"] != "directory" and not entry["size"] and not is_meant


def _slice_crc(name: str, data: Chunk) -> bytes:
    """Return the CRC-32 of a slice's name and data. Including the name detects a slice stored as another one."""
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(4, "little")


def probe(store: Store, token: str) -> None:
    """Raise unless the store enforces create-if-absent writes. Without them, two sites could both decide a sync."""
    name = f"probe-{token}"
    try:
        # Without the right to list, S3 answers a read of a missing file with "forbidden" in place of "missing".
        with suppress(FileNotFoundError):
            store.read_small(name)
        enforced = store.create(name, b"first") and not store.create(name, b"second")
        enforced = enforced and store.read_small(name) == b"first"
        store.remove(name)
    except OSError as error:
        raise type(error)(
            f"{error}. `StoreExchange` needs an existing bucket or folder, the rights to read, write, list and delete "
            "in it, and create-if-absent writes."
        ) from error
    if not enforced:
        raise ValueError(
            f"{store.url()} does not enforce create-if-absent writes, so the sites could disagree on a round. "
            "Use a store that honours `If-None-Match: *`, such as S3 or a recent MinIO, or a shared folder."
        )
