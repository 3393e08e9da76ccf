"""Evens out a matrix's singular values with Newton-Schulz steps."""

import torch
from torch import Tensor

# Muon's polynomial. Each step takes a singular value s to a * s + b * s**3 + c * s**5, and so towards 1.
_A, _B, _C = 3.4445, -4.775, 2.0315
# The Gram matrix is formed anew after this many steps, because each step magnifies its rounding errors twelve times.
_STEPS_A_GRAM = 3
# A symmetric product is computed in strips of this height. Lower ones would be slower than the work that they save.
_CPU_STRIP_ROWS = 128


def flatten(matrix: Tensor, steps: int) -> Tensor:
    """A matrix with the same singular vectors and nearly equal singular values, scaled to lie closest to `matrix`.

    Directions that `matrix` lacks stay absent, and so zero stays zero.
    """
    tiny, is_tall = torch.finfo(matrix.dtype).tiny, len(matrix) > matrix.shape[1]
    # By the largest value first, because the square of a tiny one would underflow.
    smallest, largest = matrix.aminmax()
    flat = matrix / torch.maximum(largest, -smallest).clamp(min=tiny)
    for done in range(0, steps, _STEPS_A_GRAM):
        gram = _symmetric_product(flat.T, flat) if is_tall else _symmetric_product(flat, flat.T)
        # The steps need singular values of at most 1 to begin with. The last line restores the scale.
        squared_norm = gram.trace().clamp(min=tiny) if done == 0 else 1.0
        factor = _factor(gram.div_(squared_norm), min(_STEPS_A_GRAM, steps - done)).div_(squared_norm**0.5)
        flat = flat @ factor if is_tall else factor @ flat
    values = flat.view(-1)
    return flat.mul_(torch.dot(matrix.reshape(-1), values) / torch.dot(values, values).clamp(min=tiny))


def multiplications(rows: int, columns: int) -> int:
    """In proportion to the time of three steps: two products with the long side, and nine on the Gram matrix."""
    short, long = sorted((rows, columns))
    return short**2 * (2 * long + 9 * short)


def _factor(gram: Tensor, steps: int) -> Tensor:
    """The matrix whose product with X is X after `steps` steps. It follows from X's Gram matrix alone."""
    total = None
    for remaining in reversed(range(steps)):
        factor = _symmetric_product(gram, gram).mul_(_C).add_(gram, alpha=_B)
        factor.diagonal().add_(_A)
        total = factor if total is None else _symmetric_product(total, factor)
        if remaining:
            gram = _symmetric_product(_symmetric_product(factor, gram), factor)
    assert total is not None
    return total


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where that is known to be symmetric. A CPU computes the upper half and mirrors it."""
    size = len(left)
    if not left.is_cpu or size < 2 * _CPU_STRIP_ROWS:
        return left @ right
    product = left.new_empty(size, size)
    for start in range(0, size, _CPU_STRIP_ROWS):
        stop = start + _CPU_STRIP_ROWS
        torch.mm(left[start:stop], right[:, start:], out=product[start:stop, start:])
        product[stop:, start:stop] = product[start:stop, stop:].T
    return product
