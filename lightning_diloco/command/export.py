"""The `export` command: writes a run's global weights, and optionally more, to files that need no DiLoCo code."""

import argparse
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lightning_diloco.checkpoint import search
from lightning_diloco.checkpoint.catalog import UNREADABLE, Catalog
from lightning_diloco.checkpoint.rank_files import RankFiles
from lightning_diloco.checkpoint.stored_weights import (
    is_hyperparameter_key,
    lacks_side_folder,
    open_side,
    read_with_weights,
    side_named_in,
)
from lightning_diloco.comm.topology import Topology
from lightning_diloco.command.inspection import ANY_RUN, find, find_run, weights_in
from lightning_diloco.command.pretrained_folder import pretrained_folder
from lightning_diloco.command.resumable import as_ordinary
from lightning_diloco.names import NameMatcher, format_bytes, listed
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder, split_url
from lightning_diloco.storage.parts import Chunk
from lightning_diloco.store.reading import read_global_weights, read_hyperparameters

SUMMARY = "Write the global weights to a file or a folder for `from_pretrained`, or a checkpoint that DDP can resume."
# What `load_from_checkpoint` reads, besides the weights and hyperparameters.
_KEPT = ("pytorch-lightning_version", "hparams_name", "epoch", "global_step")
_MODEL_FILE = re.compile(r"(adapter_)?(config\.json|model\.safetensors(\.index\.json)?)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", help=ANY_RUN)
    add("output", help="the file to write, ending in .safetensors or .ckpt, or a folder for `from_pretrained`")
    add("--strip-prefix", default="", metavar="PREFIX", help='keep only keys with this prefix, such as "model."')
    content = parser.add_mutually_exclusive_group().add_argument
    content("--resumable", action="store_true", help="an ordinary .ckpt that DDP, one device or DiLoCo resumes from")
    content("--trained-only", action="store_true", help="leave out frozen parameters and buffers, as for an adapter")
    add("--hyperparameters-from", metavar="CHECKPOINT", help="a site's checkpoint, since a store holds no config")
    add("--force", action="store_true", help="replace an existing output")


def run(options: argparse.Namespace) -> int:
    if _is_folder(options.output):
        return _export_folder(options)
    folder, name = _output(options.output, options.force)
    if options.resumable and (options.strip_prefix or not name.endswith(".ckpt")):
        raise ValueError("--resumable writes a .ckpt of the whole module. Name one, and leave out --strip-prefix.")
    store = find_run(options.path)
    if options.hyperparameters_from and not (store and name.endswith(".ckpt")):
        raise ValueError("--hyperparameters-from is for exporting a run's store to a .ckpt. Leave it out.")
    if store and (options.resumable or options.trained_only):
        raise ValueError(
            f"{store} is a run's store, which has no inner optimizer, counters or list of trained parameters. "
            "Export from the checkpoints of one of its sites."
        )
    place, source, checkpoint = _read_run(store, name.endswith(".ckpt")) if store else _read(options.path)
    if options.hyperparameters_from:
        checkpoint |= _hyperparameters_in(options.hyperparameters_from)
    weights = weights_in(checkpoint, source)
    if options.trained_only:
        weights = _trained(weights, _open_parts(place, checkpoint, source), source)
    weights = _without_prefix(weights, options.strip_prefix)
    if options.resumable:
        data = _as_resumable(checkpoint, place, source)
    elif name.endswith(".ckpt"):
        data = _as_ckpt(weights, _without_objects(checkpoint, source))
    else:
        data = _as_safetensors(weights)
    folder.write(name, data)
    print(f"Wrote {len(weights)} entries ({format_bytes(len(data))}) from {source} to {options.output}.")
    return 0


def _is_folder(output: str) -> bool:
    """Return whether the output names a folder, which has no suffix. "llama-3.1" has none, and "x.ckp" has one."""
    return not re.search(r"\.[A-Za-z]\w*\s*$", output)


def _export_folder(options: argparse.Namespace) -> int:
    if options.resumable or options.trained_only:
        raise ValueError("A folder gets the model, or its adapter. Leave out --resumable and --trained-only.")
    folder = Folder(options.output)
    if store := find_run(options.path):
        if not options.hyperparameters_from:
            raise ValueError(
                f"{store} is a run's store, which holds no model's config. Export a site's checkpoint, or add "
                "--hyperparameters-from and one."
            )
        _, described_in, checkpoint = _read(options.hyperparameters_from)
        # The checkpoint also has the frozen weights that a store lacks.
        weights = {**weights_in(checkpoint, described_in), **read_global_weights(store, warns_of_frozen=False)}
    else:
        _, described_in, checkpoint = _read(options.path)
        weights = dict(weights_in(checkpoint, described_in))
    configs, name, selected = pretrained_folder(weights, checkpoint, options.strip_prefix, described_in)
    # `from_pretrained` would prefer an index or an adapter that is there already to what is written now.
    stale = [entry for entry in folder.entries() if _MODEL_FILE.fullmatch(entry)]
    if stale and not options.force:
        raise FileExistsError(f"{options.output} holds {listed(stale)}. Choose another folder, or pass --force.")
    folder.write(name, data := _as_safetensors(selected))
    for config, text in configs.items():
        folder.write(config, text.encode())
    for entry in set(stale) - {name, *configs}:
        folder.remove(entry)
    print(f"Wrote {name} ({format_bytes(len(data))}) and its config from {store or described_in} to {options.output}.")
    return 0


def _output(url: str, force: bool) -> tuple[Folder, str]:
    folder, name = split_url(url)
    if not name.endswith((".safetensors", ".ckpt")):
        raise ValueError(f"The output's name must end in .safetensors or .ckpt, or in / for a folder, but is {url}.")
    if name in folder.entries():
        if not force:
            raise FileExistsError(f"{url} exists. Choose another name, or pass --force to replace it.")
        if name.endswith(".ckpt") and Catalog(folder).pointer(name) not in (None, UNREADABLE):
            raise FileExistsError(f"{url} is a checkpoint that a run can resume from. Choose another name.")
    return folder, name


def _read_run(url: str, with_hyperparameters: bool) -> tuple[None, str, dict[str, Any]]:
    checkpoint = {"state_dict": read_global_weights(url), "pytorch-lightning_version": version("lightning")}
    return None, url, checkpoint | (read_hyperparameters(url) if with_hyperparameters else {})


def _read(path: str) -> tuple[Folder, str, dict[str, Any]]:
    """Return the folder and the URL of the newest checkpoint at `path`, and its entries with the weights."""
    newest = search.of_one_run(find(path))[0]
    if newest.name is None:
        raise ValueError(f"{path} holds no .ckpt to export.")
    return newest.folder, newest.url, read_with_weights(newest.folder, newest.name)


def _hyperparameters_in(path: str) -> dict[str, Any]:
    _, url, checkpoint = _read(path)
    found = {key: value for key, value in checkpoint.items() if is_hyperparameter_key(key) or key == "hparams_name"}
    if not found:
        raise ValueError(f"{url} holds no hyperparameters. Export without --hyperparameters-from.")
    return found


def _open_parts(folder: Folder | None, checkpoint: Mapping[str, Any], url: str) -> tuple[RankFiles, Topology] | None:
    """Open a save's rank files. Return None if the ranks' state is not at hand."""
    if folder is None or side_named_in(checkpoint) not in Catalog(folder).sides():
        return None
    manifest, parts = open_side(folder, checkpoint, url)
    return (parts, Topology(**manifest.topology)) if manifest.resumable else None


def _trained(weights: Mapping[str, Any], opened: tuple[RankFiles, Topology] | None, url: str) -> Mapping[str, Any]:
    """Select the parameters that have been trainable at some time, under all their names."""
    if opened is None:
        raise ValueError(
            f"{url} doesn't record which parameters were trained. Export from a full DiLoCo checkpoint beside "
            "its side folder, or select them with --strip-prefix."
        )
    parts, topology = opened
    names = {name for rank in topology.stage_leaders for name in parts.trained_names(rank)}
    matcher = NameMatcher(weights)
    if missing := [name for name in names if name not in matcher]:
        raise ValueError(
            f"The `state_dict` in {url} lacks the trained parameters {listed(missing)}, or renames them. "
            "Export without --trained-only."
        )
    trained = {_identity(weights[matcher(name)]) for name in names}
    return {key: value for key, value in weights.items() if _identity(value) in trained}


def _identity(value: Any) -> object:
    """Return a key that is equal for all names of a tied weight."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.numel()
    return (value.data_ptr(), value.shape) if is_dense else id(value)


def _as_resumable(checkpoint: Mapping[str, Any], folder: Folder | None, url: str) -> Chunk:
    if "fit_loop" not in checkpoint.get("loops", {}):
        raise ValueError(
            f"{url} has no loop counters for a Trainer to resume from: no Trainer saved it. Export without --resumable."
        )
    checkpoint = _without_objects(checkpoint, url)
    if objects := [key for key, value in checkpoint.items() if pickles.has_placeholder(value)]:
        raise ValueError(
            f"The {listed(objects)} in {url} hold objects whose loading could run code. Export without --resumable."
        )
    if opened := _open_parts(folder, checkpoint, url):
        parts, topology = opened
        outer = parts.values(0)["outer"]
        if lag := outer["steps"] - min(outer["synced_at"]):
            print(
                f"This save's last sync was {lag} of its {outer['steps']} steps ago. The counters and schedulers "
                "include those steps, and the global weights don't. A save at the end of `fit` has no such gap."
            )
        return pickles.dumps(as_ordinary(checkpoint, parts, topology, url))
    if "optimizer_states" not in checkpoint:
        if (side := side_named_in(checkpoint)) and "lr_schedulers" in checkpoint:
            raise ValueError(lacks_side_folder(url, side))
        raise ValueError(f"{url} holds no optimizer state. Name a full checkpoint, or export without --resumable.")
    return pickles.dumps(checkpoint)


def _without_prefix(weights: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
    if not prefix:
        return weights
    prefix = prefix.removesuffix(".") + "."
    if kept := {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}:
        return kept
    starts = sorted({key.partition(".")[0] for key in weights})
    raise ValueError(f"No key starts with {prefix!r}. They start with: {', '.join(starts)}.")


def _without_objects(checkpoint: Mapping[str, Any], url: str) -> dict[str, Any]:
    """Leave out the hyperparameters that were not read, because they are a library's own objects."""
    kept = dict(checkpoint)
    for key, values in checkpoint.items():
        if not (is_hyperparameter_key(key) and pickles.has_placeholder(values)):
            continue
        del kept[key]
        objects = [key]
        if isinstance(values, dict):
            objects = [str(name) for name, value in values.items() if pickles.has_placeholder(value)]
            kept[key] = {name: value for name, value in values.items() if str(name) not in objects}
        print(f"The hyperparameters {listed(objects)} in {url} are objects, and are left out. Pass them when you load.")
    return kept


def _as_ckpt(weights: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> Chunk:
    kept = {key: value for key, value in checkpoint.items() if key in _KEPT or is_hyperparameter_key(key)}
    return pickles.dumps(kept | {"state_dict": weights})


def _as_safetensors(weights: Mapping[str, Any]) -> Chunk:
    if others := [key for key, v in weights.items() if not isinstance(v, Tensor) or v.layout != torch.strided]:
        raise ValueError(f"safetensors holds only dense tensors, and so not {', '.join(others)}. Export to a .ckpt.")
    # safetensors can't store ties. Each name gets a copy, so that a strict `load_state_dict` finds every name.
    copies = {key: value.clone(memory_format=torch.contiguous_format) for key, value in weights.items()}
    return safetensors.torch.save(copies, metadata={"format": "pt"})
