"""Moves one rank's slices to and from the store, and takes its turn as a merger."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple, TypeVar

from lightning_diloco.comm.buckets import MB
from lightning_diloco.storage.clock import REQUESTS_AT_ONCE, pauses
from lightning_diloco.storage.folder import Chunk
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import Marker, MissingError, SyncManifest
from lightning_diloco.store.bucket.spool import DiskSpool, Spool

T = TypeVar("T")
U = TypeVar("U")
log = logging.getLogger("lightning_diloco")


class MergeTask(NamedTuple):
    """How one slice of a sync's result comes about."""

    number: int
    # Each is a member, and the number of one of its slices.
    sources: list[tuple[Marker, int]]
    # Is given their bytes one at a time, or None for those that are damaged.
    merge: Callable[[Iterator[Chunk | None]], Chunk]


def merger_of(manifest: SyncManifest, number: int) -> Marker:
    return manifest.members[(manifest.index + number) % len(manifest.members)]


class SliceTransfers:
    """Without a `replica` it only reads, and computes for itself whatever has not been merged."""

    def __init__(self, files: RunFiles, replica: int | None = None, grace: float = 0) -> None:
        self._files, self._clock, self._replica, self._grace = files, files.clock, replica, grace
        # By replica: the last sync at which this rank has waited in vain for its slices.
        self.overdue: dict[int, int] = {}
        self._given_up_at: dict[int, float] = {}
        self._at_once = REQUESTS_AT_ONCE

    def limit_memory(self, share_bytes: int, slice_bytes: int) -> None:
        """Keep the slices under way to an eighth of the rank's share of the model, as each is copied several times."""
        self._at_once = min(max(max(share_bytes // 8, 4 * MB) // slice_bytes, 2), REQUESTS_AT_ONCE)

    def give_up_on(self, replicas: Collection[int]) -> None:
        """Says so once, though several syncs in flight may have waited for them."""
        now, before = self._clock.now(), self._given_up_at
        if news := sorted(r for r in replicas if r not in before or now - before[r] > 2 * self._grace):
            log.warning(f"DiLoCo: going on without replicas {news}, which are {self._grace} s late.")
        self._given_up_at = before | dict.fromkeys(replicas, now)

    def upload(self, folder: str, spool: Spool) -> None:
        def write(number: int) -> None:
            self._files.write_slice(records.slice_name(folder, number), spool.take(number))

        list(self._map(write, spool.sizes))

    def await_uploads(self, folder: str, slices: int, is_needless: Callable[[], bool]) -> bool:
        """Wait for the site's other ranks. The store shows their progress, so that no thread needs a collective."""
        waits = pauses(longest=1)
        while len(self._files.names(folder, r"\d+\.slice")) < slices:
            if is_needless():
                return False
            self._clock.sleep(next(waits))
        return True

    def download(self, folder: str, numbers: Sequence[int]) -> Spool:
        spool = DiskSpool()
        list(self._map(lambda n: spool.put(n, self._files.read_slice(records.slice_name(folder, n))), numbers))
        spool.check()
        return spool

    def verify(self, folder: str, numbers: Sequence[int]) -> None:
        list(self._map(lambda number: len(self._files.read_slice(records.slice_name(folder, number))), numbers))

    def await_manifest(self, index: int) -> SyncManifest:
        waits = pauses(longest=min(self._grace / 8, 1))
        for polls in count(1):
            if manifest := self._files.record(SyncManifest, records.manifest_name(index)):
                break
            if polls % 8 == 0:
                self._files.require_kept(index)
            self._clock.sleep(next(waits))
        assert manifest is not None
        return manifest

    def fetch(self, manifest: SyncManifest, tasks: Sequence[MergeTask], is_fresh: bool = False) -> Spool:
        """The merged slices. The members merge by turns, and after the grace time anyone stands in for them."""
        spool, activity, started = Spool(), self._files.activity, self._clock.now()
        if is_fresh:
            self._merge(manifest, [task for task in tasks if self._is_own(manifest, task)], spool, {})
        waited, waits, deadline = 0.0, pauses(longest=min(self._grace / 8, 1)), self._clock.now() + self._grace
        while missing := [task for task in tasks if task.number not in spool.sizes]:
            posts, is_late = self._files.posts(manifest.index), self._clock.now() >= deadline
            there = [task.number for task in missing if task.number in posts.merged]
            attempts = dict(zip(there, self._map(lambda n: self._read(manifest, n, spool), there), strict=True))
            own, stray, awaited = [], [], set()
            for task in (task for task in missing if task.number not in spool.sizes):
                merger = merger_of(manifest, task.number)
                if self._is_own(manifest, task) or task.number in attempts or self._replica is None:
                    own.append(task)
                elif posts.left.get(merger.replica, 0) >= merger.incarnation:
                    stray.append(task)
                elif is_late:
                    stray.append(task)
                    self.overdue[merger.replica] = manifest.index
                    self.give_up_on([merger.replica])
                else:
                    awaited.add(merger.replica)
            # Each site starts elsewhere and looks again soon, so that they share the work.
            first = len(stray) * (self._replica or 0) // len(manifest.totals)
            if chosen := own + (stray[first:] + stray[:first])[: self._at_once]:
                self._files.require_kept(manifest.index)
                self._merge(manifest, chosen, spool, attempts)
            elif awaited:
                activity.will_wait(f"replicas {sorted(awaited)} to merge their slices", deadline - self._clock.now())
                pause = max(0.0, min(next(waits), deadline - self._clock.now()))
                self._clock.sleep(pause)
                waited += pause
        if tasks:
            self._files.require_kept(manifest.index)
            activity.will_wait("the store")
            activity.add("waiting", waited)
            activity.add("download", self._clock.now() - started - waited)
        return spool

    def _map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        return self._clock.map(function, items, self._at_once)

    def _is_own(self, manifest: SyncManifest, task: MergeTask) -> bool:
        return merger_of(manifest, task.number).replica == self._replica

    def _merge(self, manifest: SyncManifest, tasks: list[MergeTask], spool: Spool, attempts: dict[int, int]) -> None:
        """The first result to be published counts. One that loses stays missing from the spool."""

        def read(source: tuple[Marker, int]) -> Chunk | None:
            folder = records.job_folder(manifest.index, source[0].replica, source[0].incarnation)
            with suppress(DamagedError):
                return self._files.read_slice(records.slice_name(folder, source[1]))
            return None

        def publish(result: tuple[int, Chunk]) -> None:
            name = records.merged_name(manifest.index, result[0], attempts.get(result[0], 0))
            if self._replica is None or self._files.create_slice(name, result[1]):
                spool.put(*result)

        def merge(task: MergeTask) -> tuple[int, Chunk]:
            def counted() -> Iterator[Chunk | None]:
                for data in islice(uploads, len(task.sources)):
                    is_sound.append(data is not None)
                    yield data

            is_sound: list[bool] = []
            merged = task.merge(counted())
            if attempts.get(task.number) and not all(is_sound):  # sites may have applied what can't be had again
                raise DamagedError(f"{records.merged_name(manifest.index, task.number, 0)} is damaged")
            return task.number, merged

        uploads = self._map(read, [source for task in tasks for source in task.sources])
        list(self._map(publish, map(merge, tasks)))

    def _read(self, manifest: SyncManifest, number: int, spool: Spool) -> int:
        """Take the first sound result. Returns the next attempt, as a damaged file can only be followed."""
        for attempt in count():
            name = records.merged_name(manifest.index, number, attempt)
            try:
                spool.put(number, self._files.read_slice(name))
                break
            except MissingError:
                break
            except DamagedError:
                continue
        return attempt
