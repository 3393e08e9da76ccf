"""Decides which replicas count in a sync. Both transports call it with what the replicas have reported."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from lightning_diloco.algorithm.guard import Movement, OutlierGuard


class DivergedError(RuntimeError):
    """No replica has finite weights."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self._step = step

    def __str__(self) -> str:
        return (
            f"The weights of every replica are NaN or infinite at step {self._step}. Lower the learning rate or clip "
            "the gradients, and start again from the last checkpoint."
        )


class Members(NamedTuple):
    """The replicas whose pseudo-gradients count, and those that the guard has left out."""

    replicas: list[int]
    outliers: list[int]


def choose_members(
    guard: OutlierGuard,
    fragment: int,
    step: int,
    movements: Mapping[int, Movement | None],
    diverged: Collection[int],
    attending: int,
) -> Members:
    """Choose the members among the replicas in `movements`, all of which have finite weights.

    A movement of None was not measured. Raise `DivergedError` if all `attending` replicas are in `diverged`.
    """
    if len(diverged) == attending:
        raise DivergedError(step)
    measured = {replica: movement for replica, movement in movements.items() if movement is not None}
    outliers = sorted(guard.outliers(fragment, measured))
    guard.accept(fragment, [movement for replica, movement in measured.items() if replica not in outliers])
    guard.remember(fragment, measured, outliers)
    return Members([replica for replica in movements if replica not in outliers], outliers)
