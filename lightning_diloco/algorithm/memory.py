"""Memory that lasts from one sync to the next."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
# About a core's own cache. On a CPU, a chain of passes is faster over tiles whose operands fit in it together.
CACHE_BYTES = 2**21

# Gives a tensor for temporary use, by name, shape, type and device. `Workspace.get` is one that reuses its memory.
Scratch = Callable[[object, tuple[int, ...], torch.dtype, torch.device], Tensor]


def allocate(size: int, dtype: torch.dtype, device: torch.device, pin: bool) -> Tensor:
    """Like `torch.empty`. A sync in host memory is bound by memory access, which huge pages speed up."""
    if device.type != "cpu" or pin or size * dtype.itemsize < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=dtype, device=device, pin_memory=pin)
    memory = mmap.mmap(-1, size * dtype.itemsize + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # a kernel without them
        # Not for the rest at the end, which would take up a whole page too.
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
