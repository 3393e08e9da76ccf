"""Describes how a job's ranks form replicas, and refuses combinations that can't work."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from lightning_diloco.comm.topology import Topology, check_count
from lightning_diloco.replica.pipeline.runner import Pipeline
from lightning_diloco.replica.zero1 import ZeRO1

SHARDED = "a pipeline, tensor parallelism or FSDP2"
# The oldest torch that the sharding tests pass on.
# In 2.8, for example, FSDP2 gives wrong gradients over Gloo, and pipeline stages can't pass integers.
_TORCH_FOR_SHARDING = "2.13"


@dataclass(frozen=True, kw_only=True)
class Layout:
    ranks_per_replica: int | Literal["auto"] = "auto"
    zero1: ZeRO1 | None = None
    tensor_parallel_size: int = 1
    pipeline: Pipeline | None = None
    # DDP's option. Without it, every buffer stays its rank's own.
    broadcast_buffers: bool = True
    # The site's number and the count of sites, if each replica is a separate job.
    # A site may have been given neither. It takes a number when its ranks connect.
    site: tuple[int | None, int | None] | None = None

    def __post_init__(self) -> None:
        if self.ranks_per_replica != "auto":
            check_count("ranks_per_replica", self.ranks_per_replica)
        check_count("tensor_parallel_size", self.tensor_parallel_size)
        for name, value, kind in (("zero1", self.zero1, ZeRO1), ("pipeline", self.pipeline, Pipeline)):
            if value is not None and not isinstance(value, kind):
                raise TypeError(
                    f"`{name}` must be a `lightning_diloco.{kind.__name__}(...)` or None, but is {value!r}."
                )

    @property
    def stages(self) -> int:
        return self.pipeline.stages if self.pipeline else 1

    @property
    def model_parallel_size(self) -> int:
        return self.stages * self.tensor_parallel_size

    def topology(self, nodes: int, ranks_per_node: int) -> Topology:
        world_size = nodes * ranks_per_node
        size = self.ranks_per_replica
        if size == "auto":
            if self.site:
                size = world_size
            elif nodes > 1:
                size = ranks_per_node
            else:
                size = self.model_parallel_size
        topology = Topology(
            world_size=world_size, ranks_per_replica=size, stages=self.stages, tensor_size=self.tensor_parallel_size
        )
        if self.site and topology.replicas > 1:
            raise ValueError(
                f"Under `StoreExchange` the whole job is one replica, but `ranks_per_replica` is "
                f'{size} of {world_size} ranks. Leave it at "auto".'
            )
        return topology

    def replica_of(self, rank: int, topology: Topology) -> tuple[int, int]:
        """Return the number of the rank's replica and the count of replicas, over all jobs."""
        if self.site is None:
            return topology.position(rank).replica, topology.replicas
        number, count = self.site
        if number is None:
            raise RuntimeError("This site takes its number when its ranks connect. Ask from `setup` or a later hook.")
        return number, count or number + 1

    def with_number(self, number: int) -> "Layout":
        return replace(self, site=(number, self.site and self.site[1]))

    def training_shard(self, rank: int, topology: Topology) -> tuple[int, int]:
        """Return (index, count) of the training data that `rank` reads.

        The data is split by site first, so that the shards are disjoint however many data ranks each site has.
        Without a count of sites there is no fixed split. The sites then get their data dealt, or take turns.
        """
        index, count = topology.data_shard(rank)
        site, sites = self.replica_of(rank, topology) if self.site and self.site[1] else (0, 1)
        return site + index * sites, count * sites

    def own_folder(self, dirpath: str) -> str:
        """Return this site's subfolder of `dirpath`, or `dirpath` itself if the job is not a site.

        All sites run the same script, and must not overwrite each other's checkpoints.
        """
        if self.site is None:
            return dirpath
        subfolder = f"/replica-{self.site[0] or 0}"
        return dirpath.rstrip("/").removesuffix(subfolder) + subfolder

    def summary(self) -> dict[str, Any]:
        """Return the options that all ranks must agree on before they build their groups."""
        return {name: repr(value) for name, value in vars(self).items() if name != "site"}

    def check_model(self, uses_fsdp: bool) -> None:
        if (self.pipeline or uses_fsdp) and torch.__version__ < _TORCH_FOR_SHARDING:
            raise ValueError(
                f"A pipeline or FSDP2 needs torch {_TORCH_FOR_SHARDING} or later, and this is {torch.__version__}. "
                "Upgrade torch, or use `zero1` or tensor parallelism."
            )
        if uses_fsdp and self.zero1:
            raise ValueError(
                "ZeRO-1 can't go on top of FSDP2, which already shards the optimizer's state. Remove `zero1`."
            )
