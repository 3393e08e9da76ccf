"""Reads a bucket of format version 1, in which every site applied every upload whole."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lightning_diloco.comm.tensors import as_bytes, local_reals
from lightning_diloco.exchange.store import payloads, records
from lightning_diloco.exchange.store.records import Head, Heartbeat, Marker, RunPlan, SyncManifest, UnusableError
from lightning_diloco.exchange.store.run_files import RunFiles
from lightning_diloco.exchange.store.run_state import rule_to_replay
from lightning_diloco.exchange.store.slices import RunModel
from lightning_diloco.outer import buffers
from lightning_diloco.outer.arithmetic import OptimizerState, descend
from lightning_diloco.outer.buffers import NamedTensors
from lightning_diloco.outer.codecs import CODECS
from lightning_diloco.outer.segment import outer_dtype
from lightning_diloco.outer.settings import rule_of
from lightning_diloco.outer.torch_optimizer import TorchOuterOptimizer

# Takes the place of the next manifest. A site of version 1 can neither read it nor replace it.
FENCE = b'{"version": 2}'
Content = dict[str, Any]


@dataclass
class OldState:
    """Flat `G` and the outer optimizer's state by parameter name, and the global buffers, after `manifest`."""

    manifest: Content
    weights: NamedTensors
    buffers: NamedTensors
    optimizer: dict[str, OptimizerState] = field(default_factory=dict)
    # Why it is not the run's newest, if it isn't.
    trouble: str = ""

    @property
    def digest(self) -> str:
        tensors = self.buffers | self.weights
        states = {name: sorted(self.optimizer.get(name, {}).items()) for name in tensors}
        return _digest((name, _digest([tensors[name], *dict(states[name]).values()])) for name in sorted(tensors))


class OldRun:
    def __init__(self, files: RunFiles) -> None:
        self._files = files
        run = self._content(records.RUN)
        assert run is not None
        self._origin, self._frozen_checksum, self.model = run["origin"], run["frozen_checksum"], RunModel(run["model"])
        self.plan = RunPlan({"merge": "mean"} | run["settings"], run["model"]["fragment_of"], slice_mb=8)
        self._codec = CODECS[self.plan.settings["compression"]]()

    def snapshots(self) -> list[Content]:
        """Newest first."""
        floor, found = self._files.floor(), [self._origin]
        for match in self._files.names("snapshots", r"\d+-\d+-\d+\.json"):
            with suppress(UnusableError):
                found += filter(None, [self._content(f"snapshots/{match[0]}")])
        if kept := [snapshot for snapshot in reversed(found) if snapshot["manifest"]["index"] + 1 >= floor]:
            return kept
        raise UnusableError(f"{self._files.store.url()} has no snapshot left.")

    def manifests(self, problems: list[str]) -> tuple[list[Content], int]:
        """From the newest snapshot's on, as far as they are sound, and the index of the first that doesn't exist."""
        found = [self.snapshots()[0]["manifest"]]
        for index in count(found[0]["index"] + 1):
            try:
                if (manifest := self._content(records.manifest_name(index))) is None:
                    break
                found.append(manifest)
            except UnusableError as error:
                problems.append(str(error))
        return found, index

    def problems(self) -> list[str]:
        problems: list[str] = []
        manifests, _ = self.manifests(problems)
        uploads = (partial(self._payload, its, member) for its in manifests[1:] for member in its["members"])
        reads: list[Callable[[], object]] = [partial(self._load, self.snapshots()[0]), self.frozen, *uploads]
        for read in reads:
            try:
                read()
            except UnusableError as error:
                problems.append(str(error))
        return problems

    def head(self, manifest: Content, tracked: Iterable[str] = ()) -> Head:
        """In the terms of version 2."""
        index, step, ended_by = manifest["index"], manifest["step"], manifest["ended_by"]
        members, left_out = (
            [Marker(m["replica"], 0, m["step"], exclusion=m["excuse"], samples=m["samples"]) for m in manifest[kind]]
            for kind in ("members", "left_out")
        )
        converted = SyncManifest(index, step, index + 1, 0, None, "", members, left_out, manifest["totals"])
        mask, reason = self.model.mask(set(tracked)), "its training had finished"
        return Head(replace(converted, tracked=mask, ended_by=ended_by, reason=reason), self.plan)

    def heartbeats(self, files: RunFiles, replicas: Iterable[int]) -> dict[int, Heartbeat]:
        found = {}
        for replica in replicas:
            for match in files.names(f"replicas/{replica:d}", r"(\d+)\.json"):
                with suppress(UnusableError):
                    if beat := self._content(f"replicas/{replica:d}/{match[0]}"):
                        found[replica] = Heartbeat(**beat)
        return found

    def frozen(self) -> NamedTensors:
        name = "frozen-{replica:d}-{incarnation:d}.safetensors".format(**self._origin)
        return payloads.unpack(self._verified(name, self._frozen_checksum))[0].get("frozen", {})

    def state(self, own: TorchOuterOptimizer | None) -> OldState:
        """The newest that can be rebuilt."""
        reached, cause = list[OldState](), ""
        for snapshot in self.snapshots():
            state = None
            try:
                state = self._load(snapshot)
                while manifest := self._content(records.manifest_name(state.manifest["index"] + 1)):
                    state = self._after(state, manifest, own)
                return state
            except UnusableError as error:
                cause = cause if reached else str(error)
                reached += [state] if state and not reached else []
        if not reached:
            raise UnusableError(f"The weights of {self._files.store.url()} can't be rebuilt: {cause}.")
        return replace(reached[0], trouble=cause)

    def _content(self, name: str) -> Content | None:
        data = self._files.read(name)
        return None if data is None or data == FENCE else records.content_of(data, name, version=1)

    def _verified(self, name: str, checksum: str) -> bytes:
        data = self._files.read(name)
        if data is None or records.sha256_checksum(data) != checksum:
            raise UnusableError(f"{name} is {'missing' if data is None else 'damaged'}")
        return data

    def _payload(self, manifest: Content, member: Content) -> bytes:
        name = records.post_name(manifest["index"], member["replica"], member["incarnation"], "payload")
        return self._verified(name, member["checksum"])

    def _load(self, snapshot: Content) -> OldState:
        manifest = snapshot["manifest"]
        name = f"snapshots/{manifest['index'] + 1:09d}-{snapshot['replica']:d}-{snapshot['incarnation']:d}.safetensors"
        groups, optimizer = payloads.unpack(self._verified(name, snapshot["checksum"]))
        for group in (group for group in groups if group.startswith("outer.")):
            for parameter, value in groups[group].items():
                optimizer.setdefault(parameter, {})[group.removeprefix("outer.")] = value
        return OldState(manifest, groups.get("global", {}), groups.get("buffer", {}), optimizer)

    def _after(self, state: OldState, manifest: Content, own: TorchOuterOptimizer | None) -> OldState:
        if manifest["base"] != state.digest:
            raise UnusableError(f"the global weights here differ from the run's at step {state.manifest['step']}")
        samples = [member["samples"] for member in manifest["members"]]
        weights, optimizer, changes, means = dict(state.weights), dict(state.optimizer), [], dict[str, Tensor]()
        for member in manifest["members"]:
            groups, notes = payloads.unpack(self._payload(manifest, member))
            changes.append(groups.get("buffer", {}))
            if thawed := {name for note in notes for name, *_ in note["ranges"]} - weights.keys():
                frozen = self.frozen() | state.buffers
                weights |= {name: local_reals(frozen[name]).to(outer_dtype(frozen[name])).flatten() for name in thawed}
            for position, note in enumerate(notes):
                values = weights[note["ranges"][0][0]].new_empty(1, note["width"])
                self._codec.decode(groups["wire"][str(position)], values)
                values.mul_(member["samples"] / sum(samples))
                for name, start, stop, offset in note["ranges"]:
                    if name not in means:
                        means[name] = torch.zeros_like(weights[name])
                    means[name][start:stop].add_(values[0, offset : offset + stop - start])
        for name, update in (means | self._transformed(manifest["index"], means)).items():
            optimizer[name] = deepcopy(optimizer.get(name, {}))
            rule_to_replay(self.plan, own).update(update, weights[name], optimizer[name], manifest["step"])
            weights[name] = descend(weights[name], update, out=update)
        changed, persistent = {name for its in changes for name in its}, self.model.description["tensors"].keys()
        kept = (self.frozen() if changed & persistent - state.buffers.keys() else {}) | state.buffers
        merged = buffers.merge(changes, samples, kept, changed - persistent)
        return OldState(manifest, weights, state.buffers | merged, optimizer)

    def _transformed(self, index: int, means: NamedTensors) -> NamedTensors:
        """The matrices as their mergers published them. Of each part, the first sound attempt counts."""
        rule, wires, found = rule_of(self.plan.settings), dict[str, Tensor](), {}
        names = [name for name in means if self.model.row_blocks(name, rule)]
        for match in self._files.names(records.sync_folder(index), r"part-\d+-\d+\.merged") if names else ():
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
