"""Reads runs of hand-written DiLoCo scripts, which keep a `RUN/checkpoints/node_0000/latest.pt` for each node."""

import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder, split_url

FILE = "latest.pt"
_NODE = re.compile(r"node_\d+")
_KEYS = ("outer_step", "inner_step", "model", "optimizer", "velocity")


@dataclass
class ScriptRun:
    steps: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    velocity: dict[str, Tensor] | None

    def rename_for(self, keys: Collection[str]) -> None:
        """Add the prefix that makes the stored names match `keys`, if exactly one prefix does.

        The script's model often becomes an attribute of the LightningModule, whose names then have such a prefix.
        """
        first = next(iter(self.weights), "")
        prefixes = [key.removesuffix(first) for key in keys if key.endswith(f".{first}")]
        fitting = [prefix for prefix in prefixes if all(prefix + name in keys for name in self.weights)]
        if first not in keys and len(fitting) == 1:
            self.weights = {fitting[0] + name: value for name, value in self.weights.items()}
            self.velocity = self.velocity and {fitting[0] + name: value for name, value in self.velocity.items()}


def find(folder: Folder) -> Folder | None:
    """Return the folder that holds the `node_*` folders: `folder` itself, its `checkpoints` subfolder, or None."""
    entries = folder.entries()
    if any(_NODE.fullmatch(name) and FILE in folder.entries(name) for name in entries):
        return folder
    return find(folder.child("checkpoints")) if "checkpoints" in entries else None


def find_above(folder: Folder) -> Folder | None:
    is_node = _NODE.fullmatch(folder.url().rpartition("/")[2])
    return split_url(folder.url(), folder.storage_options, folder.policy)[0] if is_node else None


def load(nodes: Folder, replica: int, sync_every: int, trusted: bool = False) -> ScriptRun:
    """Load the newest node's weights and momentum, and the inner optimizer of the node that matches `replica`."""
    names = sorted(name for name in nodes.entries() if _NODE.fullmatch(name))
    newest: dict[str, Any] = {}
    rounds = []
    for index, name in enumerate(f"{name}/{FILE}" for name in names):
        saved = pickles.loads(nodes.read(name), nodes.url(name), trusted)
        if missing := [key for key in _KEYS if not isinstance(saved, dict) or key not in saved]:
            raise ValueError(f"{nodes.url(name)} lacks {missing}. It must be a dict of {list(_KEYS)}.")
        rounds.append(saved["outer_step"])
        if index == replica % len(names):
            optimizer = saved["optimizer"]
        if saved["outer_step"] > newest.get("outer_step", -1):
            newest = saved
    if len(set(rounds)) > 1:
        warnings.warn(f"The nodes in {nodes.url()} stopped at outer steps {rounds}. Using the newest.", stacklevel=1)
    # `inner_step` may count the whole run or only the round. If it is below the number of rounds, it counts the round.
    steps = newest["inner_step"]
    if steps < max(rounds):
        steps += newest["outer_step"] * sync_every
    return ScriptRun(steps, newest["model"], optimizer, newest["velocity"])
