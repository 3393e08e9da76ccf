"""Checksums that tell whether bytes or tensors are the same."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_diloco.comm.nested import instances_in
from lightning_diloco.comm.tensors import as_bytes, local

# A prime, so that a shift by whole rows of a tensor moves the words to other columns.
_ROW_WORDS = 509


def checksum(value: Tensor | object) -> int:
    """Return the CRC-32 of a tensor's local part, or of any other value's `repr`. A tensor is copied to the host."""
    if not isinstance(value, Tensor):
        return zlib.crc32(repr(value).encode())
    # Read a copy, because a tensor that NumPy has seen can never be resized again.
    return zlib.crc32(as_bytes(local(value).to("cpu", copy=True)))


def fingerprints(tensors: Sequence[Tensor]) -> list[int]:
    """Return a sum of each tensor's local bytes.

    This is weaker than `checksum`, but takes only one pass on the tensor's device.
    Tensor subclasses, such as quantized tensors, give 0.
    """
    return fingerprints_on_device(tensors).tolist() if tensors else []


def signatures(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    """Return for each tensor a value that changes when the tensor is replaced or written. Nothing moves to the host."""
    parts = list(map(local, tensors))
    versions = (0 if part.is_inference() else part._version for part in parts)
    sums = _stacked([_weighted_sum_of_bytes(part) for part in parts]).tolist() if parts else []
    return list(zip(map(Tensor.data_ptr, parts), versions, sums, strict=True))


def fingerprints_on_device(tensors: Sequence[Tensor]) -> Tensor:
    """Like `fingerprints`, for at least one tensor, but without waiting for the device."""
    return _stacked([_sum_of_bytes(local(tensor)) for tensor in tensors])


def _stacked(sums: list[Tensor]) -> Tensor:
    return torch.stack([total.to(sums[0].device) for total in sums])


def _words(part: Tensor) -> tuple[Tensor, Tensor]:
    """Return a tensor's bytes as 64-bit words, and the bytes that are left over."""
    if type(part) is not Tensor or part.is_meta or part.is_quantized or part.layout != torch.strided:
        part = torch.empty(0, device="cpu")
    data = part.contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    aligned_bytes = len(data) // 8 * 8
    return data[:aligned_bytes].view(torch.int64), data[aligned_bytes:]


def _sum_of_bytes(part: Tensor) -> Tensor:
    words, rest = _words(part)
    return words.sum() + rest.sum()


def _weighted_sum_of_bytes(part: Tensor) -> Tensor:
    """Weigh each word by its place in a row, so that moving values about changes the sum too."""
    words, rest = _words(part)
    whole_rows = len(words) // _ROW_WORDS * _ROW_WORDS
    columns = torch.cat([words[:whole_rows].view(-1, _ROW_WORDS).sum(0), words[whole_rows:], rest])
    return (columns * torch.arange(1, 2 * len(columns), 2, device=columns.device)).sum()


def tensor_checksums(batch: Any) -> list[int]:
    return [0 if tensor.is_sparse else checksum(tensor) for tensor in instances_in(batch, Tensor)]


def content_checksum(batch: Any) -> int:
    """Return a checksum of a batch's tensors and texts, or 0 if it has none."""
    checksums = tensor_checksums(batch) + [checksum(text) if text else 0 for text in instances_in(batch, str)]
    return checksum(checksums) if any(checksums) else 0
