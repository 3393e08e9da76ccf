"""Transfers a bucket between replicas that each own one row of it."""

import torch
from torch import Tensor

from lightning_diloco.algorithm.arithmetic import InnerProducts, add_up, descend, pseudo_gradient
from lightning_diloco.algorithm.memory import CACHE_BYTES
from lightning_diloco.collective.window import FROM_OWNERS, TO_OWNERS, BucketTransfer, TransferWindow
from lightning_diloco.weights.segment import Bucket, Segment


def send_pseudo_gradients(window: TransferWindow, segment: Segment, bucket: Bucket, index: int) -> BucketTransfer:
    """Send the encoded `G - x` to the owners, and receive the encoded update."""
    codec = window.codec
    peers = window.peers
    own = slice(window.own, window.own + 1)
    dtype = segment.weights.dtype
    device = segment.weights.device
    shape = (window.size, codec.size(bucket.width, dtype))

    def buffers(name: str, phases: int) -> list[Tensor]:
        """Return a buffer on the state's device and one on the link's device.

        If the devices are the same, both are one tensor, and copying between them is free.
        """
        devices = torch.device(device.type), window.wire_device
        return [window.buffer(name, index, phases, shape, torch.uint8, where) for where in devices]

    outbox, wire_out = buffers("out", 1)
    inbox, wire_in = buffers("in", 1)
    updates, wire_back = buffers("back", 2)
    spare = window.workspace.get("rows", (window.size, bucket.width), dtype, device)

    send = window.expect({peer: wire_in[peer] for peer in peers}, TO_OWNERS, index)
    values = codec.values_for(outbox, spare)
    segment.pseudo_gradient(bucket, values.view(-1))
    codec.encode(values, outbox, bucket.sent_error)
    wire_out.copy_(outbox)
    yield

    # Stage 2: send to the owners.
    reply = window.expect({peer: wire_back[peer] for peer in peers}, FROM_OWNERS, index)
    work = send({peer: wire_out[peer] for peer in peers})
    yield

    # Stage 3: merge, step and reply.
    work.wait()
    inbox.copy_(wire_in)[own].copy_(outbox[own])
    rows = codec.values_for(inbox, spare)
    codec.decode(inbox, rows)
    start, stop = bucket.owned
    # A replica that is left out still owns its rows, but its own values are never read.
    update = rows[window.members[0]]
    add_up([rows[replica, : stop - start] for replica in window.members], window.products).div_(len(window.members))
    update[stop - start :].zero_()
    if stop > start:
        segment.compute_owned_update(bucket, update[: stop - start], window.rule, window.planned)
    codec.encode(update[None], updates[own], bucket.update_error)
    work = reply(dict.fromkeys(peers, wire_back[own].copy_(updates[own])[0]))
    yield

    # Stage 4: apply the replies.
    work.wait()
    values = codec.values_for(updates.copy_(wire_back), spare)
    codec.decode(updates, values)
    segment.take_update(bucket, values.view(-1))


def send_weights(window: TransferWindow, segment: Segment, bucket: Bucket, index: int) -> BucketTransfer:
    """Send `x` to the owners, and receive the new `G`. Only an owner reads `G`, so a third less memory is touched."""
    own = window.own
    dtype = segment.weights.dtype
    device = segment.weights.device
    starts = range(bucket.start, bucket.stop, bucket.width)
    rows = segment.weights[bucket.start : bucket.stop].split(bucket.width)
    owners = [peer for peer in window.peers if peer < len(rows)]
    is_owner = own < len(rows)

    def buffer(name: object, owner: int, phases: int = 1) -> Tensor:
        return window.buffer(name, index, phases, rows[owner].shape, dtype, window.wire_device)

    receives = {peer: buffer(("from", peer), own) for peer in window.peers if is_owner}
    send = window.expect(receives, TO_OWNERS, index)
    yield

    # Stage 2: send to the owners.
    is_on_wire_device = device.type == window.wire_device.type
    wires = [row if is_on_wire_device else buffer(("back", owner), owner, phases=2) for owner, row in enumerate(rows)]
    reply = window.expect({peer: wires[peer] for peer in owners}, FROM_OWNERS, index)
    work = send({peer: segment.view_local(starts[peer], buffer(("to", peer), peer)) for peer in owners})
    yield

    # Stage 3: merge, step and reply.
    work.wait()
    if is_owner:
        spare = window.workspace.get("own", rows[own].shape, dtype, device)
        member_weights = [spare if replica == own else receives[replica].to(device) for replica in window.members]
        update = _add_up_weights(segment, bucket, member_weights, spare, window.products).div_(len(member_weights))
        segment.compute_owned_update(bucket, update, window.rule, window.planned)
        segment.write_share(starts[own], descend(rows[own], update))
        wires[own].copy_(rows[own])
    work = reply({peer: wires[own] for peer in receives})
    yield

    # Stage 4: apply the replies.
    work.wait()
    for peer in owners:
        segment.write_share(starts[peer], rows[peer].copy_(wires[peer]))


def _add_up_weights(
    segment: Segment, bucket: Bucket, rows: list[Tensor], spare: Tensor, products: InnerProducts
) -> Tensor:
    """Sum the members' `G - x` over the owned range. This overwrites `rows`.

    Each row is a member's `x`, except that this replica's row is `spare`, which is only scratch memory.
    """
    if rows[0] is spare:  # swapping the first two rows changes no bit, and lets every tile reuse `spare`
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
                pseudo_gradient(weights, tile, out=tile)
        add_up(tiles, products)
    return rows[0]
