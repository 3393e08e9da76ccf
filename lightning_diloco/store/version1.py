"""Reads a bucket of format version 1, and migrates it to the current format at the same URL.

In version 1, every site downloaded and applied all uploads in full. Only `open_run` and `migrate` are used elsewhere.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Annotated, Any, ClassVar, TypedDict

import msgspec
import torch
from torch import Tensor

from lightning_diloco.algorithm.arithmetic import OptimizerState, descend
from lightning_diloco.algorithm.codecs import CODECS
from lightning_diloco.algorithm.custom_optimizer import TorchOuterOptimizer
from lightning_diloco.algorithm.settings import rule_of
from lightning_diloco.comm.tensors import as_bytes, local_reals
from lightning_diloco.storage.records import Count, DamagedError
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import (
    BucketRecord,
    FrozenSet,
    Heartbeat,
    Marker,
    Profile,
    RunPlan,
    RunPosition,
    RunRecord,
    SyncManifest,
)
from lightning_diloco.store.bucket.slices import RunModel
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.site import Site
from lightning_diloco.store.protocol.snapshots import SnapshotWriter
from lightning_diloco.store.stored_run import ReadableRun, RunOverview, StoredValues
from lightning_diloco.store.tensors import payloads
from lightning_diloco.store.tensors.digests import DIGEST, Part
from lightning_diloco.store.tensors.run_state import RunState, WholeTensors, rule_to_replay
from lightning_diloco.weights.merging import AVERAGED, WHOLE, NamedTensors, merge
from lightning_diloco.weights.segment import outer_dtype

log = logging.getLogger("lightning_diloco")


# When release 0.2.0 migrated a run, it first wrote this in place of the next manifest and of the heartbeats.
_PLACEHOLDER = b'{"version": 2}'
Content = dict[str, Any]


class _Marker(TypedDict):
    replica: Count
    incarnation: Count
    step: Count
    checksum: str
    excuse: str
    samples: Count


class _Manifest(TypedDict):
    index: Annotated[int, msgspec.Meta(ge=-1, le=2**53)]
    step: Count
    base: str
    members: list[_Marker]
    left_out: list[_Marker]
    totals: list[Count]
    ended_by: Count | None


class _Snapshot(TypedDict):
    replica: Count
    incarnation: Count
    manifest: _Manifest
    checksum: Annotated[str, msgspec.Meta(pattern="^[0-9]{1,18}:")]


class _Run(TypedDict):
    settings: dict[str, Any]
    model: dict[str, Any]
    origin: _Snapshot
    frozen_checksum: str


@dataclass
class _Version1Record(BucketRecord):
    """A record of version 1. It has a checksum like a current record, but its fields stay a plain dict."""

    VERSION: ClassVar[int] = 1
    OLDEST_VERSION: ClassVar[int] = 1

    content: Content

    @classmethod
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        content = super()._unseal(document, url)
        kinds = {records.RUN: _Run, "snapshots": _Snapshot, "syncs": _Manifest, "replicas": Heartbeat}
        msgspec.convert(content, kinds[url.partition("/")[0]])
        if url == records.RUN:
            records.check_model(content["model"])
            plan = {"settings": content["settings"], "fragment_of": content["model"]["fragment_of"], "slice_mb": 8}
            msgspec.convert(plan, RunPlan)
        return {"content": content}


@dataclass
class Version1State:
    """The state after `manifest`: flat `G` and the outer optimizer's state by parameter name, and the buffers."""

    manifest: Content
    weights: NamedTensors
    buffers: NamedTensors
    optimizer: dict[str, OptimizerState] = field(default_factory=dict)
    # Why this is not the run's newest state, or "" if it is.
    stale_reason: str = ""

    @property
    def digest(self) -> str:
        tensors = self.buffers | self.weights
        states = {name: sorted(self.optimizer.get(name, {}).items()) for name in tensors}
        return _digest((name, _digest([tensors[name], *dict(states[name]).values()])) for name in sorted(tensors))


class Version1Run:
    format_version = 1
    hparams_name: str | None = None

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self.profile = Profile()
        run = self._content(records.RUN)
        assert run is not None
        self._origin = run["origin"]
        self._frozen_checksum = run["frozen_checksum"]
        self.model = RunModel(run["model"])
        self.plan = RunPlan(run["settings"], run["model"]["fragment_of"], slice_mb=8)
        self._codec = CODECS[self.plan.settings["compression"]]()

    def snapshots(self) -> list[Content]:
        """List the snapshots that clean-up has kept and whose records are intact, newest first."""
        floor = self._files.floor()
        found = [self._origin]
        for match in self._files.names("snapshots", r"\d+-\d+-\d+\.json"):
            with suppress(DamagedError):
                found += filter(None, [self._content(f"snapshots/{match[0]}")])
        if kept := [snapshot for snapshot in reversed(found) if snapshot["manifest"]["index"] + 1 >= floor]:
            return kept
        raise DamagedError(f"{self._files.store.url()} has no snapshot left.")

    def manifests(self, problems: list[str]) -> tuple[list[Content], int]:
        """Return the intact manifests from the newest snapshot's on, and the index of the first missing manifest.

        Damaged manifests are skipped, and reported in `problems`.
        """
        found = [self.snapshots()[0]["manifest"]]
        for index in count(found[0]["index"] + 1):
            try:
                if (manifest := self._content(records.manifest_name(index))) is None:
                    break
                found.append(manifest)
            except DamagedError as error:
                problems.append(str(error))
        return found, index

    def overview(self) -> RunOverview:
        snapshots = self.snapshots()
        heads = [self.head(manifest) for manifest in self.manifests([])[0]]
        last_sync = next((head for head in reversed(heads) if not head.manifest.final), heads[-1])
        size = int(snapshots[0]["checksum"].partition(":")[0])
        return RunOverview(heads[-1], last_sync, heads[0], self.head(snapshots[-1]["manifest"]), size)

    def values(self) -> StoredValues:
        state = self.state(None)
        return StoredValues(self.frozen() | state.buffers | state.weights, state.manifest["step"], state.stale_reason)

    def problems(self) -> list[str]:
        problems: list[str] = []
        manifests, _ = self.manifests(problems)
        uploads = (
            partial(self._payload, manifest, member) for manifest in manifests[1:] for member in manifest["members"]
        )
        reads: list[Callable[[], object]] = [partial(self._load, self.snapshots()[0]), self.frozen, *uploads]
        for read in reads:
            try:
                read()
            except DamagedError as error:
                problems.append(str(error))
        return problems

    def head(self, manifest: Content, tracked: Iterable[str] = ()) -> RunPosition:
        """Convert a manifest of version 1 to a position of the current version."""
        index = manifest["index"]
        step = manifest["step"]
        ended_by = manifest["ended_by"]
        members, left_out = (
            [Marker(m["replica"], 0, m["step"], exclusion=m["excuse"], samples=m["samples"]) for m in manifest[kind]]
            for kind in ("members", "left_out")
        )
        converted = SyncManifest(index, step, index + 1, 0, None, "", members, left_out, manifest["totals"])
        mask = self.model.mask(set(tracked))
        reason = "its training had finished"
        return RunPosition(replace(converted, tracked=mask, ended_by=ended_by, reason=reason), self.plan)

    def heartbeats(self, replicas: Iterable[int]) -> dict[int, Heartbeat]:
        found = {}
        for replica in replicas:
            for match in self._files.names(f"replicas/{replica:d}", r"(\d+)\.json"):
                with suppress(DamagedError):
                    if beat := self._content(f"replicas/{replica:d}/{match[0]}"):
                        found[replica] = Heartbeat(**beat)
        return found

    def frozen(self) -> NamedTensors:
        name = "frozen-{replica:d}-{incarnation:d}.safetensors".format(**self._origin)
        return payloads.unpack(self._verified(name, self._frozen_checksum))[0].get("frozen", {})

    def state(self, own: TorchOuterOptimizer | None) -> Version1State:
        """Return the newest state that can be rebuilt."""
        reached = list[Version1State]()
        cause = ""
        for snapshot in self.snapshots():
            state = None
            try:
                state = self._load(snapshot)
                while manifest := self._content(records.manifest_name(state.manifest["index"] + 1)):
                    state = self._after(state, manifest, own)
                return state
            except DamagedError as error:
                if not reached:
                    cause = str(error)
                    if state:
                        reached.append(state)
        if not reached:
            raise DamagedError(f"The weights of {self._files.store.url()} can't be rebuilt: {cause}.")
        return replace(reached[0], stale_reason=cause)

    def _content(self, name: str) -> Content | None:
        data = self._files.read(name)
        return None if data is None or data == _PLACEHOLDER else _Version1Record.parse(data, name).content

    def _verified(self, name: str, checksum: str) -> bytes:
        data = self._files.read(name)
        if data is None or records.sha256_checksum(data) != checksum:
            raise DamagedError(f"{name} is {'missing' if data is None else 'damaged'}")
        return data

    def _payload(self, manifest: Content, member: Content) -> bytes:
        name = records.post_name(manifest["index"], member["replica"], member["incarnation"], "payload")
        return self._verified(name, member["checksum"])

    def _load(self, snapshot: Content) -> Version1State:
        manifest = snapshot["manifest"]
        name = f"snapshots/{manifest['index'] + 1:09d}-{snapshot['replica']:d}-{snapshot['incarnation']:d}.safetensors"
        groups, optimizer = payloads.unpack(self._verified(name, snapshot["checksum"]))
        for group in (group for group in groups if group.startswith("outer.")):
            for parameter, value in groups[group].items():
                optimizer.setdefault(parameter, {})[group.removeprefix("outer.")] = value
        return Version1State(manifest, groups.get("global", {}), groups.get("buffer", {}), optimizer)

    def _after(self, state: Version1State, manifest: Content, own: TorchOuterOptimizer | None) -> Version1State:
        if manifest["base"] != state.digest:
            raise DamagedError(f"the global weights here differ from the run's at step {state.manifest['step']}")
        samples = [member["samples"] for member in manifest["members"]]
        weights = dict(state.weights)
        optimizer = dict(state.optimizer)
        changes = []
        means = dict[str, Tensor]()
        for member in manifest["members"]:
            groups, notes = payloads.unpack(self._payload(manifest, member))
            changes.append(groups.get("buffer", {}))
            if unfrozen := {name for note in notes for name, *_ in note["ranges"]} - weights.keys():
                frozen = self.frozen() | state.buffers
                weights |= {
                    name: local_reals(frozen[name]).to(outer_dtype(frozen[name])).flatten() for name in unfrozen
                }
            for position, note in enumerate(notes):
                values = weights[note["ranges"][0][0]].new_empty(1, note["width"])
                self._codec.decode(groups["wire"][str(position)], values)
                values.mul_(member["samples"] / sum(samples))
                for name, start, stop, offset in note["ranges"]:
                    if name not in means:
                        means[name] = torch.zeros_like(weights[name])
                    means[name][start:stop].add_(values[0, offset : offset + stop - start])
        for name, update in (means | self._merged_matrices(manifest["index"], means)).items():
            optimizer[name] = deepcopy(optimizer.get(name, {}))
            rule_to_replay(self.plan, own).update(update, weights[name], optimizer[name], manifest["step"])
            weights[name] = descend(weights[name], update, out=update)
        changed = {name for member_changes in changes for name in member_changes}
        persistent = self.model.description["tensors"].keys()
        kept = (self.frozen() if changed & persistent - state.buffers.keys() else {}) | state.buffers
        # Version 1 gave every member a value for each changed buffer, and averaged all persistent floats.
        first_changes = {name: value for own in reversed(changes) for name, value in own.items()}
        defaults = {name: kept.get(name, value) for name, value in first_changes.items()}
        by_kind = (
            {
                AVERAGED: {n: v for n, v in (defaults | own).items() if n in persistent},
                WHOLE: {n: v for n, v in (defaults | own).items() if n not in persistent},
            }
            for own in changes
        )
        merged, _ = merge(zip(by_kind, samples, strict=True), sum(samples), kept)
        return Version1State(manifest, weights, state.buffers | merged, optimizer)

    def _merged_matrices(self, index: int, means: NamedTensors) -> NamedTensors:
        """Return the matrices as their mergers published them, and merge any that are missing.

        For each part, the first intact attempt counts.
        """
        rule = rule_of(self.plan.settings)
        wires = dict[str, Tensor]()
        found = {}
        names = [name for name in means if self.model.row_blocks(name, rule)]
        if not names:
            return {}
        for match in self._files.names(records.sync_folder(index), r"part-\d+-\d+\.merged"):
            checksum, _, data = (self._files.read(f"{records.sync_folder(index)}/{match[0]}") or b"").partition(b"\n")
            if checksum == records.sha256_checksum(data).encode():
                wires = payloads.unpack(data)[0]["wire"] | wires
        for name in names:
            size = len(means[name])
            values = means[name].new_zeros(size + -size % self._codec.multiple)
            if name not in wires:
                rule.merge(values[:size].copy_(means[name]).view(self.model.shapes[name][0], -1), 1, None)
                wires[name] = payloads.encode(values, self._codec)[None]
            self._codec.decode(wires[name], values[None])
            found[name] = values[:size]
        return found


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(as_bytes(value) if isinstance(value, Tensor) else repr(value).encode())
    return digest.hexdigest()[:32]


def open_run(files: RunFiles) -> Version1Run | None:
    """Return the run if it has format version 1."""
    try:
        return Version1Run(files) if files.version() == 1 else None
    except DamagedError:
        if files.version() == 1:
            raise
        return None  # another job has migrated it meanwhile


def migrate(
    site: Site, check: Callable[[ReadableRun], None], optimizer: TorchOuterOptimizer | None, profile: Profile
) -> None:
    """Migrate the site's run if it has format version 1, unless `check` raises. Several jobs may do this at once."""
    old_files = RunFiles(site.files.store, site.files.clock)
    if (old := open_run(old_files)) is None:
        return
    try:
        check(old)
        _convert(site, old, old_files, optimizer, profile)
    except DamagedError:
        if old_files.version() == 1:  # otherwise another job has finished the migration meanwhile
            raise
    site.files.use_migrated_folder()


def _convert(
    site: Site, old: Version1Run, old_files: RunFiles, optimizer: TorchOuterOptimizer | None, profile: Profile
) -> None:
    """Write the run's state in the current format, and then replace `run.json`.

    This runs on a job's first rank, which holds the whole state in memory, as it did in version 1.
    Several jobs may do this at once.
    """
    files = site.files
    ranks = SingleRank(site.files.clock)
    manifests, index = old.manifests([])
    state = old.state(optimizer)
    frozen = old.frozen()
    head = old.head(manifests[-1], state.weights)
    if head.next_index < index:
        head = head.after_lost(index - 1)
    if state.stale_reason:
        log.warning(f"DiLoCo: {state.stale_reason}. The run falls back to its state at step {state.manifest['step']}.")

    whole = WholeTensors(old.model, state.weights)
    for piece in whole.hold(state.weights.keys()):
        piece.bucket.state.update(state.optimizer.get(piece.span.name, {}))
    converted = RunState(old.model, ranks, whole.hold, optimizer, torch.device("cpu"))
    converted.start_from(state.buffers, {})
    files.use_migrated_folder()
    # No real job has such a high incarnation, and another job that migrates the run is unlikely to draw the same.
    incarnation = 10**9 + int(site.token, 16) % 10**9
    origin = SnapshotWriter(site, ranks, converted, incarnation).upload(head)
    digests = DIGEST.of(((name, Part.whole(value)) for name, value in frozen.items()), ranks)
    _store_frozen(files, old, frozen, FrozenSet(0, 0, 0, old.model.mask(frozen), 0))
    run = RunRecord(dict(old.model.description), origin, digests, profile, is_carried_over=True)
    if not files.create(records.RUN, run.dump()):
        files.remove_folder(origin.folder)
    old_files.write(records.RUN, files.read(records.RUN) or run.dump())
    log.warning(f"DiLoCo: the run at {files.store.url()} is carried over to format version {records.VERSION}.")


def _store_frozen(files: RunFiles, old: Version1Run, frozen: NamedTensors, record: FrozenSet) -> None:
    slices = old.model.frozen_slices(record.parameters)
    for slice_ in slices:
        parts = [local_reals(frozen[span.name]).reshape(-1)[span.start : span.stop] for span in slice_.spans]
        files.write_slice(records.slice_name(record.folder, slice_.number), payloads.pack_values(torch.cat(parts)))
    files.write(f"{record.folder}.json", replace(record, slices=len(slices)).dump())
