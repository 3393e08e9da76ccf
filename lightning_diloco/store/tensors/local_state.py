"""Shows a site's `GlobalWeights`, in whatever layout, as parts of the run's unsplit model. All of it is collective."""

import json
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
from lightning_diloco.weights.buffers import NamedTensors
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.segment import Segment


def real_shard(parameter: Tensor) -> Shard:
    """This rank's shard, as the run counts it: a complex value is two real ones, and a scalar has one dimension."""
    offset = (*Shard.of(parameter).offset, *[0] * parameter.is_complex())
    return Shard(offset or (0,), tuple(local_reals(parameter).shape) or (1,))


def require_same_model(theirs: Mapping[str, Any], own: Mapping[str, Any], at_start: bool, url: str) -> None:
    def tensors(described: Mapping[str, Any]) -> dict[str, str]:
        # Later on, either side may have unfrozen something.
        frozen = described["frozen"] if at_start else ()
        return {
            name: f"{tuple(shape)} {dtype}{', frozen' * (name in frozen)}"
            for name, (shape, dtype) in described["tensors"].items()
        }

    if report := differences(tensors(theirs), json.loads(json.dumps(tensors(own))), ("in the run", "here")):
        raise ValueError(
            f"This site and the run at {url} differ in their model: {report}. "
            "Start every site with the same code and options, or give a new run a new URL."
        )


class LocalState:
    """What this rank has of the run's parameters and buffers."""

    def __init__(self, weights: GlobalWeights, groups: Groups) -> None:
        self._weights, self._groups = weights, groups
        self._segments: list[Segment] = []
        self._pieces: list[Piece] = []
        split = split_of(weights.model)
        # A buffer that stages share has another name in each. The run knows it by the first.
        self._run_name = {name: tie.names[0] for tie in (split.buffer_ties if split else ()) for name in tie.names}

    def describe(self) -> dict[str, Any]:
        """Enough to compare two sites' models, and to rebuild a `state_dict` without one."""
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
        )
        by_stage = zip(*self._groups.pipeline.gather_objects(own), strict=True)
        tensors, buffers, frozen, keys = ({k: v for stage in kind for k, v in stage.items()} for kind in by_stage)
        return {"tensors": tensors, "buffers": list(buffers), "frozen": list(frozen), "keys": keys}

    def hold(self, names: Collection[str]) -> list[Piece]:
        """Not collective."""
        self._weights.track(names)
        if (segments := self._weights.segments) != self._segments:
            self._segments, self._pieces = segments, []
            for segment, bucket in ((each, bucket) for each in segments for bucket in each.buckets):
                for span in segment.spans(bucket.start, bucket.stop):
                    shard = real_shard(segment.source_of(span).parameter)
                    weights = segment.weights[bucket.start : bucket.stop][span.in_buffer]
                    self._pieces.append(Piece(shard, span, weights, bucket, segment))
        return self._pieces

    def release(self) -> None:
        self._segments, self._pieces = [], []

    def encode(self, state: RunState, slices: list[Slice], uploads: Spool) -> float:
        """Put this rank's slices of `G - x` into `uploads`. Returns the sum of their squares."""
        codec, squares = self._weights.codec, []

        def read(position: int, where: slice, out: Tensor) -> None:
            piece = state.pieces[position]
            start, device = piece.bucket.start + piece.span.offset + where.start, piece.weights.device
            values = out if out.device == device else torch.empty_like(out, device=device)
            assert piece.segment is not None
            piece.segment.subtract_local(start, start + len(out), values)
            if codec.wants_error_feedback:
                values.add_(_sent_error(piece)[where])
            out.copy_(values)

        def keep_error(position: int, where: slice, error: Tensor) -> None:
            _sent_error(state.pieces[position])[where].copy_(error)

        for batch, own in state.router.batches(slices):
            values, error = own and payloads.room_for(own, codec, state.device), None
            state.router.gather(batch, read, values)
            if own is not None and values is not None:
                error = torch.zeros_like(values) if codec.wants_error_feedback else None
                squares.append(torch.dot(values, values).item())
                uploads.put(own.number, payloads.pack_values(payloads.encode(values, codec, error)))
            if codec.wants_error_feedback:
                state.router.scatter(batch, error, keep_error)
        return sum(squares)

    def global_buffers(self) -> NamedTensors:
        """Those that a run would begin with."""
        buffers, persistent = self._weights.buffers, persistent_buffers(self._weights.model)
        return self.whole_buffers({n: v for n, v in buffers.kept.items() if n in persistent or buffers.is_frozen(n)})

    def whole_buffers(self, own: NamedTensors) -> NamedTensors:
        """On the first rank, from the ranks' values. A shard that its rank doesn't give has not changed."""
        buffers, live, replica = self._weights.buffers, self._live(), self._groups.replica
        if self._groups.position.data:  # buffers follow the first data rank
            own = {name: own[name] for name in own.keys() & buffers.sharded_over_data()}
        named = set().union(*replica.gather_objects({name for name in own if is_dtensor(live.get(name))}))
        own = own | {name: local(live[name]).cpu() for name in named - own.keys() if name in live}
        places = {name: (tuple(live[name].shape), Shard.of(live[name]).slices) for name in named & own.keys()}
        parts = {name: (places.get(name), value) for name, value in own.items()}
        whole: NamedTensors = {}
        for its in reversed(replica.gather_objects(parts)):
            for name, (region, value) in its.items() if replica.rank == 0 else ():
                name = self._run_name.get(name, name)
                if region is None:
                    whole[name] = value
                else:
                    whole.setdefault(name, value.new_zeros(region[0]))[region[1]] = value
        return whole

    def own_buffers(self, whole: NamedTensors) -> NamedTensors:
        """Those of this rank's parts that differ from its global ones. Not collective."""
        buffers, found = self._weights.buffers, {}
        for name, tensor in self._live().items():
            if (value := whole.get(self._run_name.get(name, name))) is not None:
                value = value[Shard.of(tensor).slices].clone() if is_dtensor(tensor) else value
                if name not in buffers.kept or not same_bits(buffers.kept[name], value):
                    found[name] = value
        return found

    def _live(self) -> NamedTensors:
        weights = self._weights
        frozen = {item.name: item.parameter for item in weights.parameters if weights.buffers.is_frozen(item.name)}
        return dict(weights.model.named_buffers()) | frozen


def _sent_error(piece: Piece) -> Tensor:
    assert piece.bucket.sent_error is not None
    return piece.bucket.sent_error.view(-1)[piece.span.in_buffer]
