"""Lets a script that knows nothing of replicas score the same weights that `fabric.save` stores.

Between syncs those are the replicas' mean, and computing it takes every rank.
But Fabric doesn't say when an evaluation begins, and many scripts evaluate on one rank alone.
So the ranks announce an evaluation in the process group's store, and go on with local weights unless all do.
"""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from lightning_diloco.comm.votes import all_come
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.replica_mean import ReplicaMean

# A rank waits at least this long, and at least two rounds, for the others to evaluate too.
_LEAST_PATIENCE_SECONDS = 10.0
# So many evaluations within so many steps are a part of training, such as an agent's actions.
_FREQUENT, _WITHIN_STEPS = 4, 10


class Evaluations:
    def __init__(self) -> None:
        self._mean: ReplicaMean | None = None
        # False once an evaluation has turned out to be one rank's own, or a part of training.
        self._are_shared = True
        self._recent_steps: deque[int] = deque(maxlen=_FREQUENT)
        # Keeps the announcements of a later loop apart, which may count the same steps again.
        self._generation = 0

    def forget_mean(self) -> None:
        self._mean = None

    def begin_loop(self) -> None:
        self._mean = None
        self._recent_steps.clear()
        self._generation += 1

    def for_save(self, loop: Loop) -> AbstractContextManager[None]:
        """Return a context in which the models hold the mean. Every rank must call this, after a meeting."""
        self._mean = None  # frees the earlier one first
        self._mean = ReplicaMean(loop)
        return self._mean.held()

    def for_forward(self, loop: Loop, step: int) -> AbstractContextManager[None]:
        """Return the context for a forward pass of an evaluation."""
        recent = self._recent_steps
        if self._mean is None and self._are_shared and step not in recent:
            recent.append(step)
            is_frequent = len(recent) == _FREQUENT and step - recent[0] < _WITHIN_STEPS
            self._are_shared = not is_frequent and self._all_evaluate(loop, step)
            if self._are_shared:
                with torch.inference_mode(False), torch.no_grad():
                    loop.meet("an evaluation")
                    self._mean = ReplicaMean(loop)
        return self._mean.held() if self._mean else nullcontext()

    def _all_evaluate(self, loop: Loop, step: int) -> bool:
        """Wait for the other ranks to announce this evaluation. All ranks that ask get the same answer."""
        patience = max(_LEAST_PATIENCE_SECONDS, 2 * loop.settings.sync_every * loop.step_seconds)
        return all_come(loop.groups.store, f"evaluation/{self._generation}/{step}", loop.groups.world.size, patience)

    def state_dict(self) -> dict[str, Any]:
        return {"are_shared": self._are_shared, "recent_steps": list(self._recent_steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._are_shared = state["are_shared"]
        self._recent_steps.extend(state["recent_steps"])
