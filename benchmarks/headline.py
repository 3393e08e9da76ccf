"""The speed of `diloco_auto` on the slowest link by the wall clock alone, as a share of the speed without sync.

One run takes turns between a round with syncs and a round without, so that the machine's drift hits both alike.
"""

import argparse
import statistics
import time
from itertools import pairwise, product
from typing import Any

import lightning as L
import torch.distributed as dist

from benchmarks import report
from benchmarks.methods import AUTO, fit, options_of, stop_after_this_step, warmup_steps
from benchmarks.probes import bytes_of
from benchmarks.speed import BATCH_SIZE, MODEL, MOST_STEPS
from examples.transformer import Transformer
from tests import ranks
from tests.rigs.network import Link
from tests.rigs.tunnel import far_hosts


class Switch(L.Callback):
    """Reads the clock and the link's counter at each window's start, and stops the outer loop in every second one."""

    def __init__(self, link: Link, pairs: int) -> None:
        self._link, self._pairs = link, pairs
        self.options: dict[str, Any] = {}
        self.readings: list[tuple[float, float]] = []

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self.options = options = options_of(trainer)
        window, offset = divmod(trainer.global_step - warmup_steps(trainer), options["sync_every"])
        if window >= 0 and offset == 0:
            dist.barrier()
            self.readings.append((time.perf_counter(), self._link.sent_bytes() / 2))
            if window % 2:
                trainer.strategy.loop.step = lambda *_: None
            else:
                vars(trainer.strategy.loop).pop("step", None)
            if window == 2 * self._pairs:
                stop_after_this_step(trainer)


def measure(link: Link, pairs: int, batch_size: int) -> dict[str, Any]:
    link.enter()
    ranks.join_process_group(timeout=900)
    switch, limits = Switch(link, pairs), {"max_steps": MOST_STEPS, "limit_val_batches": 0}
    fit(AUTO, [switch], model_options=MODEL, data_options={"batch_size": batch_size}, **limits)
    seconds, sent = (
        [(b - a) / switch.options["sync_every"] for a, b in pairwise(column)]
        for column in zip(*switch.readings, strict=True)
    )
    shares = [off / on for on, off in zip(seconds[::2], seconds[1::2], strict=True)]
    return {
        "settings": switch.options,
        "share": statistics.median(shares),
        "no_sync_step_seconds": statistics.median(seconds[1::2]),
        "step_seconds": statistics.median(seconds[::2]),
        "no_sync_sent_bytes_per_step": round(statistics.median(sent[1::2])),
        "sent_bytes_per_step": round(statistics.median(sent[::2])),
        "share_of_each_round": shares,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, nargs="+", default=[20])
    parser.add_argument("--round-trip-ms", type=int, nargs="+", default=[0, 100])
    parser.add_argument("--pairs", type=int, default=15, help="of rounds with and without sync")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="choose it for steps of about 100 ms")
    options = parser.parse_args()
    job = {"replicas": 2, "model_bytes": bytes_of(Transformer(**MODEL)), "batch_size": options.batch_size}
    rows = []
    for delay, mbit in product(options.round_trip_ms, options.mbit):
        with far_hosts(mbit, delay) as link:
            row = ranks.run(measure, 2, link, options.pairs, options.batch_size, nodes=2, timeout=3600)[0]
        rows.append({"mbit": mbit, "round_trip_ms": delay, **row})
        label = f"{mbit} Mbit/s and {delay} ms, steps of {1000 * row['no_sync_step_seconds']:.0f} ms"
        report.show(f"{label}: percent of the speed without sync", 100 * row["share"], at_least=95)
        report.save("headline", {"method": AUTO, **job, "rows": rows})


if __name__ == "__main__":
    main()
