"""The Python calls and the time of a step between two syncs, against Lightning's DDP over one replica's ranks."""

import argparse
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report
from tests import ranks
from tests.training import make_trainer

LAYERS, WIDTH, WARMUP_STEPS = 100, 16, 5


class ManyTensors(L.LightningModule):
    """200 small parameters, and a constant buffer in every tenth layer."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        for layer in self.layers[::10]:
            layer.register_buffer("table", torch.ones(100, 100))

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        return self.layers(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # As on a GPU, where the optimizer makes few calls and so hides none of the others.
        return torch.optim.AdamW(self.parameters(), fused=True)


class Meter(L.Callback):
    """Notes when each step starts, and counts the calls of the last but one."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.calls = 0

    def count(self, _: object, event: str, __: object) -> None:
        self.calls += event in ("call", "c_call")

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.starts.append(time.perf_counter())
        sys.setprofile(self.count if trainer.global_step == trainer.max_steps - 2 else None)


def measure_step(method: str, steps: int) -> tuple[float, int]:
    """Return the median seconds and the calls of a step. All ranks are one replica, which never syncs."""
    size = torch.distributed.get_world_size()
    strategy = method if method == "ddp" else {"ranks_per_replica": size, "sync_every": 100 * steps}
    data = TensorDataset(torch.randn(4 * size * (steps + 1), WIDTH))
    make_trainer(strategy, max_steps=steps, callbacks=[meter := Meter()]).fit(ManyTensors(), DataLoader(data, 4))
    return statistics.median(end - start for start, end in pairwise(meter.starts[WARMUP_STEPS:-1])), meter.calls


def take_turns(steps: int, turns: int) -> dict[str, dict[str, float]]:
    ranks.join_process_group()
    found = {method: [] for method in ("ddp", "diloco")}
    for _ in range(turns):
        for method, results in found.items():
            results.append(measure_step(method, steps))
    return {
        method: dict(zip(("seconds", "calls"), map(statistics.median, zip(*results, strict=True)), strict=True))
        for method, results in found.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--turns", type=int, default=25)
    options = parser.parse_args()
    rows = []
    for size in (1, 2):
        found = ranks.run(take_turns, size, options.steps, options.turns)[0]
        rows.append({"ranks": size, **found})
        for name in ("calls", "seconds"):
            ours, theirs = found["diloco"][name], found["ddp"][name]
            report.show(f"{size} ranks, {name} a step: {ours:.4g} / DDP's {theirs:.4g}", ours / theirs, at_most=1.05)
    report.save("step_cost", {"rows": rows})


if __name__ == "__main__":
    main()
