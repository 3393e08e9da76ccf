"""The process groups of a topology."""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch.distributed.device_mesh import DeviceMesh

from lightning_diloco.comm.connections import Connections
from lightning_diloco.comm.context import DEFAULT_TIMEOUT, Context
from lightning_diloco.comm.failures import PeerError
from lightning_diloco.comm.leftovers import destroy_unused, internal
from lightning_diloco.comm.topology import Axis, Topology
from lightning_diloco.comm.world import world

T = TypeVar("T")

MESH_AXES: dict[str, Axis] = {"data_parallel": "data", "tensor_parallel": "tensor"}


class Groups:
    """This rank's contexts. Building it, and each new call to `along`, is collective over the world."""

    def __init__(
        self,
        topology: Topology,
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
        inner_backend: str = "nccl",
        outer_backend: str = "gloo",
    ) -> None:
        self.topology, self.timeout = topology, timeout
        self.rank = world()[0]
        self.position = topology.position(self.rank)
        self._inner_backend, self._outer_backend = inner_backend, outer_backend
        self._built: dict[tuple[object, ...], Context] = {}

        self.world = self.along("replica", "stage", "data", "tensor")
        destroy_unused()
        self.replica = self.along("stage", "data", "tensor")
        self.data = self.along("data")
        self.tensor = self.along("tensor")
        self.pipeline = self.along("stage")
        # The ranks that hold the same tensors in the other replicas.
        self.peers = self.along("replica")
        # One rank for each shard of the data, over all replicas.
        self.all_data = self.along("replica", "data")
        # Kept apart, because a background exchange uses them while the training thread uses the rest.
        self.headers = internal(Context(timeout=timeout, cuda_backend="gloo"))
        self.replica_link = internal(self._build(topology.partition(["stage", "data", "tensor"]), "gloo"))
        self.link = internal(self._build(topology.partition(["replica"]), outer_backend))
        self._links, self._generations = [self.link], itertools.count()

    def connections(self, count: int) -> Connections:
        """To the ranks of `link`. Collective over the world. NCCL opens as many as it sees fit."""
        count = count if self.link.size > 1 and not self.link.carries_cuda else 1
        while len(self._links) < count:
            self._links.append(internal(self._build(self.topology.partition(["replica"]), "gloo")))
        return Connections(self._links[:count], next(self._generations))

    def along(self, *axes: Axis, stages: Sequence[int] | None = None) -> Context:
        """The ranks that differ from this one only along `axes`. Ranks outside `stages` get a rank of -1."""
        sets = self.topology.partition(axes, stages)
        crosses = "replica" in axes and self.topology.replicas > 1
        backend = self._outer_backend if crosses else self._inner_backend
        key = (backend, *sets)
        if key not in self._built:
            self._built[key] = self._build(sets, backend)
        return self._built[key]

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """The data and tensor ranks of this stage. A mesh that made its own groups would not inherit `timeout`."""
        ranks = next(ranks for ranks in self.topology.partition(MESH_AXES.values()) if self.rank in ranks)
        grid = torch.tensor(ranks, device="cpu").view(self.data.size, self.tensor.size)
        groups = [self.data.group, self.tensor.group]
        return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=tuple(MESH_AXES))

    def _build(self, sets: list[tuple[int, ...]], cuda_backend: str) -> Context:
        contexts = [Context(ranks, timeout=self.timeout, cuda_backend=cuda_backend) for ranks in sets]
        return max(contexts, key=lambda context: context.rank)


def gather_or_raise(context: Context, action: Callable[[], T]) -> list[T]:
    """Run `action` on every rank and gather the results. If it fails on any, raise on all."""
    result: T | None = None
    failure: Exception | None = None
    try:
        result = action()
    except PeerError:  # telling the others would only fail again, after another `timeout`
        raise
    except Exception as error:
        failure = error
    # Third-party exceptions often don't survive pickling, so the nearest built-in class travels.
    kind = next(cls for cls in type(failure).__mro__ if cls.__module__ == "builtins")
    outcomes = context.gather_objects((result, None if failure is None else (kind, str(failure))))
    if failure is not None:
        raise failure
    for rank, (_, report) in zip(context.ranks, outcomes, strict=True):
        if report:
            raise report[0](f"{report[1]} (on rank {rank})")
    return [cast(T, result) for result, _ in outcomes]


def run_or_raise(context: Context, action: Callable[[], T]) -> T:
    """Like `gather_or_raise`, but each rank keeps its own result, which may thus be large or unpicklable."""
    own: list[T] = []
    gather_or_raise(context, lambda: own.append(action()))
    return own[0]
