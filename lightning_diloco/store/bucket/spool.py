"""Holds a rank's slices, by number, on their way between the model and the store."""

import mmap
import tempfile
import threading
import weakref

from lightning_diloco.storage.parts import Chunk


def mmap_zeros(size: int) -> memoryview:
    """Allocate `size` zero bytes with mmap, so that the memory returns to the system when it is dropped.

    With ordinary allocations, each thread's heap would keep the memory of the slices that it has handled.
    """
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def joined(*chunks: Chunk) -> memoryview:
    """Concatenate the chunks in mapped memory. A single chunk that is already mapped is not copied."""
    if len(chunks) == 1 and isinstance(memoryview(chunks[0]).obj, mmap.mmap):
        return memoryview(chunks[0])
    buffer = mmap_zeros(sum(map(len, chunks)))
    position = 0
    for chunk in chunks:
        buffer[position : position + len(chunk)] = chunk
        position += len(chunk)
    return buffer


class Spool:
    """Holds slices in memory."""

    def __init__(self) -> None:
        self._slices: dict[int, memoryview] = {}
        self.sizes: dict[int, int] = {}

    def put(self, number: int, data: Chunk) -> None:
        self._slices[number] = joined(data)
        self.sizes[number] = len(data)

    def take(self, number: int) -> memoryview:
        return self._slices.pop(number)


class DiskSpool(Spool):
    """Holds slices in a temporary file. It is used for snapshots, which are as large as two models.

    A failed write is raised later, by `check`, because the site's other ranks are in a collective during `put`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self._starts: dict[int, int] = {}
        self._failure: OSError | None = None

    def put(self, number: int, data: Chunk) -> None:
        with self._lock:
            self._starts[number] = self._file.seek(0, 2)
            self.sizes[number] = len(data)
            rest = memoryview(data)
            try:
                while rest and not self._failure:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                self._failure = error

    def take(self, number: int) -> memoryview:
        self.check()
        with self._lock, open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(self._starts[number])
            data = mmap_zeros(self.sizes[number])
            file.readinto(data)
        return data

    def check(self) -> None:
        if self._failure:
            raise OSError(
                f"A snapshot passes through {tempfile.gettempdir()}, which failed: {self._failure}. Set TMPDIR to a "
                "disk with room for this rank's share of two models."
            )
