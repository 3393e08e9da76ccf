"""Evens out a matrix's singular values with Newton-Schulz steps."""

import torch
from torch import Tensor

from lightning_diloco.algorithm.memory import Scratch, fresh_scratch

# Muon's polynomial. Each step takes a singular value s to a * s + b * s**3 + c * s**5, and so towards 1.
_A, _B, _C = 3.4445, -4.775, 2.0315
# The Gram matrix is formed anew after this many steps, because each step magnifies its rounding errors twelve times.
_STEPS_PER_GRAM = 3
# A CPU computes a large symmetric product in strips of this many rows. Thinner strips cost more time than they save.
_CPU_STRIP_ROWS = 128


def flatten(matrix: Tensor, steps: int, scratch: Scratch = fresh_scratch) -> Tensor:
    """Return a matrix with the singular vectors of `matrix` and nearly equal singular values.

    The result is scaled to lie closest to `matrix`, and is stored in scratch memory.
    Singular values of zero stay zero, so a zero matrix stays zero.
    The largest value of `matrix` should be near 1, so that squares neither underflow nor overflow.
    """
    tiny = torch.finfo(matrix.dtype).tiny
    is_tall = len(matrix) > matrix.shape[1]
    side = min(matrix.shape)
    gram, *spares = scratch("gram", (4, side, side), matrix.dtype, matrix.device)
    flat = matrix
    for done in range(0, steps, _STEPS_PER_GRAM):
        left, right = (flat.T, flat) if is_tall else (flat, flat.T)
        _symmetric_product(left, right, out=gram)
        # The first step needs singular values of at most 1. The last line restores the scale.
        squared_norm = gram.trace().clamp(min=tiny) if done == 0 else 1.0
        factor = _factor(gram.div_(squared_norm), min(_STEPS_PER_GRAM, steps - done), *spares).div_(squared_norm**0.5)
        out = scratch(("flat", done), tuple(matrix.shape), matrix.dtype, matrix.device)
        flat = torch.mm(flat, factor, out=out) if is_tall else torch.mm(factor, flat, out=out)
    values = flat.view(-1)
    return flat.mul_(torch.dot(matrix.reshape(-1), values) / torch.dot(values, values).clamp(min=tiny))


def multiplications(rows: int, columns: int) -> int:
    """Estimate the multiplications in three steps: two products with the long side, and nine on the Gram matrix."""
    short, long = sorted((rows, columns))
    return short**2 * (2 * long + 9 * short)


def _factor(gram: Tensor, steps: int, total: Tensor, factor: Tensor, spare: Tensor) -> Tensor:
    """Return the factor that applies `steps` Newton-Schulz steps to a matrix X in one product.

    It is computed from X's Gram matrix, which is overwritten.
    """
    for step in range(steps):
        _commuting_product(gram, gram, out=factor).mul_(_C).add_(gram, alpha=_B).diagonal().add_(_A)
        if step == 0:
            total.copy_(factor)
        else:
            total, spare = _commuting_product(total, factor, out=spare), total
        if step < steps - 1:
            _commuting_product(_commuting_product(factor, gram, out=spare), factor, out=gram)
    return total


def _commuting_product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Multiply two symmetric matrices that commute. For strips, `right` is read as its transpose, which is faster."""
    return _symmetric_product(left, right.T if _has_strips(out) else right, out)


def _symmetric_product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Compute `left @ right`, which must be symmetric. A CPU computes only the upper half and mirrors it."""
    if not _has_strips(out):
        return torch.mm(left, right, out=out)
    for start in range(0, len(out), _CPU_STRIP_ROWS):
        stop = start + _CPU_STRIP_ROWS
        _multiply_strip(left[start:stop], right[:, start:], out[start:stop, start:])
        out[stop:, start:stop] = out[start:stop, stop:].contiguous().T  # a packed strip is transposed faster
    return out


def _has_strips(product: Tensor) -> bool:
    return product.is_cpu and len(product) >= 2 * _CPU_STRIP_ROWS


def _multiply_strip(left: Tensor, right: Tensor, out: Tensor) -> None:
    """Compute `left @ right`. On AMD's CPUs oneDNN is twice as fast as `torch.mm`, given operands in its own order."""
    is_in_order = left.is_contiguous() and right.T.is_contiguous()
    if is_in_order and out.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        out.copy_(torch.nn.functional.linear(left.to_mkldnn(), right.T).to_dense())
    else:
        torch.mm(left, right, out=out)
