"""Validation loss against wall-clock time, for the small task on a capped link."""

import argparse

from benchmarks import report
from benchmarks.methods import METHODS, SYNC_EVERY, Recorder, fit
from tests import ranks
from tests.rigs.network import Link, linked_hosts

# Right after a round, so that the peers too are scored on synced weights.
VALIDATE_EVERY = 2 * SYNC_EVERY
DATA = {"validation_windows": 256}


def train(link: Link, method: str, steps: int) -> list[dict[str, float]]:
    address = link.enter().address
    ranks.join_process_group(timeout=900)
    recorder, interval = Recorder(), min(steps, VALIDATE_EVERY)
    fit(method, [recorder], address=address, data_options=DATA, max_steps=steps, val_check_interval=interval)
    return recorder.validations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=20)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=int, default=15 * VALIDATE_EVERY)
    parser.add_argument("--ddp-steps", type=int, default=3 * VALIDATE_EVERY, help="fewer, to take about as long")
    options = parser.parse_args()
    for method in options.methods:
        steps = options.ddp_steps if method == "ddp" else options.steps
        with linked_hosts(options.mbit) as link:
            points = ranks.run(train, 2, link, method, steps, nodes=2, timeout=3600)[0]
        report.show(f"{method}: loss after {steps} steps and {points[-1]['seconds']:.1f} s", points[-1]["loss"])
        columns = {key: [point[key] for point in points] for key in points[0]}
        report.save(f"time_to_loss_{method}", {"method": method, "mbit": options.mbit, "replicas": 2, **columns})


if __name__ == "__main__":
    main()
