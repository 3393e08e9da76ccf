"""A training step with ZeRO-1, against torch's ZeroRedundancyOptimizer under DDP and against one tensor a bucket."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks import report
from benchmarks.probes import Subject, bytes_of, largest, take_turns
from lightning_diloco.comm import Context
from lightning_diloco.replica.zero1 import ShardedStep, ZeRO1
from tests import ranks

# name: (width, layers)
MODELS = {"large tensors": (1024, 12), "small tensors": (32, 200)}
NO_BUCKETS = ZeRO1(reduce_scatter_bucket_mb=0, all_gather_bucket_mb=0)


def ours(options: ZeRO1, model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
    optimizer = torch.optim.AdamW(model.parameters())
    ShardedStep(optimizer, options, Context())
    return model, optimizer


def torchs(bucket_views: bool, model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=bucket_views)
    return DistributedDataParallel(model, gradient_as_bucket_view=bucket_views), optimizer


class Residual(nn.Linear):
    """Keeps the gradients of a deep stack away from denormal numbers, which are slow."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + 0.1 * super().forward(hidden)


class Stepping(Subject):
    """Forward, backward and AdamW on 8 samples: so few that the gradients' exchange and the optimizer dominate."""

    def __init__(self, width: int, layers: int, wrap: Callable) -> None:
        torch.manual_seed(0)
        super().__init__(nn.Sequential(*(Residual(width, width) for _ in range(layers))), self.step)
        self.wrapped, self.optimizer = wrap(self.model)
        self.batch = torch.randn(8, width, generator=torch.Generator().manual_seed(dist.get_rank()))

    def drift(self) -> None:
        self.optimizer.zero_grad()

    def step(self) -> None:
        self.wrapped(self.batch).square().mean().backward()
        self.optimizer.step()

    def state_bytes(self) -> int:
        state = getattr(self.optimizer, "optim", self.optimizer).state
        return sum(value.nbytes for values in state.values() for value in values.values())


def measure(width: int, layers: int, steps: int) -> dict[str, Any]:
    ranks.join_process_group()
    wraps = {
        "zero1": partial(ours, ZeRO1()),
        "zero1, caps of 0": partial(ours, NO_BUCKETS),
        "torch": partial(torchs, False),
        "torch, bucket views": partial(torchs, True),
    }
    subjects = {name: Stepping(width, layers, wrap) for name, wrap in wraps.items()}
    results = take_turns(subjects, steps, sent_bytes=lambda: 0)
    for name, subject in subjects.items():
        torch.testing.assert_close(subject.model.state_dict(), subjects["torch"].model.state_dict(), rtol=0, atol=1e-3)
        # AdamW's whole state is twice the model.
        share = largest(subject.state_bytes()) / (2 * bytes_of(subject.model) / dist.get_world_size())
        results[name] = {"seconds": results[name]["seconds"], "state_over_even_share": share}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 4])
    parser.add_argument("--steps", type=int, default=41)
    options = parser.parse_args()
    figures = {}
    for size in options.ranks:
        for name, (width, layers) in MODELS.items():
            results = figures[f"{name}, {size} ranks"] = ranks.run(measure, size, width, layers, options.steps)[0]
            seconds = {method: result["seconds"] for method, result in results.items()}
            print(f"\n{2 * layers} {name}, {size} ranks")
            for method, value in seconds.items():
                report.show(f"{method}: milliseconds", 1000 * value)
            fastest = min(seconds["torch"], seconds["torch, bucket views"])
            report.show("time / torch's faster setting", seconds["zero1"] / fastest, at_most=1)
            speedup = seconds["zero1, caps of 0"] / seconds["zero1"]
            report.show("time with caps of 0 / with buckets", speedup, at_least=2 if name == "small tensors" else None)
            report.show(
                "state on the fullest rank / even share", results["zero1"]["state_over_even_share"], at_most=1.1
            )
    report.save("zero1", figures)


if __name__ == "__main__":
    main()
