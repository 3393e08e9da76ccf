"""Warns about replicas that were left out of a sync, and resets their inner optimizers."""

import warnings
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.engine.transport import SyncReport


class LeftOutHandler:
    def __init__(self, optimizers: Sequence[Optimizer], settings: Settings) -> None:
        self._optimizers = optimizers
        self._schedule = settings.schedule
        self._factor = settings.outlier_factor
        # The step of the last sync that this replica was left out of.
        self.left_out_at: int | None = None

    def announce(self, sync: SyncReport, replica: int) -> bool:
        """Warn about the replicas that were left out, and return whether `replica` is among them."""
        when = f"in round {self._schedule.round_of(sync.step)} and was left out of the mean"
        if sync.diverged:
            warnings.warn(
                f"Replica {', '.join(map(str, sync.diverged))} had NaN or infinite weights {when}. It restarts from "
                "the global weights with a fresh inner optimizer.",
                stacklevel=1,
            )
        if sync.outliers:
            warnings.warn(
                f"Replica {', '.join(map(str, sync.outliers))} moved over {self._factor:g} times further than the "
                f"others and than in earlier rounds {when}. Nothing shows that it was learning, so it restarts from "
                "the global weights. Check its data, learning rate and hardware. If it is sound, raise "
                "`outlier_factor` or set it to None.",
                stacklevel=1,
            )
        return replica in sync.diverged + sync.outliers

    def reset_optimizers(self, sync: SyncReport, replica: int) -> None:
        # Don't reset an outlier twice in a row. A fresh optimizer takes large steps, so a healthy replica would be
        # left out again after every reset.
        is_fresh = self.left_out_at is not None and sync.step - self.left_out_at <= self._schedule.sync_every
        self.left_out_at = sync.step
        if is_fresh and replica not in sync.diverged:
            return
        for optimizer in self._optimizers:
            optimizer.zero_grad()
            if isinstance(optimizer, torch.optim.Adagrad):  # Adagrad builds its state only in its constructor
                for values in optimizer.state.values():
                    values["step"].zero_()
                    values["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
            else:
                optimizer.state.clear()

    def restore(self, left_out_at: int | None) -> None:
        self.left_out_at = left_out_at
