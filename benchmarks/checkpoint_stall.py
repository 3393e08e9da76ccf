"""How long a save to MinIO holds training up: DiLoCoCheckpoint, and stock Lightning under DDP with the same model."""

import argparse
import os
import statistics
import time
from typing import Any

import lightning as L
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks import report
from benchmarks.methods import fit
from benchmarks.probes import DEPTH, bytes_of, largest, wide_model
from lightning_diloco import DiLoCoCheckpoint
from tests import ranks
from tests.rigs.s3 import Bucket, aws_environment, minio_server

# Each keeps one file: last.ckpt, or the newest.
SAVERS = {
    "ddp": lambda url, steps: ModelCheckpoint(url, every_n_train_steps=steps),
    "diloco": lambda url, steps: DiLoCoCheckpoint(url, every_n_train_steps=steps, save_top_k=0),
}


class Gaps(L.Callback):
    """Notes when each batch starts and ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        dist.barrier()  # so that waiting for the slower rank's step doesn't count
        self.ends.append(time.perf_counter())


def measure(url: str, depth: int, saves: int, every: int) -> dict[str, Any]:
    ranks.join_process_group(timeout=900)
    results = {}
    for method, saver in SAVERS.items():
        gaps, sizes = Gaps(), {"model_options": {"width": 512, "depth": depth}, "data_options": {"batch_size": 1}}
        options = {"max_steps": saves * every + 1, "limit_val_batches": 0, "enable_checkpointing": True}
        fit(method, [gaps, saver(f"{url}/{method}", every)], **sizes, **options)
        stalls = [largest(gaps.starts[step] - gaps.ends[step - 1]) for step in range(every, saves * every + 1, every)]
        results[method] = {"seconds": statistics.median(stalls), "all_seconds": stalls}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=DEPTH, help="blocks of 12.6 MB in the model")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--every", type=int, default=24, help="steps between saves, enough for an upload to end")
    options = parser.parse_args()
    with minio_server() as endpoint:
        os.environ.update(aws_environment(endpoint))
        url = Bucket(endpoint).url
        results = ranks.run(measure, 2, url, options.depth, options.saves, options.every, nodes=2, timeout=3600)[0]
    for method, result in results.items():
        report.show(f"{method}: milliseconds of stall a save", 1000 * result["seconds"])
    report.show("stall / stock Lightning's", results["diloco"]["seconds"] / results["ddp"]["seconds"], at_most=0.1)
    report.save("checkpoint_stall", {"model_bytes": bytes_of(wide_model(options.depth)), "replicas": 2, **results})


if __name__ == "__main__":
    main()
