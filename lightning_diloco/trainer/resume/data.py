"""Tracks the position of each training loader, and restores it on a resume."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from itertools import chain, islice, zip_longest
from numbers import Integral
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.data import sized_len
from torch.utils.data import DataLoader

from lightning_diloco import random_state
from lightning_diloco.comm.checksums import checksum
from lightning_diloco.patches import Patch
from lightning_diloco.store.data.loaders import index_patch, is_map_style
from lightning_diloco.store.data.noise import generator_for_workers
from lightning_diloco.store.data.undealt import UndealtLoader
from lightning_diloco.trainer.compat.fetcher import drawing_order_once
from lightning_diloco.trainer.resume.samplers import SamplerState, State, samplers_in
from lightning_diloco.trainer.sites.loaders import DealtLoaders

_END = object()


def is_stateful(loader: object) -> bool:
    return all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))


def warn_of_repeats(what: str) -> None:
    rank_zero_warn(
        f"THE TRAINING DATA WILL REPEAT: {what} starts from its beginning, because it can't be moved to where the "
        "checkpoint left it. Use a map-style DataLoader, or a loader with `state_dict` and `load_state_dict`."
    )


def _generators(source: object) -> list[torch.Generator]:
    """Return the generators that decide the order of a loader or sampler, including those of the samplers inside."""
    generators = (getattr(owner, "generator", None) for owner in (source, *samplers_in(source)))
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def _first_index(drawn: Any) -> int | None:
    """Return the first dataset index in an item from a sampler or a batch sampler, or None if it has none.

    A key of another type, such as a name, counts as the checksum of its text.
    """
    if isinstance(drawn, torch.Tensor | np.ndarray):
        drawn = drawn.tolist()
    while isinstance(drawn, list | tuple) and drawn:
        drawn = drawn[0]
    if isinstance(drawn, Integral | torch.Tensor):
        return int(drawn)
    # An address differs in every process.
    return None if " at 0x" in repr(drawn) else checksum(drawn)


class _WatchedSampler:
    """Wraps a sampler, and reports the first index of each pass to `note_first`.

    If `rest` is given, the first pass yields from that iterator instead.
    A loader with persistent workers keeps using this wrapper in later epochs.
    """

    def __init__(
        self, sampler: Any, note_first: Callable[[int | None], None], rest: Iterator[Any] | None = None
    ) -> None:
        self._sampler = sampler
        self._note_first = note_first
        self._rest = rest

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._rest is not None:
            rest = self._rest
            self._rest = None
            yield from rest
            return
        for position, drawn in enumerate(self._sampler):
            if not position:
                self._note_first(_first_index(drawn))
            yield drawn


class TrackedLoader:
    """Wraps a loader and tracks its position.

    `saved` is an earlier `state()` to continue from. Only its "yielded" entry is required.
    At a site, `at_site` opens the loader, and picks the batches to yield.
    """

    def __init__(
        self,
        loader: Any,
        device: torch.device,
        saved: dict[str, Any] | None,
        samplers: SamplerState,
        epoch: Callable[[], int],
        at_site: UndealtLoader | None,
    ) -> None:
        self.loader = loader
        self._epoch = epoch
        self._at_site = at_site
        self._turns = at_site.turns if at_site else None
        self._samplers = samplers
        self._samplers_at_start: State = {}
        self._device = device
        self._saved = saved
        self._generators = _generators(loader)
        self.continues = False
        self.reads_ahead = False
        self._iterator: Iterator[Any] | None = None
        self._yielded = 0
        self._first_index: int | None = None
        # The random state at the start of the current pass.
        self._random_at_start: dict[str, Any] | None = None
        self._before_read_ahead: dict[str, Any] | None = None

    def expect(self, continues: bool, reads_ahead: bool) -> None:
        """Set whether the next pass continues an unfinished epoch, and whether the fetcher reads one batch ahead."""
        self.continues = continues
        self.reads_ahead = reads_ahead

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._close_pass()
        saved = self._saved
        self._saved = None
        if saved is None:
            batch = self._start_pass()
        elif self.continues:
            batch = self._continue_pass(saved)
        else:
            batch = self._start_next_pass(saved)
        if self._turns:
            self._turns.start_pass(self._yielded)
        while batch is not _END and (own := self._take(batch)):
            yield own[0]
            self._before_read_ahead = self._snapshot() if self.reads_ahead and is_stateful(self.loader) else None
            batch = _END if self._iterator is None else next(self._iterator, _END)
        self._iterator = None
        if self._before_read_ahead is not None:
            self._before_read_ahead["complete"] = True

    def _take(self, batch: Any) -> list[Any]:
        if self._turns is None:
            self._yielded += 1
            return [batch]
        self._turns.position = self._yielded
        own = self._turns.take(chain([batch], () if self._iterator is None else self._iterator))
        self._yielded = self._turns.position
        return own

    def state(self, may_end_pass: bool) -> dict[str, Any]:
        """Return the position after the last batch that was trained on.

        With `may_end_pass`, include what a resume needs if it begins with the next pass.
        """
        samplers = {"samplers": self._samplers.changes()} if may_end_pass else {}
        return self._saved or (self._before_read_ahead or self._snapshot()) | samplers

    def _snapshot(self) -> dict[str, Any]:
        # Only a batch that was read ahead is drawn in another random state than the step's.
        random = random_state.capture(self._device) if self.reads_ahead else {}
        return {
            "yielded": self._yielded,
            "complete": self._yielded == sized_len(self.loader),
            "opening": self._random_at_start,
            "first_index": self._first_index,
            "samplers_at_start": self._samplers_at_start,
            "random": random | {"generators": [generator.get_state() for generator in self._generators]},
            "common_random": self._at_site.common.values if self._at_site else None,
            "read_ahead": self.reads_ahead,
            "loader": deepcopy(self.loader.state_dict()) if is_stateful(self.loader) else None,
        }

    def _prepare(self, undo: ExitStack) -> None:
        """Give the loader a separate generator for its workers' seeds, so that every pass makes exactly one draw."""
        is_stock = isinstance(self.loader, DataLoader)
        if is_stock and not self._at_site:
            undo.enter_context(Patch.LOADER_GENERATOR.replace(self.loader, generator_for_workers(self.loader, 0)))
        if is_stock:
            undo.enter_context(drawing_order_once(self.loader))
        if self._at_site:
            undo.enter_context(self._at_site.opening(self._epoch()))

    def _open(self) -> Iterator[Any]:
        return self._at_site.open() if self._at_site else iter(self.loader)

    def _start_pass(self) -> Any:
        self._yielded = 0
        self._samplers_at_start = self._samplers.changes()
        self._random_at_start = random_state.capture(self._device, self._generators)
        with ExitStack() as undo:
            self._prepare(undo)
            if is_map_style(self.loader) and type(self.loader).__iter__ is DataLoader.__iter__:
                patch = index_patch(self.loader)
                watched = _WatchedSampler(getattr(self.loader, patch.attribute), self._note_first)
                undo.enter_context(patch.replace(self.loader, watched))
            self._iterator = self._open()
            return next(self._iterator, _END)

    def _note_first(self, index: int | None) -> None:
        self._first_index = index

    def _continue_pass(self, saved: dict[str, Any]) -> Any:
        """Reopen the saved pass with the random state that it started with, skip ahead, and return the next batch."""
        self._yielded = saved["yielded"]
        self._random_at_start = saved.get("opening")
        self._samplers_at_start = saved.get("samplers_at_start", {})
        with ExitStack() as undo:
            with random_state.isolated(self._device):
                if self._random_at_start is not None:
                    random_state.restore(self._random_at_start, self._device, self._generators)
                self._prepare(undo)
                self._skip(saved, undo)
                self._iterator = self._open()
            if self._at_site and self._at_site.is_stream and saved.get("common_random"):
                self._at_site.common.values = saved["common_random"]
            if saved.get("read_ahead"):  # an uninterrupted run would have read this batch a step earlier
                undo.enter_context(random_state.isolated(self._device))
                random_state.restore(saved["random"], self._device)
            return next(self._iterator, _END)

    def _skip(self, saved: dict[str, Any], undo: ExitStack) -> None:
        if is_stateful(self.loader) and saved.get("loader") is not None:
            self.loader.load_state_dict(saved["loader"])
        elif is_map_style(self.loader):
            patch = index_patch(self.loader)
            self._samplers.restore(self._samplers_at_start)
            sampler = getattr(self.loader, patch.attribute)
            indices = iter(sampler)
            self._first_index = saved.get("first_index")
            first = list(islice(indices, 1))
            rest = chain(first, indices)
            if self._first_index in (None, _first_index(first)):
                next(islice(rest, saved["yielded"], saved["yielded"]), None)
            else:
                rank_zero_info(
                    f"DiLoCo: the {type(sampler).__name__} starts elsewhere than in the saved epoch. It is assumed to "
                    "have restored its own position, so no batch is skipped."
                )
            undo.enter_context(patch.replace(self.loader, _WatchedSampler(sampler, self._note_first, rest)))
        else:
            warn_of_repeats(f"the {type(getattr(self.loader, 'dataset', self.loader)).__name__} stream")

    def _start_next_pass(self, saved: dict[str, Any]) -> Any:
        """Start the pass that follows the saved pass, and return its first batch."""
        if "random" in saved:
            random_state.restore(
                random_state.capture(self._device) | {"generators": saved["random"]["generators"]},
                self._device,
                self._generators,
            )
        if not is_stateful(self.loader) or saved.get("loader") is None:
            return self._start_pass()
        self.loader.load_state_dict(saved["loader"])
        if not saved.get("complete", True):
            with random_state.isolated(self._device, self._generators):
                self._iterator = iter(self.loader)
            self._close_pass()
        # A loader that was saved after its last batch may first finish that pass and yield nothing. Then start again.
        before = random_state.capture(self._device, self._generators)
        if (batch := self._start_pass()) is not _END:
            return batch
        random_state.restore(before, self._device, self._generators)
        return self._start_pass()

    def _close_pass(self) -> None:
        """End the current pass.

        Lightning stops at a sized loader's last batch, but a stateful loader resets only when asked for one more.
        """
        if self._iterator is not None and is_stateful(self.loader):
            if self._yielded == sized_len(self.loader):
                with random_state.isolated(self._device, self._generators):
                    next(self._iterator, None)
            elif getattr(self.loader, "restore", None) is True:
                self.loader.restore = False  # litdata would otherwise return to the saved position in every epoch
        self._iterator = None


class DataPosition:
    def __init__(self, device: torch.device, epoch: Callable[[], int]) -> None:
        self.device = device
        self._epoch = epoch
        self._tracked: list[TrackedLoader] = []
        self._samplers: list[SamplerState] = []
        # The saved state of each loader, until `track` hands it to that loader's `TrackedLoader`.
        self._saved: list[dict[str, Any]] = []
        # A site sets one of these two.
        self.dealt: DealtLoaders | None = None
        self.at_site: Callable[[Any], UndealtLoader] | None = None
        # True from a reload until the first batch of the new loaders is drawn.
        self._is_reloaded = False

    def follow_samplers(self, loaders: list[Any]) -> None:
        """Note the state of new loaders' samplers. A reload may return a sampler that has been used before."""
        self._is_reloaded = bool(self._tracked) and not self._tracks(loaders)
        earlier = self._samplers
        self._samplers = [SamplerState(loader) for loader in loaders]
        self._samplers = [
            next((old for old in earlier if old.identities == new.identities), new) for new in self._samplers
        ]

    def continue_from(self, saved: list[dict[str, Any]], is_within_pass: bool) -> None:
        self._saved = saved
        if not is_within_pass:
            # The next epoch's hooks may change the samplers again, so this can't wait for the first batch.
            for samplers, state in zip(self._samplers, saved, strict=False):
                samplers.restore(state.get("samplers", {}))

    def drop_position(self) -> None:
        """Forget the saved position, because the next epoch gets new loaders."""
        self._saved = []

    def track(self, loaders: list[Any], continues: bool, reads_ahead: bool) -> list[Any]:
        if self.dealt is not None:
            return self.dealt.stand_ins(loaders)
        self._is_reloaded = False
        if not self._tracks(loaders):
            if self._saved and len(self._saved) != len(loaders):
                raise ValueError(
                    f"The checkpoint was saved with {len(self._saved)} training loaders, and there are {len(loaders)} "
                    "now. Pass the same loaders, or start a new run from `load_global_weights`."
                )
            self._tracked = [
                TrackedLoader(
                    loader, self.device, saved, samplers, self._epoch, self.at_site(loader) if self.at_site else None
                )
                for loader, saved, samplers in zip_longest(loaders, self._saved, self._samplers)
            ]
            self._saved = []
        for tracked in self._tracked:
            tracked.expect(continues, reads_ahead)
        return self._tracked

    def _tracks(self, loaders: list[Any]) -> bool:
        return [id(loader) for loader in loaders] == [id(tracked.loader) for tracked in self._tracked]

    def state(self, may_end_pass: bool = True) -> list[dict[str, Any]]:
        if self.dealt is not None:
            return [self.dealt.state()]
        if self._is_reloaded:
            return [{"yielded": 0, "samplers": samplers.changes()} for samplers in self._samplers]
        return self._saved or [tracked.state(may_end_pass) for tracked in self._tracked]
