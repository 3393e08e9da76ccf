"""Quality against DDP's at equal tokens as the replicas grow in number. Nothing here is timed.

Every run is kept as it ends, and a run that is already in the results is not made again.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.methods import INT4_STREAMING, Recorder, fit
from benchmarks.runs import Run, Runs, percent_above
from lightning_diloco import DiLoCoStrategy
from tests import ranks
from tests.rigs.bf16 import FastBFloat16

SEEDS = (0, 1, 2)
STEPS = 1500
LEARNING_RATE = 3e-3
DDP_LEARNING_RATES = (3e-3, 6e-3, 1.2e-2)
# Windows in a replica's batch, by the number of replicas.
WINDOWS = {2: 4, 4: 4, 8: 4, 16: 2}
METHODS: dict[str, dict[str, Any]] = {
    "spectral": {},
    "spectral-int4-streaming": INT4_STREAMING,
    "mean": {"merge": "mean"},
}
# The most percent above DDP's loss on the text task, by method and number of replicas.
TARGETS = {
    ("spectral", 2): 0,
    ("spectral", 4): 0,
    ("spectral", 8): 2,
    ("spectral-int4-streaming", 8): 2,
    ("spectral", 16): 5,
}
FINETUNE_REPLICAS = 4


def train_text(method: str, replicas: int, seed: int, lr: float) -> Run:
    ranks.join_process_group(timeout=900)
    # DDP's gradient is that of all replicas' windows in one batch, which one process computes faster.
    data = {"validation_windows": 4096, "batch_size": WINDOWS[replicas] * (replicas if method == "ddp" else 1)}
    options: dict[str, Any] = {"seed": seed, "model_options": {"lr": lr}, "data_options": data, "ours": METHODS}
    recorder = Recorder()
    fit(method, [recorder], max_steps=STEPS, val_check_interval=STEPS, **options)
    return {"loss": recorder.validations[-1]["loss"]}


def finetune(method: str, replicas: int) -> Run:
    from examples.finetune import train

    with FastBFloat16():
        losses = train(Path("run"), "ddp" if method == "ddp" else DiLoCoStrategy(**METHODS[method]), devices=replicas)
    return {"loss": losses["after"], "before": losses["before"]}


def watching_the_guard(train: Callable[..., Run], run: Run) -> Run:
    """Train, and add to the result how often the outlier guard left a replica out."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = train(**run)
    left_out = sum("left out" in str(warning.message) for warning in caught)
    return result | ({} if run["method"] == "ddp" else {"left_out": left_out})


def plan_text() -> list[Run]:
    # The mean has no target and is far behind, so one seed does.
    planned = [("mean", replicas, SEEDS[0], LEARNING_RATE) for replicas in WINDOWS]
    for seed in SEEDS:
        planned += [(method, replicas, seed, LEARNING_RATE) for method, replicas in TARGETS]
        planned += [("ddp", replicas, seed, lr) for replicas in (2, 4, 8) for lr in DDP_LEARNING_RATES]
    return [dict(zip(("method", "replicas", "seed", "lr"), values, strict=True)) for values in planned]


def text_loss(runs: Runs, method: str, replicas: int, lr: float = LEARNING_RATE) -> float:
    """The mean over the seeds. 16 replicas have the tokens of 8, so they share those runs of DDP."""
    return runs.mean("loss", method=method, replicas=min(replicas, 8) if method == "ddp" else replicas, lr=lr)


def best_ddp_rate(runs: Runs, replicas: int) -> float:
    return min(DDP_LEARNING_RATES, key=lambda lr: text_loss(runs, "ddp", replicas, lr))


def compare_on_text() -> None:
    runs = Runs("replicas_text")
    for run in runs.missing(plan_text()):
        size = 1 if run["method"] == "ddp" else run["replicas"]
        runs.add([run], ranks.run(watching_the_guard, size, train_text, run, nodes=size, timeout=7200)[:1])
    for replicas in WINDOWS:
        best_rate = best_ddp_rate(runs, replicas)
        ddp = text_loss(runs, "ddp", replicas)
        best_ddp = text_loss(runs, "ddp", replicas, best_rate)
        report.show(f"text, {replicas} replicas, ddp: loss", ddp)
        report.show(f"    at its best learning rate, {best_rate}", best_ddp)
        for method in METHODS:
            if runs.matching(method=method, replicas=replicas):
                loss = text_loss(runs, method, replicas)
                report.show(f"text, {replicas} replicas, {method}: loss", loss)
                report.show("    percent above DDP", percent_above(loss, ddp), at_most=TARGETS.get((method, replicas)))
                report.show("    percent above DDP at its best learning rate", percent_above(loss, best_ddp))


def compare_on_finetuning() -> None:
    runs = Runs("replicas_finetune")
    for run in runs.missing({"method": name, "replicas": FINETUNE_REPLICAS} for name in ("ddp", "mean", "spectral")):
        runs.add([run], ranks.run(watching_the_guard, FINETUNE_REPLICAS, finetune, run, timeout=7200)[:1])
    ddp = runs.mean("loss", method="ddp")
    report.show(f"distilgpt2, {FINETUNE_REPLICAS} replicas, ddp: loss", ddp)
    for method, target in (("spectral", 0), ("mean", None)):
        loss = runs.mean("loss", method=method)
        report.show(f"distilgpt2, {FINETUNE_REPLICAS} replicas, {method}: loss", loss)
        report.show("    percent above DDP", percent_above(loss, ddp), at_most=target)


def main() -> None:
    comparisons = {"text": compare_on_text, "finetune": compare_on_finetuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(comparisons), default=list(comparisons))
    for task in parser.parse_args().tasks:
        comparisons[task]()


if __name__ == "__main__":
    main()
