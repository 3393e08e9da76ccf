"""The half of the strategy that makes one replica out of its ranks."""

import inspect
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_diloco.comm.context import DEFAULT_TIMEOUT, Context
from lightning_diloco.comm.groups import Groups, together
from lightning_diloco.comm.placement import (
    Tie,
    fsdp_modules,
    gather_around,
    is_dtensor,
    place_parameters,
    reshard,
)
from lightning_diloco.comm.topology import Topology, check_count
from lightning_diloco.comm.world import join_world
from lightning_diloco.outer.agreement import describe_model, require_same
from lightning_diloco.replica.materialize import materialize
from lightning_diloco.replica.pipeline import Pipeline, PipelineRunner, Stage
from lightning_diloco.replica.split import Split, split_of, stages_of
from lightning_diloco.replica.ties import Slot, identical_slots, restore_ties
from lightning_diloco.replica.zero1 import ShardedStep, ZeRO1
from lightning_diloco.trainer import internals, layout_checks
from lightning_diloco.trainer.steps import StepsStrategy


class ReplicaStrategy(StepsStrategy):
    """Lays the ranks out, and keeps every collective of a training step inside the replica.

    Args:
        zero1: Split the inner optimizer's state over a replica's data ranks.
        tensor_parallel_size: Ranks in the "tensor_parallel" dimension of `self.device_mesh`.
        pipeline: Split the model into the stages of `configure_pipeline`.
        timeout: How long a collective may take.
    """

    def __init__(
        self,
        *,
        ranks_per_replica: int | Literal["auto"] = "auto",
        outer_backend: str = "gloo",
        zero1: ZeRO1 | None = None,
        tensor_parallel_size: int = 1,
        pipeline: Pipeline | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        if ranks_per_replica != "auto":
            check_count("ranks_per_replica", ranks_per_replica)
        check_count("tensor_parallel_size", tensor_parallel_size)
        for name, value, kind in (("zero1", zero1, ZeRO1), ("pipeline", pipeline, Pipeline)):
            if value is not None and not isinstance(value, kind):
                raise TypeError(
                    f"`{name}` must be a `lightning_diloco.{kind.__name__}(...)` or None, but is {value!r}."
                )
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ValueError(f"`timeout` must be a positive `datetime.timedelta`, but is {timeout!r}.")
        # A replica of one rank builds no DDP wrapper, which is what would otherwise notice a typo.
        known = {name for cls in (DDPStrategy, DistributedDataParallel) for name in inspect.signature(cls).parameters}
        if unknown := sorted(kwargs.keys() - known):
            raise TypeError(f"DiLoCoStrategy has no option {', '.join(unknown)}. Check the spelling.")
        super().__init__(timeout=timeout, **kwargs)
        self.zero1, self.tensor_parallel_size, self.pipeline = zero1, tensor_parallel_size, pipeline
        self.timeout = timeout
        self._ranks_per_replica, self._outer_backend = ranks_per_replica, outer_backend
        self._has_dtensors = self._was_built_empty = False
        self._tied_before_sharding: list[list[Slot]] = []
        self._until_teardown = ExitStack()
        self.placed = []
        # The parameters of the whole model that pipeline stages share.
        self.ties: list[Tie] = []

    @property
    def job_is_one_replica(self) -> bool:
        """Whether the other replicas are separate jobs."""
        return False

    @property
    def topology(self) -> Topology:
        size, stages, tensor_size = self._ranks_per_replica, self._stages, self.tensor_parallel_size
        if size == "auto":
            on_several_nodes = self.num_processes if self.num_nodes > 1 else stages * tensor_size
            size = self.world_size if self.job_is_one_replica else on_several_nodes
        return Topology(world_size=self.world_size, ranks_per_replica=size, stages=stages, tensor_size=tensor_size)

    @property
    def _stages(self) -> int:
        return self.pipeline.stages if self.pipeline else 1

    @property
    def is_sharded(self) -> bool:
        """Whether no single rank holds the whole model. The same on every rank, once `setup` has built it."""
        return self._stages > 1 or self._has_dtensors

    @property
    def _layout(self) -> layout_checks.Layout:
        return layout_checks.Layout(
            topology=self.topology,
            under_store=self.job_is_one_replica,
            spawns=self.spawns,
            zero1=self.zero1 is not None,
            pipeline=self.pipeline is not None,
            sync_batchnorm=self.syncs_batchnorm,
            fsdp=self._uses_fsdp,
            dtensors=self._has_dtensors,
            is_sharded=self.is_sharded,
        )

    def describe_settings(self) -> dict[str, Any]:
        """What all ranks must agree on before they build their groups."""
        layout = {name: repr(getattr(self, name)) for name in ("zero1", "tensor_parallel_size", "pipeline")}
        return {"ranks_per_replica": self._ranks_per_replica, "outer_backend": self._outer_backend, **layout}

    def prepare_weights(self, trainer: Trainer) -> None:
        """Called when the parameters have their final place and dtype, before wrappers and optimizers exist."""

    @override
    def setup_distributed(self) -> None:
        on_cuda = self.root_device.type == "cuda"
        if self._outer_backend == "nccl" and not on_cuda:
            raise ValueError('`outer_backend="nccl"` needs CUDA devices. Use "gloo", or `accelerator="gpu"`.')
        assert self.cluster_environment is not None
        self.set_world_ranks()
        if self._groups is None:
            os.environ["MASTER_ADDR"] = self.cluster_environment.main_address
            os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
            join_world(self.global_rank, self.world_size, self.timeout, self._outer_backend)
            require_same("settings", self.describe_settings(), Context(timeout=self.timeout, cuda_backend="gloo"))
            layout_checks.check_options(self._layout)
            inner = (self.process_group_backend or "nccl") if on_cuda else "gloo"
            self._groups = Groups(
                self.topology, timeout=self.timeout, inner_backend=inner, outer_backend=self._outer_backend
            )
        super().setup_distributed()
        internals.set_device_mesh(self.module, self.groups.device_mesh(self.root_device.type))

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        on_meta = empty_init and self._stages * self.tensor_parallel_size > 1
        self._was_built_empty |= bool(empty_init and not on_meta)
        with (
            super().tensor_init_context(empty_init and not on_meta),
            torch.device("meta") if on_meta else nullcontext(),
        ):
            yield

    @override
    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        self._tied_before_sharding += identical_slots(self.module)
        yield

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        groups, module, fitting = self.groups, self.module, trainer.state.fn == TrainerFn.FITTING
        self._check_layout(trainer)
        if fitting and self.syncs_batchnorm and groups.data.size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(module, groups.data.group)
        together(groups.world, self._build_own_part)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        require_same("models", describe_model(module), groups.world, groups.position.stage)
        split = split_of(module)
        self.ties = split.ties if split else []
        self.placed = place_parameters(module, groups, self.ties)
        self.prepare_weights(trainer)

        if split and self.pipeline:
            # Listed anew, because stages may hold parameters that have been replaced since.
            with split.whole_model():
                stage = Stage(stages_of(module)[split.stage], module)
            self._runner = PipelineRunner(self.pipeline, stage, groups, self.root_device, self.placed, self.ties)
        if groups.tensor.size > 1 or self.pipeline or self.is_sharded or self._shards_optimizer:
            self._take_over_from_ddp(self._until_teardown, split.buffer_ties if split else [])
        elif fitting:
            self.configure_ddp()
        if fitting:
            together(groups.world, lambda: self.setup_optimizers(trainer))
        self.setup_precision_plugin()

    def _check_layout(self, trainer: Trainer) -> None:
        reshard(self.module)
        own = (bool(fsdp_modules(self.module)), any(map(is_dtensor, self.module.parameters())))
        self._uses_fsdp, self._has_dtensors = map(any, zip(*self.groups.world.gather_objects(own), strict=True))
        layout_checks.check_model(self._layout)
        if trainer.state.fn == TrainerFn.FITTING:
            layout_checks.check_training(self._layout, trainer)
        if self._uses_fsdp and self._was_built_empty:
            rank_zero_warn(
                "`init_module(empty_init=True)` has left the weights uninitialised, unless you load them. "
                'For FSDP2, build the model under `torch.device("meta")` instead.'
            )

    def _build_own_part(self) -> None:
        module, split, position = self.module, split_of(self.module), self.groups.position
        tied, self._tied_before_sharding = self._tied_before_sharding, []
        wanted = self.pipeline and (position.stage, self.pipeline.stages, self.pipeline.shared)
        if split and (split.stage, split.count, split.shared) != wanted:
            raise ValueError(
                f"This model was cut down to stage {split.stage} of {split.count} by an earlier Trainer, so it needs "
                "the same `pipeline` and ranks. For another layout, build a new model and load a checkpoint."
            )
        if wanted and not split:
            Split(module, *wanted, tied).cut()
        elif not split:
            restore_ties(module, tied)
        shard = position.data * self.groups.tensor.size + position.tensor if self.is_sharded else None
        materialize(module, self.root_device, shard, self._whole_model)
        # With manual optimization the backward pass would come before the step's end, where FSDP2 prepares for it.
        steps = ["training_step"] * module.automatic_optimization + ["validation_step", "test_step"]
        gather_around(
            module, [name for name in steps if getattr(type(module), name) is not getattr(LightningModule, name)]
        )

    def _whole_model(self) -> AbstractContextManager[None]:
        split = split_of(self.module)
        return split.whole_model() if split else nullcontext()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        # Over the whole model, so that every stage forms the same groups and puts a shared parameter in the same one.
        with self._whole_model():
            super().setup_optimizers(trainer)
        layout_checks.check_optimizers(self._layout, self.optimizers)
        for optimizer in self.optimizers:
            if split := split_of(self.module):
                split.prune(optimizer)
            for group in optimizer.param_groups:
                # Kernels over lists of tensors fail on a mix of plain ones and DTensors.
                if len({is_dtensor(parameter) for parameter in group["params"]}) > 1 and not self._shards_optimizer:
                    group.update(dict.fromkeys(group.keys() & {"foreach", "fused"}, False))
        if self.zero1 and self._shards_optimizer:
            first_names = {tie.names[0] for tie in self.ties}
            tied = [item.parameter for item in self.placed if item.name in first_names]
            self._zero1_steps = [ShardedStep(each, self.zero1, self.groups.data, tied) for each in self.optimizers]

    @property
    def _shards_optimizer(self) -> bool:
        return self.zero1 is not None and self.groups.data.size > 1

    @override
    def teardown(self) -> None:
        with self._until_teardown:
            if self.lightning_module is not None and self._has_dtensors:
                reshard(self.module)
                # A DTensor belongs on its mesh's device.
                self._until_teardown.enter_context(internals.replaced(self.module, "cpu", internals.do_nothing))
            elif self.lightning_module is not None:
                internals.set_device_mesh(self.module, None)
            self._forget_layout()
            super().teardown()
