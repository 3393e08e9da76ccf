"""Merges the state that bypasses the outer rule. Both transports call it."""

from collections.abc import Iterable

import torch
from torch import Tensor

NamedTensors = dict[str, Tensor]
# What one replica has changed, by kind.
Changes = dict[str, NamedTensors]

# Running statistics and frozen parameters. They are averaged over all members.
AVERAGED = "buffer"
# Other buffers, and extra state. A mean of queues or codebooks is not valid, so they come from one member.
WHOLE = "whole"
# Trained parameters that the user's code has written. They are averaged over the members that have written them.
WRITTEN = "written"
KINDS = (AVERAGED, WHOLE, WRITTEN)


def merge(
    changes: Iterable[tuple[Changes, float]], total_weight: float, global_values: NamedTensors
) -> tuple[NamedTensors, NamedTensors]:
    """Return the merged buffers, and the merged written parameters.

    `changes` yields each member's changes and weight, one member at a time.
    """
    averaged = _Means()
    written = _Means()
    whole: NamedTensors = {}
    for own, weight in changes:
        averaged.add(own.get(AVERAGED, {}), weight)
        written.add(own.get(WRITTEN, {}), weight)
        # A module's buffers belong together, like a queue and its position, so one member gives them all.
        taken = set(map(_module_of, whole))
        whole |= {name: value for name, value in own.get(WHOLE, {}).items() if _module_of(name) not in taken}
    return averaged.result(total_weight, global_values) | whole, written.result(total_weight, {})


def flattened(changes: Changes) -> NamedTensors:
    return {name: value for named in changes.values() for name, value in named.items()}


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


class _Means:
    """Weighted means by name. Where there can be no mean, as of integers or unlike shapes, the first value stands."""

    def __init__(self) -> None:
        self._first: NamedTensors = {}
        # The weighted sum and the weight so far.
        self._sums: dict[str, tuple[Tensor | int, float]] = {}

    def add(self, values: NamedTensors, weight: float) -> None:
        for name, value in values.items():
            if name not in self._first:
                self._first[name] = value
                if value.is_floating_point() or value.is_complex():
                    self._sums[name] = 0, 0
            if name in self._sums and value.shape == self._first[name].shape:
                sum_so_far, weight_so_far = self._sums[name]
                self._sums[name] = sum_so_far + _widened(value) * weight, weight_so_far + weight
            else:
                self._sums.pop(name, None)

    def result(self, total_weight: float, unchanged: NamedTensors) -> NamedTensors:
        """Return the means. A member that has sent no value counts with the value in `unchanged`, if there is one."""
        means = dict(self._first)
        for name, (total, weight) in self._sums.items():
            if weight < total_weight and name in unchanged and unchanged[name].shape == means[name].shape:
                total = total + _widened(unchanged[name]) * (total_weight - weight)
                weight = total_weight
            means[name] = torch.div(total, weight).to(means[name].dtype)
        return means


def _widened(value: Tensor) -> Tensor:
    return value.to(torch.complex128 if value.is_complex() else torch.float64)
