"""A subclass of Lightning's data fetcher that lets a resumed run continue from its position in the data."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from typing_extensions import override

from lightning_diloco.patches import Patch, do_nothing
from lightning_diloco.trainer.namespaces import in_both_namespaces

# The attributes in which samplers keep the samplers that they wrap. The last is that of DistributedSamplerWrapper.
SAMPLER_LINKS = ("sampler", "batch_sampler", "_sampler")

# A function that wraps the loaders to track their positions.
# Its arguments are the loaders, whether the epoch is under way, and whether the fetcher reads one batch ahead.
Track = Callable[[list[Any], bool, bool], list[Any]]


class LazyFetcher(_PrefetchDataFetcher):
    """Opens the loaders only when the first batch is fetched.

    Lightning's own fetcher opens them before their epoch is set and before anything is restored.
    """

    def __init__(self, track: Track) -> None:
        super().__init__()
        self._track = track
        self._is_open = False

    @override
    def __iter__(self) -> "LazyFetcher":
        self._open_with([_Unopened(loader) for loader in self.combined_loader.flattened])
        self._is_open = False
        return self

    @override
    def __next__(self) -> Any:
        if not self._is_open and not self.done:
            self._is_open = True
            consumed = self.fetched
            length = self.length  # a site sets it by the batches that it has left
            self._open_with(self._track(self.combined_loader.flattened, consumed > 0, self.length is None))
            self.fetched += consumed
            self.length = length
            if self.length is None:
                try:
                    self.batches.append(super(_PrefetchDataFetcher, self).__next__())
                except StopIteration:
                    self.done = True
        return super().__next__()

    def _open_with(self, stand_ins: list[Any]) -> None:
        with Patch.COMBINED_LOADERS.replace(self.combined_loader, stand_ins):
            super(_PrefetchDataFetcher, self).__iter__()


class _Unopened:
    """A placeholder that has a loader's length but yields no batches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def drawing_order_once(loader: Any) -> AbstractContextManager[None]:
    """Make Lightning's sampler wrapper draw its order now.

    Inside the returned context the order stays the same, however often the loader is opened.
    """
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, in_both_namespaces(DistributedSamplerWrapper)):
        return nullcontext()
    sampler.dataset.reset()  # type: ignore[attr-defined]
    return Patch.SAMPLER_RESET.replace(sampler.dataset, do_nothing)
