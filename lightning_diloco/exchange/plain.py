"""A short cut for blocking, uncompressed syncs. It has the traffic and, up to rounding, the result of `rows.py`."""

from torch import Tensor

from lightning_diloco.exchange.passage import BACK, THERE, Passage, Trip
from lightning_diloco.outer.arithmetic import InnerProducts, add_up, descend, pseudo_gradient
from lightning_diloco.outer.memory import CACHE_BYTES
from lightning_diloco.outer.segment import Bucket, Segment


def send_weights(passage: Passage, segment: Segment, bucket: Bucket, index: int) -> Trip:
    """`x` goes to the owners, and `G` comes back. Only an owner reads `G`, so a third less memory is touched."""
    own, dtype, device = passage.own, segment.weights.dtype, segment.weights.device
    starts = range(bucket.start, bucket.stop, bucket.width)
    rows = segment.weights[bucket.start : bucket.stop].split(bucket.width)
    owners, is_owner = [peer for peer in passage.peers if peer < len(rows)], own < len(rows)

    def room(name: object, owner: int, legs: int = 1) -> Tensor:
        return passage.buffer(name, index, legs, rows[owner].shape, dtype, passage.wire_device)

    receives = {peer: room(("from", peer), own) for peer in passage.peers if is_owner}
    send = passage.expect(receives, THERE, index)
    yield

    is_carried = device.type == passage.wire_device.type
    wires = [row if is_carried else room(("back", owner), owner, legs=2) for owner, row in enumerate(rows)]
    reply = passage.expect({peer: wires[peer] for peer in owners}, BACK, index)
    work = send({peer: segment.view_local(starts[peer], room(("to", peer), peer)) for peer in owners})
    yield

    work.wait()
    if is_owner:
        spare = passage.workspace.get("own", rows[own].shape, dtype, device)
        brought = [spare if replica == own else receives[replica].to(device) for replica in passage.members]
        update = _add_up_weights(segment, bucket, brought, spare, passage.products).div_(len(brought))
        segment.step_owned(bucket, update, passage.rule, passage.slot)
        segment.write_share(starts[own], descend(rows[own], update))
        wires[own].copy_(rows[own])
    work = reply({peer: wires[own] for peer in receives})
    yield

    work.wait()
    for peer in owners:
        segment.write_share(starts[peer], rows[peer].copy_(wires[peer]))


def _add_up_weights(
    segment: Segment, bucket: Bucket, rows: list[Tensor], spare: Tensor, products: InnerProducts
) -> Tensor:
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
                pseudo_gradient(weights, tile, out=tile)
        add_up(tiles, products)
    return rows[0]
