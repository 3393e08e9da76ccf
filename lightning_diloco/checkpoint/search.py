"""Finds the checkpoints that a path, or "last", can refer to."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_diloco.checkpoint import script_runs
from lightning_diloco.checkpoint.catalog import MAIN, SIDES, UNREADABLE, Catalog, SaveManifest
from lightning_diloco.checkpoint.lineage import UNNAMED_RUN, run_of, sequence_of
from lightning_diloco.checkpoint.node_copies import NodeCopies
from lightning_diloco.storage.folder import Folder


@dataclass
class Candidate:
    """Something that a run may resume from.

    A save of this package has a `side`, and a `manifest` if that side folder is at hand and its manifest is intact.
    An ordinary checkpoint has only a `name`. A script's run has none of these.
    """

    folder: Folder
    name: str | None = None
    side: str | None = None
    manifest: SaveManifest | None = None
    # Set once the candidate has been verified.
    copies: NodeCopies | None = None

    @property
    def url(self) -> str:
        return self.folder.url(self.name or "")

    @property
    def run(self) -> str:
        """The run's id. A checkpoint that names no run is a run of its own."""
        return self.url if self.side is None else run_of(self.side)

    @property
    def ancestors(self) -> list[str]:
        return self.manifest.ancestors if self.manifest else []


def newest_first(folders: Sequence[Folder]) -> list[Candidate]:
    """List everything in the folders that a run could resume from. The list is empty only if they hold nothing."""
    found = [candidates for folder in folders if (candidates := _in_folder(folder))]
    found = [candidates for candidates in found if candidates[0].side] or found[:1]
    # Sequence numbers order the saves within a folder. Folders can only be ordered by their steps.
    found.sort(key=lambda candidates: -next((c.manifest.step for c in candidates if c.manifest), 0))
    return [candidate for candidates in found for candidate in candidates]


def of_one_run(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates of the only run among them that no other has continued. Raise if there are several."""
    newest = {candidate.run: candidate for candidate in reversed(candidates)}
    runs = [run for run, save in newest.items() if not any(_continues(other, save) for other in newest.values())]
    if len(runs) > 1:
        raise ValueError(
            f"The last checkpoint could be that of {len(runs)} runs: {' or '.join(newest[run].url for run in runs)}. "
            "Give the path of the one that you mean, and give each run a folder of its own."
        )
    return [candidate for candidate in candidates if candidate.run in runs]


def _continues(later: Candidate, earlier: Candidate) -> bool:
    return earlier.run in later.ancestors and sequence_of(str(later.side)) > sequence_of(str(earlier.side))


def starting_at(folder: Folder, name: str) -> list[Candidate]:
    """List the checkpoint at a path. Any further candidate is a copy of that same file."""
    if name == script_runs.FILE and (nodes := script_runs.find_above(folder)):
        return [Candidate(nodes)]
    if not name.endswith(".ckpt") and (nodes := script_runs.find(folder.child(name))):
        return [Candidate(nodes)]
    catalog = Catalog(folder)
    side = catalog.pointer(name)
    if side is None or side == UNREADABLE:
        return [Candidate(folder, name)]
    save = Candidate(folder, name, side, next(catalog.manifests([side]), None))
    return [save, *_copies_of_version_1(catalog, [side])]


def _in_folder(folder: Folder) -> list[Candidate]:
    catalog = Catalog(folder)
    pointers = catalog.pointers()
    saves = _saves(catalog, pointers)
    sizes = {name: entry["size"] for name, entry in folder.entries().items()}
    others = pointers.keys() - {save.name for save in saves}
    ordinary = [name for name in others if pointers[name] in (None, UNREADABLE) and sizes.get(name)]
    if not saves and not ordinary:
        return [Candidate(nodes)] if (nodes := script_runs.find(folder)) else []
    if not saves:
        return [Candidate(folder, max(ordinary, key=lambda name: (_is_last(name), folder.modified(name))))]
    # Another strategy may have trained on in this folder.
    lasts = [name for name in ordinary if _is_last(name) and pointers[name] is None]
    later = [name for name in lasts if folder.modified(name) > folder.modified(str(saves[0].name))]
    return saves + [Candidate(folder, name) for name in later]


def _is_last(name: str) -> bool:
    return name.startswith("last")


def _saves(catalog: Catalog, pointers: dict[str, str | None]) -> list[Candidate]:
    sides = catalog.sides()
    named = {name: side for name, side in pointers.items() if side and side != UNREADABLE}
    if UNREADABLE in pointers.values():
        # An unreadable file can't name its save. Use the newest save that was committed under the file's name.
        manifests = catalog.manifests(sides)
        named |= {name: m.side for m in manifests for name in m.names if pointers.get(name) == UNREADABLE}
    # A file without its side folder was copied here, so it counts only as last.ckpt, or where there is nothing else.
    named = {name: side for name, side in named.items() if side in sides or _is_last(name)} or named
    by_side = {manifest.side: manifest for manifest in catalog.manifests(set(named.values()) & set(sides))}
    # If a save has several names, prefer last.ckpt, because rotation never removes the file that a run resumed from.
    saves = [Candidate(catalog.folder, name, named[name], by_side.get(named[name])) for name in named]
    saves.sort(key=lambda save: not _is_last(str(save.name)))
    newest_unnamed = max((side for side in named.values() if run_of(side) == UNNAMED_RUN), default="")
    saves += _copies_of_version_1(catalog, [side for side in sides if side <= newest_unnamed])
    saves.sort(key=lambda save: -sequence_of(str(save.side)))
    return [save for save in saves if save.manifest is None or save.manifest.resumable or len(pointers) == 1]


def _copies_of_version_1(catalog: Catalog, sides: list[str]) -> list[Candidate]:
    """List the copies of their .ckpt that side folders of version 1 hold."""
    manifests = catalog.manifests([side for side in sides if run_of(side) == UNNAMED_RUN])
    return [Candidate(catalog.folder, f"{SIDES}/{m.side}/{MAIN}", m.side, m) for m in manifests]
