"""Turns a Fabric script's ranks that are out of step into an error, or lets them catch up for a save."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from typing_extensions import override

from lightning_diloco.comm.checksums import checksum
from lightning_diloco.comm.context import Context
from lightning_diloco.engine.catch_up import CatchUp
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import Flag, OutOfStepError

ON_UNEVEN = "Call `optimizer.step()` equally often on every rank, with zeroed gradients where you would skip it."


def meet_in_replica(occasion: str, replica: Context) -> None:
    """Raise unless all ranks of the replica have come for the same `occasion`."""
    if replica.size == 1:
        return
    own = checksum(occasion)
    extremes = torch.tensor([own, -own], device="cpu")
    replica.all_reduce(extremes, "max").wait()
    if extremes.sum():
        occasions = zip(replica.ranks, replica.gather_objects(occasion), strict=True)
        report = "; ".join(f"rank {rank} reached {reached}" for rank, reached in occasions)
        raise OutOfStepError(
            f"A replica's ranks are out of step: {report}. "
            "They must take the same steps and enter `global_weights()` together. Evaluate under `torch.no_grad()`."
        )


@contextmanager
def explaining_mismatch() -> Iterator[None]:
    """Reword an `OutOfStepError` from a meeting of all ranks, so that its advice fits Fabric."""
    try:
        yield
    except OutOfStepError as error:
        # Keep only the first sentence. The rest is advice for Trainer users.
        raise OutOfStepError(
            f"{str(error).partition('. ')[0]}. Make the same calls to Fabric on every rank. {ON_UNEVEN} "
            "Loops of different lengths must end in `fabric.strategy.finish()`."
        ) from None


class CatchUpToSave(CatchUp):
    """Joins the syncs that other replicas are waiting at, until they come to save too.

    A signal finds the replicas at different steps. If the others don't come within two rounds, the save was a mistake.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._last_step = loop.steps + 2 * loop.settings.sync_every

    @override
    def _before_meeting(self, is_first: bool) -> Flag:
        return Flag.STOP | Flag.BEFORE_SAVE

    @override
    def step(self) -> bool:
        return self._loop.steps < self._last_step and super().step()
