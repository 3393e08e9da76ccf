"""The small messages that travel beside a sync's buckets: changed buffers and statistics."""

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_diloco.collective.window import BucketTransfer, TransferWindow
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.work import Work
from lightning_diloco.engine.meetings import Header
from lightning_diloco.weights.buffers import Buffers, NamedTensors

_TAG = 1


class ChangedBuffers:
    def __init__(self, buffers: Buffers, changed: NamedTensors, groups: Groups) -> None:
        self._buffers, self._groups = buffers, groups
        # The first data rank merges for all, but for what is sharded over them.
        own = changed.keys() if groups.position.data == 0 else buffers.sharded_over_data()
        self._merges = groups.position.data == 0 or bool(own)
        self.own = {name: value for name, value in changed.items() if name in own}
        self.message = bytearray(pickle.dumps(self.own) if self.own and groups.link.size > 1 else b"")
        self._received: dict[int, bytearray] = {}
        self._work = Work()

    def send(self, headers: Sequence[Header]) -> None:
        peers = [rank for rank in self._groups.link.ranks if rank != self._groups.rank]
        self._received = {rank: bytearray(size) for rank in peers if (size := headers[rank].buffer_bytes)}
        sends, receives = (
            {rank: torch.frombuffer(message, dtype=torch.uint8) for rank, message in messages.items() if message}
            for messages in (dict.fromkeys(peers, self.message), self._received)
        )
        self._work = self._groups.headers.send_receive(sends, receives, _TAG)

    def merge(self, members: Sequence[int]) -> NamedTensors:
        if not self._merges:
            return {}
        buffers, link = self._buffers, self._groups.link
        self._work.wait()
        by_rank = {rank: pickle.loads(message) for rank, message in self._received.items()}
        changes = [(by_rank | {self._groups.rank: self.own}).get(rank, {}) for rank in link.ranks]
        # A frozen parameter has no global copy before its first change, so those who didn't change it send theirs.
        first_changes = {name for its in changes for name in its if buffers.is_frozen(name)} - buffers.kept.keys()
        if not all(first_changes <= its.keys() for its in changes):
            unchanged = link.gather_objects(buffers.read_frozen(first_changes - self.own.keys()))
            changes = [its | rest for its, rest in zip(changes, unchanged, strict=True)]
        return buffers.merge([changes[replica] for replica in members])


_TAG = 0


class RankTotals(NamedTuple):
    norm_squared: float
    drift_squared: float
    bytes_sent: float
    # From the rank's arrival at the sync until it had all headers.
    meeting_seconds: float


class SyncTotals:
    def __init__(self, groups: Groups, window: TransferWindow) -> None:
        self._groups, self._window, self._meeting_seconds = groups, window, 0.0
        self._of_peers = torch.zeros(window.size, len(RankTotals._fields), dtype=torch.float64, device="cpu")

    def note_meeting(self, seconds: float) -> None:
        self._meeting_seconds = seconds

    def transfer(self) -> BucketTransfer:
        """To follow those of the buckets."""
        window, headers, ranks = self._window, self._groups.headers, self._groups.link.ranks
        yield
        receiving = headers.send_receive({}, {ranks[peer]: self._of_peers[peer] for peer in window.peers}, _TAG)
        yield
        own = RankTotals(*window.products.norm_and_drift(len(window.members)), window.bytes_sent, self._meeting_seconds)
        row = self._of_peers[window.own].copy_(self._of_peers.new_tensor(own))
        sending = headers.send_receive({ranks[peer]: row for peer in window.peers}, {}, _TAG)
        yield
        receiving.wait()
        sending.wait()

    def by_replica(self) -> list[list[RankTotals]]:
        """Those of all ranks, after the trip. Collective over the replica."""
        inside = self._groups.replica_link
        gathered = self._of_peers.new_empty(inside.size, *self._of_peers.shape)
        inside.all_gather(gathered, self._of_peers).wait()
        return [[RankTotals(*row) for row in rows] for rows in gathered.transpose(0, 1).tolist()]
