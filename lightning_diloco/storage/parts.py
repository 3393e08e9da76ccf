"""Cuts a file's bytes into the parts in which it is written or copied."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import fsspec.asyn

Chunk = bytes | memoryview
# Returns the arguments of a part's request: a `Body`, or a `CopySource` and its range.
Part = Callable[[], dict[str, Any]]

# An upload has parts of equal size, as some stores require, and stays below S3's limit of 10,000 parts.
# Downloads read ranges of `PART_BYTES`.
PART_BYTES = 16 * 2**20
MAX_PARTS = 9000


def size_of_parts(size: int) -> int:
    return max(PART_BYTES, -(-size // MAX_PARTS))


def uploading(chunks: Sequence[Chunk]) -> tuple[list[Part], int]:
    """Return the parts that upload these chunks, and the size of a part."""
    size = size_of_parts(sum(map(len, chunks)))
    by_part: dict[int, list[Chunk]] = {}
    position = 0
    for piece in cut(chunks, size):
        by_part.setdefault(position // size, []).append(piece)
        position += len(piece)
    return [partial(_with_body, pieces) for pieces in by_part.values()], size


def _with_body(pieces: Sequence[Chunk]) -> dict[str, Any]:
    return {"Body": body(pieces)}


def copying(url: str, size: int) -> tuple[list[Part], int]:
    """Return the parts that copy an object of this size inside S3, and the size of a part."""
    bucket, _, key = url.partition("://")[2].partition("/")
    part_bytes = size_of_parts(size)
    ranges = (f"bytes={start}-{stop - 1}" for start, stop in pairwise([*range(0, size, part_bytes), size]))
    source = {"Bucket": bucket, "Key": key}
    return [partial(dict, CopySource=source, CopySourceRange=each) for each in ranges], part_bytes


def body(chunks: Sequence[Chunk]) -> bytes:
    """Concatenate the chunks into a request's body, on fsspec's thread.

    Each request has its own thread. If the body were built there, each thread's heap would keep that much memory.
    """

    async def join() -> bytes:
        return b"".join(chunks)

    return fsspec.asyn.sync(fsspec.asyn.get_loop(), join)


def cut(chunks: Iterable[Chunk], part_bytes: int) -> Iterator[memoryview]:
    """Yield the chunks' bytes in pieces that never cross a multiple of `part_bytes`."""
    position = 0
    for chunk in (memoryview(chunk) for chunk in chunks):
        while len(chunk):
            room = part_bytes - position % part_bytes
            piece, chunk = chunk[:room], chunk[room:]
            position += len(piece)
            yield piece
