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
# Long enough for a rate limiter's burst not to count.
ENOUGH_SECONDS = 0.4


def measure_link(groups: Groups, connections: Connections, sync_bytes: int) -> tuple[float, float]:
    """A replica's bytes a second and the round trip, for the worst of them. Collective, and the same on all ranks."""
    round_trip = min(_time_transfer(groups, connections, 1) for _ in range(3))
    pairs = groups.topology.ranks_per_replica * len(connections.peers)
    size, most = _FIRST_BYTES, max(_FIRST_BYTES, min(sync_bytes, _MOST_BYTES * groups.topology.ranks_per_replica))
    while True:
        seconds = _time_transfer(groups, connections, -(-size // pairs))
        # What is left of a transfer that was no slower than an empty one is noise.
        seconds = max(seconds - round_trip, seconds / 10)
        if seconds >= ENOUGH_SECONDS or size == most:
            return size / seconds, round_trip
        size = min(most, 4 * size)


def _time_transfer(groups: Groups, connections: Connections, size: int) -> float:
    """Every rank sends `size` bytes to each peer. Gloo spends one round trip on that besides the bytes."""
    sent = torch.zeros(size, dtype=torch.uint8, device=connections.device)
    rooms = {peer: torch.zeros_like(sent) for peer in connections.peers}
    largest(groups, 0.0)  # all start together
    started = time.perf_counter()
    connections.send_receive(dict.fromkeys(rooms, sent), rooms, tag=0).wait()
    for room in rooms.values():
        room[-1].item()  # NCCL's wait returns before the bytes have come
    return largest(groups, time.perf_counter() - started)


def largest(groups: Groups, value: float) -> float:
    """Over all ranks."""
    own = torch.tensor([value], dtype=torch.float64, device="cpu")
    groups.headers.all_gather(everyones := own.new_empty(groups.headers.size), own).wait()
    return everyones.max().item()


class MachineLimits(NamedTuple):
    """The figures of the worst replica. They are the same on all ranks, and named as in `CostModel`."""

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
