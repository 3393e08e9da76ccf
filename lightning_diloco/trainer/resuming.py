"""Puts a checkpoint back into a run, step by step as Lightning sets the run up."""

from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_diloco.checkpoint import legacy, optimizers
from lightning_diloco.checkpoint.catalog import KEY, MAIN, Catalog, Manifest
from lightning_diloco.checkpoint.parts import Parts, box_of, read_whole
from lightning_diloco.checkpoint.search import Candidate
from lightning_diloco.checkpoint.weights import StoredWeights, read_main
from lightning_diloco.comm.placement import Placed, live_state, local
from lightning_diloco.comm.topology import Position, Topology
from lightning_diloco.outer import state
from lightning_diloco.outer.agreement import differences
from lightning_diloco.outer.engine import Engine
from lightning_diloco.trainer import internals, internals_resume, rng
from lightning_diloco.trainer.outer_strategy import OuterStrategy


class Source:
    """An ordinary Lightning checkpoint, and the base of the other kinds."""

    manifest: Manifest | None = None

    def __init__(self, strategy: OuterStrategy, url: str, checkpoint: dict[str, Any]) -> None:
        self.strategy, self.url, self.checkpoint = strategy, url, checkpoint
        self.fitting = strategy.module.trainer.state.fn == TrainerFn.FITTING
        self.loader_states = internals_resume.take_loader_states(checkpoint)
        # As in `Run.progress`, as far as it is known.
        self.progress: dict[str, Any] = {}
        self.losses: list[str] = []

    def stored_weights(self) -> StoredWeights:
        # Weight averaging puts its average under "state_dict", and the weights that were being trained here.
        training = self.checkpoint.get("current_model_state") if self.fitting else None
        return StoredWeights(training or self.checkpoint["state_dict"])

    def load_weights(self, strict: bool) -> None:
        strategy, stored = self.strategy, self.stored_weights()
        if not strategy.is_sharded:
            try:
                strategy.module.load_state_dict(stored.state_dict(), strict=strict)
            except RuntimeError as error:
                raise self._another_model(str(error)) from error
            return
        own = {key: tuple(v.shape) if isinstance(v, Tensor) else None for key, v in live_state(strategy.module).items()}
        here = {key: shape for stage in strategy.groups.pipeline.gather_objects(own) for key, shape in stage.items()}
        there = {key: stored.shape(key) for key in stored.keys if strict or key in here}
        here = {key: shape for key, shape in here.items() if strict or key in there}
        if report := differences(there, here, ("in the checkpoint", "in the model")):
            raise self._another_model(report)
        stored.load_shards(strategy.module)

    def _another_model(self, report: str) -> ValueError:
        return ValueError(
            f"{self.url} holds a different model. Resume with that model, or use another folder. {report}"
        )

    def load_optimizers(self) -> None:
        strategy, saved = self.strategy, self.checkpoint["optimizer_states"]
        if len(saved) != len(strategy.optimizers):
            raise ValueError(f"{self.url} has {len(saved)} optimizers, and the model {len(strategy.optimizers)}.")
        for index, optimizer in enumerate(strategy.optimizers):
            self._load_optimizer(index, optimizer, saved[index])

    def _load_optimizer(self, index: int, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        placed = self.strategy.placed
        values: dict[str, Any] = {"by_name": {}, "extras": {"param_groups": saved["param_groups"]}}
        tensors: dict[str, dict[str, Tensor]] = {}
        if self.strategy.topology.stages == 1:
            values, tensors = optimizers.name_entries(optimizer, saved, placed)
        else:
            self.losses.append("the inner optimizer's state, whose entries have no names to tell their stage by")
        optimizers.restore(
            optimizer,
            values,
            placed,
            lambda item: {key: named[item.name].dtype for key, named in tensors.items() if item.name in named},
            lambda key, item, start, out: read_whole(tensors[key], item.name, box_of(item.parameter), start, out),
        )

    def load_requires_grad(self) -> None:
        for item in self.strategy.placed:
            item.parameter.requires_grad = self.progress.get("requires_grad", {}).get(
                item.name, item.parameter.requires_grad
            )

    def load_engine(self, engine: Engine) -> None:
        """An ordinary checkpoint has no outer state, so rounds and the momentum's warm-up count from here."""

    def warn_of_losses(self) -> None:
        if self.losses:
            rank_zero_warn(f"Resuming from {self.url} could not carry over {'; '.join(dict.fromkeys(self.losses))}.")


class ScriptSource(Source):
    """The run of a hand-written DiLoCo script."""

    def __init__(self, strategy: OuterStrategy, found: Candidate, trusted: bool) -> None:
        self._run = legacy.load(found.folder, strategy.replica, strategy.settings.sync_every, trusted)
        self._run.rename_for(strategy.module.state_dict())
        checkpoint = {
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": self._run.weights,
            "optimizer_states": [self._run.optimizer],
            "lr_schedulers": [],
        }
        super().__init__(strategy, found.url, checkpoint)
        self.losses.append("the position in the data and the random state, which such a run doesn't store")

    def load_optimizers(self) -> None:
        # First, so that the stored learning rate replaces the one that the schedulers arrive at.
        internals.skip_steps(self.strategy.module.trainer, self._run.steps)
        super().load_optimizers()

    def load_engine(self, engine: Engine) -> None:
        velocity = self._run.velocity or {}
        if velocity and engine.rule.family != "SGD":
            self.losses.append(f"the outer momentum, which {engine.rule.family} has no use for")
        elif velocity:
            state.adopt_momentum(
                engine,
                self._run.steps,
                lambda _, item, start, out: read_whole(velocity, item.name, box_of(item.parameter), start, out),
            )


class SaveSource(Source):
    """One of this package's saves, from any layout."""

    def __init__(self, strategy: OuterStrategy, found: Candidate, trusted: bool) -> None:
        assert found.manifest is not None
        self.manifest, side = found.manifest, Catalog(found.folder).side(found.manifest.side)
        super().__init__(strategy, found.url, {"state_dict": {}} | read_main(side, MAIN, trusted, self.manifest))
        self._parts = Parts(side, self.manifest.topology["world_size"], trusted)
        if self.fitting and self.manifest.resumable:
            self._read_values(Topology(**self.manifest.topology))

    def _read_values(self, then: Topology) -> None:
        now, position = self.strategy.topology, self.strategy.groups.position
        self._replica = position.replica % then.replicas
        same_shards = then.data_shard(0)[1] == now.data_shard(0)[1]
        # The rank that read this rank's data, or else the nearest to it.
        reader = divmod(now.data_shard(self.strategy.global_rank)[0], then.data_size)
        replica, data = reader if same_shards else (self._replica, position.data % then.data_size)
        twin = Position(replica, min(position.stage, then.stages - 1), data, position.tensor % then.tensor_size)
        own = self._parts.values(then.rank(twin))
        self.checkpoint |= own["trainer"] | {"optimizer_states": own["optimizers"]}
        self.progress, self._outer = own["progress"], own["outer"]
        replica_ranks = range(self._replica * then.ranks_per_replica, (self._replica + 1) * then.ranks_per_replica)
        if then != now or any(optimizer["is_split"] for optimizer in own["optimizers"]):
            own_buffers = dict(self._outer["by_name"]["local_buffers"])
            self._merge_ranks(replica_ranks)
            self._outer["by_name"]["local_buffers"] |= own_buffers if replica == self._replica else {}
        if then != now and self.progress.pop("gradients"):
            self.losses.append("the gradients of an unfinished accumulation")
        if not same_shards:
            del self.progress["random"], self.progress["data"]
            self.losses.append("the exact position in the data and the random state")
        if self._outer["replicas"] != self.strategy.num_replicas:
            counts = f"there were {self._outer['replicas']} replicas and are {self.strategy.num_replicas}"
            self.losses.append(f"one inner optimizer state for each replica ({counts}, so some are copied or dropped)")

    def _merge_ranks(self, ranks: range) -> None:
        """Under another layout a rank needs values that several ranks of the replica held. The first rank's win."""
        for values in map(self._parts.values, reversed(ranks)):
            for kind, by_name in values["outer"]["by_name"].items():
                self._outer["by_name"][kind] |= by_name
            for merged, optimizer in zip(self.checkpoint["optimizer_states"], values["optimizers"], strict=True):
                merged["by_name"] |= optimizer["by_name"]
            self.progress["requires_grad"] |= values["progress"]["requires_grad"]

    def stored_weights(self) -> StoredWeights:
        stored = super().stored_weights()
        return stored if stored.keys else StoredWeights({}, self._parts, self.manifest)

    def _read(self, kind: str, item: Placed, start: int, out: Tensor) -> bool:
        replica = self._replica if kind in state.PER_REPLICA or kind.startswith("inner/") else None
        stored = self._parts.describe(kind, replica, item.name)
        if stored is not None and stored.shape != tuple(item.parameter.shape):
            raise self._another_model(f"{item.name} has shape {stored.shape} there and {item.parameter.shape} here.")
        return self._parts.read(kind, replica, item.name, box_of(item.parameter), start, out)

    def _load_optimizer(self, index: int, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        prefix = f"inner/{index}/"
        kinds = [kind for kind in self._parts.kinds() if kind.startswith(prefix)]

        def stored(item: Placed) -> Mapping[str, torch.dtype]:
            pieces = (self._parts.describe(kind, self._replica, item.name) for kind in kinds)
            return {piece.kind.removeprefix(prefix): getattr(torch, piece.dtype) for piece in pieces if piece}

        placed = self.strategy.placed
        optimizers.restore(optimizer, saved, placed, stored, lambda key, *rest: self._read(prefix + key, *rest))

    def load_engine(self, engine: Engine) -> None:
        self.losses += state.restore(engine, self._outer, self._read, state.outer_keys(self._parts.kinds()))


def open_source(strategy: OuterStrategy, found: Candidate, trusted: bool) -> Source:
    if found.manifest is not None:
        return SaveSource(strategy, found, trusted)
    if found.name is None:
        return ScriptSource(strategy, found, trusted)
    checkpoint = read_main(found.folder, found.name, trusted)
    if KEY in checkpoint and "state_dict" not in checkpoint:
        raise ValueError(f"{found.url} holds a sharded model, and no longer names the side folder with its weights.")
    return Source(strategy, found.url, checkpoint)


def restore_rank_state(source: Source) -> None:
    """The last things to restore before the first batch."""
    strategy, progress = source.strategy, source.progress
    for item in strategy.placed:
        if item.name in progress.get("gradients", {}):
            item.parameter.grad = torch.zeros_like(item.parameter)
            local(item.parameter.grad).copy_(progress["gradients"][item.name])
    if "random" in progress:
        rng.restore(progress["random"], strategy.root_device)
