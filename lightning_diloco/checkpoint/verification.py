"""Verifies the candidates for a resume, and chooses the one that loses least."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lightning_diloco.checkpoint.catalog import FABRIC_KEY, MAIN, Catalog
from lightning_diloco.checkpoint.node_copies import NodeCopies
from lightning_diloco.checkpoint.rank_files import rank_file_name
from lightning_diloco.checkpoint.search import Candidate
from lightning_diloco.checkpoint.storage_waits import gather_from_storage, on_first_rank
from lightning_diloco.checkpoint.stored_weights import lacks_side_folder, read_tensors
from lightning_diloco.comm.context import RankSet
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.records import DamagedError

T = TypeVar("T")
_MISSING = "missing"


def first_usable(candidates: Sequence[Candidate], world: RankSet, will_train: bool) -> Candidate:
    """Return the newest candidate that is whole, or else the newest whose file is enough. Collective.

    A result without a `manifest` is to be read as an ordinary checkpoint.
    """
    problems: list[str] = []
    # The files that are enough by themselves, but whose side folders are damaged.
    files: list[Candidate] = []

    def chosen(candidate: Candidate) -> Candidate:
        if problems:
            warnings.warn(f"{' '.join(problems)} Falling back to {candidate.url}.", stacklevel=1)
        return candidate

    for candidate in candidates:
        if candidate.name is None:
            return chosen(candidate)
        purpose = f"read {candidate.url}"
        copies = NodeCopies()
        candidate = replace(candidate, copies=copies)
        alone = replace(candidate, manifest=None)
        try:
            checksums = _fetch_main(candidate, copies, world, purpose)
            if candidate.side is None:
                return chosen(candidate)
            if not will_train and _ask_first_rank(world, partial(_is_enough, candidate, will_train), purpose):
                return chosen(alone)
            has_side = bool(candidate.manifest) or _ask_first_rank(world, partial(_has_side, candidate), purpose)
            damage = _fetch_side(candidate, copies, world, purpose) if has_side else None
            if candidate.manifest and checksums == {candidate.manifest.files[MAIN]} and not damage:
                return chosen(candidate)
            is_enough = _ask_first_rank(world, partial(_is_enough, candidate, will_train), purpose)
        except DamagedError as error:
            problems.append(str(error))
            continue
        if damage:
            problems.append(f"{candidate.url} can't be resumed exactly: {damage}.")
            files += [replace(alone, copies=None)] * is_enough
        elif is_enough:
            return chosen(alone)
        elif has_side:
            warnings.warn(
                f"{candidate.url} was edited. Its side folder has its own counters, optimizers and local weights, "
                "and the edit doesn't reach those.",
                stacklevel=1,
            )
            return chosen(candidate)
        else:
            problems.append(lacks_side_folder(candidate.url, candidate.side))
    if files:
        return chosen(files[0])
    raise DamagedError(f"{' '.join(problems)} Restore what is missing or damaged, or name an earlier checkpoint.")


def _ask_first_rank(world: RankSet, action: Callable[[], T], purpose: str) -> T:
    """Like `on_first_rank`, but a DamagedError keeps its class on every rank."""

    def answer() -> T | DamagedError:
        try:
            return action()
        except DamagedError as error:
            return error

    if isinstance(result := on_first_rank(world, answer, purpose), DamagedError):
        raise result
    return result


def is_as_saved(candidate: Candidate) -> bool:
    assert candidate.manifest and candidate.name
    return candidate.folder.checksum(candidate.name) == candidate.manifest.files[MAIN]


def _has_side(candidate: Candidate) -> bool:
    return candidate.side in Catalog(candidate.folder).sides()


def _fetch_main(candidate: Candidate, copies: NodeCopies, world: RankSet, purpose: str) -> set[str]:
    """Read the .ckpt once on each node, and return the checksums of those copies."""
    is_reader = copies.is_first_on_node(world)

    def fetch() -> str | None:
        try:
            return copies.fetch(candidate.folder, str(candidate.name)) if is_reader else None
        except FileNotFoundError:
            return _MISSING

    checksums = set(filter(None, gather_from_storage(world, fetch, purpose)))
    if _MISSING in checksums:
        raise DamagedError(f"{candidate.url} is missing.")
    copies.share(world)
    return checksums


def _fetch_side(candidate: Candidate, copies: NodeCopies, world: RankSet, purpose: str) -> str | None:
    """Read and verify the side folder. Return what is damaged in it, or None.

    Each rank keeps the part that its number has saved. The parts of further ranks are only checked.
    """

    def fetch() -> str | None:
        catalog = Catalog(candidate.folder)
        try:
            manifest = candidate.manifest or catalog.manifest(str(candidate.side))
            for rank in range(world.rank, manifest.topology["world_size"], world.size):
                catalog.verify_file(manifest, rank_file_name(rank, "json"), copies.fetch_record)
                read = copies.fetch if rank == world.rank else Folder.checksum
                catalog.verify_file(manifest, rank_file_name(rank, "bin"), read)
        except DamagedError as error:
            return str(error)
        return None

    damage = next(filter(None, gather_from_storage(world, fetch, purpose)), None)
    copies.share(world)
    return damage


def _is_enough(candidate: Candidate, will_train: bool) -> bool:
    """Return whether the file has all that is needed. Raise DamagedError if it is damaged."""
    main = read_tensors(candidate.folder, str(candidate.name), candidate.copies)
    if not will_train:
        return "state_dict" in main
    fabric = main.get(FABRIC_KEY)
    return all(key in main for key in (fabric["optimizers"] if fabric else ["optimizer_states"]))
