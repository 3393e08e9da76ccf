"""Moves microbatches through the stages of a pipeline, on torch's schedules."""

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
    """A tensor that one stage hands to the next."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> tuple["ActivationSpec", ...]:
        return tuple(ActivationSpec(tuple(tensor.shape), tensor.dtype, tensor.requires_grad) for tensor in tensors)


class _Caller(nn.Module):
    """Runs a stage on `device`, between tensors that are sent from and received on `wire`."""

    def __init__(self, device: torch.device, wire: torch.device) -> None:
        super().__init__()
        self._device, self._wire = device, wire
        self._function: Callable[[Activations], Activations] | None = None

    def use(self, function: Callable[[Activations], Activations] | None) -> None:
        self._function = function

    def forward(self, *received: Tensor) -> Tensor | Activations:
        assert self._function is not None
        outputs = self._function(tuple(tensor.to(self._device) for tensor in received))
        outputs = tuple(tensor.to(self._wire) for tensor in outputs)
        return outputs[0] if len(outputs) == 1 else outputs


class StageSchedule:
    """A schedule for `microbatches` of one shape, with its receive buffers. `boundaries` lie between the stages.

    torch only sees tensors between stages. The first stage's inputs and the last one's outputs stay with the
    caller, so they may be anything. It is given every shape, or it would run the stages on uninitialised memory.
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
        # Gloo's sends and receives would take a device's pointers for the host's.
        wire = device if context.carries_cuda else torch.device("cpu")
        self._is_first, self._caller = context.rank == 0, _Caller(device, wire)
        self._tokens = torch.zeros(microbatches, dtype=torch.float32, device=wire)
        ends = [
            [ActivationSpec((1,), torch.float32, False)],
            *boundaries,
            [ActivationSpec((1,), torch.float64, backward)],
        ]
        inputs, outputs = (
            tuple(torch.empty(s.shape, dtype=s.dtype, device="meta", requires_grad=s.requires_grad) for s in specs)
            for specs in ends[context.rank : context.rank + 2]
        )
        stage = PipelineStage(self._caller, context.rank, context.size, wire, inputs, outputs, group=context.group)
        # With fewer microbatches than stages the two schedules hold equally much, and 1F1B refuses to run.
        kind = SCHEDULES[schedule if backward and microbatches >= context.size else "gpipe"]
        # torch's own scaling would divide what earlier batches have accumulated, too.
        built = kind(stage, microbatches, (lambda loss, _: loss.sum()) if backward else None, scale_grads=False)
        self._step = partial(built.step, target=self._tokens)

    def run(self, forward: Callable[[Activations], Activations]) -> None:
        """Call `forward` once for each microbatch, in order, and run the backward passes if there are any.

        It takes what the previous stage returned. On the last stage it returns the loss, as one float64 value.
        """
        self._caller.use(forward)
        try:
            self._step(*[self._tokens] * self._is_first)
        finally:
            self._caller.use(None)
