"""The saves in a folder: how one is committed, found, verified and cleared away. See docs/checkpoints.md."""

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
# The key of {"version", "side"} in a .ckpt.
KEY = "diloco"
# Hidden and free of digits, because Lightning takes the digits in a folder's names for version numbers.
SIDES = ".diloco"
MAIN, MANIFEST = "checkpoint.ckpt", "manifest.json"
UNREADABLE = "unreadable"
_SIDE = re.compile(r"\d{8}-[0-9a-f]{8}")
_LEFTOVER = re.compile(r"\..+\.[0-9a-f]{8}\.(draft|probe)")


@dataclass
class SaveManifest(Record):
    """Written when all parts are confirmed, just before the .ckpt files that commit the save."""

    side: str
    step: int
    round: int
    # False for a save of the weights alone.
    resumable: bool
    topology: dict[str, int]
    settings: dict[str, Any]
    names: list[str]
    # The latest earlier save of another step, which is kept to fall back on.
    previous: str | None = None
    slurm_job: str | None = None
    # Types in the hyperparameters that can't be loaded safely. Resuming does without the hyperparameters then.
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
        version, expected = document["version"], document.pop("checksum")
        # If the checksum fits this release's version, only the stored digit is damaged.
        if _json_checksum(document | {"version": VERSION}) != expected:
            check_version(version, url, VERSION)
        if _json_checksum(document) != expected:
            raise DamagedError(f"{url} does not match its checksum")
        return document


class Catalog:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        # By name: how a file was listed when it was read, and its pointer.
        self._pointers: dict[str, tuple[dict[str, Any], str | None]] = {}
        self._leftovers: set[str] = set()

    def side(self, side: str) -> Folder:
        return self.folder.child(f"{SIDES}/{side}")

    def sides(self) -> list[str]:
        """Oldest first. A name starts with its sequence number."""
        return sorted(name for name in self.folder.entries(SIDES) if _SIDE.fullmatch(name))

    def new_side(self) -> str:
        sequence = max((int(side[:8]) for side in self.sides()), default=0) + 1
        return f"{sequence:08d}-{uuid.uuid4().hex[:8]}"

    def pointer(self, name: str) -> str | None:
        """The side folder that a file names, None for an ordinary checkpoint, or UNREADABLE. Unpickles nothing."""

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
        """`pointer` for each .ckpt, and for the files that are or were in `also`. Unchanged files are read once."""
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
                found[name] = entry, UNREADABLE  # whoever needs it will hear the cause
        self._pointers = found
        return {name: side for name, (_, side) in found.items()}

    def manifest(self, side: str) -> SaveManifest:
        url = self.side(side).url(MANIFEST)
        try:
            return SaveManifest.parse(self.side(side).read(MANIFEST), url)
        except FileNotFoundError as error:
            raise DamagedError(f"{url} is missing") from error

    def manifests(self, sides: Collection[str]) -> Iterator[SaveManifest]:
        """Those that are sound."""
        for side in sides:
            try:
                yield self.manifest(side)
            except DamagedError:
                continue

    def verify(self, manifest: SaveManifest, share: tuple[int, int] = (0, 1)) -> None:
        """Check the `share[0]`-th of every `share[1]` files, so that ranks can divide the work."""
        side = self.side(manifest.side)
        by_size = sorted(manifest.files.items(), key=lambda item: -int(item[1].partition(":")[0]))
        for name, expected in by_size[share[0] :: share[1]]:
            try:
                found = side.checksum(name)
            except FileNotFoundError as error:
                raise DamagedError(f"{side.url(name)} is missing") from error
            if found != expected:
                raise DamagedError(f"{side.url(name)} does not match its checksum")

    def confirmed_parts(self, manifest: SaveManifest) -> bool:
        """Whether every rank's part is whole. If so, their checksums are entered in the manifest."""
        side, ranks = self.side(manifest.side), range(manifest.topology["world_size"])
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
        """Remove the side folders older than `latest` that no file names, and what crashed saves left."""
        newest = latest.side
        # A listing's times may be too coarse to show that these have just been replaced.
        self._pointers = {name: known for name, known in self._pointers.items() if name not in latest.names}
        named = set(self.pointers().values())
        doomed = {side for side in self.sides() if side < newest and side not in named and side not in keep}
        # A file with another suffix names its side folder too, and so may one that can't be read just now.
        for manifest in list(self.manifests(doomed)):
            pointers = self.pointers(also=manifest.names)
            if any(pointers.get(name) in (manifest.side, UNREADABLE) for name in manifest.names):
                doomed.remove(manifest.side)
        for side in doomed:
            self.folder.remove(f"{SIDES}/{side}", recursive=True)
        self.folder.child(SIDES).abort_uploads(lambda key: key[: len(newest)] < newest)
        # One that has only just appeared may be another job's, such as the draft of an export.
        leftovers = {name for name in self.folder.entries() if _LEFTOVER.fullmatch(name)}
        for name in leftovers & self._leftovers:
            self.folder.remove(name)
        self._leftovers = leftovers


def _json_checksum(value: object) -> str:
    return crc32_checksum([json.dumps(value, sort_keys=True).encode()])
