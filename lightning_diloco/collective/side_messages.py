"""The small messages that travel beside a sync's buckets: changed buffers and statistics."""

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_diloco.collective.window import BucketTransfer, TransferWindow
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.mailbox import Tag
from lightning_diloco.comm.work import Work
from lightning_diloco.engine.meetings import Header
from lightning_diloco.weights.buffers import Buffers
from lightning_diloco.weights.merging import AVERAGED, Changes, NamedTensors, merge


def _as_tensors(messages: dict[int, bytearray]) -> dict[int, torch.Tensor]:
    return {rank: torch.frombuffer(message, dtype=torch.uint8) for rank, message in messages.items() if message}


class ChangedBuffers:
    def __init__(self, buffers: Buffers, changes: Changes, groups: Groups) -> None:
        self._buffers = buffers
        self._groups = groups
        self.own = changes
        self._merges = True
        # The first data rank merges for all data ranks, except for tensors that are sharded over them.
        if groups.position.data:
            sharded = buffers.sharded_over_data()
            self._merges = bool(sharded)
            self.own = {
                kind: {name: named[name] for name in named if name in sharded} for kind, named in changes.items()
            }
        self.message = bytearray(pickle.dumps(self.own) if any(self.own.values()) and groups.link.size > 1 else b"")
        self._received: dict[int, bytearray] = {}
        self._work = Work()

    def send(self, headers: Sequence[Header]) -> None:
        link = self._groups.link
        sizes = {peer: headers[rank].buffer_bytes for peer, rank in enumerate(link.ranks) if peer != link.rank}
        self._received = {peer: bytearray(size) for peer, size in sizes.items() if size}
        sends = _as_tensors(dict.fromkeys(sizes, self.message))
        self._work = link.send_receive(sends, _as_tensors(self._received), Tag.BUFFERS)

    def merge(self, members: Sequence[int]) -> NamedTensors:
        if not self._merges:
            return {}
        buffers = self._buffers
        link = self._groups.link
        self._work.wait()
        by_replica = {peer: pickle.loads(message) for peer, message in self._received.items()} | {link.rank: self.own}
        changes = [by_replica.get(replica, {}) for replica in range(link.size)]
        # A frozen parameter has no global copy before its first change.
        # So the replicas that didn't change it send their values too.
        averaged = [changed.get(AVERAGED, {}) for changed in changes]
        frozen = {name for named in averaged for name in named if buffers.is_frozen(name)}
        first_changes = frozen - buffers.synced_values.keys()
        if not all(first_changes <= named.keys() for named in averaged):
            unchanged = link.gather_objects(buffers.read_frozen(first_changes - averaged[link.rank].keys()))
            changes = [
                changed | {AVERAGED: named | rest}
                for changed, named, rest in zip(changes, averaged, unchanged, strict=True)
            ]
        merged, written = merge(((changes[replica], 1) for replica in members), len(members), buffers.synced_values)
        return merged | written


class RankTotals(NamedTuple):
    norm_squared: float
    drift_squared: float
    bytes_sent: float
    # The time from the rank's arrival at the sync until it had all headers.
    meeting_seconds: float


class SyncTotals:
    def __init__(self, groups: Groups, window: TransferWindow) -> None:
        self._groups = groups
        self._window = window
        self._meeting_seconds = 0.0
        self._peer_totals = torch.zeros(window.size, len(RankTotals._fields), dtype=torch.float64, device="cpu")

    def note_meeting(self, seconds: float) -> None:
        self._meeting_seconds = seconds

    def transfer(self) -> BucketTransfer:
        """Exchange the totals with the peers. This transfer must come after the buckets' transfers."""
        window = self._window
        link = self._groups.link
        yield
        receiving = link.send_receive({}, {peer: self._peer_totals[peer] for peer in window.peers}, Tag.TOTALS)
        yield
        own = RankTotals(*window.products.norm_and_drift(len(window.members)), window.bytes_sent, self._meeting_seconds)
        row = self._peer_totals[window.own].copy_(self._peer_totals.new_tensor(own))
        sending = link.send_receive({peer: row for peer in window.peers}, {}, Tag.TOTALS)
        yield
        receiving.wait()
        sending.wait()

    def by_replica(self) -> list[list[RankTotals]]:
        """Return all ranks' totals, by replica, after `transfer` has ended. Collective over the replica."""
        replica_link = self._groups.replica_link
        gathered = self._peer_totals.new_empty(replica_link.size, *self._peer_totals.shape)
        replica_link.all_gather(gathered, self._peer_totals).wait()
        return [[RankTotals(*row) for row in rows] for rows in gathered.transpose(0, 1).tolist()]
