"""Builds and closes the process groups of a topology."""

import gc
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch.distributed.device_mesh import DeviceMesh

from lightning_diloco.comm import peer_watchdog
from lightning_diloco.comm.connections import Connections, connect_again
from lightning_diloco.comm.context import DEFAULT_TIMEOUT, Context, RankSet
from lightning_diloco.comm.mailbox import Tag
from lightning_diloco.comm.peer_waits import PeerError
from lightning_diloco.comm.topology import Axis, Topology
from lightning_diloco.comm.two_levels import TwoLevels
from lightning_diloco.comm.world import is_same_everywhere, new_store, world

T = TypeVar("T")


MESH_AXES: dict[str, Axis] = {"data_parallel": "data", "tensor_parallel": "tensor"}


# The `Groups` that may be dropped without `close`: a weak reference, all its contexts, and its replica's context.
_unclosed: list[tuple["weakref.ref[Groups]", list[Context], Context]] = []


class Groups:
    """This rank's contexts, one for each set of ranks that it communicates with.

    The constructor is collective over the world, and so is each call to `along` that needs a new context.
    If the ranks' `fingerprint` differs, `explain` first gets a context of all ranks. It must raise if their layouts do.
    """

    def __init__(
        self,
        topology: Topology,
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
        inner_backend: str = "nccl",
        outer_backend: str = "gloo",
        fingerprint: int,
        explain: Callable[[Context], None],
    ) -> None:
        self.topology = topology
        self.timeout = timeout
        self.rank = world()[0]
        self.position = topology.position(self.rank)
        self.is_open = True
        self.store = new_store()
        # Numbers the `fit` calls that use these groups, so that they can keep their keys in the store apart.
        self.fits = itertools.count()
        self._inner_backend = inner_backend
        self._outer_backend = outer_backend
        self._built: dict[tuple[object, ...], Context] = {}
        # All contexts, in the order in which they were built.
        # This includes the contexts of other ranks, because in `open` every rank must build every group.
        self._contexts: list[Context] = []
        try:
            if not is_same_everywhere(fingerprint, self.store, timeout):
                explain(self._build([tuple(range(world()[1]))], "gloo"))
            self._build_contexts()
        except BaseException:
            self.close(has_failed=True)
            raise
        _close_dropped()
        _unclosed.append((weakref.ref(self), self._contexts, self.replica))

    def _build_contexts(self) -> None:
        topology = self.topology
        # Only syncs use `headers`, `replica_link` and `link`, because a sync may run beside the training thread.
        self.replica_link = self._build(topology.partition(["stage", "data", "tensor"]), "gloo")
        self.link = self._build(topology.partition(["replica"]), self._outer_backend)
        self.headers = TwoLevels(self.replica_link, self.link, Tag.HEADERS)
        self._links = [self.link]
        self._generations = itertools.count()

        self.replica = self.along("stage", "data", "tensor")
        self.data = self.along("data")
        self.tensor = self.along("tensor")
        self.pipeline = self.along("stage")
        # The ranks that hold the same tensors in the other replicas.
        self.peers = self.along("replica")
        self.world = TwoLevels(self.replica, self.peers, Tag.WORLD)
        # One rank for each shard of the data, over all replicas.
        self.all_data = TwoLevels(self.data, self.peers, Tag.ALL_DATA)

    def close(self, *, has_failed: bool = False, keep: Collection[object] = ()) -> None:
        """Free all process groups except those in `keep`, which the model still uses. Not collective."""
        self.is_open = False
        for context in self._contexts:
            context.close(has_failed=has_failed, keeps_group=context.group in keep)
        peer_watchdog.stop()

    def open(self) -> None:
        """Connect again after `close`. The contexts stay the same objects. Collective over the world."""
        if not self.is_open:
            self.is_open = True
            # Further connections serve only syncs, and are made again when a run asks for them.
            self._contexts[:] = [context for context in self._contexts if context not in self._links[1:]]
            self._links = [self.link]
            for context in self._contexts:
                context.open()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep the groups open inside this block, for a collective after the run has ended, such as a last save."""
        if self.is_open:
            yield
            return
        has_failed = True
        try:
            self.open()
            yield
            has_failed = False
        finally:
            self.close(has_failed=has_failed)

    def connections(self, count: int) -> Connections:
        """Return `count` connections to each rank of `link`. Collective over those ranks.

        Under NCCL, `count` is ignored, because NCCL chooses its own number of connections.
        """
        count = count if self.link.size > 1 and not self.link.carries_cuda else 1
        if count > len(self._links):
            further = connect_again(self.link, range(len(self._links), count))
            self._links += further
            self._contexts += further
        return Connections(self._links[:count], next(self._generations))

    def along(self, *axes: Axis, stages: Sequence[int] | None = None) -> Context:
        """Return the context of the ranks that differ from this rank only along `axes`.

        On a rank outside `stages`, the context's `rank` is -1.
        """
        sets = self.topology.partition(axes, stages)
        crosses_replicas = "replica" in axes and self.topology.replicas > 1
        backend = self._outer_backend if crosses_replicas else self._inner_backend
        key = (backend, *sets)
        if key not in self._built:
            self._built[key] = self._build(sets, backend)
        return self._built[key]

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """Return a mesh of this stage's data and tensor ranks.

        The mesh reuses the existing groups, because groups that it built itself would not inherit `timeout`.
        """
        ranks = next(ranks for ranks in self.topology.partition(MESH_AXES.values()) if self.rank in ranks)
        grid = torch.tensor(ranks, device="cpu").view(self.data.size, self.tensor.size)
        groups = [self.data.group, self.tensor.group]
        return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=tuple(MESH_AXES))

    def _build(self, sets: list[tuple[int, ...]], cuda_backend: str) -> Context:
        """Build a context for each set of ranks. Return the context that contains this rank, if there is one."""
        for ranks in sets:
            self._contexts.append(Context(ranks, timeout=self.timeout, cuda_backend=cuda_backend))
        return max(self._contexts[-len(sets) :], key=lambda context: context.rank)


def _close_dropped() -> None:
    """Close the process groups of every `Groups` that was garbage-collected without `close`.

    A manual loop may keep stepping after `finish`, so its groups are freed only when it is gone and a new run begins.
    The replica's context stays open, because the user may still hold it.
    NCCL groups stay open too, because closing them is collective.
    """
    if any(replica.group is not None for _, _, replica in _unclosed):
        gc.collect()  # a loop is full of reference cycles
    dropped = [entry for entry in _unclosed if entry[0]() is None]
    _unclosed[:] = [entry for entry in _unclosed if entry[0]() is not None]
    for _, contexts, replica in dropped:
        for context in contexts:
            if context is not replica and not context.carries_cuda:
                context.close()


def gather_or_raise(context: RankSet, action: Callable[[], T]) -> list[T]:
    """Run `action` on every rank and gather the results. If it fails on any rank, raise on all ranks."""
    result: T | None = None
    failure: Exception | None = None
    try:
        result = action()
    except PeerError:  # telling the others would only fail again, after another `timeout`
        raise
    except Exception as error:
        failure = error
    # Third-party exceptions often can't be pickled, so the nearest built-in class is sent instead.
    # The subclasses of UnicodeError can't be built from a message alone.
    kind = next(
        cls for cls in type(failure).__mro__ if cls.__module__ == "builtins" and UnicodeError not in cls.__bases__
    )
    outcomes = context.gather_objects((result, None if failure is None else (kind, str(failure))))
    if failure is not None:
        raise failure
    for rank, (_, report) in zip(context.ranks, outcomes, strict=True):
        if report:
            raise report[0](f"{report[1]} (on rank {rank})")
    return [cast(T, result) for result, _ in outcomes]


def run_or_raise(context: RankSet, action: Callable[[], T]) -> T:
    """Like `gather_or_raise`, but return only this rank's result, which may therefore be large or unpicklable."""
    own: list[T] = []
    gather_or_raise(context, lambda: own.append(action()))
    return own[0]
