"""Carries values between the ranks that hold them, in any layout, and the ranks that move their slices."""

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

# Is given one of this rank's parts by its position, a range counted from the part's start, and that range's values.
Access = Callable[[int, slice, Tensor], object]


class _Route(NamedTuple):
    """The values that one rank's part has in common with one of a slice's spans."""

    # Of the part, in the list that its rank gave to the `Router`.
    position: int
    in_part: slice
    # Gives the values' places in the slice. For a shard of columns that is an index as large as the values.
    in_slice: Callable[[], slice | Tensor]

    @property
    def size(self) -> int:
        return self.in_part.stop - self.in_part.start


class Router:
    """Collective. It moves one slice a rank at a time, which bounds its memory.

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
        """Each wave's slices by rank, and this rank's."""
        for _, members in groupby(slices, key=lambda each: self._ranks.batch(each.number)):
            batch = {self._ranks.owner(each.number): each for each in members}
            yield batch, batch.get(self._ranks.rank)

    def gather_into(self, spool: Spool, slices: Sequence[Slice], read: Access) -> None:
        """Pack this rank's slices as they are, with no codec."""
        for batch, own in self.batches(slices):
            values = own and torch.empty(own.size, dtype=own.dtype, device="cpu")
            self.gather(batch, read, values)
            if own is not None and values is not None:
                spool.put(own.number, payloads.pack_values(values))

    def scatter_from(self, spool: Spool, slices: Sequence[Slice], write: Access) -> None:
        for batch, own in self.batches(slices):
            self.scatter(batch, own and payloads.unpack_values(spool.take(own.number), own.dtype), write)

    def gather(self, batch: Mapping[int, Slice], read: Access, out: Tensor | None) -> None:
        """Fill `out` with this rank's slice. `read` fills the values that it is given."""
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
            read(route.position, route.in_part, values := out[where])
            if isinstance(where, Tensor):
                out[where] = values

    def scatter(self, batch: Mapping[int, Slice], values: Tensor | None, write: Access) -> None:
        """Hand this rank's slice to the ranks that hold its parts. `write` may use up what it is given."""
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

    def _messages(self, batch: Mapping[int, Slice]) -> list[dict[int, tuple[list[_Route], Tensor]]]:
        """By peer: room for what this rank holds of the peer's slice, and for what the peer holds of this rank's."""
        rank = self._ranks.rank
        held = {other: (each, rank) for other, each in batch.items()}
        moved = {other: (batch[rank], other) for other in range(self._ranks.size) if rank in batch}
        return [
            {
                other: (routes, torch.empty(sum(o.size for o in routes), dtype=each.dtype, device="cpu"))
                for other, (each, holder) in pairs.items()
                if other != rank and (routes := self._routes(each, holder))
            }
            for pairs in (held, moved)
        ]

    def _routes(self, each: Slice, holder: int) -> list[_Route]:
        found = []
        for span in each.spans:
            shape = self._shapes[span.name]
            for position, shard, held in self._parts.get((holder, span.name), ()):
                # A shard keeps the order of the parameter's values, so what it has of a span is one range of it.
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
