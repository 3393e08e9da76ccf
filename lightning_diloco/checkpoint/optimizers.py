"""Saves and restores an inner optimizer's state by parameter name, so that another layout can load it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.comm.buckets import even_share
from lightning_diloco.comm.tensors import flat_views, local, parameters_of
from lightning_diloco.replica.placement import LocalParameter, StateSlice

# Returns the dtype of each element-wise entry that was stored for a parameter, by key.
Stored = Callable[[LocalParameter], Mapping[str, torch.dtype]]
Reader = Callable[[str, LocalParameter, int, Tensor], object]
_WHOLE_ORDER = "diloco_whole_order"


def _named(
    optimizer: Optimizer, local_parameters: Sequence[LocalParameter]
) -> Iterator[tuple[int, str, LocalParameter | None]]:
    """Yield each parameter's index in the optimizer's `state_dict`, its name, and its `LocalParameter`.

    The `LocalParameter` is None if the parameter is not part of the model.
    """
    by_identity = {id(item.parameter): item for item in local_parameters}
    for index, parameter in enumerate(parameters_of(optimizer)):
        item = by_identity.get(id(parameter))
        yield index, item.name if item else f"#{index}", item


def _owned_range(optimizer: Any, item: LocalParameter) -> tuple[int, int] | None:
    """Return the flat range whose state a ZeRO-1 optimizer keeps on this rank, or None without ZeRO-1."""
    return optimizer.owned_range(item.parameter) if hasattr(optimizer, "owned_range") else None


def note_whole_order(optimizer: Optimizer, model: nn.Module) -> None:
    """Record the names in each parameter group. Call this before a pipeline removes the other stages' parameters."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    vars(optimizer)[_WHOLE_ORDER] = [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def _order(optimizer: Optimizer, local_parameters: Sequence[LocalParameter]) -> list[list[str]] | None:
    """Return the parameter names in each group of the unsplit model's optimizer.

    Return None if a pipeline's optimizer has gained groups or parameters since `note_whole_order`.
    """
    own = [name for _, name, _ in _named(optimizer, local_parameters)]
    if (whole := getattr(optimizer, _WHOLE_ORDER, None)) is not None:
        is_complete = len(whole) == len(optimizer.param_groups) and set(own) <= set(chain(*whole))
        return whole if is_complete else None
    names = iter(own)
    return [[next(names) for _ in group["params"]] for group in optimizer.param_groups]


def export(
    optimizer: Optimizer, state_dict: dict[str, Any], local_parameters: Sequence[LocalParameter], is_in_ckpt: bool
) -> tuple[dict[str, Any], list[StateSlice]]:
    """Split `state_dict` into plain values and this rank's slices of the element-wise entries.

    A slice's `kind` is the key of its entry.
    The ranks that hold an entry each take a share, unless it `is_in_ckpt`. Then the first takes it all.
    """
    by_name: dict[str, dict[str, Any]] = {}
    slices = []
    for index, name, item in _named(optimizer, local_parameters):
        for key, value in state_dict["state"].get(index, {}).items():
            plain = by_name.setdefault(name, {})
            owned = _owned_range(optimizer, item) if item else None
            if item is None or not isinstance(value, Tensor) or key == "step":
                plain[key] = value
            elif owned and value.shape == (owned[1] - owned[0],):
                slices.append(StateSlice(key, item, owned[0], local(value)))
            elif not owned and value.shape == item.parameter.shape:
                if not is_in_ckpt:
                    start, stop = even_share(local(value).numel(), item.holders.rank, item.holders.size)
                    slices.append(StateSlice(key, item, start, local(value).reshape(-1)[start:stop]))
                elif item.holders.rank == 0:
                    slices.append(StateSlice(key, item, 0, value.reshape(-1)))
            else:
                plain[key] = value
    extras = {key: value for key, value in state_dict.items() if key != "state"}
    is_split = hasattr(optimizer, "owned_range")
    order = _order(optimizer, local_parameters)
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
        if item is not None:
            for key, dtype in stored(item).items():
                entry[key] = torch.empty(owned[1] - owned[0]) if owned else torch.zeros_like(item.parameter.detach())
                entry[key] = entry[key].to(dtype)
                with flat_views([entry[key]]) as (view,):
                    read(key, item, owned[0] if owned else 0, view)
        if entry:
            state[index] = entry
    own_groups = optimizer.state_dict()["param_groups"]
    saved_groups = values["extras"]["param_groups"]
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
    """Key an ordinary `state_dict` by parameter name. It must cover the same parameters as `optimizer`.

    Return its plain values, and its element-wise tensors as {key: {name: tensor}}.
    """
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
