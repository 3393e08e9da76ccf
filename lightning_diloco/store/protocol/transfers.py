"""Moves one rank's slices to and from the store, and merges slices when it is the site's turn."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple, TypeVar

from lightning_diloco.comm.buckets import MB
from lightning_diloco.storage.clock import REQUESTS_AT_ONCE, poll_intervals
from lightning_diloco.storage.parts import Chunk
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import Marker, MissingError, SyncManifest
from lightning_diloco.store.bucket.spool import DiskSpool, Spool

T = TypeVar("T")
U = TypeVar("U")
log = logging.getLogger("lightning_diloco")


class MergeTask(NamedTuple):
    """Describes how to compute one merged slice of a sync."""

    number: int
    # The uploaded slices to merge, as pairs of a member and a slice number.
    sources: list[tuple[Marker, int]]
    # Receives the bytes of the sources one at a time, with None for a damaged source.
    merge: Callable[[Iterator[Chunk | None]], Chunk]


def merger_of(manifest: SyncManifest, number: int) -> Marker:
    return manifest.members[(manifest.index + number) % len(manifest.members)]


class SliceTransfers:
    """Uploads, downloads and merges one rank's slices.

    Without a `replica`, it never writes to the store, and merges any missing slices for its own use.
    """

    def __init__(self, files: RunFiles, replica: int | None = None, grace: float = 0) -> None:
        self._files = files
        self._clock = files.clock
        self._replica = replica
        self._grace = grace
        # By replica: the index of the last sync whose slices the replica failed to merge within the grace time.
        self.overdue: dict[int, int] = {}
        self._given_up_at: dict[int, float] = {}
        self._at_once = REQUESTS_AT_ONCE

    def limit_memory(self, share_bytes: int, slice_bytes: int) -> None:
        """Limit the slices in transfer to about an eighth of the rank's share of the model.

        Each slice is copied several times on its way.
        """
        budget_bytes = max(share_bytes // 8, 4 * MB)
        self._at_once = min(max(budget_bytes // slice_bytes, 2), REQUESTS_AT_ONCE)

    def give_up_on(self, replicas: Collection[int]) -> None:
        """Log that the site goes on without these replicas. It logs once, even if several syncs waited for them."""
        if newly_late := sorted(set(replicas) - self.just_given_up()):
            log.warning(f"DiLoCo: going on without replicas {newly_late}, which are {self._grace} s late.")
        self._given_up_at = self._given_up_at | dict.fromkeys(replicas, self._clock.now())

    def just_given_up(self) -> set[int]:
        """Return the replicas that were given up on so recently that their absence is no news."""
        now = self._clock.now()
        return {replica for replica, time in self._given_up_at.items() if now - time <= 2 * self._grace}

    def upload(self, folder: str, spool: Spool) -> None:
        def write(number: int) -> None:
            self._files.write_slice(records.slice_name(folder, number), spool.take(number))

        list(self._map(write, spool.sizes))

    def await_uploads(self, folder: str, slices: int, is_needless: Callable[[], bool]) -> bool:
        """Wait until the site's ranks have uploaded all slices. Return False if `is_needless` ends the wait first.

        This polls the store, so that no background thread needs a collective.
        """
        waits = poll_intervals(longest=1)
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
        waits = poll_intervals(longest=min(self._grace / 8, 1))
        for polls in count(1):
            if manifest := self._files.stored_manifest(index):
                break
            if polls % 8 == 0:
                self._files.require_kept(index)
            self._clock.sleep(next(waits))
        assert manifest is not None
        return manifest

    def fetch(self, manifest: SyncManifest, tasks: Sequence[MergeTask], is_fresh: bool = False) -> Spool:
        """Return the merged slices for `tasks`, downloading some and merging the others.

        The members take turns at merging. If a merger has left or is later than the grace time, any site may stand in.
        With `is_fresh`, this site merges its own turns first, without checking whether they are in the store.
        """
        spool = Spool()
        activity = self._files.activity
        started = self._clock.now()
        if is_fresh:
            self._merge(manifest, [task for task in tasks if self._is_own(manifest, task)], spool, {})
        waited = 0.0
        waits = poll_intervals(longest=min(self._grace / 8, 1))
        deadline = self._clock.now() + self._grace
        while missing := [task for task in tasks if task.number not in spool.sizes]:
            posts = self._files.posts(manifest.index)
            is_late = self._clock.now() >= deadline
            published = [task.number for task in missing if task.number in posts.merged]
            attempts = dict(zip(published, self._map(lambda n: self._read(manifest, n, spool), published), strict=True))
            own = []
            abandoned = []
            awaited = set()
            for task in (task for task in missing if task.number not in spool.sizes):
                merger = merger_of(manifest, task.number)
                if self._is_own(manifest, task) or task.number in attempts or self._replica is None:
                    own.append(task)
                elif posts.left.get(merger.replica, 0) >= merger.incarnation:
                    abandoned.append(task)
                elif is_late:
                    abandoned.append(task)
                    self.overdue[merger.replica] = manifest.index
                    self.give_up_on([merger.replica])
                else:
                    awaited.add(merger.replica)
            # Each site starts at a different abandoned slice and takes only a few, so that sites share the work.
            first = len(abandoned) * (self._replica or 0) // len(manifest.totals)
            if chosen := own + (abandoned[first:] + abandoned[:first])[: self._at_once]:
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
        """Merge and publish these slices. If another site has published a different result first, that one counts.

        The losing result is not put into the spool, so `fetch` downloads the winner.
        """

        def read(source: tuple[Marker, int]) -> Chunk | None:
            member, number = source
            folder = records.job_folder(manifest.index, member.replica, member.incarnation)
            with suppress(DamagedError):
                return self._files.read_slice(records.slice_name(folder, number))
            return None

        def publish(result: tuple[int, Chunk]) -> None:
            number, data = result
            name = records.merged_name(manifest.index, number, attempts.get(number, 0))
            if self._replica is None or self._files.create_slice(name, data):
                spool.put(number, data)

        def merge(task: MergeTask) -> tuple[int, Chunk]:
            def counted() -> Iterator[Chunk | None]:
                for data in islice(uploads, len(task.sources)):
                    is_sound.append(data is not None)
                    yield data

            is_sound: list[bool] = []
            merged = task.merge(counted())
            # Sites may have applied the result before it was damaged, and it can't be rebuilt from damaged uploads.
            if attempts.get(task.number) and not all(is_sound):
                raise DamagedError(f"{records.merged_name(manifest.index, task.number, 0)} is damaged")
            return task.number, merged

        uploads = self._map(read, [source for task in tasks for source in task.sources])
        list(self._map(publish, map(merge, tasks)))

    def _read(self, manifest: SyncManifest, number: int, spool: Spool) -> int:
        """Put the first intact attempt at a merged slice into the spool, and return that attempt's number.

        If there is none, return the first unused number. A damaged file is never replaced, only followed by another.
        """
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
