"""Loads a checkpoint into a run, part by part as the run is set up."""

import logging
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.checkpoint import optimizers, script_runs
from lightning_diloco.checkpoint.catalog import KEY, Catalog, SaveManifest
from lightning_diloco.checkpoint.rank_files import RankFiles, read_whole
from lightning_diloco.checkpoint.search import Candidate
from lightning_diloco.checkpoint.stored_weights import StoredWeights, read_main, side_named_in
from lightning_diloco.comm.context import RankSet
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import local, parameters_of
from lightning_diloco.comm.topology import Position, Topology
from lightning_diloco.comm.world import warn_on_first_rank
from lightning_diloco.engine import state
from lightning_diloco.engine.loop import Loop
from lightning_diloco.migrations import upgrade_outer_state
from lightning_diloco.names import NameMatcher, listed
from lightning_diloco.replica.agreement import differences
from lightning_diloco.replica.layout import Layout
from lightning_diloco.replica.placement import LocalParameter, live_state
from lightning_diloco.replica.replica import Replica
from lightning_diloco.storage.records import DamagedError

log = logging.getLogger("lightning_diloco")


class ResumeTarget(NamedTuple):
    """What is known about the run when its checkpoint is opened, which is before the model is cut."""

    layout: Layout
    groups: Groups
    settings: Settings
    # If false, only the weights are loaded.
    will_train: bool


def take_loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    """Remove and return Lightning's own record of stateful loaders.

    Lightning must not restore it: it is one batch ahead, and at the end of an epoch it would skip the next epoch.
    """
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", [])


class CheckpointSource:
    """Loads an ordinary Lightning checkpoint. It is also the base class for the other kinds of checkpoint."""

    manifest: SaveManifest | None = None
    # Steps that were taken, but that the counters and schedulers in `checkpoint` don't include.
    uncounted_steps = 0

    def __init__(self, to: ResumeTarget, url: str, checkpoint: dict[str, Any]) -> None:
        self.url = url
        self.checkpoint = checkpoint
        self.fitting = to.will_train
        self.loader_states = take_loader_states(checkpoint)
        # The result of `SaveContents.progress`, as far as the checkpoint has it.
        self.progress: dict[str, Any] = {}
        self.not_restored: list[str] = []

    def stored_weights(self) -> StoredWeights:
        # Weight averaging stores its average under "state_dict", and the trained weights under this key.
        training = self.checkpoint.get("current_model_state") if self.fitting else None
        return StoredWeights(training or self.checkpoint["state_dict"])

    def load_weights(self, replica: Replica, strict: bool) -> None:
        """Load the stored weights into the model. The only collective comes first, so one rank may fail after it."""
        own = {key: tuple(v.shape) if isinstance(v, Tensor) else None for key, v in live_state(replica.model).items()}
        model_shapes = {
            key: shape for stage in replica.groups.pipeline.gather_objects(own) for key, shape in stage.items()
        }
        stored = self.stored_weights()
        stored.rename_like(NameMatcher(model_shapes))
        if missing := model_shapes.keys() - stored.keys:
            self.not_restored.append(f"values of {listed(missing)}, which it doesn't hold")
        if unused := set(stored.keys) - model_shapes.keys():
            self.not_restored.append(f"the values of {listed(unused)}, which the model lacks")
        if not replica.is_sharded:
            try:
                replica.model.load_state_dict(stored.state_dict(), strict=strict)
            except RuntimeError as error:
                raise self._another_model(str(error)) from error
            return
        stored_shapes = {key: stored.shape(key) for key in stored.keys if strict or key in model_shapes}
        model_shapes = {key: shape for key, shape in model_shapes.items() if strict or key in stored_shapes}
        if report := differences(stored_shapes, model_shapes, ("in the checkpoint", "in the model")):
            raise self._another_model(report)
        stored.load_shards(replica.model)

    def _another_model(self, report: str) -> ValueError:
        return ValueError(
            f"{self.url} holds a different model. Resume with that model, or use another folder. {report}"
        )

    def load_optimizers(self, replica: Replica, inner: Sequence[Optimizer]) -> None:
        saved = self.checkpoint["optimizer_states"]
        if len(saved) != len(inner):
            raise ValueError(f"{self.url} has {len(saved)} optimizers, and the model {len(inner)}.")
        for index, optimizer in enumerate(inner):
            self._load_optimizer(replica, index, optimizer, saved[index])

    def _load_optimizer(self, replica: Replica, index: int, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        values: dict[str, Any] = {"by_name": {}, "extras": {"param_groups": saved["param_groups"]}}
        tensors: dict[str, dict[str, Tensor]] = {}
        if replica.layout.stages == 1:
            values, tensors = optimizers.name_entries(optimizer, saved, replica.parameters)
        else:
            self.not_restored.append(
                "the inner optimizer's state, whose entries have no names that would show their stage"
            )
        optimizers.restore(
            optimizer,
            values,
            replica.parameters,
            lambda item: {key: named[item.name].dtype for key, named in tensors.items() if item.name in named},
            lambda key, item, start, out: read_whole(tensors[key], item.name, Shard.of(item.parameter), start, out),
        )

    def load_requires_grad(self, replica: Replica) -> None:
        for item, requires_grad in self._of_parameters("requires_grad", replica):
            item.parameter.requires_grad = requires_grad

    def load_gradients(self, replica: Replica) -> None:
        for item, gradient in self._of_parameters("gradients", replica):
            item.parameter.grad = torch.zeros_like(item.parameter)
            local(item.parameter.grad).copy_(gradient)

    def _of_parameters(self, kind: str, replica: Replica) -> list[tuple[LocalParameter, Any]]:
        named = NameMatcher(item.name for item in replica.parameters).rename_keys(self.progress.get(kind, {}))
        return [(item, named[item.name]) for item in replica.parameters if item.name in named]

    def load_outer_state(self, loop: Loop) -> None:
        """Restore the outer state. Collective.

        An ordinary checkpoint has no outer state, so rounds and the warm-up count from the resume.
        """

    def warn_of_not_restored(self, world: RankSet) -> None:
        own = [*self.not_restored, *self.progress.get("losses", ())]
        if not_restored := dict.fromkeys(what for of_rank in world.gather_objects(own) for what in of_rank):
            warn_on_first_rank(f"Resuming from {self.url} could not carry over {'; '.join(not_restored)}.")


class FileSource(CheckpointSource):
    """Loads the .ckpt of one of this package's saves, without its side folder."""

    def __init__(self, to: ResumeTarget, url: str, checkpoint: dict[str, Any]) -> None:
        super().__init__(to, url, checkpoint)
        self._entry = checkpoint[KEY]
        if "data_shards" in self._entry:
            self.progress["data_shards"] = self._entry["data_shards"]

    def load_outer_state(self, loop: Loop) -> None:
        announce_file_alone(self.url, loop.groups.world)
        if "settings" in self._entry:
            state.keep_options(loop, {"settings": self._entry["settings"], "is_tuning": True})


def announce_file_alone(url: str, world: RankSet) -> None:
    if world.rank == 0:
        log.warning(
            f"DiLoCo: resuming from {url} alone, without a side folder that matches it: the outer momentum, the round "
            "and the random state start afresh, and every replica takes the first one's optimizer."
        )


class ScriptSource(CheckpointSource):
    """Loads the run of a hand-written DiLoCo script."""

    def __init__(self, to: ResumeTarget, found: Candidate, trusted: bool, model: nn.Module) -> None:
        replica = to.layout.replica_of(to.groups.rank, to.groups.topology)[0]
        self._run = script_runs.load(found.folder, replica, to.settings.sync_every, trusted)
        self.uncounted_steps = self._run.steps
        self._run.rename_for(model.state_dict())
        checkpoint = {
            "pytorch-lightning_version": version("lightning"),
            "state_dict": self._run.weights,
            "optimizer_states": [self._run.optimizer],
            "lr_schedulers": [],
        }
        super().__init__(to, found.url, checkpoint)
        self.not_restored.append("the position in the data and the random state, which such a run doesn't store")

    def load_outer_state(self, loop: Loop) -> None:
        velocity = self._run.velocity or {}
        family = loop.weights.rule.family
        if velocity and family != "SGD":
            self.not_restored.append(f"the outer momentum, which {family} has no use for")
        elif velocity:
            state.adopt_momentum(
                loop,
                self._run.steps,
                lambda _, item, start, out: read_whole(velocity, item.name, Shard.of(item.parameter), start, out),
            )


class SaveSource(CheckpointSource):
    """Loads one of this package's saves, whichever layout wrote it."""

    def __init__(self, to: ResumeTarget, found: Candidate, trusted: bool) -> None:
        assert found.manifest is not None
        self.manifest = found.manifest
        side = Catalog(found.folder).side(found.manifest.side)
        main = read_main(found.folder, str(found.name), trusted, found.copies)
        if side_named_in(main) != found.side:
            raise DamagedError(f"{found.url} was replaced while it was being read. Try again.")
        super().__init__(to, found.url, {"state_dict": {}} | main)
        self._parts = RankFiles(side, self.manifest.topology["world_size"], main, trusted, found.copies)
        self._stored_name = NameMatcher(name for kind in self._parts.kinds() for name in self._parts.shapes(kind))
        if self.fitting and self.manifest.resumable:
            self._read_values(to, Topology(**self.manifest.topology))

    def _read_values(self, to: ResumeTarget, saved: Topology) -> None:
        current = to.groups.topology
        position = to.groups.position
        replicas = to.layout.replica_of(to.groups.rank, current)[1]
        self._replica = position.replica % saved.replicas
        same_shards = saved.data_shard(0)[1] == current.data_shard(0)[1]
        # Find the saved rank that read this rank's data. If the data is now sharded differently, take the nearest rank.
        reader = divmod(current.data_shard(to.groups.rank)[0], saved.data_size)
        replica, data = reader if same_shards else (self._replica, position.data % saved.data_size)
        nearest = Position(replica, min(position.stage, saved.stages - 1), data, position.tensor % saved.tensor_size)
        own = self._parts.values(saved.rank(nearest))
        self.checkpoint |= own["trainer"] | {"optimizer_states": own["optimizers"]}
        self.progress = own["progress"]
        self._outer = upgrade_outer_state(own["outer"])
        replica_ranks = range(self._replica * saved.ranks_per_replica, (self._replica + 1) * saved.ranks_per_replica)
        if saved != current or any(optimizer["is_split"] for optimizer in own["optimizers"]):
            by_name = self._outer["by_name"]
            # Keep this rank's own buffers. They can differ between the ranks of a replica, for example as shards.
            kinds = ["global_buffers", "pending_buffers", "writes/shown"]
            if replica == self._replica:
                kinds.append("local_buffers")
            own_buffers = {kind: dict(by_name[kind]) for kind in kinds}
            self._merge_ranks(replica_ranks)
            by_name |= {kind: by_name[kind] | buffers for kind, buffers in own_buffers.items()}
        if saved != current and self.progress.pop("gradients"):
            self.not_restored.append("the gradients of an unfinished accumulation")
        if saved != current:
            self.progress.pop("buffers", None)
        if not same_shards:
            del self.progress["random"], self.progress["data"]
            self.not_restored.append("the exact position in the data and the random state")
        if self._outer["replicas"] != replicas:
            counts = f"there were {self._outer['replicas']} replicas and are {replicas}"
            self.not_restored.append(
                f"one inner optimizer state for each replica ({counts}, so some are copied or dropped)"
            )

    def _merge_ranks(self, ranks: range) -> None:
        """Merge the values that these ranks saved, because under a new layout one rank may need values from several.

        If several ranks saved the same name, the first rank's value is used.
        """
        for values in map(self._parts.values, reversed(ranks)):
            for kind, by_name in upgrade_outer_state(values["outer"])["by_name"].items():
                self._outer["by_name"][kind] |= by_name
            for merged, optimizer in zip(self.checkpoint["optimizer_states"], values["optimizers"], strict=True):
                merged["by_name"] |= optimizer["by_name"]
            self.progress["requires_grad"] |= values["progress"]["requires_grad"]

    def stored_weights(self) -> StoredWeights:
        stored = super().stored_weights()
        return stored if stored.keys else StoredWeights({}, self._parts, self.manifest)

    def _read(self, kind: str, item: LocalParameter, start: int, out: Tensor) -> bool:
        replica = self._replica if kind in state.PER_REPLICA or kind.startswith("inner/") else None
        name = self._stored_name(item.name)
        stored = self._parts.describe(kind, replica, name)
        if stored is not None and stored.shape != tuple(item.parameter.shape):
            raise self._another_model(f"{item.name} has shape {stored.shape} there and {item.parameter.shape} here.")
        return self._parts.read(kind, replica, name, Shard.of(item.parameter), start, out)

    def _load_optimizer(self, replica: Replica, index: int, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        prefix = f"inner/{index}/"
        kinds = [kind for kind in self._parts.kinds() if kind.startswith(prefix)]

        def stored(item: LocalParameter) -> Mapping[str, torch.dtype]:
            pieces = (self._parts.describe(kind, self._replica, self._stored_name(item.name)) for kind in kinds)
            return {piece.kind.removeprefix(prefix): getattr(torch, piece.dtype) for piece in pieces if piece}

        by_name = NameMatcher(item.name for item in replica.parameters).rename_keys(saved["by_name"])
        stepped = set(parameters_of(optimizer))
        idle = (item for item in replica.parameters if item.parameter not in stepped)
        if lost := [item.name for item in idle if item.name in by_name or stored(item)]:
            self.not_restored.append(f"the inner optimizer's state of {listed(lost)}, which it no longer steps")
        optimizers.restore(
            optimizer,
            saved | {"by_name": by_name},
            replica.parameters,
            stored,
            lambda key, *rest: self._read(prefix + key, *rest),
        )

    def load_outer_state(self, loop: Loop) -> None:
        keys = state.outer_keys(self._parts.kinds())
        samples = self.progress.get("samples", ())
        self.not_restored += state.restore(loop, self._outer, self._read, keys, samples)


def open_source(to: ResumeTarget, found: Candidate, trusted: bool, model: nn.Module) -> CheckpointSource:
    """Open `found` for a Trainer. Raise if it was not saved by a Trainer."""
    source = _source_of(to, found, trusted, model)
    if "pytorch-lightning_version" not in source.checkpoint:
        raise ValueError(
            f"{found.url} was not saved by a Trainer. If Fabric saved it, resume it with `fabric.load`. To start from "
            "its weights, call `model.load_state_dict(lightning_diloco.load_global_weights(path))`."
        )
    return source


def _source_of(to: ResumeTarget, found: Candidate, trusted: bool, model: nn.Module) -> CheckpointSource:
    if found.manifest is not None:
        return SaveSource(to, found, trusted)
    if found.name is None:
        return ScriptSource(to, found, trusted, model)
    checkpoint = read_main(found.folder, found.name, trusted, found.copies)
    if "state_dict" not in checkpoint:
        raise ValueError(f"{found.url} holds no weights, and names no side folder that has them.")
    return (FileSource if KEY in checkpoint else CheckpointSource)(to, found.url, checkpoint)
