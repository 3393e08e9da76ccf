"""Writes and reads one rank's part of a save: tensor pieces that any layout can read, and a blob of plain values."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_diloco.checkpoint.node_copies import NodeCopies
from lightning_diloco.checkpoint.repeats import Path, follow, with_buffers_filled_in
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import as_bytes
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder, crc32_checksum
from lightning_diloco.storage.parts import Chunk
from lightning_diloco.storage.records import Count, DamagedError, Record
from lightning_diloco.storage.tensor_pickles import load_leniently

# Small pieces are read in blocks, so that a model of many small tensors doesn't need a request for each.
_BLOCK_BYTES = 4 * 2**20


def rank_file_name(rank: int, suffix: str) -> str:
    return f"rank-{rank:05d}.{suffix}"


@dataclass(frozen=True)
class StoredSlice:
    """A stored range of one `box` of a tensor of `shape`: `count` values from `start` on, in row-major order."""

    kind: str
    # None for state that all replicas share.
    replica: Count | None
    name: str
    dtype: str
    shape: tuple[Count, ...]
    box: Shard
    start: Count
    count: Count
    # Where the values begin in the rank's file.
    position: Count = 0
    # If the .ckpt has these values, the rank's file doesn't. This path then leads to the whole tensor in the .ckpt.
    in_ckpt: Path | None = None

    def __post_init__(self) -> None:
        if not isinstance(vars(torch).get(self.dtype), torch.dtype):
            raise ValueError(f"{self.dtype!r} is no dtype")


@dataclass
class RankIndex(Record):
    """Lists what a rank's file holds. The save's manifest has its version and its checksum."""

    checksum: str
    values_bytes: Count
    pieces: list[StoredSlice]

    @classmethod
    @override
    def _seal(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields

    @classmethod
    @override
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        return document


def write_rank_files(side: Folder, rank: int, pieces: Iterable[tuple[StoredSlice, Tensor]], values: Chunk) -> None:
    """Write the data, then the index, which tells the committing rank that this part is complete."""
    chunks = [values]
    entries = []
    position = len(values)
    for piece, tensor in pieces:
        entries.append(replace(piece, position=position))
        if piece.in_ckpt is None:
            chunks.append(as_bytes(tensor))
            position += len(chunks[-1])
    side.write(rank_file_name(rank, "bin"), *chunks)
    side.write(rank_file_name(rank, "json"), RankIndex(crc32_checksum(chunks), len(values), entries).dump())


class RankFiles:
    """Reads the ranks' files in a side folder that has already been verified. `main` is the save's .ckpt."""

    def __init__(
        self, side: Folder, ranks: int, main: Mapping[str, Any], trusted: bool = False, copies: NodeCopies | None = None
    ) -> None:
        self._side = side
        self._copies = copies or NodeCopies()
        self._main = main
        self._trusted = trusted
        self._values_bytes: list[int] = []
        self._pieces: dict[tuple[str, int | None, str], list[tuple[StoredSlice, int]]] = {}
        for rank in range(ranks):
            name = rank_file_name(rank, "json")
            index = RankIndex.parse(self._copies.read_record(side, name), side.url(name))
            self._values_bytes.append(index.values_bytes)
            for piece in index.pieces:
                self._pieces.setdefault((piece.kind, piece.replica, piece.name), []).append((piece, rank))
        # Neither cache refers to `self`, because a cycle would keep the copies in memory until a collection.
        self._block = lru_cache(maxsize=32)(partial(_read_block, self._copies, side))
        self._assembled: tuple[object, Tensor] | None = None

    def kinds(self) -> list[str]:
        return sorted({kind for kind, _, _ in self._pieces})

    def shapes(self, kind: str) -> dict[str, tuple[int, ...]]:
        return {
            name: pieces[0][0].shape for (stored_kind, _, name), pieces in self._pieces.items() if stored_kind == kind
        }

    def describe(self, kind: str, replica: int | None, name: str) -> StoredSlice | None:
        """Return any stored piece of a tensor, which gives its shape and dtype, or None if there is no piece."""
        found = self._pieces.get((kind, replica, name))
        return found[0][0] if found else None

    def values(self, rank: int) -> dict[str, Any]:
        values = self._stored_values(rank)
        return with_buffers_filled_in(values, lambda: self._stored_values(0), self._main)

    def shards(self, rank: int) -> dict[str, tuple[str, Any]]:
        """Return what `describe_shards` has stored, whatever objects lie beside it."""
        return self._stored_values(rank, only_tensors=not self._trusted).get("shards", {})

    def trained_names(self, rank: int) -> list[str]:
        return list(self._stored_values(rank, only_tensors=True)["outer"]["by_name"]["tracked"])

    def _stored_values(self, rank: int, only_tensors: bool = False) -> dict[str, Any]:
        name = rank_file_name(rank, "bin")
        data = self._copies.read(self._side, name, 0, self._values_bytes[rank])
        url = self._side.url(name)
        return load_leniently(data, url) if only_tensors else pickles.loads(data, url, self._trusted)

    def read(self, kind: str, replica: int | None, name: str, box: Shard, start: int, out: Tensor) -> bool:
        """Fill the flat tensor `out` with the values of `box` from `start` on. Return False if none were stored."""
        key = (kind, replica, name)
        if key not in self._pieces:
            return False
        if any(piece.box == box for piece, _ in self._pieces[key]):
            self._read_within(key, box, start, out)
        elif len(out):
            if self._assembled is None or self._assembled[0] != (key, box):
                self._assembled = (key, box), self._assemble(key, box)
            out.copy_(self._assembled[1].view(-1)[start : start + len(out)])
        return True

    def _read_within(self, key: tuple[str, int | None, str], box: Shard, start: int, out: Tensor) -> None:
        filled = start
        stop = start + len(out)
        for piece, rank in sorted(self._pieces[key], key=lambda found: found[0].start):
            last = min(stop, piece.start + piece.count)
            if piece.box == box and piece.start <= filled < last:
                out[filled - start : last - start].copy_(self._range_of(piece, rank, filled, last))
                filled = last
        if filled < stop:
            raise self._lacks(key)

    def _range_of(self, piece: StoredSlice, rank: int, start: int, stop: int) -> Tensor:
        if piece.in_ckpt is not None:
            return follow(piece.in_ckpt, self._main, self._side.url()).reshape(-1)[start:stop]
        dtype = getattr(torch, piece.dtype)
        first_byte = piece.position + (start - piece.start) * dtype.itemsize
        size = (stop - start) * dtype.itemsize
        if len(data := self._bytes(rank, first_byte, first_byte + size)) < size:
            raise self._lacks((piece.kind, piece.replica, piece.name))
        return torch.frombuffer(bytearray(data), dtype=dtype)

    def _lacks(self, key: tuple[str, int | None, str]) -> DamagedError:
        return DamagedError(f"{self._side.url()} lacks a part of {key[0]} for {key[2]}.")

    def _assemble(self, key: tuple[str, int | None, str], box: Shard) -> Tensor:
        """Assemble a box that was not stored as one, from the stored boxes that overlap it."""
        dtype = getattr(torch, self._pieces[key][0][0].dtype)
        result = torch.empty(box.shape, dtype=dtype)
        filled = 0
        for stored in {piece.box for piece, _ in self._pieces[key]}:
            if common := box.intersection(stored):
                source = torch.empty(stored.shape, dtype=dtype)
                self._read_within(key, stored, 0, source.view(-1))
                result[common.relative_to(box).slices] = source[common.relative_to(stored).slices]
                filled += math.prod(common.shape)
        if filled != result.numel():
            raise self._lacks(key)
        return result

    def _bytes(self, rank: int, start: int, stop: int) -> bytes:
        if stop - start >= _BLOCK_BYTES:
            return self._copies.read(self._side, rank_file_name(rank, "bin"), start, stop)
        blocks = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)
        origins = ((block, block * _BLOCK_BYTES) for block in blocks)
        return b"".join(self._block(rank, block)[max(0, start - origin) : stop - origin] for block, origin in origins)


def _read_block(copies: NodeCopies, side: Folder, rank: int, block: int) -> bytes:
    return copies.read(side, rank_file_name(rank, "bin"), block * _BLOCK_BYTES, (block + 1) * _BLOCK_BYTES)


def read_whole(tensors: Mapping[str, Tensor], name: str, box: Shard, start: int, out: Tensor) -> bool:
    """Like `RankFiles.read`, for tensors that were stored unsplit."""
    if tensors.get(name) is None:
        return False
    part = tensors[name][box.slices]
    out.copy_(part.reshape(-1)[start : start + len(out)])
    return True
