"""Digests of tensors that don't depend on how the tensors are split over ranks."""

from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from lightning_diloco.store.protocol.ranks import SingleRank

K = TypeVar("K", bound=Hashable)
_INTEGERS = {1: torch.int8, 2: torch.int16}
ZEROS = "0:0"


def digests_of(parts: Iterable[tuple[K, Tensor]], ranks: SingleRank) -> dict[K, str]:
    """Return a digest for each key, over all ranks' parts. Collective.

    A digest has two sums: of the values' bits read as integers, and of the squares of those integers.
    """
    totals: dict[K, tuple[int, int]] = {}
    own_totals = _add_sums(((key, sums) for key, part in parts for sums in _sums_by_tile(part)), {})
    for rank_totals in ranks.gather(own_totals):
        totals = _add_sums(rank_totals.items(), totals)
    return {key: f"{plain:x}:{squares:x}" for key, (plain, squares) in totals.items()}


def _sums_by_tile(part: Tensor) -> Iterator[list[int]]:
    """Yield the two sums for each tile of a tensor.

    They are Python numbers, because small tensors that outlive a tile's scratch memory keep the heap from reusing it.
    """
    bits = part.contiguous().view(-1).view(_INTEGERS.get(part.itemsize, torch.int32))
    for tile in bits.split(2**17 if bits.is_cpu else 2**23):
        wide = tile.to(torch.int32)
        yield torch.stack([wide.sum(dtype=torch.int32), (wide * wide).sum(dtype=torch.int32)]).tolist()


def _add_sums(items: Iterable[tuple[K, Iterable[int]]], totals: dict[K, tuple[int, int]]) -> dict[K, tuple[int, int]]:
    for key, (plain, squares) in items:
        before = totals.get(key, (0, 0))
        totals[key] = (before[0] + plain) % 2**32, (before[1] + squares) % 2**32
    return totals
