"""Keeps track of the models and optimizers that Fabric has set up, and of their steps."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.comm.tensors import parameters_of
from lightning_diloco.fabric.wrapper import ReplicaModule


def share_a_tensor(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Return whether the two collections share a tensor object."""
    return not set(map(id, first)).isdisjoint(map(id, second))


class TrackedObjects:
    """The models and optimizers that Fabric has set up.

    The models that an optimizer steps go through the outer rule. The others, such as a teacher, are followers.
    """

    def __init__(self) -> None:
        self.models: list[ReplicaModule] = []
        self.optimizers: list[Optimizer] = []
        # How many parameters each optimizer had at its last step.
        self._sizes: dict[Optimizer, int] = {}

    def stepped_by(self, optimizer: Optimizer) -> list[ReplicaModule]:
        return [model for model in self.models if share_a_tensor(model.parameters(), parameters_of(optimizer))]

    @property
    def inner(self) -> list[Optimizer]:
        """The optimizers that step a tracked model."""
        return [optimizer for optimizer in self.optimizers if self.stepped_by(optimizer)]

    @property
    def trained(self) -> list[nn.Module]:
        """The models that a tracked optimizer steps."""
        stepped = [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]
        return [model.module for model in self.models if share_a_tensor(model.parameters(), stepped)]

    @property
    def followers(self) -> list[nn.Module]:
        trained = self.trained
        return [model.module for model in self.models if model.module not in trained]

    def has_changed(self, optimizer: Optimizer) -> bool:
        """Return whether this is the optimizer's first step, or its number of parameters has changed.

        In either case, also warn if it steps tensors that are in no tracked model.
        """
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
                f"{shapes[0]}. DiLoCo never syncs them, so they stay equal only if your loop averages "
                "their gradients at every step. Make them parameters of a model that you pass to `fabric.setup`.",
                stacklevel=1,
            )
        return True

    def retire(self, finished: list[Optimizer]) -> None:
        """Stop tracking these optimizers, and the models that no other optimizer steps."""
        before = self.trained
        self.optimizers = [optimizer for optimizer in self.optimizers if optimizer not in finished]
        self._sizes = {}
        after = self.trained
        self.models = [model for model in self.models if model.module in after or model.module not in before]


class StepCount:
    """Turns the steps of several optimizers into the steps of the outer loop.

    It counts the steps of the optimizer that steps most often, but only once the others have stepped too.
    So a sync comes after an iteration's last optimizer, when no autograd graph holds the weights that it overwrites.
    An optimizer that misses `patience` steps is idle, and is not waited for until it steps again.
    """

    def __init__(self) -> None:
        # The steps that are not counted yet, and the idle optimizers. Both identify an optimizer by its index.
        self._uncounted: dict[int, int] = {}
        self._idle: set[int] = set()

    @property
    def uncounted(self) -> int:
        return max(self._uncounted.values(), default=0)

    def add(self, number: int, optimizers: int, patience: int) -> int:
        """Record a step of optimizer `number` out of `optimizers`, and return how many steps to count now."""
        self._uncounted[number] = self._uncounted.get(number, 0) + 1
        self._idle.discard(number)
        awaited = set(range(optimizers)) - self._uncounted.keys() - self._idle
        if awaited and self.uncounted < patience:
            return 0
        self._idle |= awaited
        return self.take()

    def take(self) -> int:
        steps = self.uncounted
        self._uncounted = {}
        return steps

    def state_dict(self) -> dict[str, Any]:
        return {"uncounted": dict(self._uncounted), "idle": sorted(self._idle)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._uncounted = dict(state["uncounted"])
        self._idle = set(state["idle"])
