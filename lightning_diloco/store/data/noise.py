"""Gives each site random numbers of its own, and keeps those that order the data common to all sites.

Every site has a rank 0, so a script seeds them all alike.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_diloco import random_state
from lightning_diloco.patches import Patch
from lightning_diloco.store.data.loaders import is_lightnings_wrapper, sampler_of

_HOST = torch.device("cpu")


def mixed_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence([number % 2**64 for number in numbers]).generate_state(1)[0])


def _seed_on_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_for_site(replica: int, step: int) -> None:
    """Seed Python, NumPy and torch anew, from their state so far. Replica 0 keeps the script's state at a run's start.

    With the step, a site that starts again without a checkpoint doesn't repeat its earlier draws.
    """
    if replica or step:
        seed = mixed_seed(int(torch.randint(2**62, ())), replica, step)
        _seed_on_host(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)


def generator_for_workers(loader: Any, replica: int) -> torch.Generator:
    """Make a pass's one draw for the seeds of its workers. Return a generator that gives this replica's seeds."""
    seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
    return torch.Generator().manual_seed(mixed_seed(seed, replica) if replica else seed)


def keep_order_common(loader: Any) -> None:
    """Make a custom sampler draw the same order at all sites, because Lightning's wrapper splits that order."""
    wrapper = sampler_of(loader)
    if is_lightnings_wrapper(wrapper):
        inner = wrapper.dataset
        Patch.SAMPLER_RESET.set(inner, partial(_draw_order, wrapper, partial(type(inner).reset, inner)))


def _draw_order(wrapper: Any, draw: Callable[[], None]) -> None:
    with random_state.isolated(_HOST):
        _seed_on_host(mixed_seed(wrapper.seed, wrapper.epoch))
        draw()


def script_seeds() -> tuple[int, int, int]:
    """Return seeds that stand for the present state of Python, NumPy and torch. A script may seed only one of them."""
    with random_state.isolated(_HOST):
        return random.getrandbits(62), int(np.random.randint(2**31)), int(torch.randint(2**62, ()))


class CommonRandomState:
    """The random state of one pass over a loader. Sites whose scripts have the same seed have the same one."""

    def __init__(self, seeds: tuple[int, int, int], epoch: int) -> None:
        python_seed, numpy_seed, torch_seed = (mixed_seed(seed, epoch) for seed in seeds)
        with random_state.isolated(_HOST):
            random.seed(python_seed)
            np.random.seed(numpy_seed)
            torch.default_generator.manual_seed(torch_seed)
            self.values = random_state.capture(_HOST)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Let the global generators continue this state inside the context."""
        with random_state.isolated(_HOST):
            random_state.restore(self.values, _HOST)
            yield
            self.values = random_state.capture(_HOST)

    def read(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items, each of which is drawn in this state."""
        while True:
            with self.applied():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item
