"""Reads each file of a save once a node, into memory that the node's ranks share, and takes its checksum on the way."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, NamedTuple

from lightning_diloco.checkpoint.node import process_table
from lightning_diloco.comm.context import RankSet
from lightning_diloco.storage.folder import Folder, crc32_checksum


class _Offer(NamedTuple):
    """The copies that one rank has made."""

    node: object
    # By URL: the path under which the node's other ranks can open the copy.
    paths: Mapping[str, str]
    records: Mapping[str, bytes]


class NodeCopies:
    """Holds a save's files in memory that a node's ranks share. A copy is freed when no rank holds it any more."""

    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        # Small files that every rank of the job needs.
        self._records: dict[str, bytes] = {}
        self._node = (table, os.getuid()) if (table := process_table()) else None

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()

    def is_first_on_node(self, world: RankSet) -> bool:
        """Return whether this rank reads what all ranks of its node need. Collective."""
        nodes = world.gather_objects(self._node)
        return self._node is None or nodes.index(self._node) == world.rank

    def fetch(self, folder: Folder, name: str) -> str:
        """Copy a file, and return its checksum."""
        file = open(os.memfd_create("diloco"), "w+b") if self._node else tempfile.TemporaryFile()  # noqa: SIM115
        self._files[folder.url(name)] = file
        checksum = folder.checksum(name, copy=file)
        file.flush()
        return checksum

    def fetch_record(self, folder: Folder, name: str) -> str:
        self._records[folder.url(name)] = record = folder.read_record(name)
        return crc32_checksum([record])

    def share(self, world: RankSet) -> None:
        """Take the copies that the other ranks have made. Collective."""
        paths = {url: f"/proc/{os.getpid()}/fd/{file.fileno()}" for url, file in self._files.items()}
        for offer in world.gather_objects(_Offer(self._node, paths, self._records)):
            self._records |= offer.records
            for url in offer.paths.keys() - self._files.keys() if self._node and offer.node == self._node else ():
                with suppress(OSError):  # a hardened process hides its files, which are then read from storage
                    self._files[url] = open(offer.paths[url], "rb")  # noqa: SIM115
        world.gather_objects(None)  # no rank may close a copy before the others have opened it

    def read(self, folder: Folder, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if (file := self._files.get(folder.url(name))) is None:
            return folder.read(name, start, stop)
        file.seek(start)
        return file.read(-1 if stop is None else stop - start)

    def read_record(self, folder: Folder, name: str) -> bytes:
        return self._records.get(folder.url(name)) or folder.read_record(name)

    def take(self, folder: Folder, name: str) -> bytes:
        """Read a whole file, and let go of its copy."""
        data = self.read(folder, name)
        if file := self._files.pop(folder.url(name), None):
            file.close()
        return data
