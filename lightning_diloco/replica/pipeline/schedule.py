"""Moves microbatches through the stages of a pipeline, using torch's schedules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from lightning_diloco.comm.context import Context

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}

Activations = tuple[Tensor, ...]


class ActivationSpec(NamedTuple):
    """Describes a tensor that one stage passes to the next."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> tuple["ActivationSpec", ...]:
        return tuple(ActivationSpec(tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for tensor in tensors)


class _StageModule(nn.Module):
    """Runs a stage on `device`. Its inputs are received on the device `wire`, and its outputs are sent from there."""

    def __init__(self, device: torch.device, wire: torch.device) -> None:
        super().__init__()
        self._device = device
        self._wire = wire
        self._function: Callable[[Activations], Activations] | None = None

    def use(self, function: Callable[[Activations], Activations] | None) -> None:
        self._function = function

    def forward(self, *received: Tensor) -> Tensor | Activations:
        assert self._function is not None
        outputs = self._function(tuple(tensor.to(self._device) for tensor in received))
        outputs = tuple(tensor.to(self._wire) for tensor in outputs)
        return outputs[0] if len(outputs) == 1 else outputs


class StageSchedule:
    """A schedule and its receive buffers, for `microbatches` of one shape.

    `boundaries` describes the tensors between each two stages, and torch sees only those tensors.
    The first stage's inputs and the last stage's outputs stay with the caller, so they may be of any type.
    torch is given every shape, because it would otherwise run the stages on uninitialised memory to find the shapes.
    """

    def __init__(
        self,
        context: Context,
        device: torch.device,
        schedule: str,
        microbatches: int,
        boundaries: Sequence[Sequence[ActivationSpec]],
        backward: bool,
    ) -> None:
        # Gloo's sends and receives would treat device pointers as host pointers.
        wire = device if context.carries_cuda else torch.device("cpu")
        self._is_first = context.rank == 0
        self._module = _StageModule(device, wire)
        self._dummy_batch = torch.zeros(microbatches, dtype=torch.float32, device=wire)
        ends = [
            [ActivationSpec((1,), torch.float32, False)],
            *boundaries,
            [ActivationSpec((1,), torch.float64, backward)],
        ]
        inputs, outputs = (
            tuple(torch.empty(s.shape, dtype=s.dtype, device="meta", requires_grad=s.requires_grad) for s in specs)
            for specs in ends[context.rank : context.rank + 2]
        )
        stage = PipelineStage(self._module, context.rank, context.size, wire, inputs, outputs, group=context.group)
        # With fewer microbatches than stages, 1F1B refuses to run, and GPipe needs no more memory than 1F1B would.
        kind = SCHEDULES[schedule if backward and microbatches >= context.size else "gpipe"]
        # torch's own scaling would also divide the gradients that earlier batches have accumulated.
        built = kind(stage, microbatches, (lambda loss, _: loss.sum()) if backward else None, scale_grads=False)
        self._step = partial(built.step, target=self._dummy_batch)

    def run(self, forward: Callable[[Activations], Activations]) -> None:
        """Call `forward` once for each microbatch, in order, and run the backward passes if there are any.

        `forward` takes the previous stage's outputs. On the last stage it returns the loss, as one float64 value.
        """
        self._module.use(forward)
        try:
            inputs = [self._dummy_batch] if self._is_first else []
            self._step(*inputs)
        finally:
            self._module.use(None)
