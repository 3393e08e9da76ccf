"""The global copy of what changes without an optimizer: buffers, and frozen parameters such as an EMA teacher's.

They bypass the outer optimizer, whose momentum would drive BatchNorm's variance below zero.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.tensors import local, same_bits, sharded_dimensions
from lightning_diloco.replica.placement import persistent_buffers
from lightning_diloco.weights.frozen import FrozenWatch

NamedTensors = dict[str, Tensor]


class Buffers:
    """Keeps the global values of a model's buffers.

    A frozen parameter counts as a buffer from its first change until it is trained.
    """

    def __init__(self, model: nn.Module, data: Context) -> None:
        self._model = model
        self._data = data
        self._transient = dict(model.named_buffers()).keys() - persistent_buffers(model).keys()
        self._frozen: NamedTensors = {}
        self.changed_frozen: set[str] = set()
        self._watch = FrozenWatch({})
        self.synced_values = self.read_local()
        # By name: a value that a hook wrote over the global one, and whether a sync has included it yet.
        self.overrides: dict[str, tuple[Tensor, bool]] = {}

    def watch(self, frozen: Mapping[str, Tensor]) -> None:
        """Watch these frozen parameters for changes. Their current values count as global, where none are kept yet."""
        self._frozen = dict(frozen)
        self._watch = FrozenWatch(frozen)
        self.changed_frozen &= frozen.keys()

    def release(self, names: Collection[str]) -> NamedTensors:
        """Stop watching parameters that are about to be trained, and return any global values kept for them."""
        for name in names:
            self._frozen.pop(name, None)
            self._watch.forget(name)
            self.changed_frozen.discard(name)
            self.overrides.pop(name, None)
        return {name: self.synced_values.pop(name) for name in names if name in self.synced_values}

    def notice_changes(self) -> None:
        self._note_moving(self._watch.changed())

    def _note_moving(self, names: Collection[str]) -> None:
        for name in self._frozen.keys() & names:
            self.changed_frozen.add(name)
            self._watch.forget(name)

    def _live(self) -> NamedTensors:
        # Look the buffers up each time, because modules often replace a buffer instead of writing into it.
        return dict(self._model.named_buffers()) | {name: self._frozen[name] for name in sorted(self.changed_frozen)}

    def is_frozen(self, name: str) -> bool:
        return name in self._frozen

    def known(self, named: Mapping[str, Tensor]) -> NamedTensors:
        """Return the entries of `named` that are frozen parameters of this model, or that it can hold as buffers."""
        modules = dict(self._model.named_modules())

        def has_place(name: str) -> bool:
            owner, _, attribute = name.rpartition(".")
            module = modules.get(owner)
            return hasattr(module, attribute) and not isinstance(getattr(module, attribute), nn.Parameter)

        return {name: value for name, value in named.items() if name in self._frozen or has_place(name)}

    def fits(self, name: str, value: Tensor) -> bool:
        """Return False if `value` is a frozen parameter's shard from another layout."""
        return name not in self._frozen or local(self._frozen[name]).shape == value.shape

    def read_local(self) -> NamedTensors:
        return {name: local(tensor).to("cpu", copy=True) for name, tensor in self._live().items()}

    def read_frozen(self, names: Collection[str]) -> NamedTensors:
        return {name: local(self._frozen[name]).to("cpu", copy=True) for name in names if name in self._frozen}

    def write_local(self, values: Mapping[str, Tensor]) -> None:
        self._note_moving(values.keys())
        live = self._live()
        for name, value in values.items():
            if name in live and local(live[name]).shape == value.shape:
                local(live[name]).copy_(value)
            elif name not in self._transient and self.known({name: value}):
                owner, _, attribute = name.rpartition(".")
                device = next(self._model.parameters(), value).device
                setattr(self._model.get_submodule(owner), attribute, value.to(device, copy=True))

    @property
    def global_values(self) -> NamedTensors:
        return self.synced_values | {name: value for name, (value, _) in self.overrides.items()}

    def differing_from(self, known: Mapping[str, Tensor]) -> NamedTensors:
        changed = {}
        for name, value in self.read_local().items():
            kept = known.get(name)
            if kept is None and name not in self._frozen and name not in persistent_buffers(self._model):
                self._transient.add(name)
            is_resized_cache = name in self._transient and (kept is None or kept.shape != value.shape)
            if not is_resized_cache and (kept is None or not same_bits(kept, value)):
                changed[name] = value
        return changed

    def prepare_sync(self) -> NamedTensors:
        """Return the local values that differ from the global ones, so constant masks and tables are never sent."""
        self.notice_changes()
        self.overrides = {name: (value, True) for name, (value, _) in self.overrides.items()}
        return self.differing_from(self.synced_values)

    def written(self) -> NamedTensors:
        """Return the persistent buffers that were overwritten. Call this while the global values are swapped in."""
        shown = self.global_values
        changed = self.differing_from(shown).items()
        return {
            name: value
            for name, value in changed
            if name not in self._transient and (name in shown or name not in self._frozen)
        }

    def override(self, overrides: Mapping[str, tuple[Tensor, bool]]) -> None:
        self.overrides |= overrides

    def are_finite(self, changed: NamedTensors) -> bool:
        """Return False if a buffer that used to be finite no longer is."""
        suspects = [name for name, value in changed.items() if not value.isfinite().all()]
        return not any(math.isfinite(self._peak(name)) for name in suspects)

    def largest_change(self, changed: NamedTensors) -> float:
        """Return the largest change to an averaged buffer, in units of one plus its largest global magnitude."""
        sizes = [0.0]
        for name, new in changed.items():
            old = self.synced_values.get(name)
            peak = self._peak(name)
            if name not in self._transient and new.is_floating_point() and new.numel() and math.isfinite(peak):
                if old is not None and old.shape == new.shape:
                    size = (new.double() - old).abs().max()
                else:
                    size = new.double().abs().max() - peak
                sizes.append(size.item() / (1 + peak))
        return max(sizes)

    def _peak(self, name: str) -> float:
        if name not in self.synced_values:
            return self._watch.peaks.get(name, math.nan)
        kept = self.synced_values[name]
        return kept.abs().max().item() if kept.numel() and (kept.is_floating_point() or kept.is_complex()) else 0.0

    def sharded_over_data(self) -> set[str]:
        """Return the names of the tensors that are sharded over the data ranks.

        Each data rank merges these tensors for itself. The first data rank merges all other buffers for everyone.
        """
        tensors = dict(self._model.named_buffers()) | self._frozen
        return {name for name, tensor in tensors.items() if "data_parallel" in sharded_dimensions(tensor)}

    def spread(self, merged: NamedTensors) -> NamedTensors:
        """Broadcast the first data rank's merged buffers, except for sharded ones. Collective over the data ranks."""
        sharded = self.sharded_over_data()
        common = self._data.broadcast_object({name: value for name, value in merged.items() if name not in sharded})
        return common | {name: value for name, value in merged.items() if name in sharded}

    def merge(self, changes: Sequence[NamedTensors]) -> NamedTensors:
        weighted = [(values, 1) for values in with_unchanged(changes, self.synced_values)]
        return merge(weighted, len(changes), self.synced_values, lambda name: name not in self._transient)

    def adopt(self, merged: NamedTensors) -> None:
        self.synced_values.update(self.known(merged))
        self.overrides = {
            name: (value, is_synced) for name, (value, is_synced) in self.overrides.items() if not is_synced
        }
        self.write_local(self.global_values)


def merge(
    changes: Iterable[tuple[NamedTensors, float]],
    total_weight: float,
    global_values: NamedTensors,
    is_persistent: Callable[[str], bool],
) -> NamedTensors:
    """Merge the members' changed buffers. `changes` yields each member's buffers and weight, one member at a time.

    Persistent floats of equal shape are averaged. A member that hasn't changed such a buffer adds its global value.
    Any other buffer is taken from the first member that has a value for it.
    """
    merged: NamedTensors = {}
    # The weighted sum and the weight so far, for the buffers that are being averaged.
    sums: dict[str, tuple[Tensor | int, float]] = {}
    for values, weight in changes:
        for name, value in values.items():
            if name not in merged:
                merged[name] = value
                if is_persistent(name) and (value.is_floating_point() or value.is_complex()):
                    sums[name] = 0, 0
            if name in sums and value.shape == merged[name].shape:
                sum_so_far, weight_so_far = sums[name]
                sums[name] = sum_so_far + _widened(value) * weight, weight_so_far + weight
            else:
                sums.pop(name, None)
    for name, (total, weight) in sums.items():
        unchanged = global_values.get(name)
        if weight < total_weight and unchanged is not None and unchanged.shape == merged[name].shape:
            total = total + _widened(unchanged) * (total_weight - weight)
            weight = total_weight
        merged[name] = torch.div(total, weight).to(merged[name].dtype)
    return merged


def with_unchanged(changes: Sequence[NamedTensors], global_values: NamedTensors) -> list[NamedTensors]:
    """Give every member a value for each buffer that any member has changed.

    As a result, `merge` always takes integer buffers from the first member.
    """
    first_changes = {name: value for changed in reversed(changes) for name, value in changed.items()}
    defaults = {name: global_values.get(name, value) for name, value in first_changes.items()}
    return [defaults | changed for changed in changes]


def _widened(value: Tensor) -> Tensor:
    return value.to(torch.complex128 if value.is_complex() else torch.float64)
