"""Keeps the buffers as they were before a step, for a save within that step."""

from itertools import chain

import torch
from torch import Tensor, nn

from lightning_diloco.comm.checksums import signatures
from lightning_diloco.comm.tensors import buffer_dicts, copier, local

# Smaller buffers, such as running statistics, cost less to copy than to watch.
_SMALLEST_WATCHED = 2**12
# Larger ones are masks, tables or quantized weights, and copying them at every step would cost too much.
_LARGEST_COPIED = 2**20


class BufferCopies:
    """Copies the small buffers before every step, and a larger one only once it has been seen to change.

    `refresh` neither walks the model nor waits for the device. Both are left to `review`, which comes once a round.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._changing: set[str] = set()
        self._watched: dict[str, tuple[int, int, int]] = {}
        self.values: dict[str, Tensor] = {}
        self.review()

    def review(self) -> None:
        """Find the model's buffers anew, and the watched ones that have changed."""
        self._changing.update(self.changed_without_copy())
        # A module may add a buffer to its dict at any step, or replace one.
        self._dicts = buffer_dicts(self._model)
        self._identities: list[int] | None = None
        buffers = self._buffers()
        self._watched = _signatures(
            {name: buffer for name, buffer in buffers.items() if not self._is_copied(name, buffer)}
        )

    def refresh(self) -> None:
        found = list(chain.from_iterable(map(dict.values, self._dicts)))
        if (identities := list(map(id, found))) != self._identities:
            self._identities = identities
            self._found = found  # so that no other tensor can get one of these identities
            self._copied = {name: buffer for name, buffer in self._buffers().items() if self._is_copied(name, buffer)}
            self._layout: list[object] = []
        buffers = self._copied.values()
        # A buffer that is resized or moved in place stays the same object.
        if (layout := [*map(Tensor.data_ptr, buffers), *map(Tensor.size, buffers)]) != self._layout or not layout:
            self._layout = layout
            self.values = {name: torch.empty_like(local(buffer)) for name, buffer in self._copied.items()}
            self._copy = copier(list(self.values.values()), list(map(local, buffers)))
        self._copy()

    def changed_without_copy(self) -> list[str]:
        """Return the buffers that have changed since the last review, and of which there is no copy."""
        buffers = self._buffers() if self._watched else {}
        now = _signatures({name: buffers[name] for name in self._watched if name in buffers})
        return [name for name, signature in now.items() if signature != self._watched[name]]

    def _buffers(self) -> dict[str, Tensor]:
        return dict(self._model.named_buffers())

    def _is_copied(self, name: str, buffer: Tensor) -> bool:
        size = local(buffer).numel()
        return size < _SMALLEST_WATCHED or (name in self._changing and size <= _LARGEST_COPIED)


def _signatures(buffers: dict[str, Tensor]) -> dict[str, tuple[int, int, int]]:
    return dict(zip(buffers, signatures(list(buffers.values())), strict=True))
