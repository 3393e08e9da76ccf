"""Adapts Lightning's own callbacks, so that they don't communicate between syncs and they see the global weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    Checkpoint,
    EarlyStopping,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)

from lightning_diloco.engine.loop import Loop
from lightning_diloco.patches import Around, Patch, do_nothing, has_own_attribute
from lightning_diloco.trainer.compat import callbacks as private
from lightning_diloco.trainer.namespaces import counterpart, in_both_namespaces

_STOCK_PACKAGES = ("lightning", "pytorch_lightning", "lightning_diloco")
_CALLBACKS_THAT_USE_WEIGHTS = (WeightAveraging, StochasticWeightAveraging, ModelPruning, BaseFinetuning)


def callbacks_of_type(trainer: Trainer, *kinds: type) -> list[Any]:
    wanted: tuple[type, ...] = in_both_namespaces(*kinds)
    return [callback for callback in trainer.callbacks if isinstance(callback, wanted)]  # type: ignore[attr-defined]


def is_dry_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_out_of_time(trainer: Trainer) -> bool:
    return any(
        private.checks_every_step(timer) and timer.time_remaining() <= 0 for timer in callbacks_of_type(trainer, Timer)
    )


def is_stock(owner: object) -> bool:
    return type(owner).__module__.partition(".")[0] in _STOCK_PACKAGES


def may_use_weights_in(owner: object, hook: str) -> bool:
    """Return whether a callback or module implements `hook` in a way that may read or write the weights."""
    definer = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), Callback)
    is_inherited = definer.__module__.partition(".")[0] in _STOCK_PACKAGES and not issubclass(
        definer, in_both_namespaces(*_CALLBACKS_THAT_USE_WEIGHTS)
    )
    return not is_inherited or has_own_attribute(owner, hook)


def hook_owners(trainer: Trainer, hook: str) -> list[object]:
    """Return the callbacks and the module, in the order in which Lightning calls `hook` on them."""
    callbacks: list[object] = trainer.callbacks  # type: ignore[attr-defined]
    monitors = counterpart(EarlyStopping, trainer), counterpart(Checkpoint, trainer)
    late = [callback for callback in callbacks if hook == "on_train_epoch_end" and isinstance(callback, monitors)]
    early = [callback for callback in callbacks if callback not in late]
    return [*early, trainer.lightning_module, *late]


def anyone_may_use_weights_in(trainer: Trainer, *hooks: str) -> bool:
    return any(may_use_weights_in(owner, hook) for hook in hooks for owner in hook_owners(trainer, hook))


class StockCallbacks:
    """Patches `Timer`, `ModelCheckpoint` and `WeightAveraging` for one `fit`.

    `synced()` returns whether the current batch has applied a sync.
    """

    def __init__(self, trainer: Trainer, loop: Loop, synced: Callable[[], bool]) -> None:
        self._trainer = trainer
        self._loop = loop
        self._synced = synced
        self._deferred_saves: list[Callable[[], None]] = []
        # For each weight average that is in the model at the moment: the call that swaps it out, or in again.
        self._swaps: dict[int, Callable[[], None]] = {}

    def patches(self, saving: Around) -> Iterator[AbstractContextManager[None]]:
        """Yield the patches to enter. `saving` returns a context in which the model holds the global weights."""
        trainer = self._trainer
        # Timer and ModelCheckpoint would broadcast their clocks after every batch.
        # Instead, a sync's header carries the timer's decision, and ModelCheckpoint checks its clock once a round.
        for timer in callbacks_of_type(trainer, Timer):
            yield Patch.TIMER_BATCH_END.wrap(timer, do_nothing)
        for saver in callbacks_of_type(trainer, ModelCheckpoint):
            yield Patch.CHECKPOINT_BATCH_END.wrap(saver, partial(self._after_batch, saver))
            if not is_stock(saver):
                yield Patch.CHECKPOINT_SAVE.surround(saver, saving)
        for averager in callbacks_of_type(trainer, WeightAveraging):
            # The callback copied the model before the replicas were given the same weights, so refresh its copy.
            if private.average_model(averager).n_averaged == 0:
                with self._loop.global_weights():
                    private.average_model(averager).module.load_state_dict(trainer.lightning_module.state_dict())
            yield Patch.AVERAGING_BATCH_END.wrap(averager, partial(self._average_at_rounds_end, averager))
            yield Patch.AVERAGING_SWAP.wrap(averager, partial(self._note_swap, id(averager)))

    def _note_swap(self, averager: int, swap: Callable[..., None], *arguments: Any) -> None:
        swap(*arguments)
        if self._swaps.pop(averager, None) is None:
            self._swaps[averager] = partial(swap, *arguments)

    @contextmanager
    def averages_swapped_out(self) -> Iterator[None]:
        """Put the trained weights back into the model, if a validation has replaced them with their average."""
        for swap in reversed(self._swaps.values()):
            swap()
        try:
            yield
        finally:
            for swap in self._swaps.values():
                swap()

    def _ends_round(self) -> bool:
        return self._synced() and (self._loop.finished or self._loop.synced_at[-1] == self._loop.steps)

    def _after_batch(self, saver: ModelCheckpoint, hook: Callable[..., None], *arguments: Any) -> None:
        if not private.saves_by_clock(saver) or self._ends_round():
            self._deferred_saves.append(partial(hook, *arguments))
        # Lightning calls callbacks before the module. If the module has this hook too, the save waits for it,
        # because a resumed run would otherwise lack that hook's work.
        if not may_use_weights_in(self._trainer.lightning_module, "on_train_batch_end"):
            self.save_as_due()

    def save_as_due(self) -> None:
        while self._deferred_saves:
            self._deferred_saves.pop(0)()

    def _average_at_rounds_end(self, averager: WeightAveraging, *_: Any) -> None:
        if self._ends_round():
            self._average(averager)

    def average_last_round(self) -> None:
        """Update the weight average once more, when training ends between two batches."""
        for averager in callbacks_of_type(self._trainer, WeightAveraging):
            self._average(averager)

    def _average(self, averager: WeightAveraging) -> None:
        with self._loop.global_weights():
            private.average_missed_steps(averager, self._trainer.lightning_module, self._trainer.global_step)
