"""Lets a replica that has made fewer steps catch up with the others, which still need it for their syncs."""

from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import CATCH_UP, Flag, Header


class CatchUp:
    """Counts steps without training. This base class is for a replica whose own training loop has ended.

    The Trainer's subclass also follows Lightning's step count, and joins the saves that the others make meanwhile.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def run(self) -> None:
        """Catch up until all replicas are in this method and at the same step, or until the run stops."""
        loop = self._loop
        is_first_meeting = True
        while True:
            headers = loop.meet(CATCH_UP, flags=self._before_meeting(is_first_meeting))
            is_first_meeting = False
            # These ranks are waiting at a sync or a save, and will go on from there.
            elsewhere = [header for header in headers if header.occasion != CATCH_UP]
            goal = min(elsewhere, key=lambda header: header.step) if elsewhere else _furthest(headers)
            self._adopt_optimizer_steps(goal.optimizer_steps)
            while loop.steps < goal.step:
                if not self.step():
                    return
            if not elsewhere:
                return
            self._join_others(goal)

    def _before_meeting(self, is_first: bool) -> Flag:
        """Return the flags for the next meeting: `STOP` if this replica has ended, `SAVE` if it still has to save."""
        return Flag.STOP

    def _adopt_optimizer_steps(self, count: int) -> None:
        pass

    def step(self) -> bool:
        """Count one step, and return whether the run goes on."""
        self._loop.step()
        return True

    def _join_others(self, header: Header) -> None:
        """Join what other ranks are waiting to do. Called at their step, after any sync of that step."""


def _furthest(headers: list[Header]) -> Header:
    step = max(header.step for header in headers)
    return Header(CATCH_UP, step, optimizer_steps=max(header.optimizer_steps for header in headers))
