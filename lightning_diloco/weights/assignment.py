"""Assigns matrices to the ranks that merge them."""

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
        shard = local_reals(self.source.parameter)
        first_row = Shard.of(self.source.parameter).offset[0]
        start, stop = (min(max(row - first_row, 0), len(shard)) for row in (self.rows.start, self.rows.stop))
        row_size = math.prod(shard.shape[1:])
        return range(start * row_size, stop * row_size)


class Assignment(NamedTuple):
    """Where a group of blocks is merged: in replica `owner`, on holder `holder`, as that rank's group number `turn`."""

    # Identifies the blocks that were assigned together, by their first name. It is the same on all ranks with them.
    kind: str
    turn: int
    owner: int
    holder: int


def blocks_of(parameters: Sequence[LocalParameter], rule: Rule) -> list[Block]:
    return [Block(item, rows) for item in parameters for rows in rule.row_blocks(item.parameter.shape)]


def assign_blocks(
    blocks: Sequence[Block], owners: int, holders: int, bucket_mb: float, first: int
) -> dict[Assignment, list[Block]]:
    """Assign the blocks, largest first, to the least loaded rank, and group small blocks to travel together.

    The search for that rank starts at number `first`.
    Loads count unsharded sizes, so that ranks with different shards of the matrices reach the same result.
    """
    ranks = list(product(range(owners), range(holders)))
    ranks = ranks[first % len(ranks) :] + ranks[: first % len(ranks)]
    # Ties go to the lightest holder, because a holder keeps `G` for all owners.
    loads = dict.fromkeys(ranks, 0)
    holder_loads = [0] * holders
    block_groups: dict[tuple[int, int], list[list[Block]]] = {rank: [] for rank in ranks}
    for block in sorted(blocks, key=lambda block: (-block.size, block.key)):
        rank = min(ranks, key=lambda rank: (loads[rank], holder_loads[rank[1]]))
        loads[rank] += block.size
        holder_loads[rank[1]] += block.size
        rank_groups = block_groups[rank]
        if not rank_groups or 4 * (block.size + sum(other.size for other in rank_groups[-1])) > bucket_mb * MB / owners:
            rank_groups.append([])
        rank_groups[-1].append(block)
    kind = min((block.source.name for block in blocks), default="")
    assigned = [
        (Assignment(kind, turn, *rank), block_group)
        for rank in ranks
        for turn, block_group in enumerate(block_groups[rank])
    ]
    return dict(sorted(assigned))
