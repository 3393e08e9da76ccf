"""Finds the parts of a DataLoader that decide which samples it reads."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_diloco.patches import Patch


def is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def sampler_of(loader: Any) -> Any:
    """Return the sampler of single indices, or None if the loader has none."""
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def batch_size_of(loader: Any) -> int:
    return 1 if loader.batch_sampler is None else loader.batch_sampler.batch_size


def index_patch(loader: Any) -> Patch:
    """Return the patch for the sampler that a DataLoader iterates over."""
    return Patch.LOADER_SAMPLER if loader.batch_sampler is None else Patch.LOADER_BATCH_SAMPLER


def is_lightnings_wrapper(sampler: Any) -> bool:
    """Return whether Lightning has wrapped a custom sampler in this one. Each of its namespaces has such a class."""
    return type(sampler).__name__ == "DistributedSamplerWrapper"
