"""Which tensors form a fragment, and when each fragment is synced."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lightning_diloco.algorithm.rule import Ending


class PlannedSync(NamedTuple):
    """One sync: its number in the run, its fragment, and the steps after which it starts and is applied."""

    number: int
    fragment: int
    step: int
    apply_at: int
    # Whether it closes the run's last, partial round.
    is_closing: bool = False
    ending: Ending = Ending.NONE


@dataclass(frozen=True)
class Schedule:
    """Says when each fragment is synced. Fragments take turns at even intervals, and the last one ends the round.

    The first rounds may form an opening, which syncs all fragments together, several times a round, without overlap.
    Syncs are numbered through the whole run, so sites that disagree on the step still agree on a sync's fragment.
    """

    sync_every: int
    fragments: int = 1
    overlap_steps: int = 0
    # The number of parts that each of the first rounds is cut into.
    opening: tuple[int, ...] = ()

    @cached_property
    def opening_steps(self) -> list[int]:
        """The steps after which the opening syncs the model. A very short round syncs after each of its steps."""
        length = self.sync_every
        cuts = ((index, part, parts) for index, parts in enumerate(self.opening) for part in range(1, parts + 1))
        return sorted({index * length + math.ceil(part * length / parts) for index, part, parts in cuts})

    @property
    def added_syncs(self) -> int:
        """How many more syncs a run has because of its opening."""
        return (len(self.opening_steps) - len(self.opening)) * self.fragments

    def _is_opening(self, sync: int) -> bool:
        return sync < len(self.opening_steps) * self.fragments

    def step_of(self, sync: int) -> int:
        if self._is_opening(sync):
            return self.opening_steps[sync // self.fragments] if sync >= 0 else 0
        return (sync - self.added_syncs + 1) * self.sync_every // self.fragments

    def fragment_of(self, sync: int) -> int:
        return sync % self.fragments

    def syncs_by(self, step: int) -> int:
        """Return how many syncs have started after `step` steps. That is also the number of the next sync."""
        if self.rounds_by(step) < len(self.opening):
            return bisect_right(self.opening_steps, step) * self.fragments
        return ((step + 1) * self.fragments - 1) // self.sync_every + self.added_syncs

    def due(self, next_sync: int, step: int, at_least: int = 0, is_closing: bool = False) -> list[PlannedSync]:
        """Return the syncs from `next_sync` on that are due by `step`, plus later ones to make `at_least` syncs."""
        numbers = range(next_sync, max(self.syncs_by(step), next_sync + at_least))
        planned_syncs = []
        for number in numbers:
            apply_at = step if self._is_opening(number) else step + self.overlap_steps
            planned_syncs.append(PlannedSync(number, self.fragment_of(number), step, apply_at, is_closing))
        return planned_syncs

    def is_inside_opening_round(self, step: int) -> bool:
        """Return whether `step` lies inside a round of the opening. A sync after such a step doesn't end the round."""
        return self.rounds_by(step) < len(self.opening) and step % self.sync_every > 0

    def round_of(self, step: int) -> int:
        """Return the round that `step` belongs to, counted from 1."""
        return max(1, -(-step // self.sync_every))

    def rounds_by(self, step: int) -> int:
        """Return the number of whole rounds in `step` steps."""
        return step // self.sync_every

    @property
    def last_fragment(self) -> int:
        """The fragment whose sync ends the round and carries the buffers."""
        return self.fragments - 1

    @property
    def steps_between_syncs(self) -> float:
        return self.sync_every / self.fragments

    def assign_fragments(self, trainable: Mapping[str, int], frozen: Mapping[str, int]) -> dict[str, int]:
        """Return each tensor's fragment. Frozen tensors get one too, after the others, in case they are unfrozen."""
        loads = [0] * self.fragments
        return balance(trainable, loads) | balance(frozen, loads)


def balance(sizes: Mapping[str, int], loads: list[int]) -> dict[str, int]:
    """Add each tensor, largest first, to the lightest of `loads`. Return the index of each tensor's load."""
    chosen = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        chosen[name] = loads.index(min(loads))
        loads[chosen[name]] += sizes[name]
    return chosen
