"""One fragment's trip between replicas that share a process group."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_diloco.comm.groups import Groups
from lightning_diloco.outer.buffers import Buffers, Values
from lightning_diloco.outer.codecs import Codec
from lightning_diloco.outer.header import Header, agreed_flags, meet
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


class Workspace:
    """Named scratch tensors that grow to the largest request and are then reused."""

    def __init__(self) -> None:
        self._memory: dict[tuple[object, torch.device], Tensor] = {}

    def get(self, name: object, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = shape[0] * shape[1] * dtype.itemsize
        if (name, device) not in self._memory or len(self._memory[name, device]) < size:
            pin = device.type == "cpu" and torch.cuda.is_initialized()
            self._memory[name, device] = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pin)
        return self._memory[name, device][:size].view(dtype).view(shape)


class CollectiveExchange:
    """Each replica owns a row of every bucket: it sums that row, steps it, and sends the update to all."""

    def __init__(self, groups: Groups, codec: Codec, rule: Rule, buffers: Buffers) -> None:
        self._groups, self._link = groups, groups.link
        self._codec, self._rule, self._buffers = codec, rule, buffers
        self._others = [peer for peer in range(self._link.size) if peer != self._link.rank]
        self._workspace = Workspace()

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
        trips = [self._trip(*job, slot % _LEGS, members, sync) for slot, job in enumerate(jobs)]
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

    def _trip(self, segment: Segment, bucket: Bucket, slot: int, members: list[int], sync: Sync) -> Iterator[None]:
        """Yields while bytes are on the wire."""
        codec, link, own = self._codec, self._link, slice(self._link.rank, self._link.rank + 1)
        dtype, device = segment.weights.dtype, segment.weights.device
        wire_device = torch.device("cuda") if link.carries_cuda else torch.device("cpu")
        shape = (link.size, codec.size(bucket.width, dtype))
        # Where the link carries the state's own device, each pair is one tensor and copying between them is free.
        outbox, inbox, wire_out, wire_in = (
            self._workspace.get((slot, name, where.type), shape, torch.uint8, torch.device(where.type))
            for where in (device, wire_device)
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
        update = codec.values_for(outbox[own], self._workspace.get("mean", (1, bucket.width), dtype, device))
        self._step_owned_row([rows[replica] for replica in members], update[0], segment, bucket, sync)
        codec.encode(update, outbox[own], bucket.update_error)
        sent = wire_out[own].copy_(outbox[own])[0]
        work = link.send_receive(dict.fromkeys(self._others, sent), {p: wire_out[p] for p in self._others}, 1)
        sync.bytes_sent += 2 * len(self._others) * shape[1]
        yield

        work.wait()
        codec.decode(outbox.copy_(wire_out), values)
        segment.take_update(bucket, values.view(-1))

    def _step_owned_row(self, rows: list[Tensor], out: Tensor, segment: Segment, bucket: Bucket, sync: Sync) -> None:
        total = rows[0]
        for row in rows[1:]:
            total = torch.add(total, row, out=out)
        torch.div(total, len(rows), out=out)
        norm_squared, *row_squares = torch.stack([torch.dot(row, row) for row in (out, *rows)]).tolist()
        sync.norm_squared += norm_squared
        sync.drift_squared += sum(row_squares) / len(rows) - norm_squared
        start, stop = bucket.owned
        if stop > start:
            self._rule.update(out[: stop - start], segment.weights[start:stop], bucket.state, sync.step)
