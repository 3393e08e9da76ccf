"""Detects an optimizer that steps a synced model without Fabric, because such steps would never lead to a sync.

Fabric doesn't know of such an optimizer, so this module uses torch's global step hook.
The hook is removed when the last run finishes.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

# All runs share one hook. With one hook per run, the garbage collector could remove a hook in the middle of a step.
_checks: "WeakKeyDictionary[Any, Callable[[Any, Optimizer], None]]" = WeakKeyDictionary()
_handles: list[RemovableHandle] = []


def start_checking(run: Any, check: Callable[[Any, Optimizer], None]) -> None:
    """Call `check(run, optimizer)` before the step of any optimizer in the process."""
    _checks[run] = check
    if not _handles:
        _handles.append(register_optimizer_step_pre_hook(_check_all))


def stop_checking(run: Any) -> None:
    _checks.pop(run, None)
    if _handles and not _checks:
        _handles.pop().remove()


def _check_all(optimizer: Optimizer, *_: Any) -> None:
    for run, check in list(_checks.items()):
        check(run, optimizer)
