"""Reads what a run's bucket holds, without joining the run."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch

from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store import version2
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import FrozenSet, Profile, RunPosition, RunRecord
from lightning_diloco.store.bucket.slices import RunModel
from lightning_diloco.store.protocol.history import History
from lightning_diloco.store.protocol.lease import Heartbeats, heartbeats
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.transfers import SliceTransfers
from lightning_diloco.store.tensors import payloads
from lightning_diloco.store.tensors.run_state import RunState, WholeTensors
from lightning_diloco.weights.merging import NamedTensors


class RunOverview(NamedTuple):
    newest: RunPosition
    # The position after the last sync. It differs from `newest` once the run has ended.
    last_sync: RunPosition
    newest_snapshot: RunPosition
    oldest_snapshot: RunPosition
    snapshot_bytes: int


class StoredValues(NamedTuple):
    """The parameters and buffers after `step`. If they are not the run's newest, `stale_reason` says why."""

    by_name: NamedTensors
    step: int
    stale_reason: str


class ReadableRun(Protocol):
    """A run of any format version, presented in the terms of the current version."""

    format_version: int
    model: RunModel
    profile: Profile
    hparams_name: str | None

    def overview(self) -> RunOverview: ...

    def problems(self) -> list[str]:
        """Say what is damaged in the newest snapshot and in the syncs after it."""

    def heartbeats(self, replicas: Iterable[int]) -> Heartbeats: ...

    def values(self) -> StoredValues:
        """Rebuild the newest state that the bucket allows."""


class StoredRun:
    """A run of format version 2 or later."""

    def __init__(self, files: RunFiles, run: RunRecord) -> None:
        self._files = files
        self._run = run
        self.format_version = run.format_version
        self.model = RunModel(run.model)
        self.profile = run.profile
        self.hparams_name = run.hparams_name

    def overview(self) -> RunOverview:
        snapshots = self._files.snapshots(self._run)
        newest = self._files.newest_head(self._run)
        last_sync = newest.manifest
        if last_sync.final:
            with suppress(DamagedError):
                last_sync = self._files.manifest(last_sync.index - 1) or last_sync
        return RunOverview(
            newest=newest,
            last_sync=RunPosition(last_sync, newest.plan),
            newest_snapshot=snapshots[0].head,
            oldest_snapshot=snapshots[-1].head,
            snapshot_bytes=snapshots[0].size,
        )

    def problems(self) -> list[str]:
        def problem(read: Callable[[Any], object], key: Any) -> str:
            try:
                return "" if read(key) else f"{records.manifest_name(key)} is missing"
            except DamagedError as error:
                return str(error)

        files = self._files
        snapshot = files.snapshots(self._run)[0]
        indices = range(snapshot.index, files.newest_head(self._run).next_index)
        names = [records.slice_name(snapshot.folder, number) for number in range(snapshot.slices)]
        for record in files.intact_records(FrozenSet, "frozen"):
            names += [records.slice_name(record.folder, number) for number in range(1, record.slices + 1)]
        for folder in map(records.sync_folder, indices):
            names += [f"{folder}/{match[0]}" for match in files.names(folder, r"\d+-\d+\.merged")]
        found = [
            *files.clock.map(lambda index: problem(files.manifest, index), indices),
            *files.clock.map(lambda name: problem(files.read_slice, name), names),
        ]
        return list(filter(None, found))

    def heartbeats(self, replicas: Iterable[int]) -> Heartbeats:
        return heartbeats(self._files, replicas)

    def values(self) -> StoredValues:
        files = self._files
        model = self.model
        ranks = SingleRank(self._files.clock)
        frozen = self._frozen_values()
        whole = WholeTensors(model, frozen)
        state = RunState(model, ranks, whole.hold, None, torch.device("cpu"))
        state.digest = version2.digest_of(self._run)
        state.start_from({}, self._run.frozen)
        history = History(files, SliceTransfers(files), ranks, state)
        snapshots = files.snapshots(self._run)
        goal = files.newest_head(self._run)
        stale_reason = ""
        for snapshot in snapshots:
            try:
                history.load(snapshot)
                history.replay(goal)
                break
            except DamagedError as error:
                stale_reason = stale_reason or str(error)
        else:
            history.load_newest(snapshots)
            with suppress(DamagedError):
                history.replay(goal)
        reached = history.head
        tracked = set(model.named(reached.manifest.tracked))
        weights = {piece.span.name: piece.weights for piece in whole.pieces if piece.span.name in tracked}
        is_newest = reached.next_index == goal.next_index
        return StoredValues(frozen | state.buffers | weights, reached.manifest.step, "" if is_newest else stale_reason)

    def _frozen_values(self) -> NamedTensors:
        files = self._files
        model = self.model
        found: NamedTensors = {}
        for record in files.intact_records(FrozenSet, "frozen"):
            slices = model.frozen_slices(record.parameters)
            names = model.named(record.parameters)
            values = {name: torch.empty(model.size(name), dtype=model.dtypes[name].to_real()) for name in names}
            file_names = [records.slice_name(record.folder, slice_.number) for slice_ in slices]
            with suppress(DamagedError):
                for slice_, data in zip(slices, files.clock.map(files.read_slice, file_names), strict=True):
                    flat = payloads.unpack_values(data, slice_.dtype)
                    for span in slice_.spans:
                        values[span.name][span.in_tensor] = flat[span.in_buffer]
                found |= values
        return found
