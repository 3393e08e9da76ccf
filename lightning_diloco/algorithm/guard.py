"""Finds replicas whose weights are finite, but have moved far more than the rest."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# In a round of fewer steps than this, a single hard batch can dominate the norm.
_STEADY_STEPS = 8
# The first round may move this many times further.
# A fresh inner optimizer takes larger steps, and there is no earlier round to compare with.
_FIRST_ROUND_ALLOWANCE = 3


class Movement(NamedTuple):
    """How far a fragment's local weights have moved since they were last set to `G`."""

    # The norm of `G - x` detects a small change to many weights. Its largest magnitude detects a large change to a few.
    norm: float = 0.0
    largest: float = 0.0
    # The largest change to a buffer, in units of one plus that buffer's largest value.
    buffers: float = 0.0
    steps: int = 0
    is_first_round: bool = False

    @staticmethod
    def combine(shares: Iterable["Movement"]) -> "Movement":
        """Combine the movements of disjoint shares of a fragment."""
        norms, *others = zip(*shares, strict=True)
        return Movement(math.hypot(*norms), *map(max, others))


class OutlierGuard:
    """Finds replicas that have moved `factor` times further than both the other replicas and every earlier sync.

    Both comparisons are needed: a warm-up raises all norms together, and a stalled replica makes all others look large.
    Old syncs are never forgotten, because under Adam one hard batch moves a converged model as far as an early round.
    """

    def __init__(self, factor: float | None) -> None:
        self.factor = factor
        # By fragment: the highest values so far of the members' median `norm` and median `largest`.
        self.accepted: dict[int, tuple[float, float]] = {}

    def outliers(self, fragment: int, movements: Mapping[int, Movement]) -> set[int]:
        scores = self._scores(fragment, movements)
        return {replica for replica, score in scores.items() if self.factor and score > self.factor}

    def _scores(self, fragment: int, movements: Mapping[int, Movement]) -> dict[int, float]:
        """Return how many times further than expected each replica has moved."""
        if len(movements) <= 1:
            return {}
        scores = {}
        floors = (*self.accepted.get(fragment, (0.0, 0.0)), 1.0)
        for replica, own in movements.items():
            others = [other for other_replica, other in movements.items() if other_replica != replica]
            # Scale a slow site's movement up to the number of steps that this replica has made.
            scaled = [[size * max(1, own.steps / max(1, other.steps)) for size in other[:3]] for other in others]
            # Take the lower median, so that outliers can't make each other look normal.
            medians = map(statistics.median_low, zip(*scaled, strict=True))
            expected_sizes = map(max, medians, floors)
            ratios = [size / expected for size, expected in zip(own, expected_sizes, strict=False) if expected]
            noise = max(1, _STEADY_STEPS / max(1, own.steps)) ** 0.5
            scores[replica] = max(ratios) / noise / (_FIRST_ROUND_ALLOWANCE if own.is_first_round else 1)
        # If every replica exceeds the others, each by a different measure, then none is an outlier.
        if self.factor and scores and min(scores.values()) > self.factor:
            return {}
        return scores

    def accept(self, fragment: int, members: Iterable[Movement]) -> None:
        # Take the lower median, so that one replica can't raise the threshold by staying just under it.
        columns = zip(*(member[:2] for member in members), strict=True)
        sizes = [statistics.median_low(column) for column in columns]
        if sizes and all(map(math.isfinite, sizes)):
            norm, largest = map(max, sizes, self.accepted.get(fragment, sizes))
            self.accepted = self.accepted | {fragment: (norm, largest)}

    def restore(self, accepted: Mapping[int, tuple[float, float]]) -> None:
        self.accepted = dict(accepted)
