"""The part of the strategy that takes a step on a replica which DDP can't serve: a sharded one, or one with ZeRO-1."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.placement import Tie, as_bytes, by_context, is_dtensor, local, persistent_buffers, reshard
from lightning_diloco.replica import gradients
from lightning_diloco.replica.microbatches import Batch
from lightning_diloco.replica.pipeline import LossFunction, PipelineRunner, Stage, run_unsplit
from lightning_diloco.replica.split import stages_of
from lightning_diloco.replica.ties import slots_of
from lightning_diloco.replica.zero1 import ShardedStep
from lightning_diloco.trainer import internals
from lightning_diloco.trainer.data_ranks import DataRanksStrategy


class StepsStrategy(DataRanksStrategy):
    """Averages and clips gradients itself where there is no DDP wrapper, and runs pipelines."""

    # What `setup` found, and `teardown` forgets.
    _runner: PipelineRunner | None = None
    _uses_fsdp = False
    _averages_gradients = False
    _zero1_steps: Sequence[ShardedStep] = ()
    # (the ranks that keep a buffer, its first name in the unsplit model, its name here)
    _common_buffers: Sequence[tuple[Context, str, str]] = ()

    _accumulates = False
    _batches_are_checked = False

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
            loss_fn: Gives the mean loss of a microbatch from the last stage's outputs and its part of `target`.
            return_outputs: Return (loss, the last stage's outputs).
            **keywords: Go to every stage whose `forward` takes them.

        Returns:
            On every stage, the batch's mean loss, or without `loss_fn` the last stage's outputs.
        """
        batch = Batch(inputs, target, keywords)
        if self._runner is None:
            loss, outputs = run_unsplit([Stage(each, self.module) for each in stages_of(self.module)], batch, loss_fn)
        else:
            loss, outputs = self._runner.run(batch, loss_fn, return_outputs or loss_fn is None)
        return outputs if loss_fn is None else (loss, outputs) if return_outputs else loss

    def _take_over_from_ddp(self, until: ExitStack, buffer_ties: Sequence[Tie]) -> None:
        self._averages_gradients, self._batches_are_checked = True, False
        self._common_buffers = self._find_common_buffers(buffer_ties)
        self._copy_common_buffers()
        plugin = self.precision_plugin
        # Inside the plugin's backward pass, so that `on_after_backward` sees averaged gradients, as under DDP.
        until.enter_context(internals.wrapped(plugin, "backward", self._around_backward))
        by_norm = partial(gradients.clip_by_norm, replica=self.groups.replica, device=self.root_device)
        until.enter_context(internals.replaced(plugin, "clip_grad_by_norm", partial(self._clip, by_norm)))
        until.enter_context(
            internals.replaced(plugin, "clip_grad_by_value", partial(self._clip, gradients.clip_by_value))
        )

    def _find_common_buffers(self, ties: Sequence[Tie]) -> list[tuple[Context, str, str]]:
        """Buffers follow the first data rank, as under DDP, and the first of the stages that share them."""
        slots, found = slots_of(self.module), []
        for tie in ties:
            context = self.groups.along("stage", "data", stages=tie.stages)
            found += [(context, tie.names[0], name) for name in tie.names if name in slots][:1]
        if self.ddp_options.get("broadcast_buffers") is not False and self.groups.data.size > 1:
            own = persistent_buffers(self.module).keys() - {name for tie in ties for name in tie.names}
            found += [(self.groups.data, name, name) for name in own if not is_dtensor(slots[name].value)]
        return found

    def _forget_layout(self) -> None:
        self._runner, self._uses_fsdp, self._averages_gradients = None, False, False
        for step in self._zero1_steps:
            step.release()
        self._zero1_steps = self._common_buffers = ()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._averages_gradients and not self._batches_are_checked:
            self._batches_are_checked = True
            self._check_batch_is_common(batch)
        starts_afresh = (
            self.module.automatic_optimization and not batch_idx % self.module.trainer.accumulate_grad_batches
        )
        # Lightning drops the last step's gradients only after `training_step`, when the new ones exist already.
        if self._runner is not None and starts_afresh:
            self.module.zero_grad()

    def _check_batch_is_common(self, batch: Any) -> None:
        checksums: list[int] = []
        apply_to_collection(batch, Tensor, lambda t: checksums.append(0 if t.is_sparse else zlib.crc32(as_bytes(t))))
        gathered = self.groups.along("stage", "tensor").gather_objects(tuple(checksums))
        if any(self.groups.world.gather_objects(len(set(gathered)) > 1)):
            rank_zero_warn(
                "Ranks of one pipeline or tensor group got different first batches, but must read the same. Shard the "
                "data by `trainer.strategy.data_shard`, and seed its random choices by that, not by the global rank."
            )

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with internals.replaced(self, "_accumulates", True), super().block_backward_sync():
            yield

    @contextmanager
    def _around_backward(self) -> Iterator[None]:
        yield
        for step in self._zero1_steps:
            step.before_next_step.clear()  # left over from a step that a GradScaler skipped
        if self._accumulates:
            return
        gradients.average_gradients(self.placed, over_data=not self._zero1_steps)
        if getattr(self.precision_plugin, "scaler", None) is not None and self._zero1_steps:
            gradients.spread_overflow([item.parameter for item in self.placed], self.groups.data)
        self._copy_common_buffers()

    def _copy_common_buffers(self) -> None:
        slots = slots_of(self.module) if self._common_buffers else {}
        for context, names in by_context(self._common_buffers):
            # Through `.data`, because a graph that is still to be walked may have saved them.
            context.broadcast([local(slots[name].value).data for name in names]).wait()

    def _clip(self, clip: Callable[..., None], optimizer: Optimizer, limit: float) -> None:
        step: ShardedStep | None = getattr(optimizer, "sharded_step", None)
        copies: dict[Tensor, int] = {p.parameter: (p.twins if step else p.holders).size for p in self.placed}

        def clip_parts(parts: dict[Tensor, Tensor]) -> None:
            clip([(part, copies.get(parameter, 1)) for parameter, part in parts.items()], limit)

        if step:
            step.before_next_step.append(clip_parts)
        else:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            with torch.no_grad():
                clip_parts({p: local(p.grad) for p in parameters if p.grad is not None})

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        # Past the DDP wrapper, which would skip its next buffer broadcast and so let validation change training.
        with self._resharding(), self.precision_plugin.val_step_context():
            return self.module.validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._resharding():
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._resharding():
            return super().predict_step(*args, **kwargs)

    @contextmanager
    def _resharding(self) -> Iterator[None]:
        """An FSDP2 root stays gathered after a forward pass without a backward one, and then ignores its shards."""
        yield
        if self._uses_fsdp:
            reshard(self.module)
