"""A run's outer state, split over a site's ranks, and how a manifest moves it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_diloco.algorithm.arithmetic import OptimizerState, descend, is_elementwise
from lightning_diloco.algorithm.codecs import CODECS
from lightning_diloco.algorithm.custom_optimizer import TorchOuterOptimizer
from lightning_diloco.algorithm.rule import Ending, Matrices, Rule
from lightning_diloco.algorithm.settings import rule_of
from lightning_diloco.comm.parts import Shard, Span
from lightning_diloco.comm.tensors import local_reals
from lightning_diloco.names import listed
from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket.records import RunPlan, RunPosition, Snapshot, SyncManifest, checksum_of
from lightning_diloco.store.bucket.slices import RunModel, Slice, union
from lightning_diloco.store.bucket.spool import DiskSpool, Spool
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.transfers import MergeTask
from lightning_diloco.store.tensors import payloads
from lightning_diloco.store.tensors.digests import ZEROS, digests_of
from lightning_diloco.store.tensors.routing import Router
from lightning_diloco.weights.assignment import BlockKey
from lightning_diloco.weights.buffers import NamedTensors
from lightning_diloco.weights.segment import Bucket, Segment

# The key of `G`, beside those of the outer optimizer's tensors.
GLOBAL = ""


class Piece(NamedTuple):
    """What one bucket has of one parameter."""

    shard: Shard
    # The range of the flattened shard, and where it lies in the bucket.
    span: Span
    weights: Tensor
    bucket: Bucket
    # None outside a job.
    segment: Segment | None = None

    def tensors(self) -> dict[str, Tensor]:
        state = self.bucket.state.items()
        return {GLOBAL: self.weights} | {
            key: value[self.span.in_buffer] for key, value in state if is_elementwise(value)
        }

    def tensor(self, key: str) -> Tensor:
        if key != GLOBAL and key not in self.bucket.state:
            self.bucket.state[key] = self.weights.new_zeros(self.bucket.stop - self.bucket.start)
        return self.weights if key == GLOBAL else self.bucket.state[key][self.span.in_buffer]


class SyncNotes(NamedTuple):
    """What the mergers found. The first two are as in `SyncReport`."""

    norm_squared: float = 0.0
    drift_squared: float = 0.0
    # Members whose upload was damaged, in some slice at least.
    damaged: frozenset[int] = frozenset()


def rule_to_replay(plan: RunPlan, own: TorchOuterOptimizer | None) -> Rule:
    """The run's rule, which gives the same bits at every site. A custom optimizer is code, which no bucket holds."""
    wanted = plan.settings.get("outer_optimizer")
    if wanted and (own is None or own.description != wanted):
        raise DamagedError("the later rounds can't be replayed without the run's `outer_optimizer`")
    return replace(rule_of(plan.settings, own if wanted else None), is_portable=True)


class RunState:
    """Collective. `hold` gives this rank's pieces, some names' among them: the same list until they change."""

    def __init__(
        self,
        model: RunModel,
        ranks: SingleRank,
        hold: Callable[[Collection[str]], list[Piece]],
        optimizer: TorchOuterOptimizer | None,
        device: torch.device,
    ) -> None:
        self.model, self._ranks, self._hold, self._optimizer, self._device = model, ranks, hold, optimizer, device
        self.pieces: list[Piece] = []
        self.router = Router(ranks, model.shapes, [])
        # Whole, on the first rank. The dict is replaced and never changed, so that threads can share it.
        self.buffers: NamedTensors = {}
        # Whole, on every rank, and shared with threads in the same way.
        # The digests leave them out, because a merger publishes them anew with each sync.
        self.brakes: payloads.Brakes = {}
        # The rest of the outer optimizer's state, for each parameter that it has stepped.
        self._scalars: dict[str, OptimizerState] = {}
        self._digests: dict[str, dict[str, str]] = {}
        self._buffers_digest = ""
        self._frozen: Mapping[str, str] = {}
        self.notes = SyncNotes()

    def start_from(self, buffers: NamedTensors, frozen: Mapping[str, str]) -> None:
        """Take what the pieces hold for the state. `frozen` has digests of what the run began without."""
        self.refresh()
        self.buffers, self._frozen, self._digests, self._buffers_digest = buffers, frozen, {}, ""
        self._scalars = {
            piece.span.name: {key: value for key, value in piece.bucket.state.items() if not is_elementwise(value)}
            for piece in self.pieces
            if piece.bucket.state
        }

    def gather_brakes(self, own: payloads.Brakes) -> None:
        """Take the ranks' brakes over, in place of any earlier ones of the same blocks."""
        by_rank = self._ranks.gather({key: state.cpu() for key, state in own.items()})
        self.brakes = self.brakes | {key: state for brakes in by_rank for key, state in brakes.items()}

    def refresh(self, names: Collection[str] = ()) -> None:
        pieces = self._hold(names)
        if any(self._ranks.gather(pieces is not self.pieces)):
            self.pieces, self.router = (
                pieces,
                Router(self._ranks, self.model.shapes, [(p.shard, p.span) for p in pieces]),
            )

    def digests(self, head: RunPosition) -> list[str]:
        names, fragments = self.model.named(head.manifest.tracked), head.plan.schedule.fragments
        by_name = self.digests_by_name(names)
        if not self._buffers_digest:
            own = digests_of(self.buffers.items(), SingleRank(Clock()))
            self._buffers_digest = self._ranks.share(checksum_of(own))
        contents: list[list[Any]] = [[] for _ in range(fragments - 1)] + [[self._buffers_digest]]
        for name in names:
            contents[head.plan.fragment_of[name]].append((name, by_name[name]))
        return [checksum_of(content).partition(":")[2] for content in contents]

    def digests_by_name(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        """Of each of a parameter's tensors that is not all zeros."""
        if unknown := set(names) - self._digests.keys():
            self.refresh(unknown)
            pieces = (piece for piece in self.pieces if piece.span.name in unknown)
            parts = (((p.span.name, key), part) for p in pieces for key, part in p.tensors().items())
            self._digests |= {name: {} for name in unknown}
            for (name, key), digest in digests_of(parts, self._ranks).items():
                self._digests[name] |= {key: digest} if digest != ZEROS else {}
        return {name: self._digests[name] for name in names}

    def is_intact(self, names: Collection[str]) -> bool:
        """Whether nothing has written to these parameters' state since it was last digested."""
        before = {name: self._digests.pop(name) for name in names if name in self._digests}
        return self.digests_by_name(before.keys()) == before

    def forget_digests(self, names: Collection[str]) -> None:
        self._digests = {name: its for name, its in self._digests.items() if name not in names}

    def merge_tasks(self, head: RunPosition) -> list[MergeTask]:
        tasks = payloads.SyncMerge(self.model, head, self.buffers, self.brakes, self._device).tasks()
        return [task for task in tasks if self._ranks.owner(task.number) == self._ranks.rank]

    def check(self, head: RunPosition, manifest: SyncManifest, strict: bool) -> None:
        if manifest.members:
            rule_to_replay(head.plan, self._optimizer)
        if manifest.tracked != head.manifest.tracked:
            thawed = set(self.model.named(manifest.tracked)) - set(self.model.named(head.manifest.tracked))
            self.refresh(thawed)
            riding = self._ranks.share({name: self.buffers[name] for name in thawed if name in self.buffers})
            for piece in (piece for piece in self.pieces if piece.span.name in riding):
                name, start, stop, _ = piece.span
                whole = local_reals(riding[name])
                piece.weights.copy_(whole.reshape(-1)[piece.shard.positions(start, stop, self.model.shapes[name])])
            pieces = [piece for piece in self.pieces if piece.span.name in thawed - riding.keys()]
            parts = ((p.span.name, p.weights.to(self.model.dtypes[p.span.name].to_real())) for p in pieces)
            lacking = [name for name, its in digests_of(parts, self._ranks).items() if its != self._frozen.get(name)]
            if lacking and strict:
                raise DamagedError(f"the values that {listed(lacking)} had while frozen are not here")

    def apply(self, head: RunPosition, manifest: SyncManifest, merged: Spool) -> None:
        after = head.after(manifest)
        if not manifest.members:
            self.notes = SyncNotes()
            if after.ending is Ending.UNDO_MOMENTUM:
                self._undo_momentum(after)
            return
        moved, codec = payloads.moved_in(after), CODECS[head.plan.settings["compression"]]()
        self.refresh(names := self.model.named(moved))
        scalars: dict[str, OptimizerState] = {}
        rule = rule_to_replay(head.plan, self._optimizer)
        notes = []
        for batch, own in self.router.batches(self.model.sync_slices(moved, head.plan)):
            values, brakes = None, {}
            if own is not None:
                values, slice_notes, states = payloads.read_merged(merged.take(own.number), own, codec, self.device)
                brakes = dict(zip((payloads.block_of(span, self.model) for span in own.spans), states, strict=False))
                notes.append(slice_notes)
            if rule.has_brake:
                self.gather_brakes(brakes)
            self.router.scatter(batch, values, partial(self._step, rule, after, scalars))
        self._set_scalars(self._scalars | scalars)
        if 0 in merged.sizes:
            self.buffers = self.buffers | payloads.unpack(merged.take(0))[0].get("buffer", {})
        if any(member.has_buffers for member in manifest.members):
            self._buffers_digest = ""
        self.forget_digests(set(names))
        notes = [each for its in self._ranks.gather(notes) for each in its]
        norm, square = (sum(each[key] for each in notes) for key in ("norm", "square"))
        self.notes = SyncNotes(norm, max(0.0, square - norm), frozenset(r for each in notes for r in each["damaged"]))

    def _undo_momentum(self, head: RunPosition) -> None:
        """No site had anything to send, so the step is that of a pseudo-gradient of zero."""
        rule, moved = rule_to_replay(head.plan, self._optimizer), union(*(m.moved for m in head.manifest.left_out))
        names = set(self.model.named(moved)) & self._scalars.keys()
        for position, piece in enumerate(self.pieces):
            if piece.span.name in names:
                self._step(rule, head, {}, position, slice(0, len(piece.weights)), torch.zeros_like(piece.weights))
        self.forget_digests(self.model.named(moved))

    def change_plan(self, before: RunPlan, after: RunPlan) -> None:
        if _momentum_kind(after) != _momentum_kind(before):
            self._clear_optimizer()

    def load(self, snapshot: Snapshot, slices: Spool) -> None:
        def write(key: str, position: int, where: slice, values: Tensor) -> None:
            self.pieces[position].tensor(key)[where].copy_(values)

        self.refresh(self.model.named(snapshot.manifest.tracked))
        self._clear_optimizer()
        for key, cut in self._snapshot_slices(snapshot.head, snapshot.keys):
            self.router.scatter_from(slices, cut, partial(write, key))
        groups, scalars = payloads.unpack(slices.take(0)) if self._ranks.rank == 0 else ({}, {})
        self.buffers, self._buffers_digest = groups.pop("buffer", {}), ""
        brakes = {_brake_key(name): state for name, state in groups.pop("brake", {}).items()}
        self.gather_brakes(brakes)
        for key, values_by_name in groups.items():
            for name, value in values_by_name.items():
                scalars[name][key.removeprefix("outer.")] = value
        self._set_scalars(self._ranks.share(scalars))
        self.notes = SyncNotes()

    def dump(self, head: RunPosition) -> tuple[list[str], Spool]:
        def read(key: str, position: int, where: slice, out: Tensor) -> None:
            tensor = self.pieces[position].tensors().get(key)
            out.zero_() if tensor is None else out.copy_(tensor[where])

        self.refresh(self.model.named(head.manifest.tracked))
        held = {piece.span.name for piece in self.pieces}
        own_keys = {key for piece in self.pieces for key in piece.tensors()}
        by_rank = self._ranks.gather((own_keys, {name: its for name, its in self._scalars.items() if name in held}))
        keys, spool = sorted({key for its, _ in by_rank for key in its} - {GLOBAL}), DiskSpool()
        for key, cut in self._snapshot_slices(head, keys):
            self.router.gather_into(spool, cut, partial(read, key))
        if self._ranks.rank == 0:
            brakes = {f"{row}/{name}": state for (name, row), state in self.brakes.items()}
            groups, plain = {"buffer": self.buffers, "brake": brakes}, dict[str, OptimizerState]()
            for name, state in (item for _, its in by_rank for item in its.items()):
                plain[name] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
                for key in state.keys() - plain[name].keys():
                    groups.setdefault(f"outer.{key}", {})[name] = state[key].to("cpu", copy=True)
            spool.put(0, payloads.pack(groups, plain))
        return keys, spool

    @property
    def device(self) -> torch.device:
        """Where this rank's pieces are."""
        return self.pieces[0].weights.device if self.pieces else torch.device("cpu")

    def release(self) -> None:
        self.pieces = []

    def _snapshot_slices(self, head: RunPosition, keys: list[str]) -> Iterator[tuple[str, list[Slice]]]:
        cut = self.model.state_slices(head.manifest.tracked)
        for turn, key in enumerate([GLOBAL, *keys]):
            yield key, [each._replace(number=each.number + turn * len(cut)) for each in cut]

    def _step(
        self,
        rule: Rule,
        head: RunPosition,
        scalars: dict[str, OptimizerState],
        position: int,
        where: slice,
        values: Tensor,
    ) -> None:
        """The outer step for a range of one parameter. Its new scalars wait until all of its ranges are done."""
        piece = self.pieces[position]
        name, views = piece.span.name, {key: tensor[where] for key, tensor in piece.tensors().items()}
        weights = views.pop(GLOBAL)
        state = views | deepcopy(self._scalars[name]) if name in self._scalars else {}
        update, matrices = values.to(weights.device), self._matrices(rule, piece, where)
        rule.update(update, weights, state, head.manifest.step, head.ending, matrices)
        descend(weights, update)
        scalars[name] = {key: value for key, value in state.items() if not is_elementwise(value)}
        for key in state.keys() - scalars[name].keys():
            if state[key] is not views.get(key):
                piece.tensor(key)[where].copy_(state[key])

    def _matrices(self, rule: Rule, piece: Piece, where: slice) -> Matrices:
        """For each block of a matrix that a range of a piece meets: its place in the range, and its brake."""
        shape, row_size = self.model.shapes[piece.span.name], self.model.row_size(piece.span.name)
        first, found = piece.span.start + where.start, []
        for rows in self.model.row_blocks(piece.span.name, rule):
            start, stop = (piece.shard.count_before(row * row_size, shape) for row in (rows.start, rows.stop))
            part = slice(max(0, start - first), max(0, min(stop, piece.span.start + where.stop) - first))
            if part.start < part.stop:
                found.append((part, self.brakes.get((piece.span.name, rows.start))))
        return found

    def _set_scalars(self, scalars: dict[str, OptimizerState]) -> None:
        """A checkpoint looks for them in the buckets."""
        self._scalars = scalars
        for piece in self.pieces:
            piece.bucket.state.update(scalars.get(piece.span.name, {}))

    def _clear_optimizer(self) -> None:
        self._scalars, self._digests, self.brakes = {}, {}, {}
        for piece in self.pieces:
            piece.bucket.state.clear()


class WholeTensors:
    """Holds a state in one process, outside a job. `values` are the parameters that it starts with."""

    def __init__(self, model: RunModel, values: NamedTensors) -> None:
        self._model, self._values = model, values
        self.pieces: list[Piece] = []

    def hold(self, names: Collection[str]) -> list[Piece]:
        if new := sorted(set(names) - {piece.span.name for piece in self.pieces}):
            self.pieces = [*self.pieces, *map(self._piece, new)]
        return self.pieces

    def _piece(self, name: str) -> Piece:
        size, shape = self._model.size(name), self._model.shapes[name]
        weights = torch.zeros(size, dtype=self._model.outer_dtype(name), device="cpu")
        if (given := self._values.get(name)) is not None:
            weights.copy_(local_reals(given).reshape(-1))
        bucket = Bucket(0, size, size, (0, size), {})
        return Piece(Shard.whole(shape), Span(name, 0, size, 0), weights, bucket)


def _brake_key(stored: str) -> BlockKey:
    row, _, name = stored.partition("/")
    return name, int(row)


def _momentum_kind(plan: RunPlan) -> tuple[str, str]:
    """The outer optimizer's state outlasts a change of settings only if this does."""
    return plan.settings["merge"], plan.settings.get("outer_optimizer", "SGD").partition(" ")[0]
