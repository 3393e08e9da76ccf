"""What the buckets of one sync share, and the order in which they travel.

A bucket's trip is a generator of four stages:

1. get ready, and post the receives of the first leg
2. send to the owners, and post the receives of the second leg
3. as an owner, merge, step and reply
4. apply the replies

Gloo sends nothing until the receiver has asked for it, so a receive that is posted late costs half a round trip.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_diloco.algorithm.arithmetic import InnerProducts
from lightning_diloco.algorithm.codecs import Codec
from lightning_diloco.algorithm.memory import Workspace
from lightning_diloco.algorithm.rule import Rule
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.comm.connections import Connections
from lightning_diloco.comm.work import Work
from lightning_diloco.weights.segment import Segment

BucketTransfer = Iterator[None]
TO_OWNERS, FROM_OWNERS = 0, 1
# The encoded size of the buckets that are on each leg at a time. It fills 1 Gbit/s over a round trip of 100 ms.
WINDOW_BYTES = 24 * 2**20
_MOST_ON_A_LEG = 32


class TransferWindow:
    def __init__(
        self,
        connections: Connections,
        workspace: Workspace,
        codec: Codec,
        rule: Rule,
        planned: PlannedSync,
        segments: Sequence[Segment],
    ) -> None:
        self._connections, self.workspace, self.codec, self.rule = connections, workspace, codec, rule
        self.own, self.size, self.peers = connections.rank, connections.size, connections.peers
        self.planned, self.wire_device = planned, connections.device
        bucket_bytes = max([1, *(segment.encoded_bucket_bytes for segment in segments)])
        # NCCL is for a near link, and there each buffer would take up the GPU's memory.
        is_far = bool(self.peers) and self.wire_device.type == "cpu"
        self.size_in_buckets = max(1, min(_MOST_ON_A_LEG, WINDOW_BYTES // bucket_bytes)) if is_far else 1
        self._at_once = max(1, min(self.size_in_buckets, sum(len(segment.moving_buckets()) for segment in segments)))
        # Encoding a whole window of compressed buckets would outlast the meeting, and leave the link idle.
        shrinkage = 4 * codec.multiple / codec.size(codec.multiple, torch.float32)
        self._ahead = max(1, min(self.size_in_buckets, int(WINDOW_BYTES / shrinkage) // bucket_bytes))
        # The replicas whose pseudo-gradients count. They are known from the second stage on.
        self.members: list[int] = []
        self.products, self.bytes_sent = InnerProducts(), 0
        self._ready = 0

    def get_ready(self, transfers: Sequence[BucketTransfer]) -> None:
        """The first stage of the first trips. It sends no data, so it can run before the replicas have met."""
        for transfer in transfers[: self._ahead]:
            next(transfer)
            self._ready += 1

    def run(self, transfers: Sequence[BucketTransfer], members: list[int]) -> None:
        self.members, window = members, self.size_in_buckets
        for newest in range(len(transfers) + 2 * window):
            stages = [newest - 2 * window, newest - window, *[newest] * (1 if newest < self._ready else 2)]
            for index in stages:
                if 0 <= index < len(transfers):
                    next(transfers[index], None)

    def buffer(
        self, name: object, index: int, legs: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Scratch memory that trip number `index` keeps for that many legs."""
        return self.workspace.get((name, index % (legs * self.size_in_buckets)), shape, dtype, device)

    def expect(self, receives: Mapping[int, Tensor], leg: int, index: int) -> Callable[[Mapping[int, Tensor]], Work]:
        """Post a leg's receives. Returns the call that adds its sends, and gives the work for both."""
        post = partial(self._connections.send_receive, tag=leg, turn=index, at_once=self._at_once)
        # NCCL runs a stream's operations in order, so there a receive ahead of its sends would deadlock.
        early, late = (receives, {}) if self.wire_device.type == "cpu" else ({}, receives)
        receiving = post({}, early)

        def send(sends: Mapping[int, Tensor]) -> Work:
            self.count(sends.values())
            return Work(receiving, post(sends, late))

        return send

    def count(self, sent: Iterable[Tensor]) -> None:
        self.bytes_sent += sum(tensor.nbytes for tensor in sent)
