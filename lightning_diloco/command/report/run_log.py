"""What a report knows of one run, whichever kind of log it came from."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

# The name under which a reader passes on the seconds since its log began.
CLOCK = "\0clock"
PARTS_OF_A_ROUND = ("computing", "transfer", "waiting", "saving")
_VALIDATION = re.compile(r"(?<![a-z])(e?val|valid|validation|dev)(?![a-z])", re.IGNORECASE)


class Series(NamedTuple):
    """A metric's values, in the order of their steps. A step has one value."""

    steps: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(steps: list[float], values: list[float]) -> "Series":
        """Sort the points. Of those at one step, the last counts."""
        unique_steps, positions = np.unique(np.array(steps[::-1], dtype=float), return_index=True)
        return Series(unique_steps, np.array(values[::-1], dtype=float)[positions])

    def finite(self) -> "Series":
        is_finite = np.isfinite(self.values)
        return Series(self.steps[is_finite], self.values[is_finite])

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Return the values at these steps, and 0 where there is none."""
        known = self.finite()
        found = np.zeros(len(steps))
        _, own, wanted = np.intersect1d(known.steps, steps, assume_unique=True, return_indices=True)
        found[wanted] = known.values[own]
        return found


EMPTY = Series(np.empty(0), np.empty(0))
Metrics = dict[str, Series]


def first_step(metrics: Metrics) -> float:
    return min((series.steps[0] for series in metrics.values() if len(series.steps)), default=0.0)


def continued(earlier: Metrics, later: Metrics) -> Metrics:
    """Join the logs of a run and of its resume, which replaces the steps that were made again."""
    start = first_step(later)
    joined = {}
    for name in earlier.keys() | later.keys():
        old, new = earlier.get(name, EMPTY), later.get(name, EMPTY)
        # Each metric has its own start, because Lightning logs a validation one step before the round that precedes it.
        is_kept = old.steps < (new.steps[0] if len(new.steps) else start)
        offset = old.values[is_kept].max(initial=0) if name == CLOCK else 0
        joined[name] = Series(
            np.append(old.steps[is_kept], new.steps), np.append(old.values[is_kept], new.values + offset)
        )
    return joined


@dataclass
class RunLog:
    name: str
    metrics: Metrics
    # What a bucket says of its run, such as "running".
    state: str = ""

    def own(self, name: str) -> Series:
        """Return one of DiLoCo's metrics. It is empty if the log lacks it."""
        return self.metrics.get(f"diloco/{name}", EMPTY)

    def by_replica(self, name: str) -> dict[int, Series]:
        matches = (re.fullmatch(rf"diloco/{name}_([0-9]{{1,6}})", key) for key in self.metrics)
        return dict(sorted((int(match[1]), self.metrics[match[0]]) for match in matches if match))

    @property
    def is_diloco(self) -> bool:
        return any(name.startswith("diloco/") for name in self.metrics)

    @property
    def last_step(self) -> int:
        return int(max((series.steps[-1] for series in self.metrics.values() if len(series.steps)), default=0))

    def loss_name(self, of_validation: bool) -> str | None:
        """Return the name of the metric that looks most like the training or the validation loss."""
        names = [name for name in self.metrics if "loss" in name.lower() and "test" not in name.lower()]
        names = [name for name in names if bool(_VALIDATION.search(name)) == of_validation]
        return min(
            names, key=lambda name: (not name.startswith("diloco/"), "epoch" in name, len(name), name), default=None
        )

    def loss(self, of_validation: bool) -> Series:
        return self.metrics.get(self.loss_name(of_validation) or "", EMPTY)

    @cached_property
    def round_seconds(self) -> Series:
        if len((logged := self.own("round_seconds").finite()).steps):
            return logged
        # Release 0.2.0 and earlier logged only the blocked seconds and their share.
        blocked = self.own("sync_seconds").finite()
        share = self.own("compute_share").at(blocked.steps)
        is_known = (share > 0) & (share < 1)
        return Series(blocked.steps[is_known], blocked.values[is_known] / (1 - share[is_known]))

    @cached_property
    def parts(self) -> dict[str, np.ndarray]:
        """Split each of `round_seconds` into `PARTS_OF_A_ROUND`. It is empty if the log doesn't allow that."""
        steps, total = self.round_seconds
        if not total.sum() > 0 or not len(self.own("sync_seconds").finite().steps):
            return {}
        blocked = np.clip(self.own("sync_seconds").at(steps), 0, total)
        waiting = np.clip(self.own("wait_seconds").at(steps), 0, blocked)
        saving = np.clip(self.own("save_seconds").at(steps), 0, total - blocked)
        return dict(zip(PARTS_OF_A_ROUND, (total - blocked - saving, blocked - waiting, waiting, saving), strict=True))

    def seconds_at(self, steps: np.ndarray) -> np.ndarray | None:
        """Return the training time until these steps, or None if the log has no times."""
        rounds = self.round_seconds
        clock = Series(rounds.steps, rounds.values.cumsum()) if len(rounds.steps) else self.metrics.get(CLOCK, EMPTY)
        return np.interp(steps, clock.steps, clock.values) if len(clock.steps) else None
