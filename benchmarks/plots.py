"""Draws the saved results of `speed`, `time_to_loss` and `replicas`."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import replicas, report
from benchmarks.runs import Runs

STYLES = {
    "diloco-auto": {"label": "lightning-diloco, diloco_auto", "color": "#cc79a7", "linewidth": 2.6},
    "diloco-int4-streaming": {
        "label": "lightning-diloco, mean, int4 + streaming",
        "color": "#0072b2",
        "linewidth": 2.6,
    },
    "diloco": {"label": "lightning-diloco, mean", "color": "#56b4e9", "linewidth": 2.6},
    "torchft-streaming": {"label": "torchft, streaming", "color": "#d55e00", "linestyle": "--"},
    "torchft": {"label": "torchft", "color": "#e69f00", "linestyle": "--"},
    "post-local-sgd": {"label": "post-local SGD", "color": "#009e73", "linestyle": ":"},
    "ddp": {"label": "Lightning DDP", "color": "#444444"},
}


def draw_speed(figure: Figure) -> None:
    rows = [row for run in report.load("speed_*") for row in run["rows"]]
    delays = sorted({row["round_trip_ms"] for row in rows})
    for delay, axes in zip(delays, figure.subplots(1, len(delays), sharey=True, squeeze=False)[0], strict=True):
        _draw_link(axes, [row for row in rows if row["round_trip_ms"] == delay])
        axes.set_title(f"{delay} ms round trip" if delay else "no delay", fontsize="medium")
    step_ms = round(1000 * statistics.mean(row["no_sync_step_seconds"] for row in rows), -1)
    job = f"{rows[0]['model_bytes'] / 4e6:.1f}M parameters, {step_ms:.0f} ms steps, 2 replicas"
    figure.suptitle(f"Training speed: {job}")
    figure.axes[0].set(ylabel="% of the speed without sync", ylim=(0, None))


def _draw_link(axes: Axes, rows: list[dict[str, Any]]) -> None:
    for method, style in STYLES.items():
        if points := sorted((row["mbit"], 100 * row["share"]) for row in rows if row["method"] == method):
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, **style)
    rates = sorted({row["mbit"] for row in rows})
    axes.set_xscale("log")
    axes.set_xticks(rates, list(map(str, rates)))
    axes.minorticks_off()
    axes.set_xlabel("link (Mbit/s)")


def draw_time_to_loss(figure: Figure) -> None:
    axes = figure.subplots()
    runs = {run["method"]: run for run in report.load("time_to_loss_*")}
    for method, style in STYLES.items():
        if run := runs.get(method):
            axes.plot(run["seconds"], run["loss"], marker="o", markersize=4, markevery=[-1], **style)
    axes.set_xlim(left=0)
    title = f"The small task at {next(iter(runs.values()))['mbit']} Mbit/s, 2 replicas"
    axes.set(xlabel="wall-clock time (s)", ylabel="validation loss", title=title)


def draw_replicas(figure: Figure) -> None:
    axes = figure.subplots()
    runs = Runs("replicas_text")
    counts = list(replicas.WINDOWS)
    for method, style in (
        ("spectral", STYLES["diloco-int4-streaming"] | {"label": "lightning-diloco, defaults"}),
        ("mean", STYLES["diloco"] | {"label": 'lightning-diloco, merge="mean"'}),
        ("ddp", STYLES["ddp"]),
    ):
        axes.plot(counts, [replicas.text_loss(runs, method, count) for count in counts], marker="o", **style)
    best = [replicas.text_loss(runs, "ddp", count, replicas.best_ddp_rate(runs, count)) for count in counts]
    axes.plot(counts, best, marker="o", linestyle=":", **STYLES["ddp"] | {"label": "DDP at its best learning rate"})
    axes.set_xscale("log")
    axes.set_xticks(counts, list(map(str, counts)))
    axes.minorticks_off()
    axes.set(xlabel="replicas", ylabel="validation loss", title="The small task, at equal tokens for each count")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    folder = parser.parse_args().folder
    for name, draw in (("speed", draw_speed), ("time_to_loss", draw_time_to_loss), ("replicas", draw_replicas)):
        figure = Figure(figsize=(7.5, 4.8), layout="constrained")
        draw(figure)
        for axes in figure.axes:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        legend = figure.axes[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False, fontsize="small")
        figure.savefig(folder / f"{name}.png", dpi=110)
        print(f"Drew {folder / name}.png")


if __name__ == "__main__":
    main()
