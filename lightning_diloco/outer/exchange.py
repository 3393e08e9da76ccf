"""One fragment's trip between replicas that share a process group."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_diloco.comm.groups import Groups
from lightning_diloco.outer.buffers import Buffers, Values
from lightning_diloco.outer.codecs import Codec
from lightning_diloco.outer.header import Header, agreed_flags, meet
from lightning_diloco.outer.memory import CACHE_BYTES, Workspace
from lightning_diloco.outer.optimizer import Rule
from lightning_diloco.outer.segment import Bucket, Segment

# A bucket goes to its owners, comes back as an update, and is applied. One bucket is at each of these legs.
_LEGS = 3


class DivergedError(RuntimeError):
    """No replica has finite weights."""


@dataclass
class Transfer:
    """What a rank brings to a sync."""

    fragment: int
    header: Header
    segments: list[Segment]
    changed_buffers: Values


@dataclass
class Sync:
    """What came of one fragment's sync. All but `buffers` is the same on every rank."""

    fragment: int
    step: int
    flags: int = 0
    diverged: tuple[int, ...] = ()
    loss_sum: float = 0.0
    loss_count: int = 0
    # Of the mean pseudo-gradient, and the mean over replicas of their distance from it, both squared.
    norm_squared: float = 0.0
    drift_squared: float = 0.0
    bytes_sent: float = 0.0
    has_buffers: bool = False
    buffers: Values = field(default_factory=dict)


class CollectiveExchange:
    """Each replica owns a row of every bucket: it sums that row, steps it, and sends the update to all."""

    def __init__(self, groups: Groups, codec: Codec, rule: Rule, buffers: Buffers) -> None:
        self._groups, self._link = groups, groups.link
        self._codec, self._rule, self._buffers = codec, rule, buffers
        self._others = [peer for peer in range(self._link.size) if peer != self._link.rank]
        self._workspace = Workspace()
        self._wire_device = torch.device("cuda" if self._link.carries_cuda else "cpu")

    def run(self, transfer: Transfer) -> Sync:
        """Hand every segment its update. Touches no parameter if the segments are staged."""
        headers = meet(transfer.header, self._groups)
        replica_of = [self._groups.topology.position(rank).replica for rank in range(len(headers))]
        diverged = {replica for replica, header in zip(replica_of, headers, strict=True) if not header.finite}
        members = [replica for replica in range(self._link.size) if replica not in diverged]
        if not members:
            raise DivergedError(
                f"The weights of every replica are NaN or infinite at step {transfer.header.step}. Lower the learning "
                "rate or clip the gradients, and resume from the last checkpoint."
            )
        sound = [header for replica, header in zip(replica_of, headers, strict=True) if replica in members]
        sync = Sync(transfer.fragment, transfer.header.step, int(agreed_flags(headers)), tuple(sorted(diverged)))
        sync.loss_sum, sync.loss_count = sum(h.loss_sum for h in sound), sum(h.loss_count for h in sound)

        jobs = [(segment, bucket) for segment in transfer.segments for bucket in segment.moving_buckets()]
        trips = [self._trip(*job, index, members, sync) for index, job in enumerate(jobs)]
        for newest in range(len(trips) + _LEGS - 1):
            for trip in reversed(trips[max(0, newest + 1 - _LEGS) : newest + 1]):
                next(trip, None)

        sync.has_buffers = any(header.has_buffers for header in sound)
        if sync.has_buffers and self._groups.position.data == 0:
            changes = self._link.gather_objects(transfer.changed_buffers)
            sync.buffers = self._buffers.merge([changes[replica] for replica in members])
            sync.bytes_sent += len(self._others) * sum(value.nbytes for value in transfer.changed_buffers.values())

        totals = torch.tensor([sync.norm_squared, sync.drift_squared, sync.bytes_sent], dtype=torch.float64)
        self._groups.headers.all_reduce(totals).wait()
        sync.norm_squared, sync.drift_squared, sent_by_all = totals.clamp(min=0).tolist()
        sync.bytes_sent = sent_by_all / self._link.size
        return sync

    def _trip(self, segment: Segment, bucket: Bucket, index: int, members: list[int], sync: Sync) -> Iterator[None]:
        """Yields while bytes are on the wire. All replicas choose the same way."""
        is_plain = type(self._codec) is Codec and segment.staged is None and not segment.resting
        return (self._send_weights if is_plain else self._send_updates)(segment, bucket, index, members, sync)

    def _send_updates(
        self, segment: Segment, bucket: Bucket, index: int, members: list[int], sync: Sync
    ) -> Iterator[None]:
        """`G - x` goes to the owners, and the update comes back, both encoded."""
        codec, link, own = self._codec, self._link, slice(self._link.rank, self._link.rank + 1)
        dtype, device = segment.weights.dtype, segment.weights.device
        shape = (link.size, codec.size(bucket.width, dtype))
        # Where the link carries the state's own device, each pair is one tensor and copying between them is free.
        outbox, inbox, wire_out, wire_in = (
            self._workspace.get((index % _LEGS, name), shape, torch.uint8, torch.device(where.type))
            for where in (device, self._wire_device)
            for name in ("out", "in")
        )
        spare = self._workspace.get("rows", (link.size, bucket.width), dtype, device)
        values = codec.values_for(outbox, spare)

        # A diverged replica still owns its rows, but its own values are never read.
        if link.rank in members:
            segment.pseudo_gradient(bucket, values.view(-1))
            codec.encode(values, outbox, bucket.sent_error)
        wire_out.copy_(outbox)
        work = link.send_receive({p: wire_out[p] for p in self._others}, {p: wire_in[p] for p in self._others}, 0)
        yield

        work.wait()
        inbox.copy_(wire_in)[own].copy_(outbox[own])
        rows = codec.values_for(inbox, spare)
        codec.decode(inbox, rows)
        update = _add_up([rows[replica] for replica in members], sync).div_(len(members))
        start, stop = bucket.owned
        if stop > start:
            self._rule.update(update[: stop - start], segment.weights[start:stop], bucket.state, sync.step)
        codec.encode(update[None], outbox[own], bucket.update_error)
        sent = wire_out[own].copy_(outbox[own])[0]
        work = link.send_receive(dict.fromkeys(self._others, sent), {p: wire_out[p] for p in self._others}, 1)
        sync.bytes_sent += 2 * len(self._others) * shape[1]
        yield

        work.wait()
        codec.decode(outbox.copy_(wire_out), values)
        segment.take_update(bucket, values.view(-1))

    def _send_weights(
        self, segment: Segment, bucket: Bucket, index: int, members: list[int], sync: Sync
    ) -> Iterator[None]:
        """`x` goes to the owners, and `G` comes back. Only an owner reads `G`, so a third less memory is touched."""
        link, own, device = self._link, self._link.rank, segment.weights.device
        starts = range(bucket.start, bucket.stop, bucket.width)
        rows = segment.weights[bucket.start : bucket.stop].split(bucket.width)
        owners, is_owner = [peer for peer in self._others if peer < len(rows)], own < len(rows)

        def room(name: object, owner: int, where: torch.device = self._wire_device) -> Tensor:
            return self._workspace.get(name, rows[owner].shape, segment.weights.dtype, where)

        # These buffers serve two of the three legs.
        sends = {peer: segment.view_local(starts[peer], room((index % 2, "to", peer), peer)) for peer in owners}
        receives = {peer: room((index % 2, "from", peer), own) for peer in self._others if is_owner}
        work = link.send_receive(sends, receives, 0)
        yield

        work.wait()
        is_carried = device.type == self._wire_device.type
        wires = [row if is_carried else room((index % _LEGS, "back", p), p) for p, row in enumerate(rows)]
        if is_owner:
            spare = room("own", own, device)
            brought = [spare if replica == own else receives[replica].to(device) for replica in members]
            total = _add_up_weights(segment, bucket, brought, spare, sync)
            self._rule.descend(total, len(members), rows[own], bucket.state, sync.step)
            segment.write_share(starts[own], rows[own])
            wires[own].copy_(rows[own])
        replies = {peer: wires[own] for peer in receives}
        work = link.send_receive(replies, {peer: wires[peer] for peer in owners}, 1)
        sync.bytes_sent += sum(sent.nbytes for sent in (*sends.values(), *replies.values()))
        yield

        work.wait()
        for peer in owners:
            segment.write_share(starts[peer], rows[peer].copy_(wires[peer]))


def _add_up_weights(segment: Segment, bucket: Bucket, rows: list[Tensor], spare: Tensor, sync: Sync) -> Tensor:
    """Sum `G - x` over the owned range, using up `rows`. Each is a replica's `x`, but `spare` stands for this one's."""
    if rows[0] is spare:  # swapping the first two changes no bit, and frees `spare` for reuse from tile to tile
        rows = rows[1::-1] + rows[2:]
    start, stop = bucket.owned
    is_tiled = len(rows) > 1 and segment.is_cheap_to_tile(start, stop)
    size = CACHE_BYTES // (4 * spare.itemsize) if is_tiled else stop - start
    for first in range(start, stop, size):
        last = min(first + size, stop)
        weights = segment.weights[first:last]
        tiles = [spare[: last - first] if row is spare else row[first - start : last - start] for row in rows]
        for row, tile in zip(rows, tiles, strict=True):
            if row is spare:
                segment.subtract_local(first, last, tile)
            else:
                torch.sub(weights, tile, out=tile)
        _add_up(tiles, sync)
    return rows[0]


def _add_up(gradients: list[Tensor], sync: Sync) -> Tensor:
    """Sum into the first, in order, and note their norm and drift."""
    total, cross_terms = gradients[0], 0.0
    for gradient in gradients[1:]:
        cross_terms += torch.dot(total, gradient).item()
        total.add_(gradient)
    total_square = torch.dot(total, total).item()
    norm_squared = total_square / len(gradients) ** 2
    sync.norm_squared += norm_squared
    # The square of a sum is the sum of the squares and twice the cross terms. Going that way saves a pass.
    sync.drift_squared += (total_square - 2 * cross_terms) / len(gradients) - norm_squared
    return total
