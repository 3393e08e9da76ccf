"""Draws a report's plots as SVG. No text from a log goes into them: the page writes the legends."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import matplotlib.colors
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from lightning_diloco.command.report.run_log import RunLog, Series

COLOURS = [matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](2 * n % 20 + n // 10)) for n in range(20)]
_OF_PART = {"computing": "#4c9f70", "transfer": "#e08e45", "waiting": "#c8553d", "saving": "#6f7fb8"}
# A plot is about this many pixels wide, so more points would only make the page larger.
_MOST_POINTS = 400
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "diloco",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# By label: a colour.
Legend = dict[str, str]


class Plot(NamedTuple):
    title: str
    svg: str
    legend: Legend
    note: str


def plots_of_all(runs: Sequence[RunLog]) -> Iterator[Plot]:
    """Yield the plots in which all runs are drawn together."""
    note = "Lines are the training loss, and dots the validation loss."
    untimed = [str(number) for number, run in enumerate(runs, 1) if run.metrics and run.seconds_at(np.empty(0)) is None]
    lacking = f" The log of run {', '.join(untimed)} has no times." * bool(untimed)
    yield from _plot("Loss by step", "step", note, lambda axes: _draw_losses(axes, runs, by_time=False))
    yield from _plot("Loss by time", "minutes", note + lacking, lambda axes: _draw_losses(axes, runs, by_time=True))
    yield from _plot("Traffic", "step", "What each replica has sent so far.", lambda axes: _draw_traffic(axes, runs))


def plots_of(run: RunLog) -> Iterator[Plot]:
    yield from _plot("Time of each round", "step", "In seconds.", lambda axes: _draw_rounds(axes, run))
    speeds = {f"replica {number}": series for number, series in run.by_replica("step_seconds").items()}
    yield from _plot("Speed of the replicas", "step", "Seconds a step.", lambda axes: _draw_lines(axes, speeds))
    norms = {"distance from their mean": run.own("drift"), "their mean's move": run.own("pseudo_gradient_norm")}
    note = "If the distance is far above the move, the replicas disagree, and shorter rounds help."
    yield from _plot("Disagreement of the replicas", "step", note, lambda axes: _draw_lines(axes, norms))
    note = "Each site's share in the updates. A site has no band while it is away."
    yield from _plot("Sites", "step", note, lambda axes: _draw_shares(axes, run))


def _plot(title: str, x_label: str, note: str, draw: Callable[[Axes], Legend]) -> Iterator[Plot]:
    """Yield the plot, unless there is nothing to draw."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.4, 2.7), layout="constrained")
        axes = figure.subplots()
        if not (legend := draw(axes)):
            return
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_label == "step"))
        if x_label == "step":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.2)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    yield Plot(title, svg[svg.index("<svg") :], legend, note)


def _thinned(values: np.ndarray) -> np.ndarray:
    """Average neighbours until few enough are left."""
    count = len(values)
    if count <= _MOST_POINTS:
        return values
    starts = np.arange(_MOST_POINTS) * count // _MOST_POINTS
    return np.add.reduceat(values, starts) / np.diff(starts, append=count)


def _drawable(series: Series) -> Series:
    """Leave out NaN, and the values near the end of the floats, on which an axis would overflow."""
    is_kept = np.abs(series.values) < 1e100
    return Series(series.steps[is_kept], series.values[is_kept])


def _line(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    axes.plot(_thinned(x), _thinned(y), color=colour, linewidth=1.2, marker="." if len(x) == 1 else None)


def _draw_losses(axes: Axes, runs: Sequence[RunLog], by_time: bool) -> Legend:
    legend = {}
    for number, (run, colour) in enumerate(zip(runs, COLOURS, strict=False), 1):
        for of_validation in (False, True):
            steps, values = _drawable(run.loss(of_validation))
            seconds = run.seconds_at(steps)
            if not len(steps) or (by_time and seconds is None):
                continue
            x = seconds / 60 if by_time and seconds is not None else steps
            if of_validation:
                axes.plot(_thinned(x), _thinned(values), "o", color=colour, markersize=4, markeredgecolor="white")
            else:
                _line(axes, x, values, colour)
            legend[f"{number}. {run.name}"] = colour
    low, high = axes.dataLim.intervaly
    if legend and 0 < 100 * low < high:
        axes.set_yscale("log")
    return legend


def _draw_traffic(axes: Axes, runs: Sequence[RunLog]) -> Legend:
    legend = {}
    for number, (run, colour) in enumerate(zip(runs, COLOURS, strict=False), 1):
        steps, sent = _drawable(run.own("bytes_sent"))
        if len(steps):
            _line(axes, steps, sent.cumsum(), colour)
            legend[f"{number}. {run.name}"] = colour
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.set_ylim(bottom=0)
    return legend


def _draw_lines(axes: Axes, lines: Mapping[str, Series]) -> Legend:
    """Draw the lines. Of more than there are colours, draw those with the highest values."""
    known = {label: drawable for label, series in lines.items() if len((drawable := _drawable(series)).steps)}
    shown = sorted(known, key=lambda label: -known[label].values.mean())[: len(COLOURS)]
    legend = dict(zip((label for label in known if label in shown), COLOURS, strict=False))
    for label, colour in legend.items():
        _line(axes, *known[label], colour)
    axes.set_ylim(bottom=0)
    return legend


def _stack(axes: Axes, steps: np.ndarray, layers: Sequence[np.ndarray], colours: Sequence[str]) -> None:
    """Draw each value as a band that reaches back to the step before."""
    ends = _thinned(steps)
    first = max(0, ends[0] - (ends[1] - ends[0])) if len(ends) > 1 else 0
    heights = [np.append(thinned[0], thinned) for thinned in map(_thinned, layers)]
    axes.stackplot(np.append(first, ends), heights, colors=colours, step="pre", linewidth=0)


def _draw_rounds(axes: Axes, run: RunLog) -> Legend:
    if not run.parts:
        return {}
    _stack(axes, run.round_seconds.steps, list(run.parts.values()), list(_OF_PART.values()))
    return _OF_PART


def _draw_shares(axes: Axes, run: RunLog) -> Legend:
    shares = run.by_replica("share")
    if not shares:
        return {}
    steps = np.unique(np.concatenate([series.steps for series in shares.values()]))
    colours = [COLOURS[position % len(COLOURS)] for position in range(len(shares))]
    _stack(axes, steps, [np.clip(series.at(steps), 0, 1) for series in shares.values()], colours)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 1)
    return {f"replica {number}": colour for number, colour in zip(shares, COLOURS, strict=False)}
