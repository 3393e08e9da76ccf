"""Writes and reads one rank's part of a save: tensor pieces that any layout can read, and a blob of plain values."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import as_bytes
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Chunk, Folder, crc32_checksum

# Small pieces are read in blocks, so that a model of many small tensors doesn't need a request for each.
_BLOCK_BYTES = 4 * 2**20


def rank_file_name(rank: int, suffix: str) -> str:
    return f"rank-{rank:05d}.{suffix}"


@dataclass(frozen=True)
class StoredSlice:
    """A stored range of one `box` of a tensor of `shape`: `count` values from `start` on, in row-major order."""

    kind: str
    # None for state that all replicas share.
    replica: int | None
    name: str
    dtype: str
    shape: tuple[int, ...]
    box: Shard
    start: int
    count: int


def write_rank_files(side: Folder, rank: int, pieces: Iterable[tuple[StoredSlice, Tensor]], values: Chunk) -> None:
    """Write the data, then the index, which tells the committing rank that this part is complete."""
    chunks = [values]
    entries = []
    position = len(values)
    for piece, tensor in pieces:
        chunks.append(as_bytes(tensor))
        entries.append(asdict(piece) | {"position": position})
        position += len(chunks[-1])
    side.write(rank_file_name(rank, "bin"), *chunks)
    index = {"checksum": crc32_checksum(chunks), "values_bytes": len(values), "pieces": entries}
    side.write(rank_file_name(rank, "json"), json.dumps(index).encode())


class RankFiles:
    """Reads the ranks' files in a side folder that has already been verified."""

    def __init__(self, side: Folder, ranks: int, trusted: bool = False) -> None:
        self._side = side
        self._trusted = trusted
        self._values_bytes: list[int] = []
        self._pieces: dict[tuple[str, int | None, str], list[tuple[StoredSlice, int, int]]] = {}
        for rank in range(ranks):
            index = json.loads(side.read(rank_file_name(rank, "json")))
            self._values_bytes.append(index["values_bytes"])
            for entry in index["pieces"]:
                position = entry.pop("position")
                offset, shape = entry["box"]
                piece = StoredSlice(
                    **entry | {"shape": tuple(entry["shape"]), "box": Shard(tuple(offset), tuple(shape))}
                )
                self._pieces.setdefault((piece.kind, piece.replica, piece.name), []).append((piece, rank, position))
        self._block = lru_cache(maxsize=32)(self._read_block)
        self._assembled = lru_cache(maxsize=4)(self._assemble)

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
        name = rank_file_name(rank, "bin")
        return pickles.loads(self._side.read(name, 0, self._values_bytes[rank]), self._side.url(name), self._trusted)

    def read(self, kind: str, replica: int | None, name: str, box: Shard, start: int, out: Tensor) -> bool:
        """Fill the flat tensor `out` with the values of `box` from `start` on. Return False if none were stored."""
        key = (kind, replica, name)
        if key not in self._pieces:
            return False
        if any(piece.box == box for piece, _, _ in self._pieces[key]):
            self._read_within(key, box, start, out)
        elif len(out):
            out.copy_(self._assembled(key, box).view(-1)[start : start + len(out)])
        return True

    def _read_within(self, key: tuple[str, int | None, str], box: Shard, start: int, out: Tensor) -> None:
        filled = start
        stop = start + len(out)
        for piece, rank, position in sorted(self._pieces[key], key=lambda found: found[0].start):
            last = min(stop, piece.start + piece.count)
            if piece.box == box and piece.start <= filled < last:
                dtype = getattr(torch, piece.dtype)
                first_byte = position + (filled - piece.start) * dtype.itemsize
                data = self._bytes(rank, first_byte, first_byte + (last - filled) * dtype.itemsize)
                out[filled - start : last - start].copy_(torch.frombuffer(bytearray(data), dtype=dtype))
                filled = last
        if filled < stop:
            raise ValueError(f"{self._side.url()} lacks a part of {key[0]} for {key[2]}.")

    def _assemble(self, key: tuple[str, int | None, str], box: Shard) -> Tensor:
        """Assemble a box that was not stored as one, from the stored boxes that overlap it."""
        dtype = getattr(torch, self._pieces[key][0][0].dtype)
        result = torch.empty(box.shape, dtype=dtype)
        filled = 0
        for stored in {piece.box for piece, _, _ in self._pieces[key]}:
            if common := box.intersection(stored):
                source = torch.empty(stored.shape, dtype=dtype)
                self._read_within(key, stored, 0, source.view(-1))
                result[common.relative_to(box).slices] = source[common.relative_to(stored).slices]
                filled += math.prod(common.shape)
        if filled != result.numel():
            raise ValueError(f"{self._side.url()} lacks a part of {key[0]} for {key[2]}.")
        return result

    def _bytes(self, rank: int, start: int, stop: int) -> bytes:
        if stop - start >= _BLOCK_BYTES:
            return self._side.read(rank_file_name(rank, "bin"), start, stop)
        blocks = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)
        origins = ((block, block * _BLOCK_BYTES) for block in blocks)
        return b"".join(self._block(rank, block)[max(0, start - origin) : stop - origin] for block, origin in origins)

    def _read_block(self, rank: int, block: int) -> bytes:
        return self._side.read(rank_file_name(rank, "bin"), block * _BLOCK_BYTES, (block + 1) * _BLOCK_BYTES)


def read_whole(tensors: Mapping[str, Tensor], name: str, box: Shard, start: int, out: Tensor) -> bool:
    """Like `RankFiles.read`, for tensors that were stored unsplit."""
    if tensors.get(name) is None:
        return False
    part = tensors[name][box.slices]
    out.copy_(part.reshape(-1)[start : start + len(out)])
    return True
