"""The global weights of some parameters, laid end to end and split over the ranks that hold them."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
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
from lightning_diloco.comm.tensors import flat_views, is_dtensor, local, local_reals, same_bits
from lightning_diloco.replica.placement import LocalParameter
from lightning_diloco.weights.assignment import Assignment, Block


class Ownership(NamedTuple):
    """Who does a segment's work. This replica is number `owner` of the `owners` that share out the outer step."""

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
    # What the codec rounded away, on the way to the owners and on the way back.
    sent_error: Tensor | None = None
    update_error: Tensor | None = None

    def on_host(self) -> "Bucket":
        state, *errors = tree_map_only(Tensor, Tensor.cpu, (self.state, self.sent_error, self.update_error))
        return Bucket(self.start, self.stop, self.width, self.owned, state, *errors)


def outer_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype.to_real(), torch.float32)


class Segment:
    """Parameters of one fragment with the same holders. Ranges count from the start of this rank's share.

    `shares` gives each holder's range of the whole. With `is_staged`, training goes on while the segment travels.
    With an `assignment`, it consists of `blocks`, one for each of `parameters`. One holder then has all of it, and one
    replica owns all of it.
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
        self.parameters, self.holders, self.assignment = list(parameters), parameters[0].holders, assignment
        self.blocks = list(blocks)
        self._by_name = {item.name: item for item in parameters}
        # The part of each parameter's flat shard that belongs to this segment.
        self._parts = [b.local_range for b in blocks] or [range(local_reals(p.parameter).numel()) for p in parameters]
        self._ends = list(accumulate(map(len, self._parts)))
        total, count = self._ends[-1], self.holders.size
        sole_holder = assignment.holder if assignment else None
        self.shares = [
            even_share(total, holder, count) if sole_holder is None else (0, total * (holder == sole_holder))
            for holder in range(count)
        ]
        self._offset, stop = self.shares[self.holders.rank]

        first = local(parameters[0].parameter)
        device, pin = torch.device("cpu") if settings.offload else first.device, settings.offload and first.is_cuda
        self.weights = allocate(stop - self._offset, outer_dtype(first), device, pin)
        self._views: dict[tuple[int, int], tuple[list[int], list[tuple[Span, Tensor]]]] = {}
        self.read_local(self.weights)
        # With overlap: the pseudo-gradient as of the launch, which the exchange then replaces by the update.
        self.staged = allocate(len(self.weights), self.weights.dtype, device, pin).zero_() if is_staged else None
        # Names that were frozen for the whole round. Momentum must not move them.
        self.frozen_names: set[str] = set()
        # Whether `G - x` counts as zero where `x` is only `G` rounded to a parameter's narrower type.
        self.ignores_rounding = False

        sizes = [span.size for span in self.spans(0, len(self.weights))]
        # An owner receives a bucket of an assigned segment from every replica at once.
        rows, cap_mb = (
            (1, settings.outer_bucket_mb / ownership.owners)
            if assignment
            else (ownership.owners, settings.outer_bucket_mb)
        )
        row = ownership.owner if assignment is None else int(assignment.owner != ownership.owner)
        ranges = plan_ranges(sizes, self.weights.itemsize, cap_mb, rows * codec.multiple)
        self.buckets = [self._bucket(start, stop, codec, row, rows, ownership.sends_updates) for start, stop in ranges]
        widest = max((bucket.width for bucket in self.buckets), default=0)
        # What all replicas together send to the owners of its largest bucket.
        self.encoded_bucket_bytes = ownership.owners * codec.size(widest, self.weights.dtype)

    def _bucket(self, start: int, stop: int, codec: Codec, own_row: int, rows: int, sends_updates: bool) -> Bucket:
        width = -(-(stop - start) // (rows * codec.multiple)) * codec.multiple
        owned = min(start + own_row * width, stop), min(start + (own_row + 1) * width, stop)
        counts = (rows, 1)[: 1 + (sends_updates and own_row < rows)] if codec.wants_error_feedback else ()
        return Bucket(start, stop, width, owned, {}, *(self.weights.new_zeros(count, width) for count in counts))

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """The parts of parameters that a range holds. Their offsets count from `start`."""
        return (span for _, span in self._indexed_spans(start, stop))

    def block_ranges(self, start: int, stop: int) -> list[tuple[Block, slice]]:
        """The blocks that a range meets, and where in the range they lie."""
        return [(self.blocks[index], span.in_buffer) for index, span in self._indexed_spans(start, stop)]

    def _indexed_spans(self, start: int, stop: int) -> Iterator[tuple[int, Span]]:
        """Like `spans`, with each one's index in `parameters`."""
        start, stop = start + self._offset, stop + self._offset
        position = start
        while position < stop:
            index = bisect_right(self._ends, position)
            origin, end = self._ends[index] - self._parts[index].stop, min(self._ends[index], stop)
            yield index, Span(self.parameters[index].name, position - origin, end - origin, position - start)
            position = end

    def source_of(self, span: Span) -> LocalParameter:
        return self._by_name[span.name]

    def moving_buckets(self) -> list[Bucket]:
        """The buckets that have anything to send."""
        return [
            bucket
            for bucket in self.buckets
            if any(span.name not in self.frozen_names for span in self.spans(bucket.start, bucket.stop))
        ]

    def is_finite(self) -> bool:
        """Whether this rank's share of the local weights is."""
        parts = [part for _, part in self.local_parts(0, len(self.weights))]
        # A sum is the fastest scan, but one that isn't finite may only have overflowed.
        if not parts or torch.stack([part.sum() for part in parts]).isfinite().all():
            return True
        return all(part.isfinite().all() for part in parts)

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.parameters]

    def prepare_sync(self, trained: Collection[str], rule: Rule) -> None:
        """Note which parameters take part. If training goes on during the exchange, set their `G - x` aside."""
        self.frozen_names = {name for name in self.names if name not in trained}
        is_narrower = any(item.parameter.dtype.to_real() != self.weights.dtype for item in self.parameters)
        self.ignores_rounding = rule.keeps_unmoved and is_narrower
        if self.staged is not None:
            self.subtract_local(0, len(self.weights), self.staged)

    def movement(self, workspace: Workspace) -> list[Tensor]:
        """After `prepare_sync`: the sum and the greatest of the squares in each tile of `G - x`, on the device."""
        length, dtype, found = len(self.weights), self.weights.dtype, list[Tensor]()
        if not length:
            return found
        is_in_cache = self.weights.is_cpu and (self.staged is not None or self.is_cheap_to_tile(0, length))
        size = (CACHE_BYTES // 2 if is_in_cache else 32 * CACHE_BYTES) // dtype.itemsize
        room = workspace.get("tile", (min(size, length),), dtype, self.weights.device)
        if self.staged is not None:
            for tile in self.staged.split(size):
                found += sum_and_greatest(torch.square(tile, out=room[: len(tile)]))
            return found
        for span, part in self.local_parts(0, len(self.weights)):
            if span.name not in self.frozen_names:
                for weights, tile in zip(self.weights[span.in_buffer].split(size), part.split(size), strict=True):
                    found += sum_and_greatest(squared_difference(weights, tile, out=room[: len(tile)]))
        return found

    def step_owned(
        self, bucket: Bucket, values: Tensor, rule: Rule, planned: PlannedSync, matrices: Matrices = ()
    ) -> None:
        """`Rule.update` for the owned range."""
        start, stop = bucket.owned
        frozen = [span.in_buffer for span in self.spans(start, stop) if span.name in self.frozen_names]
        # A frozen parameter's momentum stays as it is, like that of a bucket in which nothing moves.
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
        """Accept the exchange's result for one bucket. Without overlap it is applied while it is still in cache."""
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
        """A copy of this rank's share of the local weights, or of as much from `start` on as fills `out`."""
        out = torch.empty_like(self.weights) if out is None else out
        for span, part in self.local_parts(start, start + len(out)):
            out[span.in_buffer].copy_(part)
        return out

    def view_local(self, start: int, room: Tensor) -> Tensor:
        """Like `read_local(room, start)`, but with no copy where one parameter holds it all in that form."""
        stop = start + len(room)
        first = next(self.spans(start, stop))
        parameter = self.source_of(first).parameter
        if first.in_buffer.stop == len(room) and (parameter.dtype, parameter.device) == (room.dtype, room.device):
            return self.local_parts(start, stop)[0][1]
        return self.read_local(room, start)

    def is_cheap_to_tile(self, start: int, stop: int) -> bool:
        """Each read copies the whole of a strided parameter, and waits for the device of one that isn't on the host."""
        parameters = (local(self.source_of(span).parameter) for span in self.spans(start, stop))
        return all(parameter.is_cpu and parameter.is_contiguous() for parameter in parameters)

    def write_local(self, share: Tensor) -> None:
        """Set the parameters, on every holder, from each holder's share."""
        self.write_share(0, share)
        self.spread()

    def global_parts(self) -> Iterator[tuple[LocalParameter, range, Tensor]]:
        """On the first holder, `G` for a range of each parameter's flat shard. It may share memory with `weights`."""
        whole, holders = self.weights, self.holders
        if holders.rank > 0:
            if len(whole):
                holders.send_receive({0: holders.for_wire(whole)}, {}).wait()
            return
        if len(whole) < self._ends[-1]:
            whole = torch.empty(self._ends[-1], dtype=whole.dtype, device="cpu")
            whole[: len(self.weights)].copy_(self.weights)
            for holder, (start, stop) in enumerate(self.shares):
                if holder and stop > start:
                    room = holders.for_wire(whole[start:stop].to(self.weights.device))
                    holders.send_receive({}, {holder: room}).wait()
                    whole[start:stop].copy_(room)
        yield from zip(self.parameters, self._parts, whole.tensor_split(self._ends[:-1]), strict=True)

    def moved(self) -> set[str]:
        """The parameters whose local values are not `G`, as far as this rank's share shows."""
        parts = self.local_parts(0, len(self.weights))
        return {span.name for span, part in parts if not same_bits(part, self.weights[span.in_buffer].to(part))}

    def read_named(self, names: Collection[str], share: Tensor) -> None:
        """Like `read_local`, for these parameters alone."""
        for span, part in self.local_parts(0, len(self.weights)):
            if span.name in names:
                share[span.in_buffer].copy_(part)

    def set_global(self, values: Mapping[str, Tensor]) -> None:
        """Replace `G` for the parameters whose local parts are given."""
        for span in self.spans(0, len(self.weights)):
            if span.name in values:
                self.weights[span.in_buffer].copy_(local_reals(values[span.name]).reshape(-1)[span.in_tensor])

    def local_parts(self, start: int, stop: int) -> list[tuple[Span, Tensor]]:
        """Views, or copies for strided parameters. Making them anew would take a tenth of a sync."""
        addresses, parts = self._views.get((start, stop), (None, []))
        # Moving a model replaces its parameters' memory, and a kept view stops the old address from being reused.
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
        """Keep the state in host memory, for a save after training."""
        self._views.clear()  # they would hold the memory of a model that has left its device
        self.weights, self.staged = self.weights.cpu(), None if self.staged is None else self.staged.cpu()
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
            torch._foreach_copy_([part for _, part in parts], [values[span.in_buffer] for span, _ in parts])
            return
        for span, _ in parts:
            with flat_views([local_reals(self.source_of(span).parameter)]) as (view,):
                view[span.in_tensor].copy_(values[span.in_buffer])

    def spread(self) -> None:
        """Give every holder each holder's share of `x`."""
        for holder, (start, stop) in enumerate(self.shares if self.holders.size > 1 else ()):
            origin = start - self._offset
            for first, last in plan_ranges([stop - start], self.weights.itemsize, self.holders.bucket_mb, 1):
                spans = list(self.spans(origin + first, origin + last))
                with flat_views([local_reals(self.source_of(span).parameter) for span in spans]) as views:
                    parts = [view[span.in_tensor] for view, span in zip(views, spans, strict=True)]
                    # Only small parts are worth the copy that joins them.
                    self.holders.broadcast(parts, holder, bucket_mb=min(1, self.holders.bucket_mb)).wait()
