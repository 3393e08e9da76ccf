"""Lays a report out as one HTML page, which has no script and loads nothing."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from lightning_diloco.command.report.plots import COLOURS, Plot, plots_of, plots_of_all
from lightning_diloco.command.report.run_log import RunLog
from lightning_diloco.command.report.verdict import comparison, verdict

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>DiLoCo report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2329; background: #f5f6f8; margin: 0; overflow-wrap: anywhere }
main { max-width: 1280px; margin: auto; padding: 8px 16px 32px }
h1 { font-size: 24px } h2 { font-size: 17px; margin: 24px 0 8px } h3 { font-size: 14px; margin: 0 0 4px }
.verdict, figure { background: white; border: 1px solid #dde1e6; border-radius: 8px; padding: 12px 16px; margin: 0 }
.verdict { border-left-width: 6px; margin-bottom: 12px } .verdict p { margin: 0 }
.plots { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(min(100%, 360px), 1fr)) }
svg { display: block; width: 100%; height: auto }
figcaption, ul { font-size: 13px; color: #56606b; margin: 4px 0 0; padding: 0 }
li { display: inline-block; margin-right: 12px }
li span { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 5px }
code { background: #eef0f3; border-radius: 3px; padding: 0 3px }
</style>
"""


def render(runs: Sequence[RunLog]) -> str:
    titles = [f"{number}. {escape(run.name)}" for number, run in enumerate(runs, 1)]
    parts = [_HEAD, "<main><h1>DiLoCo report</h1>", *map(_verdict, runs, titles, COLOURS)]
    parts += [f"<p>{escape(comparison(runs))}</p>", _grid(plots_of_all(runs))]
    for run, title in zip(runs, titles, strict=True):
        if plots := list(plots_of(run)):
            parts += [f"<h2>{title}</h2>", _grid(plots)]
    return "\n".join([*parts, "</main></html>\n"])


def _verdict(run: RunLog, title: str, colour: str) -> str:
    headline, *rest = (re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(sentence)) for sentence in verdict(run))
    return (
        f'<section class="verdict" style="border-left-color: {colour}"><h3>{title}</h3>'
        f"<p><strong>{headline}</strong> {' '.join(rest)}</p></section>"
    )


def _grid(plots: Iterable[Plot]) -> str:
    return f'<div class="plots">{"".join(map(_figure, plots))}</div>'


def _figure(plot: Plot) -> str:
    items = (
        f'<li><span style="background: {colour}"></span>{escape(label)}</li>' for label, colour in plot.legend.items()
    )
    return (
        f"<figure><h3>{plot.title}</h3>{plot.svg}<ul>{''.join(items)}</ul><figcaption>{plot.note}</figcaption></figure>"
    )
