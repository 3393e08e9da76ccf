"""Sets of sample positions, held as sorted ranges that neither overlap nor touch."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain

from lightning_diloco.storage.records import Count

# Each range is a start and a stop, as in `range`. No function changes its arguments.
Ranges = list[tuple[Count, Count]]


def size(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def positions(ranges: Ranges) -> Iterator[int]:
    return chain.from_iterable(range(start, stop) for start, stop in ranges)


def union(*sets: Ranges) -> Ranges:
    merged: Ranges = []
    for start, stop in sorted(chain.from_iterable(sets)):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif start < stop:
            merged.append((start, stop))
    return merged


def between(ranges: Ranges, start: int, stop: int) -> Ranges:
    """Return the positions from `start` on that are below `stop`."""
    found: Ranges = []
    for index in range(bisect_right(ranges, start, key=lambda each: each[1]), len(ranges)):
        low, high = max(start, ranges[index][0]), min(stop, ranges[index][1])
        if low >= high:
            break
        found.append((low, high))
    return found


def common(ranges: Ranges, others: Ranges) -> Ranges:
    return [part for start, stop in ranges for part in between(others, start, stop)]


def without(ranges: Ranges, *others: Ranges) -> Ranges:
    removed = union(*others)
    kept: Ranges = []
    for start, stop in ranges:
        for low, high in [*between(removed, start, stop), (stop, stop)]:
            if start < low:
                kept.append((start, low))
            start = high
    return kept


def first(ranges: Ranges, count: int) -> Ranges:
    """Return the `count` lowest positions, or all if there are fewer."""
    taken: Ranges = []
    for start, stop in ranges:
        if count <= 0:
            break
        taken.append((start, min(stop, start + count)))
        count -= stop - start
    return taken


def last(ranges: Ranges, count: int) -> Ranges:
    return without(ranges, first(ranges, size(ranges) - count))
