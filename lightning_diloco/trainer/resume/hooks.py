"""Tracks who has been called for a hook. If a save is made inside the hook, a resumed run calls only the others."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging

from lightning_diloco.patches import Patch
from lightning_diloco.trainer.namespaces import either
from lightning_diloco.trainer.stock_callbacks import acts_in, hook_owners

_TURNS = (Patch.EPOCH_START_TURN, Patch.BATCH_END_TURN, Patch.VALIDATION_END_TURN, Patch.EPOCH_END_TURN)


class HookTurns:
    """A hook's owners are the callbacks and the module. Only those that can change the course of training count."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # By hook, in the order in which Lightning calls them.
        self._owners: dict[str, list[object]] = {}
        # The hook that began last, the owners whose turn is still to come, and those that are passed over.
        self.hook = ""
        self._waiting: list[object] = []
        self._passed_over: list[object] = []
        self._unfinished: tuple[str, Sequence[str]] | None = None

    def patches(self) -> Iterator[AbstractContextManager[None]]:
        for patch in _TURNS:
            hook = patch.attribute
            self._owners[hook] = [owner for owner in hook_owners(self._trainer, hook) if _matters(owner, hook)]
            for owner in self._owners[hook]:
                yield patch.wrap(owner, partial(self._take_turn, owner, hook))

    def resume(self, hook: str, waiting: Sequence[str]) -> None:
        """The next time that `hook` begins, call only the owners that were `waiting` when the run was saved."""
        self._unfinished = hook, waiting

    def begin(self, hook: str) -> None:
        """`DiLoCoCallback` calls this, since its turn comes before all others."""
        self.hook = hook
        self._waiting = list(self._owners.get(hook, ()))
        self._passed_over = []
        if self._unfinished and self._unfinished[0] == hook:
            self._pass_over_all_but(Counter(self._unfinished[1]))
            self._unfinished = None

    def waiting(self) -> list[str]:
        """The names of the owners whose turn is still to come."""
        return [_name(owner) for owner in self._waiting]

    def _pass_over_all_but(self, names: Counter[str]) -> None:
        """Several owners may have one name. Then the last ones are those that were waiting."""
        for owner in reversed(self._waiting):
            names[_name(owner)] -= 1
            if names[_name(owner)] < 0:
                self._passed_over.append(owner)
        self._waiting = [owner for owner in self._waiting if not _is_among(owner, self._passed_over)]

    def _take_turn(self, owner: object, hook: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if hook != self.hook:
            return method(*args, **kwargs)
        if _is_among(owner, self._passed_over):
            return None
        before = self._waiting
        self._waiting = [other for other in before if other is not owner]
        try:
            return method(*args, **kwargs)
        except BaseException:
            self._waiting = before  # a save that follows the error lets this owner try again
            raise


def _is_among(owner: object, owners: Sequence[object]) -> bool:
    return any(other is owner for other in owners)


def _name(owner: object) -> str:
    return getattr(owner, "state_key", "the module")


def _matters(owner: object, hook: str) -> bool:
    """Whether training could go another way if this owner's hook were left out."""
    if isinstance(owner, either(EarlyStopping)) and hook in ("on_validation_end", "on_train_epoch_end"):
        return True
    # Weight averaging makes up for the updates that it has missed.
    if isinstance(owner, either(WeightAveraging)) and hook == "on_train_batch_end":
        return False
    return acts_in(owner, hook)
