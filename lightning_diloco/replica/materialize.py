"""Gives memory and initial values to tensors that were built on the meta device."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from lightning_diloco.comm.tensors import is_dtensor, local
from lightning_diloco.replica.ties import TensorAttribute, tensor_attributes, tied_attributes


def materialize(
    model: nn.Module,
    device: torch.device,
    shard: int | None,
    whole_model: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Allocate the meta tensors and call `reset_parameters`. Unlike `to_empty`, this keeps real tensors and ties.

    In a sharded model, each module gets its own seed, and so does each `shard` of a DTensor.
    Otherwise ranks with the same seed would start different stages and shards with equal values.
    """
    fresh = {attribute: name for name, attribute in tensor_attributes(model).items() if attribute.value.is_meta}
    if not fresh:
        return
    tied = tied_attributes(model)
    model._apply(lambda tensor: _unset_like(tensor, device) if tensor.is_meta else tensor)
    seed = None if shard is None else int(torch.randint(2**31, (), device="cpu"))
    devices = [] if device.type == "cpu" else [device]
    attributes_by_module = {module: set(tensor_attributes(module).values()) for module in _children_first(model, set())}
    covered: set[TensorAttribute] = set()
    with whole_model(), torch.random.fork_rng(devices, enabled=seed is not None), torch.no_grad():
        for index, (module, attributes) in enumerate(attributes_by_module.items()):
            reset = _reset_method(module)
            fresh_in_module = attributes & fresh.keys()
            owns_fresh = any(attribute.owner is module for attribute in fresh_in_module)
            if reset and fresh_in_module and (fresh_in_module == attributes or owns_fresh):
                if seed is not None and shard is not None:
                    is_sharded = any(is_dtensor(attribute.value) for attribute in attributes)
                    torch.manual_seed(seed + index + len(attributes_by_module) * shard * is_sharded)
                reset()
                covered |= attributes
    for first, *others in tied:
        for attribute in others:
            attribute.set(first.value)
    _warn_of_unset(fresh, covered | {attribute for same in tied for attribute in same[1:]})


def _unset_like(tensor: Tensor, device: torch.device) -> Tensor:
    # Fill with NaN, so that a tensor which is never initialised can't be mistaken for a trained one.
    made = torch.empty_like(tensor, device=device)
    local(made).fill_(torch.nan if made.is_floating_point() else 0)
    return made


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield modules in the order in which constructors finish, so a parent's initialisation overrides a child's."""
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _reset_method(module: nn.Module) -> Callable[[], None] | None:
    # MultiheadAttention names the method `_reset_parameters`.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _warn_of_unset(fresh: dict[TensorAttribute, str], covered: set[TensorAttribute]) -> None:
    unset = [
        name for attribute, name in fresh.items() if attribute not in covered or local(attribute.value).isnan().any()
    ]
    if unset:
        warnings.warn(
            f"No `reset_parameters` method initialised {', '.join(unset)}, built on the meta device. They hold NaN "
            "(or 0) until a checkpoint or your code fills them. Give their modules that method.",
            stacklevel=1,
        )
