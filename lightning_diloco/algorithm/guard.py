"""Finds replicas whose weights are finite, but have moved far more than the rest."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# Below this many steps a single hard batch decides a norm.
_STEADY_STEPS = 8
# A fresh inner optimizer takes larger steps, and a run's first round has no earlier one to go by.
_FIRST_ROUND_ALLOWANCE = 3


class Movement(NamedTuple):
    """How far a fragment has moved since it was last `G`."""

    # Of `G - x`. The first sees a small change to many weights, and the second a large change to a few.
    norm: float = 0.0
    largest: float = 0.0
    # The largest change to a buffer, in units of one plus that buffer's largest value.
    buffers: float = 0.0
    steps: int = 0
    is_first_round: bool = False

    @staticmethod
    def of_all(shares: Iterable["Movement"]) -> "Movement":
        """From those of disjoint shares."""
        norms, *others = zip(*shares, strict=True)
        return Movement(math.hypot(*norms), *map(max, others))


class OutlierGuard:
    """An outlier exceeds both the other replicas and every earlier sync `factor` times.

    Neither test would do alone: a warm-up raises all norms together, and beside a stalled replica all look large.
    Old syncs keep counting, because one hard batch moves a converged model under Adam as far as an early round did.
    """

    def __init__(self, factor: float | None) -> None:
        self.factor = factor
        # By fragment: the highest norm and largest value that a sync's members have had in common.
        self.accepted: dict[int, tuple[float, float]] = {}

    def outliers(self, fragment: int, movements: Mapping[int, Movement]) -> set[int]:
        scores = self._scores(fragment, movements)
        return {replica for replica, score in scores.items() if self.factor and score > self.factor}

    def _scores(self, fragment: int, movements: Mapping[int, Movement]) -> dict[int, float]:
        """How many times further than expected each replica has moved."""
        scores, floors = {}, (*self.accepted.get(fragment, (0.0, 0.0)), 1.0)
        for replica, own in movements.items() if len(movements) > 1 else ():
            others = [other for its, other in movements.items() if its != replica]
            # A slow site's partial round is taken for as long as this one's.
            scaled = [[size * max(1, own.steps / max(1, other.steps)) for size in other[:3]] for other in others]
            # The lower median, so that outliers don't vouch for each other.
            medians = map(statistics.median_low, zip(*scaled, strict=True))
            ratios = [
                size / expected for size, expected in zip(own, map(max, medians, floors), strict=False) if expected
            ]
            noise = max(1, _STEADY_STEPS / max(1, own.steps)) ** 0.5
            scores[replica] = max(ratios) / noise / (_FIRST_ROUND_ALLOWANCE if own.is_first_round else 1)
        # Each may exceed the rest in another respect, and then none is the odd one out.
        return {} if self.factor and scores and min(scores.values()) > self.factor else scores

    def accept(self, fragment: int, members: Iterable[Movement]) -> None:
        # Again the lower median, or a replica could raise the bar by staying just under it.
        sizes = [statistics.median_low(each) for each in zip(*(member[:2] for member in members), strict=True)]
        if sizes and all(map(math.isfinite, sizes)):
            norm, largest = map(max, sizes, self.accepted.get(fragment, sizes))
            self.accepted = self.accepted | {fragment: (norm, largest)}

    def restore(self, accepted: Mapping[int, tuple[float, float]]) -> None:
        self.accepted = dict(accepted)
