"""Feeds a DataLoader with the samples that the run has dealt to this site."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_diloco.noise import mixed_seed
from lightning_diloco.patches import Patch
from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.assignment import Assignment
from lightning_diloco.store.data.ledger import SampleOrder
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.namespaces import in_both_namespaces


def dealable_loader(trainer: Trainer, shard: tuple[int, int]) -> Any:
    """Return the training loader if the run can deal its samples, and otherwise None.

    It must be the only one, stay the same in all epochs, and be split by the sampler that Lightning puts in.
    """
    loader, *others = trainer_state.train_loaders(trainer)
    is_reloaded = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    if others or is_reloaded or not trainer_state.has_tracked_fetcher(trainer) or not isinstance(loader, DataLoader):
        return None
    if type(loader).__iter__ is not DataLoader.__iter__ or not trainer_state.injects_samplers(trainer):
        return None
    if type(loader.batch_sampler) not in (BatchSampler, type(None)):
        return None
    sampler = sampler_of(loader)
    is_stock = type(sampler) in (DistributedSampler, *in_both_namespaces(DistributedSamplerWrapper))
    return loader if is_stock and (sampler.rank, sampler.num_replicas) == shard else None


def sampler_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler.sampler


def batch_size_of(loader: Any) -> int:
    return 1 if loader.batch_sampler is None else loader.batch_sampler.batch_size


class DealtLoader:
    """Stands in for the loader in Lightning's fetcher. `shard` is this rank's among the site's data ranks."""

    def __init__(
        self, loader: Any, assignment: Assignment, trainer: Trainer, shard: tuple[int, int], replica: int
    ) -> None:
        self._loader = loader
        self._assignment = assignment
        self._trainer = trainer
        self._seed = mixed_seed(torch.initial_seed(), replica)
        self._indices = _DealtIndices(loader, assignment, trainer, shard)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Workers stop when they have fetched all that was dealt, so what is dealt after that needs another pass.
        while self._assignment.batches_left(self._trainer.current_epoch):
            self._assignment.put_back_drawn()
            for batch in self._open():
                if self._assignment.take_drawn():
                    yield batch

    def _open(self) -> Iterator[Any]:
        loader = self._loader
        patch = Patch.LOADER_SAMPLER if loader.batch_sampler is None else Patch.LOADER_BATCH_SAMPLER
        workers_seed = mixed_seed(self._seed, self._trainer.global_step)
        with ExitStack() as undo:
            undo.enter_context(patch.replace(loader, self._indices))
            undo.enter_context(Patch.LOADER_GENERATOR.replace(loader, torch.Generator().manual_seed(workers_seed)))
            return iter(loader)

    def state(self) -> dict[str, Any]:
        return {"yielded": trainer_state.batches_this_epoch(self._trainer), "dealt": self._assignment.state()}


class _DealtIndices:
    """Takes the place of the loader's batch sampler, or of its sampler if it makes no batches."""

    def __init__(self, loader: Any, assignment: Assignment, trainer: Trainer, shard: tuple[int, int]) -> None:
        self._sampler = sampler_of(loader)
        self._makes_batches = loader.batch_sampler is not None
        self._assignment = assignment
        self._trainer = trainer
        self._rank, self._ranks = shard
        # BatchNorm fails on a single sample. A script can avoid such a batch under DDP, so dealing must not make one.
        batch_size = batch_size_of(loader)
        self._fewest = self._ranks * (2 if batch_size > 1 and len(self._sampler) % batch_size != 1 else 1)
        # A site trains what is left of one epoch together with the next.
        self._epoch_order = lru_cache(maxsize=2)(self._draw_order)

    def __iter__(self) -> Iterator[Any]:
        while batch := self._assignment.draw(self._trainer.current_epoch):
            order = self._assignment.ledger.order
            places = [(order.epoch_of(position), order.place_of(position)) for position in ranges.positions(batch)]
            epoch, last = places[-1]
            places += [(epoch, (last + 1 + extra) % order.length) for extra in range(self._fewest - len(places))]
            indices = [self._index(order, *place) for place in places[self._rank :: self._ranks]]
            yield indices if self._makes_batches else indices[0]

    def _index(self, order: SampleOrder, epoch: int, place: int) -> Any:
        permutation, custom_indices = self._epoch_order(order, epoch)
        index = int(permutation[place]) if order.is_shuffled else place
        return index if custom_indices is None else custom_indices[index]

    def _draw_order(self, order: SampleOrder, epoch: int) -> tuple[Any, list[Any] | None]:
        """Return an epoch's permutation, as `DistributedSampler` draws it, and the indices of a custom sampler."""
        generator = torch.Generator().manual_seed(order.seed + epoch)
        permutation = torch.randperm(order.length, generator=generator).numpy() if order.is_shuffled else None
        sampler = self._sampler
        if type(sampler) is DistributedSampler:
            return permutation, None
        sampler.seed = order.seed
        sampler.set_epoch(epoch)
        sampler.dataset.reset()
        return permutation, [sampler.dataset[index] for index in range(order.length)]
