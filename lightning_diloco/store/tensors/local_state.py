"""Presents a site's `GlobalWeights`, in any layout, as parts of the run's unsplit model."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import is_dtensor, local, local_reals, reshard, same_bits
from lightning_diloco.replica.agreement import differences
from lightning_diloco.replica.pipeline.split import split_of
from lightning_diloco.replica.placement import live_state, persistent_buffers
from lightning_diloco.store.bucket.slices import Slice
from lightning_diloco.store.bucket.spool import Spool
from lightning_diloco.store.tensors import payloads
from lightning_diloco.store.tensors.run_state import Piece, RunState
from lightning_diloco.weights.extra_state import modules_with_extra_state
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.merging import KINDS, Changes, NamedTensors
from lightning_diloco.weights.segment import Segment


def real_shard(parameter: Tensor) -> Shard:
    """Return this rank's shard as the run counts it: a complex value is two reals, and a scalar has one dimension."""
    offset = (*Shard.of(parameter).offset, *[0] * parameter.is_complex())
    return Shard(offset or (0,), tuple(local_reals(parameter).shape) or (1,))


def require_same_model(run_model: Mapping[str, Any], own: Mapping[str, Any], at_start: bool, url: str) -> None:
    # A quantization observer's buffers start with at most one value, and get their size from the first batch.
    may_grow = {
        name
        for described in (run_model, own)
        for name in described["buffers"]
        if math.prod(described["tensors"][name][0]) <= 1
    }

    def tensors(described: Mapping[str, Any]) -> dict[str, str]:
        # Which parameters are frozen is compared only at the start. Later, either side may have unfrozen some.
        frozen = described["frozen"] if at_start else ()
        return {
            name: f"{'any shape' if name in may_grow else tuple(shape)} {dtype}{', frozen' * (name in frozen)}"
            for name, (shape, dtype) in described["tensors"].items()
        }

    if report := differences(tensors(run_model), json.loads(json.dumps(tensors(own))), ("in the run", "here")):
        raise ValueError(
            f"This site and the run at {url} differ in their model: {report}. "
            "Start every site with the same code and options, or give a new run a new URL."
        )


class LocalState:
    """This rank's part of the run's parameters and buffers. Its methods are collective unless they say otherwise."""

    def __init__(self, weights: GlobalWeights, groups: Groups) -> None:
        self._weights = weights
        self._groups = groups
        self._segments: list[Segment] = []
        self._pieces: list[Piece] = []
        split = split_of(weights.model)
        # A buffer that pipeline stages share has a different name in each stage. The run uses the first name.
        self._run_name = {name: tie.names[0] for tie in (split.buffer_ties if split else ()) for name in tie.names}

    def describe(self) -> dict[str, Any]:
        """Describe the model well enough to compare it with another site's, and to build a `state_dict` without it."""
        weights = self._weights
        reshard(weights.model)
        parameters = {item.name: item.parameter for item in weights.parameters}
        buffers = {self._run_name.get(name, name): value for name, value in persistent_buffers(weights.model).items()}
        tensors = {**parameters, **buffers}
        name_of = {id(value): name for name, value in tensors.items()}
        own = (
            {name: [list(value.shape), str(value.dtype)] for name, value in tensors.items()},
            dict.fromkeys(buffers),
            dict.fromkeys(name for name, value in parameters.items() if not value.requires_grad),
            {key: name_of[id(value)] for key, value in live_state(weights.model).items() if id(value) in name_of},
            dict.fromkeys(modules_with_extra_state(weights.model)),
        )
        by_stage = zip(*self._groups.pipeline.gather_objects(own), strict=True)
        tensors, buffers, frozen, keys, extra = (
            {k: v for stage in kind for k, v in stage.items()} for kind in by_stage
        )
        return {
            "tensors": tensors,
            "buffers": list(buffers),
            "frozen": list(frozen),
            "keys": keys,
            "extra_state": list(extra),
        }

    def hold(self, names: Collection[str]) -> list[Piece]:
        """Give the named parameters a `G` if they have none, and return all of this rank's pieces. Not collective."""
        self._weights.track(names)
        if (segments := self._weights.segments) != self._segments:
            self._segments = segments
            self._pieces = []
            for segment in segments:
                for bucket in segment.buckets:
                    for span in segment.spans(bucket.start, bucket.stop):
                        shard = real_shard(segment.source_of(span).parameter)
                        weights = segment.weights[bucket.start : bucket.stop][span.in_buffer]
                        self._pieces.append(Piece(shard, span, weights, bucket, segment))
        return self._pieces

    def release(self) -> None:
        self._segments = []
        self._pieces = []

    def encode(self, state: RunState, slices: list[Slice], uploads: Spool) -> float:
        """Encode this rank's slices of `G - x` into `uploads`, and return the sum of their squared values."""
        codec = self._weights.codec
        squares = []

        def read(position: int, where: slice, out: Tensor) -> None:
            piece = state.pieces[position]
            start = piece.bucket.start + piece.span.offset + where.start
            device = piece.weights.device
            values = out if out.device == device else torch.empty_like(out, device=device)
            assert piece.segment is not None
            piece.segment.subtract_local(start, start + len(out), values)
            if codec.wants_error_feedback:
                values.add_(_sent_error(piece)[where])
            out.copy_(values)

        def keep_error(position: int, where: slice, error: Tensor) -> None:
            _sent_error(state.pieces[position])[where].copy_(error)

        for batch, own in state.router.batches(slices):
            values = own and payloads.zeros_for(own, codec, state.device)
            error = None
            state.router.gather(batch, read, values)
            if own is not None and values is not None:
                error = torch.zeros_like(values) if codec.wants_error_feedback else None
                squares.append(torch.dot(values, values).item())
                uploads.put(own.number, payloads.pack_values(payloads.encode(values, codec, error)))
            if codec.wants_error_feedback:
                state.router.scatter(batch, error, keep_error)
        return sum(squares)

    def global_buffers(self) -> NamedTensors:
        """Return the unsplit buffers with which a new run would begin. Only the first rank gets them."""
        buffers = self._weights.buffers
        return self.whole_buffers({name: v for name, v in buffers.synced_values.items() if buffers.is_persistent(name)})

    def whole_changes(self, own: Changes) -> Changes:
        """Like `whole_buffers`, for each kind of change."""
        whole = {kind: self.whole_buffers(own.get(kind, {})) for kind in KINDS}
        return {kind: named for kind, named in whole.items() if named}

    def whole_buffers(self, own: NamedTensors) -> NamedTensors:
        """Assemble unsplit buffers from each rank's `own` values. The result is empty on all ranks but the first.

        If a rank leaves its shard of a buffer out of `own`, that shard has not changed and is read from the model.
        """
        buffers = self._weights.buffers
        tensors = {**buffers.mergeable(), **self._weights.writes.parameters}
        live = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        replica = self._groups.replica
        if self._groups.position.data:  # buffers follow the first data rank
            own = {name: own[name] for name in own.keys() & buffers.sharded_over_data()}
        sharded = set().union(*replica.gather_objects({name for name in own if is_dtensor(live.get(name))}))
        own = own | {name: local(live[name]).cpu() for name in sharded - own.keys() if name in live}
        places = {name: (tuple(live[name].shape), Shard.of(live[name]).slices) for name in sharded & own.keys()}
        parts = {name: (places.get(name), value) for name, value in own.items()}
        whole: NamedTensors = {}
        parts_by_rank = replica.gather_objects(parts)
        if replica.rank != 0:
            return whole
        for rank_parts in reversed(parts_by_rank):
            for name, (region, value) in rank_parts.items():
                name = self._run_name.get(name, name)
                if region is None:
                    whole[name] = value
                else:
                    shape, shard_slices = region
                    whole.setdefault(name, value.new_zeros(shape))[shard_slices] = value
        return whole

    def own_buffers(self, whole: NamedTensors) -> NamedTensors:
        """Return this rank's parts of the `whole` buffers that differ from its global buffers. Not collective."""
        buffers = self._weights.buffers
        found = {}
        for name, tensor in buffers.mergeable().items():
            if (value := whole.get(self._run_name.get(name, name))) is not None:
                value = _own_part(value, tensor)
                if name not in buffers.synced_values or not same_bits(buffers.synced_values[name], value):
                    found[name] = value
        return found

    def own_written(self, whole: NamedTensors) -> NamedTensors:
        """Return this rank's parts of the `whole` parameters. Not collective."""
        parameters = self._weights.writes.parameters
        return {name: _own_part(value, parameters[name]) for name, value in whole.items() if name in parameters}


def _own_part(whole: Tensor, like: Tensor | None) -> Tensor:
    return whole[Shard.of(like).slices].clone() if like is not None and is_dtensor(like) else whole


def _sent_error(piece: Piece) -> Tensor:
    assert piece.bucket.sent_error is not None
    return piece.bucket.sent_error.view(-1)[piece.span.in_buffer]
