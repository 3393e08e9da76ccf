"""Measures what a sync's arithmetic takes on a rank's machine, and how much memory that machine can spare."""

import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from lightning_diloco.comm.groups import Groups
from lightning_diloco.outer.dealing import Block, blocks_of
from lightning_diloco.outer.flattening import multiplications
from lightning_diloco.outer.global_weights import GlobalWeights


class MachineLimits(NamedTuple):
    """The figures of the worst replica. They are the same on all ranks, and named as in `Job`."""

    parameters: int
    step_seconds: float
    pass_seconds: float
    rule_seconds: float
    free_bytes: float


def measure_machines(weights: GlobalWeights, groups: Groups, replicas: int, step_seconds: float) -> MachineLimits:
    """Collective."""
    device = next((segment.weights.device for segment in weights.segments), weights.device)
    tracked = weights.tracked
    blocks = blocks_of([item for item in weights.parameters if item.name in tracked], weights.rule)
    own = MachineLimits(
        parameters=sum(len(segment.weights) for segment in weights.segments),
        step_seconds=step_seconds,
        pass_seconds=_time(lambda: [weights.movement(fragment) for fragment in range(len(weights.fragments))]),
        rule_seconds=_rule_seconds(weights, blocks) / replicas,
        free_bytes=free_bytes(device) - max(map(_merge_bytes, blocks), default=0),
    )
    ranks, places = zip(*groups.headers.gather_objects((own, (socket.gethostname(), str(device)))), strict=True)
    size, sharers = groups.topology.ranks_per_replica, Counter(places)
    # One replica may have unfrozen more than another so far.
    parameters = max(
        sum(rank.parameters for rank in ranks[first : first + size]) for first in range(0, len(ranks), size)
    )
    free = min(rank.free_bytes / sharers[place] for rank, place in zip(ranks, places, strict=True))
    return MachineLimits(
        parameters=max(1, parameters),
        step_seconds=max(1e-6, *(rank.step_seconds for rank in ranks)),
        pass_seconds=max(rank.pass_seconds for rank in ranks),
        rule_seconds=max(rank.rule_seconds for rank in ranks),
        # `G` has its memory already.
        free_bytes=size * free + 4 * parameters,
    )


def free_bytes(device: torch.device) -> float:
    """On a GPU, what was left at the peak of the steps so far."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unreserved, _ = torch.cuda.mem_get_info(device)
    return unreserved + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


def _merge_bytes(block: Block) -> int:
    """The memory for a block's mean, its flattened copy, and four matrices of the size of its Gram matrix."""
    return 4 * (2 * block.size + 4 * min(len(block.rows), block.columns) ** 2)


def _rule_seconds(weights: GlobalWeights, blocks: list[Block]) -> float:
    """The time to merge this rank's share of all matrices, scaled up from that of the costliest one."""

    def cost(block: Block) -> int:
        return multiplications(len(block.rows), block.columns)

    if not blocks:
        return 0.0
    costliest = max(blocks, key=cost)
    sample = torch.ones(len(costliest.rows), costliest.columns, dtype=torch.float32, device=weights.device)

    def merge_sample() -> None:
        weights.rule.merge(sample, 1, None)
        sample[0, 0].item()  # waits for the device

    return _time(merge_sample) * sum(cost(block) / block.source.holders.size for block in blocks) / cost(costliest)


def _time(action: Callable[[], object]) -> float:
    """The seconds of the faster of two calls, since the first may have to warm up."""
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
