"""The `inspect` command: describes and verifies a checkpoint, a folder of checkpoints, or a run in a store."""

import argparse
import json
import math
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_diloco.checkpoint import search
from lightning_diloco.checkpoint.catalog import Catalog, size_in
from lightning_diloco.checkpoint.rank_files import RankFiles
from lightning_diloco.checkpoint.stored_weights import read_with_weights
from lightning_diloco.checkpoint.verification import is_as_saved
from lightning_diloco.comm.topology import Topology
from lightning_diloco.names import counted, format_bytes, format_seconds
from lightning_diloco.storage.folder import Folder, split_url
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.reading import describe_run, describe_sites, is_run

SUMMARY = "Describe and verify a checkpoint or a live run. Exits with 1 on damage."
ANY_RUN = "a .ckpt, a folder of checkpoints, or the URL of a run under StoreExchange"
# A folder with more subfolders than this is not searched for runs.
_MAX_FOLDERS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=ANY_RUN)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--watch",
        nargs="?",
        const=5.0,
        type=_seconds,
        metavar="SECONDS",
        help="refresh a run's state until it ends, without verifying it; with --json, one line each time",
    )


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"takes seconds above 0, not {text!r}. Put the path before --watch")
    return float(text)


def run(options: argparse.Namespace) -> int:
    if options.watch:
        return _watch(options.path, options.watch, options.json)
    facts = describe(options.path)
    print(json.dumps(facts, indent=2) if options.json else render(facts))
    return int(bool(facts["problems"]))


def _watch(path: str, seconds: float, as_json: bool) -> int:
    if (url := find_run(path)) is None:
        raise ValueError(f"--watch follows a run under StoreExchange, and {path} holds none.")
    clear = "\x1b[H\x1b[J" if sys.stdout.isatty() else "\n"
    while True:
        due = time.monotonic() + seconds
        facts = _describe_run(url, verify=False)
        print(json.dumps(facts) if as_json else clear + render(facts), flush=True)
        if facts["ended"]:
            return 0
        time.sleep(max(0.0, due - time.monotonic()))


def find_run(path: str) -> str | None:
    """Return the URL of the run at `path`, or of the only run in its subfolders, or None.

    The subfolders are searched only if `path` has no checkpoints of its own.
    """
    if is_run(path):
        return path
    folder = Folder(path)
    folders = [name for name, entry in folder.entries().items() if entry["type"] == "directory"]
    if len(folders) > _MAX_FOLDERS or any(name.endswith(".ckpt") for name in folder.entries()):
        return None
    runs = [folder.url(name) for name in sorted(folders) if is_run(folder.url(name))]
    if len(runs) > 1:
        raise ValueError(f"{path} holds several runs. Name one of them: {', '.join(runs)}.")
    return runs[0] if runs else None


def find(path: str) -> list[search.Candidate]:
    """List the checkpoint at `path`, or the checkpoints in that folder, newest first."""
    location = Folder(path)
    if not (entries := location.entries()):
        folder, name = split_url(location.url())
        folder.read(name, 0, 1)  # raises with the reason
        return search.starting_at(folder, name)[:1]
    if found := search.newest_first([location]):
        return found
    inside = ", ".join(sorted(entries)[:10])
    raise FileNotFoundError(f"{path} holds no checkpoint and no run, only: {inside}. Name a .ckpt or its folder.")


def weights_in(checkpoint: Mapping[str, Any], url: str) -> Mapping[str, Any]:
    weights = checkpoint.get("state_dict")
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise ValueError(f"{url} is no Lightning checkpoint: its `state_dict` does not map names to values.")
    return weights


def describe(path: str) -> dict[str, Any]:
    if url := find_run(path):
        return _describe_run(url, verify=True)
    saves: list[dict[str, Any]] = []
    while not saves:
        described = [(candidate.side, _describe_checkpoint(candidate)) for candidate in _distinct(_find_all(path))]
        # A live run may have removed or replaced a save while it was being read. Such a save is not damaged.
        current = {(candidate.side, candidate.url) for candidate in _find_all(path)}
        saves = [save for side, save in described if (side, save["url"]) in current or not save["problems"]]
    problems = [problem for save in saves for problem in save["problems"]]
    return {"kind": "checkpoints", "url": path, "checkpoints": saves, "problems": problems}


def _find_all(path: str) -> list[search.Candidate]:
    """Like `find`, but a folder of several sites' checkpoints gives those of every site."""
    folder = Folder(path)
    sites = sorted((name for name in folder.entries() if re.fullmatch(r"replica-\d+", name)), key=lambda n: (len(n), n))
    of_sites = [candidate for name in sites for candidate in search.newest_first([folder.child(name)])]
    return search.newest_first([folder]) + of_sites if of_sites else find(path)


def _distinct(candidates: list[search.Candidate]) -> list[search.Candidate]:
    """Keep only the first name of each save."""
    first = {candidate.side or candidate.url: candidate for candidate in reversed(candidates)}
    return [candidate for candidate in candidates if first[candidate.side or candidate.url] is candidate]


def _describe_run(url: str, verify: bool) -> dict[str, Any]:
    sites = describe_sites(url)
    facts = describe_run(url, verify=verify)
    replicas = [sites.get(number, {"alive": False}) | replica for number, replica in enumerate(facts["replicas"])]
    if facts["ended"]:
        state = "ended"
    elif any(site["alive"] for site in replicas):
        state = "running"
    else:
        state = "stopped"
    return {"kind": "run", "url": url, "state": state, "verified": verify} | facts | {"replicas": replicas}


def _describe_checkpoint(candidate: search.Candidate) -> dict[str, Any]:
    facts: dict[str, Any] = {"url": candidate.url, "problems": []}
    catalog = Catalog(candidate.folder)
    if candidate.side is None:
        return facts | _describe_ordinary(candidate)
    facts["run"] = candidate.run or None
    try:
        if candidate.side not in catalog.sides():
            return facts | _describe_ordinary(candidate)
        manifest = catalog.manifest(candidate.side)
        topology = Topology(**manifest.topology)
        facts |= {name: getattr(manifest, name) for name in ("step", "round", "resumable", "settings")}
        facts["format_version"] = manifest.version
        facts |= {name: manifest.figures.get(name) for name in ("validation_loss", "validation_step", "seconds_left")}
        facts["layout"] = {"replicas": topology.replicas, "data_size": topology.data_size, **manifest.topology}
        facts["bytes"] = sum(map(size_in, manifest.files.values()))
        catalog.verify(manifest)
        shapes = RankFiles(catalog.side(manifest.side), topology.world_size, {}).shapes("global")
        facts["parameters"] = sum(map(math.prod, shapes.values()))
        if not is_as_saved(replace(candidate, manifest=manifest)):
            raise DamagedError(f"{candidate.url} does not match its checksum: it is damaged, or was edited")
    except (DamagedError, FileNotFoundError) as error:
        facts["problems"].append(str(error))
    return facts


def _describe_ordinary(candidate: search.Candidate) -> dict[str, Any]:
    if candidate.name is None:
        raise ValueError(f"{candidate.url} is a hand-written script's run. Give it to `trainer.fit` as `ckpt_path`.")
    checkpoint = read_with_weights(candidate.folder, candidate.name)
    tensors = [value for value in weights_in(checkpoint, candidate.url).values() if isinstance(value, Tensor)]
    untied = {(v.data_ptr() if v.layout == torch.strided else id(v), v.shape): v for v in tensors}
    return {
        "step": step if isinstance(step := checkpoint.get("global_step"), int) else None,
        "parameters": sum(tensor.numel() for tensor in untied.values()),
        "bytes": candidate.folder.entries()[candidate.name]["size"],
    }


def render(facts: Mapping[str, Any]) -> str:
    return _render(facts) if facts["kind"] == "run" else "\n\n".join(map(_render, facts["checkpoints"]))


def _render(facts: Mapping[str, Any]) -> str:
    rows = {name: facts[name] for name in ("run", "step", "round") if facts.get(name) is not None}
    if "ended" in facts:
        rows |= _progress(facts)
    elif "resumable" in facts:
        rows["state"] = "resumable" if facts["resumable"] else "weights only"
    elif not facts["problems"]:
        rows["state"] = "an ordinary Lightning checkpoint, with no outer state"
    if None not in (facts.get("validation_loss"), facts.get("validation_step")):
        rows["validation"] = "loss {validation_loss:.4g} at step {validation_step:.0f}".format(**facts)
    if facts.get("seconds_left"):
        rows["time left"] = f"about {format_seconds(facts['seconds_left'])} from this step on"
    if "layout" in facts:
        axes = "pipeline {stages} x data {data_size} x tensor {tensor_size}".format(**facts["layout"])
        rows["layout"] = f"{counted(facts['layout']['replicas'], 'replica')} of {axes}"
    if "settings" in facts:
        # The stored `replicas` is only the number that was expected. Each site that came has a row below.
        settings = (f"{name}={value}" for name, value in facts["settings"].items() if name != "replicas")
        rows["settings"] = ", ".join(settings)
    if "bytes" in facts:
        # A save's outer state, where they are counted, has no frozen parameters.
        noun = "trained parameter" if "layout" in facts else "parameter"
        parameters = f", {counted(facts['parameters'], noun)}" if facts.get("parameters") else ""
        rows["size"] = format_bytes(facts["bytes"]) + parameters
    for number, replica in enumerate(facts.get("replicas", ())):
        absence = ", absent from the last sync" if replica["in_last_sync"] is False else ""
        rows[f"replica {number}"] = (
            f"{replica['share']:.0%} of the update, {replica['recent_share']:.0%} since step "
            f"{facts['recent_since_step']}{absence}"
            f"\n{'':<14}{_site(replica)}"
        )
    sound = "all checksums match" if "format_version" in facts else "it loads, and its archive's checksums match"
    if facts.get("verified", True):
        rows["integrity"] = f"DAMAGED: {'; '.join(facts['problems'])}" if facts["problems"] else sound
    return "\n".join([facts["url"], *(f"  {name:<12}{value}" for name, value in rows.items())])


def _progress(facts: Mapping[str, Any]) -> dict[str, str]:
    step = facts["step"]
    limit = facts["max_steps"]
    living = [replica for replica in facts["replicas"] if replica["alive"]]
    state = {
        "ended": f"ended by replica {facts['ended_by']}: {facts['reason']}",
        "running": f"running at {len(living)} of {len(facts['replicas'])} sites",
        "stopped": "stopped: no site is alive, and starting them again continues it",
    }[facts["state"]]
    return {
        "step": f"{step} of {limit} ({step / limit:.0%})" if limit else str(step),
        "state": f"{state}; newest snapshot at step {facts['snapshot_step']}",
    }


def _site(site: Mapping[str, Any]) -> str:
    templates = {
        "steps_per_second": "{:.3g} steps/s",
        "loss": "loss {:.4g}",
        "pseudo_gradient_norm": "pseudo-gradient norm {:.3g}",
        "upload_seconds": "upload {:.1f} s",
        "download_seconds": "download {:.1f} s",
        "waiting_seconds": "waiting {:.1f} s",
    }
    if site["alive"]:
        state = "alive"
    elif "left" not in site:
        state = "never started"
    else:
        state = "left" if site["left"] else "DEAD"
    return ", ".join(
        [state, *(template.format(site[name]) for name, template in templates.items() if site.get(name) is not None)]
    )
