"""Finds the names in a model that mean one tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_diloco.comm.placement import describe_sharding, fsdp_modules, is_dtensor


@dataclass(frozen=True)
class Slot:
    """Where a model keeps a parameter or buffer. It outlasts the tensor, which sharding and materialising replace."""

    owner: nn.Module
    attribute: str
    is_buffer: bool

    @property
    def registry(self) -> dict:
        return self.owner._buffers if self.is_buffer else self.owner._parameters

    @property
    def value(self) -> Tensor:
        return self.registry[self.attribute]

    def set(self, value: Tensor | None) -> None:
        setattr(self.owner, self.attribute, value)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Every name of every parameter and buffer. A module with two names gives equal slots under both."""
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for is_buffer, members in enumerate((module.named_parameters, module.named_buffers)):
            for name, _ in members(prefix, recurse=False, remove_duplicate=False):
                slots[name] = Slot(module, name.rpartition(".")[2], bool(is_buffer))
    return slots


def identical_slots(model: nn.Module) -> list[list[Slot]]:
    """The slots that hold one parameter, for each parameter that has several."""
    by_tensor: dict[int, list[Slot]] = {}
    for slot in dict.fromkeys(slots_of(model).values()):
        if not slot.is_buffer:
            by_tensor.setdefault(id(slot.value), []).append(slot)
    return [same for same in by_tensor.values() if len(same) > 1]


def declared_ties(model: nn.Module, declared: Sequence[str]) -> list[list[str]]:
    """The tensor names that one entry of `Pipeline.shared` ties: one list for parameters, several for modules."""
    slots, modules = slots_of(model), dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in declared if name not in slots and name not in modules]:
        raise ValueError(
            f"`shared` names {unknown}, which the model has neither as parameters nor as modules. "
            f"Use names from its `state_dict`, such as {list(slots)[:3]}."
        )
    suffixes = [[key.removeprefix(name) for key in slots if f"{key}.".startswith(f"{name}.")] for name in declared]
    if not suffixes[0] or any(set(theirs) != set(suffixes[0]) for theirs in suffixes):
        found = {name: [name + suffix for suffix in its] for name, its in zip(declared, suffixes, strict=True)}
        raise ValueError(f"`shared` must tie parameters, or modules with the same tensors, but these differ: {found}.")
    return [[name + suffix for name in declared] for suffix in suffixes[0]]


def aliases(
    slots: dict[str, Slot], earlier: Iterable[Sequence[Slot]], declared: Iterable[list[str]]
) -> list[list[str]]:
    """For each tensor, its names in the model's order.

    Sharding gives every slot a new tensor, so what was identical `earlier` still counts once it is sharded.
    """
    by_tensor: dict[int, list[str]] = {}
    for name, slot in slots.items():
        by_tensor.setdefault(id(slot.value), []).append(name)
    name_of = {slot: name for name, slot in slots.items()}
    remembered = [[name_of[slot] for slot in same if slot in name_of] for same in earlier]
    order = {name: index for index, name in enumerate(slots)}
    group_of = {name: names for names in by_tensor.values() for name in names}
    for names in [*(same for same in remembered if any(is_dtensor(slots[n].value) for n in same)), *declared]:
        merged = sorted({other for name in names for other in group_of[name]}, key=order.__getitem__)
        group_of.update(dict.fromkeys(merged, merged))
        kinds = {name: _describe(slots[name].value) for name in merged}
        if len(set(kinds.values())) > 1:
            listed = "; ".join(f"{name} is {kind}" for name, kind in kinds.items())
            raise ValueError(f"Shared parameters must be alike, but {listed}. Make them so, or don't tie them.")
    return [names for name, names in group_of.items() if name == names[0]]


def unite(model: nn.Module, slots: dict[str, Slot], names: Sequence[str]) -> None:
    """Put the first name's tensor under the others."""
    for name in names[1:]:
        slot = slots[name]
        if slot.value is slots[names[0]].value:
            continue
        if not slot.is_buffer and any(slot.owner in unit.modules() for unit in fsdp_modules(model)):
            raise ValueError(
                f"{names[0]} and {name} are tied, but sharding has made two parameters of them. Tie them after "
                "tensor parallelism is applied, and leave both to one `fully_shard` call."
            )
        slot.set(slots[names[0]].value)


def restore_ties(model: nn.Module, earlier: Iterable[Sequence[Slot]]) -> None:
    """Tie again what tensor parallelism has made separate parameters of."""
    slots = slots_of(model)
    for names in aliases(slots, earlier, ()):
        unite(model, slots, names)


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype}, {describe_sharding(tensor)}"
