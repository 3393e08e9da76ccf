"""The time of steps, syncs and saves, and the peak device memory, for a transformer of 101M parameters."""

import argparse
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from multiprocessing.synchronize import Barrier
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from examples.text import VOCABULARY
from examples.transformer import Transformer
from lightning_diloco import DiLoCoCheckpoint, DiLoCoStrategy
from lightning_diloco.algorithm.rule import RULES
from tests import ranks
from tests.rigs.device import DEVICE, ON_CUDA, devices_of, require_device

# They have more syncs than the later ones, and warm the device up.
OPENING_ROUNDS = len(RULES["spectral"].opening)
# Such a step is bound by Python.
MANY_SMALL_TENSORS = {"width": 32, "depth": 16, "batch_size": 1, "context": 8}
SYNCS: dict[str, dict[str, Any]] = {
    "uncompressed": {},
    "the plain mean": {"merge": "mean"},
    "offload": {"offload": True},
    "int4": {"compression": "int4"},
    "int4, streaming": {"compression": "int4", "fragments": 2, "overlap_steps": 1},
}


class Stopwatch(L.Callback):
    """Waits for the device only at a round's first and last step, so that the steps between queue up as usual."""

    def __init__(self, sync_every: int) -> None:
        self.sync_every, self.marks, self.sync_seconds, self.save_seconds = sync_every, [], [], []

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step % self.sync_every in (0, self.sync_every - 1):
            drain()
            self.marks.append(time.perf_counter())

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        metrics = trainer.callback_metrics
        if metrics.get("diloco/round", 0) > len(self.sync_seconds):
            self.sync_seconds.append(metrics["diloco/sync_seconds"].item())
            self.save_seconds.append(metrics["diloco/save_seconds"].item())

    @property
    def step_seconds(self) -> list[float]:
        """For each round, the mean of the steps before its last, which syncs."""
        return [(end - start) / (self.sync_every - 1) for start, end in list(pairwise(self.marks))[::2]]


class Abreast(L.Callback):
    """Replicas that share a GPU end their steps apart. That wait is not the sync's."""

    def __init__(self, barrier: Barrier) -> None:
        self.barrier = barrier

    def on_train_start(self, trainer: L.Trainer, _: L.LightningModule) -> None:
        trainer.optimizers[0].register_step_post_hook(self.wait)

    def wait(self, *_: Any) -> None:
        drain()
        self.barrier.wait()


class AwaitUpload(L.Callback):
    """A save would wait for the upload before it. That wait is the disk's, so it is made here and not counted."""

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        trainer.strategy.saver.wait()


def drain() -> None:
    if ON_CUDA:
        torch.cuda.synchronize()


def peak_bytes() -> int:
    """Of this process's tensors on a GPU, and otherwise of the whole process."""
    return torch.cuda.max_memory_allocated() if ON_CUDA else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(
    options: argparse.Namespace, strategy: dict[str, Any] | None, barrier: Barrier, folder: str | None
) -> dict[str, Any]:
    """`strategy` is None for plain Lightning. A last step applies an overlapped sync."""
    torch.manual_seed(0)
    replicas, steps = barrier.parties, (OPENING_ROUNDS + options.rounds) * options.sync_every
    model = Transformer(options.width, options.depth, heads=16, context=options.context, lr=3e-4)
    tokens = torch.randint(VOCABULARY, (replicas * (steps + 1) * options.batch_size, options.context + 1))
    stopwatch, placed = Stopwatch(options.sync_every), {"parallel_devices": devices_of(range(replicas))}
    savers = [AwaitUpload(), DiLoCoCheckpoint(folder, every_n_rounds=1)] if folder else []
    trainer = L.Trainer(
        strategy="auto"
        if strategy is None
        else DiLoCoStrategy(sync_every=options.sync_every, process_group_backend="gloo", **placed, **strategy),
        accelerator=DEVICE,
        devices=1 if strategy is None else "auto",
        precision="bf16-mixed",
        max_steps=steps + 1,
        callbacks=[stopwatch, *[Abreast(barrier)] * (replicas > 1), *savers],
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), options.batch_size))
    counted = slice(OPENING_ROUNDS, OPENING_ROUNDS + options.rounds)
    return {
        "hardware": torch.cuda.get_device_name() if ON_CUDA else "CPU",
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "step_seconds": stopwatch.step_seconds[counted],
        "sync_seconds": stopwatch.sync_seconds[counted],
        "save_seconds": stopwatch.save_seconds[counted],
        "peak_bytes": peak_bytes(),
    }


def run(
    options: argparse.Namespace, replicas: int, strategy: dict[str, Any] | None, folder: str | None = None
) -> dict[str, Any]:
    barrier = ranks.PROCESSES.Barrier(replicas, timeout=300)
    return ranks.run(measure, replicas, options, strategy, barrier, folder, timeout=900)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--sync-every", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=7, help="the figures are medians over these")
    options = parser.parse_args()
    if options.sync_every < 2 or options.rounds < 1:
        parser.error("it takes at least one round of at least two steps")
    require_device()

    # One replica, so that it has the device to itself.
    plain, alone = run(options, 1, None), run(options, 1, {})
    print(f"{plain['hardware']}, {plain['parameters'] / 1e6:.1f}M parameters, medians of {options.rounds} rounds")
    plain_step, our_step = (statistics.median(each["step_seconds"]) for each in (plain, alone))
    report.show("plain Lightning: milliseconds a step", 1000 * plain_step)
    report.show("plain Lightning: peak MB", plain["peak_bytes"] / 1e6)
    report.show("DiLoCo: milliseconds a step", 1000 * our_step)
    report.show("DiLoCo's step / plain Lightning's", our_step / plain_step)
    small = argparse.Namespace(**vars(options) | MANY_SMALL_TENSORS)
    small_runs = {"small, plain": run(small, 1, None), "small, one replica": run(small, 1, {})}
    plain_step, our_step = (statistics.median(each["step_seconds"]) for each in small_runs.values())
    report.show("the same with 200 small tensors", our_step / plain_step)
    with tempfile.TemporaryDirectory() as folder:
        saving = run(options, 1, {}, folder)
    report.show("milliseconds that a background save stalls", 1000 * statistics.median(saving["save_seconds"]))
    syncs = {}
    for name, strategy in SYNCS.items():
        syncs[name] = result = run(options, 2, strategy)
        report.show(f"{name}: milliseconds of sync a round", 1000 * statistics.median(result["sync_seconds"]))
        report.show(f"{name}: peak MB", result["peak_bytes"] / 1e6)
    if ON_CUDA:
        results = {"plain": plain, "one replica": alone, "saving": saving, **small_runs, **syncs}
        report.save("gpu", {"gpus": torch.cuda.device_count(), "options": vars(options), **results})


if __name__ == "__main__":
    main()
