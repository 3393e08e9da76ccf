"""Runs a batch through a model's stages. Each rank runs one stage."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.tensors import fsdp_modules, is_dtensor, local, reshard, whole
from lightning_diloco.comm.topology import check_count
from lightning_diloco.mistakes import checking_options
from lightning_diloco.replica.pipeline.microbatches import Batch, join_outputs
from lightning_diloco.replica.pipeline.schedule import SCHEDULES, Activations, ActivationSpec, StageSchedule
from lightning_diloco.replica.pipeline.split import stages_of
from lightning_diloco.replica.placement import LocalParameter, Tie
from lightning_diloco.replica.ties import tensor_attributes

LossFunction = Callable[[Any, Any], Tensor]
Boundaries = tuple[tuple[ActivationSpec, ...], ...]


@checking_options
@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Runs each module that `configure_pipeline` returns as one stage, on its own ranks of a replica.

    Args:
        stages: The number of modules that `configure_pipeline` returns.
        microbatches: The number of parts that a batch is cut into. The default is one per stage.
        schedule: "1f1b" holds the activations of at most `stages` microbatches, and "gpipe" holds those of all.
        shared: Lists of parameter names, or of module names, that were built separately and should be tied.
    """

    stages: int
    microbatches: int | None = None
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    shared: Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        check_count("stages", self.stages)
        if self.microbatches is not None:
            check_count("microbatches", self.microbatches)
        if self.schedule not in SCHEDULES:
            raise ValueError(f"`schedule` must be one of {list(SCHEDULES)}, but is {self.schedule!r}.")
        for names in self.shared:
            is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
            if not is_list or len(set(names)) < 2:
                raise ValueError(
                    "Each entry of `shared` must list names from at least two stages, as in "
                    f'`shared=[["embed.weight", "head.weight"]]`, but an entry is {names!r}.'
                )
        object.__setattr__(self, "shared", tuple(tuple(names) for names in self.shared))


class Stage:
    """Wraps a module from `configure_pipeline`, and calls it with only the keywords that its `forward` takes."""

    def __init__(self, module: nn.Module, model: nn.Module) -> None:
        self.module = module
        self._model = model
        self._outside_model = set(module.modules()) - set(model.modules())
        parameters = inspect.signature(module.forward).parameters.values()
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._names = {parameter.name for parameter in parameters}

    def takes(self, keywords: dict[str, Any]) -> list[str]:
        return [name for name in keywords if self._takes_any or name in self._names]

    def __call__(self, inputs: Any, keywords: dict[str, Any]) -> Any:
        # The model's `train()` and `eval()` don't reach modules that were built in `configure_pipeline`.
        for module in self._outside_model:
            module.training = self._model.training
        arguments = inputs if isinstance(inputs, tuple | list) else (inputs,)
        return self.module(*arguments, **{name: keywords[name] for name in self.takes(keywords)})


def check_keywords(keywords: dict[str, Any], taken: Sequence[Sequence[str]]) -> None:
    if unused := [name for name in keywords if not any(name in names for names in taken)]:
        raise TypeError(
            f"`pipeline_step` got {unused}, which no stage's `forward` takes. Add them to a stage's `forward`."
        )


def run_unsplit(model: nn.Module, batch: Batch, loss_fn: LossFunction | None) -> tuple[Tensor | None, Any]:
    """Run the batch on a rank that holds every stage, and return the loss and the outputs."""
    stages = [Stage(module, model) for module in stages_of(model)]
    check_keywords(batch.keywords, [stage.takes(batch.keywords) for stage in stages])
    outputs = batch.inputs
    for stage in stages:
        outputs = stage(outputs, batch.keywords)
    return None if loss_fn is None else loss_fn(outputs, batch.target), outputs


class PipelineRunner:
    """Runs this rank's stage. Every stage of the pipeline must make the same calls, with the same batches."""

    def __init__(
        self,
        options: Pipeline,
        stage: Stage,
        groups: Groups,
        device: torch.device,
        local_parameters: Sequence[LocalParameter],
        ties: Sequence[Tie],
    ) -> None:
        self._options = options
        self._stage = stage
        self._pipeline = groups.pipeline
        self._device = device
        self._is_last = groups.pipeline.rank == groups.pipeline.size - 1
        self._parameters = local_parameters
        self._stages_sharing = {tie.names[0]: len(tie.stages) for tie in ties}
        self._tied = {item.name: item.parameter for item in local_parameters if item.name in self._stages_sharing}
        self._tied_were_trainable = {name: parameter.requires_grad for name, parameter in self._tied.items()}
        # With FSDP2 every forward pass is a collective, so the data ranks must also probe and run in lockstep.
        self._uses_fsdp = any(groups.replica.gather_objects(bool(fsdp_modules(stage.module))))
        self._lockstep = groups.replica if self._uses_fsdp else groups.pipeline
        self._own_pipeline = [self._lockstep.ranks.index(rank) for rank in groups.pipeline.ranks]
        self._boundaries: dict[int, Boundaries] = {}
        # Few schedules are cached, because each holds receive buffers for a whole batch.
        self._schedule = lru_cache(maxsize=4)(self._build_schedule)

    def run(self, batch: Batch, loss_fn: LossFunction | None, keep_outputs: bool) -> tuple[Tensor, Any]:
        """Return, on every stage, the batch's mean loss and, with `keep_outputs`, the last stage's outputs."""
        groups_by_size = batch.cut(self._options.microbatches or self._options.stages)
        batch_key = self._agree(batch, groups_by_size)
        backward = torch.is_grad_enabled() and loss_fn is not None
        device_type = self._device.type
        autocast = partial(
            torch.autocast,
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
            False,
        )
        loss = torch.zeros(1, dtype=torch.float64, device=self._device)
        kept_outputs: list[Any] = []

        def forward(waiting: Iterator[Batch], boundaries: Boundaries, received: Activations) -> Activations:
            microbatch = next(waiting)
            with autocast():
                outputs = self._call_stage(microbatch, received)
                if not self._is_last:
                    return self._for_next_stage(outputs, boundaries[self._pipeline.rank])
                if keep_outputs:
                    kept_outputs.append(tree_map_only(Tensor, lambda tensor: whole(tensor.detach()).cpu(), outputs))
                if loss_fn is None:
                    return (torch.zeros_like(loss),)
                weighted_loss = _checked_loss(loss_fn(outputs, microbatch.target)) * (microbatch.size / batch.size)
            loss.add_(weighted_loss.detach())
            return (weighted_loss,)

        with self._fresh_gradients() as gradients, torch.set_grad_enabled(backward):
            for index, microbatches in enumerate(groups_by_size):
                key = hash((batch_key, index, backward))
                if key not in self._boundaries:
                    self._boundaries[key] = self._probe(microbatches[0])
                boundaries = self._boundaries[key]
                schedule = self._schedule(len(microbatches), boundaries, backward, torch.is_inference_mode_enabled())
                # The backward passes must not run under the step's autocast.
                with torch.autocast(device_type, enabled=False):
                    schedule.run(partial(forward, iter(microbatches), boundaries))
        self._pipeline.broadcast(loss, self._pipeline.size - 1).wait()
        outputs = None
        if keep_outputs:
            outputs = join_outputs(self._pipeline.broadcast_object(kept_outputs, self._pipeline.size - 1), self._device)
        is_double = any(item.parameter.dtype == torch.float64 for item in self._parameters)
        result = loss[0].to(torch.float64 if is_double else torch.float32)
        if backward:
            result = _PrecomputedBackward.apply(result.requires_grad_(), list(gradients.values()), *gradients)
        return result, outputs

    def _agree(self, batch: Batch, groups_by_size: list[list[Batch]]) -> int:
        """Check that all stages are about to run the same batch. Return a hash of all that decides what they send."""
        changed = {n: p.requires_grad for n, p in self._tied.items() if p.requires_grad != self._tied_were_trainable[n]}
        modes = (torch.is_autocast_enabled(self._device.type), self._stage.module.training)
        trainable = hash((modes, *(item.parameter.requires_grad for item in self._parameters)))
        own = (batch.describe(), tuple(map(len, groups_by_size)), trainable, self._stage.takes(batch.keywords), changed)
        batches, counts, trainables, taken, changes = zip(*self._lockstep.gather_objects(own), strict=True)
        if len(set(counts)) > 1 or len({batches[index] for index in self._own_pipeline}) > 1:
            raise ValueError(
                f"Ranks {self._lockstep.ranks} must run their microbatches together, but their batches differ: "
                f"{batches}. Shard the data by `trainer.strategy.data_shard`, in batches of equal size."
            )
        check_keywords(batch.keywords, taken)
        # `module.requires_grad_()` reaches a shared parameter only on the stages that run that module.
        for change in changes:
            for name, value in change.items():
                if name in self._tied:
                    self._tied[name].requires_grad_(value)
                    self._tied_were_trainable[name] = value
        return hash((batches, trainables))

    def _call_stage(self, microbatch: Batch, received: Activations) -> Any:
        # Copy the inputs: the receive buffers are reused, and as leaf tensors they can't be changed in place.
        inputs = tuple(tensor.clone() for tensor in received) if self._pipeline.rank else microbatch.inputs
        return self._stage(inputs, microbatch.keywords)

    def _for_next_stage(self, outputs: Any, expected: tuple[ActivationSpec, ...] | None = None) -> Activations:
        tensors = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
        if not tensors or not all(isinstance(tensor, Tensor) and not is_dtensor(tensor) for tensor in tensors):
            raise TypeError(
                f"Stage {self._pipeline.rank} must return a plain tensor or a tuple of them, but returned "
                f"{[type(tensor).__name__ for tensor in tensors]}. For a DTensor, set `use_local_output=True`."
            )
        if expected is not None and ActivationSpec.of(tensors) != expected:
            raise RuntimeError(
                f"Stage {self._pipeline.rank} returned {ActivationSpec.of(tensors)}, but {expected} for an earlier "
                "batch of the same shape. Between stages, shapes must not depend on the data's values: pad to a fixed "
                "size."
            )
        # The copy also waits for a tensor-parallel collective that is still in flight.
        return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)

    def _probe(self, microbatch: Batch) -> Boundaries:
        """Find out what each stage passes to the next, with a forward pass that has no side effects."""

        def attempt(stage: int, received: Activations) -> Activations:
            if stage != self._pipeline.rank:
                return ()
            with _without_side_effects(self._stage.module, self._device):
                outputs = self._call_stage(microbatch.copy(), tuple(t.to(self._device) for t in received))
                return tuple(t.detach().cpu().requires_grad_(t.requires_grad) for t in self._for_next_stage(outputs))

        activations: list[Activations] = [()]
        for stage in range(self._pipeline.size - 1):
            activations.append(gather_or_raise(self._pipeline, partial(attempt, stage, activations[-1]))[stage])
        return tuple(ActivationSpec.of(tensors) for tensors in activations[1:])

    def _build_schedule(
        self, microbatches: int, boundaries: Boundaries, backward: bool, _inference_mode: bool
    ) -> StageSchedule:
        return StageSchedule(self._pipeline, self._device, self._options.schedule, microbatches, boundaries, backward)

    @contextmanager
    def _fresh_gradients(self) -> Iterator[dict[Tensor, Tensor]]:
        """Collect the gradients that are computed inside this block, and restore each `.grad` afterwards."""
        fresh: dict[Tensor, Tensor] = {}
        earlier = [item.parameter.grad for item in self._parameters]
        for item in self._parameters:
            item.parameter.grad = None
        yield fresh
        if self._uses_fsdp:
            reshard(self._stage.module)
        for item, gradient in zip(self._parameters, earlier, strict=True):
            if item.parameter.grad is not None:
                fresh[item.parameter] = item.parameter.grad
                # A tied parameter needs the sum over its stages. Scaling here turns the later mean into that sum.
                if item.name in self._stages_sharing:
                    local(item.parameter.grad).mul_(self._stages_sharing[item.name])
            item.parameter.grad = gradient


class _PrecomputedBackward(torch.autograd.Function):
    """A loss whose backward pass returns the gradients that the schedule has already computed.

    So accumulation, `zero_grad` after the forward pass, `manual_backward` and arithmetic on the loss work as usual.
    """

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if (gradients := vars(context).pop("gradients", None)) is None:
            raise RuntimeError("A loss from `pipeline_step` allows one backward pass. Call `pipeline_step` again.")
        for gradient in gradients:
            local(gradient).mul_(factor)
        return None, None, *gradients


def _checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"`loss_fn` must return one number, the mean over its samples, but returned {found}.")
    return whole(loss).reshape(1).double()


@contextmanager
def _without_side_effects(module: nn.Module, device: torch.device) -> Iterator[None]:
    buffers = {
        attribute: (attribute.value, attribute.value.clone())
        for attribute in tensor_attributes(module).values()
        if attribute.is_buffer
    }
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        yield
    reshard(module)
    for attribute, (buffer, before) in buffers.items():
        # A cache that was replaced by one of another shape is kept, because the module may have recorded the change.
        if attribute.value is buffer:
            buffer.data.copy_(before)
        elif attribute.value is not None and attribute.value.shape == buffer.shape:
            attribute.set(before)
