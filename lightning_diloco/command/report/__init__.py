"""The `report` command: writes one HTML page about one or several runs."""

import argparse
from importlib.util import find_spec

from lightning_diloco.command.report.finding import read_runs
from lightning_diloco.storage.folder import split_url

SUMMARY = "Write an HTML page that shows where the time of one or several runs went, and what they learned."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a CSVLogger's or TensorBoard's folder, or a run's bucket")
    add("--output", default="report.html", help="the page to write, by default report.html")


def run(options: argparse.Namespace) -> int:
    if not (find_spec("matplotlib") and find_spec("google") and find_spec("google.protobuf")):
        raise ValueError('`report` needs matplotlib and protobuf. Install lightning-diloco with its "report" extra.')
    from lightning_diloco.command.report.page import render

    folder, name = split_url(options.output)
    if not name.lower().endswith((".html", ".htm")):
        raise ValueError(f"--output must end in .html, so that it replaces no log, but is {options.output}.")
    folder.write(name, render(read_runs(options.paths)).encode(errors="replace"))
    print(folder.url(name))
    return 0
