"""Passes on to the `Fit` the hooks that Lightning calls on callbacks but not on a strategy."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import override

from lightning_diloco.trainer.compat.strategy import OpenDDPStrategy
from lightning_diloco.trainer.fit import Fit
from lightning_diloco.trainer.namespaces import AnyCallback


def _fit(trainer: Trainer) -> Fit:
    return trainer.strategy.current_fit  # type: ignore[attr-defined]


def _is_validating_in_fit(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


class CallbackMixin(AnyCallback):
    """Counts steps, runs the syncs and logs them.

    `DiLoCoStrategy` adds this callback if you haven't, and puts it before all other callbacks.
    """

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer.strategy, OpenDDPStrategy):
            raise ValueError('DiLoCoCallback needs `strategy="diloco"`. Set that, or remove the callback.')

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _fit(trainer).hook_progress.begin("on_train_epoch_start")
        _fit(trainer).start_epoch()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        _fit(trainer).start_batch(batch)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        _fit(trainer).note_optimizer_step(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit = _fit(trainer)
        fit.hook_progress.begin("on_train_batch_end")
        fit.end_batch(outputs, batch)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if _is_validating_in_fit(trainer) and batch_idx == dataloader_idx == 0:
            _fit(trainer).start_scoring()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_validating_in_fit(trainer):
            _fit(trainer).hook_progress.begin("on_validation_end")
            _fit(trainer).end_scoring()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _fit(trainer).hook_progress.begin("on_train_epoch_end")

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _fit(trainer).end_training()


class DiLoCoCallback(CallbackMixin, Callback):
    __doc__ = CallbackMixin.__doc__
