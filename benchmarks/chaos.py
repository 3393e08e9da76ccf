"""Four sites train one epoch of the small task through MinIO, without faults and then with them.

In the second run one site is three times slower, one is killed every 10 rounds, and one joins half-way.
Every step is padded to a fixed time. Otherwise the survivors would speed up by taking over a dead site's cores.
"""

import argparse
import math
import os
import signal
import time
import zlib
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from examples.text import TextData
from examples.transformer import Transformer
from lightning_diloco import DiLoCoStrategy, StoreExchange
from lightning_diloco.store.reading import describe_run, is_run
from tests import ranks
from tests.rigs.s3 import Bucket, aws_environment, minio_server
from tests.rigs.tools import wait_until

SITES, SYNC_EVERY, KILL_EVERY_ROUNDS, BATCH = 4, 30, 10, 8
# Four sites' steps must fit two slow cores with room to spare.
STEPS, STEP_SECONDS, GRACE_SECONDS = 900, 0.15, 3.0
STEADY, SLOW, VICTIM, LATE = range(SITES)


class Counted(Transformer):
    """Has a weight for each sample, which only the steps on that sample move. They are too small to sway the rule."""

    def __init__(self, samples: int, folder: Path) -> None:
        super().__init__()
        self.marks = nn.Parameter(torch.zeros(samples))
        self._log = folder / f"trained-{os.getpid()}"

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        *pair, self._indices = batch
        with self._log.open("a") as file:
            print(*self._indices.tolist(), file=file)
        return super().training_step(pair, index)

    def configure_optimizers(self) -> Any:
        configured = super().configure_optimizers()
        configured["optimizer"].register_step_post_hook(self._mark)
        return configured

    def _mark(self, *_: Any) -> None:
        self.marks.data[self._indices] += 1e-6


class Metronome(L.Callback):
    """Pads the steps, and times the run."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.first_step_at: float | None = None
        self.steps = 0

    def on_train_batch_start(self, *_: Any) -> None:
        self._step_began, self.steps = time.perf_counter(), self.steps + 1
        self.first_step_at = self.first_step_at or self._step_began

    def on_before_optimizer_step(self, *_: Any) -> None:
        time.sleep(max(0.0, self._step_began + self._seconds - time.perf_counter()))


def site(url: str, replica: int, folder: Path, samples: int, slowdown: int, at_start: int) -> dict[str, float]:
    L.seed_everything(0, verbose=False)
    model, data, metronome = (
        Counted(samples, folder),
        TextData(validation_windows=4096),
        Metronome(slowdown * STEP_SECONDS),
    )
    data.setup("fit")
    numbers = torch.arange(samples)
    spread = numbers * len(data.training_set) // samples
    loader = DataLoader(TensorDataset(*data.training_set[spread], numbers), BATCH, shuffle=True)
    exchange = StoreExchange(url, replica=replica, replicas=max(at_start, replica + 1), grace_seconds=GRACE_SECONDS)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = L.Trainer(
        strategy=DiLoCoStrategy(sync_every=SYNC_EVERY, exchange=exchange),
        max_epochs=1,
        limit_val_batches=0,
        gradient_clip_val=1.0,
        callbacks=[metronome],
        **quiet,
    )
    # Starting takes longer than the grace time, and is not what is measured.
    (folder / f"started-{replica}").touch()
    wait_until(lambda: len(list(folder.glob("started-*"))) >= at_start, "the first sites")
    trainer.fit(model, loader)
    result = {
        "steps_per_second": metronome.steps and metronome.steps / (time.perf_counter() - metronome.first_step_at),
        "weights": zlib.crc32(b"".join(value.numpy().tobytes() for value in model.state_dict().values())),
        "never_trained": int((model.marks == 0).sum()),
    }
    if replica == STEADY:
        result["loss"] = math.log(L.Trainer(**quiet).validate(model, data, verbose=False)[0]["perplexity"])
    return result


def train(endpoint: str, samples: int, has_faults: bool) -> dict[str, Any]:
    url = f"{Bucket(endpoint).url}/run"
    kills = 0
    with TemporaryDirectory() as name:
        folder = Path(name)

        def start(replica: int) -> ranks.Job:
            slowdown = 3 if has_faults and replica == SLOW else 1
            return ranks.Job(site, 1, url, replica, folder, samples, slowdown, SITES - has_faults)

        jobs = [start(replica) for replica in range(SITES - has_faults)]
        wait_until(lambda: is_run(url), "the run")
        while has_faults and (done := sum(counted(run := describe_run(url, verify=False))) / samples) < 0.9:
            if done >= 0.5 and len(jobs) < SITES:
                jobs.append(start(LATE))
            if run["step"] >= (kills + 0.5) * KILL_EVERY_ROUNDS * SYNC_EVERY:
                time.sleep(SYNC_EVERY * STEP_SECONDS / 2)
                jobs[VICTIM].signal(signal.SIGKILL)
                jobs[VICTIM].wait()
                jobs[VICTIM], kills = start(VICTIM), kills + 1
            time.sleep(2)
        sites = [ranks.succeeded(job.wait(3600))[0].value for job in jobs]
        trained = Counter(index for path in folder.glob("trained-*") for index in path.read_text().split())
    run = describe_run(url)
    return {
        "samples": samples,
        "kills": kills,
        "loss": sites[STEADY]["loss"],
        "distinct_weights": len({each["weights"] for each in sites}),
        "never_trained": sites[STEADY]["never_trained"],
        # The first is from the samples that the syncs accepted. The second includes the rounds that died with a site.
        "counted_twice": sum(counted(run)) - samples + sites[STEADY]["never_trained"],
        "trained_twice": sum(count > 1 for count in trained.values()),
        "survivor_steps_per_second": sites[STEADY]["steps_per_second"],
        "steps": run["step"],
        "shares": [replica["share"] for replica in run["replicas"]],
    }


def counted(run: dict[str, Any]) -> list[int]:
    return [replica["samples"] for replica in run["replicas"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=["calm", "chaos"], default=["calm", "chaos"])
    parser.add_argument("--steps", type=int, default=STEPS, help="of the run without faults")
    options = parser.parse_args()
    samples = options.steps * SITES * BATCH
    with minio_server() as endpoint:
        os.environ.update(aws_environment(endpoint))
        for name in options.runs:
            report.save(f"sites_{name}", train(endpoint, samples, has_faults=name == "chaos"))

    saved = {
        name: run for name in ("calm", "chaos") for run in report.load(f"sites_{name}") if run.get("samples") == samples
    }
    for label, run in saved.items():
        report.show(f"{label}: distinct final weights over {SITES} sites", run["distinct_weights"], at_most=1)
        report.show(f"{label}: samples never trained", run["never_trained"], at_most=0)
        report.show(f"{label}: percent of the samples counted twice", 100 * run["counted_twice"] / samples, at_most=2)
        report.show(f"{label}: percent of the samples trained twice", 100 * run["trained_twice"] / samples)
        report.show(f"{label}: validation loss", run["loss"])
        report.show(f"{label}: steps a second of the steady site", run["survivor_steps_per_second"])
    if len(saved) == 2:
        calm, chaos = saved["calm"], saved["chaos"]
        speed = chaos["survivor_steps_per_second"] / calm["survivor_steps_per_second"]
        report.show("percent by which chaos raises the loss", 100 * (chaos["loss"] / calm["loss"] - 1), at_most=2)
        report.show("the survivor's speed, in percent of the calm run's", 100 * speed, at_least=90)


if __name__ == "__main__":
    main()
