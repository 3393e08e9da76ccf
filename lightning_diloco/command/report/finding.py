"""Finds the runs at the paths that a report is given, and joins the logs of those that were resumed."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from lightning_diloco.command.report.bucket_log import read_bucket
from lightning_diloco.command.report.csv_log import read_csv
from lightning_diloco.command.report.run_log import Metrics, RunLog, continued, first_step
from lightning_diloco.names import format_bytes
from lightning_diloco.storage.folder import Folder, split_url
from lightning_diloco.store.reading import describe_run, is_run

_MOST_RUNS = 20
_MOST_FOLDERS = 1000
_MOST_BYTES = 2 * 10**9
# Deep enough for a `default_root_dir`, whose logs lie in lightning_logs/version_0.
_DEPTH = 3
_VERSION = re.compile(r"(version_)?\d+")


def read_runs(paths: Sequence[str]) -> list[RunLog]:
    runs = []
    for path in dict.fromkeys(paths):
        if not (found := _read_path(path)):
            raise FileNotFoundError(
                f"{path} holds no metrics.csv, no TensorBoard events and no run. Name a logger's folder, or the URL "
                "that `StoreExchange` was given. A run that has not logged yet has neither."
            )
        runs += found
    if len(runs) > _MOST_RUNS:
        raise ValueError(f"That is {len(runs)} runs, and a page shows at most {_MOST_RUNS}. Name their own folders.")
    return runs


def _read_path(path: str) -> list[RunLog]:
    folder = Folder(path)
    if folder.entries() or (folder.is_local and os.path.isdir(folder.root)):
        return list(_Search().runs_in(folder, path.rstrip("/"), _DEPTH))
    parent, name = split_url(folder.url())
    if name not in (entries := parent.entries()):
        raise FileNotFoundError(f"{path} does not exist.")
    return [RunLog(path, _read_file(parent, name, entries[name]["size"]))]


class _Search:
    def __init__(self) -> None:
        self._folders = 0

    def runs_in(self, folder: Folder, label: str, depth: int) -> Iterator[RunLog]:
        self._folders += 1
        if self._folders > _MOST_FOLDERS:
            raise ValueError(f"There are over {_MOST_FOLDERS} folders around {label}. Name the runs' own folders.")
        entries = folder.entries()
        if "run.json" in entries and is_run(folder.url()):
            facts = describe_run(folder.url(), verify=False)
            state = f"It has ended: {facts['reason']}." if facts["ended"] else "It has not ended."
            yield RunLog(label, read_bucket(folder.url(), facts), state)
            return
        if logs := _logs_in(folder):
            yield RunLog(label, reduce(continued, logs))
            return
        children = [name for name, entry in entries.items() if entry["type"] == "directory" and name[0] != "."]
        versions: list[RunLog] = []
        for name in sorted(children, key=lambda name: (len(name), name)) if depth else ():
            for run in self.runs_in(folder.child(name), f"{label}/{name}", depth - 1):
                if not _VERSION.fullmatch(name):
                    yield run
                elif versions and _resumes(run, versions[-1]):
                    joined = continued(versions[-1].metrics, run.metrics)
                    versions[-1] = RunLog(versions[-1].name, joined)
                else:
                    versions.append(run)
        yield from versions


def _resumes(later: RunLog, earlier: RunLog) -> bool:
    """Return whether a logger's next version goes on with a run, because it begins further on than a new run would."""
    if len(rounds := later.own("round").values):
        return bool(rounds[0] > 1) and earlier.is_diloco
    is_alike = bool(earlier.metrics) and later.is_diloco == earlier.is_diloco
    steps = max((series.steps for series in later.metrics.values()), key=len, default=np.empty(0))
    interval = steps[1] - steps[0] if len(steps) > 1 else first_step(earlier.metrics) + 1
    return is_alike and first_step(later.metrics) > max(interval, first_step(earlier.metrics))


def _logs_in(folder: Folder) -> list[Metrics]:
    """Read a logger's own files. TensorBoard has one for each start, and their names begin with the time."""
    files = {name: entry["size"] for name, entry in folder.entries().items() if entry["type"] != "directory"}
    names = sorted(name for name in files if _is_events(name)) or [name for name in files if name == "metrics.csv"]
    logs = [_read_file(folder, name, files[name]) for name in names]
    return [log for log in logs if log] or logs[:1]


def _is_events(name: str) -> bool:
    return name.startswith("events.out.tfevents")


def _read_file(folder: Folder, name: str, size: int) -> Metrics:
    url = folder.url(name)
    if size > _MOST_BYTES:
        raise ValueError(f"{url} has {format_bytes(size)}, and a log may have {format_bytes(_MOST_BYTES)}.")
    if not _is_events(name):
        return read_csv(folder.read(name), url)
    from lightning_diloco.command.report.tensorboard_log import read_events

    return read_events(folder.read(name), url)
