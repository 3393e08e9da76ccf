"""Groups tensors into messages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

MB = 2**20


def check_cap(name: str, cap_mb: float) -> None:
    if isinstance(cap_mb, bool) or not isinstance(cap_mb, int | float) or not 0 <= cap_mb < float("inf"):
        raise ValueError(f"`{name}` must be a size in MB, or 0 for one tensor per bucket, but is {cap_mb!r}.")


def plan_buckets(tensors: Sequence[Tensor], cap_mb: float) -> list[list[int]]:
    """Group tensor indices, in order, into buckets of one dtype and device and at most `cap_mb`.

    A cap of 0 gives one tensor per bucket. A tensor above the cap gets its own bucket. Empty tensors are left out.
    """
    check_cap("cap_mb", cap_mb)
    buckets: list[list[int]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel() == 0:
            continue
        kind = (tensor.dtype, tensor.device)
        size = tensor.numel() * tensor.element_size()
        bucket, used = filling.get(kind, ([], 0))
        if not bucket or used + size > cap_mb * MB:
            bucket = []
            used = 0
            buckets.append(bucket)
        bucket.append(index)
        filling[kind] = (bucket, used + size)
    return buckets


def plan_ranges(sizes: Sequence[int], item_bytes: int, cap_mb: float, multiple: int) -> list[tuple[int, int]]:
    """Cut tensors laid end to end into (start, stop) ranges, for callers that can split a tensor.

    The size of each range but the last is a multiple of `multiple`. A cap of 0 cuts at the tensors' ends.
    """
    total = sum(sizes)
    if cap_mb == 0:
        cuts = [0, *accumulate(sizes)]
    else:
        range_size = max(1, int(cap_mb * MB) // (item_bytes * multiple)) * multiple
        cuts = [*range(0, total, range_size), total]
    return [(start, stop) for start, stop in pairwise(cuts) if stop > start]


def even_share(size: int, index: int, count: int) -> tuple[int, int]:
    """Cut `size` items into `count` ranges whose sizes differ by at most one, and return range number `index`."""
    return size * index // count, size * (index + 1) // count
