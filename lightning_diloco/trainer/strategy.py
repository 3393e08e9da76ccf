"""The strategy that users name."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_diloco.checkpoint import pickles
from lightning_diloco.checkpoint.storage import split_url
from lightning_diloco.checkpoint.weights import read_main
from lightning_diloco.comm.groups import together
from lightning_diloco.comm.placement import align, persistent_buffers
from lightning_diloco.outer.agreement import require_same
from lightning_diloco.outer.header import Flag
from lightning_diloco.outer.settings import OptimizerCallable, Settings
from lightning_diloco.outer.store import StoreExchange
from lightning_diloco.replica.pipeline import Pipeline
from lightning_diloco.replica.zero1 import ZeRO1
from lightning_diloco.trainer import checks, internals_resume, rng, signals
from lightning_diloco.trainer.callback import DiLoCoCallback
from lightning_diloco.trainer.folders import Folders
from lightning_diloco.trainer.outer_strategy import OuterStrategy
from lightning_diloco.trainer.resuming import Source, open_source
from lightning_diloco.trainer.run import Run
from lightning_diloco.trainer.saving import Saver
from lightning_diloco.trainer.stock_callbacks import of_kind


class DiLoCoStrategy(OuterStrategy):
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
        zero1: Splits the inner optimizer's state over a replica's data ranks.
        tensor_parallel_size: Size of the "tensor_parallel" dimension of `self.device_mesh`.
        pipeline: Splits the model into the stages that `configure_pipeline` returns.
        exchange: Makes this job one replica of a run that meets in a bucket.
    """

    strategy_name = "diloco"
    _run: Run
    _folders: Folders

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
        outer_bucket_mb: float = 8,
        offload: bool = False,
        compression: Literal["bf16", "int8", "int4"] | None = None,
        fragments: int = 1,
        overlap_steps: int = 0,
        zero1: ZeRO1 | None = None,
        tensor_parallel_size: int = 1,
        pipeline: Pipeline | None = None,
        exchange: StoreExchange | None = None,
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
        super().__init__(
            ranks_per_replica=ranks_per_replica,
            outer_backend=outer_backend,
            zero1=zero1,
            tensor_parallel_size=tensor_parallel_size,
            pipeline=pipeline,
            **kwargs,
        )
        if exchange is not None and not isinstance(exchange, StoreExchange):
            raise TypeError(f"`exchange` must be a `lightning_diloco.StoreExchange(...)` or None, but is {exchange!r}.")
        self.exchange, self.patches, self.saver = exchange, ExitStack(), Saver(self)
        # The checkpoint that is being loaded.
        self._source: Source | None = None

    @override
    @contextmanager
    def around_entry_point(self, trainer: Trainer) -> Iterator[None]:
        with self.patches:
            self.patches.enter_context(internals_resume.resolving_paths(trainer, self._open_checkpoint))
            if fitting := trainer.state.fn == TrainerFn.FITTING:
                self.engine, self.training_rng, self.agreed, self.saver = None, None, Flag.NONE, Saver(self)
            self._folders = Folders(self, trainer, self.saver)
            if fitting:
                self._run = Run(self, trainer, self.saver, self._folders)
                training = internals_resume.around_training(trainer, lambda: self._run.training(self._source))
                self.patches.enter_context(training)
            try:
                yield
            finally:
                self.in_epoch, self._source = False, None
                self.saver.abandon()

    @override
    def around_spawning(self, forward_signal: Callable[[int], None]) -> AbstractContextManager[object]:
        return signals.handling([signal.SIGTERM, signal.SIGUSR1], forward_signal)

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
        self._folders.open()

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if self.module.trainer.state.fn == TrainerFn.FITTING:
            signals.shield_workers(dataloader)
        return dataloader

    @override
    def prepare_weights(self, trainer: Trainer) -> None:
        if (source := self._source) is not None:
            together(self.groups.world, lambda: source.load_weights(self.module.strict_loading))
        align(self.placed, list(persistent_buffers(self.module).values()), self.groups)
        if trainer.state.fn == TrainerFn.FITTING:
            self._run.requires_grad_at_setup = {item.name: item.parameter.requires_grad for item in self.placed}

    @override
    def on_train_start(self) -> None:
        engine = self._run.start_engine(self._source)
        of_kind(self.module.trainer, DiLoCoCallback)[0].begin(self, self._run, engine)
        self._run.begin(engine, self._source)
        self._source = None

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._run.steps_at_batch_start = self.engine.steps if self.engine else -1

    @override
    def on_train_end(self) -> None:
        self.saver.wait()
        self.training_rng = rng.capture(self.root_device)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.meet("a save")
        if self.engine is None or self.engine.finished or self.is_sharded:
            return super().lightning_module_state_dict()
        return self.engine.weights.state_dict()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._groups is not None:
            self.saver.save(checkpoint, os.fspath(filepath), storage_options, lambda: self._run.progress())
            return
        if self.spawns:
            rank_zero_warn(
                "The ranks were spawned and have exited, so this checkpoint holds only the weights that they handed "
                "back. To resume a run, save inside `fit` with DiLoCoCheckpoint."
            )
        folder, name = split_url(filepath, storage_options)
        folder.write(name, pickles.dumps(checkpoint))

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self.saver.remove(os.fspath(filepath))

    def _open_checkpoint(self, path: str | None, weights_only: bool | None) -> str | None:
        found = self._folders.resolve(path)
        if found is None:
            return None
        self.engine = None

        def read() -> None:
            self._source = open_source(self, found, trusted=weights_only is False)

        together(self.groups.world, read)
        self.saver.resumed_url, self.saver.resumed = found.url, found.manifest
        return found.url

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if self._source is not None and self._source.url == checkpoint_path:
            return self._source.checkpoint
        return read_main(*self.saver.folder(os.fspath(checkpoint_path)), trusted=weights_only is False)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # A source waits for `prepare_weights`, when the parameters have their place and dtype.
        if self._source is None:
            super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._source is not None
        together(self.groups.world, self._source.load_optimizers)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"engine": None, "patches": ExitStack(), "saver": None}
        return {name: value for name, value in state.items() if name not in ("_run", "_folders")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.saver = Saver(self)


StrategyRegistry.register("diloco", DiLoCoStrategy, description="DiLoCo: local steps, rare syncs", override=True)
