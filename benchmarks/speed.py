"""Training speed on a capped link, as a share of the speed without any sync.

A shared machine's speed drifts by more than the effects measured here. So each window of steps also measures the
machine, by the CPU time of the forward pass, which is the same work under every method.
"""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import lightning as L
import torch.distributed as dist

from benchmarks import report
from benchmarks.methods import AUTO, METHODS, NO_SYNC, SYNC_EVERY, fit, options_of, stop_after_this_step, warmup_steps
from benchmarks.probes import bytes_of, largest
from examples.transformer import Transformer
from tests import ranks
from tests.rigs.network import Link
from tests.rigs.tunnel import far_hosts

MODEL = {"width": 256, "depth": 4}  # 3.2M parameters
BATCH_SIZE, MOST_STEPS, UNCAPPED_MBIT = 5, 10_000, 100_000
# Seconds, forward CPU seconds and bytes a replica, all for one step.
Window = list[float]


class Meter(L.Callback):
    """Before each window, sets the link's speed and reads the clocks and the link's counter."""

    def __init__(self, link: Link, method: str, rates: Sequence[int]) -> None:
        self._link, self._method, self._rates, self._mbit = link, method, rates, 0
        self.options: dict[str, Any] = {}
        self._forward_seconds = 0.0
        self.readings: list[tuple[float, float, float]] = []

    def lengths(self) -> list[int]:
        """In steps. Tuning may change that of a round."""
        sync_every = self.options.get("sync_every", SYNC_EVERY)
        return [min(15, max(2, mbit // 25)) if self._method == "ddp" else sync_every for mbit in self._rates]

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.options, lengths, window = options_of(trainer), self.lengths(), len(self.readings)
        warmup = warmup_steps(trainer) if self.options else 3 if self._method in ("ddp", NO_SYNC) else lengths[0]
        if trainer.global_step == warmup + sum(lengths[:window]):
            self.readings.append((time.perf_counter(), self._forward_seconds, self._link.sent_bytes() / 2))
            self.shape([*self._rates, UNCAPPED_MBIT][window])
            if window == len(lengths):
                stop_after_this_step(trainer)
        self._forward_seconds -= time.thread_time()

    def shape(self, mbit: int) -> None:
        if mbit != self._mbit and dist.get_rank() == 0:
            self._link.shape(mbit)
        self._mbit = mbit

    def on_before_backward(self, *_: Any) -> None:
        self._forward_seconds += time.thread_time()


def time_windows(
    link: Link, address: str, method: str, rates: Sequence[int], batch_size: int, model: dict[str, int]
) -> tuple[list[Window], dict[str, Any]]:
    """A round at each of `rates`, and the options that this package ran with."""
    meter = Meter(link, method, rates)
    meter.shape(rates[0] if method == AUTO else UNCAPPED_MBIT)  # the warm-up runs uncapped, unless it tunes
    dist.barrier()
    limits = {"max_steps": MOST_STEPS, "limit_val_batches": 0}
    fit(method, [meter], address=address, model_options=model, data_options={"batch_size": batch_size}, **limits)
    windows = [
        [largest(end - start) / steps for start, end in zip(*readings, strict=True)]
        for readings, steps in zip(pairwise(meter.readings), meter.lengths(), strict=True)
    ]
    return windows, meter.options


def measure(
    link: Link, plan: Sequence[tuple[str, Sequence[int]]], batch_size: int, model: dict[str, int]
) -> list[tuple[list[Window], dict[str, Any]]]:
    address = link.enter().address
    ranks.join_process_group(timeout=900)
    return [time_windows(link, address, method, rates, batch_size, model) for method, rates in plan]


def compare(
    rounds: Mapping[str, int], rates: Sequence[int], round_trip_ms: int, batch_size: int, model: dict[str, int] = MODEL
) -> list[dict[str, Any]]:
    """A row for each method and rate. `rounds` says how many to measure of each method."""
    # Tuning happens once a fit.
    plan = [
        (method, [mbit for mbit in its for _ in range(count)])
        for method, count in rounds.items()
        for its in ([[mbit] for mbit in rates] if method == AUTO else [rates])
    ]
    plan = [baseline := (NO_SYNC, [UNCAPPED_MBIT] * max(rounds.values())), *plan, baseline]
    with far_hosts(UNCAPPED_MBIT, round_trip_ms) as link:
        before, *measured, after = ranks.run(measure, 2, link, plan, batch_size, model, nodes=2, timeout=3600)[0]
    unsynced = [*before[0], *after[0]]
    step_per_forward = statistics.median(wall / forward for wall, forward, _ in unsynced)
    report.show("milliseconds a step without sync", 1000 * statistics.median(wall for wall, _, _ in unsynced))
    job = {"model_bytes": bytes_of(Transformer(**model)), "batch_size": batch_size, "round_trip_ms": round_trip_ms}
    return [
        {"method": method, "settings": options, **job} | _figures(mbit, its, windows, step_per_forward)
        for (method, its), (windows, options) in zip(plan[1:-1], measured, strict=True)
        for mbit in dict.fromkeys(its)
    ]


def _figures(mbit: int, rates: Sequence[int], windows: list[Window], step_per_forward: float) -> dict[str, Any]:
    chosen = [window for rate, window in zip(rates, windows, strict=True) if rate == mbit]
    seconds, forward_seconds, sent = map(statistics.median, zip(*chosen, strict=True))
    shares = [step_per_forward * forward / wall for wall, forward, _ in chosen]
    return {
        "mbit": mbit,
        "share": statistics.median(shares),
        "no_sync_step_seconds": step_per_forward * forward_seconds,
        "step_seconds": seconds,
        "sent_bytes_per_step": round(sent),
        "share_of_each_round": shares,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, nargs="+", default=[1000, 100, 20], help="where to compare the methods")
    parser.add_argument("--round-trip-ms", type=int, nargs="+", default=[0, 100])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rounds", type=int, default=3, help="at each link speed")
    parser.add_argument("--auto-rounds", type=int, default=15, help=f"the same for {AUTO}")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="choose it for steps of about 100 ms")
    options = parser.parse_args()
    rounds = {method: options.auto_rounds if method == AUTO else options.rounds for method in options.methods}
    for delay in options.round_trip_ms:
        rows = compare(rounds, options.mbit, delay, options.batch_size)
        for row in rows:
            label = f"{row['method']} at {row['mbit']} Mbit/s and {delay} ms: percent of that speed"
            report.show(label, 100 * row["share"], at_least=95 if row["method"] == AUTO else None)
        for method in rounds:
            report.save(f"speed_{method}_{delay}ms", {"rows": [row for row in rows if row["method"] == method]})


if __name__ == "__main__":
    main()
