"""Reduce-scatter and all-gather for flat tensors of which each rank owns a share of any size."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_diloco.comm.buckets import plan_buckets
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.work import Work

# For one tensor: how many consecutive values each rank owns.
Sizes = Sequence[int]

# Enough to pack one bucket while another travels, and few enough to bound the scratch memory.
_BUCKETS_IN_FLIGHT = 2


def mean_of_own_shares(
    context: Context, tensors: Sequence[Tensor], sizes: Sequence[Sizes], cap_mb: float
) -> dict[int, Tensor]:
    """This rank's non-empty shares of the tensors' means over the ranks, by index. The inputs stay as they are."""
    means: dict[int, Tensor] = {}

    def finish(own: dict[int, Tensor], first: Tensor, *others: Tensor) -> None:
        device = next(iter(own.values())).device
        total = first.to(device, torch.promote_types(first.dtype, torch.float32))
        for other in others:
            total += other.to(device)
        lengths = [len(share) for share in own.values()]
        torch._foreach_add_(total.split(lengths), list(own.values()))
        means.update(zip(own, total.div_(context.size).to(first.dtype).split(lengths), strict=True))

    def start(own: dict[int, Tensor], theirs: dict[int, list[Tensor]]) -> Work:
        sends = {peer: context.for_wire(_joined(shares)) for peer, shares in theirs.items() if shares}
        receives = {peer: context.for_wire(_room_for(list(own.values()))) for peer in theirs if own}
        work = Work()
        work.add(context.send_receive(sends, receives), partial(finish, own, *receives.values()) if own else None)
        return work

    _run(start, _buckets(context, tensors, sizes, cap_mb))
    return means


def gather_shares(context: Context, tensors: Sequence[Tensor], sizes: Sequence[Sizes], cap_mb: float) -> None:
    """Overwrite every share of the tensors with its owner's values."""

    def finish(theirs: dict[int, list[Tensor]], receives: dict[int, Tensor]) -> None:
        for peer, received in receives.items():
            if received is not theirs[peer][0]:
                torch._foreach_copy_(theirs[peer], received.split([len(share) for share in theirs[peer]]))

    def start(own: dict[int, Tensor], theirs: dict[int, list[Tensor]]) -> Work:
        sends = dict.fromkeys(theirs, context.for_wire(_joined(list(own.values())))) if own else {}
        receives = {
            peer: context.for_wire(shares[0] if len(shares) == 1 else _room_for(shares))
            for peer, shares in theirs.items()
            if shares
        }
        work = Work()
        work.add(context.send_receive(sends, receives), partial(finish, theirs, receives))
        return work

    _run(start, _buckets(context, tensors, sizes, cap_mb))


def _buckets(context: Context, tensors: Sequence[Tensor], sizes: Sequence[Sizes], cap_mb: float) -> Iterator[tuple]:
    """For each bucket: this rank's shares by index, and the other ranks' shares by rank. None is empty."""
    for bucket in plan_buckets(tensors, cap_mb):
        shares: dict[int, dict[int, Tensor]] = {rank: {} for rank in range(context.size)}
        for index in bucket:
            tensor, start = tensors[index], 0
            for rank, size in enumerate(sizes[index]):
                if size:
                    shares[rank][index] = tensor if size == tensor.numel() else tensor[start : start + size]
                    start += size
        yield shares.pop(context.rank), {rank: list(its.values()) for rank, its in shares.items()}


def _run(start: Callable[..., Work], buckets: Iterator[tuple]) -> None:
    in_flight: deque[Work] = deque()
    for bucket in buckets:
        if len(in_flight) == _BUCKETS_IN_FLIGHT:
            in_flight.popleft().wait()
        in_flight.append(start(*bucket))
    Work(*in_flight).wait()


def _joined(shares: list[Tensor]) -> Tensor:
    return shares[0] if len(shares) == 1 else torch.cat(shares)


def _room_for(shares: list[Tensor]) -> Tensor:
    return shares[0].new_empty(sum(share.numel() for share in shares))
