"""Notices frozen parameters that change, without keeping a copy of them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_diloco.comm.checksums import fingerprints
from lightning_diloco.comm.tensors import local_reals, parameters_of


def _peak(tensor: Tensor) -> float:
    part = local_reals(tensor)
    is_measurable = type(part) is Tensor and part.is_floating_point() and part.itemsize > 1 and part.numel()
    return torch.stack(part.aminmax()).abs().max().item() if is_measurable else 0.0


class OptimizedParameters:
    """Knows the parameters that some optimizer steps, or ever has. Groups may be added during training."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._ids: set[int] = set()
        self._count = 0

    def ids(self) -> set[int]:
        groups = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
        if (count := sum(map(len, groups))) != self._count:
            self._count = count
            self._ids = self._ids | {id(tensor) for group in groups for tensor in group}
        return self._ids

    def never_stepped(self) -> set[int]:
        """Return the parameters without a gradient and without state, once others have either."""
        pairs = ((optimizer, parameter) for optimizer in self._optimizers for parameter in parameters_of(optimizer))
        is_stepped = {id(p): p.grad is not None or bool(optimizer.state.get(p)) for optimizer, p in pairs}
        return {key for key, stepped in is_stepped.items() if not stepped} if any(is_stepped.values()) else set()


class FrozenWatch:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = dict(parameters)
        self._fingerprints = dict(zip(parameters, fingerprints(list(parameters.values())), strict=True))
        # The largest magnitude in each parameter, which the size of its first change is compared with.
        self.peaks = {name: _peak(parameter) for name, parameter in parameters.items()}

    def forget(self, name: str) -> None:
        self._parameters.pop(name, None)

    def replace(self, name: str, parameter: Tensor) -> None:
        if name in self._parameters:
            self._parameters[name] = parameter

    def changed(self) -> list[str]:
        now = fingerprints(list(self._parameters.values()))
        pairs = zip(self._parameters, now, strict=True)
        return [name for name, fingerprint in pairs if fingerprint != self._fingerprints[name]]
