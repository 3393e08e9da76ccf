"""The global weights of some parameters, laid end to end and split over the ranks that hold them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_diloco.comm.buckets import even_share, plan_ranges
from lightning_diloco.comm.placement import Placed, flat_views, is_dtensor, local
from lightning_diloco.outer.codecs import Codec
from lightning_diloco.outer.memory import allocate
from lightning_diloco.outer.optimizer import State
from lightning_diloco.outer.settings import Settings


class Span(NamedTuple):
    """Where a range of a segment meets one parameter."""

    placed: Placed
    in_parameter: slice
    in_range: slice


@dataclass(eq=False)
class Bucket:
    """A range of a rank's share that travels together, as one row of `width` values for each owner."""

    start: int
    stop: int
    width: int
    # The range whose outer optimizer this rank runs, and that optimizer's state.
    owned: tuple[int, int]
    state: State = field(default_factory=dict)
    # What the codec rounded away, on the way to the owners and on the way back.
    sent_error: Tensor | None = None
    update_error: Tensor | None = None


def outer_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


class Segment:
    """Parameters of one fragment with the same holders. Ranges count from the start of this rank's share.

    `shares` gives each holder's range of the whole, and `owner` is this rank's (index, count) among its peers.
    """

    def __init__(
        self, placed: Sequence[Placed], settings: Settings, codec: Codec, owner: tuple[int, int], split: bool = True
    ) -> None:
        self.placed, self.holders = list(placed), placed[0].holders
        self._ends = list(accumulate(local(item.parameter).numel() for item in placed))
        total, count = self._ends[-1], self.holders.size
        self.shares = [even_share(total, index, count) for index in range(count)] if split else [(0, total)]
        self._offset, stop = self.shares[self.holders.rank] if self.holders.rank < len(self.shares) else (0, 0)

        first = local(placed[0].parameter)
        device, pin = torch.device("cpu") if settings.offload else first.device, settings.offload and first.is_cuda
        self.weights = allocate(stop - self._offset, outer_dtype(first), device, pin)
        self.kept_views: dict[tuple[int, int], tuple[list[int], list[tuple[Span, Tensor]]]] = {}
        self.read_local(self.weights)
        # With overlap: the pseudo-gradient as of the launch, which the exchange then replaces by the update.
        self.staged = torch.zeros_like(self.weights) if settings.overlap_steps else None
        # Names that were frozen for the whole round. Momentum must not move them.
        self.resting: set[str] = set()

        sizes = [span.in_range.stop - span.in_range.start for span in self.spans(0, len(self.weights))]
        ranges = plan_ranges(sizes, self.weights.itemsize, settings.outer_bucket_mb, owner[1] * codec.multiple)
        self.buckets = [self._bucket(start, stop, codec, *owner) for start, stop in ranges]

    def _bucket(self, start: int, stop: int, codec: Codec, owner: int, owners: int) -> Bucket:
        width = -(-(stop - start) // (owners * codec.multiple)) * codec.multiple
        bucket = Bucket(start, stop, width, (min(start + owner * width, stop), min(start + (owner + 1) * width, stop)))
        if codec.wants_error_feedback:
            bucket.sent_error = self.weights.new_zeros(owners, width)
            bucket.update_error = self.weights.new_zeros(1, width)
        return bucket

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        start, stop = start + self._offset, stop + self._offset
        position = start
        while position < stop:
            index = bisect_right(self._ends, position)
            origin, end = self._ends[index - 1] if index else 0, min(self._ends[index], stop)
            yield Span(self.placed[index], slice(position - origin, end - origin), slice(position - start, end - start))
            position = end

    def moving_buckets(self) -> list[Bucket]:
        """The buckets that have anything to send."""
        return [
            bucket
            for bucket in self.buckets
            if any(span.placed.name not in self.resting for span in self.spans(bucket.start, bucket.stop))
        ]

    def is_finite(self) -> bool:
        """Whether this rank's share of the local weights is."""
        parts = [part for _, part in self.local_parts(0, len(self.weights))]
        # A sum is the fastest scan, but one that isn't finite may only have overflowed.
        if not parts or torch.stack([part.sum() for part in parts]).isfinite().all():
            return True
        return all(part.isfinite().all() for part in parts)

    def stage(self) -> None:
        """Freeze the pseudo-gradient, so that training can go on during the exchange."""
        if self.staged is not None:
            self.subtract_local(0, len(self.weights), self.staged)

    def pseudo_gradient(self, bucket: Bucket, out: Tensor) -> None:
        """Write `G - x` to the start of the flat tensor `out`, and zeros to the rest."""
        if self.staged is None:
            self.subtract_local(bucket.start, bucket.stop, out)
        else:
            out[: bucket.stop - bucket.start].copy_(self.staged[bucket.start : bucket.stop])
        out[bucket.stop - bucket.start :].zero_()

    def take_update(self, bucket: Bucket, update: Tensor) -> None:
        """Accept the exchange's result for one bucket. Without overlap it is applied while it is still in cache."""
        update = update[: bucket.stop - bucket.start]
        for span in self.spans(bucket.start, bucket.stop):
            if span.placed.name in self.resting:
                update[span.in_range].zero_()
        if self.staged is None:
            self.write_share(bucket.start, self.weights[bucket.start : bucket.stop].sub_(update))
        else:
            self.staged[bucket.start : bucket.stop].copy_(update)

    def apply(self) -> None:
        """Complete `G -= update; x = G` on every holder."""
        if self.staged is not None:
            self.write_share(0, self.weights.sub_(self.staged))
        self._spread()

    def read_local(self, out: Tensor | None = None, start: int = 0) -> Tensor:
        """A copy of this rank's share of the local weights, or of as much from `start` on as fills `out`."""
        out = torch.empty_like(self.weights) if out is None else out
        for span, part in self.local_parts(start, start + len(out)):
            out[span.in_range].copy_(part)
        return out

    def view_local(self, start: int, room: Tensor) -> Tensor:
        """Like `read_local(room, start)`, but with no copy where one parameter holds it all in that form."""
        stop = start + len(room)
        first = next(self.spans(start, stop))
        parameter = first.placed.parameter
        if first.in_range.stop == len(room) and (parameter.dtype, parameter.device) == (room.dtype, room.device):
            return self.local_parts(start, stop)[0][1]
        return self.read_local(room, start)

    def is_cheap_to_tile(self, start: int, stop: int) -> bool:
        """Each read copies the whole of a strided parameter, and waits for the device of one that isn't on the host."""
        parameters = (local(span.placed.parameter) for span in self.spans(start, stop))
        return all(parameter.is_cpu and parameter.is_contiguous() for parameter in parameters)

    def write_local(self, share: Tensor) -> None:
        """Set the parameters, on every holder, from each holder's share."""
        self.write_share(0, share)
        self._spread()

    def global_parameters(self) -> Iterator[tuple[Placed, Tensor]]:
        """`G` for each parameter's local part, gathered from the holders. It may share memory with `weights`."""
        whole = self.weights
        if self.holders.size > 1:
            whole = torch.empty(self._ends[-1], dtype=self.weights.dtype)
            whole[self._offset : self._offset + len(self.weights)].copy_(self.weights)
            for holder, (start, stop) in enumerate(self.shares):
                self.holders.broadcast(whole[start:stop], holder).wait()
        for item, values in zip(self.placed, whole.tensor_split(self._ends[:-1]), strict=True):
            yield item, values.view(local(item.parameter).shape).to(item.parameter.dtype)

    def local_parts(self, start: int, stop: int) -> list[tuple[Span, Tensor]]:
        """Views, or copies for strided parameters. Making them anew would take a tenth of a sync."""
        addresses, parts = self.kept_views.get((start, stop), (None, []))
        # Moving a model replaces its parameters' memory, and a kept view stops the old address from being reused.
        if addresses != [span.placed.parameter.data_ptr() for span, _ in parts]:
            self.kept_views.pop((start, stop), None)
            parts = [(s, local(s.placed.parameter).reshape(-1)[s.in_parameter]) for s in self.spans(start, stop)]
            parameters = [span.placed.parameter for span, _ in parts]
            if all(parameter.is_contiguous() and not is_dtensor(parameter) for parameter in parameters):
                self.kept_views[start, stop] = [parameter.data_ptr() for parameter in parameters], parts
        return parts

    def subtract_local(self, start: int, stop: int, out: Tensor) -> None:
        weights = self.weights[start:stop]
        for span, part in self.local_parts(start, stop):
            target = out[span.in_range]
            if span.placed.name in self.resting:
                target.zero_()
            else:
                part = part if part.device == target.device else target.copy_(part)
                torch.sub(weights[span.in_range], part, out=target)

    def write_share(self, start: int, values: Tensor) -> None:
        for span, part in self.local_parts(start, start + len(values)):
            if (start, start + values.numel()) in self.kept_views:
                part.copy_(values[span.in_range])
            else:
                with flat_views([span.placed.parameter]) as (view,):
                    view[span.in_parameter].copy_(values[span.in_range])

    def _spread(self) -> None:
        for holder, (start, stop) in enumerate(self.shares if self.holders.size > 1 else ()):
            origin = start - self._offset
            for first, last in plan_ranges([stop - start], self.weights.itemsize, self.holders.bucket_mb, 1):
                spans = list(self.spans(origin + first, origin + last))
                with flat_views([span.placed.parameter for span in spans]) as views:
                    parts = [view[span.in_parameter] for view, span in zip(views, spans, strict=True)]
                    self.holders.broadcast(parts, holder).wait()
