"""What a round costs one site among 2 to 16, on MinIO. Each site's traffic is counted by a proxy of its own.

The sites don't train: they move every weight and sync, so that each round is one sync and nothing else.
"""

import argparse
import os
import re
import statistics
import time
import zlib
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from benchmarks import probes, report
from lightning_diloco import OuterLoop, StoreExchange
from lightning_diloco.algorithm.codecs import CODECS
from lightning_diloco.store.reading import is_run
from tests import ranks
from tests.rigs.proxy import FaultyProxy, Passage
from tests.rigs.s3 import Bucket, aws_environment, minio_server

# A block has 12.6 MB.
SMALL, LARGE = 8, 80
# The first holds the start, and isn't counted.
ROUNDS = 3


class Case(NamedTuple):
    sites: int
    depth: int = SMALL
    compression: str | None = None
    ranks: int = 1
    # The blocks that are frozen, and the seconds that the proxy adds to each request.
    frozen: int = 0
    delay: float = 0.0
    merge: str = "mean"


CASES = {
    **{f"{sites}": Case(sites) for sites in (2, 4, 8, 16)},
    **{f"{sites}-int4": Case(sites, compression="int4") for sites in (2, 8)},
    "2-ranks": Case(2, depth=LARGE // 2, ranks=2),
    "2-frozen": Case(2, frozen=SMALL - 1),
    "2-far": Case(2, compression="int4", delay=0.25),
    "2-far-tiny": Case(2, depth=0, delay=0.25),
    "2-1GB": Case(2, depth=LARGE),
    **{f"{sites}-spectral": Case(sites, merge="spectral") for sites in (2, 8)},
    "2-int4-spectral": Case(2, compression="int4", merge="spectral"),
}


def site(url: str, replica: int, case: Case) -> dict[str, Any]:
    ranks.join_process_group()
    model = probes.wide_model(case.depth)
    model.blocks[: case.frozen].requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_run(url)  # the S3 client's own memory is the same for any model
    before, code_before = probes.reset_peak_memory(), probes.resident_code()
    # So that the peak includes a snapshot that is written beside a sync.
    options = {"min_replicas": case.sites, "grace_seconds": 600, "snapshot_every_n_rounds": ROUNDS - 1}
    exchange = StoreExchange(url, replica=replica, replicas=case.sites, **options)
    loop, marks = OuterLoop(model, exchange=exchange, sync_every=1, merge=case.merge, compression=case.compression), []
    for _ in range(ROUNDS):
        with torch.no_grad():
            for parameter in trained:
                parameter.mul_(1 + 1e-3 * (1 + replica / case.sites))
        loop.step()
        marks.append((time.monotonic(), time.process_time()))
    loop.finish()
    dist.barrier()
    return {
        "memory": probes.peak_memory() - before,
        "code": probes.resident_code() - code_before,
        "marks": marks,
        "trained_bytes": sum(parameter.nbytes for parameter in trained),
        "frozen_bytes": probes.bytes_of(model) - sum(parameter.nbytes for parameter in trained),
        "weights": [zlib.crc32(parameter.detach().numpy()) for parameter in model.parameters()],
    }


def costs(passages: list[Passage], results: list[dict[str, Any]]) -> dict[str, float]:
    """Of one site. Those of a round are medians."""
    spans = list(pairwise(results[0]["marks"]))
    counted = [each for each in passages if not re.search(r"snapshots/[\d-]+/", each.path)]
    rounds = [[each for each in counted if start[0] < each.at <= end[0]] for start, end in spans]
    return {
        "bytes_up": statistics.median(sum(each.up for each in its) for its in rounds),
        "bytes_down": statistics.median(sum(each.down for each in its) for its in rounds),
        "requests": statistics.median(map(len, rounds)),
        "seconds": statistics.median(end[0] - start[0] for start, end in spans),
        "cpu_seconds": statistics.median(end[1] - start[1] for start, end in spans),
        "memory": sum(result["memory"] for result in results),
        "memory_without_code": sum(result["memory"] - result["code"] for result in results),
        "frozen_bytes_moved": sum(each.up + each.down for each in passages if re.search(r"frozen/.*slice", each.path)),
        "bytes_in_all": sum(each.up + each.down for each in passages),
    }


def measure(case: Case) -> dict[str, Any]:
    """Each figure is that of the site for which it is largest."""
    with minio_server() as endpoint, ExitStack() as stack:
        os.environ.update(aws_environment(endpoint))
        url = f"{Bucket(endpoint).url}/run"
        proxies = [stack.enter_context(FaultyProxy(endpoint, case.delay)) for _ in range(case.sites)]
        jobs = [
            ranks.Job(site, case.ranks, url, replica, case, env=aws_environment(proxy.endpoint))
            for replica, proxy in enumerate(proxies)
        ]
        sites = [[outcome.value for outcome in ranks.succeeded(job.wait(1800))] for job in jobs]
    first, codec = sites[0][0], CODECS[case.compression]()
    if any(result["weights"] != first["weights"] for results in sites for result in results):
        raise RuntimeError("The sites' weights differ at the end.")
    by_site = [costs(proxy.passages, results) for proxy, results in zip(proxies, sites, strict=True)]
    values = first["trained_bytes"] // 4
    return {
        **case._asdict(),
        **{name: first[name] for name in ("trained_bytes", "frozen_bytes")},
        "payload_bytes": codec.size(values + -values % codec.multiple, torch.float32),
        **{name: max(its[name] for its in by_site) for name in by_site[0]},
    }


def show(name: str, row: dict[str, Any]) -> None:
    if row["delay"]:
        report.show(f"{name}: a sync's time, in delays of a request", row["seconds"] / row["delay"])
        return
    for way in ("up", "down"):
        report.show(f"{name}: payloads {way} a round", row[f"bytes_{way}"] / row["payload_bytes"], at_most=2.2)
    report.show(f"{name}: requests a round", row["requests"])
    if row["frozen"]:
        report.show(f"{name}: bytes of the frozen base that were moved", row["frozen_bytes_moved"], at_most=0)
    else:
        limit = 4 + CODECS[row["compression"]]().wants_error_feedback
        report.show(f"{name}: peak memory, in models", row["memory_without_code"] / row["trained_bytes"], at_most=limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    rows = {row["name"]: row for saved in report.load("scale_of_sites") for row in saved["rows"]}
    for name in parser.parse_args().cases:
        rows[name] = {"name": name} | measure(CASES[name])
        report.save("scale_of_sites", {"rounds": ROUNDS - 1, "rows": [rows[each] for each in CASES if each in rows]})
        show(name, rows[name])
    if "2" in rows and "16" in rows:
        report.show("requests at 16 sites over those at 2", rows["16"]["requests"] / rows["2"]["requests"], at_most=8)
        growth = rows["16"]["memory_without_code"] / rows["2"]["memory_without_code"]
        report.show("peak memory at 16 sites over that at 2", growth)


if __name__ == "__main__":
    main()
