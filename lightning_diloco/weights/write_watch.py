"""Notices when code other than an optimizer writes to trained parameters, without a copy and without waiting.

The watch compares readings from both ends of each gap between two optimizer steps. No one sign finds every write:

- A tensor's version counter finds any write in place, except one through `.data`.
- A sample of each tensor finds every dense write, such as a reset or a rollback.
- A checksum finds the rest, such as a clamp that cuts few values. It reads everything, so it covers one gap a sync.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_diloco.comm.checksums import fingerprints_on_device
from lightning_diloco.comm.tensors import local_reals, version_of

_SAMPLED_VALUES = 64
# A tensor up to this size is sampled in one run of values, which `torch.cat` copies far faster than a strided view.
_SMALL_VALUES = 2**12


class _Reading(NamedTuple):
    versions: list[int]
    addresses: list[int]
    sample: Tensor
    # The names of the parameters whose checksums were taken, and those checksums.
    checked: list[str]
    checksums: Tensor | None


class WriteWatch:
    """Call `start` at the beginning of a gap, and `stop` at its end."""

    def __init__(self) -> None:
        self._parameters: Mapping[str, Tensor] = {}
        # The parameters, the small ones first.
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._small_count = 0
        self._addresses: list[int] = []
        self._views: list[Tensor] = []
        self._at_start: _Reading | None = None
        # The sample at the end of the last gap.
        self._last_sample: Tensor | None = None
        self._written: set[str] = set()
        # Signs that are still on the device: the largest write to each sampled value, and checksums that differ.
        self._largest_writes: Tensor | None = None
        self._differing: list[tuple[list[str], Tensor]] = []

    @property
    def is_on(self) -> bool:
        return self._at_start is not None

    def start(self, parameters: Mapping[str, Tensor], checked: Collection[str]) -> Tensor | float:
        """Begin a gap, and return how far the sample has moved since the last one ended.

        `parameters` must be the same object until it changes. `checked` names those to take checksums of.
        """
        if not parameters:
            return 0.0
        if parameters is not self._parameters:
            self.written()
            self._parameters = parameters
            self._names = sorted(parameters, key=lambda name: parameters[name].numel() > _SMALL_VALUES)
            self._tensors = [parameters[name] for name in self._names]
            self._small_count = sum(tensor.numel() <= _SMALL_VALUES for tensor in self._tensors)
            self._addresses = []
            self._last_sample = None
        addresses = list(map(Tensor.data_ptr, self._tensors))
        if addresses != self._addresses:
            self._addresses = addresses
            self._views = list(map(_sample_of, self._tensors))
        self._at_start = reading = self._read(addresses, list(checked))
        before = self._last_sample
        self._last_sample = None
        is_comparable = before is not None and before.device == reading.sample.device
        return torch.dist(reading.sample, before).float() if is_comparable and before is not None else 0.0

    def stop(self) -> Tensor | float:
        """End the gap, record what was written in it, and return how far that has moved the sample."""
        before = self._at_start
        if before is None:
            return 0.0
        self._at_start = None
        now = self._read(list(map(Tensor.data_ptr, self._tensors)), before.checked)
        self._last_sample = now.sample
        if now.versions != before.versions or now.addresses != before.addresses:
            changes = zip(self._names, before.versions, now.versions, before.addresses, now.addresses, strict=True)
            # Two writes are often a swap and its undoing, as for an evaluation. The other signs decide on those.
            self._written |= {name for name, old, new, was_at, is_at in changes if new == old + 1 or was_at != is_at}
        if now.checksums is not None and before.checksums is not None:
            self._differing.append((now.checked, now.checksums != before.checksums))
        sizes = (now.sample - before.sample).abs_()
        self._largest_writes = sizes if self._largest_writes is None else torch.fmax(self._largest_writes, sizes)
        return torch.linalg.vector_norm(sizes).float()

    def cancel(self) -> None:
        """End the gap without looking at it."""
        self._at_start = None

    def written(self) -> set[str]:
        """Return the names that were written in the gaps that have ended. The caller may change this set."""
        if self._largest_writes is not None:
            parts = (self._largest_writes > 0).cpu().split([len(view) for view in self._views])
            self._written |= {name for name, part in zip(self._names, parts, strict=True) if part.any()}
        for names, differs in self._differing:
            self._written |= {name for name, is_written in zip(names, differs.tolist(), strict=True) if is_written}
        self._largest_writes = None
        self._differing = []
        return self._written

    def release(self) -> None:
        """Drop the views, which would keep the model's device memory alive."""
        self.written()
        self.cancel()
        self._addresses = []
        self._views = []
        self._last_sample = None

    def _read(self, addresses: list[int], checked: list[str]) -> _Reading:
        checksums = fingerprints_on_device([self._parameters[name] for name in checked]) if checked else None
        small, large = self._views[: self._small_count], self._views[self._small_count :]
        sample = torch.cat([torch.cat(small), *large] if small and large else self._views)
        return _Reading(list(map(version_of, self._tensors)), addresses, sample, checked, checksums)


def _sample_of(parameter: Tensor) -> Tensor:
    """Return a flat view of a few of the parameter's local values."""
    part = local_reals(parameter)
    if type(part) is not Tensor or not part.numel():
        return torch.empty(0, device=part.device)
    flat = part.view(-1) if part.is_contiguous() else part[(0,) * (part.dim() - 1)]
    if parameter.numel() <= _SMALL_VALUES:
        return flat[max(0, len(flat) - _SAMPLED_VALUES) // 2 :][:_SAMPLED_VALUES]
    # An odd stride visits all columns of most matrices.
    return flat[:: len(flat) // _SAMPLED_VALUES | 1][:_SAMPLED_VALUES]
