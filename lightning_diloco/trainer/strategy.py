"""The strategy that users name."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_diloco.comm.groups import together
from lightning_diloco.comm.placement import align, persistent_buffers
from lightning_diloco.outer.agreement import require_same
from lightning_diloco.outer.engine import Engine
from lightning_diloco.outer.header import Flag
from lightning_diloco.outer.settings import OptimizerCallable, Settings
from lightning_diloco.trainer import checks, internals
from lightning_diloco.trainer.callback import DiLoCoCallback
from lightning_diloco.trainer.replica_strategy import ReplicaStrategy
from lightning_diloco.trainer.stock_callbacks import of_kind

T = TypeVar("T")


class DiLoCoStrategy(ReplicaStrategy):
    """Trains replicas that take local steps in silence and meet once a round for one outer step.

    Args:
        sync_every: Steps in a round.
        outer_lr: Learning rate of the outer step.
        outer_momentum: Its Nesterov momentum.
        momentum_warmup_steps: Steps over which that momentum rises from 0. With 0 the rule is the DiLoCo paper's.
        outer_optimizer: Builds an element-wise optimizer to use in place of the three options above.
        ranks_per_replica: "auto" makes each node a replica, or on a single node the smallest replicas that fit.
        outer_backend: "gloo", or "nccl" for blocking syncs on a fast fabric.
        outer_bucket_mb: Size of the pieces in which the model is exchanged.
        offload: Keep the outer state in host memory.
        compression: "bf16", "int8" or "int4".
        fragments: Parts of the model that are synced at staggered steps, each once a round.
        overlap_steps: Steps for which training goes on while a fragment is exchanged.
    """

    strategy_name = "diloco"

    def __init__(
        self,
        *,
        sync_every: int = 30,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        momentum_warmup_steps: int = 1000,
        outer_optimizer: OptimizerCallable | None = None,
        ranks_per_replica: int | Literal["auto"] = "auto",
        outer_backend: Literal["gloo", "nccl"] = "gloo",
        outer_bucket_mb: float = 4,
        offload: bool = False,
        compression: Literal["bf16", "int8", "int4"] | None = None,
        fragments: int = 1,
        overlap_steps: int = 0,
        exchange: Any = None,
        **kwargs: Any,
    ) -> None:
        self.settings = Settings(
            sync_every=sync_every,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            momentum_warmup_steps=momentum_warmup_steps,
            outer_optimizer=outer_optimizer,
            outer_backend=outer_backend,
            outer_bucket_mb=outer_bucket_mb,
            offload=offload,
            compression=compression,
            fragments=fragments,
            overlap_steps=overlap_steps,
        )
        super().__init__(ranks_per_replica=ranks_per_replica, outer_backend=outer_backend, **kwargs)
        self.exchange = exchange
        # Exists from the start of training, and outlives `fit` so that its state can still be saved.
        self.engine: Engine | None = None
        # Undoes the changes to Lightning's objects when the entry point returns.
        self.patches = ExitStack()
        # The flags of the syncs that the latest batch applied.
        self.agreed = Flag.NONE
        # During validation: the random state that training will go on from.
        self.training_rng: dict[str, Any] | None = None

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
        # By site first, so that the shards are disjoint however many data ranks each site has.
        return (
            (self.replica + index * self.num_replicas, count * self.num_replicas) if self.exchange else (index, count)
        )

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        index, count = self.data_shard
        return {"rank": index, "num_replicas": count}

    @override
    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | self.settings.summary()

    @override
    @contextmanager
    def around_entry_point(self, trainer: Trainer) -> Iterator[None]:
        with self.patches:
            if trainer.state.fn == TrainerFn.FITTING:
                self.engine = None
                self.patches.enter_context(internals.without_sigterm_broadcast(trainer))
                self.patches.callback(setattr, self, "in_epoch", False)
            yield

    @override
    def around_spawning(self, forward_signal: Callable[[int], None]) -> AbstractContextManager[object]:
        return nullcontext()

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        trainer: Any = self.module.trainer
        driver = [*of_kind(trainer, DiLoCoCallback), DiLoCoCallback()][0]
        # First, so that every other callback sees a batch's end after its sync.
        trainer.callbacks = [driver, *(other for other in trainer.callbacks if not isinstance(other, DiLoCoCallback))]
        if trainer.state.fn == TrainerFn.FITTING:
            together(self.groups.world, lambda: checks.check_trainer(trainer))
            require_same("Trainer options", checks.describe_trainer(trainer), self.groups.world)

    @override
    def prepare_weights(self, trainer: Trainer) -> None:
        align(self.placed, list(persistent_buffers(self.module).values()), self.groups)

    @override
    def on_train_start(self) -> None:
        build = self.exchange.build_engine if self.exchange else Engine
        self.engine = build(self.module, self.optimizers, self.placed, self.groups, self.settings)
        self.patches.callback(self.engine.close)
        of_kind(self.module.trainer, DiLoCoCallback)[0].begin(self, self.engine)

    def own_flags(self) -> Flag:
        """What this rank asks of the others at the next sync."""
        return Flag.NONE

    def after_batch(self) -> None:
        """Act on the agreed flags, once all of a batch's hooks have run."""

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

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"engine": None, "patches": ExitStack()}


StrategyRegistry.register("diloco", DiLoCoStrategy, description="DiLoCo: local steps, rare syncs", override=True)
