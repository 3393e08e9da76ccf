"""Moves values between the ranks that hold them, in any layout, and the ranks that upload or download their slices."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_diloco.comm.parts import Shard, Span
from lightning_diloco.store.bucket.slices import Slice
from lightning_diloco.store.bucket.spool import Spool
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.tensors import payloads

# A callback that reads or writes one of this rank's parts.
# Its arguments are the part's position in the list of parts, a range within the part, and that range's values.
Access = Callable[[int, slice, Tensor], object]


class _Route(NamedTuple):
    """The values that one rank's part has in common with one of a slice's spans."""

    # The part's position in the list that its rank gave to the `Router`.
    position: int
    in_part: slice
    # Returns the values' positions in the slice. It is lazy, because a shard of columns needs an index for every value.
    in_slice: Callable[[], slice | Tensor]

    @property
    def size(self) -> int:
        return self.in_part.stop - self.in_part.start


# By peer: the routes that a message covers, and the buffer for their values.
_Messages = dict[int, tuple[list[_Route], Tensor]]


class Router:
    """Gathers slices from the ranks' parts, and scatters slices to them. Its methods are collective.

    Each rank handles one slice at a time, which bounds the memory.
    Each of a rank's `parts` is a shard of a parameter, and the span of that shard which the rank holds.
    """

    def __init__(
        self, ranks: SingleRank, shapes: Mapping[str, Sequence[int]], parts: Sequence[tuple[Shard, Span]]
    ) -> None:
        self._ranks = ranks
        self._shapes = shapes
        self._parts: dict[tuple[int, str], list[tuple[int, Shard, Span]]] = defaultdict(list)
        for rank, parts_of_rank in enumerate(ranks.gather(list(parts))):
            for position, (shard, span) in enumerate(parts_of_rank):
                self._parts[rank, span.name].append((position, shard, span))

    def batches(self, slices: Sequence[Slice]) -> Iterator[tuple[dict[int, Slice], Slice | None]]:
        """Yield each batch's slices by owning rank, together with this rank's slice or None."""
        for _, members in groupby(slices, key=lambda slice_: self._ranks.batch(slice_.number)):
            batch = {self._ranks.owner(slice_.number): slice_ for slice_ in members}
            yield batch, batch.get(self._ranks.rank)

    def gather_into(self, spool: Spool, slices: Sequence[Slice], read: Access) -> None:
        """Gather this rank's slices, and put them into the spool uncompressed."""
        for batch, own in self.batches(slices):
            values = own and torch.empty(own.size, dtype=own.dtype, device="cpu")
            self.gather(batch, read, values)
            if own is not None and values is not None:
                spool.put(own.number, payloads.pack_values(values))

    def scatter_from(self, spool: Spool, slices: Sequence[Slice], write: Access) -> None:
        for batch, own in self.batches(slices):
            self.scatter(batch, own and payloads.unpack_values(spool.take(own.number), own.dtype), write)

    def gather(self, batch: Mapping[int, Slice], read: Access, out: Tensor | None) -> None:
        """Fill `out` with this rank's slice. `read` must copy a part's values into the tensor that it is given."""
        held, moved = self._messages(batch)
        for routes, message in held.values():
            for route, values in _split(routes, message):
                read(route.position, route.in_part, values)
        self._ranks.send_receive(_as_bytes(held), _as_bytes(moved))
        if out is None:
            return
        for routes, message in moved.values():
            for route, values in _split(routes, message):
                out[route.in_slice()] = values.to(out.device)
        for route in self._routes(batch[self._ranks.rank], self._ranks.rank):
            where = route.in_slice()
            values = out[where]
            read(route.position, route.in_part, values)
            if isinstance(where, Tensor):
                out[where] = values

    def scatter(self, batch: Mapping[int, Slice], values: Tensor | None, write: Access) -> None:
        """Send this rank's slice to the ranks that hold its parts. `write` may modify the tensor that it is given."""
        held, moved = self._messages(batch)
        for routes, message in moved.values():
            for route, part in _split(routes, message):
                assert values is not None
                part.copy_(values[route.in_slice()])
        self._ranks.send_receive(_as_bytes(moved), _as_bytes(held))
        for routes, message in held.values():
            for route, part in _split(routes, message):
                write(route.position, route.in_part, part)
        if values is not None:
            for route in self._routes(batch[self._ranks.rank], self._ranks.rank):
                write(route.position, route.in_part, values[route.in_slice()])

    def _messages(self, batch: Mapping[int, Slice]) -> tuple[_Messages, _Messages]:
        """Allocate a batch's messages, by peer.

        The first result is for what this rank holds of each peer's slice.
        The second is for what each peer holds of this rank's slice.
        """
        rank = self._ranks.rank

        def allocate(slices_and_holders: Mapping[int, tuple[Slice, int]]) -> _Messages:
            messages: _Messages = {}
            for peer, (slice_, holder) in slices_and_holders.items():
                if peer != rank and (routes := self._routes(slice_, holder)):
                    size = sum(route.size for route in routes)
                    messages[peer] = routes, torch.empty(size, dtype=slice_.dtype, device="cpu")
            return messages

        held = {peer: (slice_, rank) for peer, slice_ in batch.items()}
        moved = {peer: (batch[rank], peer) for peer in range(self._ranks.size) if rank in batch}
        return allocate(held), allocate(moved)

    def _routes(self, slice_: Slice, holder: int) -> list[_Route]:
        found = []
        for span in slice_.spans:
            shape = self._shapes[span.name]
            for position, shard, held in self._parts.get((holder, span.name), ()):
                # A shard keeps the order of the parameter's values, so its overlap with a span is a single range.
                start = max(held.start, shard.count_before(span.start, shape))
                stop = min(held.stop, shard.count_before(span.stop, shape))
                if start < stop:
                    in_slice = partial(shard.positions, start, stop, shape, span.offset - span.start)
                    found.append(_Route(position, slice(start - held.start, stop - held.start), in_slice))
        return found


def _split(routes: list[_Route], message: Tensor) -> Iterator[tuple[_Route, Tensor]]:
    return zip(routes, message.split([route.size for route in routes]), strict=True)


def _as_bytes(messages: Mapping[int, tuple[object, Tensor]]) -> dict[int, Tensor]:
    return {rank: message.view(torch.uint8) for rank, (_, message) in messages.items()}
