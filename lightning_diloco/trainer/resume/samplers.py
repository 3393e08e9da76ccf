"""Follows the state that a user's sampler keeps in its attributes: counters, generators and shuffled indices.

Only the attributes that training has changed are saved, so a resumed script may still configure a sampler otherwise.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from lightning_diloco.trainer.compat.fetcher import SAMPLER_LINKS
from lightning_diloco.trainer.stock_callbacks import is_stock

# A longer sequence of indices is not followed, because each epoch would copy it.
_MOST_INDICES = 2**22
_SCALARS = (bool, int, float, str, type(None))
# By a sampler's place among the loader's samplers and an attribute's name: the kind of value, and plain values.
State = dict[tuple[int, str], tuple[str, Any]]


def samplers_in(source: object) -> Iterator[Any]:
    """Yield the samplers that decide the order of a loader or sampler, including the samplers inside those."""
    inner = [getattr(source, link, None) for link in SAMPLER_LINKS]
    if isinstance(source, Sampler):
        inner += [getattr(getattr(source, "dataset", None), link, None) for link in SAMPLER_LINKS]
    for sampler in inner:
        if sampler is not None:
            yield sampler
            yield from samplers_in(sampler)


class SamplerState:
    def __init__(self, loader: object) -> None:
        found = {id(sampler): sampler for sampler in samplers_in(loader)}.values()
        self._samplers = [sampler for sampler in found if _is_users(sampler)]
        self.identities = list(map(id, self._samplers))
        self._initial = self._read()

    def changes(self) -> State:
        return {key: value for key, value in self._read().items() if self._initial.get(key) != value}

    def restore(self, changes: State) -> None:
        for (index, name), (kind, value) in changes.items():
            if index < len(self._samplers):
                _write(self._samplers[index], name, kind, value)
                self._initial.pop((index, name), None)

    def _read(self) -> State:
        attributes = (
            ((index, name), value) for index, s in enumerate(self._samplers) for name, value in vars(s).items()
        )
        return {key: plain for key, value in attributes if (plain := _as_plain(value))}


def _is_users(sampler: object) -> bool:
    is_library = is_stock(sampler) or type(sampler).__module__.startswith(("torch.", "torchdata.", "lightning_fabric."))
    return not is_library and hasattr(sampler, "__dict__")


def _as_plain(value: Any) -> tuple[str, Any] | None:
    if type(value) in _SCALARS:
        return "value", value
    if type(value) is list and len(value) <= _MOST_INDICES and all(type(item) in _SCALARS for item in value):
        return "list", tuple(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size <= _MOST_INDICES:
        return "array", value.tolist()
    if isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.numel() <= _MOST_INDICES:
        return "tensor", value.tolist()
    if type(value) is random.Random:
        return "python", value.getstate()
    if isinstance(value, torch.Generator):
        return "torch", value.get_state().tolist()
    if isinstance(value, np.random.Generator):
        return "numpy", _without_arrays(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return "legacy numpy", _without_arrays(value.get_state(legacy=False))
    return None


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _write(sampler: Any, name: str, kind: str, value: Any) -> None:
    current = vars(sampler).get(name)
    builders: dict[str, Any] = {"value": lambda plain: plain, "list": list, "array": np.array, "tensor": torch.tensor}
    if kind in builders:
        vars(sampler)[name] = builders[kind](value)
    elif isinstance(current, random.Random):
        current.setstate(value)
    elif isinstance(current, torch.Generator):
        current.set_state(torch.tensor(value, dtype=torch.uint8))
    elif isinstance(current, np.random.Generator):
        current.bit_generator.state = value
    elif isinstance(current, np.random.RandomState):
        current.set_state(value)
