"""Computes each round's metrics, and a summary of where the run's time went."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from lightning_diloco.algorithm.rule import Ending
from lightning_diloco.comm.world import warn_on_first_rank
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.transport import SyncReport
from lightning_diloco.names import counted, format_seconds

# The summary gives advice about any cause that wastes more than this share of the time.
_NOTABLE = 0.1
# Below this size, a sync fits into a connection's first window, so compression saves no time.
_FEW_BYTES = 100_000
# A replica that is left out of this many syncs has a lasting fault.
_OFTEN = 3
_PASSED_ON = (
    "round",
    "round_seconds",
    "sync_seconds",
    "wait_seconds",
    "save_seconds",
    "bytes_sent",
    "drift",
    "pseudo_gradient_norm",
)


class RoundMetrics:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._first_step = loop.steps
        self._syncs: list[SyncReport] = []
        self._rounds = 0
        self._sync_count = 0
        # By replica: the number of syncs that it was left out of.
        self._left_out: Counter[int] = Counter()
        self._sums = defaultdict[str, float](float)
        # For each round: the mean duration of a step, by replica.
        self._step_seconds: list[dict[int, float]] = []
        self.start_clocks()

    def start_clocks(self) -> None:
        self._run_start = self._round_start = self._clocks()

    def add(self, syncs: Sequence[SyncReport]) -> list[dict[str, float]]:
        """Record these syncs, and return the metrics of the rounds that they end."""
        rounds = []
        for sync, following in zip_longest(syncs, syncs[1:]):
            self._syncs.append(sync)
            self._sync_count += 1
            self._left_out.update(sync.diverged + sync.outliers)
            # The syncs that close the run all start at its last step, and make one round.
            is_last = following is None or following.step != sync.step
            if not is_last:
                continue
            # Syncs that only undo the momentum follow a round that has already ended.
            if all(report.ending is Ending.UNDO_MOMENTUM for report in self._syncs):
                self._sums["bytes_sent"] += sum(report.bytes_sent for report in self._syncs)
                self._syncs = []
            elif self._is_round_whole() or (self._loop.finished and following is None):
                rounds.append(self._end_round())
        return rounds

    def _is_round_whole(self) -> bool:
        schedule = self._loop.schedule
        return any(
            sync.fragment == schedule.last_fragment and not schedule.is_inside_opening_round(sync.step)
            for sync in self._syncs
        )

    def _end_round(self) -> dict[str, float]:
        syncs = self._syncs
        self._syncs = []
        elapsed, blocked, saving = self._since(self._round_start)
        self._round_start = self._clocks()
        metrics = {
            "round": self._loop.schedule.round_of(syncs[-1].step),
            "round_seconds": elapsed,
            "sync_seconds": blocked,
            "save_seconds": saving,
            "bytes_sent": sum(sync.bytes_sent for sync in syncs),
            "compute_share": max(0.0, 1 - (blocked + saving) / elapsed),
            "pseudo_gradient_norm": math.sqrt(sum(sync.norm_squared for sync in syncs)),
            "drift": math.sqrt(sum(sync.drift_squared for sync in syncs)),
            "left_out": len({replica for sync in syncs for replica in sync.diverged + sync.outliers}),
        }
        if count := sum(sync.loss_count for sync in syncs):
            metrics["train_loss"] = sum(sync.loss_sum for sync in syncs) / count
        metrics |= _shares(syncs) | self._timing(syncs)
        self._rounds += 1
        for name in ("bytes_sent", "wait_seconds", "transfer_seconds"):
            self._sums[name] += metrics.get(name, 0)
        self._loop.counters.figures |= {name: metrics[name] for name in _PASSED_ON if name in metrics}
        return {f"diloco/{name}": float(value) for name, value in metrics.items()}

    def _timing(self, syncs: Sequence[SyncReport]) -> dict[str, float]:
        """Return a round's timing metrics. A sync that was restored from a checkpoint has no timing."""
        timings = [sync.timing for sync in syncs if sync.timing]
        if not timings:
            return {}
        transfer = sum(timing.transfer for timing in timings)
        steps = _means(timing.steps for timing in timings)
        self._step_seconds.append(steps)
        carried = sum(sync.timing.bytes_carried or sync.bytes_sent for sync in syncs if sync.timing)
        return {
            "transfer_seconds": transfer,
            "wait_seconds": sum(timing.wait for timing in timings),
            "bandwidth_mbit": 8e-6 * carried / max(transfer, 1e-9),
            **{f"step_seconds_{replica}": seconds for replica, seconds in steps.items()},
        }

    def summary(self) -> str:
        """Return the line that ends a run's log. Collective at a site."""
        loop = self._loop
        elapsed, blocked, saving = self._since(self._run_start)
        steps = loop.steps - self._first_step
        sentences = [
            f"{counted(self._rounds, 'round')}, {counted(steps, 'step')}, "
            f"{max(0.0, 1 - (blocked + saving) / elapsed):.0%} of {format_seconds(elapsed)} spent computing."
        ]
        for replica, count in sorted(self._left_out.items()):
            sentences.append(f"Replica {replica} was left out of {count} of {self._sync_count} syncs.")
        sentences += loop.transport.describe_traffic(steps, self._sums["bytes_sent"])
        # Training is also blocked by waits at validations and saves.
        link_seconds = min(blocked - loop.tuning_seconds - self._sums["wait_seconds"], self._sums["transfer_seconds"])
        return "DiLoCo: " + " ".join(
            sentences + self._slow_replica_advice() + self._link_advice(link_seconds / elapsed)
        )

    def seconds_for(self, steps: int) -> float | None:
        """Estimate how long so many more steps take, or return None before the first."""
        made = self._loop.steps - self._first_step
        return self._since(self._run_start)[0] * steps / made if made else None

    def warn_of_lasting_faults(self) -> None:
        """Warn of each replica that was left out again and again. Call this when the run ends."""
        for replica, count in sorted(self._left_out.items()):
            if count >= _OFTEN:
                warn_on_first_rank(
                    f"THIS RUN WAS NOT HEALTHY: replica {replica} was excluded from {count} of {self._sync_count} "
                    "syncs, so the model has not learned that part of its data. Check that replica's data, learning "
                    "rate and hardware."
                )

    def _slow_replica_advice(self) -> list[str]:
        """Return advice about a slow replica. Sites get none: a slow site only contributes less, and delays nobody."""
        means = _means(self._step_seconds)
        if not means or self._loop.transport.is_site or min(means.values()) >= (1 - _NOTABLE) * max(means.values()):
            return []
        slowest = max(means, key=means.__getitem__)
        fastest = min(means, key=means.__getitem__)
        return [
            f"Replica {slowest} is the slowest, at {1000 * means[slowest]:,.0f} ms a step. Replica {fastest} took "
            f"{1000 * means[fastest]:,.0f} ms, and waited for {1 - means[fastest] / means[slowest]:.0%} of its time. "
            "Check the slow replica's hardware and data loading, or run the replicas as sites with "
            "`StoreExchange`."
        ]

    def _link_advice(self, share: float) -> list[str]:
        settings = self._loop.settings
        if share <= _NOTABLE:
            return []
        remedies = [f"raise `sync_every` from {settings.sync_every}"]
        if settings.compression != "int4" and self._sums["bytes_sent"] > _FEW_BYTES * self._rounds:
            remedies.append('set `compression="int4"`')
        if settings.sync_every > settings.overlap_steps + 1:
            remedies.append("hide the exchange behind training with more `fragments` and `overlap_steps`")
        return [f"Transfers took {share:.0%} of the time. To cut that, {', or '.join(remedies)}."]

    def _clocks(self) -> list[float]:
        return [time.perf_counter(), self._loop.blocking.seconds, self._loop.blocking.save_seconds]

    def _since(self, start: list[float]) -> list[float]:
        """Return the seconds that have passed: in all, blocked by other replicas, and in saves."""
        return [now - then for now, then in zip(self._clocks(), start, strict=True)]


def _shares(syncs: Iterable[SyncReport]) -> dict[str, float]:
    accepted: dict[int, float] = {}
    for sync in syncs:
        accepted |= {replica: accepted.get(replica, 0) + share * sync.samples for replica, share in sync.shares.items()}
    shares = {f"share_{replica}": count / (sum(accepted.values()) or 1) for replica, count in accepted.items()}
    return {"members": sum(map(bool, accepted.values())), **shares} if accepted else {}


def _means(rows: Iterable[Mapping[int, float]]) -> dict[int, float]:
    columns = defaultdict(list)
    for row in rows:
        for replica, value in row.items():
            columns[replica].append(value)
    return {replica: statistics.fmean(values) for replica, values in columns.items()}
