"""Lets a `torch.optim` optimizer serve as the outer optimizer."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.algorithm.arithmetic import OptimizerState


class TorchOuterOptimizer:
    """Steps flat slices of the global weights with any element-wise `torch.optim` optimizer."""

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
        self.description = f"{self.family} {optimizer.defaults}"

    def update(self, gradient: Tensor, weights: Tensor, state: OptimizerState) -> None:
        """Overwrite `gradient` with what is to be subtracted from `weights`."""
        moved = nn.Parameter(weights.clone())
        moved.grad = gradient
        optimizer = self._build([moved])
        optimizer.state[moved].update(state)
        if "step" in state and (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")):
            optimizer.state[moved]["step"] = state["step"].to(moved.device)  # a checkpoint loads it onto the CPU
        optimizer.step()
        state.update(optimizer.state[moved])
        torch.sub(weights, moved.detach(), out=gradient)

    def _check_on_slices(self) -> Optimizer:
        """Check that stepping two halves gives the same result as stepping the whole, and return the optimizer.

        Unlike a list of names, this test catches any optimizer that isn't element-wise, such as LAMB, LARS or Shampoo.
        """
        weights = torch.linspace(-1, 2, 8, dtype=torch.float64, device="cpu")
        whole = nn.Parameter(weights.clone())
        optimizer = self._build([whole])
        states: list[OptimizerState] = [{}, {}]
        for step in range(3):
            gradient = (weights + step).exp()
            whole.grad = gradient.clone()
            optimizer.step()
            for gradient_half, weights_half, state in zip(gradient.chunk(2), weights.chunk(2), states, strict=True):
                self.update(gradient_half, weights_half, state)
            weights -= gradient
        if not torch.allclose(weights, whole, rtol=1e-9, atol=1e-12):
            raise ValueError(f"{type(optimizer).__name__} gives another result on two halves than on the whole.")
        return optimizer
