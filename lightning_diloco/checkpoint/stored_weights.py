"""Reads the global weights in a checkpoint, whichever layout saved them."""

import os
import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diloco.checkpoint.catalog import KEY, SIDES, VERSION, Catalog, SaveManifest
from lightning_diloco.checkpoint.lineage import SIDE
from lightning_diloco.checkpoint.node_copies import NodeCopies
from lightning_diloco.checkpoint.rank_files import RankFiles, read_whole
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import flat_views, local_reals
from lightning_diloco.comm.topology import Topology
from lightning_diloco.names import NameMatcher, listed
from lightning_diloco.replica.placement import LocalParameter, live_state
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder, split_url
from lightning_diloco.storage.records import DamagedError, check_version
from lightning_diloco.storage.tensor_pickles import load_leniently


class DamagedCheckpointError(DamagedError, ValueError):
    """A .ckpt fails the checksums of its own archive."""


def describe_shards(
    state_dict: Mapping[str, Any], local_parameters: Sequence[LocalParameter]
) -> dict[str, tuple[str, Any]]:
    """Return what a sharded model stores in place of its `live_state`.

    A parameter becomes (name, dtype), because its values are in the rank files. Any other entry becomes ("", value).
    """
    names = {id(item.parameter): item.name for item in local_parameters}
    return {
        key: (names[id(value)], str(value.dtype).removeprefix("torch.")) if id(value) in names else ("", value)
        for key, value in state_dict.items()
    }


class StoredWeights:
    """Reads weights from the `state_dict` in a .ckpt. A sharded model stores none, and is read from the rank files."""

    def __init__(
        self, whole: Mapping[str, Any], parts: RankFiles | None = None, manifest: SaveManifest | None = None
    ) -> None:
        self._whole = whole
        self._parts = parts
        # The parameters that are stored in the rank files: key -> (name, dtype).
        self._sharded: dict[str, tuple[str, str]] = {}
        self.keys = list(whole)
        if parts is not None and manifest is not None and not whole:
            leaders = Topology(**manifest.topology).stage_leaders
            entries = {key: entry for rank in leaders for key, entry in parts.shards(rank).items()}
            self._sharded = {key: entry for key, entry in entries.items() if entry[0]}
            self._whole = {key: value for key, (name, value) in entries.items() if not name}
            self.keys = list(entries)

    def rename_like(self, matcher: NameMatcher) -> None:
        self._whole = matcher.rename_keys(self._whole)
        self._sharded = matcher.rename_keys(self._sharded)
        self.keys = list(map(matcher, self.keys))

    def shape(self, key: str) -> tuple[int, ...] | None:
        if key in self._sharded and self._parts is not None:
            piece = self._parts.describe("global", None, self._sharded[key][0])
            return piece.shape if piece else (0,)
        return tuple(self._whole[key].shape) if isinstance(self._whole[key], Tensor) else None

    def state_dict(self) -> Mapping[str, Any]:
        if not self._sharded:
            return self._whole
        tensors: dict[str, Tensor] = {}
        for key, (name, dtype) in self._sharded.items():
            if name not in tensors:
                shape = self.shape(key) or ()
                tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
                self._read(key, Shard.whole(shape), tensors[name].view(-1))
        return {key: tensors[self._sharded[key][0]] if key in self._sharded else self._whole[key] for key in self.keys}

    def load_shards(self, model: nn.Module) -> None:
        """Load this rank's shards of a sharded model, without reading the other shards."""
        own = {key: value for key, value in live_state(model).items() if key in self.keys}
        for key, value in own.items():
            if isinstance(value, Tensor):
                with flat_views([value]) as (view,):
                    self._read(key, Shard.of(value), view)
        if extra_state := {key: self._whole[key] for key, value in own.items() if not isinstance(value, Tensor)}:
            model.load_state_dict(extra_state, strict=False)

    def _read(self, key: str, box: Shard, out: Tensor) -> None:
        if key in self._sharded and self._parts is not None:
            self._parts.read("global", None, self._sharded[key][0], box, 0, local_reals(out).view(-1))
        else:
            read_whole(self._whole, key, box, 0, out)


def is_hyperparameter_key(key: str) -> bool:
    return key.endswith(("hyper_parameters", "hparams_type"))


def read_main(folder: Folder, name: str, trusted: bool = False, copies: NodeCopies | None = None) -> dict[str, Any]:
    """Read a .ckpt for a resume. Unless it is trusted, hyperparameters that hold unsafe objects are left out."""
    data = (copies or NodeCopies()).take(folder, name)
    url = folder.url(name)
    _check_intact(data, url)
    try:
        checkpoint = pickles.loads(data, url, trusted)
    except pickles.UnsafeError as refusal:
        checkpoint = _without_unsafe_hyperparameters(data, url, refusal)
    return _checked(checkpoint, url)


def _without_unsafe_hyperparameters(data: bytes, url: str, refusal: pickles.UnsafeError) -> dict[str, Any]:
    try:
        checkpoint = _checked(pickles.loads(data, url, ignored=pickles.refused_types(data)), url)
    except (ValueError, pickle.UnpicklingError):
        raise refusal from None
    checkpoint = {key: value for key, value in checkpoint.items() if not is_hyperparameter_key(key)}
    if pickles.has_placeholder(checkpoint):
        raise refusal
    return checkpoint


def read_tensors(folder: Folder, name: str, copies: NodeCopies | None = None) -> dict[str, Any]:
    """Read a .ckpt, whatever it holds. Objects whose loading could run code become placeholders."""
    data = (copies or NodeCopies()).read(folder, name)
    _check_intact(data, folder.url(name))
    return _checked(load_leniently(data, folder.url(name)), folder.url(name))


def _check_intact(data: bytes, url: str) -> None:
    # torch.load doesn't check the archive's own checksums.
    if not pickles.is_intact(data):
        raise DamagedCheckpointError(f"{url} is damaged, or is no checkpoint.")


def _checked(checkpoint: Any, url: str) -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or not {"state_dict", KEY} & checkpoint.keys():
        raise ValueError(f"{url} is no Lightning checkpoint: it has no `state_dict`.")
    if not isinstance(checkpoint.get("state_dict", {}), Mapping):
        raise ValueError(f"{url} is no Lightning checkpoint: its `state_dict` does not map names to values.")
    if KEY in checkpoint:
        check_version(checkpoint[KEY].get("version") if isinstance(checkpoint[KEY], dict) else None, url, VERSION)
    return checkpoint


def side_named_in(checkpoint: Mapping[str, Any]) -> str | None:
    found = SIDE.search(str(checkpoint.get(KEY, {}).get("side")))
    return found[0] if found else None


def lacks_side_folder(url: str, side: str) -> str:
    return (
        f"{url} needs its side folder, because it holds only a part of the model or of the optimizers' state. "
        f"Copy {SIDES}/{side} from the folder where it was saved, so that {SIDES} lies beside the file."
    )


def load_global_weights(path: str | os.PathLike, *, storage_options: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the `state_dict` of the unsplit model from a checkpoint of any layout. No process group is needed."""
    return read_with_weights(*split_url(path, storage_options))["state_dict"]


def read_with_weights(folder: Folder, name: str) -> dict[str, Any]:
    """Like `read_tensors`. If a sharded model stored no `state_dict` in the file, assemble one from the rank files."""
    checkpoint = read_tensors(folder, name)
    url = folder.url(name)
    if "state_dict" not in checkpoint:
        manifest, parts = open_side(folder, checkpoint, url)
        checkpoint["state_dict"] = dict(StoredWeights({}, parts, manifest).state_dict())
    weights = checkpoint["state_dict"]
    if objects := [key for key, value in weights.items() if pickles.has_placeholder(value)]:
        warnings.warn(
            f"{listed(objects)} in {url} are objects whose loading could run code, so they are left out.", stacklevel=1
        )
        checkpoint["state_dict"] = {key: value for key, value in weights.items() if key not in objects}
    return checkpoint


def open_side(folder: Folder, checkpoint: Mapping[str, Any], url: str) -> tuple[SaveManifest, RankFiles]:
    """Verify and open the side folder that a .ckpt names."""
    catalog = Catalog(folder)
    if (side := side_named_in(checkpoint)) is None:
        raise ValueError(f"{url} holds no model's weights.")
    if side not in catalog.sides():
        raise FileNotFoundError(lacks_side_folder(url, side))
    manifest = catalog.manifest(side)
    catalog.verify(manifest)
    return manifest, RankFiles(catalog.side(side), manifest.topology["world_size"], checkpoint)
