"""Reduce-scatter and all-gather for tensors of which each rank owns a share of any size."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors as joined

from lightning_diloco.comm.buckets import plan_buckets
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.work import Work

# One rank's non-empty shares in a bucket: a tensor's index, and the flat range, or None for all of it.
Ranges = list[tuple[int, slice | None]]

# Enough to pack one bucket while another travels, and few enough to bound the scratch memory.
_BUCKETS_IN_FLIGHT = 2


class ShardPlan:
    """Planned once for the flat `tensors`, because on small ones planning costs more than the exchange.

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
        # This rank's non-empty shares of the tensors, and the results of `average`, by index.
        self.own: dict[int, Tensor] = {}
        self.means: dict[int, Tensor] = {}
        self._scatters: list[tuple[list[Ranges], Tensor | None]] = []
        for bucket in plan_buckets(tensors, reduce_scatter_mb):
            ranges = _ranges_by_rank(bucket, sizes)
            indices, own = [index for index, _ in ranges[context.rank]], _cut(tensors, ranges[context.rank])
            mean = _room_for(own) if own else None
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
        """Fill `means` from every rank's `gradients`, which are as large as the tensors and stay as they are."""
        _run(self._scatter(gradients, *bucket) for bucket in self._scatters)

    def gather(self) -> None:
        """Overwrite every share of the tensors with its owner's values."""
        _run(map(self._gather, self._gathers))

    def _scatter(self, gradients: Sequence[Tensor], ranges: list[Ranges], mean: Tensor | None) -> Work:
        def finish(mean: Tensor, first: Tensor, *others: Tensor) -> None:
            total = first.to(mean.device, torch.promote_types(mean.dtype, torch.float32))
            for other in (*others, joined(_cut(gradients, ranges[context.rank]))):
                total += other.to(mean.device)
            mean.copy_(total.div_(context.size))

        context, work = self._context, Work()
        sends = {peer: context.for_wire(joined(_cut(gradients, ranges[peer]))) for peer in self._peers if ranges[peer]}
        if mean is None:
            return context.send_receive(sends, {})
        rooms = [context.for_wire(room) for room in (mean, *(torch.empty_like(mean) for _ in self._peers[1:]))]
        work.add(context.send_receive(sends, dict(zip(self._peers, rooms, strict=True))), partial(finish, mean, *rooms))
        return work

    def _gather(self, shares: list[list[Tensor]]) -> Work:
        def finish() -> None:
            for peer, received in receives.items():
                if received is not shares[peer][0]:
                    torch._foreach_copy_(shares[peer], received.split([share.numel() for share in shares[peer]]))

        context, work = self._context, Work()
        own = shares[context.rank]
        sends = dict.fromkeys(self._peers, context.for_wire(own[0] if len(own) == 1 else torch.cat(own))) if own else {}
        receives = {
            peer: context.for_wire(shares[peer][0] if len(shares[peer]) == 1 else _room_for(shares[peer]))
            for peer in self._peers
            if shares[peer]
        }
        work.add(context.send_receive(sends, receives), finish)
        return work


def _ranges_by_rank(bucket: list[int], sizes: Sequence[Sequence[int]]) -> list[Ranges]:
    ranges: list[Ranges] = [[] for _ in sizes[bucket[0]]]
    for index in bucket:
        for its, (start, stop) in zip(ranges, pairwise(accumulate(sizes[index], initial=0)), strict=True):
            if stop > start:
                its.append((index, None if stop - start == sum(sizes[index]) else slice(start, stop)))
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


def _room_for(shares: list[Tensor]) -> Tensor:
    return shares[0].new_empty(sum(share.numel() for share in shares))
