"""Finds the checkpoint to resume from, and falls back to an earlier one if it is damaged."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from lightning_diloco.checkpoint import script_runs
from lightning_diloco.checkpoint.catalog import KEY, MAIN, UNREADABLE, VERSION, Catalog, SaveManifest
from lightning_diloco.checkpoint.storage_waits import gather_from_storage, on_first_rank
from lightning_diloco.comm.context import Context
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.records import DamagedError, check_version


@dataclass
class Candidate:
    """Something that a run may resume from.

    A save of this package has a `side`. An ordinary checkpoint has only a `name`. A script's run has neither.
    """

    folder: Folder
    name: str | None = None
    side: str | None = None
    manifest: SaveManifest | None = None

    @property
    def url(self) -> str:
        if self.name is None and self.side is not None:
            return Catalog(self.folder).side(self.side).url(MAIN)
        return self.folder.url(self.name or "")


def newest_first(folders: Sequence[Folder]) -> list[Candidate]:
    """List everything in the folders that a run could resume from. The list is empty only if they hold nothing."""
    found = [candidates for folder in folders if (candidates := _in_folder(folder))]
    # Sequence numbers order the saves within a folder. Folders can only be ordered by their steps.
    found.sort(key=lambda candidates: -next((c.manifest.step for c in candidates if c.manifest), 0))
    return [candidate for candidates in found for candidate in candidates]


def _in_folder(folder: Folder) -> list[Candidate]:
    catalog = Catalog(folder)
    pointers = catalog.pointers()
    if saves := _saves(catalog, pointers):
        return saves
    if ordinary := [name for name, side in pointers.items() if side in (None, UNREADABLE)]:
        newest = max(ordinary, key=lambda name: (name.startswith("last"), folder.modified(name)))
        return [Candidate(folder, newest)]
    return [Candidate(nodes)] if (nodes := script_runs.find(folder)) else []


def starting_at(folder: Folder, name: str) -> list[Candidate]:
    """List the checkpoint at a path, followed by the save before it."""
    if name == script_runs.FILE and (nodes := script_runs.find_above(folder)):
        return [Candidate(nodes)]
    if not name.endswith(".ckpt") and (nodes := script_runs.find(folder.child(name))):
        return [Candidate(nodes)]
    catalog = Catalog(folder)
    return _saves(catalog, {name: catalog.pointer(name)}) or [Candidate(folder, name)]


def _saves(catalog: Catalog, pointers: dict[str, str | None]) -> list[Candidate]:
    # If a save has several names, prefer last.ckpt, because rotation never removes the file that a run resumed from.
    names = {side: name for name, side in sorted(pointers.items(), key=lambda item: item[0].startswith("last")) if side}
    if names.pop(UNREADABLE, None):
        # An unreadable file can't name its save. Use the newest save that was committed under the file's name.
        sound = list(catalog.manifests(catalog.sides()))
        owners = {name: m.side for m in sound for name in m.names if pointers.get(name) == UNREADABLE}
        names |= {side: name for name, side in owners.items()}
    manifests = {manifest.side: manifest for manifest in catalog.manifests(names)}
    earlier = {manifest.previous for manifest in manifests.values() if manifest.previous}
    if damaged := names.keys() - manifests.keys():
        earlier |= {side for side in catalog.sides() if side < max(damaged)}
    manifests |= {manifest.side: manifest for manifest in catalog.manifests(earlier)}
    sides = sorted(names.keys() | manifests.keys(), reverse=True)
    saves = [Candidate(catalog.folder, names.get(side), side, manifests.get(side)) for side in sides]
    return [save for save in saves if save.manifest is None or save.manifest.resumable or len(pointers) == 1]


def first_intact(candidates: Sequence[Candidate], world: Context) -> Candidate:
    """Return the first candidate whose files all match their checksums. The ranks share the reading."""
    problems: list[str] = []
    for candidate in candidates:
        purpose = f"verify {candidate.url}"
        found = gather_from_storage(world, partial(_problem, candidate, world), purpose) if candidate.side else []
        if problem := next((problem for problem in found if problem), None):
            problems.append(f"{candidate.url} can't be used: {problem}.")
            continue
        if problems:
            warnings.warn(f"{' '.join(problems)} Falling back to {candidate.url}.", stacklevel=1)
        if candidate.manifest and candidate.name and on_first_rank(world, partial(is_altered, candidate), purpose):
            warnings.warn(
                f"{candidate.url} is damaged or was edited: it does not match its checksum. "
                "Resuming from the intact copy in its side folder.",
                stacklevel=1,
            )
        return candidate
    raise DamagedError(
        f"{' '.join(problems)} There is no earlier checkpoint to fall back on. Restore the file, or start a new run "
        "from the weights that `lightning_diloco.load_global_weights` can still read."
    )


def _problem(candidate: Candidate, world: Context) -> str | None:
    catalog = Catalog(candidate.folder)
    try:
        catalog.verify(candidate.manifest or catalog.manifest(str(candidate.side)), (world.rank, world.size))
    except DamagedError as error:
        return str(error)
    return None


def is_altered(candidate: Candidate) -> bool:
    """Return whether a save's .ckpt differs from the copy in its side folder."""
    folder = candidate.folder
    name = candidate.name
    manifest = candidate.manifest
    assert manifest and name
    try:
        if folder.checksum(name) == manifest.files[MAIN]:
            return False
        side = Catalog(folder).pointer(name)
    except FileNotFoundError:
        return False  # a live run has rotated it away
    if side not in (manifest.side, None, UNREADABLE):
        return False  # a live run has replaced it with another save
    version = manifest.version
    # If the pointer is unreadable, the file's version may be damaged too, so the manifest's version is used.
    if side != UNREADABLE:
        with suppress(ValueError, KeyError, TypeError):
            version = pickles.loads(folder.read(name), candidate.url)[KEY]["version"]
    check_version(version, candidate.url, VERSION)
    return True
