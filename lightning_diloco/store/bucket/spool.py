"""Holds a rank's slices, by number, between the model and the store."""

import mmap
import tempfile
import threading
import weakref

from lightning_diloco.storage.folder import Chunk


def mapped(size: int) -> memoryview:
    """Zeros that go back to the system when dropped. Each thread's heap would keep room for the slices it has seen."""
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def joined(*chunks: Chunk) -> memoryview:
    """In mapped memory. What is there already is not copied."""
    if len(chunks) == 1 and isinstance(memoryview(chunks[0]).obj, mmap.mmap):
        return memoryview(chunks[0])
    whole, position = mapped(sum(map(len, chunks))), 0
    for chunk in chunks:
        whole[position : position + len(chunk)] = chunk
        position += len(chunk)
    return whole


class Spool:
    """In memory."""

    def __init__(self) -> None:
        self._slices: dict[int, memoryview] = {}
        self.sizes: dict[int, int] = {}

    def put(self, number: int, data: Chunk) -> None:
        self._slices[number], self.sizes[number] = joined(data), len(data)

    def take(self, number: int) -> memoryview:
        return self._slices.pop(number)


class DiskSpool(Spool):
    """In a temporary file, for a snapshot, which is as large as two models.

    A failure waits for `check`, because the other ranks of the site are in a collective meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        self._file, self._lock = tempfile.TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[int, int] = {}
        self._failure: OSError | None = None

    def put(self, number: int, data: Chunk) -> None:
        with self._lock:
            self._starts[number], self.sizes[number], rest = self._file.seek(0, 2), len(data), memoryview(data)
            try:
                while rest and not self._failure:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                self._failure = error

    def take(self, number: int) -> memoryview:
        self.check()
        with self._lock, open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(self._starts[number])
            file.readinto(data := mapped(self.sizes[number]))
        return data

    def check(self) -> None:
        if self._failure:
            raise OSError(
                f"A snapshot passes through {tempfile.gettempdir()}, which failed: {self._failure}. Set TMPDIR to a "
                "disk with room for this rank's share of two models."
            )
