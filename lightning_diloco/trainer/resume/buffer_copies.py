"""Keeps the buffers as they were before a step, for a save within that step."""

from itertools import chain

import torch
from torch import Tensor, nn

from lightning_diloco.comm.checksums import signatures
from lightning_diloco.comm.tensors import buffer_dicts, copier, local, version_of

# Smaller buffers, such as running statistics, cost less to copy than to watch.
_SMALLEST_WATCHED = 2**12
# Larger ones are masks, tables or quantized weights, and copying them at every step would cost too much.
_LARGEST_COPIED = 2**20


class BufferCopies:
    """Copies the small buffers before every step. A larger one is copied once, and at every step only if it changes.

    `refresh` neither walks the model nor waits for the device. Both are left to `review`, which comes once a round.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._changing: set[str] = set()
        self._signatures: dict[str, tuple[int, int, int]] = {}
        # Host copies of the buffers that have never changed.
        self._originals: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        self._layout: list[object] = []
        self.review()

    def review(self) -> None:
        """Find the model's buffers anew, and the changes that torch does not count, such as writes to `.data`."""
        self._changing.update(self._changed())
        # A module may add a buffer to its dict at any step, or replace one.
        self._dicts = buffer_dicts(self._model)
        self._marks: list[int] | None = None
        self._steps_since_review = 0
        buffers = self._buffers()
        large = {name: buffer for name, buffer in buffers.items() if not _can_be_copied(buffer)}
        self._constant = {
            name: buffer
            for name, buffer in buffers.items()
            if _SMALLEST_WATCHED <= local(buffer).numel() <= _LARGEST_COPIED
            and not (name in self._changing or buffer.is_inference())
        }
        self._versions = {name: buffer._version for name, buffer in self._constant.items()}
        self._signatures = _signatures(large | self._constant)
        self._originals = {
            name: self._originals[name] if name in self._originals else local(buffer).to("cpu", copy=True)
            for name, buffer in self._constant.items()
        }

    def refresh(self) -> None:
        self._steps_since_review += 1
        found = list(chain.from_iterable(map(dict.values, self._dicts)))
        if (marks := [*map(id, found), *map(version_of, self._constant.values())]) != self._marks:
            self._marks = marks
            self._found = found  # so that no other tensor can get one of these identities
            self._choose_copied()
        buffers = self._copied.values()
        # A buffer that is resized or moved in place stays the same object.
        if (layout := [*map(Tensor.data_ptr, buffers), *map(Tensor.size, buffers)]) != self._layout or not layout:
            self._layout = layout
            self._copies = {name: torch.empty_like(local(buffer)) for name, buffer in self._copied.items()}
            self._copy = copier(list(self._copies.values()), list(map(local, buffers)))
        self._copy()

    def before_step(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return the values from before this step of the buffers that may have changed, and the names that lack one."""
        changed = [name for name in self._changed() if name not in self._copies]
        # An uncounted write may have come in any step since the review.
        new_in_step = self._constant.keys() if self._steps_since_review == 1 else self._written()
        originals = {name: self._originals[name] for name in changed if name in new_in_step}
        return self._copies | originals, [name for name in changed if name not in originals]

    def _choose_copied(self) -> None:
        self._changing |= self._written()
        self._constant = {name: buffer for name, buffer in self._constant.items() if name not in self._changing}
        buffers = self._buffers().items()
        self._copied = {name: each for name, each in buffers if name not in self._constant and _can_be_copied(each)}
        self._layout = []

    def _written(self) -> set[str]:
        """Return the buffers that counted as constant, and have been replaced or have a new version."""
        buffers = self._buffers()
        return {
            name
            for name, buffer in self._constant.items()
            if buffers.get(name) is not buffer or buffer._version != self._versions[name]
        }

    def _changed(self) -> list[str]:
        """Return the watched buffers that have changed in any way since the review. This waits for the device."""
        buffers = self._buffers() if self._signatures else {}
        now = _signatures({name: buffers[name] for name in self._signatures if name in buffers})
        return [name for name, signature in now.items() if signature != self._signatures[name]]

    def _buffers(self) -> dict[str, Tensor]:
        return dict(self._model.named_buffers())


def _can_be_copied(buffer: Tensor) -> bool:
    return local(buffer).numel() <= _LARGEST_COPIED


def _signatures(buffers: dict[str, Tensor]) -> dict[str, tuple[int, int, int]]:
    return dict(zip(buffers, signatures(list(buffers.values())), strict=True))
