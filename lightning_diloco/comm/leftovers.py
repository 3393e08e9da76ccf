"""Frees the process groups of earlier runs. torch keeps each for good, with its sockets and a thread that polls."""

import gc
import weakref
from contextlib import suppress

import torch.distributed as dist

from lightning_diloco.comm.context import Context

_owners: "weakref.WeakKeyDictionary[dist.ProcessGroup, weakref.ref[Context]]" = weakref.WeakKeyDictionary()


def internal(context: Context) -> Context:
    """Mark a context whose group is given to nobody else, and so is of no use without it."""
    if context.group is not None and context.rank >= 0 and not context.carries_cuda:  # ending NCCL's is collective
        _owners[context.group] = weakref.ref(context)
    return context


def destroy_unused() -> None:
    """Only when all ranks have met, because closing a socket drops what the peer has yet to read."""
    if any(owner() for owner in _owners.values()):
        gc.collect()  # a Trainer is full of reference cycles
    for group in [group for group, owner in _owners.items() if owner() is None]:
        del _owners[group]
        with suppress(ValueError):  # it went with an earlier default group
            dist.destroy_process_group(group)
