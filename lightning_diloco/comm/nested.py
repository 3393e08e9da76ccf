"""Finds and copies the tensors in nested containers, such as a checkpoint or a batch."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def instances_in(value: Any, kind: type[T]) -> Iterator[T]:
    """Yield the instances of `kind`. `apply_to_collection` would rebuild each container, and fails on a `range`."""
    if isinstance(value, kind):
        yield value
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in fields(value)]
    for item in value if isinstance(value, list | tuple | deque) else ():
        yield from instances_in(item, kind)


def copy_with(value: T, copy_tensor: Callable[[Tensor], Tensor]) -> T:
    """Return a deep copy, in which `copy_tensor` has copied the tensors."""
    tensors = {id(tensor): tensor for tensor in instances_in(value, Tensor)}
    return deepcopy(value, {key: copy_tensor(tensor) for key, tensor in tensors.items()})
