"""Allocates memory that is reused from one sync to the next."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
# Roughly the size of a core's own cache. On a CPU, a chain of passes is faster on tiles whose operands all fit in it.
CACHE_BYTES = 2**21

# Returns a temporary tensor, given a name, shape, dtype and device. `Workspace.get` is a `Scratch` that reuses memory.
Scratch = Callable[[object, tuple[int, ...], torch.dtype, torch.device], Tensor]


def allocate(size: int, dtype: torch.dtype, device: torch.device, pin: bool) -> Tensor:
    """Like `torch.empty`, but use huge pages where possible, because a sync on a CPU is bound by memory access."""
    if device.type != "cpu" or pin or size * dtype.itemsize < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=dtype, device=device, pin_memory=pin)
    memory = mmap.mmap(-1, size * dtype.itemsize + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # the kernel has no huge pages
        # Leave out the remainder at the end, which would take up a whole huge page.
        memory.madvise(mmap.MADV_HUGEPAGE, offset, size * dtype.itemsize // _HUGE_PAGE * _HUGE_PAGE)
    return torch.frombuffer(memory, dtype=dtype, count=size, offset=offset)


def fresh_scratch(name: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


class Workspace:
    """Named scratch tensors that grow to the largest request and are then reused."""

    def __init__(self) -> None:
        self._memory: dict[tuple[object, torch.device], Tensor] = {}
        self.get = cache(self._view)

    def _view(self, name: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if (name, device) not in self._memory or len(self._memory[name, device]) < size:
            self.get.cache_clear()
            pin = device.type == "cpu" and torch.cuda.is_initialized()
            self._memory[name, device] = allocate(size, torch.uint8, device, pin)
        return self._memory[name, device][:size].view(dtype).view(shape)
