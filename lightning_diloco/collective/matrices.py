"""Sends matrices to their owners and merges them there, even if they are sharded over a replica's ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from lightning_diloco.algorithm import brake
from lightning_diloco.algorithm.arithmetic import add_up, descend
from lightning_diloco.algorithm.memory import Workspace, fresh_scratch
from lightning_diloco.algorithm.rule import Ending, Rule
from lightning_diloco.collective.window import FROM_OWNERS, TO_OWNERS, BucketTransfer, TransferWindow
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import is_dtensor, local
from lightning_diloco.replica.placement import LocalParameter
from lightning_diloco.weights.assignment import Block, BlockKey
from lightning_diloco.weights.segment import Bucket, Segment

# `Rule.merge` with all arguments bound except the matrix and the scratch memory. It returns the brake's new state.
Merge = Callable[..., Tensor | None]


class ShardedMatrices:
    def __init__(self, parameters: Sequence[LocalParameter], groups: Groups, rule: Rule, device: torch.device) -> None:
        """Find out which ranks hold which shards of each matrix. Collective over the replica."""
        self._link = groups.replica_link
        self._rule = rule
        self._device = device
        own = {
            item.name: (item.holders.rank, Shard.of(item.parameter))
            for item in parameters
            if is_dtensor(item.parameter) and rule.row_blocks(item.parameter.shape) and local(item.parameter).numel()
        }
        by_rank = groups.replica.gather_objects(own)
        # For each parameter: the shard of every rank that has the same holder number as this rank.
        self._regions = {
            name: {
                rank: shards[name][1]
                for rank, shards in enumerate(by_rank)
                if name in shards and shards[name][0] == holder
            }
            for name, (holder, _) in own.items()
        }
        self._turns = {name: turn for turn, name in enumerate(sorted(set().union(*by_rank)))}

    def merge(self, block: Block, mean: Tensor, merge: Merge, workspace: Workspace) -> Tensor | None:
        """Call `merge` on a block, of which `mean` is this rank's flat part.

        Ranks that share blocks take turns at gathering a block and merging it.
        """
        regions = self._regions_within(block)
        link = self._link
        # On a CPU, reuse the workspace, because fresh tensors would fragment the heap.
        # A GPU's allocator reuses freed memory by itself, and training needs that memory between syncs.
        merge = partial(merge, scratch=workspace.get if self._device.type == "cpu" else fresh_scratch)
        if len(regions) < 2:
            matrix = mean.to(self._device).view(len(block.rows), -1)
            brake_state = merge(matrix)
            mean.copy_(matrix.view(-1))
            return brake_state
        turn = self._turns[block.source.name] + block.rows.start // len(block.rows)
        merging_rank = sorted(regions)[turn % len(regions)]
        if merging_rank == link.rank:
            return self._merge_for_all(block, regions, mean, merge)
        shard = mean.cpu()
        link.send_receive({merging_rank: shard}, {}).wait()
        link.send_receive({}, {merging_rank: shard}).wait()
        mean.copy_(shard)
        if not self._rule.has_brake:
            return None
        brake_state = brake.initial_state(mean.dtype)
        link.send_receive({}, {merging_rank: brake_state}).wait()
        return brake_state

    def _merge_for_all(self, block: Block, regions: dict[int, Shard], mean: Tensor, merge: Merge) -> Tensor | None:
        link = self._link
        whole = mean.new_empty((len(block.rows), *block.source.parameter.shape[1:]), device=self._device)
        parts = {rank: whole[region.slices] for rank, region in regions.items()}
        others = {rank: mean.new_empty(part.shape, device="cpu") for rank, part in parts.items() if rank != link.rank}
        link.send_receive({}, others).wait()
        for rank, values in (others | {link.rank: mean}).items():
            parts[rank].copy_(values.view(parts[rank].shape))
        brake_state = merge(whole.view(len(whole), -1))
        link.send_receive({rank: values.copy_(parts[rank]) for rank, values in others.items()}, {}).wait()
        if brake_state is not None:
            link.send_receive(dict.fromkeys(others, brake_state.cpu()), {}).wait()
        mean.copy_(parts[link.rank].reshape(-1))
        return brake_state

    def _regions_within(self, block: Block) -> dict[int, Shard]:
        """Return each rank's part of the block. Ranks that hold none of its rows are left out."""
        shape = block.source.parameter.shape
        box = Shard((block.rows.start, *[0] * (len(shape) - 1)), (len(block.rows), *shape[1:]))
        shards = self._regions.get(block.source.name, {}).items()
        return {rank: common.relative_to(box) for rank, shard in shards if (common := shard.intersection(box))}


# The buckets of one transfer, by owner.
Buckets = dict[int, Bucket]


class MatrixGroup:
    """Syncs a group of segments that all have different owners, so that the replicas merge in parallel.

    Each segment goes to its owner bucket by bucket and is merged there. Its update comes back bucket by bucket.
    `brakes` holds the states of this rank's brakes, and the merge replaces them.
    """

    def __init__(
        self,
        window: TransferWindow,
        segments: Sequence[Segment],
        matrices: ShardedMatrices,
        brakes: dict[BlockKey, Tensor],
    ) -> None:
        self._window = window
        self._matrices = matrices
        self._brakes = brakes
        self._segments = {segment.assignment.owner: segment for segment in segments if segment.assignment}
        self._dtype = segments[0].weights.dtype
        self._device = segments[0].weights.device
        # A blocking, uncompressed sync receives the new `G` straight into its place, which needs no buffers.
        self._returns_weights = (
            window.codec.is_lossless and segments[0].staged is None and window.wire_device.type == self._device.type
        )

    def transfers(self, first_index: int) -> list[BucketTransfer]:
        """Return the transfers, which must be interleaved in this order.

        The transfer that sends the last buckets to the owners also brings the first updates back.
        So three buckets make the transfers (out 0), (out 1), (out 2, back 0), (back 1) and (back 2).
        """
        columns = zip_longest(*(segment.moving_buckets() for segment in self._segments.values()))
        batches = [{owner: b for owner, b in zip(self._segments, column, strict=True) if b} for column in columns]
        nothing: list[Buckets] = [{}] * (len(batches) - 1)
        pairs = zip(batches + nothing, nothing + batches, strict=True)
        return [
            self._transfer(to_owners, from_owners, index)
            for index, (to_owners, from_owners) in enumerate(pairs, start=first_index)
        ]

    def _transfer(self, to_owners: Buckets, from_owners: Buckets, index: int) -> BucketTransfer:
        window = self._window
        own = self._window.own
        inbox = {peer: self._wire(("from", peer), to_owners[own], index) for peer in window.peers if own in to_owners}
        send = window.expect(inbox, TO_OWNERS, index)
        outbox = {peer: self._wire(("to", peer), to_owners[peer], index) for peer in window.peers if peer in to_owners}
        for owner, wire in outbox.items():
            self._encode_pseudo_gradient(owner, to_owners[owner], wire)
        yield

        # Stage 2: send to the owners.
        results = {owner: self._result_wire(owner, bucket, index) for owner, bucket in from_owners.items()}
        reply = window.expect({owner: wire for owner, wire in results.items() if owner != own}, FROM_OWNERS, index)
        work = send(outbox)
        yield

        # Stage 3: merge, step and reply.
        work.wait()
        if own in to_owners:
            self._average(to_owners[own], inbox)
        is_complete = bool(to_owners and from_owners)  # only the transfer of the last buckets has both phases
        if is_complete and own in self._segments and window.planned.ending is Ending.NONE:
            self._merge(self._segments[own])
        if own in from_owners:
            self._step(from_owners[own], results[own])
        work = reply({peer: results[own] for peer in window.peers if own in from_owners})
        yield

        # Stage 4: apply the replies.
        work.wait()
        for owner, bucket in from_owners.items():
            if self._returns_weights:
                self._segments[owner].write_share(bucket.start, results[owner])
            else:
                self._segments[owner].take_update(bucket, self._decode(results[owner], bucket).view(-1))

    def _result_wire(self, owner: int, bucket: Bucket, index: int) -> Tensor:
        if self._returns_weights:
            return self._segments[owner].weights[bucket.start : bucket.stop]
        return self._wire(("back", owner), bucket, index, phases=2)

    def _encode_pseudo_gradient(self, owner: int, bucket: Bucket, wire: Tensor) -> None:
        encoded = self._on_state_device(wire)
        values = self._values(encoded, bucket)
        self._segments[owner].pseudo_gradient(bucket, values.view(-1))
        self._window.codec.encode(values, encoded, bucket.sent_error)
        wire.copy_(encoded)

    def _average(self, bucket: Bucket, inbox: dict[int, Tensor]) -> None:
        """Average one of this replica's buckets over the members.

        The owner's own values go through the codec too, so that the result doesn't depend on who owns a matrix.
        """
        window = self._window
        size = self._window.codec.size(bucket.width, self._dtype)
        wires = inbox | {window.own: window.workspace.get("own", (1, size), torch.uint8, self._device)}
        self._encode_pseudo_gradient(window.own, bucket, wires[window.own])
        rows = [self._decode(wires[r], bucket, r)[0, : bucket.stop - bucket.start] for r in window.members]
        torch.div(add_up(rows, window.products), len(rows), out=self._mean[bucket.start : bucket.stop])

    def _merge(self, segment: Segment) -> None:
        window = self._window
        merge = partial(window.rule.merge, replicas=len(window.members))
        for block, where in segment.block_ranges(0, len(segment.weights)):
            if block.source.name in segment.frozen_names:
                continue
            with_brake = partial(merge, brake_state=self._brakes.get(block.key))
            brake_state = self._matrices.merge(block, self._mean[where], with_brake, window.workspace)
            if brake_state is not None:
                self._brakes[block.key] = brake_state

    def _step(self, bucket: Bucket, wire: Tensor) -> None:
        """Take the outer step for one of this replica's buckets, and put the result into `wire`."""
        window = self._window
        segment = self._segments[self._window.own]
        update = self._mean[bucket.start : bucket.stop]
        blocks = segment.block_ranges(bucket.start, bucket.stop)
        matrices = [(where, self._brakes.get(block.key)) for block, where in blocks]
        segment.compute_owned_update(bucket, update, window.rule, window.planned, matrices)
        if self._returns_weights:
            # Here `wire` is this bucket's range of `G` itself.
            descend(wire, segment.without_frozen(bucket, update))
            return
        encoded = self._on_state_device(wire)
        values = self._values(encoded, bucket)
        values[0, : len(update)] = update
        values[0, len(update) :] = 0
        window.codec.encode(values, encoded, bucket.update_error)
        wire.copy_(encoded)

    def _decode(self, wire: Tensor, bucket: Bucket, row: int = 0) -> Tensor:
        encoded = self._on_state_device(wire, row).copy_(wire)
        values = self._values(encoded, bucket, row)
        self._window.codec.decode(encoded, values)
        return values

    @property
    def _mean(self) -> Tensor:
        shape = self._segments[self._window.own].weights.shape
        return self._window.workspace.get("mean", shape, self._dtype, self._device)

    def _values(self, encoded: Tensor, bucket: Bucket, row: int = 0) -> Tensor:
        """Return a buffer for the values of `encoded`. Without compression, the buffer is a view of `encoded`."""
        if self._window.codec.is_lossless:
            return encoded.view(self._dtype)
        return self._window.workspace.get(("values", row), (1, bucket.width), self._dtype, self._device)

    def _wire(self, name: object, bucket: Bucket, index: int, phases: int = 1) -> Tensor:
        shape = (1, self._window.codec.size(bucket.width, self._dtype))
        return self._window.buffer(name, index, phases, shape, torch.uint8, self._window.wire_device)

    def _on_state_device(self, wire: Tensor, row: int = 0) -> Tensor:
        """Return `wire` if it is on the outer state's device, or else a buffer of its size on that device."""
        if wire.device.type == self._device.type:
            return wire
        return self._window.workspace.get(("encoded", row), wire.shape, torch.uint8, self._device)
