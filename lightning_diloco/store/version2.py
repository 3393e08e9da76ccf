"""A run of format version 2 differs from a current one only in its digests, which ignore the order of values.

Its snapshots and manifests are full of those digests, so such a run keeps them until it ends.
"""

import torch

from lightning_diloco.store.bucket.records import RunRecord
from lightning_diloco.store.tensors.digests import DIGEST, Digest, Part

_INTEGERS = {1: torch.int8, 2: torch.int16}
# The two sums are kept in one integer, so far apart that no total of the first reaches the second.
_SHIFT = 96


def digest_of(run: RunRecord) -> Digest:
    return DIGEST if run.format_version > 2 else Digest(_sums, _text)


def _sums(part: Part) -> int:
    """Sum the values' bits read as integers, and the squares of those integers, each modulo 2 ** 32."""
    bits = part.values.contiguous().view(_INTEGERS.get(part.values.itemsize, torch.int32))
    total = 0
    for tile in bits.split(2**17 if bits.is_cpu else 2**23):
        wide = tile.to(torch.int32)
        plain, squares = torch.stack([wide.sum(dtype=torch.int32), (wide * wide).sum(dtype=torch.int32)]).tolist()
        total += plain % 2**32 + (squares % 2**32 << _SHIFT)
    return total


def _text(total: int) -> str:
    return f"{total % 2**32:x}:{(total >> _SHIFT) % 2**32:x}"
