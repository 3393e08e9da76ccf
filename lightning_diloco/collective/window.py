"""The state that the buckets of one sync share, and the order in which they are sent.

A bucket's transfer has two phases, `TO_OWNERS` and `FROM_OWNERS`. It is a generator with four stages:

1. get ready, and post the receives of the first phase
2. send to the owners, and post the receives of the second phase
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
# The encoded bytes in flight in each phase. That is enough to fill 1 Gbit/s with a round trip of 100 ms.
WINDOW_BYTES = 24 * 2**20
_MOST_BUCKETS_PER_PHASE = 32


class TransferWindow:
    def __init__(
        self,
        connections: Connections,
        workspace: Workspace,
        codec: Codec,
        rule: Rule,
        planned: PlannedSync,
        segments: Sequence[Segment],
        is_far: bool,
    ) -> None:
        self._connections = connections
        self.workspace = workspace
        self.codec = codec
        self.rule = rule
        self.own = connections.rank
        self.size = connections.size
        self.peers = connections.peers
        self.planned = planned
        self.wire_device = connections.device
        bucket_bytes = max([1, *(segment.encoded_bucket_bytes for segment in segments)])
        # NCCL is meant for fast links, and its buffers take up GPU memory, so it gets a window of one bucket.
        is_slow_link = bool(self.peers) and self.wire_device.type == "cpu"
        self.size_in_buckets = max(1, min(_MOST_BUCKETS_PER_PHASE, WINDOW_BYTES // bucket_bytes)) if is_slow_link else 1
        # On a far link each bucket is spread over all connections, so that the buckets arrive in turn and not together.
        # The first can then be answered while the others travel. On a near link that gains less than the posting costs.
        moving = sum(len(segment.moving_buckets()) for segment in segments)
        self._at_once = 1 if is_far else max(1, min(self.size_in_buckets, moving))
        # Prepare fewer buckets if they are compressed.
        # Encoding a whole window of them would take longer than the meeting, and leave the link idle.
        compression_ratio = 4 * codec.multiple / codec.size(codec.multiple, torch.float32)
        self._most_prepared = max(1, min(self.size_in_buckets, int(WINDOW_BYTES / compression_ratio) // bucket_bytes))
        # The replicas whose pseudo-gradients count. They are known from the second stage on.
        self.members: list[int] = []
        self.products = InnerProducts()
        self.bytes_sent = 0
        self._prepared = 0

    def get_ready(self, transfers: Sequence[BucketTransfer]) -> None:
        """Run stage 1 of the first transfers. It sends no data, so it can run before the replicas have met."""
        for transfer in transfers[: self._most_prepared]:
            next(transfer)
            self._prepared += 1

    def run(self, transfers: Sequence[BucketTransfer], members: list[int]) -> None:
        self.members = members
        window = self.size_in_buckets
        for newest in range(len(transfers) + 2 * window):
            # Run stages 4 and 3 of older transfers, and then stages 1 and 2 of the newest.
            to_advance = [newest - 2 * window, newest - window, newest]
            if newest >= self._prepared:  # `get_ready` has not run its stage 1
                to_advance.append(newest)
            for index in to_advance:
                if 0 <= index < len(transfers):
                    next(transfers[index], None)

    def buffer(
        self, name: object, index: int, phases: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return scratch memory that transfer number `index` may use for that many phases."""
        return self.workspace.get((name, index % (phases * self.size_in_buckets)), shape, dtype, device)

    def expect(self, receives: Mapping[int, Tensor], phase: int, index: int) -> Callable[[Mapping[int, Tensor]], Work]:
        """Post a phase's receives. Return a function that posts its sends and returns the work for both."""
        post = partial(self._connections.send_receive, tag=phase, turn=index, at_once=self._at_once)
        # NCCL runs a stream's operations in order, so there a receive ahead of its sends would deadlock.
        early, late = (receives, {}) if self.wire_device.type == "cpu" else ({}, receives)
        receiving = post({}, early)

        def send(sends: Mapping[int, Tensor]) -> Work:
            self.count(sends.values())
            return Work(receiving, post(sends, late))

        return send

    def count(self, sent: Iterable[Tensor]) -> None:
        self.bytes_sent += sum(tensor.nbytes for tensor in sent)
