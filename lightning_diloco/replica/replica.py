"""Makes one replica out of its ranks, and keeps every collective of a training step inside it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import Groups, gather_or_raise, run_or_raise
from lightning_diloco.comm.tensors import (
    fsdp_modules,
    is_dtensor,
    local,
    parameters_of,
    register_forward_methods,
    reshard,
)
from lightning_diloco.names import listed
from lightning_diloco.replica import gradients
from lightning_diloco.replica.agreement import describe_model, require_same
from lightning_diloco.replica.layout import SHARDED, Layout
from lightning_diloco.replica.materialize import materialize
from lightning_diloco.replica.pipeline.runner import PipelineRunner, Stage
from lightning_diloco.replica.pipeline.split import Split, split_of, stages_of
from lightning_diloco.replica.placement import (
    LocalParameter,
    Tie,
    align,
    by_context,
    describe_parameters,
    private_names,
    shared_buffers,
)
from lightning_diloco.replica.scope import check_optimizers_in_replica
from lightning_diloco.replica.ties import TensorAttribute, restore_ties, tensor_attributes
from lightning_diloco.replica.zero1 import ShardedStep


class Replica:
    """This rank's part of a replica.

    Set it up with `cut`, `describe`, `connect` and `adopt_optimizers`, which are all collective.
    """

    def __init__(self, model: nn.Module, layout: Layout, groups: Groups, device: torch.device) -> None:
        self.model = model
        self.layout = layout
        self.groups = groups
        self.device = device
        self.count = layout.replica_of(groups.rank, groups.topology)[1]
        self.training_shard = layout.training_shard(groups.rank, groups.topology)
        reshard(model)
        own = bool(fsdp_modules(model)), any(map(is_dtensor, model.parameters()))
        self.uses_fsdp, self.has_dtensors = map(any, zip(*groups.world.gather_objects(own), strict=True))
        # True if no single rank holds the whole model.
        self.is_sharded = layout.stages > 1 or self.has_dtensors
        layout.check_model(self.uses_fsdp)
        self.splits_optimizer = layout.zero1 is not None and groups.data.size > 1
        # True if this class averages the gradients. Otherwise a DDP wrapper does, or there is nothing to average.
        self.averages_gradients = bool(
            groups.tensor.size > 1 or layout.pipeline or self.is_sharded or self.splits_optimizer
        )
        self.needs_ddp = not self.averages_gradients and groups.data.size > 1
        self.parameters: list[LocalParameter] = []
        # The parameters of the whole model that pipeline stages share.
        self.ties: list[Tie] = []
        self.runner: PipelineRunner | None = None
        self._sharded_steps: list[ShardedStep] = []
        # For each buffer: the ranks that keep it, its first name in the unsplit model, and its name on this rank.
        self._common_buffers: list[tuple[Context, str, str]] = []

    def cut(self, tied_before_sharding: list[list[TensorAttribute]], step_methods: Iterable[str]) -> None:
        """Cut the model down to this rank's part, and allocate its meta tensors.

        `step_methods` names the methods that run the model without calling its `forward`.
        """
        gather_or_raise(self.groups.world, lambda: self._cut(tied_before_sharding))
        register_forward_methods(self.model, step_methods)

    def _cut(self, tied: list[list[TensorAttribute]]) -> None:
        model = self.model
        split = split_of(self.model)
        position = self.groups.position
        pipeline = self.layout.pipeline
        wanted = pipeline and (position.stage, pipeline.stages, pipeline.shared)
        if split and (split.stage, split.count, split.shared) != wanted:
            raise ValueError(
                f"This model was cut down to stage {split.stage} of {split.count} by an earlier Trainer, so it needs "
                "the same `pipeline` and ranks. For another layout, build a new model and load a checkpoint."
            )
        if wanted and not split:
            Split(model, *wanted, tied).cut()
        elif not split:
            restore_ties(model, tied)
        shard = position.data * self.groups.tensor.size + position.tensor if self.is_sharded else None
        materialize(model, self.device, shard, self.whole_model)

    def describe(self) -> None:
        """Check that the ranks' models match, and record which ranks hold each parameter.

        Call this once the parameters have their final device and dtype.
        """
        description = run_or_raise(self.groups.world, lambda: describe_model(self.model, self.layout.broadcast_buffers))
        require_same("models", description, self.groups.world, self.groups.position.stage)
        split = split_of(self.model)
        self.ties = split.ties if split else []
        self.parameters = describe_parameters(self.model, self.groups, self.ties)

    def connect(self) -> None:
        """Give all ranks the first replica's weights, and get ready to step."""
        model = self.model
        split = split_of(self.model)
        groups = self.groups
        align(self.parameters, list(shared_buffers(model, self.layout.broadcast_buffers).values()), groups)
        if split and self.layout.pipeline:
            # List the stages again, because the earlier ones may hold parameters that have since been replaced.
            with split.whole_model():
                stage = Stage(stages_of(model)[split.stage], model)
            self.runner = PipelineRunner(self.layout.pipeline, stage, groups, self.device, self.parameters, self.ties)
        if self.averages_gradients:
            self._common_buffers = self._find_common_buffers(split.buffer_ties if split else [])
            self._copy_common_buffers()

    def whole_model(self) -> AbstractContextManager[None]:
        """Return a context in which the model lists the parameters of all stages.

        Optimizers are built inside it, so that every stage forms the same parameter groups.
        """
        split = split_of(self.model)
        return split.whole_model() if split else nullcontext()

    def adopt_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        check_optimizers_in_replica(optimizers, self.groups)
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in optimizers):
            raise ValueError(
                "ZeroRedundancyOptimizer's state can't be saved rank by rank. Return a plain optimizer from "
                "`configure_optimizers`, and pass `zero1=ZeRO1()` to DiLoCoStrategy."
            )
        for optimizer in optimizers:
            if self.is_sharded and isinstance(optimizer, LBFGS):
                raise ValueError(
                    f"`LBFGS` needs the whole model on one rank, so it can't be used with {SHARDED}. Use AdamW."
                )
            if split := split_of(self.model):
                split.prune(optimizer)
            for group in optimizer.param_groups:
                # The foreach and fused kernels fail on a mix of plain tensors and DTensors.
                if len({is_dtensor(parameter) for parameter in group["params"]}) > 1 and not self.splits_optimizer:
                    group.update(dict.fromkeys(group.keys() & {"foreach", "fused"}, False))
        if self.layout.zero1 and self.splits_optimizer:
            if private := private_names(self.model) & dict(self.model.named_parameters()).keys():
                raise ValueError(
                    f"ZeRO-1 would average {listed(private)}, which DDP is told to ignore. Remove `zero1`."
                )
            first_names = {tie.names[0] for tie in self.ties}
            tied = [item.parameter for item in self.parameters if item.name in first_names]
            self._sharded_steps = [
                ShardedStep(optimizer, self.layout.zero1, self.groups.data, tied) for optimizer in optimizers
            ]

    def after_backward(self, accumulates: bool, checks_gradients: bool) -> None:
        """Average the gradients and copy the shared buffers. Call this only if `averages_gradients` is true.

        `checks_gradients` means that a step may be skipped because its gradients are not finite.
        """
        for step in self._sharded_steps:
            step.before_next_step.clear()  # left over from a step that was skipped
        if not accumulates:
            gradients.average_gradients(self.parameters, over_data=not self._sharded_steps)
            if checks_gradients and self._sharded_steps:
                gradients.spread_overflow([item.parameter for item in self.parameters], self.groups.data)
            self._copy_common_buffers()

    def clip_by_norm(self, optimizer: Optimizer, limit: float) -> Tensor | None:
        """Clip, and return the gradients' norm. ZeRO-1 clips only inside the step, and then the result is None."""
        return self._clip(
            optimizer, lambda shards: gradients.clip_by_norm(shards, limit, self.groups.replica, self.device)
        )

    def clip_by_value(self, optimizer: Optimizer, limit: float) -> None:
        self._clip(optimizer, lambda shards: gradients.clip_by_value(shards, limit))

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        """Reshard FSDP2 modules after a forward pass that has no backward pass.

        Otherwise the root module stays gathered, and ignores later changes to its shards.
        """
        yield
        if self.uses_fsdp:
            reshard(self.model)

    def batches_match(self, checksum: Any) -> bool:
        """Return whether, in every replica, all ranks of each pipeline or tensor group passed the same `checksum`."""
        gathered = self.groups.along("stage", "tensor").gather_objects(checksum)
        return not any(self.groups.world.gather_objects(len(set(gathered)) > 1))

    def release(self) -> None:
        """Free the memory that is kept between steps, except what a save needs."""
        self.runner = None
        for step in self._sharded_steps:
            step.release()
        if self.has_dtensors:
            reshard(self.model)

    def _clip(self, optimizer: Optimizer, clip: Callable[[list[gradients.GradientShard]], Any]) -> Any:
        step: ShardedStep | None = getattr(optimizer, "sharded_step", None)
        copies: dict[Tensor, int] = {
            item.parameter: (item.holders_in_data_rank if step else item.holders).size for item in self.parameters
        }

        def clip_shards(shards: dict[Tensor, Tensor]) -> Any:
            return clip([(shard, copies.get(parameter, 1)) for parameter, shard in shards.items()])

        if step:
            step.before_next_step.append(clip_shards)
            return None
        with torch.no_grad():
            return clip_shards({p: local(p.grad) for p in parameters_of(optimizer) if p.grad is not None})

    def _find_common_buffers(self, ties: Sequence[Tie]) -> list[tuple[Context, str, str]]:
        """List the buffers that are copied between this replica's ranks.

        The source is the first data rank, as under DDP, on the first of the stages that share the buffer.
        """
        attributes = tensor_attributes(self.model)
        found = []
        for tie in ties:
            context = self.groups.along("stage", "data", stages=tie.stages)
            found += [(context, tie.names[0], name) for name in tie.names if name in attributes][:1]
        if self.groups.data.size > 1:
            own = shared_buffers(self.model, self.layout.broadcast_buffers).keys() - {
                name for tie in ties for name in tie.names
            }
            found += [(self.groups.data, name, name) for name in own if not is_dtensor(attributes[name].value)]
        return found

    def _copy_common_buffers(self) -> None:
        attributes = tensor_attributes(self.model) if self._common_buffers else {}
        for context, names in by_context(self._common_buffers):
            # Write through `.data`, because an autograd graph may have saved the buffers for a later backward pass.
            context.broadcast([local(attributes[name].value).data for name in names]).wait()
