"""Reduce-scatter and all-gather for tensors whose shares may have a different size on each rank."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors as flatten

from lightning_diloco.comm.buckets import plan_buckets
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.tensors import copy_each
from lightning_diloco.comm.work import Work

# One rank's non-empty shares in a bucket. Each is a tensor's index and a flat range, or None for the whole tensor.
Ranges = list[tuple[int, slice | None]]

# Enough to pack one bucket while another travels, and few enough to bound the scratch memory.
_BUCKETS_IN_FLIGHT = 2


class ShardPlan:
    """The messages that reduce-scatter and all-gather the flat `tensors`.

    They are planned once, because for small tensors planning costs more than the exchange.
    `sizes` gives, for each tensor, how many consecutive values each rank owns.
    """

    def __init__(
        self,
        context: Context,
        tensors: Sequence[Tensor],
        sizes: Sequence[Sequence[int]],
        reduce_scatter_mb: float,
        all_gather_mb: float,
    ) -> None:
        self._context = context
        # By tensor index: this rank's non-empty shares, and their mean gradients, which `average` fills.
        self.own: dict[int, Tensor] = {}
        self.means: dict[int, Tensor] = {}
        self._scatters: list[tuple[list[Ranges], Tensor | None]] = []
        for bucket in plan_buckets(tensors, reduce_scatter_mb):
            ranges = _ranges_by_rank(bucket, sizes)
            indices = [index for index, _ in ranges[context.rank]]
            own = _cut(tensors, ranges[context.rank])
            mean = _empty_buffer_for(own) if own else None
            if mean is not None:
                self.own.update(zip(indices, own, strict=True))
                self.means.update(zip(indices, mean.split([len(share) for share in own]), strict=True))
            self._scatters.append((ranges, mean))
        self._gathers = [
            [_cut(tensors, ranges) for ranges in _ranges_by_rank(bucket, sizes)]
            for bucket in plan_buckets(tensors, all_gather_mb)
        ]
        self._peers = [rank for rank in range(context.size) if rank != context.rank]

    def average(self, gradients: Sequence[Tensor]) -> None:
        """Fill `means` from every rank's `gradients`. These have the sizes of the whole tensors, and aren't changed."""
        _run(self._scatter(gradients, *bucket) for bucket in self._scatters)

    def gather(self) -> None:
        """Overwrite every share of the tensors with its owner's values."""
        _run(map(self._gather, self._gathers))

    def _scatter(self, gradients: Sequence[Tensor], ranges: list[Ranges], mean: Tensor | None) -> Work:
        def finish(mean: Tensor, first: Tensor, *others: Tensor) -> None:
            total = first.to(mean.device, torch.promote_types(mean.dtype, torch.float32))
            for other in (*others, flatten(_cut(gradients, ranges[context.rank]))):
                total += other.to(mean.device)
            mean.copy_(total.div_(context.size))

        context = self._context
        work = Work()
        sends = {peer: context.for_wire(flatten(_cut(gradients, ranges[peer]))) for peer in self._peers if ranges[peer]}
        if mean is None:
            return context.send_receive(sends, {})
        buffers = [context.for_wire(buffer) for buffer in (mean, *(torch.empty_like(mean) for _ in self._peers[1:]))]
        receives = dict(zip(self._peers, buffers, strict=True))
        work.add(context.send_receive(sends, receives), partial(finish, mean, *buffers))
        return work

    def _gather(self, shares: list[list[Tensor]]) -> Work:
        def finish() -> None:
            for peer, received in receives.items():
                if received is not shares[peer][0]:
                    copy_each(shares[peer], received.split([share.numel() for share in shares[peer]]))

        context = self._context
        work = Work()
        own = shares[context.rank]
        sends: dict[int, Tensor] = {}
        if own:
            message = own[0] if len(own) == 1 else torch.cat(own)
            sends = dict.fromkeys(self._peers, context.for_wire(message))
        receives = {
            peer: context.for_wire(shares[peer][0] if len(shares[peer]) == 1 else _empty_buffer_for(shares[peer]))
            for peer in self._peers
            if shares[peer]
        }
        work.add(context.send_receive(sends, receives), finish)
        return work


def _ranges_by_rank(bucket: list[int], sizes: Sequence[Sequence[int]]) -> list[Ranges]:
    ranges: list[Ranges] = [[] for _ in sizes[bucket[0]]]
    for index in bucket:
        for rank_ranges, (start, stop) in zip(ranges, pairwise(accumulate(sizes[index], initial=0)), strict=True):
            if stop > start:
                rank_ranges.append((index, None if stop - start == sum(sizes[index]) else slice(start, stop)))
    return ranges


def _cut(tensors: Sequence[Tensor], ranges: Ranges) -> list[Tensor]:
    return [tensors[index] if part is None else tensors[index].reshape(-1)[part] for index, part in ranges]


def _run(works: Iterator[Work]) -> None:
    in_flight: deque[Work] = deque()
    for work in works:
        in_flight.append(work)
        if len(in_flight) == _BUCKETS_IN_FLIGHT:
            in_flight.popleft().wait()
    Work(*in_flight).wait()


def _empty_buffer_for(shares: list[Tensor]) -> Tensor:
    return shares[0].new_empty(sum(share.numel() for share in shares))
