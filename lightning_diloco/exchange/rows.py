"""One bucket's trip between replicas that each own a row of it."""

import torch
from torch import Tensor

from lightning_diloco.exchange.passage import BACK, THERE, Passage, Trip
from lightning_diloco.outer.arithmetic import add_up
from lightning_diloco.outer.segment import Bucket, Segment


def send_pseudo_gradients(passage: Passage, segment: Segment, bucket: Bucket, index: int) -> Trip:
    """`G - x` goes to the owners, and the update comes back, both encoded."""
    codec, peers, own = passage.codec, passage.peers, slice(passage.own, passage.own + 1)
    dtype, device = segment.weights.dtype, segment.weights.device
    shape = (passage.size, codec.size(bucket.width, dtype))

    def buffers(name: str, legs: int) -> list[Tensor]:
        """Where the link carries the state's own device, these are one tensor and copying between them is free."""
        places = torch.device(device.type), passage.wire_device
        return [passage.buffer(name, index, legs, shape, torch.uint8, where) for where in places]

    (outbox, wire_out), (inbox, wire_in), (updates, wire_back) = buffers("out", 1), buffers("in", 1), buffers("back", 2)
    spare = passage.workspace.get("rows", (passage.size, bucket.width), dtype, device)

    send = passage.expect({peer: wire_in[peer] for peer in peers}, THERE, index)
    values = codec.values_for(outbox, spare)
    segment.pseudo_gradient(bucket, values.view(-1))
    codec.encode(values, outbox, bucket.sent_error)
    wire_out.copy_(outbox)
    yield

    reply = passage.expect({peer: wire_back[peer] for peer in peers}, BACK, index)
    work = send({peer: wire_out[peer] for peer in peers})
    yield

    work.wait()
    inbox.copy_(wire_in)[own].copy_(outbox[own])
    rows = codec.values_for(inbox, spare)
    codec.decode(inbox, rows)
    start, stop = bucket.owned
    # A replica that is left out still owns its rows, but its own values are never read.
    update = rows[passage.members[0]]
    add_up([rows[replica, : stop - start] for replica in passage.members], passage.products).div_(len(passage.members))
    update[stop - start :].zero_()
    if stop > start:
        segment.step_owned(bucket, update[: stop - start], passage.rule, passage.slot)
    codec.encode(update[None], updates[own], bucket.update_error)
    work = reply(dict.fromkeys(peers, wire_back[own].copy_(updates[own])[0]))
    yield

    work.wait()
    values = codec.values_for(updates.copy_(wire_back), spare)
    codec.decode(updates, values)
    segment.take_update(bucket, values.view(-1))
