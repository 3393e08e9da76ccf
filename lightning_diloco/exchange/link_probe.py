"""Measures the link between the replicas of one job, the way a sync uses it."""

import time

import torch

from lightning_diloco.comm.connections import Connections
from lightning_diloco.comm.groups import Groups
from lightning_diloco.exchange.passage import WINDOW_BYTES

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
