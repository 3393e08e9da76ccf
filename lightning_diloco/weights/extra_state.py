"""Turns a module's extra state into bytes and back, so that it can travel and be stored like a buffer."""

import pickle
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diloco.comm.tensors import as_bytes
from lightning_diloco.storage import pickles

# The last part of an extra state's key in a `state_dict`.
KEY = "_extra_state"


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that can both give and take extra state, by the key of that state."""
    return {
        f"{name}.{KEY}".lstrip("."): module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    }


def encode_all(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    return {key: encoded for key, module in modules.items() if (encoded := _encode(module)) is not None}


def _encode(module: nn.Module) -> Tensor | None:
    """Return a module's extra state as bytes, or None if loading those could run code."""
    try:
        data = pickles.dumps(module.get_extra_state())
    except (pickle.PicklingError, AttributeError, TypeError):  # what pickle raises for an object that it can't store
        return None
    return None if pickles.refused_types(data) else torch.frombuffer(bytearray(data), dtype=torch.uint8)


def decode(encoded: Tensor) -> Any:
    return pickles.loads(bytes(as_bytes(encoded)), "A module's extra state")
