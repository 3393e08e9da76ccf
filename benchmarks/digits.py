"""The digits example, which has early stopping and an EMA, against DDP on two replicas. Nothing here is timed.

Every run is kept as it ends, and a run that is already in the results is not made again.
"""

from benchmarks import report
from benchmarks.runs import Runs
from examples.digits import train
from tests import ranks

SEEDS = (0, 1, 2)
STRATEGIES = ("ddp", "diloco")


def main() -> None:
    runs = Runs("digits")
    for run in runs.missing({"strategy": strategy, "seed": seed} for strategy in STRATEGIES for seed in SEEDS):
        runs.add([run], ranks.run(train, 2, **run, timeout=900)[:1])
    for strategy in STRATEGIES:
        for figure in ("loss", "accuracy", "steps"):
            report.show(f"digits, {strategy}: mean {figure}", runs.mean(figure, strategy=strategy))


if __name__ == "__main__":
    main()
