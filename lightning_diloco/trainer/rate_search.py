"""Keeps the state that Lightning's learning rate finder saves before its search, and loads again after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_diloco.comm.tensors import is_dtensor


class RateSearch:
    """Each rank keeps its own state in host memory, so the search changes nothing under any layout."""

    def __init__(self) -> None:
        self.is_on = False
        self.checkpoint: dict[str, Any] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on = False
            self.checkpoint = {}

    def keep(self, checkpoint: dict[str, Any]) -> None:
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> None:
            copies[id(tensor)] = tensor.detach().clone() if is_dtensor(tensor) else tensor.detach().to("cpu", copy=True)

        apply_to_collection(checkpoint, Tensor, copy, allow_frozen=True)
        self.checkpoint = deepcopy(checkpoint, copies)
