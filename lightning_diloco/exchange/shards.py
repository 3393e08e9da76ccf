"""Merges a matrix whose shards may lie on several ranks of a replica."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.tensors import is_dtensor, local, local_region
from lightning_diloco.outer import brake
from lightning_diloco.outer.dealing import Block
from lightning_diloco.outer.memory import Workspace, fresh_scratch
from lightning_diloco.outer.rule import Rule
from lightning_diloco.replica.placement import LocalParameter

Region = tuple[slice, ...]
# `Rule.merge` with all but the matrix and the scratch memory given. It returns the brake's new state.
Merge = Callable[..., Tensor | None]


class ShardedMatrices:
    def __init__(self, parameters: Sequence[LocalParameter], groups: Groups, rule: Rule, device: torch.device) -> None:
        """Collective over the replica."""
        self._link, self._rule, self._device = groups.replica_link, rule, device
        own = {
            item.name: (item.holders.rank, local_region(item.parameter))
            for item in parameters
            if is_dtensor(item.parameter) and rule.row_blocks(item.parameter.shape) and local(item.parameter).numel()
        }
        by_rank = groups.replica.gather_objects(own)
        # By name: the region of each rank that is the same holder of its shard as this one is.
        self._regions = {
            name: {rank: its[name][1] for rank, its in enumerate(by_rank) if name in its and its[name][0] == holder}
            for name, (holder, _) in own.items()
        }
        self._turns = {name: turn for turn, name in enumerate(sorted(set().union(*by_rank)))}

    def merge(self, block: Block, mean: Tensor, merge: Merge, workspace: Workspace) -> Tensor | None:
        """Call `merge` on the block of which `mean` is this rank's flat part. Ranks that share blocks take turns."""
        regions, link = self._regions_within(block), self._link
        # A GPU's allocator reuses freed memory by itself, and training needs it between syncs. The heap would fragment.
        merge = partial(merge, scratch=workspace.get if self._device.type == "cpu" else fresh_scratch)
        if len(regions) < 2:
            matrix = mean.to(self._device).view(len(block.rows), -1)
            brake_state = merge(matrix)
            mean.copy_(matrix.view(-1))
            return brake_state
        turn = self._turns[block.source.name] + block.rows.start // len(block.rows)
        computer = sorted(regions)[turn % len(regions)]
        if computer == link.rank:
            return self._merge_for_all(block, regions, mean, merge)
        shard = mean.cpu()
        link.send_receive({computer: shard}, {}).wait()
        link.send_receive({}, {computer: shard}).wait()
        mean.copy_(shard)
        if not self._rule.has_brake:
            return None
        brake_state = brake.initial_state(mean.dtype)
        link.send_receive({}, {computer: brake_state}).wait()
        return brake_state

    def _merge_for_all(self, block: Block, regions: dict[int, Region], mean: Tensor, merge: Merge) -> Tensor | None:
        link = self._link
        whole = mean.new_empty((len(block.rows), *block.source.parameter.shape[1:]), device=self._device)
        parts = {rank: whole[region] for rank, region in regions.items()}
        others = {rank: mean.new_empty(part.shape, device="cpu") for rank, part in parts.items() if rank != link.rank}
        link.send_receive({}, others).wait()
        for rank, values in (others | {link.rank: mean}).items():
            parts[rank].copy_(values.view(parts[rank].shape))
        brake_state = merge(whole.view(len(whole), -1))
        link.send_receive({rank: values.copy_(parts[rank]) for rank, values in others.items()}, {}).wait()
        if brake_state is not None:
            link.send_receive(dict.fromkeys(others, brake_state.cpu()), {}).wait()
        mean.copy_(parts[link.rank].reshape(-1))
        return brake_state

    def _regions_within(self, block: Block) -> dict[int, Region]:
        """By rank, its part of the block. Ranks that hold none of its rows are left out."""
        found, first = {}, block.rows.start
        for rank, (rows, *rest) in self._regions.get(block.source.name, {}).items():
            start, stop = max(rows.start, first), min(rows.stop, block.rows.stop)
            if start < stop:
                found[rank] = (slice(start - first, stop - first), *rest)
        return found
