"""Starts and describes the default process group."""

import os
import time
import uuid
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_diloco.comm.peer_waits import PeerWaiter, name_ranks


def world() -> tuple[int, int]:
    """Return this process's rank and the world size, or (0, 1) if there is no process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def warn_on_first_rank(message: str) -> None:
    if world()[0] == 0:
        warnings.warn(message, stacklevel=2)


def backend_for(cuda_backend: str) -> str:
    return f"cpu:gloo,cuda:{cuda_backend}" if cuda_backend != "gloo" and torch.cuda.is_available() else "gloo"


def join_world(rank: int, size: int, timeout: timedelta, cuda_backend: str) -> None:
    """Start the default process group from MASTER_ADDR and MASTER_PORT, unless it exists."""

    def join() -> None:
        store = _unused_store(rank, size, timeout) if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None
        # Passing a `device_id` would open an NCCL communicator over the whole world at once.
        dist.init_process_group(backend_for(cuda_backend), timeout=timeout, world_size=size, rank=rank, store=store)

    if not dist.is_initialized():
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        PeerWaiter(rank, f"the other ranks through {address}", timeout).connect(join, {})


def new_store() -> dist.Store:
    """Return an empty part of the rendezvous store, which is the same on all ranks. Every rank must call this."""
    group: Any = dist.group.WORLD
    store = group.get_group_store() if dist.is_initialized() else dist.HashStore()
    return dist.PrefixStore(f"diloco/{store.add(f'diloco/parts/{world()[0]}', 1)}", store)


def is_same_everywhere(fingerprint: int, store: dist.Store, timeout: timedelta) -> bool:
    """Compare a number through a store, which needs no connection between the ranks. Every rank must call this."""
    rank, size = world()
    keys = [f"fingerprint/{other}" for other in range(size)]

    def compare() -> bool:
        store.set(keys[rank], str(fingerprint))
        store.wait(keys, timeout)
        return len(set(store.multi_get(keys))) == 1

    others = name_ranks([other for other in range(size) if other != rank])
    return PeerWaiter(rank, others, timeout).connect(compare, {})


def _unused_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Return torchrun's store under a new prefix that all ranks share.

    The store outlives a restart, so without a new prefix Gloo would find the addresses of the dead ranks in it.
    The restart count can't be the prefix, because each node keeps its own count.
    Instead rank 0 picks a random prefix, and sends it in reply to a random token from each other rank.
    """
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    prefix = token = uuid.uuid4().hex
    if rank:
        store.set(f"diloco/token/{rank}", token)
        prefix = store.get(f"diloco/reply/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "yes")
        return dist.PrefixStore(prefix, store)
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting := [other for other in range(1, size) if not store.check([f"{prefix}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {waiting} did not start.")
        for other in waiting:
            store.set(f"diloco/reply/{store.get(f'diloco/token/{other}').decode()}", prefix)
        time.sleep(0.02)
    return dist.PrefixStore(prefix, store)


def cuda_backend_in(process_group_backend: str | None) -> str:
    """Return the CUDA backend in a name such as "nccl", or in a list by device such as "cpu:gloo,cuda:nccl"."""
    by_device = dist.BackendConfig(dist.Backend(process_group_backend or "nccl")).get_device_backend_map()
    if "cuda" not in by_device:
        raise ValueError(
            f"`process_group_backend={process_group_backend!r}` names no backend for CUDA tensors. "
            'Use "nccl", or "gloo" for ranks that share a GPU.'
        )
    return by_device["cuda"]
