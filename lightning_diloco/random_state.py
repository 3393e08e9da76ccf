"""Captures and restores a rank's random state, as values that a checkpoint can hold."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture(device: torch.device, generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "generators": [generator.get_state() for generator in generators],
    }


def restore(state: dict[str, Any], device: torch.device, generators: Sequence[torch.Generator] = ()) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
    for generator, generator_state in zip(generators, state["generators"], strict=False):
        generator.set_state(generator_state)


@contextmanager
def isolated(device: torch.device, generators: Sequence[torch.Generator] = ()) -> Iterator[dict[str, Any]]:
    """Restore the random state when this block ends. Yield the state that will be restored."""
    state = capture(device, generators)
    try:
        yield state
    finally:
        restore(state, device, generators)
