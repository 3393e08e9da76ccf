"""`torch.save` and `torch.load`, restricted so that reading a file never runs code from it."""

import argparse
import collections
import datetime
import io
import pathlib
import pickle
import zipfile
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import serialization

# Harmless types that hyperparameters and loader states often hold, in addition to the types that torch allows.
_SAFE_TYPES: list[Any] = [
    argparse.Namespace,
    collections.deque,
    datetime.timedelta,
    pathlib.PosixPath,
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
]
# AttributeDict in Lightning's two namespaces. torch can't safely load a dict subclass, so these load as plain dicts.
AS_DICT = [
    f"{module}.AttributeDict"
    for module in (
        *("lightning.fabric.utilities.data", "lightning.pytorch.utilities.parsing"),
        *("lightning_fabric.utilities.data", "pytorch_lightning.utilities.parsing"),
    )
]


class UnsafeError(ValueError):
    """A sound file holds objects whose loading could run code."""


def dumps(value: object) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()


class Placeholder:
    """Stands in for an ignored class or function, and discards whatever the pickle passes to it."""

    def _discard(self, *args: Any, **kwargs: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _discard


def has_placeholder(value: object) -> bool:
    if isinstance(value, dict):
        return has_placeholder([*value, *value.values()])
    if isinstance(value, argparse.Namespace):
        return has_placeholder(vars(value))
    if isinstance(value, list | tuple | set | collections.deque):
        return any(map(has_placeholder, value))
    return issubclass(value if isinstance(value, type) else type(value), Placeholder)


def _allowing_safe_types(ignored: Collection[str] = ()) -> Any:
    safe_types = [kind for kind in _SAFE_TYPES if kind not in serialization.get_safe_globals()]
    stand_ins = dict.fromkeys(ignored, Placeholder) | dict.fromkeys(AS_DICT, dict)
    return serialization.safe_globals([*safe_types, *((kind, name) for name, kind in stand_ins.items())])


def refused_types(data: bytes | memoryview) -> list[str]:
    """List the types in `data` that `loads` would refuse."""
    with _allowing_safe_types():
        return serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))


def loads(data: bytes, url: str, trusted: bool = False, ignored: Collection[str] = ()) -> Any:
    """Load `data`. Objects of the types named in `ignored` become placeholders, which the caller must discard."""
    try:
        with _allowing_safe_types(ignored):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not trusted)
    except Exception as error:
        if not is_intact(data):
            raise ValueError(f"{url} is damaged, or is no checkpoint: {error}") from error
        if isinstance(error, pickle.UnpicklingError) and not trusted:
            raise UnsafeError(
                f"{url} holds objects whose loading could run code, so it was not loaded. If you trust the file, admit "
                f"their classes with `torch.serialization.add_safe_globals`, or pass `weights_only=False`.\n{error}"
            ) from error
        raise ValueError(f"{url} can't be loaded here: {type(error).__name__}: {error}") from error


def is_intact(data: bytes) -> bool:
    """Return whether `data` is still as `torch.save` wrote it, as far as its format can show."""
    if serialization.MAGIC_NUMBER.to_bytes(10, "little") in data[:32]:
        return True  # the format before zip files has no checksums
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return archive.testzip() is None and any(name.endswith("/data.pkl") for name in archive.namelist())
    except Exception:
        return False
