"""Brings an outer state to a position in the run, by loading a snapshot and replaying the manifests after it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import RunPlan, RunPosition, Snapshot, SyncManifest
from lightning_diloco.store.bucket.spool import Spool
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.transfers import MergeTask, SliceTransfers


class ReplayableState(Protocol):
    """What the protocol needs from the outer state. All methods except `merge_tasks` are collective."""

    def digests(self, head: RunPosition) -> list[str]: ...
    def merge_tasks(self, head: RunPosition) -> list[MergeTask]: ...
    def check(self, head: RunPosition, manifest: SyncManifest, strict: bool) -> None: ...
    def apply(self, head: RunPosition, manifest: SyncManifest, merged: Spool) -> None: ...
    def change_plan(self, before: RunPlan, after: RunPlan) -> None: ...
    def load(self, snapshot: Snapshot, slices: Spool) -> None: ...
    def dump(self, head: RunPosition) -> tuple[list[str], Spool]: ...


def base_of(digests: Sequence[str], fragment: int | None) -> str:
    """Return the digest that a manifest has as its `base`: that of one fragment, or of all if `fragment` is None."""
    return records.checksum_of(list(digests)) if fragment is None else digests[fragment]


class History:
    """Moves the outer state along the run's manifests. Its methods are collective.

    The state changes in place, but only after all slices of an update have arrived, so it is never half updated.
    """

    head: RunPosition

    def __init__(self, files: RunFiles, transfers: SliceTransfers, ranks: SingleRank, state: ReplayableState) -> None:
        self._files = files
        self._transfers = transfers
        self._ranks = ranks
        self._state = state

    def load(self, snapshot: Snapshot, is_fresh: bool = False) -> None:
        """Load a snapshot, and check the state against its digests.

        With `is_fresh`, the download is skipped if the state already matches, as when all sites start from one seed.
        """
        if not (is_fresh and not snapshot.keys and self._state.digests(snapshot.head) == snapshot.digests):
            numbers = self._ranks.own(range(snapshot.slices))
            self._state.load(snapshot, self._ranks.on_each(partial(self._transfers.download, snapshot.folder, numbers)))
        self.head = snapshot.head
        if self._state.digests(self.head) != snapshot.digests:
            raise DamagedError(f"{snapshot.folder} does not hold the state that it names")

    def load_newest(self, snapshots: Sequence[Snapshot]) -> None:
        cause = ""
        for snapshot in snapshots:
            try:
                return self.load(snapshot)
            except DamagedError as error:
                cause = str(error)
        raise DamagedError(f"no snapshot in {self._files.store.url()} is sound: {cause}")

    def next_manifest(self) -> SyncManifest | None:
        return self._ranks.on_first(partial(self._files.manifest, self.head.next_index))

    def advance(self, manifest: SyncManifest, fetched: Callable[[], Spool] | None = None, strict: bool = True) -> None:
        """Apply one manifest.

        With `strict`, raise DamagedError if the state is not exactly the state that the manifest was made for.
        """
        if strict and manifest.base not in ("", base_of(self._state.digests(self.head), manifest.fragment)):
            raise DamagedError(f"the global weights here differ from the run's at step {self.head.manifest.step}")
        self._state.check(self.head, manifest, strict)
        merged = fetched() if fetched else self._ranks.on_each(partial(self.fetch, self.head.after(manifest)))
        self._state.apply(self.head, manifest, merged)
        self._state.change_plan(self.head.plan, manifest.plan or self.head.plan)
        self.head = self.head.after(manifest)

    def fetch(self, head: RunPosition, is_fresh: bool = False) -> Spool:
        """Return this rank's merged slices of the sync that led to `head`. Not collective."""
        return self._transfers.fetch(head.manifest, self._state.merge_tasks(head), is_fresh)

    def replay(self, goal: RunPosition, strict: bool = True) -> None:
        while self.head.next_index < goal.next_index:
            if (manifest := self.next_manifest()) is None:
                raise DamagedError(f"{records.manifest_name(self.head.next_index)} is missing")
            self.advance(manifest, strict=strict)

    def salvage(self, snapshots: Sequence[Snapshot], goal: RunPosition) -> int:
        """Replay as far towards `goal` as the store allows, and then treat that state as the state at `goal`.

        Return the step of the last state that could be rebuilt.
        """
        self.load_newest(snapshots)
        try:
            self.replay(goal, strict=False)
        except DamagedError:
            self._ranks.on_first(partial(self._files.require_kept, self.head.next_index))
        reached = self.head
        self._state.change_plan(reached.plan, goal.plan)
        self.head = goal
        return reached.manifest.step
