"""Measures the link between the replicas of one job, and the speed and free memory of their machines."""

import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from lightning_diloco.algorithm.flattening import multiplications
from lightning_diloco.collective.window import WINDOW_BYTES
from lightning_diloco.comm.connections import Connections
from lightning_diloco.comm.groups import Groups
from lightning_diloco.weights.assignment import Block, blocks_of
from lightning_diloco.weights.global_weights import GlobalWeights

_FIRST_BYTES, _MOST_BYTES = 2**18, 2 * WINDOW_BYTES
# A measurement must last this long, so that a rate limiter's initial burst doesn't distort it.
ENOUGH_SECONDS = 0.4


def measure_link(groups: Groups, connections: Connections, sync_bytes: int) -> tuple[float, float]:
    """Return the slowest replica's bytes per second and round-trip time. Collective, with one result for all ranks."""
    round_trip = min(_time_transfer(groups, connections, 1) for _ in range(3))
    pairs = groups.topology.ranks_per_replica * len(connections.peers)
    size = _FIRST_BYTES
    most = max(_FIRST_BYTES, min(sync_bytes, _MOST_BYTES * groups.topology.ranks_per_replica))
    while True:
        seconds = _time_transfer(groups, connections, -(-size // pairs))
        # Subtract the round trip, but keep at least a tenth of the time, because a smaller remainder is only noise.
        seconds = max(seconds - round_trip, seconds / 10)
        if seconds >= ENOUGH_SECONDS or size == most:
            return size / seconds, round_trip
        size = min(most, 4 * size)


def _time_transfer(groups: Groups, connections: Connections, size: int) -> float:
    """Time how long it takes every rank to send `size` bytes to each peer. With Gloo, that includes one round trip."""
    sent = torch.zeros(size, dtype=torch.uint8, device=connections.device)
    buffers = {peer: torch.zeros_like(sent) for peer in connections.peers}
    largest(groups, 0.0)  # all start together
    started = time.perf_counter()
    connections.send_receive(dict.fromkeys(buffers, sent), buffers, tag=0).wait()
    for buffer in buffers.values():
        buffer[-1].item()  # NCCL's wait returns before the bytes have come
    return largest(groups, time.perf_counter() - started)


def largest(groups: Groups, value: float) -> float:
    """Return the largest `value` of all ranks. Collective."""
    return max(groups.headers.gather_objects(value))


class MachineLimits(NamedTuple):
    """The worst figures among the replicas. They are the same on all ranks, and named as in `CostModel`."""

    parameters: int
    step_seconds: float
    pass_seconds: float
    rule_seconds: float
    free_bytes: float


def measure_machines(weights: GlobalWeights, groups: Groups, replicas: int, step_seconds: float) -> MachineLimits:
    """Measure every rank's speed and free memory, and return the worst figures. Collective."""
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
    ranks, devices = zip(*groups.headers.gather_objects((own, (socket.gethostname(), str(device)))), strict=True)
    size = groups.topology.ranks_per_replica
    ranks_per_device = Counter(devices)
    # One replica may have unfrozen more than another so far.
    parameters = max(
        sum(rank.parameters for rank in ranks[first : first + size]) for first in range(0, len(ranks), size)
    )
    free = min(
        rank.free_bytes / ranks_per_device[host_device] for rank, host_device in zip(ranks, devices, strict=True)
    )
    return MachineLimits(
        parameters=max(1, parameters),
        step_seconds=max(1e-6, *(rank.step_seconds for rank in ranks)),
        pass_seconds=max(rank.pass_seconds for rank in ranks),
        rule_seconds=max(rank.rule_seconds for rank in ranks),
        # Add the memory of `G`, which is already allocated.
        free_bytes=size * free + 4 * parameters,
    )


def free_bytes(device: torch.device) -> float:
    """Return the device's free memory. On a GPU, that is what was free at the peak of the steps so far."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unreserved, _ = torch.cuda.mem_get_info(device)
    return unreserved + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


def _merge_bytes(block: Block) -> int:
    """Return the memory for a block's mean, its flattened copy, and four matrices of its Gram matrix's size."""
    return 4 * (2 * block.size + 4 * min(len(block.rows), block.columns) ** 2)


def _rule_seconds(weights: GlobalWeights, blocks: list[Block]) -> float:
    """Estimate the time to merge this rank's share of all matrices, by timing the costliest matrix."""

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
    """Return the seconds of the faster of two calls, since the first may have to warm up."""
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
