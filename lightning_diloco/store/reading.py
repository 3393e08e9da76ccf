"""Describes a run, live or ended, and reads its weights. Nothing here writes."""

import math
import os
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_diloco.names import listed
from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store import version1
from lightning_diloco.store.bucket import chronicle
from lightning_diloco.store.bucket.chronicle import SyncEntry
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import RUN, RunPosition
from lightning_diloco.store.data import ranges
from lightning_diloco.store.profiles import hyperparameters_in
from lightning_diloco.store.protocol.lease import living_sites
from lightning_diloco.store.stored_run import ReadableRun, StoredRun
from lightning_diloco.weights import extra_state

T = TypeVar("T")
Url = str | os.PathLike
Options = dict[str, Any] | None

_STATUS = (
    "step",
    "steps_per_second",
    "loss",
    "pseudo_gradient_norm",
    "upload_seconds",
    "download_seconds",
    "waiting_seconds",
)


def open_run(files: RunFiles) -> ReadableRun | None:
    """Return the run in a bucket, whatever its format version, or None if there is none yet."""
    if old := version1.open_run(files):
        return old
    run = files.run()
    return StoredRun(files, run) if run else None


def is_run(url: Url, storage_options: Options = None) -> bool:
    with suppress(NotADirectoryError):
        return _files(url, storage_options).read(RUN) is not None
    return False


def describe_run(url: Url, storage_options: Options = None, verify: bool = True) -> dict[str, Any]:
    """Describe a run as a dict of plain values.

    With `verify`, "problems" lists what is damaged, and "bytes" gives the size of all the run's files.
    """

    def describe(run: ReadableRun) -> dict[str, Any]:
        if not verify:
            return _facts(run) | {"problems": []}
        return _facts(run) | {"problems": run.problems(), "bytes": _size(Folder(url, storage_options), "")}

    return _read_live(url, storage_options, describe, is_sound=lambda facts: not facts["problems"])


def describe_sites(url: Url, storage_options: Options = None) -> dict[int, dict[str, Any]]:
    """Return the last status of each replica's newest job. Detecting a dead job takes three heartbeat periods."""
    files, run = _open(url, storage_options)
    seen = run.heartbeats(int(match[0]) for match in files.names("replicas", r"\d+"))
    living = living_sites(files.clock, seen, run.heartbeats, beats=3)
    return {
        replica: {"alive": replica in living and not beat.left, "left": beat.left}
        | {name: beat.status.get(name) for name in _STATUS}
        for replica, beat in (seen | run.heartbeats(seen)).items()
    }


def read_global_weights(url: Url, storage_options: Options = None, warns_of_frozen: bool = True) -> dict[str, Tensor]:
    """Return the model's `state_dict` after the newest sync, without frozen parameters that no site has stored."""
    model, (values, step, stale_reason) = _read_live(
        url, storage_options, lambda run: (run.model, run.values()), is_sound=lambda found: not found[1].stale_reason
    )
    if stale_reason:
        warnings.warn(
            f"These are the weights of step {step}, the last sound state that can be rebuilt: {stale_reason}.",
            stacklevel=2,
        )
    if warns_of_frozen and (absent := {name for name in model.names if name not in values}):
        warnings.warn(
            f"The frozen {listed(absent)} are left out: every site has them, so the run does not. Load these weights "
            "over the base model with `strict=False`, or export a site's checkpoint instead.",
            stacklevel=2,
        )
    for name in values.keys() & model.names:
        is_pairs = model.dtypes[name].is_complex and not values[name].is_complex()
        flat = torch.view_as_complex(values[name].view(-1, 2)) if is_pairs else values[name]
        values[name] = flat.view(model.description["tensors"][name][0]).to(model.dtypes[name])
    weights = {key: values[name] for key, name in model.description["keys"].items() if name in values}
    keys = (key for key in model.description.get("extra_state", ()) if key in values)
    return weights | {key: extra_state.decode(values[key]) for key in keys}


def read_syncs(url: Url, storage_options: Options = None) -> list[SyncEntry]:
    """Return what is known of each sync of a run. A run of format version 1 has recorded nothing."""
    files, run = _open(url, storage_options)
    return chronicle.all_syncs(files) if isinstance(run, StoredRun) else []


def validations_in(figures_of_sites: Iterable[Mapping[str, Any]]) -> dict[int, float]:
    """Return the median of the sites' validation losses, by step."""
    losses = defaultdict(list)
    for figures in figures_of_sites:
        step, loss = figures.get("validation_step"), figures.get("validation_loss")
        if isinstance(step, int | float) and isinstance(loss, int | float):
            losses[int(step)].append(loss)
    return {step: statistics.median(values) for step, values in losses.items()}


def read_settings(url: Url, storage_options: Options = None) -> dict[str, Any]:
    """Return the run's current settings."""
    return _read_live(url, storage_options, lambda run: run.overview().newest.plan.settings, is_sound=bool)


def read_hyperparameters(url: Url, storage_options: Options = None) -> dict[str, Any]:
    """Return the hyperparameters that a run of version 2 began with, as the entries of a Lightning checkpoint."""
    _, run = _open(url, storage_options)
    if not run.profile.hyperparameters:
        return {}
    values, others = hyperparameters_in(run.profile)
    if others:
        warnings.warn(
            f"The hyperparameters {listed(others)} are objects, which a run doesn't store. Pass them when you load.",
            stacklevel=2,
        )
    return {"hyper_parameters": values} | ({"hparams_name": run.hparams_name} if run.hparams_name else {})


def _files(url: Url, storage_options: Options) -> RunFiles:
    return RunFiles(Folder(url, storage_options), Clock(), retries_forever=False)


def _open(url: Url, storage_options: Options) -> tuple[RunFiles, ReadableRun]:
    files = _files(url, storage_options)
    if run := open_run(files):
        return files, run
    raise FileNotFoundError(f"{files.store.url()} holds no {RUN}. Give the URL that `StoreExchange` was given.")


def _read_live(url: Url, options: Options, read: Callable[[ReadableRun], T], is_sound: Callable[[T], bool]) -> T:
    """Call `read` on a run that may be live.

    Clean-up doesn't wait for readers. So a read that finds damage is repeated if the floor has risen meanwhile.
    """
    files, run = _open(url, options)
    for _ in range(4):
        floor = files.floor()
        with suppress(DamagedError):
            if is_sound(result := read(run)) or files.floor() == floor:
                return result
    return read(run)


def _facts(run: ReadableRun) -> dict[str, Any]:
    overview = run.overview()
    model = run.model
    last, plan = overview.newest
    members = [member.replica for member in overview.last_sync.manifest.members]
    # Recent shares count from the oldest snapshot, which is between one and two snapshot intervals old.
    earlier_totals = [*overview.oldest_snapshot.manifest.credits_by_replica, *[0] * len(last.totals)]
    credits = last.credits_by_replica
    recent = [now - then for now, then in zip(credits, earlier_totals, strict=False)]
    limit = plan.settings.get("max_steps", -1)
    validation_step, validation_loss = _latest_validation(run, overview.last_sync)
    return {
        "format_version": run.format_version,
        "step": last.step,
        "max_steps": limit if limit > 0 else None,
        "round": plan.schedule.round_of(last.step) if last.step else 0,
        "ended": last.final,
        "ended_by": last.ended_by,
        "reason": last.reason if last.final else None,
        "settings": plan.settings,
        "parameters": sum(math.prod(model.description["tensors"][name][0]) for name in model.names),
        "snapshot_step": overview.newest_snapshot.manifest.step,
        "recent_since_step": overview.oldest_snapshot.manifest.step,
        "replicas": [
            {
                "samples": total,
                "share": credits[replica] / (sum(credits) or 1),
                "recent_share": recent[replica] / (sum(recent) or 1),
                "in_last_sync": replica in members if members else None,
            }
            for replica, total in enumerate(last.totals)
        ],
        "snapshot_bytes": overview.snapshot_bytes,
        "validation_loss": validation_loss,
        "validation_step": validation_step,
        "seconds_left": None if last.final else _seconds_left(overview.newest),
    }


def _latest_validation(run: ReadableRun, last_sync: RunPosition) -> tuple[int, float] | tuple[None, None]:
    """Return the step and the loss. Only the heartbeats know of a validation after the last sync."""
    figures = {marker.replica: marker.figures for marker in last_sync.manifest.attending}
    for replica, beat in run.heartbeats(list(figures)).items():
        if "validation_step" in beat.status:
            figures[replica] = beat.status
    return max(validations_in(figures.values()).items(), default=(None, None))


def _median_figure(position: RunPosition, name: str) -> float | None:
    values = [marker.figures[name] for marker in position.manifest.attending if name in marker.figures]
    return statistics.median(values) if values else None


def _seconds_left(position: RunPosition) -> float | None:
    """Estimate the time to the run's end, at the speed of its latest round."""
    last, plan = position
    steps = []
    if (limit := plan.settings.get("max_steps", -1)) > 0:
        steps.append(max(0, limit - last.step))
    rate = sum(marker.data.rate for marker in last.attending if marker.data)
    if last.ledger and plan.max_epochs > 0 and rate:
        undealt = max(0, plan.max_epochs - last.ledger.next_epoch) * last.ledger.order.epoch_size
        steps.append((ranges.size(last.ledger.remaining) + undealt) / rate)
    round_seconds = _median_figure(position, "round_seconds")
    return min(steps) * round_seconds / plan.settings["sync_every"] if steps and round_seconds else None


def _size(folder: Folder, name: str) -> int:
    return sum(
        _size(folder, f"{name}/{child}".lstrip("/")) if entry["type"] == "directory" else entry["size"]
        for child, entry in folder.entries(name).items()
    )
