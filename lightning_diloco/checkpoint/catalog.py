"""Commits, finds, verifies and removes the saves in a folder. See docs/checkpoints.md."""

import json
import re
import uuid
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from typing_extensions import override

from lightning_diloco.checkpoint.rank_files import rank_file_name
from lightning_diloco.storage.folder import Folder, crc32_checksum
from lightning_diloco.storage.records import DamagedError, Record, check_version

VERSION = 1
# The key under which a .ckpt stores {"version", "side"}.
KEY = "diloco"
# The folder that holds the side folders.
# Its name is hidden and has no digits, because Lightning takes digits in a folder's names for version numbers.
SIDES = ".diloco"
MAIN = "checkpoint.ckpt"
MANIFEST = "manifest.json"
UNREADABLE = "unreadable"
_SIDE = re.compile(r"\d{8}-[0-9a-f]{8}")
_LEFTOVER = re.compile(r"\..+\.[0-9a-f]{8}\.(draft|probe)")


@dataclass
class SaveManifest(Record):
    """Describes a save. It is written once all parts are confirmed, just before the .ckpt files that commit it."""

    side: str
    step: int
    round: int
    # False for a save of the weights alone.
    resumable: bool
    topology: dict[str, int]
    settings: dict[str, Any]
    names: list[str]
    # The latest earlier save at a different step. It is kept as a fallback.
    previous: str | None = None
    slurm_job: str | None = None
    # Types in the hyperparameters that can't be loaded safely. If there are any, a resume skips the hyperparameters.
    unsafe_hyperparameters: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    version: int = VERSION

    @classmethod
    @override
    def _seal(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"checksum": _json_checksum(fields)}

    @classmethod
    @override
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        version = document["version"]
        expected = document.pop("checksum")
        # If the checksum matches with this release's version filled in, only the stored version number is damaged.
        if _json_checksum(document | {"version": VERSION}) != expected:
            check_version(version, url, VERSION)
        if _json_checksum(document) != expected:
            raise DamagedError(f"{url} does not match its checksum")
        return document


class Catalog:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        # By file name: the file's listing entry at the time when it was read, and its pointer.
        self._pointers: dict[str, tuple[dict[str, Any], str | None]] = {}
        self._leftovers: set[str] = set()

    def side(self, side: str) -> Folder:
        return self.folder.child(f"{SIDES}/{side}")

    def sides(self) -> list[str]:
        """List the side folders, oldest first. Each name starts with a sequence number."""
        return sorted(name for name in self.folder.entries(SIDES) if _SIDE.fullmatch(name))

    def new_side(self) -> str:
        sequence = max((int(side[:8]) for side in self.sides()), default=0) + 1
        return f"{sequence:08d}-{uuid.uuid4().hex[:8]}"

    def pointer(self, name: str) -> str | None:
        """Return the side folder that a file names, None for an ordinary checkpoint, or UNREADABLE.

        The file is searched as bytes, and nothing is unpickled.
        """

        def find(file: IO[bytes]) -> str | None:
            try:
                with zipfile.ZipFile(file) as archive:
                    pickled = archive.read(next(item for item in archive.namelist() if item.endswith("/data.pkl")))
            except Exception:  # damage makes zipfile raise errors of nearly any class
                return UNREADABLE
            sides = re.findall(f"{re.escape(SIDES)}/({_SIDE.pattern})".encode(), pickled)
            return sides[-1].decode() if sides else None

        return self.folder.read_with(name, find)

    def pointers(self, also: Collection[str] = ()) -> dict[str, str | None]:
        """Return the `pointer` of each .ckpt, and of each file named in `also` in this or an earlier call.

        A file is read again only if it has changed.
        """
        found = {}
        for name, entry in self.folder.entries().items():
            if entry["type"] == "directory" or not (name.endswith(".ckpt") or name in also or name in self._pointers):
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

    def manifest(self, side: str) -> SaveManifest:
        url = self.side(side).url(MANIFEST)
        try:
            return SaveManifest.parse(self.side(side).read(MANIFEST), url)
        except FileNotFoundError as error:
            raise DamagedError(f"{url} is missing") from error

    def manifests(self, sides: Collection[str]) -> Iterator[SaveManifest]:
        """Yield the manifests of these side folders, and skip any that are missing or damaged."""
        for side in sides:
            try:
                yield self.manifest(side)
            except DamagedError:
                continue

    def verify(self, manifest: SaveManifest, share: tuple[int, int] = (0, 1)) -> None:
        """Check the save's files against their checksums. With `share=(index, count)`, ranks can divide the files."""
        side = self.side(manifest.side)
        by_size = sorted(manifest.files.items(), key=lambda item: -int(item[1].partition(":")[0]))
        for name, expected in by_size[share[0] :: share[1]]:
            try:
                found = side.checksum(name)
            except FileNotFoundError as error:
                raise DamagedError(f"{side.url(name)} is missing") from error
            if found != expected:
                raise DamagedError(f"{side.url(name)} does not match its checksum")

    def collect_parts(self, manifest: SaveManifest) -> bool:
        """Return whether every rank's part is complete. If so, also add the parts' checksums to the manifest."""
        side = self.side(manifest.side)
        ranks = range(manifest.topology["world_size"])
        if not {rank_file_name(rank, "json") for rank in ranks} <= side.entries().keys():
            return False
        for rank in ranks:
            index = side.read(rank_file_name(rank, "json"))
            manifest.files[rank_file_name(rank, "json")] = crc32_checksum([index])
            manifest.files[rank_file_name(rank, "bin")] = json.loads(index)["checksum"]
        return True

    def commit(self, manifest: SaveManifest, check_claim: Callable[[], None]) -> None:
        check_claim()
        self.side(manifest.side).write(MANIFEST, manifest.dump())
        for name in manifest.names:
            self.folder.copy(f"{SIDES}/{manifest.side}/{MAIN}", name, check_claim)

    def clear_before(self, latest: SaveManifest, keep: Collection[str | None]) -> None:
        """Remove the side folders older than `latest` that no file names, and the leftovers of crashed saves."""
        newest = latest.side
        # Read the latest save's files again: a listing's times may be too coarse to show that they were just replaced.
        self._pointers = {name: known for name, known in self._pointers.items() if name not in latest.names}
        named = set(self.pointers().values())
        obsolete = {side for side in self.sides() if side < newest and side not in named and side not in keep}
        # Keep a side folder that a file without the .ckpt suffix names, or that an unreadable file may name.
        for manifest in list(self.manifests(obsolete)):
            pointers = self.pointers(also=manifest.names)
            if any(pointers.get(name) in (manifest.side, UNREADABLE) for name in manifest.names):
                obsolete.remove(manifest.side)
        for side in obsolete:
            self.folder.remove(f"{SIDES}/{side}", recursive=True)
        self.folder.child(SIDES).abort_uploads(lambda key: key[: len(newest)] < newest)
        # Remove a leftover only when it is seen a second time.
        # A new one may belong to another job, such as the draft of an export.
        leftovers = {name for name in self.folder.entries() if _LEFTOVER.fullmatch(name)}
        for name in leftovers & self._leftovers:
            self.folder.remove(name)
        self._leftovers = leftovers


def _json_checksum(value: object) -> str:
    return crc32_checksum([json.dumps(value, sort_keys=True).encode()])
