"""Keeps the Trainer of a site in step with a run whose replicas are separate jobs."""

import signal
import warnings
from collections.abc import Callable

from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_diloco.outer.exchange import Sync
from lightning_diloco.outer.header import Flag
from lightning_diloco.outer.store.crew import PreemptedError
from lightning_diloco.outer.store.engine import StoreEngine
from lightning_diloco.trainer import checks, internals
from lightning_diloco.trainer.checkpoint_callback import DiLoCoCheckpoint
from lightning_diloco.trainer.outer_strategy import OuterStrategy
from lightning_diloco.trainer.run import Run
from lightning_diloco.trainer.stock_callbacks import of_kind


def join(strategy: OuterStrategy, run: Run, engine: StoreEngine) -> None:
    """A failure here saves nothing, because nothing has been trained yet."""
    for callback in of_kind(strategy.module.trainer, DiLoCoCheckpoint):
        callback.begin(engine.steps)  # the flags depend on its clock
    checks.check_schedulers_can_jump(strategy.module.trainer)
    engine.crew.own_flags = run.own_flags
    try:
        engine.join({"max_steps": strategy.module.trainer.max_steps})
    except PreemptedError:
        raise SIGTERMException(128 + signal.SIGTERM) from None
    _follow(strategy, engine)


def advance(
    strategy: OuterStrategy, run: Run, engine: StoreEngine, action: Callable[[], list[Sync] | None]
) -> list[Sync]:
    """Call one of the engine's methods, which may jump ahead, find the run ended, be pre-empted or time out."""
    try:
        syncs = action() or []
    except PreemptedError:
        syncs = []  # the flags make the strategy save and exit
    except TimeoutError:
        _follow(strategy, engine)
        run.save_last()
        raise
    _follow(strategy, engine)
    if syncs:
        checks.check_first_batches_differ([member.first_batch for member in engine.manifest.members])
    strategy.agreed |= engine.crew.flags
    return syncs


def _follow(strategy: OuterStrategy, engine: StoreEngine) -> None:
    trainer = strategy.module.trainer
    if engine.skipped:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            internals.skip_steps(trainer, engine.skipped)
        engine.skipped = 0
    if engine.is_ending and not 0 <= trainer.max_steps <= trainer.global_step:
        strategy.agreed |= Flag.STOP
        trainer.should_stop = True
