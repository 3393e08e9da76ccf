"""Runs a `Loop` from a user's own training loop."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_diloco.engine.catch_up import CatchUp
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.metrics import RoundMetrics
from lightning_diloco.names import listed


class ManualLoop:
    """Wraps a `Loop` for Fabric and `OuterLoop`. The constructor joins the run, so restore the loop's state first.

    `on_uneven` is the advice in the warning that replicas have made different numbers of steps.
    """

    def __init__(self, loop: Loop, on_uneven: str) -> None:
        self.loop = loop
        self._on_uneven = on_uneven
        try:
            loop.join({})
        except BaseException:
            loop.close()
            raise
        loop.take_results()
        # The metrics of the latest round, under the names that a Trainer logs.
        self.metrics: dict[str, float] = {}
        self.rounds = RoundMetrics(loop)

    @property
    def shows_global_weights(self) -> bool:
        return self.loop.swap.parked_local is not None

    def require_local_weights(self, caller: str) -> None:
        if self.shows_global_weights:
            raise RuntimeError(f"`{caller}` was called inside `global_weights()`. Call it outside that block.")

    def step(self, count: int = 1) -> bool:
        """Count inner steps, and return whether the global weights moved."""
        self.loop.step(count)
        return self._take_syncs()

    def sync_for_data(self) -> None:
        self.loop.sync_for_data()
        self._take_syncs()

    def _take_syncs(self) -> bool:
        syncs = [result.sync for result in self.loop.take_results() if result.sync]
        if rounds := self.rounds.add(syncs):
            self.metrics = rounds[-1]
        return bool(syncs)

    def finish(self) -> None:
        self.require_local_weights("finish")
        self._catch_up()
        self.loop.finish()
        self._take_syncs()
        self.rounds.warn_of_lasting_faults()
        self.loop.transport.close()

    def _catch_up(self) -> None:
        """Join the other replicas' remaining syncs, if this replica has made fewer steps."""
        loop = self.loop
        before = self.loop.steps
        if not loop.finished:
            CatchUp(loop).run()
        if loop.steps > before:
            warnings.warn(
                f"Replica {loop.transport.replica} finished after {before} steps, and another after {loop.steps}. "
                f"It joined the remaining syncs without training. {self._on_uneven}",
                stacklevel=4,
            )

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        with self.loop.global_weights(survives_errors=True):
            yield
            if written := self.loop.swap.written():
                warnings.warn(
                    f"What was written to {listed(written)} inside `global_weights()` is undone. Write after it.",
                    stacklevel=3,
                )
