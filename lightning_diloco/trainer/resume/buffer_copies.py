"""Keeps the buffers as they were before a step, for a save within that step."""

from itertools import chain

import torch
from torch import Tensor, nn

from lightning_diloco.comm.checksums import signatures
from lightning_diloco.comm.tensors import buffer_dicts, copier, local

# Larger buffers are masks, tables or quantized weights, and copying them at every step would cost too much.
_LARGEST_COPIED = 2**20


class BufferCopies:
    """Copies the buffers before every step, on their own device. Of a large one, it only tells whether it has changed.

    Buffers that have been constant so far are copied too.
    Torch doesn't count a write through `.data`, and finding one by its values would mean waiting for the device.

    `refresh` neither walks the model nor waits for the device. Both are left to `review`, which comes once a round.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[str, Tensor] = {}
        self.review()

    def review(self) -> None:
        """Find the model's modules anew, and note the state of the large buffers."""
        # A module may add a buffer to its dict at any step, or replace one.
        self._dicts = buffer_dicts(self._model)
        self._identities: list[int] | None = None
        self._signatures = self._signatures_of_large()

    def refresh(self) -> None:
        found = list(chain.from_iterable(map(dict.values, self._dicts)))
        if (identities := list(map(id, found))) != self._identities:
            self._identities = identities
            self._found = found  # so that no other tensor can get one of these identities
            self._copied = {name: buffer for name, buffer in self._model.named_buffers() if not _is_large(buffer)}
            self._layout: list[object] | None = None
        buffers = self._copied.values()
        # A buffer that is resized or moved in place stays the same object.
        if (layout := [*map(Tensor.data_ptr, buffers), *map(Tensor.size, buffers)]) != self._layout:
            self._layout = layout
            self._copies = {name: torch.empty_like(local(buffer)) for name, buffer in self._copied.items()}
            self._copy = copier(list(self._copies.values()), list(map(local, buffers)))
        self._copy()

    def before_step(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return the buffers' values from before this step, and the names of the changed buffers that lack one."""
        now = self._signatures_of_large()
        changed = [name for name in now if now[name] != self._signatures.get(name) and name not in self._copies]
        return dict(self._copies), changed

    def _signatures_of_large(self) -> dict[str, tuple[int, int, int]]:
        large = {name: buffer for name, buffer in self._model.named_buffers() if _is_large(buffer)}
        return dict(zip(large, signatures(list(large.values())), strict=True))


def _is_large(buffer: Tensor) -> bool:
    return local(buffer).numel() > _LARGEST_COPIED
