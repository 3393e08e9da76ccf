"""Refuses inner optimizers that keep weights of their own, and so would undo every sync."""

import warnings
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.comm.tensors import local, parameters_of

# The number of steps in a trial before and after its weights are replaced.
# There must be enough for Lookahead, for example, which acts only at every fifth or sixth step.
_STEPS_BEFORE, _STEPS_AFTER = 3, 16
_REMEDY = "Use an optimizer that steps the model's own weights, such as AdamW"


def check_optimizers(optimizers: Sequence[Optimizer], model: nn.Module, former: Iterable[Tensor] = ()) -> None:
    """Raise if an optimizer keeps weights of its own.

    `former` lists parameters that the model has since replaced. Stepping those is another fault, with its own error.
    """
    _check_no_master_copies(optimizers, model, former)
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if not type(optimizer).__module__.startswith("torch.") and _remembers_weights(optimizer):
            raise ValueError(
                f"`{name}` keeps a copy or an average of the weights and steps from that, so it would undo every sync. "
                f'{_REMEDY}: with `precision="bf16-mixed"` in place of master weights, and with `WeightAveraging` in '
                "place of an averaged iterate."
            )


def _check_no_master_copies(optimizers: Sequence[Optimizer], model: nn.Module, former: Iterable[Tensor]) -> None:
    own = {*model.parameters(), *former}
    stepped = {p: optimizer for optimizer in optimizers for p in parameters_of(optimizer)}
    idle = [(name, p) for name, p in model.named_parameters() if p.requires_grad and p not in stepped]
    for tensor in (tensor for tensor in stepped if tensor not in own):
        for name in (name for name, parameter in idle if parameter.shape == tensor.shape):
            raise ValueError(
                f"`{type(stepped[tensor]).__name__}` steps a tensor outside the model in place of {name}. Copying it "
                f'into the model would undo every sync. {_REMEDY}, with `precision="bf16-mixed"`.'
            )


def _remembers_weights(optimizer: Optimizer) -> bool:
    """Test whether the optimizer remembers earlier weights.

    Two tiny copies of it start from different weights, and are later given the same weights.
    If the copies then move apart, they remember.
    """
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            first, second = (_trial(_Miniature(start).of(optimizer)) for start in (1.0, 2.0))
    except Exception as error:
        warnings.warn(
            f"Could not check that `{type(optimizer).__name__}` steps the model's own weights. If it keeps master "
            f"weights or an iterate of its own, it undoes every sync. Cause: {error!r}",
            stacklevel=1,
        )
        return False
    return any((a - b).abs().max() > 0.05 for a, b in zip(first, second, strict=True) if a.numel())


def _trial(optimizer: Any) -> list[Tensor]:
    parameters = parameters_of(optimizer)
    for group in optimizer.param_groups:
        # The rate is small enough for the steps to be negligible, but not the 0 at which a warm-up starts.
        group["lr"] = torch.full_like(group["lr"], 1e-4) if isinstance(group.get("lr"), Tensor) else 1e-4

    def closure() -> Tensor:
        for parameter in parameters:
            parameter.grad = _pattern(parameter, 0.5) - 0.55 if parameter.requires_grad else None
        return torch.ones(())

    getattr(optimizer, "train", lambda: None)()
    for step in range(_STEPS_BEFORE + _STEPS_AFTER):
        if step == _STEPS_BEFORE:
            for parameter in parameters:
                parameter.detach().copy_(_pattern(parameter, 3.0))
        closure()
        optimizer.step(closure)
    return [parameter.detach() for parameter in parameters]


def _pattern(like: Tensor, start: float) -> Tensor:
    steps = torch.arange(like.numel(), device=like.device).view(like.shape) % 7
    return (start + steps / 64).to(like.dtype)


class _Miniature:
    """Copies an optimizer and any optimizers that it wraps.

    Every tensor is cut down to a few values, and floats are filled with a pattern that begins at `start`.
    """

    def __init__(self, start: float) -> None:
        self._start = start
        self._copies: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value)
        return self._copies[id(value)]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            small = local(value)[(slice(4),) * value.dim()].clone()
            if (small.is_floating_point() or small.is_complex()) and (small.dim() or isinstance(value, nn.Parameter)):
                small = _pattern(small, self._start)
            return nn.Parameter(small, value.requires_grad) if isinstance(value, nn.Parameter) else small
        if isinstance(value, nn.Module):
            raise TypeError("the optimizer holds the model itself, which a trial must not touch")
        if isinstance(value, dict):
            copy = value.copy()
            copy.clear()
            copy.update({self.of(key): self.of(entry) for key, entry in value.items()})
            return copy
        if type(value) in (list, tuple, set):
            return type(value)(map(self.of, value))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.of(value.__self__))
        if hasattr(value, "param_groups") and hasattr(value, "step"):
            self._copies[id(value)] = copy = object.__new__(type(value))
            for name, attribute in vars(value).items():
                # Hooks, and the `step` that a scheduler or ZeRO-1 has wrapped, lead back to the real optimizer.
                if name not in ("step", "sharded_step", "owned_range"):
                    vars(copy)[name] = {} if name.endswith("_hooks") else self.of(attribute)
            return copy
        return value
