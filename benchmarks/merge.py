"""What each rule and the outlier guard add to one uncompressed sync of the plain mean, on loopback."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import report
from benchmarks.probes import DEPTH, Subject, bytes_of, take_turns, wide_model, with_extra_memory
from lightning_diloco import OuterLoop
from tests import ranks

OPTIONS: dict[str, dict[str, Any]] = {
    "unguarded": {"merge": "mean", "outlier_factor": None},
    "mean": {"merge": "mean"},
    "spectral": {},
    "isotropic": {"merge": "isotropic"},
}


def tall_embedding() -> nn.Module:
    """256 MB in one tensor."""
    torch.manual_seed(0)
    return nn.Embedding(250_000, 256)


def subject(model: nn.Module, name: str) -> Subject:
    return Subject(model, OuterLoop(model, sync_every=1, **OPTIONS[name]).step)


def time_syncs(names: list[str], rounds: int) -> dict[str, Any]:
    ranks.join_process_group()
    return take_turns({name: subject(wide_model(DEPTH), name) for name in names}, rounds, lambda: 0)


def extra_memory(build: Callable[[], nn.Module], name: str) -> float:
    """In models. It takes a fresh process, where no earlier subject has left free memory on the heap."""
    ranks.join_process_group()
    model = build()
    return with_extra_memory(partial(subject, model, name))[1] / bytes_of(model)


def compare(base: str, other: str, rounds: int, at_most: float | None = None) -> dict[str, Any]:
    results = ranks.run(time_syncs, 2, [base, other], rounds, timeout=900)[0]
    pairs = zip(results[other]["all_seconds"], results[base]["all_seconds"], strict=True)
    ratio = statistics.median(seconds / usual for seconds, usual in pairs)
    report.show(f"time, {other} / {base}", ratio, at_most=at_most)
    for name, figures in results.items():
        del figures["sent_bytes"]
        report.show(f"    {name}: milliseconds", 1000 * figures["seconds"])
    return results | {"ratio": ratio}


def main() -> None:
    results = {
        "guard": compare("unguarded", "mean", 31, at_most=1.1),
        "spectral": compare("mean", "spectral", 15, at_most=6),
        "isotropic": compare("mean", "isotropic", 5),
    }
    for model, build in {"transformer": partial(wide_model, DEPTH), "embedding": tall_embedding}.items():
        memory = results[f"extra_memory_in_models_{model}"] = {}
        for name in ("mean", "spectral", "isotropic"):
            memory[name] = ranks.run(extra_memory, 2, build, name, timeout=900)[0]
            report.show(f"{model}, {name}: extra memory / model", memory[name], at_most={"spectral": 2.5}.get(name))
    report.save("merge", results)


if __name__ == "__main__":
    main()
