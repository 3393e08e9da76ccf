"""Writes snapshots, and removes the older snapshots and syncs that are no longer needed."""

import logging
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from lightning_diloco.storage.lease import MISSED_BEATS
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket import chronicle, records
from lightning_diloco.store.bucket.records import Heartbeat, RunPosition, RunRecord, Snapshot
from lightning_diloco.store.protocol.history import ReplayableState, base_of
from lightning_diloco.store.protocol.lease import heartbeats
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.site import Site

log = logging.getLogger("lightning_diloco")


class SnapshotWriter:
    """Writes a site's snapshots. Its public methods are collective.

    Each rank uploads its own slices, and the first rank then publishes the record.
    """

    def __init__(self, site: Site, ranks: SingleRank, state: ReplayableState, incarnation: int) -> None:
        self._site = site
        self._ranks = ranks
        self._state = state
        self._incarnation = incarnation
        self._files = site.files
        self._clock = site.files.clock
        self._serial = 0
        self._upload: Future[None] | None = None
        self._publication: Future[None] | None = None
        # By replica: the last heartbeat of a job that is loading a snapshot, and when that heartbeat was first seen.
        self._loaders: dict[int, tuple[Heartbeat, float]] = {}

    def upload(self, head: RunPosition) -> Snapshot:
        """Upload a snapshot's slices, and return its record once they have been read back intact.

        This is for a snapshot that no other can replace, such as the run's first.
        """
        for _ in range(5):
            snapshot = self._start_upload(head)
            self._ranks.wait(self._upload)
            with suppress(DamagedError):
                self._ranks.on_each(partial(self._site.transfers.verify, snapshot.folder, self._own(snapshot)))
                return snapshot
        raise DamagedError(f"{self._files.store.url(snapshot.folder)} reads back damaged, however often it is written.")

    def start(self, run: RunRecord, head: RunPosition) -> None:
        """Start to write a snapshot in the background. Do nothing if the previous snapshot is still being written."""

        def publish_when_whole(snapshot: Snapshot, upload: Future[None]) -> None:
            self._clock.wait(upload)
            is_whole = self._ranks.size == 1 or self._site.transfers.await_uploads(
                snapshot.folder, snapshot.slices, lambda: self._serial > snapshot.serial
            )
            if is_whole:
                self._publication = self._clock.submit(partial(self._publish, run, snapshot))
                self._publication.add_done_callback(_report_failure)

        is_busy = any(job and not job.done() for job in (self._upload, self._publication))
        if any(self._ranks.gather(is_busy)):
            return
        snapshot = self._start_upload(head)
        assert self._upload is not None
        self._upload.add_done_callback(_report_failure)
        if self._ranks.rank == 0:
            self._clock.submit(partial(publish_when_whole, snapshot, self._upload))

    def write_last(self, run: RunRecord, head: RunPosition) -> None:
        snapshot = self.upload(head)
        self._ranks.on_first(partial(self._publish, run, snapshot))

    def _own(self, snapshot: Snapshot) -> list[int]:
        return self._ranks.own(range(snapshot.slices))

    def _start_upload(self, head: RunPosition) -> Snapshot:
        self._serial += 1
        keys, spool = self._state.dump(head)
        sizes = [size for rank_sizes in self._ranks.gather(list(spool.sizes.values())) for size in rank_sizes]
        job = self._site.replica, self._incarnation, self._serial
        snapshot = Snapshot(*job, *head, self._state.digests(head), keys, len(sizes), sum(sizes))
        self._upload = self._clock.submit(partial(self._site.transfers.upload, snapshot.folder, spool))
        return snapshot

    def _publish(self, run: RunRecord, snapshot: Snapshot) -> None:
        name = f"{snapshot.folder}.json"
        data = snapshot.dump()
        for _ in range(5):
            self._files.write(name, data)
            if self._files.read(name) in (data, None):  # None means that clean-up has already removed it
                break
        self._clean_up(run, min([snapshot.index - 1, *self._being_loaded()]))

    def _clean_up(self, run: RunRecord, highest: int) -> None:
        """Raise the floor to the newest sound snapshot up to index `highest`, and remove everything below the floor."""
        files = self._files
        old_floor = self._files.floor()
        candidates = (snapshot for snapshot in files.snapshots(run) if old_floor < snapshot.index <= highest)
        floor = next((snapshot.index for snapshot in candidates if self._is_sound(snapshot)), old_floor)
        if floor > old_floor:
            chronicle.archive(files, range(max(old_floor, run.origin.index), floor))
            files.write(records.floor_name(floor), b"")
        for folder in ("snapshots", "syncs"):
            for match in files.names(folder, r"(\d+)[\d-]*(\.json|\.floor)?"):
                if int(match[1]) < floor:
                    remove = files.remove if match[2] else files.remove_folder
                    remove(f"{folder}/{match[0]}")

    def _is_sound(self, snapshot: Snapshot) -> bool:
        """Return whether a snapshot's files are intact, and hold the state from which the run continued."""
        with suppress(DamagedError):
            following = [self._files.manifest(snapshot.index + n) for n in range(len(snapshot.digests))]
            for n, manifest in enumerate(following):
                if manifest is None or manifest.plan or (manifest.final and n):
                    break
                if manifest.base not in ("", base_of(snapshot.digests, manifest.fragment)):
                    return False
            if following[0] is not None:
                self._site.transfers.verify(snapshot.folder, range(snapshot.slices))
                return True
        return False

    def _being_loaded(self) -> list[int]:
        """Return the indices of the snapshots that live jobs are loading."""
        held = []
        for replica, beat in heartbeats(self._files).items():
            if beat.loading is not None and not beat.left:
                if replica not in self._loaders or self._loaders[replica][0] != beat:
                    self._loaders[replica] = beat, self._clock.now()
                silent_seconds = self._clock.now() - self._loaders[replica][1]
                if silent_seconds < max(self._site.options.grace, MISSED_BEATS * beat.period):
                    held.append(beat.loading)
        return held


def _report_failure(job: "Future[None]") -> None:
    if isinstance(error := job.exception(), Exception):
        log.error(f"DiLoCo: a snapshot failed. Training goes on, and the bucket grows until one succeeds. {error}")
