"""Feeds DataLoaders with the samples that the run has dealt to this site."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import tee
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_diloco.patches import Patch
from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.assignment import Assignment
from lightning_diloco.store.data.ledger import SampleOrder
from lightning_diloco.store.data.loaders import batch_size_of, index_patch, is_lightnings_wrapper, sampler_of
from lightning_diloco.store.data.noise import mixed_seed
from lightning_diloco.store.data.ranges import Ranges


def is_dealable(loader: Any, shard: tuple[int, int]) -> bool:
    """Return whether a loader is an ordinary one, which the sampler that Lightning puts in splits for this shard."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    if type(loader.batch_sampler) not in (BatchSampler, type(None)):
        return False
    sampler = sampler_of(loader)
    is_stock = type(sampler) is DistributedSampler or is_lightnings_wrapper(sampler)
    return is_stock and (sampler.rank, sampler.num_replicas) == shard


def order_of(loader: Any, shards: int, shard_limit: int | None = None) -> SampleOrder:
    sampler = sampler_of(loader)
    length = len(sampler.dataset)
    return SampleOrder(length, sampler.seed, sampler.shuffle, shards, shard_limit or length)


def longest_of(loaders: Sequence[Any]) -> Any:
    """Return the loader with the most batches. Its samples are the ones that the ledger counts."""
    return max(loaders, key=lambda loader: len(sampler_of(loader).dataset) / batch_size_of(loader))


class DealtBatches:
    """Reads loaders side by side, at the positions of an `Assignment`. `shard` is this rank's within the site."""

    def __init__(self, loaders: Sequence[Any], assignment: Assignment, shard: tuple[int, int]) -> None:
        self.loaders = list(loaders)
        self._assignment = assignment
        self._seed = mixed_seed(torch.initial_seed(), assignment.replica)
        longest = longest_of(loaders)
        self._indices = [_DealtIndices(loader, longest, assignment, shard) for loader in loaders]

    def read(self, epoch: Callable[[], int], step: Callable[[], int]) -> Iterator[tuple[Any, ...]]:
        """Yield a batch of each loader, until the site has no more in the epoch."""
        assignment = self._assignment
        # Workers stop when they have fetched all that was dealt, so what is dealt after that needs another pass.
        while assignment.batches_left(epoch()):
            assignment.put_back_drawn()
            draws = tee(iter(lambda: assignment.draw(epoch()), []), len(self.loaders))
            iterators = [self._open(number, drawn, step()) for number, drawn in enumerate(draws)]
            for batches in zip(*iterators, strict=True):
                if assignment.take_drawn():
                    yield batches

    def _open(self, number: int, drawn: Iterator[Ranges], step: int) -> Iterator[Any]:
        loader = self.loaders[number]
        # Persistent workers keep the sampler of their first pass, so the same object serves every pass.
        self._indices[number].drawn = drawn
        workers_seed = mixed_seed(self._seed, step, number)
        with ExitStack() as undo:
            undo.enter_context(index_patch(loader).replace(loader, self._indices[number]))
            undo.enter_context(Patch.LOADER_GENERATOR.replace(loader, torch.Generator().manual_seed(workers_seed)))
            return iter(loader)


class _DealtIndices:
    """Takes the place of a loader's batch sampler, or of its sampler if it makes no batches."""

    def __init__(self, loader: Any, longest: Any, assignment: Assignment, shard: tuple[int, int]) -> None:
        self.drawn: Iterator[Ranges] = iter(())
        self._sampler = sampler_of(loader)
        self._length = len(self._sampler.dataset)
        self._makes_batches = loader.batch_sampler is not None
        self._batch_size = batch_size_of(loader)
        self._dealt_batch_size = batch_size_of(longest)
        self._assignment = assignment
        self._rank, self._ranks = shard
        # BatchNorm fails on a single sample. A script can avoid such a batch under DDP, so dealing must not make one.
        has_pairs = self._batch_size > 1 and len(self._sampler) % self._batch_size != 1
        self._fewest = self._ranks * (2 if has_pairs else 1)
        # A site trains what is left of one epoch together with the next.
        self._epoch_order = lru_cache(maxsize=2)(self._draw_order)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.drawn:
            order = self._assignment.ledger.order
            places = [place for position in ranges.positions(batch) for place in self._places(order, position)]
            epoch, last = places[-1] if places else (order.epoch_of(batch[0][0]), 0)
            places += [(epoch, (last + 1 + extra) % self._length) for extra in range(self._fewest - len(places))]
            indices = [self._index(order, *place) for place in places[self._rank :: self._ranks]]
            yield indices if self._makes_batches else indices[0]

    def _places(self, order: SampleOrder, position: int) -> list[tuple[int, int]]:
        """Return the epoch and the place of each of this loader's samples that go with a dealt one.

        A loader with another batch size has more or fewer of them, and a shorter one starts again at its end.
        """
        epoch = order.epoch_of(position)
        if (self._length, self._batch_size) == (order.length, self._dealt_batch_size):
            return [(epoch, order.place_of(position))]
        count = order.count_before(position)
        first, stop = (each * self._batch_size // self._dealt_batch_size for each in (count, count + 1))
        return [(epoch, place % self._length) for place in range(first, stop)]

    def _index(self, order: SampleOrder, epoch: int, place: int) -> Any:
        permutation, custom_indices = self._epoch_order(order.seed, epoch)
        index = place if permutation is None else int(permutation[place])
        return index if custom_indices is None else custom_indices[index]

    def _draw_order(self, seed: int, epoch: int) -> tuple[Any, list[Any] | None]:
        """Return an epoch's permutation, as `DistributedSampler` draws it, and the indices of a custom sampler."""
        sampler = self._sampler
        generator = torch.Generator().manual_seed(seed + epoch)
        permutation = torch.randperm(self._length, generator=generator).numpy() if sampler.shuffle else None
        if type(sampler) is DistributedSampler:
            return permutation, None
        sampler.seed = seed
        sampler.set_epoch(epoch)
        sampler.dataset.reset()
        return permutation, [sampler.dataset[index] for index in range(self._length)]
