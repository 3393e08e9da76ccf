"""Collects what `check` finds, and prints each finding as it comes."""

from dataclasses import dataclass
from typing import IO, Any, NamedTuple


class Speed(NamedTuple):
    """What `plan` needs to know of a link."""

    bytes_per_second: float
    round_trip_seconds: float


@dataclass
class Finding:
    name: str
    ok: bool
    # What was measured, or what failed and its remedy.
    detail: str


class Findings:
    def __init__(self, output: IO[str], shows_progress: bool) -> None:
        self._output = output
        self._shows_progress = shows_progress
        self.all: list[Finding] = []
        self.figures: dict[str, Any] = {}
        self.is_cut_off = False

    @property
    def problems(self) -> list[str]:
        return [f"{finding.name}: {finding.detail}" for finding in self.all if not finding.ok]

    def add(self, name: str, detail: str = "", ok: bool = True) -> None:
        self.all.append(Finding(name, ok, detail))
        if self._shows_progress or self.is_cut_off:
            print(f"{'ok' if ok else 'FAILED':<8}{name}{f': {detail}' * bool(detail)}", file=self._output, flush=True)
