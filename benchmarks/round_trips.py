"""How many round trips of a far link the start, a validation, an epoch's end and a background save hold training up."""

import argparse
import statistics
import tempfile
import time
from typing import Any

import lightning as L

from benchmarks import report
from lightning_diloco import DiLoCoCheckpoint
from tests import ranks
from tests.rigs.network import Link
from tests.rigs.tunnel import far_hosts
from tests.training import Regressor, make_trainer

SYNC_EVERY, EPOCH_STEPS, SAVE_EVERY = 10, 25, 20
# Long enough for an upload to end before the next save.
STEP_SECONDS = 0.02


class Gaps(L.Callback):
    """Notes when each batch starts, and when its work is done."""

    def __init__(self) -> None:
        self.starts: dict[int, float] = {}
        self.ends: dict[int, float] = {}

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.starts[trainer.global_step] = time.perf_counter()
        time.sleep(STEP_SECONDS)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.ends[trainer.global_step] = time.perf_counter()

    def median_after(self, steps: range) -> float:
        return statistics.median(self.starts[step] - self.ends[step] for step in steps)


def fit(link: Link, folder: str, ranks_per_replica: int, steps: int) -> dict[str, float]:
    link.enter()
    gaps, saver = Gaps(), DiLoCoCheckpoint(folder, every_n_rounds=SAVE_EVERY // SYNC_EVERY)
    model = Regressor(size=2 * ranks_per_replica * EPOCH_STEPS * 4)
    strategy = {"sync_every": SYNC_EVERY, "merge": "mean"}
    trainer = make_trainer(strategy, num_nodes=2, max_steps=steps, callbacks=[gaps, saver])
    started = time.perf_counter()
    trainer.fit(model, ckpt_path="last")
    first = min(gaps.starts)
    times = {"start": gaps.starts[first] - started}
    if not first:
        times["save"] = gaps.median_after(range(SAVE_EVERY, steps, SAVE_EVERY))
        times["validation and epoch's end"] = gaps.median_after(range(EPOCH_STEPS, steps, EPOCH_STEPS))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=500)
    parser.add_argument("--round-trip-ms", type=int, default=200)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4], help="in each of the two replicas")
    options = parser.parse_args()
    rows = []
    for size in options.ranks:
        with far_hosts(options.mbit, options.round_trip_ms) as link, tempfile.TemporaryDirectory() as folder:
            fresh, resumed = (ranks.run(fit, 2 * size, link, folder, size, steps, nodes=2) for steps in (99, 100))
        seconds = {name: max(rank[name] for rank in fresh) for name in fresh[0]}
        seconds["resume"] = max(rank["start"] for rank in resumed)
        trips = {name: 1000 * value / options.round_trip_ms for name, value in seconds.items()}
        rows.append({"ranks_per_replica": size, **trips})
        most = {"save": 8, "start": min(136, 1.5 * rows[0]["start"])}
        for name, value in trips.items():
            report.show(f"{size} ranks a replica, round trips of a {name}", value, at_most=most.get(name))
    report.save("round_trips", {"mbit": options.mbit, "round_trip_ms": options.round_trip_ms, "rows": rows})


if __name__ == "__main__":
    main()
