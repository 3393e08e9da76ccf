"""One blocking sync over a link with delay, against the link's limit and against torchft."""

import argparse
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import report
from benchmarks.probes import DEPTH, Subject, bytes_of, take_turns, wide_model
from lightning_diloco import OuterLoop
from lightning_diloco.algorithm.codecs import CODECS
from tests import ranks
from tests.rigs.network import Link
from tests.rigs.tunnel import far_hosts

# As a multiple of the limit: the bytes at the link's rate, and one round trip.
TARGETS = {"fp32": 1.15, "int4": 1.8}
RANKS = 4


def measure(link: Link, subjects_options: dict[str, dict[str, Any]], with_torchft: bool, rounds: int) -> dict[str, Any]:
    address = link.enter().address
    ranks.join_process_group()
    subjects = {}
    size = torch.distributed.get_world_size() // 2
    for name, options in subjects_options.items():
        model = wide_model(DEPTH)
        subjects[name] = Subject(
            model, OuterLoop(model, sync_every=1, ranks_per_replica=size, **{"merge": "mean"} | options).step, size
        )
    with ExitStack() as stack:
        if with_torchft:
            from benchmarks.peers import torchft_diloco

            theirs = wide_model(DEPTH)
            inner = torch.optim.SGD(theirs.parameters())
            stack.enter_context(torchft_diloco([theirs], inner, address, sync_every=1))
            subjects["torchft"] = Subject(theirs, inner.step)
        results = take_turns(subjects, rounds, link.sent_bytes)
    # Between its turns a subject's connections are silent for many seconds, as in a real round. Here they never rest.
    for name in filter(TARGETS.__contains__, subjects):
        results[f"{name}, back to back"] = take_turns({name: subjects[name]}, rounds, link.sent_bytes)[name]
    return {"model_bytes": bytes_of(model), **results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=500)
    parser.add_argument("--round-trip-ms", type=int, default=100)
    parser.add_argument("--connections", type=int, nargs="*", default=[1], help="to try beside the default")
    parser.add_argument("--no-torchft", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    defaults: dict[str, dict[str, Any]] = {"fp32": {}, "int4": {"compression": "int4"}}
    subjects = defaults | {f"{name}, spectral": its | {"merge": "spectral"} for name, its in defaults.items()}
    subjects |= {
        f"{name}, {count} connections": its | {"outer_connections": count}
        for count in options.connections
        for name, its in defaults.items()
    }
    with far_hosts(options.mbit, options.round_trip_ms) as link:
        arguments = link, subjects, not options.no_torchft, options.rounds
        results = ranks.run(measure, 2, *arguments, nodes=2, timeout=1800)[0]
        several = {f"{name}, {RANKS} ranks a replica": its for name, its in defaults.items()}
        results |= ranks.run(measure, 2 * RANKS, link, several, False, options.rounds, nodes=2, timeout=1800)[0]
    without_rest = {f"{name}, back to back": its for name, its in defaults.items()}
    for name, its in (subjects | without_rest | several).items():
        payload = CODECS[its.get("compression")]().size(results["model_bytes"] // 4, torch.float32)
        limit = results[name]["limit_seconds"] = 8 * payload / (1e6 * options.mbit) + options.round_trip_ms / 1000
        seconds = results[name]["seconds"]
        report.show(f"{name}: {seconds:.2f} s, as a multiple of the limit", seconds / limit, at_most=TARGETS.get(name))
    if not options.no_torchft:
        report.show("torchft's time / ours", results["torchft"]["seconds"] / results["fp32"]["seconds"], at_least=2)
    report.save("far_link", {"mbit": options.mbit, "round_trip_ms": options.round_trip_ms, **results})


if __name__ == "__main__":
    main()
