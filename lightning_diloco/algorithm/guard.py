"""Finds broken replicas whose weights are still finite.

Size alone can't tell, because a healthy replica with harder or newer data also moves far.
So a replica that has moved far is only a suspect. It is left out if its own steps and losses show a fault.
"""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

# In a round of fewer steps than this, a single hard batch can dominate the norm.
_STEADY_STEPS = 8
# The first round may move this many times further.
# A fresh inner optimizer takes larger steps, and there is no earlier round to compare with.
_FIRST_ROUND_ALLOWANCE = 3
# The number of losses that stand for the end of a round.
_RECENT = 3


class Step(NamedTuple):
    """One inner step. The sizes are measured on a sample of the weights, so only their ratios mean anything."""

    # NaN if the program has not reported a loss.
    loss: float
    # How far code other than an optimizer, and how far the optimizers have moved the weights.
    written: float
    stepped: float


class Movement(NamedTuple):
    """How far a fragment's local weights have moved since they were last set to `G`."""

    # The norm of `G - x` detects a small change to many weights. Its largest magnitude detects a large change to a few.
    norm: float = 0.0
    largest: float = 0.0
    # The largest change to a frozen parameter, in units of one plus that parameter's largest value.
    frozen: float = 0.0
    steps: int = 0
    is_first_round: bool = False
    # The largest change to a normalisation layer's running mean, in standard deviations.
    statistics: float = 0.0
    # An estimate of the norm of `G`.
    weights_norm: float = 0.0
    # The results of `shows_damage` and `lacks_progress`.
    shows_damage: bool = False
    lacks_progress: bool = True

    @staticmethod
    def combine(shares: Iterable["Movement"]) -> "Movement":
        """Combine the movements of disjoint shares of a fragment."""
        columns = zip(Movement._fields, zip(*shares, strict=True), strict=True)
        combined: list[Any] = [math.hypot(*column) if "norm" in name else max(column) for name, column in columns]
        return Movement(*combined)


def shows_damage(steps: Sequence[Step]) -> bool:
    """Return whether the weights were overwritten, or a large step has made the loss double for good.

    New data also raises the loss. But that rise follows an ordinary step, and the large steps come after it.
    """
    if max((step.written for step in steps), default=0) > sum(step.stepped for step in steps):
        return True
    scored = [step for step in steps if not math.isnan(step.loss)]
    if len(scored) <= _RECENT:
        return False
    first = scored[0].loss
    recent = [step.loss for step in scored[-_RECENT:]]
    rise = statistics.median(recent) - first
    # A loss that has come most of the way down again was one hard batch.
    has_recovered = 4 * rise < max(step.loss for step in scored) - first
    if min(recent) - first <= abs(first) or has_recovered:
        return False
    onset = next(index for index, step in enumerate(scored) if step.loss - first > rise / 2)
    return 2 * scored[onset - 1].stepped > max(step.stepped for step in scored)


def lacks_progress(steps: Sequence[Step]) -> bool:
    """Return whether the losses fail to justify a move that is about as large as the weights themselves."""
    losses = [step.loss for step in steps if not math.isnan(step.loss)]
    # No loss has been computed since the last step, so nothing justifies that step.
    if not losses or steps[-1].stepped > 2 * sum(step.stepped for step in steps[:-1]):
        return True
    has_leapt = max(losses) - losses[0] > 2 * abs(losses[0])
    return has_leapt and max(losses[-1], statistics.median(losses[-_RECENT:])) >= losses[0]


class OutlierGuard:
    """Suspects a replica that has moved `factor` times further than the others, and than anyone in earlier syncs.

    Both comparisons are needed: a warm-up raises all norms together, and a stalled replica makes all others look large.
    Old syncs are never forgotten, because under Adam one hard batch moves a converged model as far as an early round.
    """

    def __init__(self, factor: float | None) -> None:
        self.factor = factor
        # By fragment: the highest values so far of the members' median `norm` and median `largest`.
        self.accepted: dict[int, tuple[float, float]] = {}
        # By fragment and replica: its own highest accepted `norm` and `largest`, and its latest `statistics`.
        self.by_replica: dict[tuple[int, int], tuple[float, float, float]] = {}

    def outliers(self, fragment: int, movements: Mapping[int, Movement]) -> set[int]:
        if self.factor is None or len(movements) <= 1:
            return set()
        found = {replica for replica in movements if self._is_broken(fragment, replica, movements, self.factor)}
        # If every replica exceeds the others, each by a different measure, then none is an outlier.
        return found if len(found) < len(movements) else set()

    def _is_broken(self, fragment: int, replica: int, movements: Mapping[int, Movement], factor: float) -> bool:
        own = movements[replica]
        others = [other for other_replica, other in movements.items() if other_replica != replica]
        noise = max(1, _STEADY_STEPS / max(1, own.steps)) ** 0.5
        limit = factor * noise * (_FIRST_ROUND_ALLOWANCE if own.is_first_round else 1)

        def exceeds(measure: str, *earlier: float) -> bool:
            # Scale a slow site's movement up to the number of steps that this replica has made.
            scaled = [getattr(other, measure) * max(1, own.steps / max(1, other.steps)) for other in others]
            # Take the lower median, so that outliers can't make each other look normal.
            expected = max(statistics.median_low(scaled), *earlier)
            return expected > 0 and getattr(own, measure) > limit * expected

        run_norm, run_largest = self.accepted.get(fragment, (0.0, 0.0))
        # A replica's first statistics show where its data lies, which can be anywhere.
        own_norm, own_largest, own_statistics = self.by_replica.get((fragment, replica), (0.0, 0.0, math.inf))
        if exceeds("frozen", 1.0) or exceeds("statistics", own_statistics, 1.0):
            return True
        is_suspect = exceeds("norm", run_norm, own_norm) or exceeds("largest", run_largest, own_largest)
        is_huge = 2 * own.norm > own.weights_norm
        return is_suspect and (own.shows_damage or (is_huge and own.lacks_progress))

    def accept(self, fragment: int, members: Iterable[Movement]) -> None:
        """Add a sync's members to the history of the run."""
        # Take the lower median, so that one replica can't raise the threshold by staying just under it.
        columns = zip(*((member.norm, member.largest) for member in members), strict=True)
        sizes = [statistics.median_low(column) for column in columns]
        if sizes and all(map(math.isfinite, sizes)):
            norm, largest = map(max, sizes, self.accepted.get(fragment, sizes))
            self.accepted = self.accepted | {fragment: (norm, largest)}

    def remember(self, fragment: int, movements: Mapping[int, Movement], outliers: Collection[int]) -> None:
        """Add a sync to each replica's own history.

        An outlier's statistics count too: if they leap again after its restart, they come from its data.
        """
        for replica, own in movements.items():
            norm, largest, _ = self.by_replica.get((fragment, replica), (0.0, 0.0, 0.0))
            if replica not in outliers and math.isfinite(own.norm):
                norm = max(norm, own.norm)
                largest = max(largest, own.largest)
            self.by_replica = self.by_replica | {(fragment, replica): (norm, largest, own.statistics)}

    def restore(
        self,
        accepted: Mapping[int, tuple[float, float]],
        by_replica: Mapping[tuple[int, int], tuple[float, float, float]],
    ) -> None:
        self.accepted = dict(accepted)
        self.by_replica = dict(by_replica)
