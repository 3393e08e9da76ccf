"""Reads the global weights in a checkpoint, whichever layout saved them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diloco.checkpoint.catalog import KEY, VERSION, Catalog, SaveManifest
from lightning_diloco.checkpoint.rank_files import RankFiles, read_whole
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import flat_views, local_reals
from lightning_diloco.comm.topology import Topology
from lightning_diloco.names import NameMatcher
from lightning_diloco.replica.placement import LocalParameter, live_state
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder, split_url
from lightning_diloco.storage.records import DamagedError, check_version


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
            entries = {key: entry for rank in leaders for key, entry in parts.values(rank).get("shards", {}).items()}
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


def read_main(folder: Folder, name: str, trusted: bool = False, manifest: SaveManifest | None = None) -> dict[str, Any]:
    """Read an ordinary Lightning checkpoint, or the .ckpt of a save."""
    data = folder.read(name)
    url = folder.url(name)
    ignored = manifest.unsafe_hyperparameters if manifest and not trusted else []
    checkpoint = pickles.loads(data, url, trusted, ignored)
    if not isinstance(checkpoint, dict) or not {"state_dict", KEY} & checkpoint.keys():
        raise ValueError(f"{url} is no Lightning checkpoint: it has no `state_dict`.")
    if not isinstance(checkpoint.get("state_dict", {}), Mapping):
        raise ValueError(f"{url} is no Lightning checkpoint: its `state_dict` does not map names to values.")
    if KEY in checkpoint:
        # torch.load doesn't check the archive's own checksums.
        if not pickles.is_intact(data):
            raise DamagedError(f"{url} does not match its checksum.")
        check_version(checkpoint[KEY]["version"], url, VERSION)
    return {key: value for key, value in checkpoint.items() if not (ignored and is_hyperparameter_key(key))}


def load_global_weights(path: str | os.PathLike, *, storage_options: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the `state_dict` of the unsplit model from a checkpoint of any layout. No process group is needed."""
    return read_with_weights(*split_url(path, storage_options))["state_dict"]


def read_with_weights(folder: Folder, name: str) -> dict[str, Any]:
    """Read a .ckpt. If a sharded model stored no `state_dict` in it, assemble one from the rank files."""
    catalog = Catalog(folder)
    side = str(catalog.pointer(name))
    checkpoint = read_main(folder, name, manifest=next(catalog.manifests([side]), None))
    if "state_dict" in checkpoint:
        return checkpoint
    manifest = catalog.manifest(side)
    catalog.verify(manifest)
    parts = RankFiles(catalog.side(manifest.side), manifest.topology["world_size"])
    return checkpoint | {"state_dict": dict(StoredWeights({}, parts, manifest).state_dict())}
