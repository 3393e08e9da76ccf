"""One uncompressed sync of the mean on loopback, against a bare all-reduce and torchft, and as the model grows."""

import argparse
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import report
from benchmarks.probes import DEPTH, Subject, bytes_of, take_turns, wide_model, with_extra_memory
from lightning_diloco import OuterLoop
from tests import ranks
from tests.rigs.network import Host, isolated_host


def measure(host: Host, depth: int, rounds: int, with_torchft: bool) -> dict[str, Any]:
    host.enter()
    ranks.join_process_group()
    ours = wide_model(depth)
    flat = nn.ParameterList([torch.ones(bytes_of(ours) // 4)])
    subjects, memory = {"all-reduce": Subject(flat, lambda: dist.all_reduce(flat[0].detach()))}, {}
    subjects["diloco"], memory["diloco"] = with_extra_memory(
        lambda: Subject(ours, OuterLoop(ours, sync_every=1, merge="mean").step)
    )
    if with_torchft:
        default = wide_model(depth)
        subjects["spectral"] = Subject(default, OuterLoop(default, sync_every=1).step)
    with ExitStack() as stack:
        if with_torchft:
            from benchmarks.peers import torchft_diloco

            theirs = wide_model(depth)
            inner = torch.optim.SGD(theirs.parameters())  # has no gradients, so a step is only torchft's hook

            def build() -> Subject:
                stack.enter_context(torchft_diloco([theirs], inner, host.address, sync_every=1))
                return Subject(theirs, inner.step)

            subjects["torchft"], memory["torchft"] = with_extra_memory(build)
        results = take_turns(subjects, rounds, host.sent_bytes)
    for name, extra in memory.items():
        results[name]["extra_memory_bytes"] = extra
    return {"replicas": dist.get_world_size(), "model_bytes": bytes_of(ours), **results}


def run(replicas: int, depth: int, rounds: int, with_torchft: bool) -> dict[str, Any]:
    with isolated_host() as host:
        results = ranks.run(measure, replicas, host, depth, rounds, with_torchft, timeout=900)[0]
    size, ours = results["model_bytes"], results["diloco"]
    print(f"\n{size / 1e6:.0f} MB, {replicas} replicas")
    for name in ("all-reduce", "diloco", "spectral", "torchft")[: 2 + 2 * with_torchft]:
        report.show(f"{name}: milliseconds", 1000 * results[name]["seconds"])
    slowdown = ours["seconds"] / results["all-reduce"]["seconds"]
    report.show("time / all-reduce's", slowdown, at_most=2 if replicas == 2 else None)
    report.show("bytes / ring minimum", ours["sent_bytes"] / (2 * (replicas - 1) * size), at_most=1.03)
    report.show("extra memory / model", ours["extra_memory_bytes"] / size, at_most=2)
    if with_torchft:
        theirs = results["torchft"]
        report.show("torchft's time / ours", theirs["seconds"] / ours["seconds"], at_least=2.2)
        report.show("extra memory / torchft's", ours["extra_memory_bytes"] / theirs["extra_memory_bytes"], at_most=0.5)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=DEPTH, help="blocks of 12.6 MB in the model")
    parser.add_argument("--replicas", type=int, nargs="*", default=[2, 4], help="where to compare with torchft")
    parser.add_argument("--grow-to", type=int, nargs="*", default=[20, 40, 80], help="more depths, on 2 replicas")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    for replicas in options.replicas:
        report.save(f"sync_{replicas}replicas", run(replicas, options.depth, options.rounds, with_torchft=True))
    for depth in options.grow_to:
        report.save(f"sync_depth{depth}", run(2, depth, max(1, options.rounds // 3), with_torchft=False))


if __name__ == "__main__":
    main()
