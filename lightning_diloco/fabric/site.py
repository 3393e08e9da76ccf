"""Keeps a Fabric script at a site from training on the batches of other sites."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler

from lightning_diloco.patches import with_overrides
from lightning_diloco.store.data.streams import StreamTurns

# `_TakingTurns` is a mixin, and has this base only for type checking.
_Loader = DataLoader if TYPE_CHECKING else object


def taking_turns(
    loader: DataLoader, turns: StreamTurns, is_training: Callable[[], bool], has_fixed_shard: bool
) -> DataLoader:
    """Return a loader that skips the batches of other sites, if they read the same ones."""
    if has_fixed_shard and isinstance(loader.sampler, DistributedSampler):
        return loader
    return with_overrides(loader, _TakingTurns, turns=turns, is_training=staticmethod(is_training))


class _TakingTurns(_Loader):  # type: ignore[misc, valid-type]
    turns: StreamTurns
    is_training: Callable[[], bool]

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        if not self.is_training():
            yield from batches
            return
        self.turns.identify_by_sampler(self)
        self.turns.start_pass(0)
        while own := self.turns.take(batches):
            yield own[0]
