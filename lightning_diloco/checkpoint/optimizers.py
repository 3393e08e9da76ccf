"""An inner optimizer's state, keyed by parameter name so that another layout can take it over."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.comm.buckets import even_share
from lightning_diloco.comm.tensors import flat_views, local, parameters_of
from lightning_diloco.replica.placement import LocalParameter, StateSlice

# The dtype of each element-wise entry that was stored for a parameter, by key.
Stored = Callable[[LocalParameter], Mapping[str, torch.dtype]]
Reader = Callable[[str, LocalParameter, int, Tensor], object]
_WHOLE_ORDER = "diloco_whole_order"


def _named(
    optimizer: Optimizer, local_parameters: Sequence[LocalParameter]
) -> Iterator[tuple[int, str, LocalParameter | None]]:
    """Each parameter's index in the optimizer's `state_dict`, its name, and its place if it is the model's."""
    by_identity = {id(item.parameter): item for item in local_parameters}
    for index, parameter in enumerate(parameters_of(optimizer)):
        item = by_identity.get(id(parameter))
        yield index, item.name if item else f"#{index}", item


def _owned_range(optimizer: Any, item: LocalParameter) -> tuple[int, int] | None:
    """The flat range whose state a ZeRO-1 optimizer keeps here."""
    return optimizer.owned_range(item.parameter) if hasattr(optimizer, "owned_range") else None


def note_whole_order(optimizer: Optimizer, model: nn.Module) -> None:
    """Call before a pipeline takes the other stages' parameters out of the optimizer."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    vars(optimizer)[_WHOLE_ORDER] = [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def _order(optimizer: Optimizer, local_parameters: Sequence[LocalParameter]) -> list[list[str]] | None:
    """The names in each group of the unsplit model's optimizer. None if a pipeline's has gained others."""
    own = [name for _, name, _ in _named(optimizer, local_parameters)]
    if (whole := getattr(optimizer, _WHOLE_ORDER, None)) is not None:
        is_complete = len(whole) == len(optimizer.param_groups) and set(own) <= set(chain(*whole))
        return whole if is_complete else None
    names = iter(own)
    return [[next(names) for _ in group["params"]] for group in optimizer.param_groups]


def export(
    optimizer: Optimizer, state_dict: dict[str, Any], local_parameters: Sequence[LocalParameter]
) -> tuple[dict[str, Any], list[StateSlice]]:
    """Split into plain values, and this rank's share of the element-wise entries, whose kind is their key."""
    by_name: dict[str, dict[str, Any]] = {}
    slices = []
    for index, name, item in _named(optimizer, local_parameters):
        for key, value in state_dict["state"].get(index, {}).items():
            rest = by_name.setdefault(name, {})
            owned = _owned_range(optimizer, item) if item else None
            if item is None or not isinstance(value, Tensor) or key == "step":
                rest[key] = value
            elif owned and value.shape == (owned[1] - owned[0],):
                slices.append(StateSlice(key, item, owned[0], local(value)))
            elif not owned and value.shape == item.parameter.shape:
                start, stop = even_share(local(value).numel(), item.holders.rank, item.holders.size)
                slices.append(StateSlice(key, item, start, local(value).reshape(-1)[start:stop]))
            else:
                rest[key] = value
    extras = {key: value for key, value in state_dict.items() if key != "state"}
    is_split, order = hasattr(optimizer, "owned_range"), _order(optimizer, local_parameters)
    return {"by_name": by_name, "extras": extras, "is_split": is_split, "order": order}, slices


def restore(
    optimizer: Optimizer,
    values: dict[str, Any],
    local_parameters: Sequence[LocalParameter],
    stored: Stored,
    read: Reader,
) -> None:
    state = {}
    for index, name, item in _named(optimizer, local_parameters):
        owned = _owned_range(optimizer, item) if item else None
        if owned and owned[0] == owned[1]:
            continue
        entry = dict(values["by_name"].get(name, {}))
        for key, dtype in stored(item).items() if item else ():
            assert item is not None
            entry[key] = torch.empty(owned[1] - owned[0]) if owned else torch.zeros_like(item.parameter.detach())
            entry[key] = entry[key].to(dtype)
            with flat_views([entry[key]]) as (view,):
                read(key, item, owned[0] if owned else 0, view)
        if entry:
            state[index] = entry
    own_groups, saved_groups = optimizer.state_dict()["param_groups"], values["extras"]["param_groups"]
    if len(own_groups) != len(saved_groups):
        raise ValueError(
            f"The checkpoint's optimizer has {len(saved_groups)} parameter groups, and this one has {len(own_groups)}. "
            "Build the same groups in `configure_optimizers`."
        )
    groups = [
        own | {key: value for key, value in saved.items() if key not in ("params", "param_names")}
        for own, saved in zip(own_groups, saved_groups, strict=True)
    ]
    optimizer.load_state_dict(values["extras"] | {"state": state, "param_groups": groups})


def name_entries(
    optimizer: Optimizer, state_dict: dict[str, Any], local_parameters: Sequence[LocalParameter]
) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """An ordinary state dict over the same parameters, as plain values and {key: {name: element-wise tensor}}."""
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    parameters = list(_named(optimizer, local_parameters))
    if len(indices) != len(parameters):
        raise ValueError(
            f"The checkpoint's optimizer has {len(indices)} parameters, and this one has {len(parameters)}. "
            "Give it the same parameters in `configure_optimizers`."
        )
    by_name: dict[str, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Tensor]] = {}
    for index, (_, name, item) in zip(indices, parameters, strict=True):
        for key, value in state_dict["state"].get(index, {}).items():
            if item and key != "step" and isinstance(value, Tensor) and value.shape == item.parameter.shape:
                tensors.setdefault(key, {})[name] = value
            else:
                by_name.setdefault(name, {})[key] = value
    return {"by_name": by_name, "extras": {key: value for key, value in state_dict.items() if key != "state"}}, tensors
