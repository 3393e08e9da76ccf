"""`fabric.save` and `fabric.load`, in the format of the Trainer's checkpoints. See docs/fabric.md."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco import random_state
from lightning_diloco.checkpoint import search
from lightning_diloco.checkpoint.catalog import FABRIC_KEY, KEY
from lightning_diloco.checkpoint.lineage import Lineage
from lightning_diloco.checkpoint.node_copies import NodeCopies
from lightning_diloco.checkpoint.rank_snapshot import SaveContents
from lightning_diloco.checkpoint.saver import Saver
from lightning_diloco.checkpoint.sources import ResumeTarget, SaveSource, announce_file_alone
from lightning_diloco.checkpoint.storage_waits import gather_from_storage, on_first_rank
from lightning_diloco.checkpoint.verification import first_usable
from lightning_diloco.comm.groups import gather_or_raise, run_or_raise
from lightning_diloco.comm.nested import copy_with, instances_in
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import local, reshard
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.fabric.compat import OpenFabricStrategy
from lightning_diloco.fabric.run import FabricRun
from lightning_diloco.fabric.tracking import share_a_tensor
from lightning_diloco.fabric.wrapper import unwrapped
from lightning_diloco.migrations import upgrade_fabric_progress
from lightning_diloco.names import listed
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.records import check_version

# The version of the entry under `FABRIC_KEY`, which is {"version", "keys", "models", "optimizers"}.
VERSION = 1
# A function that loads entries into the user's state as Fabric does, and returns the entries that are left over.
Apply = Callable[[dict[str, Any], Any], dict[str, Any]]


class FabricCheckpoints:
    def __init__(self, strategy: OpenFabricStrategy, run: FabricRun) -> None:
        self._strategy = strategy
        self._run = run
        self._world = run.groups.world
        self._saver = Saver(self._world, run.groups.timeout, Lineage())
        self.loader_generators: list[torch.Generator] = []

    def _synced_keys(self, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Return the keys in `state` of the trained models (or their submodules), and the keys of their optimizers."""
        tracked = self._run.tracked
        trained = [parameter for model in tracked.trained for parameter in model.parameters()]
        inner = tracked.inner
        models = [
            key
            for key, value in state.items()
            if isinstance(value, nn.Module) and share_a_tensor(value.parameters(), trained)
        ]
        optimizers = [key for key, value in state.items() if any(value is optimizer for optimizer in inner)]
        return models, optimizers

    def save(self, url: str, state: dict[str, Any], storage_options: Any, filters: dict[str, Any]) -> None:
        """Save `state`. A run can resume from the save if `state` has all trained models and an optimizer."""
        run = self._run
        models, optimizers = self._synced_keys(state)
        with_weights = [key for key, value in state.items() if self._holds_weights(value)]
        needs_mean = run.meet_to_save(Flag.SAVE if with_weights else Flag.NONE) & Flag.SAVE
        reserved = {KEY, FABRIC_KEY, "optimizer_states"}
        if models not in ([], ["state_dict"]):
            reserved.add("state_dict")
        if taken := reserved & state.keys():
            raise ValueError(f"DiLoCo's checkpoints use the keys {listed(taken)} themselves. Rename those entries.")
        held = {id(parameter) for key in models for parameter in state[key].parameters()}
        has_all_models = all(id(p) in held for model in run.tracked.trained for p in model.parameters())
        is_resumable = bool(optimizers) and has_all_models
        if is_resumable:
            run.start()
        with run.weights_to_save() if needs_mean else nullcontext():
            weights = self._weights_on_first_rank({key: state[key] for key in with_weights}, filters)
        others = {key: value for key, value in state.items() if key not in with_weights}
        values = run_or_raise(self._world, partial(self._strategy.plain_values, others, filters))
        self._warn_of_gaps(bool(optimizers), is_resumable)

        own = {key: value for key, value in values.items() if key not in optimizers}
        # Unless their state is split, the first rank's optimizers go into the file too, so any strategy can load it.
        is_split = run.loop is not None and (run.replica.splits_optimizer or run.replica.is_sharded)
        main = weights | (own if is_split else values)
        contents = {"version": VERSION, "keys": list(main), "models": models, "optimizers": optimizers}
        main[FABRIC_KEY] = contents
        if models:
            main["state_dict"] = _joined({key: named for key, named in weights.items() if key in models})
        to_save = SaveContents(
            step=max(run.steps, run.loop.steps if run.loop else 0),
            # The `inspect` and `export` commands read the step from "global_step", as in a Trainer's checkpoint.
            main={"global_step": run.steps} | main,
            settings=(run.loop or run).settings,
            replica=run.replica if run.loop else None,
            loop=run.loop,
            optimizers=[state[key] for key in optimizers],
            optimizer_states=[state[key].state_dict() for key in optimizers] if is_resumable else None,
            own_entries={},
            is_trainers=False,
            progress=lambda: self._progress(own, self._first_parameter_names(state, models)),
        )
        try:
            with run.loop.blocking.saving() if run.loop else nullcontext():
                self._saver.save(to_save, url, storage_options)
        finally:
            self._saver.finish_and_release()

    def _holds_weights(self, value: Any) -> bool:
        """Return whether an entry of a state is a model that Fabric has set up, or has tensors of such a model."""
        models = self._run.tracked.models
        for model in models:
            reshard(model)
        parameters = [parameter for model in models for parameter in model.parameters()]
        if isinstance(value, nn.Module):
            return share_a_tensor(value.parameters(), parameters)
        addresses = set(map(_address, instances_in(value, Tensor)))
        return bool(addresses & set(map(_address, parameters)) - {0})

    def _weights_on_first_rank(self, entries: dict[str, Any], filters: dict[str, Any]) -> dict[str, Any]:
        """Return a host copy of these entries on the first rank, which writes them, and {} on other ranks."""

        def read() -> dict[str, Any]:
            # The first rank's replica must help it gather a sharded model.
            if self._run.groups.position.replica:
                return {}
            values = self._strategy.plain_values(entries, filters)
            return {} if self._world.rank else _on_host(values)

        return run_or_raise(self._world, read)

    def _warn_of_gaps(self, has_optimizers: bool, is_resumable: bool) -> None:
        if self._run.loop is not None and has_optimizers and not is_resumable:
            kept = "none of the optimizers' split state" if self._run.replica.splits_optimizer else "no outer state"
            rank_zero_warn(
                f"This save lacks a model that is being trained, so it holds {kept}, and only the first rank's values. "
                "To resume exactly, put all models and optimizers into one state."
            )

    def _first_parameter_names(self, state: Mapping[str, Any], models: list[str]) -> dict[str, str]:
        """Return the name of each model's first parameter.

        With several models, the names depend on the order of the `fabric.setup` calls.
        A resume compares the names to check that the script has kept that order.
        """
        names = {id(item.parameter): item.name for item in self._run.replica.parameters}
        return {key: next(names[id(p)] for p in state[key].parameters() if id(p) in names) for key in models}

    def _progress(self, values: dict[str, Any], first_names: dict[str, str]) -> dict[str, Any]:
        return self._run.progress() | {
            "values": values,
            "first_names": first_names,
            "site": self._run.layout.site,
            "dealt": self._run.site.state() if self._run.site else None,
            "precision": self._strategy.precision.state_dict(),
            "random": random_state.capture(self._run.device, self.loader_generators),
            # The user's own loop must restore these two.
            "data": None,
            "requires_grad": {},
        }

    def load_raw(self, url: str, target: nn.Module | Optimizer, trusted: bool, apply: Apply) -> dict[str, Any]:
        """Load a file into a single model or optimizer. This is not a collective: a rank may call it alone."""
        return self._apply(_read(*self._saver.folder(url), trusted), target, apply)

    def load(self, url: str, state: dict[str, Any] | None, trusted: bool, apply: Apply) -> dict[str, Any]:
        self._run.meet("`fabric.load`")
        folder, name = self._saver.resolve_link(url)
        found = on_first_rank(self._world, partial(search.starting_at, folder, name), f"look for {url}")
        # Without an optimizer, only weights are loaded. That needs no side folder, and never uses an older save.
        has_optimizer = any(isinstance(value, Optimizer) for value in (state or {}).values())
        save = first_usable(found, self._world, will_train=True) if has_optimizer else found[0]
        source = self._open(save, trusted) if has_optimizer and save.manifest else None
        if has_optimizer:
            self._saver.note_resumed(save)
        read: dict[str, Any] = {}
        if source is None:
            gather_from_storage(
                self._world, lambda: read.update(_read(folder, name, trusted, save.copies)), f"read {url}"
            )
        main = source.checkpoint if source else read
        if FABRIC_KEY not in main:
            return self._apply(main, state, apply)
        contents = main[FABRIC_KEY]
        check_version(contents["version"], url, VERSION)
        entries = {key: main[key] for key in contents["keys"]}
        needed = contents["models"] + contents["optimizers"]
        entries |= source.progress["values"] if source else {}
        if source and state and all(isinstance(state.get(key), nn.Module | Optimizer) for key in needed):
            return self._resume(source, entries, state, apply)
        if has_optimizer and save.side and source is None:
            announce_file_alone(url, self._world)
        elif save.side and (source or not state):
            rank_zero_warn(
                f"Only the weights were read from {url}, with no outer state and one replica's optimizers. "
                f"To resume the run, give `fabric.load` a state with the models and optimizers {listed(needed)}."
            )
        return self._apply(entries, state, apply)

    def _apply(self, entries: dict[str, Any], state: Any, apply: Apply) -> dict[str, Any]:
        targets = state.values() if isinstance(state, dict) else [state]
        for target in targets:
            if isinstance(target, Optimizer) and hasattr(target, "owned_range"):
                raise RuntimeError(
                    "ZeRO-1 has split this optimizer's state, so a whole state can't be loaded into it any more. "
                    "Load it before the first forward pass."
                )
        with self._run.loading_weights():
            return apply(entries, state)

    def _open(self, found: search.Candidate, trusted: bool) -> SaveSource:
        run = self._run
        sources: list[SaveSource] = []
        target = ResumeTarget(run.layout, run.groups, run.settings, will_train=True)
        gather_from_storage(
            self._world, lambda: sources.append(SaveSource(target, found, trusted)), f"read {found.url}"
        )
        return sources[0]

    def _resume(
        self, source: SaveSource, entries: dict[str, Any], state: dict[str, Any], apply: Apply
    ) -> dict[str, Any]:
        """Resume the run from a save, and return the entries that `state` has no key for.

        If this comes before `fabric.setup`, the local weights and the optimizers' state load when training starts.
        """
        run = self._run
        progress = source.progress
        contents = source.checkpoint[FABRIC_KEY]
        run.check_can_resume()
        models = {key: state[key] for key in contents["models"]}
        keys = contents["optimizers"]
        optimizers = [state[key] for key in keys]
        saved = source.checkpoint["optimizer_states"]
        rest = {key: value for key, value in state.items() if key not in keys}
        entries = {key: value for key, value in entries.items() if key not in keys}
        remainder = apply(entries, rest)
        state.update(rest)
        for key, optimizer, saved_optimizer in zip(keys, optimizers, saved, strict=True):
            _load_groups(key, optimizer, saved_optimizer["extras"]["param_groups"])
        if progress["precision"]:
            self._strategy.precision.load_state_dict(progress["precision"])
        is_own = not (progress["site"] and run.layout.site) or progress["site"][0] == run.layout.site[0]
        if not is_own:
            source.not_restored.append(f"this site's own state, since site {progress['site'][0]} saved it")
        if run.site:
            run.site.resume(progress.get("dealt"))
        run.resume(partial(self._restore, source, models, optimizers), source.manifest.step if source.manifest else 0)
        if self._synced_keys(models | {key: state[key] for key in keys}) == (list(models), keys):
            run.start()
        if "random" in progress:
            random_state.restore(progress["random"], run.device, self.loader_generators)
            if run.site:
                run.site.has_own_noise = is_own
        return remainder

    def _restore(self, source: SaveSource, models: dict[str, Any], optimizers: list[Optimizer], loop: Loop) -> None:
        run = self._run
        replica = self._run.replica
        then = source.progress["first_names"]
        now = self._first_parameter_names(models, self._synced_keys(models)[0])
        if then != now:
            raise ValueError(
                f"{source.url} was saved with other trained models, or with another order of `fabric.setup`: their "
                f"first parameters were {then}, and are {now}. Set them up as that run did."
            )
        written = [
            name for key in models for name in _differing_parameters(models[key], source.checkpoint.get(key, {}))
        ]
        if written:
            source.not_restored.append(f"what has been written to {listed(written)} since `fabric.load`")
        # Keep the current parameter groups, because the script may have changed the learning rate since `fabric.load`.
        for optimizer, saved in zip(optimizers, source.checkpoint["optimizer_states"], strict=True):
            saved["extras"]["param_groups"] = optimizer.state_dict()["param_groups"]
        gather_or_raise(self._world, lambda: source.load_optimizers(replica, optimizers))
        source.load_outer_state(loop)
        replica.model.zero_grad()
        source.load_gradients(replica)
        run.continue_from(upgrade_fabric_progress(source.progress))
        source.warn_of_not_restored(self._world)


def _read(folder: Folder, name: str, trusted: bool, copies: NodeCopies | None = None) -> dict[str, Any]:
    data = (copies or NodeCopies()).take(folder, name)
    url = folder.url(name)
    # torch.load doesn't check the archive's own checksums.
    if not pickles.is_intact(data):
        raise ValueError(f"{url} is damaged, or is no checkpoint.")
    return pickles.loads(data, url, trusted)


def _differing_parameters(model: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    named = unwrapped(model).named_parameters()
    return [
        name
        for name, p in named
        if name in saved and not torch.equal(local(p), saved[name][Shard.of(p).slices].to(local(p)))
    ]


def _load_groups(key: str, optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    if len(saved) != len(optimizer.param_groups):
        raise ValueError(
            f"The saved optimizer {key!r} has {len(saved)} parameter groups, and this one has "
            f"{len(optimizer.param_groups)}. Build the same groups before `fabric.load`."
        )
    for group, saved_group in zip(optimizer.param_groups, saved, strict=True):
        group.update({name: value for name, value in saved_group.items() if name not in ("params", "param_names")})


def _joined(weights: dict[str, Any]) -> dict[str, Any]:
    """Join the models' weights into the one `state_dict` that `load_global_weights` returns.

    A single model keeps its own names. With several models, each name starts with its model's key.
    """
    if len(weights) == 1:
        return next(iter(weights.values()))
    return {f"{key}.{name}": value for key, named in weights.items() for name, value in named.items()}


def _on_host(values: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy whose tensors are in host memory. Tied tensors stay tied, and metadata is kept."""
    by_memory: dict[tuple[object, ...], Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        memory = (_address(tensor) or id(tensor), tensor.dtype, tensor.shape)
        if memory not in by_memory:
            by_memory[memory] = tensor.detach().to("cpu", copy=True)
        return by_memory[memory]

    return copy_with(values, copy)


def _address(tensor: Tensor) -> int:
    """Return the address of a dense, contiguous tensor's data, or 0 for any other tensor."""
    tensor = local(tensor)
    return tensor.data_ptr() if tensor.layout == torch.strided and tensor.is_contiguous() else 0
