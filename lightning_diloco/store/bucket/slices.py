"""Cuts the unsplit model into slices, so that sites of any layout agree on them."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, reduce
from itertools import groupby
from operator import or_
from typing import Any, NamedTuple

import torch

from lightning_diloco.algorithm.rule import RULES, Rule
from lightning_diloco.comm.buckets import MB
from lightning_diloco.comm.parts import Span
from lightning_diloco.store.bucket.records import DTYPES, RunPlan

# A slice's size is a multiple of this, which every codec's block size divides.
_MULTIPLE = 256
# With this many slices, the slices being transferred at any time are a small part of the model.
_USUAL_COUNT = 64
# Slices grow rather than exceed this count, so that one listing shows them all.
_MAX_COUNT = 900
# Fewer than the usual count are made if a slice would have fewer values than this, too few to be worth a request.
_SMALL_SLICE_VALUES = 2**18
# The count is rounded up to a multiple of the mergers only if each merger gets at least this many values.
_MIN_VALUES_PER_MERGER = 2**14


class Slice(NamedTuple):
    # Numbers start at 1. Slice 0 is for the buffers and anything else that can't be cut.
    number: int
    dtype: torch.dtype
    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return self.spans[-1].in_buffer.stop


def union(*masks: str) -> str:
    """Return the mask of the parameters that are in any of the masks."""
    return f"{reduce(or_, (int(mask, 16) for mask in masks), 0):x}"


class RunModel:
    """The run's model, known only from its description: the names, shapes and dtypes of its tensors.

    A mask is a set of the model's parameters, written as a hexadecimal number with one bit for each parameter.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.description = description
        tensors = description["tensors"]
        self.names = sorted(tensors.keys() - set(description["buffers"]))
        self.dtypes = {name: DTYPES[dtype] for name, (_, dtype) in tensors.items()}
        # A complex value counts as two real ones.
        self.shapes = {name: (*tensors[name][0], *[2] * self.dtypes[name].is_complex) or (1,) for name in self.names}
        self._cut = lru_cache(maxsize=256)(self._cut_uncached)

    def mask(self, names: Collection[str]) -> str:
        return f"{sum(1 << bit for bit, name in enumerate(self.names) if name in names):x}"

    def named(self, mask: str) -> list[str]:
        """Return the names of the parameters in a mask."""
        bits = int(mask, 16)
        return [name for bit, name in enumerate(self.names) if bits >> bit & 1]

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name])

    def outer_dtype(self, name: str) -> torch.dtype:
        return torch.promote_types(self.dtypes[name].to_real(), torch.float32)

    def row_blocks(self, name: str, rule: Rule) -> list[range]:
        return rule.row_blocks(self.description["tensors"][name][0])

    def row_size(self, name: str) -> int:
        return math.prod(self.shapes[name][1:])

    def sync_slices(self, mask: str, plan: RunPlan) -> list[Slice]:
        return self._cut(mask, plan.slice_mb, plan.settings["replicas"], plan.settings["merge"], False)

    def state_slices(self, mask: str) -> list[Slice]:
        return self._cut(mask, 8, 1, "mean", False)

    def frozen_slices(self, mask: str) -> list[Slice]:
        """Cut frozen parameters into slices that keep the parameters' own dtypes."""
        return self._cut(mask, 8, 1, "mean", True)

    def _cut_uncached(self, mask: str, cap_mb: float, mergers: int, merge: str, is_raw: bool) -> list[Slice]:
        def kind(name: str) -> tuple[str, bool]:
            dtype = self.dtypes[name].to_real() if is_raw else self.outer_dtype(name)
            return str(dtype), bool(self.row_blocks(name, RULES[merge]))

        names = sorted((name for name in self.named(mask) if self.size(name)), key=kind)
        size = _slice_size(sum(map(self.size, names)), cap_mb, mergers)
        slices = list[Slice]()
        for (dtype, are_matrices), group in groupby(names, key=kind):
            for spans in self._fill_whole(group, size, RULES[merge]) if are_matrices else self._fill(group, size):
                slices.append(Slice(len(slices) + 1, DTYPES[dtype], tuple(spans)))
        return slices

    def _fill(self, names: Iterable[str], size: int) -> list[list[Span]]:
        filled: list[list[Span]] = []
        used = size
        for name in names:
            start = 0
            total = self.size(name)
            while start < total:
                if used == size:
                    filled.append([])
                    used = 0
                stop = min(total, start + size - used)
                filled[-1].append(Span(name, start, stop, used))
                used += stop - start
                start = stop
        return filled

    def _fill_whole(self, names: Iterable[str], size: int, rule: Rule) -> list[list[Span]]:
        """Pack the blocks of matrices into slices, one span for each block.

        A block is never cut, so a block larger than `size` gets a slice to itself.
        """
        filled: list[list[Span]] = []
        used = size
        for name in names:
            for rows in self.row_blocks(name, rule):
                start, stop = rows.start * self.row_size(name), rows.stop * self.row_size(name)
                if used + stop - start > size:
                    filled.append([])
                    used = 0
                filled[-1].append(Span(name, start, stop, used))
                used += stop - start
        return filled


def slice_count(total: int, cap_mb: float, mergers: int) -> int:
    cap = max(1, int(cap_mb * MB) // 4)
    count_for_cap = -(-total // cap)
    usual_count = min(_USUAL_COUNT, total // _SMALL_SLICE_VALUES)
    count = max(1, min(max(count_for_cap, usual_count), _MAX_COUNT))
    if total // mergers >= _MIN_VALUES_PER_MERGER:
        count += -count % mergers
    return count


def _slice_size(total: int, cap_mb: float, mergers: int) -> int:
    return max(1, -(-total // (slice_count(total, cap_mb, mergers) * _MULTIPLE))) * _MULTIPLE
