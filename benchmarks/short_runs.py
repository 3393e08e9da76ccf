"""Held-out loss of `strategy="diloco"` against DDP's in short runs of unlike tasks. Nothing here is timed.

Both get the same samples and inner settings. DDP also runs at larger learning rates, because part of the default
rule's gain is a larger step. A run that is already in the results is not made again.
"""

import argparse
import math
import statistics
from collections.abc import Iterable

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils.data import DataLoader

import lightning_diloco  # noqa: F401  (registers "diloco")
from benchmarks import report
from benchmarks.runs import Run, Runs, percent_above
from benchmarks.tasks.ordinary import ORDINARY
from benchmarks.tasks.task import Task
from benchmarks.tasks.unusual import UNUSUAL
from tests import ranks

SEEDS = (0, 1, 2)
STEPS = 300
REPLICAS = 4
# DDP runs at these multiples of a task's learning rate.
LR_FACTORS = (1, 2, 4)
TASKS = ORDINARY | UNUSUAL


class Learner(L.LightningModule):
    def __init__(self, task: Task, lr: float) -> None:
        super().__init__()
        self.task = task
        self.lr = lr

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.task(*batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.task.optimizer(self.lr)
        if not self.task.decays:
            return optimizer
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def train(task: str, strategy: str, lr_factor: int, seed: int) -> Run:
    """Train as one of the replicas. A process that is alone takes the samples of them all."""
    rank = dist.get_rank()
    is_alone = dist.get_world_size() == 1
    torch.manual_seed(seed)
    model = TASKS[task]()
    batches = model.batches(seed, STEPS, REPLICAS, None if is_alone else rank)
    # Each replica draws its own noise.
    torch.manual_seed(1000 + REPLICAS * seed + rank)
    trainer = L.Trainer(
        strategy="auto" if is_alone else strategy,
        accelerator="cpu",
        devices=1,
        num_nodes=dist.get_world_size(),
        max_steps=STEPS,
        gradient_clip_val=model.max_gradient_norm,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Learner(model, lr_factor * model.lr), DataLoader(batches, batch_size=None))
    return {"loss": model.held_out_loss()} if rank == 0 else {}


def train_each(planned: list[Run]) -> list[Run]:
    ranks.join_process_group(timeout=900)
    return [train(**run) for run in planned]


def complete(runs: Runs, task: str) -> None:
    for strategy, factors in (("ddp", LR_FACTORS), ("diloco", (1,))):
        settings = {"task": task, "strategy": strategy}
        planned = runs.missing(settings | {"lr_factor": factor, "seed": seed} for factor in factors for seed in SEEDS)
        # DDP's gradient is usually that of all samples in one batch, which one process computes faster.
        size = 1 if strategy == "ddp" and not TASKS[task].mixes_samples else REPLICAS
        if planned:
            runs.add(planned, ranks.run(train_each, size, planned, nodes=size, timeout=3600)[0])


def show(runs: Runs, group: str, tasks: list[str], has_targets: bool) -> None:
    ratios, ratios_to_best = [], []
    for task in tasks:
        loss = runs.mean("loss", task=task, strategy="diloco")
        ddp = {factor: runs.mean("loss", task=task, strategy="ddp", lr_factor=factor) for factor in LR_FACTORS}
        best = min((factor for factor in ddp if math.isfinite(ddp[factor])), key=ddp.__getitem__)
        ratios.append(loss / ddp[1])
        ratios_to_best.append(loss / ddp[best])
        report.show(f"{task}, {'decaying' if TASKS[task].decays else 'constant'} rate: loss", loss)
        report.show("    percent above DDP", percent_above(loss, ddp[1]), at_most=10 if has_targets else None)
        report.show(f"    percent above DDP at its best rate, {best} times the task's", percent_above(loss, ddp[best]))
    label = f"{len(tasks)} {group} tasks, geometric mean: percent above DDP"
    report.show(label, _mean_percent(ratios), at_most=0 if has_targets else None)
    report.show("    percent above DDP at its best rates", _mean_percent(ratios_to_best))


def _mean_percent(ratios: Iterable[float]) -> float:
    return percent_above(math.exp(statistics.fmean(map(math.log, ratios))), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    chosen = parser.parse_args().tasks
    runs = Runs("short_runs")
    for task in chosen:
        complete(runs, task)
    for group, members, has_targets in (("ordinary", ORDINARY, True), ("unusual", UNUSUAL, False)):
        if tasks := [task for task in members if task in chosen]:
            show(runs, group, tasks, has_targets)


if __name__ == "__main__":
    main()
