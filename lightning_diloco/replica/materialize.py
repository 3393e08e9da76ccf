"""Gives memory and initial values to tensors that were built on the meta device."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from lightning_diloco.comm.placement import is_dtensor, local
from lightning_diloco.replica.ties import Slot, identical_slots, slots_of


def materialize(
    model: nn.Module,
    device: torch.device,
    shard: int | None,
    whole_model: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Allocate the meta tensors and call `reset_parameters`. Unlike `to_empty`, this keeps real tensors and ties.

    In a sharded model each module draws from a seed of its own, and each `shard` of a DTensor too. Ranks that were
    seeded alike would otherwise start different stages and shards with equal values.
    """
    fresh = {slot: name for name, slot in slots_of(model).items() if slot.value.is_meta}
    if not fresh:
        return
    tied = identical_slots(model)
    model._apply(lambda tensor: _unset_like(tensor, device) if tensor.is_meta else tensor)
    seed = None if shard is None else int(torch.randint(2**31, (), device="cpu"))
    devices = [] if device.type == "cpu" else [device]
    present = {module: set(slots_of(module).values()) for module in _children_first(model, set())}
    covered: set[Slot] = set()
    with whole_model(), torch.random.fork_rng(devices, enabled=seed is not None), torch.no_grad():
        for index, (module, slots) in enumerate(present.items()):
            reset, its_fresh = _reset_method(module), slots & fresh.keys()
            if reset and its_fresh and (its_fresh == slots or any(slot.owner is module for slot in its_fresh)):
                if seed is not None and shard is not None:
                    is_cut = any(is_dtensor(slot.value) for slot in slots)
                    torch.manual_seed(seed + index + len(present) * shard * is_cut)
                reset()
                covered |= slots
    for first, *others in tied:
        for slot in others:
            slot.set(first.value)
    _warn_of_unset(fresh, covered | {slot for same in tied for slot in same[1:]})


def _unset_like(tensor: Tensor, device: torch.device) -> Tensor:
    # NaN, so that a tensor which nobody initialises can't pass for a trained one.
    made = torch.empty_like(tensor, device=device)
    local(made).fill_(torch.nan if made.is_floating_point() else 0)
    return made


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """The order in which constructors finish, so that a parent's initialisation overrides its children's."""
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _reset_method(module: nn.Module) -> Callable[[], None] | None:
    # MultiheadAttention's has the underscore.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _warn_of_unset(fresh: dict[Slot, str], covered: set[Slot]) -> None:
    if unset := [name for slot, name in fresh.items() if slot not in covered or local(slot.value).isnan().any()]:
        warnings.warn(
            f"No `reset_parameters` method initialised {', '.join(unset)}, built on the meta device. They hold NaN "
            "(or 0) until a checkpoint or your code fills them. Give their modules that method.",
            stacklevel=1,
        )
