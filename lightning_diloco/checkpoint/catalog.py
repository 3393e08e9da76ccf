"""Lists, verifies and commits the saves in a folder. See docs/formats.md."""

import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Annotated, Any

import msgspec
from typing_extensions import override

from lightning_diloco.checkpoint.lineage import SIDE
from lightning_diloco.checkpoint.rank_files import RankIndex, rank_file_name
from lightning_diloco.comm.topology import Topology
from lightning_diloco.storage.folder import Folder, crc32_checksum
from lightning_diloco.storage.multipart import PARTS_AT_ONCE
from lightning_diloco.storage.parts import Chunk
from lightning_diloco.storage.records import Count, DamagedError, Record, check_version
from lightning_diloco.tasks import side_by_side

VERSION = 2
# The key of this package's entry in a .ckpt.
KEY = "diloco"
# The key of a further entry in Fabric's saves, which says which entries are the user's models and optimizers.
FABRIC_KEY = "diloco_fabric"
# The folder that holds the side folders.
# Its name is hidden and has no digits, because Lightning takes digits in a folder's names for version numbers.
SIDES = ".diloco"
# The .ckpt, while it lies in a local side folder. Version 1 has kept a copy there for good.
MAIN = "checkpoint.ckpt"
MANIFEST = "manifest.json"
UNREADABLE = "unreadable"
SizeAndCrc = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}:[0-9a-f]{8}$")]


@dataclass
class SaveManifest(Record):
    """Describes a save. It is written once all parts are confirmed, just before the .ckpt files that commit it."""

    side: str
    step: Count
    round: Count
    # False for a save of the weights alone.
    resumable: bool
    topology: dict[str, Count]
    settings: dict[str, Any]
    names: list[str]
    slurm_job: str | None = None
    # The logger's folder and name, which tell apart the runs that share the default folder.
    experiment: str | None = None
    # The runs whose checkpoints this run has started from.
    ancestors: list[str] = field(default_factory=list)
    # "validation_loss", "validation_step" and "seconds_left", where they are known.
    figures: dict[str, float] = field(default_factory=dict)
    files: dict[str, SizeAndCrc] = field(default_factory=dict)
    version: int = VERSION

    @property
    def file_bytes(self) -> int:
        return size_in(self.files[MAIN])

    def __post_init__(self) -> None:
        ranks = Topology(**self.topology).world_size
        if self.files and (len(self.files) != 1 + 2 * ranks or self.files.keys() != {MAIN, *_parts(ranks)}):
            raise ValueError("its list of files doesn't fit its ranks")

    @classmethod
    @override
    def _seal(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"checksum": _json_checksum(fields)}

    @classmethod
    @override
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        version = document["version"]
        expected = document.pop("checksum")
        # If the checksum matches with a known version filled in, only the stored version number is damaged.
        if all(_json_checksum(document | {"version": known}) != expected for known in range(1, VERSION + 1)):
            check_version(version, url, VERSION)
        if _json_checksum(document) != expected:
            raise DamagedError(f"{url} does not match its checksum")
        if not document["files"] or Topology.__dataclass_fields__.keys() != set(document["topology"]):
            raise DamagedError(f"{url} is damaged")
        return document


class Catalog:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        # By file name: the file's listing entry at the time when it was read, and its pointer.
        self._pointers: dict[str, tuple[dict[str, Any], str | None]] = {}

    def side(self, side: str) -> Folder:
        return self.folder.child(f"{SIDES}/{side}")

    def sides(self) -> list[str]:
        """List the side folders, oldest first. Each name starts with a sequence number."""
        entries = self.folder.entries(SIDES).items()
        return sorted(name for name, entry in entries if SIDE.fullmatch(name) and entry["type"] == "directory")

    def pointer(self, name: str) -> str | None:
        """Return the side folder that a file names, None for an ordinary checkpoint, or UNREADABLE.

        The file is searched as bytes, and nothing is unpickled.
        """

        def find(file: IO[bytes]) -> str | None:
            try:
                with zipfile.ZipFile(file) as archive:
                    entry = next(item for item in archive.infolist() if item.filename.endswith("/data.pkl"))
                    # torch compresses nothing, and a compressed entry could grow to any size.
                    if entry.file_size > 100 * entry.compress_size:
                        return UNREADABLE
                    pickled = archive.read(entry)
            except Exception:  # damage makes zipfile raise errors of nearly any class
                return UNREADABLE
            sides = re.findall(f"{re.escape(SIDES)}/({SIDE.pattern})".encode(), pickled)
            return sides[-1].decode() if sides else None

        return self.folder.read_with(name, find)

    def pointers(self, sizes: Collection[int] = ()) -> dict[str, str | None]:
        """Return the `pointer` of each .ckpt, and of each other file that has one of these `sizes`.

        A file is read again only if it has changed.
        """
        found = {}
        for name, entry in self.folder.entries().items():
            is_wanted = name.endswith(".ckpt") or name in self._pointers or entry["size"] in sizes
            if entry["type"] == "directory" or not is_wanted:
                continue
            listed, side = self._pointers.get(name, (None, None))
            try:
                is_known = listed == entry and not entry.get("islink") and side != UNREADABLE
                found[name] = entry, side if is_known else self.pointer(name)
            except FileNotFoundError:
                continue  # a link whose target was rotated away
            except PermissionError:
                found[name] = entry, UNREADABLE  # a caller that reads the file gets the error itself
        self._pointers = found
        return {name: side for name, (_, side) in found.items()}

    def forget(self, names: Collection[str]) -> None:
        """Read these files again. A listing's times may be too coarse to show that they were just replaced."""
        self._pointers = {name: known for name, known in self._pointers.items() if name not in names}

    def manifest(self, side: str) -> SaveManifest:
        url = self.side(side).url(MANIFEST)
        try:
            manifest = SaveManifest.parse(self.side(side).read_record(MANIFEST), url)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise DamagedError(f"{url} is missing") from error
        if manifest.side != side:
            raise DamagedError(f"{url} belongs to another save")
        return manifest

    def manifests(self, sides: Collection[str]) -> Iterator[SaveManifest]:
        """Yield the manifests of these side folders, and skip any that are missing or damaged."""
        for side in sides:
            try:
                yield self.manifest(side)
            except DamagedError:
                continue

    def verify(self, manifest: SaveManifest) -> None:
        """Check the ranks' files against their checksums."""
        for name in sorted(manifest.files.keys() - {MAIN}):
            self.verify_file(manifest, name, Folder.checksum)

    def verify_file(self, manifest: SaveManifest, name: str, checksum: Callable[[Folder, str], str]) -> None:
        side = self.side(manifest.side)
        try:
            found = checksum(side, name)
        except FileNotFoundError as error:
            raise DamagedError(f"{side.url(name)} is missing") from error
        if found != manifest.files[name]:
            raise DamagedError(f"{side.url(name)} does not match its checksum")

    def collect_parts(self, manifest: SaveManifest) -> bool:
        """Return whether every rank's part is complete. If so, also add the parts' checksums to the manifest."""
        side = self.side(manifest.side)
        ranks = range(manifest.topology["world_size"])
        if not {rank_file_name(rank, "json") for rank in ranks} <= side.entries().keys():
            return False
        reads = (partial(side.read_small, rank_file_name(rank, "json")) for rank in ranks)
        for rank, index in enumerate(side_by_side(reads, PARTS_AT_ONCE)):
            manifest.files[rank_file_name(rank, "json")] = crc32_checksum([index])
            manifest.files[rank_file_name(rank, "bin")] = RankIndex.parse(index, side.url()).checksum
        return True

    @contextmanager
    def committing(
        self, manifest: SaveManifest, main: Chunk, check: Callable[[], None]
    ) -> Iterator[Callable[[], None]]:
        """Store the .ckpt where no reader sees it yet, and yield the function that commits the save."""

        def commit() -> None:
            check()
            self.side(manifest.side).write(MANIFEST, manifest.dump())
            publish(check)

        manifest.files[MAIN] = crc32_checksum([main])
        with self.folder.drafting(manifest.names, main, f"{SIDES}/{manifest.side}/{MAIN}") as publish:
            yield commit


def size_in(checksum: str) -> int:
    return int(checksum.partition(":")[0])


def _parts(ranks: int) -> Iterator[str]:
    return (rank_file_name(rank, suffix) for rank in range(ranks) for suffix in ("bin", "json"))


def _json_checksum(value: object) -> str:
    return crc32_checksum([json.dumps(value, sort_keys=True).encode()])
