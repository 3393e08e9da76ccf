"""Allocates memory that is reused from one sync to the next."""

import math
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
# Roughly the size of a core's own cache. On a CPU, a chain of passes is faster on tiles whose operands all fit in it.
CACHE_BYTES = 2**21

# Returns a temporary tensor, given a name, shape, dtype and device. `Workspace.get` is a `Scratch` that reuses memory.
Scratch = Callable[[object, tuple[int, ...], torch.dtype, torch.device], Tensor]


def allocate(size: int, dtype: torch.dtype, device: torch.device, pin: bool) -> Tensor:
    """Like `torch.empty`, but a large tensor on the host gets pages of its own.

    Huge pages speed up a sync on a CPU, which is bound by memory access.
    With `pin`, exactly those pages are pinned, for as long as the tensor lives. torch's own pinned memory is rounded up
    to a power of two, and never given back.
    """
    length = size * dtype.itemsize
    if device.type != "cpu" or length < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=dtype, device=device)
    memory = mmap.mmap(-1, length + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    offset = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # the kernel has no huge pages
        # Leave out the remainder at the end, which would take up a whole huge page.
        memory.madvise(mmap.MADV_HUGEPAGE, offset, length // _HUGE_PAGE * _HUGE_PAGE)
    owner = np.frombuffer(memory, np.uint8, length, offset)
    if pin:
        memory.madvise(mmap.MADV_DONTFORK)  # or starting a loader's worker would copy it all
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(owner.ctypes.data, length, 0))
        weakref.finalize(owner, _unpin, owner.ctypes.data, memory, os.getpid()).atexit = False
    return torch.from_numpy(owner).view(dtype)


def _unpin(address: int, _: mmap.mmap, process: int) -> None:
    if os.getpid() == process:
        torch.cuda.cudart().cudaHostUnregister(address)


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
