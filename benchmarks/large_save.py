"""A save and a resume of 1 GB on MinIO, behind a proxy that caps each connection, against one connection a rank."""

import argparse
import os
import statistics
import time
from typing import Any

import lightning as L
import torch
from torch import nn

from benchmarks import report
from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.storage import multipart
from tests import ranks
from tests.rigs.s3 import Bucket, aws_environment, minio_server
from tests.rigs.throttle import throttled
from tests.training import OneWeight, make_trainer

# A save of two replicas under AdamW holds six models of four bytes a value.
BYTES_PER_PARAMETER, TENSORS = 24, 40


class Large(OneWeight):
    def __init__(self, parameters: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(parameters // TENSORS) for _ in range(TENSORS))

    def training_step(self, *_: Any) -> torch.Tensor:
        self.first_step_at = time.perf_counter()
        return self.slope() * sum(weights.square().sum() for weights in (self.weight, *self.weights))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


def trainer_with(steps: int, callbacks: list[L.Callback]) -> L.Trainer:
    return make_trainer({"merge": "mean"}, num_nodes=2, max_steps=steps, limit_val_batches=0, callbacks=callbacks)


def save(url: str, parameters: int, parts_at_once: int) -> float:
    """Return the seconds from the start of a save to its commit, under two names."""
    multipart.PARTS_AT_ONCE = parts_at_once
    trainer = trainer_with(1, [DiLoCoCheckpoint(url)])
    trainer.fit(Large(parameters))
    return trainer.strategy.saver.seconds


def resume(url: str, parameters: int, parts_at_once: int) -> float:
    """Return the seconds from `fit` to the first step."""
    multipart.PARTS_AT_ONCE = parts_at_once
    model, trainer = Large(parameters), trainer_with(2, [])
    started = time.perf_counter()
    trainer.fit(model, ckpt_path=f"{url}/last.ckpt")
    return model.first_step_at - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1)
    parser.add_argument("--connection-mb", type=float, default=10, help="the cap, in MB/s")
    parser.add_argument("--repeats", type=int, default=3, help="of the default. One connection runs once, at its cap")
    options = parser.parse_args()
    parameters = int(1e9 * options.gb / BYTES_PER_PARAMETER)
    seconds: dict[str, dict[str, float]] = {}
    with minio_server() as endpoint, throttled(endpoint, 1e6 * options.connection_mb) as capped:
        os.environ.update(aws_environment(capped))
        for name, parts, repeats in (("default", multipart.PARTS_AT_ONCE, options.repeats), ("one connection", 1, 1)):
            times = []
            for _ in range(repeats):
                bucket = Bucket(endpoint)
                arguments = bucket.url, parameters, parts
                times.append([max(ranks.run(f, 2, *arguments, nodes=2, timeout=900)) for f in (save, resume)])
                for key in bucket.names():
                    bucket.delete(key)
            seconds[name] = dict(zip(("save", "resume"), map(statistics.median, zip(*times, strict=True)), strict=True))
    for action, ours in seconds["default"].items():
        slow = seconds["one connection"][action]
        report.show(f"a {action} takes {ours:.1f} s, and {slow:.1f} s with one connection", slow / ours, at_least=4)
    report.save("large_save", {"gb": options.gb, "connection_mb": options.connection_mb, "seconds": seconds})


if __name__ == "__main__":
    main()
