"""Loss and traffic against DDP's on the small task, with long rounds and int4. Nothing here is timed.

Every run is kept as it ends, and a run that is already in the results is not made again. Counting bytes needs root.
"""

import argparse
from typing import Any

import lightning as L
import torch.distributed as dist

from benchmarks import report
from benchmarks.methods import Recorder, fit
from benchmarks.runs import Run, Runs, percent_above
from tests import ranks
from tests.rigs.network import Link, keep_packets_in_order, linked_hosts

SEEDS = (0, 1, 2)
METHOD = "spectral-int4"
OPTIONS = {METHOD: {"sync_every": 200, "compression": "int4"}}
# DDP sends the same in every step, so a short run gives its bytes.
DDP_COUNTED_STEPS = 100


class Counter(L.Callback):
    """Reads the link's counter when training starts, after the ranks have met and agreed on the first weights."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.at_start = 0

    def on_train_start(self, *_: Any) -> None:
        dist.barrier()
        self.at_start = self._link.sent_bytes()
        dist.barrier()


def train(link: Link, method: str, seed: int, steps: int) -> Run:
    link.enter()
    keep_packets_in_order()
    ranks.join_process_group(timeout=900)
    recorder = Recorder()
    counter = Counter(link)
    limits = {"max_steps": steps, "val_check_interval": steps}
    fit(method, [recorder, counter], seed=seed, data_options={"validation_windows": 4096}, ours=OPTIONS, **limits)
    dist.barrier()
    sent = {"setup_bytes": counter.at_start, "training_bytes": link.sent_bytes() - counter.at_start}
    return {"loss": recorder.validations[-1]["loss"], **sent}


def show(runs: Runs, steps: int) -> None:
    ours = {"method": METHOD, "steps": steps}
    loss = runs.mean("loss", **ours)
    ddp_loss = runs.mean("loss", method="ddp", steps=steps)
    report.show("ddp: loss", ddp_loss)
    report.show(f"{METHOD}: loss", loss)
    report.show("    percent above DDP", percent_above(loss, ddp_loss), at_most=0)

    ddp = runs.matching(method="ddp", steps=DDP_COUNTED_STEPS)[0]
    ddp_bytes = ddp["training_bytes"] * steps / DDP_COUNTED_STEPS
    sent = runs.mean("training_bytes", **ours)
    report.show("ddp: MB sent in training, in both directions", ddp_bytes / 1e6)
    report.show(f"{METHOD}: MB sent in training, in both directions", sent / 1e6)
    report.show("    times fewer bytes than DDP", ddp_bytes / sent, at_least=600)
    with_setup = (ddp_bytes + ddp["setup_bytes"]) / (sent + runs.mean("setup_bytes", **ours))
    report.show("    the same, with the bytes of the set-up on both sides", with_setup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    planned = [{"method": "ddp", "seed": SEEDS[0], "steps": DDP_COUNTED_STEPS}]
    planned += [{"method": method, "seed": seed, "steps": steps} for seed in SEEDS for method in ("ddp", METHOD)]
    runs = Runs("quality")
    for run in runs.missing(planned):
        with linked_hosts() as link:
            runs.add([run], ranks.run(train, 2, link, **run, nodes=2, timeout=3600)[:1])
    show(runs, steps)


if __name__ == "__main__":
    main()
