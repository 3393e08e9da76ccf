"""What a run tells its user: the layout, each round's metrics, and a summary."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_diloco.outer.engine import Engine
from lightning_diloco.outer.exchange import Sync
from lightning_diloco.outer.store.engine import StoreEngine, StoreSync


def batch_size(batch: Any) -> int | None:
    try:
        return extract_batch_size(batch)
    except MisconfigurationException:
        return None


def _shares(samples: list[int]) -> list[float]:
    return [count / (sum(samples) or 1) for count in samples]


class Report:
    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self._first_step, self._rounds, self._bytes_sent = engine.steps, 0, 0.0
        self._syncs: list[Sync] = []
        self._run_start = self._round_start = self._clocks()

    def print_layout(self, batch: Any) -> None:
        engine, topology, samples = self._engine, self._engine.groups.topology, batch_size(batch)
        per_step = topology.data_size * self._trainer.accumulate_grad_batches
        options = ", ".join(f"{name}={value}" for name, value in engine.settings.summary().items())
        replicas = f"{engine.num_replicas} replicas of"
        if isinstance(engine, StoreEngine):
            replicas = f"joined at step {engine.steps} as replica {engine.replica} of {engine.num_replicas}, with"
        rank_zero_info(
            f"DiLoCo: {replicas} {topology.ranks_per_replica} ranks (pipeline {topology.stages} "
            f"x data {topology.data_size} x tensor {topology.tensor_size}), batch per replica "
            f"{f'{samples * per_step} samples' if samples else f'{per_step} loader batches'}\nDiLoCo: {options}"
        )
        # Waiting for the slowest loader's first batch is no fault of the link.
        self._run_start = self._round_start = self._clocks()

    def add(self, syncs: list[Sync]) -> None:
        for sync in syncs:
            self._syncs.append(sync)
            if sync.fragment == self._engine.settings.fragments - 1 or (self._engine.finished and sync is syncs[-1]):
                self._log_round()

    def _log_round(self) -> None:
        syncs, self._syncs = self._syncs, []
        elapsed, blocked = self._since(self._round_start)
        self._round_start = self._clocks()
        metrics = {
            "round": self._engine.round(syncs[-1].step),
            "sync_seconds": blocked,
            "bytes_sent": sum(sync.bytes_sent for sync in syncs),
            "compute_share": max(0.0, 1 - blocked / elapsed),
            "pseudo_gradient_norm": math.sqrt(sum(sync.norm_squared for sync in syncs)),
            "drift": math.sqrt(sum(sync.drift_squared for sync in syncs)),
        }
        if count := sum(sync.loss_count for sync in syncs):
            metrics["train_loss"] = sum(sync.loss_sum for sync in syncs) / count
        if stored := [sync for sync in syncs if isinstance(sync, StoreSync)]:
            accepted = [sum(sync.samples.get(r, 0) for sync in stored) for r in range(self._engine.num_replicas)]
            metrics["members"] = sum(map(bool, accepted))
            metrics |= {f"share_{replica}": share for replica, share in enumerate(_shares(accepted))}
        self._rounds += 1
        self._bytes_sent += metrics["bytes_sent"]
        metrics = {f"diloco/{name}": float(value) for name, value in metrics.items()}
        self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=self._trainer.global_step)

    def print_summary(self) -> None:
        engine, settings, replicas = self._engine, self._engine.settings, self._engine.num_replicas
        elapsed, blocked = self._since(self._run_start)
        steps = engine.steps - self._first_step
        lines = [
            f"{self._rounds} rounds, {steps} steps, {1 - blocked / elapsed:.0%} of {elapsed:.1f} s spent computing."
        ]
        if isinstance(engine, StoreEngine):
            shares = (f"replica {r} {share:.0%}" for r, share in enumerate(_shares(engine.manifest.totals)))
            lines.append(f"Shares of the samples that the run accepted: {', '.join(shares)}.")
            lines.append(f"This site uploaded {self._bytes_sent / 1e6:,.1f} MB of pseudo-gradients.")
        elif replicas > 1 and self._bytes_sent:
            ddp_bytes = steps * engine.weights.trainable_bytes * 2 * (replicas - 1) / replicas
            lines.append(
                f"Each replica sent {self._bytes_sent / 1e6:,.1f} MB, where DDP would have sent "
                f"{ddp_bytes / 1e6:,.1f} MB: {ddp_bytes / self._bytes_sent:.0f}x less traffic."
            )
        if blocked > elapsed / 10:
            remedies = [f"raise `sync_every` from {settings.sync_every}"]
            if settings.compression != "int4":
                remedies.append('set `compression="int4"`')
            if settings.sync_every > settings.overlap_steps + 1:
                remedies.append("hide the exchange behind training with more `fragments` and `overlap_steps`")
            lines.append(
                f"The link, with waiting for slower replicas, took {blocked / elapsed:.0%} of the time. "
                f"To cut that, {', or '.join(remedies)}."
            )
        rank_zero_info("\n".join(f"DiLoCo: {line}" for line in lines))

    def _clocks(self) -> tuple[float, float]:
        return time.perf_counter(), self._engine.seconds_blocked

    def _since(self, start: tuple[float, float]) -> tuple[float, float]:
        now, blocked = self._clocks()
        return now - start[0], blocked - start[1]
