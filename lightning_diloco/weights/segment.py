"""The global weights of some parameters, laid end to end and split over the ranks that hold them."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_diloco.algorithm.arithmetic import (
    OptimizerState,
    descend,
    is_elementwise,
    pseudo_gradient,
    squared_difference,
    sum_and_greatest,
)
from lightning_diloco.algorithm.codecs import Codec
from lightning_diloco.algorithm.memory import CACHE_BYTES, Workspace, allocate
from lightning_diloco.algorithm.rule import Matrices, Rule
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.buckets import even_share, plan_ranges
from lightning_diloco.comm.parts import Span
from lightning_diloco.comm.tensors import copy_each, flat_views, is_dtensor, local, local_reals, same_bits
from lightning_diloco.replica.placement import LocalParameter
from lightning_diloco.weights.assignment import Assignment, Block


class Ownership(NamedTuple):
    """Says how the outer step is divided: among `owners` replicas, of which this one is number `owner`."""

    owner: int
    owners: int
    # Whether an owner merges its part and sends the update to the others. A site leaves both to the store.
    sends_updates: bool = True


@dataclass(eq=False)
class Bucket:
    """A range of a rank's share that travels together, as one row of `width` values for each owner."""

    start: int
    stop: int
    width: int
    # The range whose outer optimizer this rank runs, and that optimizer's state.
    owned: tuple[int, int]
    state: OptimizerState
    # What the codec rounded away from the pseudo-gradient, and from the update.
    sent_error: Tensor | None = None
    update_error: Tensor | None = None

    def on_host(self) -> "Bucket":
        state, *errors = tree_map_only(Tensor, Tensor.cpu, (self.state, self.sent_error, self.update_error))
        return Bucket(self.start, self.stop, self.width, self.owned, state, *errors)


def outer_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype.to_real(), torch.float32)


class Segment:
    """`G` for parameters that have the same fragment and the same holders.

    `shares` gives each holder's range of the whole segment. Other ranges count from the start of this rank's share.
    With `is_staged`, training goes on while the segment is being synced.
    With an `assignment`, the segment consists of `blocks`, one for each of `parameters`.
    It then has a single holder and a single owner.
    """

    def __init__(
        self,
        parameters: Sequence[LocalParameter],
        settings: Settings,
        codec: Codec,
        ownership: Ownership,
        is_staged: bool,
        assignment: Assignment | None = None,
        blocks: Sequence[Block] = (),
    ) -> None:
        self.parameters = list(parameters)
        self.holders = parameters[0].holders
        self.assignment = assignment
        self.blocks = list(blocks)
        self._by_name = {item.name: item for item in parameters}
        # The part of each parameter's flat shard that belongs to this segment.
        self._parts = [b.local_range for b in blocks] or [range(local_reals(p.parameter).numel()) for p in parameters]
        self._ends = list(accumulate(map(len, self._parts)))
        total = self._ends[-1]
        count = self.holders.size
        sole_holder = assignment.holder if assignment else None
        self.shares = [
            even_share(total, holder, count) if sole_holder is None else (0, total * (holder == sole_holder))
            for holder in range(count)
        ]
        self._offset, stop = self.shares[self.holders.rank]

        first = local(parameters[0].parameter)
        device = torch.device("cpu") if settings.offload else first.device
        self._is_pinned = pin = settings.offload and first.is_cuda
        self.weights = allocate(stop - self._offset, outer_dtype(first), device, pin)
        self._views: dict[tuple[int, int], tuple[list[int], list[tuple[Span, Tensor]]]] = {}
        self.read_local(self.weights)
        # With overlap: the pseudo-gradient from the start of the sync, which the sync then replaces with the update.
        self.staged = allocate(len(self.weights), self.weights.dtype, device, pin).zero_() if is_staged else None
        # The parameters that were frozen for the whole round. Momentum must not move them.
        self.frozen_names: set[str] = set()
        # Whether `G - x` counts as zero where `x` is only `G` rounded to a parameter's narrower type.
        self.ignores_rounding = False

        sizes = [span.size for span in self.spans(0, len(self.weights))]
        if assignment is None:
            rows = ownership.owners
            cap_mb = settings.outer_bucket_mb
            row = ownership.owner
        else:
            rows = 1
            # The buckets are smaller, because the owner receives one from every replica at once.
            cap_mb = settings.outer_bucket_mb / ownership.owners
            # The owner has row 0. Any other replica gets row 1, which is empty.
            row = int(assignment.owner != ownership.owner)
        ranges = plan_ranges(sizes, self.weights.itemsize, cap_mb, rows * codec.multiple)
        self.buckets = [self._bucket(start, stop, codec, row, rows, ownership.sends_updates) for start, stop in ranges]
        widest = max((bucket.width for bucket in self.buckets), default=0)
        # The encoded size of the widest row, times the number of replicas that send it to its owner.
        self.encoded_bucket_bytes = ownership.owners * codec.size(widest, self.weights.dtype)

    def _bucket(self, start: int, stop: int, codec: Codec, own_row: int, rows: int, sends_updates: bool) -> Bucket:
        width = -(-(stop - start) // (rows * codec.multiple)) * codec.multiple
        owned = min(start + own_row * width, stop), min(start + (own_row + 1) * width, stop)
        bucket = Bucket(start, stop, width, owned, {})
        if codec.wants_error_feedback:
            bucket.sent_error = self.weights.new_zeros(rows, width)
            if sends_updates and own_row < rows:
                bucket.update_error = self.weights.new_zeros(1, width)
        return bucket

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """Yield the parts of parameters that lie in a range. Their offsets count from `start`."""
        return (span for _, span in self._indexed_spans(start, stop))

    def block_ranges(self, start: int, stop: int) -> list[tuple[Block, slice]]:
        """Return the blocks that overlap a range, each with its position in the range."""
        return [(self.blocks[index], span.in_buffer) for index, span in self._indexed_spans(start, stop)]

    def _indexed_spans(self, start: int, stop: int) -> Iterator[tuple[int, Span]]:
        """Like `spans`, but also yield the index of each span's parameter."""
        start, stop = start + self._offset, stop + self._offset
        position = start
        while position < stop:
            index = bisect_right(self._ends, position)
            origin = self._ends[index] - self._parts[index].stop
            end = min(self._ends[index], stop)
            yield index, Span(self.parameters[index].name, position - origin, end - origin, position - start)
            position = end

    def source_of(self, span: Span) -> LocalParameter:
        return self._by_name[span.name]

    def moving_buckets(self) -> list[Bucket]:
        """Return the buckets that have anything to send."""
        return [
            bucket
            for bucket in self.buckets
            if any(span.name not in self.frozen_names for span in self.spans(bucket.start, bucket.stop))
        ]

    def is_finite(self) -> bool:
        """Return whether this rank's share of the local weights is finite."""
        parts = [part for _, part in self.local_parts(0, len(self.weights))]
        # A sum is the fastest check. It can overflow, though, so if it isn't finite, check every value.
        if not parts or torch.stack([part.sum() for part in parts]).isfinite().all():
            return True
        return all(part.isfinite().all() for part in parts)

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.parameters]

    def prepare_sync(self, trained: Collection[str], rule: Rule) -> None:
        """Record which parameters take part in the sync. With overlap, also copy their `G - x` to `staged`."""
        self.frozen_names = {name for name in self.names if name not in trained}
        is_narrower = any(item.parameter.dtype.to_real() != self.weights.dtype for item in self.parameters)
        self.ignores_rounding = rule.keeps_unmoved and is_narrower
        if self.staged is not None:
            self.subtract_local(0, len(self.weights), self.staged)

    def movement(self, workspace: Workspace) -> list[Tensor]:
        """Return the sum and the maximum of the squares in each tile of `G - x`, as tensors on the device.

        Call this after `prepare_sync`.
        """
        length = len(self.weights)
        dtype = self.weights.dtype
        found = list[Tensor]()
        if not length:
            return found
        is_in_cache = self.weights.is_cpu and (self.staged is not None or self.is_cheap_to_tile(0, length))
        size = (CACHE_BYTES // 2 if is_in_cache else 32 * CACHE_BYTES) // dtype.itemsize
        buffer = workspace.get("tile", (min(size, length),), dtype, self.weights.device)
        if self.staged is not None:
            for tile in self.staged.split(size):
                found += sum_and_greatest(torch.square(tile, out=buffer[: len(tile)]))
            return found
        for span, part in self.local_parts(0, len(self.weights)):
            if span.name not in self.frozen_names:
                for weights, tile in zip(self.weights[span.in_buffer].split(size), part.split(size), strict=True):
                    found += sum_and_greatest(squared_difference(weights, tile, out=buffer[: len(tile)]))
        return found

    def compute_owned_update(
        self, bucket: Bucket, values: Tensor, rule: Rule, planned: PlannedSync, matrices: Matrices = ()
    ) -> None:
        """Call `Rule.update` on the range of the bucket that this replica owns."""
        start, stop = bucket.owned
        frozen = [span.in_buffer for span in self.spans(start, stop) if span.name in self.frozen_names]
        # A frozen parameter keeps its momentum, as it does in a bucket that is skipped because nothing in it moves.
        tensors = [value for value in bucket.state.values() if is_elementwise(value)]
        before = [(tensor[where], tensor[where].clone()) for tensor in tensors for where in frozen]
        rule.update(values, self.weights[start:stop], bucket.state, planned.step, planned.ending, matrices)
        for view, kept in before:
            view.copy_(kept)

    def pseudo_gradient(self, bucket: Bucket, out: Tensor) -> None:
        """Write `G - x` to the start of the flat tensor `out`, and zeros to the rest."""
        if self.staged is None:
            self.subtract_local(bucket.start, bucket.stop, out)
        else:
            out[: bucket.stop - bucket.start].copy_(self.staged[bucket.start : bucket.stop])
        out[bucket.stop - bucket.start :].zero_()

    def without_frozen(self, bucket: Bucket, update: Tensor) -> Tensor:
        """Zero a bucket's update where it would move frozen parameters."""
        for span in self.spans(bucket.start, bucket.stop):
            if span.name in self.frozen_names:
                update[span.in_buffer].zero_()
        return update

    def take_update(self, bucket: Bucket, update: Tensor) -> None:
        """Take the update for one bucket. Without overlap, apply it at once, while it is still cached."""
        update = self.without_frozen(bucket, update[: bucket.stop - bucket.start])
        if self.staged is None:
            self.write_share(bucket.start, descend(self.weights[bucket.start : bucket.stop], update))
        else:
            self.staged[bucket.start : bucket.stop].copy_(update)

    def apply(self) -> None:
        """Complete `G -= update; x = G` on every holder."""
        if self.staged is not None:
            self.write_share(0, descend(self.weights, self.staged))
        self.spread()

    def read_local(self, out: Tensor | None = None, start: int = 0) -> Tensor:
        """Copy this rank's share of the local weights. With `out`, copy as much as fills it, from `start` on."""
        out = torch.empty_like(self.weights) if out is None else out
        for span, part in self.local_parts(start, start + len(out)):
            out[span.in_buffer].copy_(part)
        return out

    def view_local(self, start: int, buffer: Tensor) -> Tensor:
        """Like `read_local(buffer, start)`, but without a copy if one parameter of that dtype and device has it all."""
        stop = start + len(buffer)
        first = next(self.spans(start, stop))
        parameter = self.source_of(first).parameter
        if first.in_buffer.stop == len(buffer) and (parameter.dtype, parameter.device) == (buffer.dtype, buffer.device):
            return self.local_parts(start, stop)[0][1]
        return self.read_local(buffer, start)

    def is_cheap_to_tile(self, start: int, stop: int) -> bool:
        """Return whether a range can be read cheaply in small tiles.

        Each read of a strided parameter copies all of it, and each read of a parameter on a GPU waits for the device.
        """
        parameters = (local(self.source_of(span).parameter) for span in self.spans(start, stop))
        return all(parameter.is_cpu and parameter.is_contiguous() for parameter in parameters)

    def write_local(self, share: Tensor) -> None:
        """Set the parameters, on every holder, from each holder's share."""
        self.write_share(0, share)
        self.spread()

    def global_parts(self) -> Iterator[tuple[LocalParameter, range, Tensor]]:
        """On the first holder, yield each parameter, a range of its flat shard, and `G` for that range.

        All holders must call this. The values may share memory with `weights`.
        """
        whole = self.weights
        holders = self.holders
        if holders.rank > 0:
            if len(whole):
                holders.send_receive({0: holders.for_wire(whole)}, {}).wait()
            return
        if len(whole) < self._ends[-1]:
            whole = torch.empty(self._ends[-1], dtype=whole.dtype, device="cpu")
            whole[: len(self.weights)].copy_(self.weights)
            for holder, (start, stop) in enumerate(self.shares):
                if holder and stop > start:
                    buffer = holders.for_wire(whole[start:stop].to(self.weights.device))
                    holders.send_receive({}, {holder: buffer}).wait()
                    whole[start:stop].copy_(buffer)
        yield from zip(self.parameters, self._parts, whole.tensor_split(self._ends[:-1]), strict=True)

    def moved(self) -> set[str]:
        """Return the parameters whose local values differ from `G` within this rank's share."""
        parts = self.local_parts(0, len(self.weights))
        return {span.name for span, part in parts if not same_bits(part, self.weights[span.in_buffer].to(part))}

    def read_named(self, names: Collection[str], share: Tensor) -> None:
        """Like `read_local`, but only for these parameters."""
        for span, part in self.local_parts(0, len(self.weights)):
            if span.name in names:
                share[span.in_buffer].copy_(part)

    def set_global(self, values: Mapping[str, Tensor]) -> None:
        """Replace `G` for the parameters whose local parts are given."""
        for span in self.spans(0, len(self.weights)):
            if span.name in values:
                self.weights[span.in_buffer].copy_(local_reals(values[span.name]).reshape(-1)[span.in_tensor])

    def drop_momentum(self, names: Collection[str]) -> None:
        """Clear the outer optimizer's tensors and the codec's error feedback for these parameters."""
        for bucket in self.buckets:
            owned = [value for value in bucket.state.values() if is_elementwise(value)]
            owned += [] if bucket.update_error is None else [bucket.update_error]
            sent = [] if bucket.sent_error is None else [bucket.sent_error]
            for tensors, (start, stop) in ((owned, bucket.owned), (sent, (bucket.start, bucket.stop))):
                for span, tensor in product(self.spans(start, stop), tensors):
                    if span.name in names:
                        tensor.view(-1)[span.in_buffer].zero_()

    def estimate_square(self) -> Tensor:
        """Estimate the squared norm of this rank's share of `G` from a few thousand of its values."""
        stride = len(self.weights) // 4096 | 1
        return self.weights[::stride].square().sum() * stride

    def local_parts(self, start: int, stop: int) -> list[tuple[Span, Tensor]]:
        """Return the local weights in a range: views, or copies for strided parameters.

        The views are cached, because making them anew would take a tenth of a sync's time.
        """
        addresses, parts = self._views.get((start, stop), (None, []))
        # Moving a model replaces its parameters' memory. The addresses then always differ, because the cached views
        # keep the old memory from being reused.
        if addresses != [self.source_of(span).parameter.data_ptr() for span, _ in parts]:
            self._views.pop((start, stop), None)
            parts = [
                (s, local_reals(self.source_of(s).parameter).reshape(-1)[s.in_tensor]) for s in self.spans(start, stop)
            ]
            parameters = [self.source_of(span).parameter for span, _ in parts]
            if all(parameter.is_contiguous() and not is_dtensor(parameter) for parameter in parameters):
                self._views[start, stop] = [parameter.data_ptr() for parameter in parameters], parts
        return parts

    def leave_device(self) -> None:
        """Move the state to host memory, where a save after training can still read it."""
        self._views.clear()  # the views would keep the model's device memory alive
        # Offloaded state is on the host already, and is copied to give its pinned memory back.
        self.weights = self.weights.to("cpu", copy=self._is_pinned)
        self.staged = None if self.staged is None else self.staged.to("cpu", copy=self._is_pinned)
        self._is_pinned = False
        self.buckets = [bucket.on_host() for bucket in self.buckets]

    def subtract_local(self, start: int, stop: int, out: Tensor) -> None:
        weights = self.weights[start:stop]
        for span, part in self.local_parts(start, stop):
            target = out[span.in_buffer]
            if span.name in self.frozen_names:
                target.zero_()
                continue
            local_values = part if part.device == target.device else target.copy_(part)
            is_unmoved = weights[span.in_buffer].to(part.dtype) == local_values if self.ignores_rounding else None
            pseudo_gradient(weights[span.in_buffer], local_values, out=target)
            if is_unmoved is not None:
                target.masked_fill_(is_unmoved, 0)

    def write_share(self, start: int, values: Tensor) -> None:
        parts = self.local_parts(start, start + len(values))
        if parts and (start, start + len(values)) in self._views:
            copy_each([part for _, part in parts], [values[span.in_buffer] for span, _ in parts])
            return
        for span, _ in parts:
            with flat_views([local_reals(self.source_of(span).parameter)]) as (view,):
                view[span.in_tensor].copy_(values[span.in_buffer])

    def spread(self) -> None:
        """Broadcast each holder's share of `x` to the other holders."""
        if self.holders.size == 1:
            return
        for holder, (start, stop) in enumerate(self.shares):
            origin = start - self._offset
            for first, last in plan_ranges([stop - start], self.weights.itemsize, self.holders.bucket_mb, 1):
                spans = list(self.spans(origin + first, origin + last))
                with flat_views([local_reals(self.source_of(span).parameter) for span in spans]) as views:
                    parts = [view[span.in_tensor] for view, span in zip(views, spans, strict=True)]
                    # Only small parts are worth the copy that joins them.
                    self.holders.broadcast(parts, holder, bucket_mb=min(1, self.holders.bucket_mb)).wait()
