"""The arithmetic around the outer step, on flat tensors. `G` is the global weights, and `x` a replica's local ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

OptimizerState = dict[str, Any]


def is_elementwise(entry: object) -> bool:
    """Whether an entry of an optimizer's state has a value for each weight, unlike a count of steps."""
    return isinstance(entry, Tensor) and entry.dim() > 0


def pseudo_gradient(global_weights: Tensor, local_weights: Tensor, out: Tensor) -> Tensor:
    return torch.sub(global_weights, local_weights, out=out)


def squared_difference(global_weights: Tensor, local_weights: Tensor, out: Tensor) -> Tensor:
    """`(G - x) ** 2` in one pass, which of torch's kernels only this loss makes."""
    if (local_weights.dtype, local_weights.device) != (out.dtype, out.device):
        local_weights = out.copy_(local_weights)
    return torch.ops.aten.mse_loss.out(global_weights, local_weights, 0, out=out)  # 0: no reduction


def greatest(magnitudes: Tensor, dim: int) -> Tensor:
    """Keeps `dim`. Floats without a sign have the order of their bits, with NaN on top, and integers compare faster."""
    bits = magnitudes.view(torch.int32 if magnitudes.dtype == torch.float32 else torch.int64)
    return bits.amax(dim, keepdim=True).view(magnitudes.dtype)


def sum_and_greatest(squares: Tensor) -> tuple[Tensor, Tensor]:
    """A NaN may have a sign, and then shows in the sum alone."""
    return squares.sum(0, keepdim=True), greatest(squares, 0)


def add_up(gradients: Sequence[Tensor], products: "InnerProducts") -> Tensor:
    """Sum into the first, in order."""
    total = gradients[0]
    for gradient in gradients[1:]:
        products.cross_terms.append(torch.dot(total, gradient))
        total.add_(gradient)
    products.squares.append(torch.dot(total, total))
    return total


def descend(global_weights: Tensor, update: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.sub(global_weights, update, out=global_weights if out is None else out)


class InnerProducts:
    """What `add_up` learns on its way. It stays on the device until `norm_and_drift`."""

    def __init__(self) -> None:
        self.squares: list[Tensor] = []
        self.cross_terms: list[Tensor] = []

    def norm_and_drift(self, replicas: int) -> tuple[float, float]:
        """The norm of the mean, and the replicas' root mean square distance from it, both squared."""
        products = torch.stack([*self.squares, *self.cross_terms]).tolist() if self.squares else []
        square, cross = sum(products[: len(self.squares)]), sum(products[len(self.squares) :])
        # The square of a sum is the sum of the squares and twice the cross terms. Going that way saves a pass.
        return square / replicas**2, (square - 2 * cross) / replicas - square / replicas**2
