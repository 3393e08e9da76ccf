"""Tells which run a save belongs to.

A side folder's name is a sequence number, its run's id, and the token of the claim under which it was written.
So a .ckpt shows its run even without that folder.
"""

import re
import uuid
from collections.abc import Collection, Sequence

SIDE = re.compile(r"[0-9]{8}-(?:[0-9a-f]{12}-)?[0-9a-f]{8}")
# Format version 1 named no run, so all its saves in a folder count as one.
UNNAMED_RUN = ""


def run_of(side: str) -> str:
    _, *run, _ = side.split("-")
    return run[0] if run else UNNAMED_RUN


def sequence_of(side: str) -> int:
    return int(side[:8])


class Lineage:
    """The run that this job saves, and the runs that it descends from. Only the first rank's values are used."""

    def __init__(self) -> None:
        self.run = uuid.uuid4().hex[:12]
        self.ancestors: list[str] = []
        # The highest sequence number so far. It keeps rising when the run moves to another folder.
        self.sequence = 0

    def resume(self, side: str, ancestors: Sequence[str], is_same_run: bool) -> None:
        """Continue the run that saved `side`, or begin a run that descends from it."""
        self.sequence = max(self.sequence, sequence_of(side))
        if is_same_run and run_of(side) != UNNAMED_RUN:
            self.run = run_of(side)
            self.ancestors = list(ancestors)
        elif run_of(side) != self.run:
            self.ancestors = [*ancestors, run_of(side)]

    def owns(self, side: str) -> bool:
        run = run_of(side)
        return run in self.ancestors if run == UNNAMED_RUN else run == self.run

    def new_side(self, existing: Collection[str], token: str) -> str:
        self.sequence = 1 + max([self.sequence, *map(sequence_of, existing)])
        return f"{self.sequence:08d}-{self.run}-{token}"
