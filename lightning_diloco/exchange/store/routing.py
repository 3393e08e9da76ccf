"""Carries values between the ranks that hold them, in any layout, and the ranks that move their slices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_diloco.exchange.store import payloads
from lightning_diloco.exchange.store.slices import Slice, Span
from lightning_diloco.exchange.store.spool import Spool
from lightning_diloco.exchange.store.team import Team

# Is given one of this rank's extents by its position, a range counted from its start, and the values of that range.
Access = Callable[[int, slice, Tensor], object]


class Extent(NamedTuple):
    """The flat range from `start` to `stop` of a shard. That has `shape`, and lies in the parameter at `offset`."""

    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    start: int
    stop: int

    def count_before(self, position: int, whole: Sequence[int]) -> int:
        """How many values of the shard come before a flat position in the parameter."""
        count = 0
        for dimension, (offset, size) in enumerate(zip(self.offset, self.shape, strict=True)):
            index, position = divmod(position, math.prod(whole[dimension + 1 :]))
            count += min(max(index - offset, 0), size) * math.prod(self.shape[dimension + 1 :])
            if not offset <= index < offset + size:
                break
        return count

    def positions(self, start: int, stop: int, whole: Sequence[int], shift: int) -> slice | Tensor:
        """Where a range of the shard lies in the flat parameter, plus `shift`."""
        if tuple(self.shape[1:]) == tuple(whole[1:]):
            shift += self.offset[0] * math.prod(whole[1:])
            return slice(start + shift, stop + shift)
        rest, found = torch.arange(start, stop, device="cpu"), torch.full((stop - start,), shift, device="cpu")
        for dimension in reversed(range(len(whole))):
            found += (rest % self.shape[dimension] + self.offset[dimension]) * math.prod(whole[dimension + 1 :])
            rest //= self.shape[dimension]
        return found


class _Overlap(NamedTuple):
    """Where a span meets an extent. A shard keeps the parameter's order, so that is one range of it."""

    position: int
    extent: Extent
    span: Span
    start: int
    stop: int


class Router:
    """Collective. It goes in waves of one slice a rank, which bounds its memory."""

    def __init__(self, team: Team, shapes: Mapping[str, Sequence[int]], own: Sequence[Extent]) -> None:
        self._team, self._shapes = team, shapes
        self._extents: dict[tuple[int, str], list[tuple[int, Extent]]] = defaultdict(list)
        for rank, extents in enumerate(team.gather(list(own))):
            for position, extent in enumerate(extents):
                self._extents[rank, extent.name].append((position, extent))

    def waves(self, slices: Sequence[Slice]) -> Iterator[tuple[dict[int, Slice], Slice | None]]:
        """Each wave's slices by rank, and this rank's."""
        for _, members in groupby(slices, key=lambda each: self._team.wave(each.number)):
            wave = {self._team.owner(each.number): each for each in members}
            yield wave, wave.get(self._team.rank)

    def gather_into(self, spool: Spool, slices: Sequence[Slice], read: Access) -> None:
        """Pack this rank's slices as they are, with no codec."""
        for wave, own in self.waves(slices):
            values = own and torch.empty(own.size, dtype=own.dtype, device="cpu")
            self.gather(wave, read, values)
            if own is not None and values is not None:
                spool.put(own.number, payloads.pack_values(values))

    def scatter_from(self, spool: Spool, slices: Sequence[Slice], write: Access) -> None:
        for wave, own in self.waves(slices):
            self.scatter(wave, own and payloads.unpack_values(spool.take(own.number), own.dtype), write)

    def gather(self, wave: Mapping[int, Slice], read: Access, out: Tensor | None) -> None:
        """Fill `out` with this rank's slice. `read` fills the values that it is given."""
        held, moved = self._messages(wave)
        for overlaps, message in held.values():
            for overlap, values in _split(overlaps, message):
                read(overlap.position, _in_extent(overlap), values)
        self._team.send_receive(_as_bytes(held), _as_bytes(moved))
        if out is None:
            return
        for overlaps, message in moved.values():
            for overlap, values in _split(overlaps, message):
                out[self._in_slice(overlap)] = values.to(out.device)
        for overlap in self._overlaps(wave[self._team.rank], self._team.rank):
            where = self._in_slice(overlap)
            read(overlap.position, _in_extent(overlap), values := out[where])
            if isinstance(where, Tensor):
                out[where] = values

    def scatter(self, wave: Mapping[int, Slice], values: Tensor | None, write: Access) -> None:
        """Hand this rank's slice to the ranks that hold its parts. `write` may use up what it is given."""
        held, moved = self._messages(wave)
        for overlaps, message in moved.values():
            for overlap, part in _split(overlaps, message):
                assert values is not None
                part.copy_(values[self._in_slice(overlap)])
        self._team.send_receive(_as_bytes(moved), _as_bytes(held))
        for overlaps, message in held.values():
            for overlap, part in _split(overlaps, message):
                write(overlap.position, _in_extent(overlap), part)
        if values is not None:
            for overlap in self._overlaps(wave[self._team.rank], self._team.rank):
                write(overlap.position, _in_extent(overlap), values[self._in_slice(overlap)])

    def _messages(self, wave: Mapping[int, Slice]) -> list[dict[int, tuple[list[_Overlap], Tensor]]]:
        """By peer: room for what this rank holds of the peer's slice, and for what the peer holds of this rank's."""
        rank = self._team.rank
        held = {other: (each, rank) for other, each in wave.items()}
        moved = {other: (wave[rank], other) for other in range(self._team.size) if rank in wave}
        return [
            {
                other: (overlaps, torch.empty(sum(o.stop - o.start for o in overlaps), dtype=each.dtype, device="cpu"))
                for other, (each, holder) in pairs.items()
                if other != rank and (overlaps := self._overlaps(each, holder))
            }
            for pairs in (held, moved)
        ]

    def _overlaps(self, each: Slice, holder: int) -> list[_Overlap]:
        found = []
        for span in each.spans:
            for position, extent in self._extents.get((holder, span.name), ()):
                start = max(extent.start, extent.count_before(span.start, self._shapes[span.name]))
                stop = min(extent.stop, extent.count_before(span.stop, self._shapes[span.name]))
                if start < stop:
                    found.append(_Overlap(position, extent, span, start, stop))
        return found

    def _in_slice(self, overlap: _Overlap) -> slice | Tensor:
        _, extent, span, start, stop = overlap
        return extent.positions(start, stop, self._shapes[span.name], span.offset - span.start)


def _in_extent(overlap: _Overlap) -> slice:
    return slice(overlap.start - overlap.extent.start, overlap.stop - overlap.extent.start)


def _split(overlaps: list[_Overlap], message: Tensor) -> Iterator[tuple[_Overlap, Tensor]]:
    return zip(overlaps, message.split([overlap.stop - overlap.start for overlap in overlaps]), strict=True)


def _as_bytes(messages: Mapping[int, tuple[object, Tensor]]) -> dict[int, Tensor]:
    return {rank: message.view(torch.uint8) for rank, (_, message) in messages.items()}
