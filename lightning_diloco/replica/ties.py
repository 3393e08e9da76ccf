"""Finds the names in a model that refer to the same tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_diloco.comm.tensors import describe_sharding, fsdp_modules, is_dtensor


@dataclass(frozen=True)
class TensorAttribute:
    """The attribute in which a module keeps a parameter or buffer.

    It stays valid when sharding or materialising replaces the tensor.
    """

    owner: nn.Module
    key: str
    is_buffer: bool

    @property
    def registry(self) -> dict:
        return self.owner._buffers if self.is_buffer else self.owner._parameters

    @property
    def value(self) -> Tensor:
        return self.registry[self.key]

    def set(self, value: Tensor | None) -> None:
        setattr(self.owner, self.key, value)


def tensor_attributes(model: nn.Module) -> dict[str, TensorAttribute]:
    """Map every name of every parameter and buffer to its attribute.

    If a module has two names, its tensors are listed under both, with equal attributes.
    """
    attributes = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for is_buffer, members in enumerate((module.named_parameters, module.named_buffers)):
            for name, _ in members(prefix, recurse=False, remove_duplicate=False):
                attributes[name] = TensorAttribute(module, name.rpartition(".")[2], bool(is_buffer))
    return attributes


def tied_attributes(model: nn.Module) -> list[list[TensorAttribute]]:
    """For each parameter that is held in several attributes, list those attributes."""
    by_tensor: dict[int, list[TensorAttribute]] = {}
    for attribute in dict.fromkeys(tensor_attributes(model).values()):
        if not attribute.is_buffer:
            by_tensor.setdefault(id(attribute.value), []).append(attribute)
    return [same for same in by_tensor.values() if len(same) > 1]


def declared_ties(model: nn.Module, declared: Sequence[str]) -> list[list[str]]:
    """Return the lists of tensor names that one entry of `Pipeline.shared` ties.

    An entry of parameters gives one list. An entry of modules gives one list for each tensor in such a module.
    """
    attributes = tensor_attributes(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in declared if name not in attributes and name not in modules]:
        raise ValueError(
            f"`shared` names {unknown}, which the model has neither as parameters nor as modules. "
            f"Use names from its `state_dict`, such as {list(attributes)[:3]}."
        )
    suffixes = [[key.removeprefix(name) for key in attributes if f"{key}.".startswith(f"{name}.")] for name in declared]
    if not suffixes[0] or any(set(other) != set(suffixes[0]) for other in suffixes):
        found = {name: [name + suffix for suffix in endings] for name, endings in zip(declared, suffixes, strict=True)}
        raise ValueError(f"`shared` must tie parameters, or modules with the same tensors, but these differ: {found}.")
    return [[name + suffix for name in declared] for suffix in suffixes[0]]


def aliases(
    attributes: dict[str, TensorAttribute], earlier: Iterable[Sequence[TensorAttribute]], declared: Iterable[list[str]]
) -> list[list[str]]:
    """For each tensor, list its names in the model's order.

    Sharding gives every attribute a new tensor, so attributes that were tied `earlier` still count as one if sharded.
    """
    by_tensor: dict[int, list[str]] = {}
    for name, attribute in attributes.items():
        by_tensor.setdefault(id(attribute.value), []).append(name)
    name_of = {attribute: name for name, attribute in attributes.items()}
    remembered = [[name_of[attribute] for attribute in same if attribute in name_of] for same in earlier]
    order = {name: index for index, name in enumerate(attributes)}
    group_of = {name: names for names in by_tensor.values() for name in names}
    sharded = [same for same in remembered if any(is_dtensor(attributes[name].value) for name in same)]
    for names in [*sharded, *declared]:
        merged = sorted({other for name in names for other in group_of[name]}, key=order.__getitem__)
        group_of.update(dict.fromkeys(merged, merged))
        kinds = {name: _describe(attributes[name].value) for name in merged}
        if len(set(kinds.values())) > 1:
            listed = "; ".join(f"{name} is {kind}" for name, kind in kinds.items())
            raise ValueError(f"Shared parameters must be alike, but {listed}. Make them match, or don't tie them.")
    return [names for name, names in group_of.items() if name == names[0]]


def unite(model: nn.Module, attributes: dict[str, TensorAttribute], names: Sequence[str]) -> None:
    """Make all `names` refer to the tensor of the first name."""
    for name in names[1:]:
        attribute = attributes[name]
        if attribute.value is attributes[names[0]].value:
            continue
        if not attribute.is_buffer and any(attribute.owner in unit.modules() for unit in fsdp_modules(model)):
            raise ValueError(
                f"{names[0]} and {name} are tied, but sharding has made two parameters of them. Tie them after "
                "tensor parallelism is applied, and leave both to one `fully_shard` call."
            )
        attribute.set(attributes[names[0]].value)


def restore_ties(model: nn.Module, earlier: Iterable[Sequence[TensorAttribute]]) -> None:
    """Tie again the parameters that tensor parallelism has separated."""
    attributes = tensor_attributes(model)
    for names in aliases(attributes, earlier, ()):
        unite(model, attributes, names)


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype}, {describe_sharding(tensor)}"
