"""Keeps the state that Lightning's learning rate finder saves before its search, and loads again after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_diloco.comm.nested import copy_with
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
        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().clone() if is_dtensor(tensor) else tensor.detach().to("cpu", copy=True)

        self.checkpoint = copy_with(checkpoint, copy)
