"""Measures jobs to compare `lightning-diloco plan` with, on another model and other links than `speed` uses."""

from benchmarks import report
from benchmarks.speed import compare

MODEL = {"width": 192, "depth": 3}
ROUNDS = dict.fromkeys(["ddp", "diloco", "diloco-int4-streaming"], 5)
# Mbit/s, by the milliseconds of a round trip.
LINKS = {0: (200, 50, 8), 40: (200, 50), 200: (300, 30)}


def main() -> None:
    rows = [row for delay, rates in LINKS.items() for row in compare(ROUNDS, rates, delay, batch_size=4, model=MODEL)]
    report.save("plan_check", {"rows": rows})


if __name__ == "__main__":
    main()
