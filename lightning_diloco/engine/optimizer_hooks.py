"""Tells the global weights when an inner optimizer moves the parameters."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer


class OptimizerHooks:
    """Calls `before` just before an optimizer writes to the parameters, and `after` once it is done."""

    def __init__(self, before: Callable[[], None], after: Callable[..., None]) -> None:
        self._before = before
        self._after = after
        self._hooked: set[Optimizer] = set()
        self._handles = ExitStack()

    def add(self, optimizer: Optimizer) -> None:
        if optimizer in self._hooked:
            return
        self._hooked.add(optimizer)
        self._handles.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        if sharded_step := getattr(optimizer, "sharded_step", None):
            sharded_step.after_each_step.append(self._after)
            self._handles.callback(sharded_step.after_each_step.remove, self._after)
        else:
            self._handles.callback(optimizer.register_step_post_hook(self._after).remove)

    def remove(self) -> None:
        self._handles.close()

    def _before_step(self, _: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        # Lightning runs the user's whole training step as the closure, so the optimizer's own work begins after it.
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._run_closure, closure)}
        self._before()
        return None

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._before()
        return loss
