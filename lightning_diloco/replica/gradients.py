"""Averages and clips the gradients of a model that is spread over a replica's ranks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.tensors import local, redistribute_gradient
from lightning_diloco.replica.placement import LocalParameter, by_context

# A rank's part of a gradient, and how many ranks of the replica have that same part.
GradientShard = tuple[Tensor, int]


def with_gradients(parameters: Sequence[Tensor], context: Context) -> list[Tensor]:
    """Return the parameters that have a gradient on any rank.

    On this rank each of them gets a dense gradient, which is all zeros if there was none.
    """
    users = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32, device="cpu")
    context.all_reduce(users).wait()
    used = [parameter for parameter, count in zip(parameters, users.tolist(), strict=True) if count]
    for parameter in used:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    return used


def local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def average_gradients(local_parameters: Sequence[LocalParameter], over_data: bool) -> None:
    """Give the ranks that hold the same part of a parameter the same gradient. A second call changes nothing.

    Tensor ranks should agree already. They take part because dropout or a kernel's rounding could make them drift.
    """
    for item in local_parameters:
        redistribute_gradient(item.parameter)
    shared = (
        (item.holders if over_data else item.holders_in_data_rank, item.name, item.parameter)
        for item in local_parameters
    )
    for context, parameters in by_context(entry for entry in shared if entry[0].size > 1):
        context.all_reduce(local_gradients(with_gradients(parameters, context)), "mean").wait()


def spread_overflow(parameters: Sequence[Tensor], context: Context) -> None:
    """Make a gradient infinite on all ranks if it overflowed on any, so that their GradScalers skip the same steps."""
    used = with_gradients(parameters, context)
    if gradients := [gradient for gradient in local_gradients(used) if gradient.numel()]:
        overflows = torch.stack([~gradient.isfinite().all() for gradient in gradients]).int()
        context.all_reduce(overflows).wait()
        for gradient, overflow in zip(gradients, overflows.bool(), strict=True):
            gradient.masked_fill_(overflow, torch.inf)


def clip_by_norm(parts: Sequence[GradientShard], limit: float, replica: Context, device: torch.device) -> Tensor:
    """Scale the gradients so that their norm over the whole model is at most `limit`. Return the norm that they had."""
    squares = [torch.zeros((), dtype=torch.float64, device=device)]
    for part, copies in parts:
        values = part.coalesce().values() if part.is_sparse else part
        norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(part.dtype, torch.float32))
        squares.append(norm.double().square() / copies)
    total = torch.stack(squares).sum()
    replica.all_reduce(total).wait()
    factor = (limit / (total.sqrt() + 1e-6)).clamp(max=1)
    for part, _ in parts:
        part.mul_(factor)
    return total.sqrt().float()


def clip_by_value(parts: Sequence[GradientShard], limit: float) -> None:
    for part, _ in parts:
        part.clamp_(-limit, limit)
