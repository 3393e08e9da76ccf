"""Deals matrices to the ranks that merge them."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from lightning_diloco.algorithm.rule import Rule
from lightning_diloco.comm.buckets import MB
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import local_reals
from lightning_diloco.replica.placement import LocalParameter

# A parameter's name, and the first row of one of its blocks.
BlockKey = tuple[str, int]


class Block(NamedTuple):
    """Rows of an unsharded parameter that are merged as one matrix. Most parameters are a single block."""

    source: LocalParameter
    rows: range

    @property
    def key(self) -> BlockKey:
        return self.source.name, self.rows.start

    @property
    def columns(self) -> int:
        return math.prod(self.source.parameter.shape[1:])

    @property
    def size(self) -> int:
        return len(self.rows) * self.columns

    @property
    def local_range(self) -> range:
        """Where the block lies in this rank's flat shard of the parameter."""
        shard, first_row = local_reals(self.source.parameter), Shard.of(self.source.parameter).offset[0]
        start, stop = (min(max(row - first_row, 0), len(shard)) for row in (self.rows.start, self.rows.stop))
        row_size = math.prod(shard.shape[1:])
        return range(start * row_size, stop * row_size)


class Assignment(NamedTuple):
    """Where some blocks are merged: in replica `owner`, on their `holder`, as the `turn`-th lot there."""

    # The first name among all that were dealt together, which is the same on every rank that has them.
    kind: str
    turn: int
    owner: int
    holder: int


def blocks_of(parameters: Sequence[LocalParameter], rule: Rule) -> list[Block]:
    return [Block(item, rows) for item in parameters for rows in rule.row_blocks(item.parameter.shape)]


def assign_blocks(
    blocks: Sequence[Block], owners: int, holders: int, bucket_mb: float, first: int
) -> dict[Assignment, list[Block]]:
    """The largest goes first to the lightest rank, from the `first` on. Small ones travel together.

    It goes by the unsharded sizes, so that ranks with different shards of the matrices deal alike.
    """
    places = list(product(range(owners), range(holders)))
    places = places[first % len(places) :] + places[: first % len(places)]
    # Ties go to the lightest holder, because a holder keeps `G` for all owners.
    loads, holder_loads = dict.fromkeys(places, 0), [0] * holders
    block_groups: dict[tuple[int, int], list[list[Block]]] = {place: [] for place in places}
    for block in sorted(blocks, key=lambda block: (-block.size, block.key)):
        place = min(places, key=lambda place: (loads[place], holder_loads[place[1]]))
        loads[place] += block.size
        holder_loads[place[1]] += block.size
        own = block_groups[place]
        if not own or 4 * (block.size + sum(other.size for other in own[-1])) > bucket_mb * MB / owners:
            own.append([])
        own[-1].append(block)
    kind = min((block.source.name for block in blocks), default="")
    return dict(
        sorted(
            (Assignment(kind, turn, *place), block_group)
            for place in places
            for turn, block_group in enumerate(block_groups[place])
        )
    )
