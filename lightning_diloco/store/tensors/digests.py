"""Digests of tensors that don't depend on how the tensors are split over ranks."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_diloco.comm.parts import Shard
from lightning_diloco.store.protocol.ranks import SingleRank

K = TypeVar("K", bound=Hashable)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TILE = 2**17


class Part(NamedTuple):
    """The flat `values` of `shard` from position `start` on, in a tensor of `shape`."""

    values: Tensor
    shard: Shard
    start: int
    shape: Sequence[int]

    @staticmethod
    def whole(tensor: Tensor) -> "Part":
        values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
        return Part(values, Shard.whole(values.shape), 0, values.shape)


class Digest(NamedTuple):
    """A kind of digest: a sum over a tensor's parts, and the way to write its total."""

    sum_of: Callable[[Part], int]
    text_of: Callable[[int], str]

    def of(self, parts: Iterable[tuple[K, Part]], ranks: SingleRank) -> dict[K, str]:
        """Return a digest for each key, over all ranks' parts. Collective."""
        totals: Counter[K] = Counter()
        for own in ranks.gather([(key, self.sum_of(part)) for key, part in parts]):
            for key, value in own:
                totals[key] += value
        return {key: self.text_of(total) for key, total in totals.items()}


def _weighted_sum(part: Part) -> int:
    """Sum the values' bits, each times an odd 64-bit number that is fixed by its position in the whole tensor.

    That number is a product of two hashes, of the position's tile and of its place in the tile.
    So a contiguous part takes one inner product for each tile.
    """
    device = part.values.device
    count = len(part.values)
    total = torch.zeros((), dtype=torch.int64, device=device)
    done = 0
    while done < count:
        where = part.shard.positions(part.start + done, part.start + min(count, done + _TILE), part.shape)
        if isinstance(where, slice):
            tile, place = divmod(where.start, _TILE)
            factors = _factors_in_tile(device)[place : place + where.stop - where.start]
            total += (_bits(part.values[done : done + len(factors)]) * factors).sum() * _factor_of_tile(tile)
        else:
            positions = where.to(device)
            factors = _factors_in_tile(device)[positions % _TILE] * _hashed(_TILE + positions // _TILE)
            total += (_bits(part.values[done : done + len(factors)]) * factors).sum()
        done += len(factors)
    return int(total)


DIGEST = Digest(_weighted_sum, lambda total: f"{total % 2**64:x}")


def _bits(values: Tensor) -> Tensor:
    bits = values.contiguous().view(_INTEGERS[values.itemsize]).to(torch.int64)
    # Two flips of a 64-bit value's sign would cancel, unless they also reach the lower bits.
    return bits ^ ((bits >> 32) & 0xFFFFFFFF) if values.itemsize == 8 else bits


@cache
def _factors_in_tile(device: torch.device) -> Tensor:
    return _hashed(torch.arange(_TILE, device=device))


@cache
def _factor_of_tile(tile: int) -> int:
    return int(_hashed(torch.tensor(_TILE + tile, device="cpu")))


def _hashed(numbers: Tensor) -> Tensor:
    """Map integers to odd, pseudo-random 64-bit integers. Stored digests depend on this function."""
    mixed = numbers + 1
    for _ in range(3):
        mixed = mixed * 0x5851F42D4C957F2D
        mixed = mixed ^ ((mixed >> 32) & 0xFFFFFFFF)
    return mixed | 1
