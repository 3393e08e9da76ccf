"""The outer optimizer, as a rule that turns a slice of the mean pseudo-gradient into an update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.sgd import sgd

from lightning_diloco.outer.memory import allocate

State = dict[str, Any]


class Rule(ABC):
    # Rules of one family can take over each other's state.
    family: str
    options: dict[str, Any]

    @abstractmethod
    def update(self, gradient: Tensor, weights: Tensor, state: State, step: int) -> None:
        """Overwrite `gradient` with what is to be subtracted from `weights`."""

    def descend(self, total: Tensor, count: int, weights: Tensor, state: State, step: int) -> None:
        """Move `weights` by the update for the gradient `total / count`, using `total` up."""
        self.update(total.div_(count), weights, state, step)
        weights.sub_(total)


class Nesterov(Rule):
    """DiLoCo's rule, with a momentum that rises from 0 over the first steps."""

    family = "SGD"

    def __init__(self, lr: float, momentum: float, warmup_steps: int) -> None:
        self.lr, self.momentum, self.warmup_steps = lr, momentum, warmup_steps
        self.options = {"outer_lr": lr, "outer_momentum": momentum, "momentum_warmup_steps": warmup_steps}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: int) -> None:
        momentum, velocity = self._momentum(step), self._velocity(state, gradient)
        torch.add(gradient, velocity, alpha=momentum, out=velocity)
        gradient.add_(velocity, alpha=momentum).mul_(self.lr)

    def descend(self, total: Tensor, count: int, weights: Tensor, state: State, step: int) -> None:
        """One pass over memory instead of five."""
        rule: Any = {
            "lr": self.lr,
            "momentum": self._momentum(step),
            "nesterov": True,
            "dampening": 0,
            "weight_decay": 0,
        }
        scale = torch.full((), count, dtype=torch.float32, device=total.device)
        sgd([weights], [total], [self._velocity(state, total)], fused=True, grad_scale=scale, maximize=False, **rule)

    def _momentum(self, step: int) -> float:
        return self.momentum * (min(1, step / self.warmup_steps) if self.warmup_steps else 1)

    def _velocity(self, state: State, like: Tensor) -> Tensor:
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = allocate(len(like), like.dtype, like.device, pin=False).zero_()
        return state["momentum_buffer"]


class TorchRule(Rule):
    """Any element-wise `torch.optim` optimizer."""

    def __init__(self, build: Callable[[Iterable], Optimizer]) -> None:
        self._build = build
        try:
            optimizer = self._check_on_slices()
        except Exception as error:
            name = getattr(getattr(build, "func", build), "__name__", build)
            raise ValueError(
                f"`outer_optimizer` ({name}) must build an element-wise optimizer, such as SGD or Adam, from a list of "
                f"parameters, because it is stepped on flat slices of the model. This one can't be used: {error}"
            ) from error
        self.family = type(optimizer).__name__
        self.options = {"outer_optimizer": f"{self.family} {optimizer.defaults}"}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: int) -> None:
        moved = nn.Parameter(weights.clone())
        moved.grad = gradient
        optimizer = self._build([moved])
        optimizer.state[moved].update(state)
        optimizer.step()
        state.update(optimizer.state[moved])
        torch.sub(weights, moved.detach(), out=gradient)

    def _check_on_slices(self) -> Optimizer:
        """Trying it finds the optimizers that no list of names would: LAMB, LARS, Shampoo and their kin."""
        weights = torch.linspace(-1, 2, 8, dtype=torch.float64, device="cpu")
        whole = nn.Parameter(weights.clone())
        optimizer = self._build([whole])
        states: list[State] = [{}, {}]
        for step in range(3):
            gradient = (weights + step).exp()
            whole.grad = gradient.clone()
            optimizer.step()
            for gradient_half, weights_half, state in zip(gradient.chunk(2), weights.chunk(2), states, strict=True):
                self.update(gradient_half, weights_half, state, step)
            weights -= gradient
        if not torch.allclose(weights, whole, rtol=1e-9, atol=1e-12):
            raise ValueError(f"{type(optimizer).__name__} gives another result on two halves than on the whole.")
        return optimizer
