"""A run's outer state, split over a site's ranks, and how a manifest updates it."""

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
from lightning_diloco.store.tensors.digests import DIGEST, Part
from lightning_diloco.store.tensors.routing import Router
from lightning_diloco.weights.assignment import BlockKey
from lightning_diloco.weights.merging import WRITTEN, NamedTensors
from lightning_diloco.weights.segment import Bucket, Segment

# The key of `G` in a dict that also has the outer optimizer's tensors.
GLOBAL = ""


class Piece(NamedTuple):
    """The part of one parameter that lies in one bucket."""

    shard: Shard
    # The range of the flattened shard, and where it lies in the bucket.
    span: Span
    weights: Tensor
    bucket: Bucket
    # None when the state is held by `WholeTensors`.
    segment: Segment | None = None

    def tensors(self) -> dict[str, Tensor]:
        state = {key: value[self.span.in_buffer] for key, value in self.bucket.state.items() if is_elementwise(value)}
        return {GLOBAL: self.weights} | state

    def tensor(self, key: str) -> Tensor:
        if key != GLOBAL and key not in self.bucket.state:
            self.bucket.state[key] = self.weights.new_zeros(self.bucket.stop - self.bucket.start)
        return self.weights if key == GLOBAL else self.bucket.state[key][self.span.in_buffer]


class SyncNotes(NamedTuple):
    """The statistics that the mergers published with a sync. The first two fields are as in `SyncReport`."""

    norm_squared: float = 0.0
    drift_squared: float = 0.0
    # The members whose upload had at least one damaged slice.
    damaged: frozenset[int] = frozenset()


def rule_to_replay(plan: RunPlan, own: TorchOuterOptimizer | None) -> Rule:
    """Return the run's rule, in the form that gives the same bits at every site.

    A custom outer optimizer is code, which the bucket doesn't store, so `own` must match the run's.
    """
    wanted = plan.settings.get("outer_optimizer")
    if wanted and (own is None or own.description != wanted):
        raise DamagedError("the later rounds can't be replayed without the run's `outer_optimizer`")
    return replace(rule_of(plan.settings, own if wanted else None), is_portable=True)


class RunState:
    """One rank's share of a run's outer state. Its methods are collective.

    `hold(names)` returns all of this rank's pieces, after adding any that are missing for `names`.
    It must return the same list object until the pieces change.
    """

    def __init__(
        self,
        model: RunModel,
        ranks: SingleRank,
        hold: Callable[[Collection[str]], list[Piece]],
        optimizer: TorchOuterOptimizer | None,
        device: torch.device,
    ) -> None:
        self.model = model
        self.digest = DIGEST
        self._ranks = ranks
        self._hold = hold
        self._optimizer = optimizer
        self._device = device
        self.pieces: list[Piece] = []
        self.router = Router(ranks, model.shapes, [])
        # The unsplit buffers, on the first rank. The dict is replaced and never modified, so threads can share it.
        self.buffers: NamedTensors = {}
        # All brakes, on every rank. Threads share this dict in the same way.
        # The digests don't cover the brakes, because the mergers publish them again with each sync.
        self.brakes: payloads.Brakes = {}
        # The outer optimizer's state that is not elementwise, for each parameter that it has stepped.
        self._scalars: dict[str, OptimizerState] = {}
        self._digests: dict[str, dict[str, str]] = {}
        self._buffers_digest = ""
        self._frozen: Mapping[str, str] = {}
        self.notes = SyncNotes()
        # The unsplit means of the parameters that were written in the last sync.
        self._written: NamedTensors = {}

    def take_written(self) -> NamedTensors:
        written = self._written
        self._written = {}
        return written

    def start_from(self, buffers: NamedTensors, frozen: Mapping[str, str]) -> None:
        """Take the pieces' current values as the state.

        `frozen` has the digests of the parameters that were frozen when the run began.
        """
        self.refresh()
        self.buffers = buffers
        self._frozen = frozen
        self._digests = {}
        self._buffers_digest = ""
        self._scalars = {
            piece.span.name: {key: value for key, value in piece.bucket.state.items() if not is_elementwise(value)}
            for piece in self.pieces
            if piece.bucket.state
        }

    def gather_brakes(self, own: payloads.Brakes) -> None:
        """Collect the brakes of all ranks. They replace any earlier brakes of the same blocks."""
        by_rank = self._ranks.gather({key: state.cpu() for key, state in own.items()})
        self.brakes = self.brakes | {key: state for brakes in by_rank for key, state in brakes.items()}

    def refresh(self, names: Collection[str] = ()) -> None:
        """Make sure that the pieces cover `names`, and rebuild the router if any rank's pieces have changed."""
        pieces = self._hold(names)
        if any(self._ranks.gather(pieces is not self.pieces)):
            self.router = Router(self._ranks, self.model.shapes, [(piece.shard, piece.span) for piece in pieces])
            self.pieces = pieces

    def digests(self, head: RunPosition) -> list[str]:
        """Return one digest for each fragment. The last fragment's digest also covers the buffers."""
        names = self.model.named(head.manifest.tracked)
        fragments = head.plan.schedule.fragments
        by_name = self.digests_by_name(names)
        if not self._buffers_digest:
            own = self.digest.of(
                ((name, Part.whole(value)) for name, value in self.buffers.items()), SingleRank(Clock())
            )
            self._buffers_digest = self._ranks.share(checksum_of(own))
        contents: list[list[Any]] = [[] for _ in range(fragments - 1)] + [[self._buffers_digest]]
        for name in names:
            contents[head.plan.fragment_of[name]].append((name, by_name[name]))
        return [checksum_of(content).partition(":")[2] for content in contents]

    def digests_by_name(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        """Return the digests of each parameter's `G` and optimizer tensors. Tensors of only zeros are left out."""
        if unknown := set(names) - self._digests.keys():
            self.refresh(unknown)
            pieces = (piece for piece in self.pieces if piece.span.name in unknown)
            parts = (((p.span.name, key), self._part(p, values)) for p in pieces for key, values in p.tensors().items())
            self._digests |= {name: {} for name in unknown}
            for (name, key), digest in self.digest.of(parts, self._ranks).items():
                if digest != self.digest.text_of(0):
                    self._digests[name][key] = digest
        return {name: self._digests[name] for name in names}

    def _part(self, piece: Piece, values: Tensor) -> Part:
        return Part(values, piece.shard, piece.span.start, self.model.shapes[piece.span.name])

    def is_intact(self, names: Collection[str]) -> bool:
        """Return whether these parameters' state is unchanged since its digests were last computed."""
        before = {name: self._digests.pop(name) for name in names if name in self._digests}
        return self.digests_by_name(before.keys()) == before

    def forget_digests(self, names: Collection[str]) -> None:
        self._digests = {name: digests for name, digests in self._digests.items() if name not in names}

    def merge_tasks(self, head: RunPosition) -> list[MergeTask]:
        tasks = payloads.SyncMerge(self.model, head, self.buffers, self.brakes, self._device).tasks()
        return [task for task in tasks if self._ranks.owner(task.number) == self._ranks.rank]

    def check(self, head: RunPosition, manifest: SyncManifest, strict: bool) -> None:
        """Prepare the parameters that `manifest` unfreezes, and raise DamagedError if it can't be applied here."""
        if manifest.members:
            rule_to_replay(head.plan, self._optimizer)
        if manifest.tracked != head.manifest.tracked:
            unfrozen = set(self.model.named(manifest.tracked)) - set(self.model.named(head.manifest.tracked))
            self.refresh(unfrozen)
            # Frozen parameters that changed were synced with the buffers, so their values come from there.
            from_buffers = self._ranks.share({name: self.buffers[name] for name in unfrozen if name in self.buffers})
            self._set_weights(from_buffers)
            pieces = [piece for piece in self.pieces if piece.span.name in unfrozen - from_buffers.keys()]
            parts = (
                (p.span.name, self._part(p, p.weights.to(self.model.dtypes[p.span.name].to_real()))) for p in pieces
            )
            digests = self.digest.of(parts, self._ranks)
            lacking = [name for name, digest in digests.items() if digest != self._frozen.get(name)]
            if lacking and strict:
                raise DamagedError(f"the values that {listed(lacking)} had while frozen are not here")

    def _set_weights(self, whole: NamedTensors) -> None:
        """Replace `G` of these parameters by their unsplit values, and drop their momentum."""
        for piece in self.pieces:
            name, start, stop, _ = piece.span
            if name in whole:
                for tensor in piece.tensors().values():
                    tensor.zero_()
                positions = piece.shard.positions(start, stop, self.model.shapes[name])
                piece.weights.copy_(local_reals(whole[name]).reshape(-1)[positions])

    def apply(self, head: RunPosition, manifest: SyncManifest, merged: Spool) -> None:
        after = head.after(manifest)
        self._written = {}
        if not manifest.members:
            self.notes = SyncNotes()
            if after.ending is Ending.UNDO_MOMENTUM:
                self._undo_momentum(after)
            return
        moved = payloads.moved_in(after)
        codec = CODECS[head.plan.settings["compression"]]()
        names = self.model.named(moved)
        self.refresh(names)
        scalars: dict[str, OptimizerState] = {}
        rule = rule_to_replay(head.plan, self._optimizer)
        notes = []
        for batch, own in self.router.batches(self.model.sync_slices(moved, head.plan)):
            values = None
            brakes = {}
            if own is not None:
                values, slice_notes, states = payloads.read_merged(merged.take(own.number), own, codec, self.device)
                brakes = dict(zip((payloads.block_of(span, self.model) for span in own.spans), states, strict=False))
                notes.append(slice_notes)
            if rule.has_brake:
                self.gather_brakes(brakes)
            self.router.scatter(batch, values, partial(self._step, rule, after, scalars))
        self._set_scalars(self._scalars | scalars)
        if any(member.has_buffers for member in manifest.members):
            groups = payloads.unpack(merged.take(0))[0] if 0 in merged.sizes else {}
            self.buffers = self.buffers | groups.get("buffer", {})
            self._buffers_digest = ""
            self._written = self._ranks.share(groups.get(WRITTEN, {}))
            self._set_weights(self._written)
        self.forget_digests({*names, *self._written})
        notes = [note for rank_notes in self._ranks.gather(notes) for note in rank_notes]
        norm = sum(note["norm"] for note in notes)
        square = sum(note["square"] for note in notes)
        damaged = frozenset(replica for note in notes for replica in note["damaged"])
        self.notes = SyncNotes(norm, max(0.0, square - norm), damaged)

    def _undo_momentum(self, head: RunPosition) -> None:
        """Take the ending's outer step with a pseudo-gradient of zero, because no site had anything to send."""
        rule = rule_to_replay(head.plan, self._optimizer)
        moved = union(*(m.moved for m in head.manifest.left_out))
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
        self._written = {}
        for key, cut in self._snapshot_slices(snapshot.head, snapshot.keys):
            self.router.scatter_from(slices, cut, partial(write, key))
        groups, scalars = payloads.unpack(slices.take(0)) if self._ranks.rank == 0 else ({}, {})
        self.buffers = groups.pop("buffer", {})
        self._buffers_digest = ""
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
            if tensor is None:
                out.zero_()
            else:
                out.copy_(tensor[where])

        self.refresh(self.model.named(head.manifest.tracked))
        held = {piece.span.name for piece in self.pieces}
        own_keys = {key for piece in self.pieces for key in piece.tensors()}
        own_scalars = {name: state for name, state in self._scalars.items() if name in held}
        by_rank = self._ranks.gather((own_keys, own_scalars))
        keys = sorted({key for rank_keys, _ in by_rank for key in rank_keys} - {GLOBAL})
        spool = DiskSpool()
        for key, cut in self._snapshot_slices(head, keys):
            self.router.gather_into(spool, cut, partial(read, key))
        if self._ranks.rank == 0:
            brakes = {f"{row}/{name}": state for (name, row), state in self.brakes.items()}
            groups = {"buffer": self.buffers, "brake": brakes}
            plain = dict[str, OptimizerState]()
            for name, state in (item for _, rank_scalars in by_rank for item in rank_scalars.items()):
                plain[name] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
                for key in state.keys() - plain[name].keys():
                    groups.setdefault(f"outer.{key}", {})[name] = state[key].to("cpu", copy=True)
            spool.put(0, payloads.pack(groups, plain))
        return keys, spool

    @property
    def device(self) -> torch.device:
        """The device of this rank's pieces."""
        return self.pieces[0].weights.device if self.pieces else torch.device("cpu")

    def release(self) -> None:
        self.pieces = []

    def _snapshot_slices(self, head: RunPosition, keys: list[str]) -> Iterator[tuple[str, list[Slice]]]:
        cut = self.model.state_slices(head.manifest.tracked)
        for key_index, key in enumerate([GLOBAL, *keys]):
            yield key, [slice_._replace(number=slice_.number + key_index * len(cut)) for slice_ in cut]

    def _step(
        self,
        rule: Rule,
        head: RunPosition,
        scalars: dict[str, OptimizerState],
        position: int,
        where: slice,
        values: Tensor,
    ) -> None:
        """Take the outer step for one range of a parameter.

        The new scalars go into `scalars`, because the parameter's other ranges must still see the old ones.
        """
        piece = self.pieces[position]
        name = piece.span.name
        views = {key: tensor[where] for key, tensor in piece.tensors().items()}
        weights = views.pop(GLOBAL)
        state = views | deepcopy(self._scalars[name]) if name in self._scalars else {}
        update = values.to(weights.device)
        matrices = self._matrices(rule, piece, where)
        rule.update(update, weights, state, head.manifest.step, head.ending, matrices)
        descend(weights, update)
        scalars[name] = {key: value for key, value in state.items() if not is_elementwise(value)}
        for key in state.keys() - scalars[name].keys():
            if state[key] is not views.get(key):
                piece.tensor(key)[where].copy_(state[key])

    def _matrices(self, rule: Rule, piece: Piece, where: slice) -> Matrices:
        """Return the position in the range and the brake of each matrix block that overlaps a range of a piece."""
        shape = self.model.shapes[piece.span.name]
        row_size = self.model.row_size(piece.span.name)
        first = piece.span.start + where.start
        found = []
        for rows in self.model.row_blocks(piece.span.name, rule):
            start, stop = (piece.shard.count_before(row * row_size, shape) for row in (rows.start, rows.stop))
            part = slice(max(0, start - first), max(0, min(stop, piece.span.start + where.stop) - first))
            if part.start < part.stop:
                found.append((part, self.brakes.get((piece.span.name, rows.start))))
        return found

    def _set_scalars(self, scalars: dict[str, OptimizerState]) -> None:
        """Set the scalars, and copy them into the buckets, where a checkpoint looks for them."""
        self._scalars = scalars
        for piece in self.pieces:
            piece.bucket.state.update(scalars.get(piece.span.name, {}))

    def _clear_optimizer(self) -> None:
        self._scalars = {}
        self._digests = {}
        self.brakes = {}
        for piece in self.pieces:
            piece.bucket.state.clear()


class WholeTensors:
    """Holds an unsplit outer state in one process, outside training. `values` are the parameters' initial values."""

    def __init__(self, model: RunModel, values: NamedTensors) -> None:
        self._model = model
        self._values = values
        self.pieces: list[Piece] = []

    def hold(self, names: Collection[str]) -> list[Piece]:
        if new := sorted(set(names) - {piece.span.name for piece in self.pieces}):
            self.pieces = [*self.pieces, *map(self._piece, new)]
        return self.pieces

    def _piece(self, name: str) -> Piece:
        size = self._model.size(name)
        shape = self._model.shapes[name]
        weights = torch.zeros(size, dtype=self._model.outer_dtype(name), device="cpu")
        if (given := self._values.get(name)) is not None:
            weights.copy_(local_reals(given).reshape(-1))
        bucket = Bucket(0, size, size, (0, size), {})
        return Piece(Shard.whole(shape), Span(name, 0, size, 0), weights, bucket)


def _brake_key(stored: str) -> BlockKey:
    row, _, name = stored.partition("/")
    return name, int(row)


def _momentum_kind(plan: RunPlan) -> tuple[str, str]:
    """Return the merge and the outer optimizer's class. If either changes, the optimizer's state is cleared."""
    return plan.settings["merge"], plan.settings.get("outer_optimizer", "SGD").partition(" ")[0]
