"""Lowers a matrix's trust when its pseudo-gradient points back along the way that it came.

That happens where the replicas arrive within a round, as in a linear model. A boost would then overshoot and diverge.
A brake's state is one tensor: the trust, and then a decaying sum of sketches of past pseudo-gradients.
It is never read as a number, so that no matrix has to wait for the device.
"""

import torch
from torch import Tensor

# A prime, or the folds would line up with the rows of most layers, and a sketch of a low rank would be mostly noise.
SKETCH_SIZE = 1021
# One round of memory would be too short: sparse updates and short rounds swing slowly.
_DECAY = 0.9
_SENSITIVITY, _RECOVERY = 0.5, 0.025
# Trust that comes back faster overshoots again, and a sparse table then never settles.
_LARGEST_RISE = 0.05


def initial_state(dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    state = torch.zeros(1 + SKETCH_SIZE, dtype=dtype, device=device)
    state[0] = 1
    return state


def advance(state: Tensor | None, mean: Tensor) -> Tensor:
    """The state after a sync with this mean pseudo-gradient. The old one stays as it is."""
    state = initial_state(mean.dtype, mean.device) if state is None else state.to(mean.device)
    trust, past, current = state[:1], state[1:], sketch(mean)
    # Scaled, because the squares of tiny values would vanish.
    direction = current / current.abs().max()
    alignment = torch.dot(direction, past) / torch.dot(direction, current)
    # A sketch of zeros gives NaN, and leaves the trust as it is.
    change = (_SENSITIVITY * alignment + _RECOVERY).nan_to_num(0).clamp(max=_LARGEST_RISE)
    return torch.cat([(trust + change).clamp(0, 1), _DECAY * past + current])


def sketch(values: Tensor) -> Tensor:
    """Fold the values into `SKETCH_SIZE` sums, with a fixed sign for each fold. That roughly keeps inner products."""
    flat, whole_folds = values.reshape(-1), values.numel() // SKETCH_SIZE
    folds, rest = flat.tensor_split([whole_folds * SKETCH_SIZE])
    signs = _signs(whole_folds + 1, flat.device).to(flat.dtype)
    sums = signs[:-1] @ folds.view(whole_folds, SKETCH_SIZE)
    sums[: len(rest)] += signs[-1] * rest
    return sums


def _signs(count: int, device: torch.device) -> Tensor:
    """From an integer hash, because a stored sketch must outlast changes to torch's random generators."""
    mixed = torch.arange(count, device=device)
    for _ in range(3):
        mixed = ((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & 0xFFFFFFFF
    return 1 - 2 * (mixed >> 31)
