"""Keeps track of the models and optimizers that Fabric has set up, and of their steps."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.comm.tensors import parameters_of
from lightning_diloco.fabric.wrapper import ReplicaModule


def overlap(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    return not set(map(id, first)).isdisjoint(map(id, second))


class TrackedObjects:
    """Only the models that an optimizer steps are synced. Others, such as a teacher, are each rank's own."""

    def __init__(self) -> None:
        self.models: list[ReplicaModule] = []
        self.optimizers: list[Optimizer] = []
        # How many parameters each optimizer had at its last step.
        self._sizes: dict[Optimizer, int] = {}

    def stepped_by(self, optimizer: Optimizer) -> list[ReplicaModule]:
        return [model for model in self.models if overlap(model.parameters(), parameters_of(optimizer))]

    @property
    def inner(self) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if self.stepped_by(optimizer)]

    @property
    def trained(self) -> list[nn.Module]:
        stepped = [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]
        return [model.module for model in self.models if overlap(model.parameters(), stepped)]

    def has_changed(self, optimizer: Optimizer) -> bool:
        """True at its first step, and after it has got a new group. Then warns of tensors outside the models."""
        size = len(parameters_of(optimizer))
        if self._sizes.get(optimizer) == size:
            return False
        if optimizer not in self.optimizers:
            raise RuntimeError(
                f"This `{type(optimizer).__name__}` belongs to a run that has finished, and another has begun. "
                "Build a new optimizer for its model, and pass that to `fabric.setup_optimizers`."
            )
        self._sizes[optimizer] = size
        known = {id(parameter) for model in self.models for parameter in model.parameters()}
        if shapes := [tuple(tensor.shape) for tensor in parameters_of(optimizer) if id(tensor) not in known]:
            warnings.warn(
                f"`{type(optimizer).__name__}` steps {len(shapes)} tensors that are in no model, the first of shape "
                f"{shapes[0]}. They are never synced. Make them parameters of a model that you pass to `fabric.setup`.",
                stacklevel=1,
            )
        return True

    def retire(self, finished: list[Optimizer]) -> None:
        """Let go of these optimizers, and of the models that only they step."""
        before = self.trained
        self.optimizers = [optimizer for optimizer in self.optimizers if optimizer not in finished]
        self._sizes, after = {}, self.trained
        self.models = [model for model in self.models if model.module in after or model.module not in before]


class StepCount:
    """Counts the busiest optimizer's steps, but only once the others have stepped too.

    A sync thus falls after an iteration's last optimizer, where no graph holds the weights that it overwrites. An
    optimizer that lets `patience` steps go by is not waited for until it steps again.
    """

    def __init__(self) -> None:
        # By the optimizer's number.
        self._uncounted: dict[int, int] = {}
        self._idle: set[int] = set()

    @property
    def uncounted(self) -> int:
        return max(self._uncounted.values(), default=0)

    def add(self, number: int, optimizers: int, patience: int) -> int:
        """Note a step of one of `optimizers`, and return how many steps count now."""
        self._uncounted[number] = self._uncounted.get(number, 0) + 1
        self._idle.discard(number)
        awaited = set(range(optimizers)) - self._uncounted.keys() - self._idle
        if awaited and self.uncounted < patience:
            return 0
        self._idle |= awaited
        return self.take()

    def take(self) -> int:
        steps, self._uncounted = self.uncounted, {}
        return steps

    def state_dict(self) -> dict[str, Any]:
        return {"uncounted": dict(self._uncounted), "idle": sorted(self._idle)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._uncounted, self._idle = dict(state["uncounted"]), set(state["idle"])
