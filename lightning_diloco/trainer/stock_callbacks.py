"""Makes Lightning's own callbacks keep silent between syncs, and see the global weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer, WeightAveraging

from lightning_diloco.outer.engine import Engine
from lightning_diloco.trainer import internals


def of_kind(trainer: Trainer, kind: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def is_dry_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_out_of_time(trainer: Trainer) -> bool:
    return any(internals.checks_every_step(t) and t.time_remaining() <= 0 for t in of_kind(trainer, Timer))


def adaptations(trainer: Trainer, engine: Engine, synced: Callable[[], bool]) -> Iterator[AbstractContextManager]:
    """`synced()` says whether the current batch has applied a sync."""

    def ends_round() -> bool:
        return synced() and (engine.finished or engine.synced_at[-1] == engine.steps)

    # These two would broadcast their clocks after every batch. The timer's verdict travels in the header instead.
    for timer in of_kind(trainer, Timer):
        yield internals.replaced(timer, "on_train_batch_end", internals.do_nothing)
    for saver in of_kind(trainer, ModelCheckpoint):
        if internals.saves_by_clock(saver):
            yield _only_when(ends_round, saver, saver.on_train_batch_end)

    for averager in of_kind(trainer, WeightAveraging):

        def average(*_: Any, averager: WeightAveraging = averager) -> None:
            with engine.global_weights():
                internals.average_missed_steps(averager, trainer.lightning_module, trainer.global_step)

        # Its copy of the model dates from before the replicas were made equal.
        if internals.average_model(averager).n_averaged == 0:
            with engine.global_weights():
                internals.average_model(averager).module.load_state_dict(trainer.lightning_module.state_dict())
        yield _only_when(ends_round, averager, average)
        yield internals.wrapped(averager, "on_train_epoch_end", engine.global_weights)


def _only_when(condition: Callable[[], bool], callback: object, hook: Callable) -> AbstractContextManager:
    return internals.replaced(callback, "on_train_batch_end", lambda *args: hook(*args) if condition() else None)
