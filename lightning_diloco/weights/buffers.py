"""The global copy of what changes without an optimizer: buffers, extra state, and frozen parameters that change.

They bypass the outer rule, whose momentum would drive BatchNorm's variance below zero. `merging.py` merges them.
"""

import math
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from lightning_diloco.comm.checksums import checksum, signatures
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.tensors import local, same_bits, sharded_dimensions
from lightning_diloco.replica.placement import persistent_buffers, private_names
from lightning_diloco.weights import extra_state
from lightning_diloco.weights.frozen import FrozenWatch
from lightning_diloco.weights.merging import AVERAGED, WHOLE, Changes, NamedTensors

_MEAN, _VARIANCE = "running_mean", "running_var"


class Buffers:
    """Keeps the global values of a model's buffers. Private state has none, and is only read for a save.

    A frozen parameter counts as a buffer from its first change until it is trained.
    """

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor], data: Context) -> None:
        self._data = data
        # The model and its followers, by the prefix of their tensors' names.
        self._roots: dict[str, nn.Module] = {}
        self._parameters = dict(parameters)
        self._broadcasts = True
        self._private: set[str] = set()
        self._transient: set[str] = set()
        self._with_extra_state: dict[str, nn.Module] = {}
        self._of_followers: NamedTensors = {}
        self._frozen: NamedTensors = {}
        self.changed_frozen: set[str] = set()
        self._watch = FrozenWatch({})
        self.synced_values: NamedTensors = {}
        # By name: a value that a hook wrote over the global one, and whether a sync has included it yet.
        self.overrides: dict[str, tuple[Tensor, bool]] = {}
        # What the sync in flight has sent, with a checksum of each whole value. None if no sync is in flight.
        self.sent: dict[str, int | None] | None = None
        # By name: a tensor's signature when it was last copied to the host, and that copy.
        self._host_copies: dict[str, tuple[object, Tensor]] = {}
        self._add_root("", model)

    def _add_root(self, prefix: str, root: nn.Module) -> None:
        self._roots[prefix] = root
        self._private |= {prefix + name for name in private_names(root, self._broadcasts)}
        self._transient |= {prefix + name for name in dict(root.named_buffers()).keys() - persistent_buffers(root)}
        modules = extra_state.modules_with_extra_state(root)
        self._with_extra_state |= {prefix + key: module for key, module in modules.items()}
        self.synced_values = self.read_local() | self._read_extra_state() | self.synced_values

    def keep_buffers_private(self) -> None:
        """Leave every buffer to its rank, as DDP does with `broadcast_buffers=False`."""
        self._broadcasts = False
        self._private |= self._all_buffers().keys()
        self.synced_values = {name: value for name, value in self.synced_values.items() if name not in self._private}

    def follow(self, prefix: str, follower: nn.Module) -> None:
        """Also keep a model that no optimizer steps, such as a teacher. Its tensors' names start with `prefix`."""
        if prefix in self._roots:
            return
        self.notice_changes()
        self._add_root(prefix, follower)
        known = set(self._parameters.values())
        named = follower.named_parameters(prefix.removesuffix("."))
        added = {name: parameter for name, parameter in named if parameter not in known and name not in self._private}
        self._of_followers |= added
        self._parameters |= added
        self.watch(self._frozen)

    def watch(self, frozen: Mapping[str, Tensor]) -> None:
        """Watch these frozen parameters for changes. Their current values count as global, where none are kept yet."""
        self._frozen = dict(frozen) | self._of_followers
        self._watch = FrozenWatch(self._frozen)
        self.changed_frozen &= self._frozen.keys()

    def release(self, names: Collection[str]) -> NamedTensors:
        """Stop watching parameters that are about to be trained, and return any global values kept for them."""
        for name in names:
            self._frozen.pop(name, None)
            self._watch.forget(name)
            self.changed_frozen.discard(name)
            self.overrides.pop(name, None)
        return {name: self.synced_values.pop(name) for name in names if name in self.synced_values}

    def frozen_now(self) -> NamedTensors:
        """Return the frozen parameters, which may have been replaced, as by `teacher = deepcopy(student)`."""
        if self._frozen:
            for name, new in self._all_parameters().items():
                old = self._frozen.get(name, new)
                if old is not new and type(old) is type(new) and (old.shape, old.dtype) == (new.shape, new.dtype):
                    for named in (self._frozen, self._parameters, self._of_followers):
                        named.update({name: new} if name in named else {})
                    self._watch.replace(name, new)
        return self._frozen

    def _all_parameters(self) -> NamedTensors:
        return {prefix + name: p for prefix, root in self._roots.items() for name, p in root.named_parameters()}

    def notice_changes(self) -> None:
        self.frozen_now()
        self._note_changed(self._watch.changed())

    def _note_changed(self, names: Collection[str]) -> None:
        for name in self._frozen.keys() & names:
            self.changed_frozen.add(name)
            self._watch.forget(name)

    def _all_buffers(self) -> NamedTensors:
        # Look the buffers up each time, because modules often replace a buffer instead of writing into it.
        return {prefix + name: buffer for prefix, root in self._roots.items() for name, buffer in root.named_buffers()}

    def _shared_buffers(self) -> NamedTensors:
        buffers = self._all_buffers() if self._broadcasts else {}
        return {name: buffer for name, buffer in buffers.items() if name not in self._private}

    def live(self) -> NamedTensors:
        """Return the model's own tensors that have a global value here."""
        frozen = self.frozen_now() if self.changed_frozen else {}
        return self._shared_buffers() | {name: frozen[name] for name in sorted(self.changed_frozen)}

    def _private_tensors(self) -> NamedTensors:
        if not self._private:
            return {}
        tensors = self._all_buffers() | self._all_parameters()
        return {name: tensor for name, tensor in tensors.items() if name in self._private}

    def mergeable(self) -> dict[str, Tensor | None]:
        """Return everything that a sync can bring a value for, with its tensor. Extra state has no tensor."""
        return {**self._shared_buffers(), **self._frozen, **dict.fromkeys(self._with_extra_state)}

    def _owner_of(self, name: str) -> tuple[nn.Module | None, str]:
        prefix = max((prefix for prefix in self._roots if name.startswith(prefix)), key=len)
        path, _, attribute = name.removeprefix(prefix).rpartition(".")
        try:
            return self._roots[prefix].get_submodule(path), attribute
        except AttributeError:
            return None, attribute

    def is_frozen(self, name: str) -> bool:
        return name in self._frozen

    def is_persistent(self, name: str) -> bool:
        return name not in self._transient

    def known(self, named: Mapping[str, Tensor]) -> NamedTensors:
        """Return the entries of `named` that the model has, or can hold as buffers. Trained parameters are left out."""

        def has_place(name: str) -> bool:
            if name in self._frozen or name in self._private or name in self._with_extra_state:
                return True
            module, attribute = self._owner_of(name)
            return hasattr(module, attribute) and not isinstance(getattr(module, attribute), nn.Parameter)

        return {name: value for name, value in named.items() if has_place(name)}

    def fits(self, name: str, value: Tensor) -> bool:
        """Return False if `value` is a parameter's shard from another layout."""
        return name not in self._parameters or local(self._parameters[name]).shape == value.shape

    def read_local(self) -> NamedTensors:
        """Return the values on the host. Those that have not changed since the last call are not copied again."""
        live = self.live()
        known = self._host_copies
        now = dict(zip(live, signatures(list(live.values())), strict=True))
        fresh = _on_host({name: live[name] for name in live if name not in known or known[name][0] != now[name]})
        self._host_copies = {name: (now[name], fresh[name]) if name in fresh else known[name] for name in live}
        return {name: value for name, (_, value) in self._host_copies.items()}

    def _in_place_already(self, values: Mapping[str, Tensor], live: NamedTensors) -> set[str]:
        """Return the names of the values that are `read_local`'s copies of tensors that have not changed since."""
        known = self._host_copies
        names = [name for name, value in values.items() if name in known and name in live and known[name][1] is value]
        now = signatures([live[name] for name in names])
        return {name for name, signature in zip(names, now, strict=True) if signature == known[name][0]}

    def read_frozen(self, names: Collection[str]) -> NamedTensors:
        return _on_host({name: self._frozen[name] for name in names if name in self._frozen})

    def read_unswapped(self) -> NamedTensors:
        """Return what stays in place while the model holds the global weights: private state and extra state."""
        return _on_host(self._private_tensors()) | self._read_extra_state()

    def _read_extra_state(self) -> NamedTensors:
        return extra_state.encode_all(self._with_extra_state)

    def write_local(self, values: Mapping[str, Tensor]) -> None:
        self._note_changed(values.keys())
        live = self.live() | self._private_tensors() if values else {}
        in_place = self._in_place_already(values, live)
        for name, value in values.items():
            if name in in_place:
                continue
            if name in self._with_extra_state:
                self._with_extra_state[name].set_extra_state(extra_state.decode(value))
            elif name in live and local(live[name]).shape == value.shape:
                local(live[name]).copy_(value)
            elif name not in self._transient and self.known({name: value}):
                device = next(iter(self._parameters.values()), value).device
                setattr(*self._owner_of(name), value.to(device, copy=True))

    @property
    def global_values(self) -> NamedTensors:
        """The values to show beside `G`.

        Extra state is not among them. It often mixes counters with what a validation writes, so it stays in place.
        """
        values = self.synced_values | {name: value for name, (value, _) in self.overrides.items()}
        return {name: value for name, value in values.items() if name not in self._with_extra_state}

    def _differing(self, values: NamedTensors, known: Mapping[str, Tensor]) -> NamedTensors:
        changed = {}
        for name, value in values.items():
            before = known.get(name)
            if before is None and name not in self._frozen and name not in self._with_extra_state:
                module, attribute = self._owner_of(name)
                if module is not None and attribute not in persistent_buffers(module):
                    self._transient.add(name)
            is_resized_cache = name in self._transient and (before is None or before.shape != value.shape)
            if not is_resized_cache and (before is None or not same_bits(before, value)):
                changed[name] = value
        return changed

    def changes(self) -> Changes:
        """Return the local values that differ from the global ones, so constant masks and tables are never sent."""
        self.notice_changes()
        changes: Changes = {AVERAGED: {}, WHOLE: {}}
        values = self.read_local() | self._read_extra_state()
        differing = self._differing(values, self.synced_values)
        # Share the host copies of what is unchanged, so that neither the next comparison nor a swap touches them.
        for name in values.keys() - differing.keys():
            if name in self.synced_values and self.synced_values[name].shape == values[name].shape:
                self.synced_values[name] = values[name]
        for name, value in differing.items():
            changes[AVERAGED if name in self._frozen or self._is_statistic(name) else WHOLE][name] = value
        return changes

    def _is_statistic(self, name: str) -> bool:
        return name.endswith((_MEAN, _VARIANCE)) and hasattr(self._owner_of(name)[0], "track_running_stats")

    def prepare_sync(self) -> Changes:
        changes = self.changes()
        self.overrides = {name: (value, True) for name, (value, _) in self.overrides.items()}
        self.sent = dict.fromkeys(changes[AVERAGED]) | {name: checksum(value) for name, value in changes[WHOLE].items()}
        return changes

    def written(self) -> NamedTensors:
        """Return the persistent buffers that were overwritten. Call this while the global values are swapped in."""
        shown = self.global_values
        return {
            name: value
            for name, value in self._differing(self.read_local(), shown).items()
            if name not in self._transient and (name in shown or name not in self._frozen)
        }

    def override(self, overrides: Mapping[str, tuple[Tensor, bool]]) -> None:
        self.overrides |= overrides

    def are_finite(self, changed: NamedTensors) -> bool:
        """Return False if a buffer that used to be finite no longer is."""
        suspects = [name for name, value in changed.items() if not value.isfinite().all()]
        return not any(math.isfinite(self._peak(name)) for name in suspects)

    def largest_frozen_change(self, averaged: NamedTensors) -> float:
        """Return the largest change to a frozen parameter, in units of one plus its largest global magnitude."""
        sizes = [0.0]
        for name, new in averaged.items():
            if name in self._frozen and new.is_floating_point() and new.numel():
                old = self.synced_values.get(name)
                peak = self._peak(name)
                size = new.double().abs().max() - peak if old is None else (new.double() - old).abs().max()
                sizes.append(size.item() / (1 + peak))
        return max(size for size in sizes if not math.isnan(size))

    def largest_statistics_change(self, averaged: NamedTensors) -> float:
        """Return the largest change to a running mean, in standard deviations. Data on another scale changes little."""
        old = self.synced_values
        sizes = [0.0]
        for name, mean in averaged.items():
            variance = name.removesuffix(_MEAN) + _VARIANCE
            if name.endswith(_MEAN) and mean.numel() and {name, variance} <= old.keys():
                spread = (old[variance].double() + averaged.get(variance, old[variance]) + 1e-5).sqrt()
                sizes.append(((mean.double() - old[name]) / spread).abs().max().item())
        return max(filter(math.isfinite, sizes))

    def _peak(self, name: str) -> float:
        if name not in self.synced_values:
            return self._watch.peaks.get(name, math.nan)
        value = self.synced_values[name]
        return value.abs().max().item() if value.numel() and (value.is_floating_point() or value.is_complex()) else 0.0

    def sharded_over_data(self) -> set[str]:
        """Return the names of the tensors that are sharded over the data ranks.

        Each data rank merges these tensors for itself. The first data rank merges all other buffers for everyone.
        """
        tensors = self._shared_buffers() | self._parameters
        return {name for name, tensor in tensors.items() if "data_parallel" in sharded_dimensions(tensor)}

    def spread(self, merged: NamedTensors) -> NamedTensors:
        """Broadcast the first data rank's merged buffers, except for sharded ones. Collective over the data ranks."""
        if self._data.size == 1:
            return merged
        sharded = self.sharded_over_data()
        common = self._data.broadcast_object({name: value for name, value in merged.items() if name not in sharded})
        return common | {name: value for name, value in merged.items() if name in sharded}

    def adopt(self, merged: NamedTensors) -> None:
        """Take the merged values as the global ones, and write them into the model.

        Where the result is what this rank had when the sync began, the model keeps what it has changed since.
        So a counter loses no steps to an overlap, and a write during the overlap holds.
        """
        merged = {name: value for name, value in self.known(merged).items() if name not in self._private}
        self.synced_values.update(merged)
        self.overrides = {name: override for name, override in self.overrides.items() if not override[1]}
        values = self.synced_values | self.global_values
        if (sent := self.sent) is not None:
            own = {name for name, value in merged.items() if sent.get(name) and sent[name] == checksum(value)}
            values = {name: values[name] for name in (merged.keys() | sent.keys()) - own if name in values}
        self.sent = None
        self.write_local(values)


def _on_host(tensors: NamedTensors) -> NamedTensors:
    return {name: local(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}
