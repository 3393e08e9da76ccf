"""DiLoCo against DDP on the digits classifier and on fine-tuning distilgpt2. Nothing here is timed."""

import argparse
import statistics
from pathlib import Path

from benchmarks import report
from lightning_diloco import DiLoCoStrategy
from tests import ranks
from tests.rigs.bf16 import FastBFloat16

SEEDS = (0, 1, 2)
# DiLoCo's options, by method.
METHODS = {"ddp": None, "paper's constants": {"momentum_warmup_steps": 0}, "defaults": {}}


def classify(method: str, seed: int) -> dict[str, float]:
    from examples.digits import train

    return train("ddp" if METHODS[method] is None else DiLoCoStrategy(**METHODS[method]), seed)


def fine_tune(strategy: str) -> dict[str, float]:
    from examples.finetune import train

    with FastBFloat16():
        return train(Path("run"), strategy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=["digits", "finetune"], default=["digits", "finetune"])
    tasks = parser.parse_args().tasks
    if "digits" in tasks:
        runs = {method: [ranks.run(classify, 2, method, seed, timeout=900)[0] for seed in SEEDS] for method in METHODS}
        for method, results in runs.items():
            for key in results[0]:
                report.show(f"digits, {method}: mean {key}", statistics.mean(result[key] for result in results))
        report.save("digits", runs)
    if "finetune" in tasks:
        losses = {strategy: ranks.run(fine_tune, 2, strategy, timeout=3600)[0] for strategy in ("ddp", "diloco")}
        for strategy, loss in losses.items():
            report.show(f"distilgpt2, {strategy}: validation loss, from {loss['before']:.3f}", loss["after"])
        report.save("finetune", losses)


if __name__ == "__main__":
    main()
