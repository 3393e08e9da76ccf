"""The arithmetic around the outer step, on flat tensors. `G` is the global weights, and `x` the local weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

OptimizerState = dict[str, Any]


def is_elementwise(entry: object) -> bool:
    """Return whether an entry of an optimizer's state has one value for each weight, unlike a step count."""
    return isinstance(entry, Tensor) and entry.dim() > 0


def pseudo_gradient(global_weights: Tensor, local_weights: Tensor, out: Tensor) -> Tensor:
    return torch.sub(global_weights, local_weights, out=out)


def squared_difference(global_weights: Tensor, local_weights: Tensor, out: Tensor) -> Tensor:
    """Compute `(G - x) ** 2` with the MSE loss, the only torch kernel that does it in one pass."""
    if (local_weights.dtype, local_weights.device) != (out.dtype, out.device):
        local_weights = out.copy_(local_weights)
    return torch.ops.aten.mse_loss.out(global_weights, local_weights, 0, out=out)  # 0: no reduction


def greatest(magnitudes: Tensor, dim: int) -> Tensor:
    """Return the maximum of non-negative floats along `dim`, keeping that dimension.

    The floats are compared as integers, which is faster. Their bits have the same order, with NaN on top.
    """
    bits = magnitudes.view(torch.int32 if magnitudes.dtype == torch.float32 else torch.int64)
    return bits.amax(dim, keepdim=True).view(magnitudes.dtype)


def sum_and_greatest(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum and the maximum of `squares`. A NaN whose sign bit is set shows only in the sum."""
    return squares.sum(0, keepdim=True), greatest(squares, 0)


def add_up(gradients: Sequence[Tensor], products: "InnerProducts") -> Tensor:
    """Add the gradients, in order, into the first one. Record their inner products in `products`."""
    total = gradients[0]
    for gradient in gradients[1:]:
        products.cross_terms.append(torch.dot(total, gradient))
        total.add_(gradient)
    products.squares.append(torch.dot(total, total))
    return total


def copy_zeros(source: Tensor, target: Tensor) -> None:
    """Set `target` to zero wherever `source` is zero."""
    # Most tensors have none, and a CPU finds that out far faster than it applies a mask. A GPU would be waited for.
    if not (source.is_cpu and source.numpy().all()):
        target.masked_fill_(source == 0, 0)


def descend(global_weights: Tensor, update: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.sub(global_weights, update, out=global_weights if out is None else out)


class InnerProducts:
    """The inner products that `add_up` records. They stay on the device until `norm_and_drift` is called."""

    def __init__(self) -> None:
        self.squares: list[Tensor] = []
        self.cross_terms: list[Tensor] = []

    def norm_and_drift(self, replicas: int) -> tuple[float, float]:
        """Return the squared norm of the mean, and the replicas' mean squared distance from that mean."""
        products = torch.stack([*self.squares, *self.cross_terms]).tolist() if self.squares else []
        square = sum(products[: len(self.squares)])
        cross = sum(products[len(self.squares) :])
        # The square of a sum is the sum of the squares plus twice the cross terms. Using that identity saves a pass.
        return square / replicas**2, (square - 2 * cross) / replicas - square / replicas**2
