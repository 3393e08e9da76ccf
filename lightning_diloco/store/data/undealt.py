"""Opens a loader whose samples the run can't deal, so that its order is common to all sites and its noise is not."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_diloco.comm.checksums import checksum, content_checksum
from lightning_diloco.patches import Patch
from lightning_diloco.store.data.loaders import index_patch, is_map_style, sampler_of
from lightning_diloco.store.data.noise import CommonRandomState, generator_for_workers
from lightning_diloco.store.data.streams import StreamTurns


class UndealtLoader:
    """Reads one loader at a site. What is drawn in the sites' common random state depends on the loader:

    - with a `DistributedSampler`, nothing, because that sampler has a seed of its own
    - with another sampler, the indices
    - with a stream, everything, because its order can't be told from its noise
    """

    def __init__(self, loader: Any, turns: StreamTurns, seeds: tuple[int, int, int]) -> None:
        self._loader = loader
        self.turns = turns
        self._seeds = seeds
        self._is_ordered = isinstance(sampler_of(loader), DistributedSampler)
        self._has_sampler = is_map_style(loader) and type(loader).__iter__ is DataLoader.__iter__
        self.is_stream = not (self._is_ordered or self._has_sampler)
        self.common = CommonRandomState(seeds, 0)

    @contextmanager
    def opening(self, epoch: int) -> Iterator[None]:
        """Return the context in which to call `open` for a pass of this epoch."""
        loader = self._loader
        self.common = CommonRandomState(self._seeds, epoch)
        with ExitStack() as undo:
            if isinstance(loader, DataLoader):
                undo.enter_context(Patch.LOADER_GENERATOR.replace(loader, self._generator_for_workers()))
            if self._has_sampler and not self._is_ordered:
                patch = index_patch(loader)
                undo.enter_context(patch.replace(loader, _CommonSampler(getattr(loader, patch.attribute), self)))
            yield

    def open(self) -> Iterator[Any]:
        if not self.is_stream:
            return iter(self._loader)
        with self.common.applied():
            batches = iter(self._loader)
        return self.common.read(batches)

    def _generator_for_workers(self) -> torch.Generator:
        if not self.is_stream:
            return generator_for_workers(self._loader, self.turns.replica)
        # Only `seed_everything(workers=True)` shows that a stream's order doesn't rely on its workers' seeds.
        has_own_seeds = self._loader.num_workers > 0 and bool(int(os.environ.get("PL_SEED_WORKERS", 0)))
        if has_own_seeds and self.turns.checksum is None:
            self._identify(self._loader.num_workers, batch_size=self._loader.batch_size)
        with self.common.applied():
            is_own = has_own_seeds and not self.turns.is_shared
            return generator_for_workers(self._loader, self.turns.replica if is_own else 0)

    def indices(self, sampler: Any) -> Iterator[Any]:
        """Yield what the loader's sampler or batch sampler draws in the common state."""
        with self.common.applied():
            drawn = iter(sampler)
            first = list(islice(drawn, 1))
        if self.turns.checksum is None:
            is_batched = self._loader.batch_sampler is not None
            choice = {"batch_sampler": first} if is_batched else {"sampler": first, "batch_size": None}
            self._identify(min(1, self._loader.num_workers), first, **choice)
        return chain(first, self.common.read(drawn))

    def _identify(self, workers: int, indices: Any = None, **options: Any) -> None:
        """Identify the data by a first batch that is loaded apart, without the noise that would hide an equal one."""
        loader = self._loader
        shared = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "multiprocessing_context")}
        with CommonRandomState(self._seeds, 0).applied():
            batch = list(islice(DataLoader(loader.dataset, num_workers=workers, **shared, **options), 1))
        content = content_checksum(batch)
        self.turns.identify(checksum([indices, content]) if content and indices else content)


class _CommonSampler:
    def __init__(self, sampler: Any, loader: UndealtLoader) -> None:
        self._sampler = sampler
        self._loader = loader

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader.indices(self._sampler)
