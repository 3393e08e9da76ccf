"""Four sites train the small task through MinIO, without faults and then with one killed every 10 rounds.

Every step is padded to a fixed time. Otherwise the survivors would speed up by taking over a dead site's cores.
"""

import argparse
import math
import os
import signal
import time
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L

from benchmarks import report
from examples.text import TextData
from examples.transformer import Transformer
from lightning_diloco import DiLoCoStrategy, StoreExchange
from lightning_diloco.store.reading import describe_run
from tests import ranks
from tests.rigs.s3 import Bucket, aws_environment, minio_server
from tests.rigs.tools import wait_until

SITES, SYNC_EVERY, KILL_EVERY_ROUNDS = 4, 30, 10
# Four sites' steps must fit two slow cores with room to spare.
STEPS, STEP_SECONDS, GRACE_SECONDS = 1200, 0.18, 3.0
VICTIM = SITES - 1


class Metronome(L.Callback):
    """Pads the steps, times the run, and leaves the current step in a file for whoever kills."""

    def __init__(self, folder: Path, replica: int) -> None:
        self._folder, self._replica = folder, replica
        self.first_step_at: float | None = None
        self.steps = self._reached = 0

    def on_train_start(self, *_: Any) -> None:
        # Starting takes longer than the grace time, and is not what is measured.
        (self._folder / f"started-{self._replica}").touch()
        wait_until(lambda: len(list(self._folder.glob("started-*"))) == SITES, "all sites")

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self._step_began, self.steps = time.perf_counter(), self.steps + 1
        self.first_step_at = self.first_step_at or self._step_began
        for passed in range(self._reached, trainer.global_step + 1) if self._replica == 0 else ():
            (self._folder / f"step-{passed}").touch()
        self._reached = trainer.global_step + 1

    def on_before_optimizer_step(self, *_: Any) -> None:
        time.sleep(max(0.0, self._step_began + STEP_SECONDS - time.perf_counter()))


def site(url: str, replica: int, folder: Path, steps: int) -> dict[str, float]:
    L.seed_everything(0, verbose=False)
    model, data, metronome = Transformer(), TextData(validation_windows=4096), Metronome(folder, replica)
    exchange = StoreExchange(url, replica=replica, replicas=SITES, grace_seconds=GRACE_SECONDS)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = L.Trainer(
        strategy=DiLoCoStrategy(sync_every=SYNC_EVERY, exchange=exchange),
        max_steps=steps,
        limit_val_batches=0,
        gradient_clip_val=1.0,
        callbacks=[metronome],
        **quiet,
    )
    trainer.fit(model, data)
    result = {
        "seconds": time.perf_counter() - metronome.first_step_at,
        "steps": metronome.steps,
        "weights": zlib.crc32(b"".join(value.numpy().tobytes() for value in model.state_dict().values())),
    }
    if replica == 0:
        result["loss"] = math.log(L.Trainer(**quiet).validate(model, data, verbose=False)[0]["perplexity"])
    return result


def train(endpoint: str, steps: int, kills: range) -> dict[str, Any]:
    url = f"{Bucket(endpoint).url}/run"
    with TemporaryDirectory() as name:
        folder = Path(name)
        jobs = [ranks.Job(site, 1, url, replica, folder, steps) for replica in range(SITES)]
        for step in kills:
            wait_until((folder / f"step-{step}").exists, f"step {step}", timeout=600)
            jobs[VICTIM].signal(signal.SIGKILL)
            jobs[VICTIM].wait()
            jobs[VICTIM] = ranks.Job(site, 1, url, VICTIM, folder, steps)
        sites = [ranks.succeeded(job.wait(3600))[0].value for job in jobs]
    survivors, run = sites[:VICTIM], describe_run(url)
    return {
        "steps": steps,
        "kills": len(kills),
        "loss": sites[0]["loss"],
        "distinct_weights": len({each["weights"] for each in sites}),
        # Steps that a survivor skipped don't count.
        "survivor_steps_per_second": min(each["steps"] / each["seconds"] for each in survivors),
        "shares": [replica["share"] for replica in run["replicas"]],
        "bucket_mb": run["bytes"] / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=["calm", "chaos"], default=["calm", "chaos"])
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    period = KILL_EVERY_ROUNDS * SYNC_EVERY
    with minio_server() as endpoint:
        os.environ.update(aws_environment(endpoint))
        for name in options.runs:
            kills = range(period // 2 + SYNC_EVERY // 2, options.steps if name == "chaos" else 0, period)
            report.save(f"sites_{name}", train(endpoint, options.steps, kills))

    saved = {bool(run["kills"]): run for run in report.load("sites_*") if run["steps"] == options.steps}
    for has_kills, run in saved.items():
        label = "chaos" if has_kills else "calm"
        report.show(f"{label}: distinct final weights over {SITES} sites", run["distinct_weights"], at_most=1)
        report.show(f"{label}: validation loss", run["loss"])
        report.show(f"{label}: steps a second of the slowest survivor", run["survivor_steps_per_second"])
    if len(saved) == 2:
        calm, chaos = saved[False], saved[True]
        speed = chaos["survivor_steps_per_second"] / calm["survivor_steps_per_second"]
        report.show("percent by which chaos raises the loss", 100 * (chaos["loss"] / calm["loss"] - 1), at_most=3)
        report.show("survivors' speed, in percent of the calm run's", 100 * speed, at_least=90)


if __name__ == "__main__":
    main()
