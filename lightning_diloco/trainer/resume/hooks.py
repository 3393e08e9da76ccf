"""Tracks which callbacks a hook has been called on, so that a resume from a save inside it calls only the rest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging

from lightning_diloco.patches import Patch
from lightning_diloco.trainer.namespaces import in_both_namespaces
from lightning_diloco.trainer.stock_callbacks import hook_owners, may_use_weights_in

_TRACKED_HOOKS = (
    Patch.EPOCH_START_PROGRESS,
    Patch.BATCH_END_PROGRESS,
    Patch.VALIDATION_END_PROGRESS,
    Patch.EPOCH_END_PROGRESS,
)


class HookProgress:
    """Tracks which owners of the running hook are still to be called.

    A hook's owners are the callbacks and the module. Only owners that can change the course of training are tracked.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # Each hook's owners, in the order in which Lightning calls them.
        self._owners: dict[str, list[object]] = {}
        # The hook that began last.
        self.hook = ""
        # Its owners that are still to be called.
        self._waiting: list[object] = []
        # Its owners that a resumed run skips, because they were called before the save.
        self._skipped: list[object] = []
        self._unfinished: tuple[str, Sequence[str]] | None = None

    def patches(self) -> Iterator[AbstractContextManager[None]]:
        for patch in _TRACKED_HOOKS:
            hook = patch.attribute
            self._owners[hook] = [owner for owner in hook_owners(self._trainer, hook) if _affects_training(owner, hook)]
            for owner in self._owners[hook]:
                yield patch.wrap(owner, partial(self._call_owner, owner, hook))

    def resume(self, hook: str, waiting: Sequence[str]) -> None:
        """The next time that `hook` begins, call only the owners that were `waiting` when the run was saved."""
        self._unfinished = hook, waiting

    def begin(self, hook: str) -> None:
        """Record that `hook` has begun. `DiLoCoCallback` calls this, because it runs before all other owners."""
        self.hook = hook
        self._waiting = list(self._owners.get(hook, ()))
        self._skipped = []
        if self._unfinished and self._unfinished[0] == hook:
            self._skip_all_but(Counter(self._unfinished[1]))
            self._unfinished = None

    def waiting(self) -> list[str]:
        """Return the names of the owners that are still to be called."""
        return [_name(owner) for owner in self._waiting]

    def _skip_all_but(self, names: Counter[str]) -> None:
        """Skip every owner that is not in `names`. Among owners with the same name, the last ones are kept."""
        for owner in reversed(self._waiting):
            names[_name(owner)] -= 1
            if names[_name(owner)] < 0:
                self._skipped.append(owner)
        self._waiting = [owner for owner in self._waiting if not _is_among(owner, self._skipped)]

    def _call_owner(self, owner: object, hook: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if hook != self.hook:
            return method(*args, **kwargs)
        if _is_among(owner, self._skipped):
            return None
        before = self._waiting
        self._waiting = [other for other in before if other is not owner]
        try:
            return method(*args, **kwargs)
        except BaseException:
            self._waiting = before  # so that a resume from a save after the error calls this owner again
            raise


def _is_among(owner: object, owners: Sequence[object]) -> bool:
    return any(other is owner for other in owners)


def _name(owner: object) -> str:
    return getattr(owner, "state_key", "the module")


def _affects_training(owner: object, hook: str) -> bool:
    """Return whether leaving out this owner's hook could change the course of training."""
    if isinstance(owner, in_both_namespaces(EarlyStopping)) and hook in ("on_validation_end", "on_train_epoch_end"):
        return True
    # Weight averaging catches up later on the updates that it has missed.
    if isinstance(owner, in_both_namespaces(WeightAveraging)) and hook == "on_train_batch_end":
        return False
    return may_use_weights_in(owner, hook)
