"""Puts the samples that the run has dealt to this site into Lightning's fetcher."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer

from lightning_diloco.store.data.assignment import Assignment
from lightning_diloco.store.data.dealt_batches import DealtBatches, is_dealable
from lightning_diloco.trainer.compat import trainer_state


def can_deal(trainer: Trainer, shard: tuple[int, int]) -> bool:
    """Return whether the run can deal the samples of the Trainer's loaders."""
    loaders = trainer_state.train_loaders(trainer)
    is_usual = trainer_state.has_tracked_fetcher(trainer) and trainer_state.injects_samplers(trainer)
    is_aligned = len(loaders) == 1 or trainer_state.cycles_loaders(trainer)
    return is_usual and is_aligned and all(is_dealable(loader, shard) for loader in loaders)


class DealtLoaders:
    """Stands in for the Trainer's loaders. `shard` is this rank's among the site's data ranks."""

    def __init__(self, assignment: Assignment, trainer: Trainer, shard: tuple[int, int]) -> None:
        self._assignment = assignment
        self._trainer = trainer
        self._shard = shard
        self._batches = DealtBatches(trainer_state.train_loaders(trainer), assignment, shard)

    def stand_ins(self, loaders: list[Any]) -> list["_StandIn"]:
        """Return what the fetcher is to read in this epoch, in place of each loader."""
        trainer = self._trainer
        if loaders != self._batches.loaders:
            self._batches = DealtBatches(loaders, self._assignment, self._shard)
        rows = self._batches.read(lambda: trainer.current_epoch, lambda: trainer.global_step)
        # The fetcher asks the loaders in turn, so they can all take from one sequence.
        batches = chain.from_iterable(rows)
        return [_StandIn(len(loader), batches) for loader in loaders]

    def state(self) -> dict[str, Any]:
        return {"yielded": trainer_state.batches_this_epoch(self._trainer), "dealt": self._assignment.state()}


class _StandIn:
    def __init__(self, length: int, batches: Iterator[Any]) -> None:
        self._length = length
        self._batches = batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches
