"""Held-out loss against DDP's on tasks that each replica solves within a round. Nothing here is timed.

They test the default rule's brake. A run that is already in the results is not made again.
"""

import argparse
import math
from itertools import product

import torch
import torch.distributed as dist

from benchmarks import report
from benchmarks.runs import Run, Runs, percent_above
from benchmarks.tasks.easy import EASY
from lightning_diloco import OuterLoop
from tests import ranks

SEEDS = (0, 1, 2)
STEPS = 600
REPLICAS = (2, 4, 8, 16)
SYNC_EVERY = (10, 30, 200)


def train(task: str, method: str, replicas: int, seed: int, sync_every: int | None = None) -> Run:
    """Train as one of the replicas. DDP is one process that takes the samples of them all, which is the same."""
    torch.manual_seed(seed)
    model = EASY[task]()
    optimizer = model.optimizer(model.lr)
    outer = None if method == "ddp" else OuterLoop(model, optimizer, sync_every=sync_every)
    for batch in model.batches(seed, STEPS, replicas, dist.get_rank() if outer else None):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        if outer:
            outer.step(loss.detach())
    if outer:
        outer.finish()
    return {"loss": model.held_out_loss()}


def train_each(planned: list[Run]) -> list[Run]:
    ranks.join_process_group(timeout=900)
    return [train(**run) for run in planned]


def complete(runs: Runs, task: str, replicas: int) -> None:
    settings = [{"task": task, "replicas": replicas, "seed": seed} for seed in SEEDS]
    ddp = [run | {"method": "ddp"} for run in settings]
    diloco = [run | {"method": "diloco", "sync_every": sync_every} for sync_every in SYNC_EVERY for run in settings]
    for size, planned in ((1, runs.missing(ddp)), (replicas, runs.missing(diloco))):
        if planned:
            runs.add(planned, ranks.run(train_each, size, planned, timeout=3600)[0])


def show(runs: Runs, task: str, counts: list[int]) -> None:
    gaps = {}
    diverged = 0
    for replicas, sync_every in product(counts, SYNC_EVERY):
        cell = {"task": task, "method": "diloco", "replicas": replicas, "sync_every": sync_every}
        label = f"{replicas} replicas, sync_every={sync_every}"
        ddp = runs.mean("loss", task=task, method="ddp", replicas=replicas)
        gaps[label] = percent_above(runs.mean("loss", **cell), ddp)
        diverged += sum(not math.isfinite(run["loss"]) or run["loss"] > 2 * ddp for run in runs.matching(**cell))
        report.show(f"{task}, {label}: percent above DDP", gaps[label])
    worst = max(gaps, key=lambda label: math.inf if math.isnan(gaps[label]) else gaps[label])
    report.show(f"{task}, the worst of these ({worst})", gaps[worst], at_most=5)
    report.show(f"{task}, runs that diverged or ended above twice DDP's loss", diverged, at_most=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(EASY), default=list(EASY))
    parser.add_argument("--replicas", type=int, nargs="+", default=list(REPLICAS))
    options = parser.parse_args()
    runs = Runs("easy_tasks")
    for task, replicas in product(options.tasks, options.replicas):
        complete(runs, task, replicas)
    for task in options.tasks:
        show(runs, task, options.replicas)


if __name__ == "__main__":
    main()
