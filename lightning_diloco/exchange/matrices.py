"""The trips of matrices, which are merged whole, each by one replica."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from lightning_diloco.exchange.passage import BACK, THERE, Passage, Trip
from lightning_diloco.exchange.shards import ShardedMatrices
from lightning_diloco.outer.arithmetic import add_up, descend
from lightning_diloco.outer.dealing import BlockKey
from lightning_diloco.outer.rule import Ending
from lightning_diloco.outer.segment import Bucket, Segment

# One bucket for each owner that has one.
Buckets = dict[int, Bucket]


class Wave:
    """Segments with one owner each, and no two with the same, so that the replicas merge side by side.

    They go to their owners bucket by bucket, are merged there, and come back as updates bucket by bucket.
    `brakes` holds the states of this rank's brakes, and the merge replaces them.
    """

    def __init__(
        self, passage: Passage, segments: Sequence[Segment], matrices: ShardedMatrices, brakes: dict[BlockKey, Tensor]
    ) -> None:
        self._passage, self._matrices, self._brakes = passage, matrices, brakes
        self._segments = {segment.assignment.owner: segment for segment in segments if segment.assignment}
        self._dtype, self._device = segments[0].weights.dtype, segments[0].weights.device
        # A blocking, uncompressed sync receives the new `G` straight into its place, which needs no buffers.
        self._returns_weights = (
            passage.codec.is_lossless and segments[0].staged is None and passage.wire_device.type == self._device.type
        )

    def trips(self, first_index: int) -> list[Trip]:
        """To be interleaved in this order. The trip that brings the last buckets takes the first updates back."""
        columns = zip_longest(*(segment.moving_buckets() for segment in self._segments.values()))
        rows = [{owner: b for owner, b in zip(self._segments, column, strict=True) if b} for column in columns]
        nothing: list[Buckets] = [{}] * (len(rows) - 1)
        legs = zip(rows + nothing, nothing + rows, strict=True)
        return [self._trip(there, back, index) for index, (there, back) in enumerate(legs, start=first_index)]

    def _trip(self, there: Buckets, back: Buckets, index: int) -> Trip:
        passage, own = self._passage, self._passage.own
        inbox = {peer: self._wire(("from", peer), there[own], index) for peer in passage.peers if own in there}
        send = passage.expect(inbox, THERE, index)
        outbox = {peer: self._wire(("to", peer), there[peer], index) for peer in passage.peers if peer in there}
        for owner, wire in outbox.items():
            self._encode_pseudo_gradient(owner, there[owner], wire)
        yield

        results = {owner: self._result_wire(owner, bucket, index) for owner, bucket in back.items()}
        reply = passage.expect({owner: wire for owner, wire in results.items() if owner != own}, BACK, index)
        work = send(outbox)
        yield

        work.wait()
        if own in there:
            self._average(there[own], inbox)
        is_complete = bool(there and back)  # only the trip with the last buckets has both legs
        if is_complete and own in self._segments and passage.slot.ending is Ending.NONE:
            self._merge(self._segments[own])
        if own in back:
            self._step(back[own], results[own])
        work = reply({peer: results[own] for peer in passage.peers if own in back})
        yield

        work.wait()
        for owner, bucket in back.items():
            if self._returns_weights:
                self._segments[owner].write_share(bucket.start, results[owner])
            else:
                self._segments[owner].take_update(bucket, self._decode(results[owner], bucket).view(-1))

    def _result_wire(self, owner: int, bucket: Bucket, index: int) -> Tensor:
        if self._returns_weights:
            return self._segments[owner].weights[bucket.start : bucket.stop]
        return self._wire(("back", owner), bucket, index, legs=2)

    def _encode_pseudo_gradient(self, owner: int, bucket: Bucket, wire: Tensor) -> None:
        encoded = self._beside_state(wire)
        values = self._values(encoded, bucket)
        self._segments[owner].pseudo_gradient(bucket, values.view(-1))
        self._passage.codec.encode(values, encoded, bucket.sent_error)
        wire.copy_(encoded)

    def _average(self, bucket: Bucket, inbox: dict[int, Tensor]) -> None:
        """The owner's own values go through the codec too, so that the result doesn't depend on who owns a matrix."""
        passage, size = self._passage, self._passage.codec.size(bucket.width, self._dtype)
        wires = inbox | {passage.own: passage.workspace.get("own", (1, size), torch.uint8, self._device)}
        self._encode_pseudo_gradient(passage.own, bucket, wires[passage.own])
        rows = [self._decode(wires[r], bucket, r)[0, : bucket.stop - bucket.start] for r in passage.members]
        torch.div(add_up(rows, passage.products), len(rows), out=self._mean[bucket.start : bucket.stop])

    def _merge(self, segment: Segment) -> None:
        passage = self._passage
        merge = partial(passage.rule.merge, replicas=len(passage.members))
        for block, where in segment.block_ranges(0, len(segment.weights)):
            if block.source.name in segment.frozen_names:
                continue
            with_brake = partial(merge, brake_state=self._brakes.get(block.key))
            if (
                brake_state := self._matrices.merge(block, self._mean[where], with_brake, passage.workspace)
            ) is not None:
                self._brakes[block.key] = brake_state

    def _step(self, bucket: Bucket, wire: Tensor) -> None:
        """Take the outer step for one of this replica's buckets, and put the result into `wire`."""
        passage, segment = self._passage, self._segments[self._passage.own]
        update, blocks = self._mean[bucket.start : bucket.stop], segment.block_ranges(bucket.start, bucket.stop)
        matrices = [(where, self._brakes.get(block.key)) for block, where in blocks]
        segment.step_owned(bucket, update, passage.rule, passage.slot, matrices)
        if self._returns_weights:
            descend(wire, segment.without_frozen(bucket, update))
            return
        encoded = self._beside_state(wire)
        values = self._values(encoded, bucket)
        values[0, : len(update)] = update
        values[0, len(update) :] = 0
        passage.codec.encode(values, encoded, bucket.update_error)
        wire.copy_(encoded)

    def _decode(self, wire: Tensor, bucket: Bucket, row: int = 0) -> Tensor:
        encoded = self._beside_state(wire, row).copy_(wire)
        values = self._values(encoded, bucket, row)
        self._passage.codec.decode(encoded, values)
        return values

    @property
    def _mean(self) -> Tensor:
        shape = self._segments[self._passage.own].weights.shape
        return self._passage.workspace.get("mean", shape, self._dtype, self._device)

    def _values(self, encoded: Tensor, bucket: Bucket, row: int = 0) -> Tensor:
        """Room for the values of `encoded`. Without compression that is its own memory."""
        if self._passage.codec.is_lossless:
            return encoded.view(self._dtype)
        return self._passage.workspace.get(("values", row), (1, bucket.width), self._dtype, self._device)

    def _wire(self, name: object, bucket: Bucket, index: int, legs: int = 1) -> Tensor:
        shape = (1, self._passage.codec.size(bucket.width, self._dtype))
        return self._passage.buffer(name, index, legs, shape, torch.uint8, self._passage.wire_device)

    def _beside_state(self, wire: Tensor, row: int = 0) -> Tensor:
        """`wire`, or room for it on the device of the outer state."""
        if wire.device.type == self._device.type:
            return wire
        return self._passage.workspace.get(("encoded", row), wire.shape, torch.uint8, self._device)
