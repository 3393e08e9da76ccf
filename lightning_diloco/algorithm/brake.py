"""The brake lowers a matrix's trust when its pseudo-gradient points against the earlier ones.

That happens when the replicas converge within a round, as in a linear model. A boosted step would then overshoot
and diverge.

A brake's state is one tensor: the trust, followed by a decaying sum of sketches of past pseudo-gradients.
The state is never converted to a Python number, so no merge has to wait for the device.
"""

import torch
from torch import Tensor

# A prime, so that the folds don't line up with the rows of most layers.
# If they did, the sketch of a low-rank matrix would be mostly noise.
SKETCH_SIZE = 1021
# Remembering only one round is not enough, because sparse updates and short rounds oscillate slowly.
_DECAY = 0.9
_SENSITIVITY = 0.5
_RECOVERY = 0.025
# If the trust recovers faster, the step overshoots again, and a sparse embedding table never settles.
_LARGEST_RISE = 0.05


def initial_state(dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    state = torch.zeros(1 + SKETCH_SIZE, dtype=dtype, device=device)
    state[0] = 1
    return state


def advance(state: Tensor | None, mean: Tensor) -> Tensor:
    """Return the state after a sync with this mean pseudo-gradient. `state` itself is not changed."""
    state = initial_state(mean.dtype, mean.device) if state is None else state.to(mean.device)
    trust = state[:1]
    past = state[1:]
    current = sketch(mean)
    # Normalize first, because the squares of tiny values would underflow.
    direction = current / current.abs().max()
    alignment = torch.dot(direction, past) / torch.dot(direction, current)
    # A sketch of zeros gives NaN, and leaves the trust as it is.
    change = (_SENSITIVITY * alignment + _RECOVERY).nan_to_num(0).clamp(max=_LARGEST_RISE)
    return torch.cat([(trust + change).clamp(0, 1), _DECAY * past + current])


def sketch(values: Tensor) -> Tensor:
    """Reduce the values to `SKETCH_SIZE` sums, in a way that roughly preserves inner products.

    The values are cut into folds of that size, and the folds are added up, each with a fixed sign.
    """
    flat = values.reshape(-1)
    whole_folds = values.numel() // SKETCH_SIZE
    folds, rest = flat.tensor_split([whole_folds * SKETCH_SIZE])
    signs = _signs(whole_folds + 1, flat.device).to(flat.dtype)
    sums = signs[:-1] @ folds.view(whole_folds, SKETCH_SIZE)
    sums[: len(rest)] += signs[-1] * rest
    return sums


def _signs(count: int, device: torch.device) -> Tensor:
    """Return `count` fixed, pseudo-random signs.

    They come from an integer hash, because a stored sketch must stay valid when torch's random generators change.
    """
    mixed = torch.arange(count, device=device)
    for _ in range(3):
        mixed = ((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & 0xFFFFFFFF
    return 1 - 2 * (mixed >> 31)
