"""The DiLoCo strategy for the Trainer. It passes Lightning's hooks on to a `Replica`, a `Fit` and a `Saver`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_diloco.algorithm.settings import OptimizerCallable, Settings
from lightning_diloco.checkpoint.lineage import Lineage
from lightning_diloco.checkpoint.optimizers import note_whole_order
from lightning_diloco.checkpoint.rank_snapshot import SaveContents
from lightning_diloco.checkpoint.saver import Saver
from lightning_diloco.checkpoint.sources import CheckpointSource, ResumeTarget, open_source, take_loader_states
from lightning_diloco.checkpoint.storage_waits import gather_from_storage
from lightning_diloco.checkpoint.stored_weights import is_hyperparameter_key, read_main
from lightning_diloco.comm.context import DEFAULT_TIMEOUT, Context, check_timeout
from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.tensors import process_groups_of
from lightning_diloco.comm.topology import Topology
from lightning_diloco.engine.loop import Loop
from lightning_diloco.mistakes import is_mistake, require_known_options
from lightning_diloco.patches import Patch, do_nothing, replaced
from lightning_diloco.replica.agreement import require_same
from lightning_diloco.replica.ddp import ddp_option_names
from lightning_diloco.replica.layout import Layout
from lightning_diloco.replica.pipeline.microbatches import Batch
from lightning_diloco.replica.pipeline.runner import LossFunction, Pipeline, run_unsplit
from lightning_diloco.replica.replica import Replica
from lightning_diloco.replica.scope import modules_in_replica
from lightning_diloco.replica.ties import TensorAttribute, tied_attributes
from lightning_diloco.replica.zero1 import ZeRO1
from lightning_diloco.startup import connect_ranks
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import split_url
from lightning_diloco.store.data.noise import keep_order_common
from lightning_diloco.store.numbering import numbered
from lightning_diloco.store.options import StoreExchange, check_exchange
from lightning_diloco.strategy_names import register_names
from lightning_diloco.trainer import checks, hints, ray_train, replica_setup, signals, slurm
from lightning_diloco.trainer.backward import Backward
from lightning_diloco.trainer.callback import CallbackMixin, DiLoCoCallback
from lightning_diloco.trainer.compat import loops, trainer_state
from lightning_diloco.trainer.compat.strategy import OpenDDPStrategy, set_device_mesh
from lightning_diloco.trainer.fit import Fit, Phase
from lightning_diloco.trainer.folders import Folders
from lightning_diloco.trainer.namespaces import PUBLIC_MODULE, namespace_of
from lightning_diloco.trainer.preemption import while_spawning
from lightning_diloco.trainer.rate_search import RateSearch
from lightning_diloco.trainer.saves import Saves
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type, is_dry_run

T = TypeVar("T")
# The entries of Lightning's checkpoint that hold weights.
_WEIGHTS = ("state_dict", "current_model_state")
# The attributes that exist only in the ranks' processes, and are left out of a pickle.
_PER_PROCESS = (
    "_groups",
    "_saver",
    "_folders",
    "_source",
    "_replica",
    "_backward",
    "_fit",
    "_is_in_entry_point",
    "_loops",
)


class StrategyMixin(OpenDDPStrategy):
    """Trains replicas that take local steps independently, and sync once a round with one outer step.

    Args:
        sync_every: Steps in a round. By default 30. The default rule also syncs within the first four rounds.
        outer_lr: Learning rate of the outer step. The defaults of this and the next two options depend on `merge`.
        outer_momentum: Nesterov momentum of the outer step.
        momentum_warmup_steps: Steps over which that momentum rises from 0. With 0 the rule is the DiLoCo paper's.
        outer_optimizer: Builds an element-wise optimizer to use in place of the three options above.
        ranks_per_replica: Ranks in each replica. "auto" makes each node a replica. On a single node, it makes the
            replicas as small as the layout allows.
        outer_backend: "gloo", or "nccl" for blocking syncs on a fast network.
        outer_bucket_mb: Size of the pieces in which the model is exchanged.
        outer_connections: TCP connections to each other replica for the syncs.
        offload: Keep the outer state in host memory.
        compression: "bf16", "int8" or "int4". By default None.
        fragments: Parts of the model that are synced at staggered steps, each once a round. By default 1.
        overlap_steps: Steps for which training goes on while a fragment is exchanged. By default 0.
        tune: Measure the link and the first steps, and then choose `sync_every`, `compression`, `fragments` and
            `overlap_steps`. An option that you set keeps its value.
        merge: The outer rule. By default "spectral", or the rule of the run that is resumed. Setting `outer_lr`, the
            momentum or `outer_optimizer` makes the default "mean", which is the DiLoCo paper's rule.
        outlier_factor: A replica that moves this many times further than the rest is left out of the sync. None turns
            this check off.
        zero1: Splits the inner optimizer's state over a replica's data ranks.
        tensor_parallel_size: Size of the "tensor_parallel" dimension of `self.device_mesh`.
        pipeline: Splits the model into the stages that `configure_pipeline` returns.
        exchange: Makes this job one replica of a run whose replicas sync through a storage bucket.
        timeout: How long to wait for another rank or for storage.
    """

    strategy_name = "diloco"
    _callback_class: type[CallbackMixin]

    _groups: Groups | None = None
    _saver: Saver | None = None
    _folders: Folders
    # The checkpoint that is being loaded.
    _source: CheckpointSource | None = None
    _replica: Replica | None = None
    _backward: Backward
    _fit: Fit | None = None
    # `exchange`, with the number that the site has in this `fit`.
    _store: StoreExchange | None = None
    _is_in_entry_point = False
    _has_gathered_in_replica = False
    _has_reduced_in_replica = False

    def __init__(
        self,
        *,
        sync_every: int | Literal["default"] = "default",
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        momentum_warmup_steps: int | None = None,
        outer_optimizer: OptimizerCallable | None = None,
        ranks_per_replica: int | Literal["auto"] = "auto",
        outer_backend: Literal["gloo", "nccl"] = "gloo",
        outer_bucket_mb: float = 8,
        outer_connections: int = 4,
        offload: bool = False,
        compression: Literal["bf16", "int8", "int4", "default"] | None = "default",
        fragments: int | Literal["default"] = "default",
        overlap_steps: int | Literal["default"] = "default",
        tune: bool = False,
        merge: Literal["spectral", "mean", "isotropic", "default"] = "default",
        outlier_factor: float | None = 4.0,
        zero1: ZeRO1 | None = None,
        tensor_parallel_size: int = 1,
        pipeline: Pipeline | None = None,
        exchange: StoreExchange | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        self.settings = Settings.from_options(
            sync_every=sync_every,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            momentum_warmup_steps=momentum_warmup_steps,
            outer_optimizer=outer_optimizer,
            outer_backend=outer_backend,
            outer_bucket_mb=outer_bucket_mb,
            outer_connections=outer_connections,
            offload=offload,
            compression=compression,
            fragments=fragments,
            overlap_steps=overlap_steps,
            tune=tune,
            merge=merge,
            outlier_factor=outlier_factor,
        )
        check_exchange(exchange)
        self.layout = Layout(
            ranks_per_replica=ranks_per_replica,
            zero1=zero1,
            tensor_parallel_size=tensor_parallel_size,
            pipeline=pipeline,
            broadcast_buffers=kwargs.get("broadcast_buffers") is not False,
            site=(exchange.replica, exchange.replicas) if exchange else None,
        )
        check_timeout(timeout)
        require_known_options("DiLoCoStrategy", kwargs, ddp_option_names(StrategyMixin, DDPStrategy))
        super().__init__(timeout=timeout, **kwargs)
        self.zero1 = zero1
        self.tensor_parallel_size = tensor_parallel_size
        self.pipeline = pipeline
        self.exchange = exchange
        self.timeout = timeout
        self._was_built_empty = False
        self._tied_before_sharding: list[list[TensorAttribute]] = []
        self._until_teardown = ExitStack()
        self._search = RateSearch()
        # A later `fit` of the same Trainer continues the run.
        self._lineage = Lineage()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Register the names for `Trainer(strategy=...)` with the registry of either namespace."""
        register_names(strategy_registry, cls)

    def __repr__(self) -> str:
        # The other namespace's Trainer prints this when it refuses the strategy.
        others = "".join(
            f"; {name} takes {PUBLIC_MODULE[name]}.DiLoCoStrategy"
            for name in PUBLIC_MODULE
            if name != namespace_of(self)
        )
        return f"<{type(self).__name__} for {namespace_of(self)}{others}>"

    # For users

    @property
    def replica(self) -> int:
        return self.layout.replica_of(self.global_rank, self.topology)[0]

    @property
    def num_replicas(self) -> int:
        return self.layout.replica_of(self.global_rank, self.topology)[1]

    @property
    def data_shard(self) -> tuple[int, int]:
        """The (index, count) by which an iterable dataset or a custom sampler must shard the data."""
        trainer = self.lightning_module and self.lightning_module.trainer
        # Metrics are not reduced across sites, so each site evaluates all of the data.
        if trainer and (trainer.evaluating or trainer.sanity_checking or trainer.predicting):
            return self.topology.data_shard(self.global_rank)
        return self.layout.training_shard(self.global_rank, self.topology)

    def pipeline_step(
        self,
        inputs: Any,
        target: Any = None,
        loss_fn: LossFunction | None = None,
        *,
        return_outputs: bool = False,
        **keywords: Any,
    ) -> Any:
        """Run a batch through the stages of `configure_pipeline`. Without a `Pipeline`, this rank runs them all.

        Args:
            inputs: The first stage's argument, or a tuple of them, with samples in dimension 0.
            target: The second argument of `loss_fn`.
            loss_fn: Computes the mean loss of a microbatch from the last stage's outputs and its part of `target`.
            return_outputs: Return (loss, the last stage's outputs).
            **keywords: Passed to every stage whose `forward` takes them.

        Returns:
            The batch's mean loss, on every stage. Without `loss_fn`, the last stage's outputs instead.
        """
        batch = Batch(inputs, target, keywords)
        runner = self._replica.runner if self._replica else None
        if runner is None:
            loss, outputs = run_unsplit(self.module, batch, loss_fn)
        else:
            loss, outputs = runner.run(batch, loss_fn, return_outputs or loss_fn is None)
        if loss_fn is None:
            return outputs
        return (loss, outputs) if return_outputs else loss

    # For the package's callbacks

    @property
    def module(self) -> LightningModule:
        return _ready(self.lightning_module)

    @property
    def topology(self) -> Topology:
        nodes = ray_train.node_count(self.world_size) if ray_train.is_in_use(self) else self.num_nodes
        return self.layout.topology(nodes, self.world_size // nodes)

    @property
    @override
    def root_device(self) -> torch.device:
        return ray_train.device() if ray_train.is_in_use(self) else super().root_device

    @property
    def groups(self) -> Groups:
        return _ready(self._groups)

    @property
    def saver(self) -> Saver:
        return _ready(self._saver)

    @property
    def current_fit(self) -> Fit:
        return _ready(self._fit)

    @property
    def loop(self) -> Loop | None:
        """The outer loop, or None before training starts."""
        return self._fit.loop if self._fit and self._fit.has_loop else None

    def meet(self, occasion: str) -> None:
        """During training, check that all ranks have come for the same `occasion`. Call it before a collective."""
        if self.loop and not self.loop.finished:
            self.loop.meet(occasion)

    # Setting up

    @override
    def before_launch(self) -> None:
        """Refuse a layout that doesn't fit the devices now, or each rank would report it as it starts."""
        if not self.cluster_environment or not self.cluster_environment.creates_processes_externally:
            self.layout.topology(self.num_nodes, self.num_processes)

    @override
    @contextmanager
    def around_entry_point(self, trainer: Trainer) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(self, "_is_in_entry_point", True))
            if trainer.state.fn == TrainerFn.FITTING:
                self._fit = Fit(trainer, self.settings)
                self._saver = None
                self._loops = stack.enter_context(ExitStack())
                self._loops.enter_context(loops.calling_fit(trainer, self._fit))
                stack.enter_context(self._fit.running(is_searching=lambda: self._search.is_on))
            stack.callback(self._until_teardown.close)  # so that patches end in order, also after an error
            try:
                yield
            except Exception as error:
                if self.spawns and is_mistake(error):  # the parent would show the whole traceback as text
                    error.__traceback__ = None
                raise
            finally:
                self._source = None
                if self._saver:
                    self._saver.finish_and_release()
        # An error skips this line, because the `on_exception` hooks still need the groups. `teardown` closes them then.
        self._close_groups(has_failed=False)

    def abort_groups(self) -> None:
        self._close_groups(has_failed=True)

    def _close_groups(self, has_failed: bool) -> None:
        """Close the run's process groups, except the default group and the groups of a sharded model's mesh."""
        self.ddp_options.pop("process_group", None)
        if self._groups is not None and self._groups.is_open:
            self._groups.close(has_failed=has_failed, keep=process_groups_of(self.module))

    @override
    def around_spawning(self, forward_signal: Callable[[int], None]) -> AbstractContextManager[object]:
        return while_spawning(forward_signal)

    @override
    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._groups = self._groups or connect_ranks(self, self.layout, self.topology, self.settings, self.timeout)
        self._groups.open()
        super().setup_distributed()
        self._store = None
        # A dry run must neither begin nor end the run that the sites share.
        if self.exchange and self._is_fitting and not is_dry_run(self.module.trainer):
            self._store = self._until_teardown.enter_context(numbered(self.exchange, self.groups))
            self.layout = self.layout.with_number(self._store.number)
        elif self.layout.site:
            self.layout = self.layout.with_number(self.layout.site[0] or 0)
        replica_setup.give_device_mesh(self.module, self.groups, self.root_device.type)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        trainer: Any = self.module.trainer
        world = self.groups.world
        given = callbacks_of_type(trainer, CallbackMixin)
        diloco_callback = given[0] if given else self._callback_class()
        others = [callback for callback in trainer.callbacks if not isinstance(callback, CallbackMixin)]
        # DiLoCo's callback goes first, so that the others' `on_train_batch_end` runs after the batch's sync.
        trainer.callbacks = [diloco_callback, *others]
        if self._is_fitting:
            gather_or_raise(world, lambda: checks.check_trainer(trainer))
            require_same("Trainer options", checks.describe_trainer(trainer), world)
            for finder in callbacks_of_type(trainer, LearningRateFinder):
                self._until_teardown.enter_context(Patch.RATE_SEARCH.surround(finder, self._searching_for_rate))
        self._saver = self._saver or Saver(world, self.timeout, self._lineage)
        self._folders = Folders(trainer, self.layout, world, self._saver)

    @contextmanager
    def _searching_for_rate(self) -> Iterator[None]:
        """Let each replica train by itself, in Lightning's own loops."""
        trainer = self.module.trainer
        self._loops.close()
        try:
            with self._search.running():
                yield
        finally:
            self._loops.enter_context(loops.calling_fit(trainer, self.current_fit))
        trainer_state.set_up_data_again(trainer)

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        is_model_parallel = self.layout.model_parallel_size > 1
        self._was_built_empty |= bool(empty_init and not is_model_parallel)
        with (
            super().tensor_init_context(empty_init and not is_model_parallel),
            torch.device("meta" if empty_init else "cpu") if is_model_parallel else nullcontext(),
        ):
            yield

    @override
    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        self._tied_before_sharding += tied_attributes(self.module)
        # A model that is about to be split may not fit one device.
        with torch.device("cpu") if self.layout.model_parallel_size > 1 else nullcontext():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        _ready(self.accelerator).setup(trainer)
        self._replica = replica = Replica(self.module, self.layout, self.groups, self.root_device)
        checks.check_model(replica, self.spawns, self._was_built_empty)
        tied = self._tied_before_sharding
        self._tied_before_sharding = []
        replica_setup.prepare_replica(self, replica, tied, self._source)

        self._backward = Backward(trainer, replica, self._wrap_in_ddp)
        self._until_teardown.enter_context(self._backward.installed())
        if self._is_fitting:
            self.current_fit.setup(replica, Saves(trainer, self.saver, self._folders), self._source, self._store)
            self._until_teardown.enter_context(self._backward.comm_hook_in_replica(self))
            self.configure_ddp()
            gather_or_raise(self.groups.world, lambda: self.setup_optimizers(trainer))
        self.setup_precision_plugin()

    @override
    def configure_ddp(self) -> None:
        self._backward.wrap()

    def _wrap_in_ddp(self) -> DistributedDataParallel:
        self.model = self.module
        self.ddp_options["process_group"] = self.groups.data.group
        self.forget_static_graph()
        # A new wrapper broadcasts the weights, which is not the user's doing.
        with self.loop.writes.ignored() if self.loop else nullcontext():
            super().configure_ddp()
        assert isinstance(self.model, DistributedDataParallel)
        return self.model

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        replica = _ready(self._replica)
        with replica.whole_model():
            super().setup_optimizers(trainer)
            if self.pipeline:
                for optimizer in self.optimizers:
                    note_whole_order(optimizer, self.module)
        replica.adopt_optimizers(self.optimizers)
        self.optimizers_to_device()

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        index, count = self.data_shard
        return {"rank": index, "num_replicas": count}

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if self._is_fitting:
            signals.shield_workers(dataloader)
        if self._store and self.module.trainer.training:
            keep_order_common(dataloader)
        return dataloader

    @override
    def teardown(self) -> None:
        with self._until_teardown:
            if self._replica is not None:
                self._replica.release()
            if self._replica is not None and self._replica.has_dtensors:
                # Don't move the model to the CPU, because a DTensor must stay on its mesh's device.
                self._until_teardown.enter_context(Patch.MODULE_TO_CPU.replace(self.module, do_nothing))
            elif self.lightning_module is not None:
                set_device_mesh(self.module, None)
            super().teardown()
        if not self._is_in_entry_point:
            self._close_groups(has_failed=True)

    @property
    def _is_fitting(self) -> bool:
        return self.module.trainer.state.fn == TrainerFn.FITTING

    # Steps

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        if not self._search.is_on:
            self.current_fit.start_training()
            self._until_teardown.enter_context(modules_in_replica(self.module, self.groups))
            self._source = None

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._backward.start_batch(batch_idx)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._backward.accumulating(), super().block_backward_sync():
            yield

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if self._fit is not None and self._fit.has_loop and not self._search.is_on:
            self._fit.note_backward(closure_loss)

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        self._backward.complete()

    @override
    def on_train_end(self) -> None:
        super().on_train_end()
        if not self._search.is_on:
            self.current_fit.after_training()

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        hints.add_hint(exception, self._has_gathered_in_replica)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        # Bypass the DDP wrapper. Otherwise it would skip its next buffer broadcast, which would change training.
        with _ready(self._replica).forward_only(), self.precision_plugin.val_step_context():
            return self.module.validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with _ready(self._replica).forward_only():
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with _ready(self._replica).forward_only():
            return super().predict_step(*args, **kwargs)

    # Collectives. Once a run's groups are closed, collectives over all ranks use the default group, as under DDP.

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._groups is None:
            return
        if not self._groups.is_open:
            super().barrier(*args, **kwargs)
            return
        if self.loop and not self.loop.finished:
            self.loop.meet("a barrier")
        else:
            self.groups.world.gather_objects(None, "a barrier")

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._groups is None:
            return obj
        if not self._groups.is_open:
            return super().broadcast(obj, src)
        self.meet("a broadcast")
        return self.groups.world.broadcast_object(obj, src)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._groups is None:
            return decision
        with self.groups.opened():
            self.meet("a joint decision")
            votes = self.groups.world.gather_objects(bool(decision))
        return False not in votes if all else True in votes

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group is not None or self._groups is None or not isinstance(tensor, Tensor):
            return super().reduce(tensor, group, reduce_op)
        op: Any = str(reduce_op or "sum").rpartition(".")[2].lower()
        is_mean = op in ("mean", "avg")
        ranks = self.groups.data if self._is_in_replica else self.groups.all_data
        if self._is_in_replica and self.groups.peers.size > 1 and not self._has_reduced_in_replica:
            self._has_reduced_in_replica = True
            rank_zero_info("DiLoCo: `sync_dist` in a training step covers one replica. `diloco/train_loss` covers all.")
        with self.groups.opened():
            if not is_mean and op not in ("sum", "max", "min"):
                for context in self._data_levels():
                    tensor = super().reduce(tensor, context.group, reduce_op)
            elif self._is_in_replica:
                self.groups.data.all_reduce(tensor, "sum" if is_mean else op).wait()
            else:
                self.groups.all_data.reduce(tensor, "sum" if is_mean else op)
        return tensor.copy_(tensor / ranks.size) if is_mean and ranks.size > 1 else tensor

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        # `LightningModule.all_gather` passes `WORLD` when its caller gave no group.
        if self._groups is None or group not in (None, torch.distributed.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        if self._is_in_replica and self.groups.peers.size > 1:
            self._has_gathered_in_replica = True
            rank_zero_warn(
                "`all_gather` in a training step covers one replica, so a loss that is built on it sees fewer samples "
                "than under DDP. Raise `ranks_per_replica` or the batch size if that matters."
            )
        with self.groups.opened():
            for context in self._data_levels():
                tensor = context.peers.wait(
                    "an all-gather", partial(super().all_gather, tensor, context.group, sync_grads)
                )
        return tensor if self._is_in_replica else tensor.flatten(0, 1)

    @property
    def _is_in_replica(self) -> bool:
        """Whether a reduction covers only this replica's data ranks, as it does while an epoch trains."""
        return self._fit is not None and self._fit.phase is not Phase.BETWEEN_EPOCHS and self.module.trainer.training

    def _data_levels(self) -> list[Context]:
        """Return the contexts over which a collective must run in turn, to cover one rank for each shard of data."""
        return [self.groups.data] if self._is_in_replica else [self.groups.data, self.groups.peers]

    # Checkpoints

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self.loop is None or self.loop.finished or self._search.is_on:
            return super().lightning_module_state_dict()
        with self.groups.opened():
            self.meet("a save")
            is_sharded = _ready(self._replica).is_sharded
            return super().lightning_module_state_dict() if is_sharded else self.loop.swap.state_dict()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Write a save. By now `Fit._saving` has begun, and Lightning has collected `checkpoint`."""
        if self._search.is_on:
            self._search.keep(checkpoint)
            return
        if self._groups is not None:
            with self.groups.opened():
                self.saver.save(self._contents_of(checkpoint), os.fspath(filepath), storage_options)
            return
        if self.spawns:
            rank_zero_warn(
                "The ranks were spawned and have exited, so this checkpoint holds only the weights that they handed "
                "back. To resume a run, save inside `fit` with DiLoCoCheckpoint."
            )
        folder, name = split_url(filepath, storage_options)
        folder.write(name, pickles.dumps(checkpoint))

    def _contents_of(self, checkpoint: dict[str, Any]) -> SaveContents:
        replica = self._replica or Replica(self.module, self.layout, self.groups, self.root_device)
        main = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
        own = {key: value for key, value in main.items() if key not in _WEIGHTS and not is_hyperparameter_key(key)}
        return SaveContents(
            step=checkpoint["global_step"],
            main=main,
            settings=(self.loop or self).settings,
            replica=replica,
            loop=self.loop,
            optimizers=self.optimizers,
            optimizer_states=checkpoint.get("optimizer_states"),
            own_entries=own,
            progress=partial(self._progress, checkpoint),
            slurm_job=slurm.job_id(),
            experiment=self._folders.experiment,
            figures=self._fit.figures() if self._fit and self._is_in_entry_point and self._is_fitting else {},
        )

    def _progress(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        take_loader_states(checkpoint)  # the data position in `Fit.progress` replaces Lightning's loader states
        return self.current_fit.progress()

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self._search.is_on:
            return
        with self.groups.opened():
            self.saver.remove(os.fspath(filepath))

    @override
    def open_checkpoint(self, path: str | None, weights_only: bool | None) -> str | None:
        if self._search.is_on:
            return path
        found = self._folders.resolve(path)
        if found is None:
            return None
        if not self._is_fitting:
            self._fit = None  # the loaded weights replace the weights that the earlier `fit` trained

        def read() -> None:
            target = ResumeTarget(self.layout, self.groups, self.settings, self._is_fitting)
            self._source = open_source(target, found, weights_only is False, self.module)

        gather_from_storage(self.groups.world, read, f"read {found.url}")
        if self._is_fitting:
            self.saver.note_resumed(found, is_same_run=self._folders.is_own(found.folder))
        return found.url

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if self._search.is_on:
            return self._search.checkpoint
        if self._source is not None and self._source.url == checkpoint_path:
            return self._source.checkpoint
        locate = self._saver.folder if self._saver else split_url
        return read_main(*locate(os.fspath(checkpoint_path)), trusted=weights_only is False)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # A `CheckpointSource` loads its weights later, in `setup`, when the parameters have their device and dtype.
        if self._source is None or self._search.is_on:
            super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._search.is_on:
            super().load_optimizer_state_dict(checkpoint)
            return
        source = _ready(self._source)
        replica = _ready(self._replica)
        if source.uncounted_steps:
            # Skip the steps before loading, so that the stored learning rate replaces the one that the schedulers set.
            trainer_state.skip_steps(self.module.trainer, source.uncounted_steps)
        gather_or_raise(self.groups.world, lambda: source.load_optimizers(replica, self.optimizers))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_until_teardown": ExitStack()}
        return {name: value for name, value in state.items() if name not in _PER_PROCESS}


class DiLoCoStrategy(StrategyMixin, DDPStrategy):
    __doc__ = StrategyMixin.__doc__
    _callback_class = DiLoCoCallback


def _ready(part: T | None) -> T:
    if part is None:
        raise RuntimeError("The ranks are not connected yet. Use this from `setup` or a later hook.")
    return part


DiLoCoStrategy.register_strategies(StrategyRegistry)
