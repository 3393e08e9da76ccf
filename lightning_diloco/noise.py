"""Gives each site random numbers of its own. Every site has a rank 0, so a script would seed them all alike."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_diloco.checkpoint import random_state
from lightning_diloco.patches import Patch


def mixed_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence([number % 2**64 for number in numbers]).generate_state(1)[0])


def _seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def seed_for_site(replica: int, step: int) -> None:
    """Seed Python, NumPy and torch anew, from their state so far. Replica 0 keeps the script's state at a run's start.

    With the step, a site that starts again without a checkpoint doesn't repeat its earlier draws.
    """
    if replica or step:
        _seed_all(mixed_seed(int(torch.randint(2**62, ())), replica, step))


def keep_order_common(loader: Any, device: torch.device) -> None:
    """Make a custom sampler draw the same order at all sites, because Lightning's wrapper splits that order."""
    wrapper = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    inner: Any = getattr(wrapper, "dataset", None)
    if type(inner).__name__ == "_DatasetSamplerWrapper":
        Patch.SAMPLER_RESET.set(inner, partial(_draw_order, wrapper, partial(type(inner).reset, inner), device))


def _draw_order(wrapper: Any, draw: Callable[[], None], device: torch.device) -> None:
    with random_state.isolated(device):
        _seed_all(mixed_seed(wrapper.seed, wrapper.epoch))
        draw()
