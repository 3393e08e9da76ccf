"""The runs of a quality benchmark. Each is saved as it ends, so a benchmark that was stopped continues where it was."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks import report

Run = dict[str, Any]


class Runs:
    """The runs in one file of results. A run holds its settings and what was measured."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._runs: list[Run] = [run for saved in report.load(name) for run in saved["runs"]]

    def matching(self, **settings: Any) -> list[Run]:
        return [run for run in self._runs if settings.items() <= run.items()]

    def missing(self, planned: Iterable[Run]) -> list[Run]:
        return [settings for settings in planned if not self.matching(**settings)]

    def add(self, settings: Iterable[Run], results: Iterable[Run]) -> None:
        for run, result in zip(settings, results, strict=True):
            self._runs.append(run | result)
            print(self._runs[-1], flush=True)
        report.save(self._name, {"runs": self._runs})

    def mean(self, figure: str, **settings: Any) -> float:
        """The mean of a figure over the matching runs, which usually differ only in their seed."""
        return statistics.fmean(run[figure] for run in self.matching(**settings))


def percent_above(loss: float, reference: float) -> float:
    return 100 * (loss / reference - 1)
