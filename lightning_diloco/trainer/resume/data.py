"""Where each training loader stands, and how to get back there."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from itertools import chain, islice, zip_longest
from numbers import Integral
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.data import has_iterable_dataset, sized_len
from torch.utils.data import DataLoader

from lightning_diloco.checkpoint import random_state
from lightning_diloco.patches import Patch
from lightning_diloco.trainer.compat.fetcher import SAMPLER_LINKS, drawing_order_once

_END = object()


def is_stateful(loader: object) -> bool:
    return all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))


def warn_of_repeats(what: str) -> None:
    rank_zero_warn(
        f"THE TRAINING DATA WILL REPEAT: {what} starts from its beginning, because it can't be moved to where the "
        "checkpoint left it. Use a map-style DataLoader, or a loader with `state_dict` and `load_state_dict`."
    )


def _generators(source: object) -> list[torch.Generator]:
    """The generators that decide a loader's order."""
    inner = [getattr(source, link, None) for link in SAMPLER_LINKS]
    if isinstance(source, torch.utils.data.Sampler):
        inner += [getattr(getattr(source, "dataset", None), link, None) for link in SAMPLER_LINKS]
    own = [generator] if isinstance(generator := getattr(source, "generator", None), torch.Generator) else []
    return own + [generator for each in inner if each is not None for generator in _generators(each)]


def _first_index(drawn: Any) -> int | None:
    """Of what a sampler or a batch sampler yields."""
    if isinstance(drawn, torch.Tensor | np.ndarray):
        drawn = drawn.tolist()
    while isinstance(drawn, list | tuple) and drawn:
        drawn = drawn[0]
    return int(drawn) if isinstance(drawn, Integral | torch.Tensor) else None


def _sampler_patch(loader: Any) -> Patch | None:
    """The patch for the attribute that decides the order of a map-style DataLoader."""
    if not isinstance(loader, DataLoader) or has_iterable_dataset(loader):
        return None
    return Patch.LOADER_SAMPLER if loader.batch_sampler is None else Patch.LOADER_BATCH_SAMPLER


class _WatchedSampler:
    """Tells each pass's first index, and may go on from a given iterator. Persistent workers keep it for good."""

    def __init__(
        self, sampler: Any, note_first: Callable[[int | None], None], rest: Iterator[Any] | None = None
    ) -> None:
        self._sampler, self._note_first, self._rest = sampler, note_first, rest

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._rest is not None:
            rest, self._rest = self._rest, None
            yield from rest
            return
        for position, drawn in enumerate(self._sampler):
            if not position:
                self._note_first(_first_index(drawn))
            yield drawn


class TrackedLoader:
    """Stands in for one loader. `saved` is a `state()` to go on from, and only "yielded" is required in it."""

    def __init__(self, loader: Any, device: torch.device, saved: dict[str, Any] | None) -> None:
        self.loader, self._device, self._saved = loader, device, saved
        self._generators = _generators(loader)
        self.continues = self.reads_ahead = False
        self._iterator: Iterator[Any] | None = None
        self._yielded = 0
        self._first_index: int | None = None
        self._opening: dict[str, Any] | None = None
        self._before_read_ahead: dict[str, Any] | None = None

    def expect(self, continues: bool, reads_ahead: bool) -> None:
        """Say whether the next pass is one under way, and whether its reader stays a batch ahead of training."""
        self.continues, self.reads_ahead = continues, reads_ahead

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._close_pass()
        saved, self._saved = self._saved, None
        batch = self._start() if saved is None else self._continue(saved) if self.continues else self._follow(saved)
        while batch is not _END:
            self._yielded += 1
            yield batch
            self._before_read_ahead = self._snapshot() if self.reads_ahead and is_stateful(self.loader) else None
            batch = _END if self._iterator is None else next(self._iterator, _END)
        self._iterator = None
        if self._before_read_ahead is not None:
            self._before_read_ahead["complete"] = True

    def state(self) -> dict[str, Any]:
        """As of the last batch that was trained on."""
        return self._saved or self._before_read_ahead or self._snapshot()

    def _snapshot(self) -> dict[str, Any]:
        return {
            "yielded": self._yielded,
            "complete": self._yielded == sized_len(self.loader),
            "opening": self._opening,
            "first_index": self._first_index,
            "random": random_state.capture(self._device, self._generators),
            "read_ahead": self.reads_ahead,
            "loader": deepcopy(self.loader.state_dict()) if is_stateful(self.loader) else None,
        }

    def _open(self, undo: ExitStack) -> None:
        """Give the loader a generator of its own for its workers' seeds, so that every pass costs exactly one draw."""
        if isinstance(self.loader, DataLoader):
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator))
            undo.enter_context(Patch.LOADER_GENERATOR.replace(self.loader, torch.Generator().manual_seed(seed)))
            undo.enter_context(drawing_order_once(self.loader))

    def _start(self) -> Any:
        self._yielded, self._opening = 0, random_state.capture(self._device, self._generators)
        with ExitStack() as undo:
            self._open(undo)
            if (patch := _sampler_patch(self.loader)) and type(self.loader).__iter__ is DataLoader.__iter__:
                undo.enter_context(
                    patch.replace(self.loader, _WatchedSampler(getattr(self.loader, patch.attribute), self._note_first))
                )
            self._iterator = iter(self.loader)
            return next(self._iterator, _END)

    def _note_first(self, index: int | None) -> None:
        self._first_index = index

    def _continue(self, saved: dict[str, Any]) -> Any:
        """Replay the opening of the saved pass, under the random state that it had, and skip ahead."""
        self._yielded, self._opening = saved["yielded"], saved.get("opening")
        with ExitStack() as undo:
            with random_state.isolated(self._device):
                if self._opening is not None:
                    random_state.restore(self._opening, self._device, self._generators)
                self._open(undo)
                self._skip(saved, undo)
                self._iterator = iter(self.loader)
            if saved.get("read_ahead"):  # the unbroken run read this batch a step earlier
                undo.enter_context(random_state.isolated(self._device))
                random_state.restore(saved["random"], self._device)
            return next(self._iterator, _END)

    def _skip(self, saved: dict[str, Any], undo: ExitStack) -> None:
        if is_stateful(self.loader) and saved.get("loader") is not None:
            self.loader.load_state_dict(saved["loader"])
        elif patch := _sampler_patch(self.loader):
            indices, self._first_index = (
                iter(sampler := getattr(self.loader, patch.attribute)),
                saved.get("first_index"),
            )
            first = list(islice(indices, 1))
            rest = chain(first, indices)
            if self._first_index in (None, _first_index(first)):
                next(islice(rest, saved["yielded"], saved["yielded"]), None)
            else:
                rank_zero_info(
                    f"DiLoCo: the {type(sampler).__name__} starts elsewhere than in the saved epoch. It is taken to "
                    "have found its own place, so no batch is skipped."
                )
            undo.enter_context(patch.replace(self.loader, _WatchedSampler(sampler, self._note_first, rest)))
        else:
            warn_of_repeats(f"the {type(getattr(self.loader, 'dataset', self.loader)).__name__} stream")

    def _follow(self, saved: dict[str, Any]) -> Any:
        """Start the pass after the saved one."""
        if "random" in saved:
            random_state.restore(
                random_state.capture(self._device) | {"generators": saved["random"]["generators"]},
                self._device,
                self._generators,
            )
        if not is_stateful(self.loader) or saved.get("loader") is None:
            return self._start()
        self.loader.load_state_dict(saved["loader"])
        if not saved.get("complete", True):
            with random_state.isolated(self._device, self._generators):
                self._iterator = iter(self.loader)
            self._close_pass()
        # A loader that was saved after its last batch may first finish that pass, with no batch.
        before = random_state.capture(self._device, self._generators)
        if (batch := self._start()) is not _END:
            return batch
        random_state.restore(before, self._device, self._generators)
        return self._start()

    def _close_pass(self) -> None:
        """Lightning stops at a sized loader's last batch, but stateful loaders tidy up only when asked for one more."""
        if self._iterator is not None and is_stateful(self.loader):
            if self._yielded == sized_len(self.loader):
                with random_state.isolated(self._device, self._generators):
                    next(self._iterator, None)
            elif getattr(self.loader, "restore", None) is True:
                self.loader.restore = False  # litdata would otherwise return to the saved position in every epoch
        self._iterator = None


class DataPosition:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._tracked: list[TrackedLoader] = []
        # One entry for each loader, which its first pass uses up.
        self._saved: list[dict[str, Any]] = []

    def continue_from(self, saved: list[dict[str, Any]]) -> None:
        self._saved = saved

    def track(self, loaders: list[Any], continues: bool, reads_ahead: bool) -> list[Any]:
        if [id(loader) for loader in loaders] != [id(tracked.loader) for tracked in self._tracked]:
            if self._saved and len(self._saved) != len(loaders):
                raise ValueError(
                    f"The checkpoint was saved with {len(self._saved)} training loaders, and there are {len(loaders)} "
                    "now. Pass the same loaders, or start a new run from `load_global_weights`."
                )
            self._tracked = [
                TrackedLoader(loader, self.device, its) for loader, its in zip_longest(loaders, self._saved)
            ]
            self._saved = []
        for tracked in self._tracked:
            tracked.expect(continues, reads_ahead)
        return self._tracked

    def state(self) -> list[dict[str, Any]]:
        return self._saved or [tracked.state() for tracked in self._tracked]
