"""Reads the tensors and plain values of any `torch.save` file. Every other object becomes a `Placeholder`."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from lightning_diloco.storage.pickles import AS_DICT, Placeholder, UnsafeError, loads

_TENSOR_BUILDERS = ("tensor_v2", "tensor_v3", "parameter", "sparse_tensor", "qtensor")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"torch._utils._rebuild_{name}": getattr(torch._utils, f"_rebuild_{name}") for name in _TENSOR_BUILDERS},
    "torch.serialization._get_layout": torch.serialization._get_layout,
    # A subclass of Tensor, or a tensor with attributes, becomes a plain tensor.
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
}
# A pickle can't change these.
_CONSTANTS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    **dict.fromkeys(AS_DICT, dict),
    **{str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype | torch.qscheme)},
}


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Import nothing. A pickle can set attributes of what it gets, so it gets a new function or class."""
        path = f"{module}.{name}"
        if path in _FUNCTIONS:
            return lambda *arguments: _FUNCTIONS[path](*arguments)
        return _CONSTANTS[path] if path in _CONSTANTS else type("Placeholder", (Placeholder,), {})


def load_leniently(data: bytes, url: str) -> Any:
    """Like `pickles.loads`, but if that refuses the file, return it with placeholders."""
    with suppress(UnsafeError):
        return loads(data, url)
    restricted = SimpleNamespace(
        __name__=__name__,
        Unpickler=_TensorUnpickler,
        load=lambda file, **options: _TensorUnpickler(file, **options).load(),
    )
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", pickle_module=restricted, weights_only=False)
    except Exception as error:  # a pickle can raise errors of any class
        raise ValueError(f"The tensors in {url} can't be read: {type(error).__name__}: {error}") from error
