"""torchft's DiLoCo on the ranks of a running process group, one replica a rank."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

TIMEOUT = timedelta(minutes=5)


@contextmanager
def torchft_diloco(
    fragments: Sequence[nn.Module], inner: Optimizer, address: str, sync_every: int, overlap_steps: int = 0
) -> Iterator[None]:
    """Within the block, `inner.step()` syncs when due. `address` is this rank's, on a host of its own making.

    torchft listens on every interface, so only call this inside a network namespace.
    """
    rank, replicas = dist.get_rank(), dist.get_world_size()
    with ExitStack() as stack:
        lighthouse_url = [None]
        if rank == 0:
            lighthouse = LighthouseServer(bind=f"{address}:0", min_replicas=replicas, heartbeat_timeout_ms=60_000)
            stack.callback(lighthouse.shutdown)
            lighthouse_url[0] = f"http://{os.environ['MASTER_ADDR']}:{lighthouse.address().rsplit(':', 1)[1]}"
        dist.broadcast_object_list(lighthouse_url)
        store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(TIMEOUT),
            load_state_dict=None,
            state_dict=None,
            min_replica_size=replicas,
            use_async_quorum=False,
            timeout=TIMEOUT,
            rank=0,
            world_size=1,
            store_addr=address,
            store_port=store.port,
            lighthouse_addr=lighthouse_url[0],
            replica_id=f"replica{rank}",
            hostname=address,
            init_sync=False,
        )
        stack.callback(manager.shutdown, wait=False)
        outer = [_outer_optimizer(fragment, sync_every) for fragment in fragments]
        with DiLoCo(manager, list(fragments), inner, outer, sync_every, fragment_sync_delay=overlap_steps):
            yield
        # torchft discards a failed sync without raising, which would pass for a fast one.
        if manager.errored() or manager.current_step() == 0:
            raise RuntimeError(f"torchft did not sync: {manager.errored()}")
        dist.barrier()


def _outer_optimizer(fragment: nn.Module, sync_every: int) -> Optimizer:
    """This package's default rule, warm-up included, so that only the systems differ."""
    optimizer = torch.optim.SGD(fragment.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    steps = 0

    def warm_up(*_: Any) -> None:
        nonlocal steps
        steps += sync_every
        optimizer.param_groups[0]["momentum"] = 0.9 * min(1, steps / 1000)

    optimizer.register_step_pre_hook(warm_up)
    return optimizer
