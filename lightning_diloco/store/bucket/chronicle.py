"""Keeps what a report needs of each sync, because clean-up removes the manifests."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from lightning_diloco.storage.records import Count, DamagedError
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import BucketRecord

_FOLDER = "chronicle"
# In syncs. Pages grow to this size, so that a long run has few files.
_FULL_PAGE = 256


@dataclass
class Attendance:
    replica: Count
    # Its part in the sync's update.
    share: float
    # Seconds a step, or 0 if not known.
    pace: float
    figures: dict[str, float]


@dataclass
class SyncEntry:
    index: Count
    step: Count
    loss: float | None
    sites: list[Attendance]


@dataclass
class ChroniclePage(BucketRecord):
    syncs: list[SyncEntry] = field(default_factory=list)


def archive(files: RunFiles, indices: range) -> None:
    """Write a page with these syncs, in place of the pages that are not full yet.

    Of two sites that do so at once, the first has seen every manifest. Each removes only pages that it has taken over.
    """
    entries = {entry.index: entry for entry in _read(files, indices)}
    taken_over = {}
    for match in files.names(_FOLDER, r"(\d+)-(\d+)\.json"):
        start, stop, name = int(match[1]), int(match[2]), f"{_FOLDER}/{match[0]}"
        with suppress(DamagedError):
            if stop - start < _FULL_PAGE and stop < indices.stop and (page := files.record(ChroniclePage, name)):
                entries |= {entry.index: entry for entry in page.syncs}
                taken_over[name] = start
    name = f"{_FOLDER}/{min([indices.start, *taken_over.values()]):09d}-{indices.stop:09d}.json"
    if files.create(name, ChroniclePage(list(entries.values())).dump()):
        for old_name in taken_over:
            files.remove(old_name)


def all_syncs(files: RunFiles) -> list[SyncEntry]:
    """Return the archived syncs and the later ones, in order. Damaged ones are missing."""
    kept = _read(files, (int(match[0]) for match in files.names("syncs", r"\d+")))
    # The pages are read second, so that they hold whatever a live run has removed meanwhile.
    archived = (entry for page in files.intact_records(ChroniclePage, _FOLDER) for entry in page.syncs)
    by_index = {entry.index: entry for entry in (*archived, *kept)}
    return [by_index[index] for index in sorted(by_index)]


def _read(files: RunFiles, indices: Iterable[int]) -> list[SyncEntry]:
    def read(index: int) -> SyncEntry | None:
        with suppress(DamagedError):
            if (manifest := files.stored_manifest(index)) and manifest.fragment is not None:
                shares = manifest.shares
                markers = manifest.attending
                count = sum(marker.loss_count for marker in markers)
                loss = sum(marker.loss_sum for marker in markers) / count if count else math.nan
                sites = [Attendance(m.replica, shares.get(m.replica, 0.0), m.pace, m.figures) for m in markers]
                return SyncEntry(index, manifest.step, loss if math.isfinite(loss) else None, sites)
        return None

    return list(filter(None, files.clock.map(read, list(indices))))
