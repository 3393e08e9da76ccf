"""Applies the merge to a matrix whose shards may lie on several ranks of a replica."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.tensors import is_dtensor, local, local_region
from lightning_diloco.outer.merge import Merge
from lightning_diloco.replica.placement import LocalParameter


class ShardedMatrices:
    def __init__(
        self, parameters: Sequence[LocalParameter], groups: Groups, merge: Merge, device: torch.device
    ) -> None:
        """Collective over the replica."""
        self._link, self._merge, self._device = groups.replica_link, merge, device
        own = {
            item.name: (item.holders.rank, local_region(item.parameter))
            for item in parameters
            if is_dtensor(item.parameter) and merge.transforms(item.parameter.shape) and local(item.parameter).numel()
        }
        by_rank = groups.replica.gather_objects(own)
        # By name: the region of each rank that is the same holder of its shard as this one is.
        self._regions = {
            name: {rank: its[name][1] for rank, its in enumerate(by_rank) if name in its and its[name][0] == holder}
            for name, (holder, _) in own.items()
        }
        self._turns = {name: turn for turn, name in enumerate(sorted(set().union(*by_rank)))}

    def transform(self, item: LocalParameter, mean: Tensor) -> None:
        """Replace this rank's flat shard of a mean. The shards' ranks take turns to compute, one matrix at a time."""
        regions, link, rows = self._regions.get(item.name, {}), self._link, item.parameter.shape[0]
        if len(regions) < 2:
            mean.copy_(self._merge.transform(mean.to(self._device).view(rows, -1)).reshape(-1))
            return
        computer, shard = sorted(regions)[self._turns[item.name] % len(regions)], mean.cpu()
        if computer != link.rank:
            link.send_receive({computer: shard}, {}).wait()
            link.send_receive({}, {computer: shard}).wait()
            mean.copy_(shard)
            return
        whole = mean.new_empty(item.parameter.shape, device=self._device)
        others = {rank: shard.new_empty(whole[region].shape) for rank, region in regions.items() if rank != link.rank}
        link.send_receive({}, others).wait()
        for rank, values in (others | {link.rank: mean}).items():
            whole[regions[rank]] = values.view(whole[regions[rank]].shape)
        whole = self._merge.transform(whole.view(rows, -1)).reshape(whole.shape)
        link.send_receive({rank: values.copy_(whole[regions[rank]]) for rank, values in others.items()}, {}).wait()
        mean.copy_(whole[regions[link.rank]].reshape(-1))
