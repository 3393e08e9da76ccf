"""Which tensors form a fragment, and when each fragment is synced."""

from collections.abc import Mapping


def assign_fragments(trainable: Mapping[str, int], frozen: Mapping[str, int], fragments: int) -> dict[str, int]:
    """Put the largest tensor first into the lightest fragment. Frozen ones follow, in case they are unfrozen."""
    loads, fragment_of = [0] * fragments, {}
    for sizes in (trainable, frozen):
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            fragment_of[name] = loads.index(min(loads))
            loads[fragment_of[name]] += sizes[name]
    return fragment_of


def due_fragment(step: int, sync_every: int, fragments: int) -> int | None:
    """The fragment whose sync starts after `step`. They are evenly staggered, and the last one ends the round."""
    position = (step - 1) % sync_every + 1
    return next((index for index in range(fragments) if (index + 1) * sync_every // fragments == position), None)


def round_of(step: int, sync_every: int) -> int:
    """The round, counted from 1, that `step` belongs to."""
    return max(1, -(-step // sync_every))
