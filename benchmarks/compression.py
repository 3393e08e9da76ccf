"""Bytes and seconds of one blocking sync under each codec, between two hosts on a capped link."""

import argparse
from typing import Any

from benchmarks import report
from benchmarks.probes import DEPTH, Subject, bytes_of, take_turns, wide_model
from lightning_diloco import OuterLoop
from tests import ranks
from tests.rigs.network import Link, linked_hosts

# How many times fewer bytes, and how many times faster, than fp32.
TARGETS = {"bf16": (1.95, None), "int8": (3.8, 2.5), "int4": (7.3, 2.5)}


def measure(link: Link, depth: int, rounds: int) -> dict[str, Any]:
    link.enter()
    ranks.join_process_group()
    subjects = {}
    for compression in (None, *TARGETS):
        model = wide_model(depth)
        subjects[compression or "fp32"] = Subject(
            model, OuterLoop(model, sync_every=1, merge="mean", compression=compression).step
        )
    return take_turns(subjects, rounds, link.sent_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=DEPTH, help="blocks of 12.6 MB in the model")
    parser.add_argument("--mbit", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with linked_hosts(options.mbit) as link:
        results = ranks.run(measure, 2, link, options.depth, options.rounds, nodes=2, timeout=3600)[0]
    for name, result in results.items():
        report.show(f"{name}: milliseconds", 1000 * result["seconds"])
    for name, (fewer, faster) in TARGETS.items():
        ratio = {key: results["fp32"][key] / results[name][key] for key in ("sent_bytes", "seconds")}
        report.show(f"{name}: times fewer bytes", ratio["sent_bytes"], at_least=fewer)
        report.show(f"{name}: times faster", ratio["seconds"], at_least=faster)
    setting = {"replicas": 2, "model_bytes": bytes_of(wide_model(options.depth)), "mbit": options.mbit}
    report.save("compression", setting | results)


if __name__ == "__main__":
    main()
