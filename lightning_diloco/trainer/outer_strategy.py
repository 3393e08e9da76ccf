"""The part of the strategy that knows of the other replicas. The parts that drive, save and resume a run share it."""

from contextlib import ExitStack
from typing import Any, TypeVar

from typing_extensions import override

from lightning_diloco.outer.engine import Engine
from lightning_diloco.outer.header import Flag
from lightning_diloco.outer.settings import Settings
from lightning_diloco.outer.store import StoreExchange
from lightning_diloco.trainer.replica_strategy import ReplicaStrategy

T = TypeVar("T")


class OuterStrategy(ReplicaStrategy):
    settings: Settings
    exchange: StoreExchange | None
    # Undoes the changes to Lightning's objects when the entry point returns.
    patches: ExitStack
    # Exists from the start of training, and outlives `fit` so that its state can still be saved.
    engine: Engine | None = None
    # The flags of the syncs that the latest batch applied.
    agreed = Flag.NONE
    # During validation and after `fit`: the random state that training will go on from.
    training_rng: dict[str, Any] | None = None

    @property
    def replica(self) -> int:
        return self.exchange.replica if self.exchange else self.topology.position(self.global_rank).replica

    @property
    def num_replicas(self) -> int:
        return self.exchange.replicas if self.exchange else self.topology.replicas

    @property
    @override
    def job_is_one_replica(self) -> bool:
        return self.exchange is not None

    @property
    def data_shard(self) -> tuple[int, int]:
        """(index, count) that an iterable dataset or a hand-made sampler must shard by."""
        index, count = self.topology.data_shard(self.global_rank)
        trainer = self.lightning_module and self.lightning_module.trainer
        # Nothing is reduced across sites, so each evaluates all of the data.
        if not self.exchange or (trainer and (trainer.evaluating or trainer.sanity_checking or trainer.predicting)):
            return index, count
        # By site first, so that the shards are disjoint however many data ranks each site has.
        return self.replica + index * self.num_replicas, count * self.num_replicas

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        index, count = self.data_shard
        return {"rank": index, "num_replicas": count}

    @override
    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | self.settings.summary()

    def meet(self, occasion: str) -> None:
        """During training, make sure that all ranks are here before they enter a collective of the world."""
        if self.engine is not None and not self.engine.finished:
            self.engine.meet(occasion)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._groups is not None:
            self.meet("a barrier")
            self.groups.world.barrier().wait()

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._groups is None:
            return obj
        self.meet("a broadcast")
        return self.groups.world.broadcast_object(obj, src)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._groups is None:
            return decision
        self.meet("a joint decision")
        votes = self.groups.world.gather_objects(bool(decision))
        return False not in votes if all else True in votes
