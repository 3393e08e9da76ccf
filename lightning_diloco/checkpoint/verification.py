"""Verifies the candidates for a resume, and chooses the one that loses least."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lightning_diloco.checkpoint.catalog import FABRIC_KEY, MAIN, Catalog
from lightning_diloco.checkpoint.search import Candidate
from lightning_diloco.checkpoint.storage_waits import gather_from_storage, on_first_rank
from lightning_diloco.checkpoint.stored_weights import lacks_side_folder, read_tensors
from lightning_diloco.comm.context import RankSet
from lightning_diloco.storage.records import DamagedError

T = TypeVar("T")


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
        if candidate.side is None:
            return chosen(candidate)
        purpose = f"verify {candidate.url}"
        alone = replace(candidate, manifest=None)
        try:
            if not will_train and _ask_first_rank(world, partial(_is_enough, candidate, will_train), purpose):
                return chosen(alone)
            has_side, is_unchanged = _ask_first_rank(world, partial(_look_at, candidate), purpose)
            damage = _damage_in_side(candidate, world, purpose) if has_side else None
            if has_side and is_unchanged and not damage:
                return chosen(candidate)
            is_enough = _ask_first_rank(world, partial(_is_enough, candidate, will_train), purpose)
        except DamagedError as error:
            problems.append(str(error))
            continue
        if damage:
            problems.append(f"{candidate.url} can't be resumed exactly: {damage}.")
            files += [alone] * is_enough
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


def _look_at(candidate: Candidate) -> tuple[bool, bool]:
    """Return whether the side folder is there, and whether the file matches its checksum in that folder."""
    if candidate.manifest is None:
        return candidate.side in Catalog(candidate.folder).sides(), False
    try:
        return True, is_as_saved(candidate)
    except FileNotFoundError:
        raise DamagedError(f"{candidate.url} is missing.") from None


def _damage_in_side(candidate: Candidate, world: RankSet, purpose: str) -> str | None:
    """Return what is damaged in the side folder, or None. The ranks share the reading."""

    def verify() -> str | None:
        catalog = Catalog(candidate.folder)
        try:
            catalog.verify(candidate.manifest or catalog.manifest(str(candidate.side)), (world.rank, world.size))
        except DamagedError as error:
            return str(error)
        return None

    return next(filter(None, gather_from_storage(world, verify, purpose)), None)


def _is_enough(candidate: Candidate, will_train: bool) -> bool:
    """Return whether the file has all that is needed. Raise DamagedError if it is damaged."""
    main = read_tensors(candidate.folder, str(candidate.name))
    if not will_train:
        return "state_dict" in main
    fabric = main.get(FABRIC_KEY)
    return all(key in main for key in (fabric["optimizers"] if fabric else ["optimizer_states"]))
