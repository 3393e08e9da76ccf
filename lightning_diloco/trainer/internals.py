"""Lightning's private attributes, each with the reason for using it. tests/trainer/test_internals.py watches them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch import nn

Around = Callable[[], AbstractContextManager[object]]


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Shadow an existing attribute for a while."""
    getattr(owner, name)
    missing = object()
    before = vars(owner).get(name, missing)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is missing:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def wrapped(owner: object, method: str, around: Around) -> AbstractContextManager[None]:
    original = getattr(owner, method)

    def call(*args: Any, **kwargs: Any) -> Any:
        with around():
            return original(*args, **kwargs)

    return replaced(owner, method, call)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class StrategyBase(DDPStrategy):
    """DDPStrategy with a context around each entry point, and public names for what it keeps private."""

    def around_entry_point(self, trainer: Trainer) -> AbstractContextManager[object]:
        """Entered on each rank before Lightning resolves `ckpt_path`, which no hook precedes."""
        raise NotImplementedError

    def around_spawning(self, forward_signal: Callable[[int], None]) -> AbstractContextManager[object]:
        """Entered in the parent of ranks that are started by spawn or fork."""
        raise NotImplementedError

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        vars(self._launcher)["launch"] = self._launch

    def _launch(self, function: Callable, *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        launcher: Any = self._launcher
        launch = partial(type(launcher).launch, launcher, partial(self._enter, trainer, function), trainer=trainer)
        if not isinstance(launcher, _MultiProcessingLauncher):
            return launch(*args, **kwargs)
        with self.around_spawning(launcher.kill):
            return launch(*args, **kwargs)

    def _enter(self, trainer: Trainer, function: Callable, *args: Any, **kwargs: Any) -> Any:
        with self.around_entry_point(trainer):
            return function(*args, **kwargs)

    @property
    def spawns(self) -> bool:
        return isinstance(self._launcher, _MultiProcessingLauncher)

    @property
    def ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

    @property
    def syncs_batchnorm(self) -> bool:
        return self._layer_sync is not None


def set_device_mesh(module: LightningModule, mesh: Any) -> None:
    """`LightningModule.device_mesh` has no setter."""
    module._device_mesh = mesh


def without_sigterm_broadcast(trainer: Trainer) -> AbstractContextManager[None]:
    """Lightning broadcasts a flag to the whole world before every batch, and has no switch for it."""
    return replaced(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", do_nothing)


def without_signal_handlers(trainer: Trainer) -> AbstractContextManager[None]:
    """Lightning's handlers run collectives at whatever point each rank has reached, and deadlock."""
    return replaced(trainer._signal_connector, "register_signal_handlers", do_nothing)


def around_validation(trainer: Trainer, around: Around) -> AbstractContextManager[None]:
    """The hooks come too late: the loader has drawn from the RNG, and collectives have run."""
    return wrapped(trainer.fit_loop.epoch_loop.val_loop, "run", around)


def around_batch_aftermath(trainer: Trainer, around: Around) -> AbstractContextManager[None]:
    """No hook lies between the last `on_train_batch_end` and the decision to validate or stop."""
    return wrapped(trainer.fit_loop.epoch_loop, "on_advance_end", around)


def around_epoch_end(trainer: Trainer, around: Around) -> AbstractContextManager[None]:
    """No hook lies between the last `on_train_epoch_end` and the decision to stop."""
    return wrapped(trainer.fit_loop, "on_advance_end", around)


def can_stop_early(trainer: Trainer) -> bool:
    """Whether `min_steps` and `min_epochs` are met."""
    return trainer.fit_loop._can_stop_early


def batches_seen(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def validates_by_clock(trainer: Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def checks_every_step(timer: Timer) -> bool:
    return timer._interval == "step" and timer._duration is not None


def saves_by_clock(callback: ModelCheckpoint) -> bool:
    return callback._train_time_interval is not None


def average_model(callback: WeightAveraging) -> Any:
    return callback._average_model


def average_missed_steps(callback: WeightAveraging, module: nn.Module, global_step: int) -> None:
    """Update once for each step since the last update, so that the decay still counts in steps."""
    for step in range(callback._latest_update_step, global_step):
        if callback.should_update(step_idx=step):
            average_model(callback).update_parameters(module)
    callback._latest_update_step = global_step


def skip_steps(trainer: Trainer, count: int) -> None:
    """Advance `global_step` and the schedulers, as if `count` steps had been trained."""
    loop, module = trainer.fit_loop.epoch_loop, trainer.lightning_module
    if module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.increment_by(count)
    else:
        loop.manual_optimization.optim_step_progress.increment_by(count * len(trainer.optimizers))
    for step in range(loop._batches_that_stepped + 1, loop._batches_that_stepped + count + 1):
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" and not config.reduce_on_plateau and step % config.frequency == 0:
                module.lr_scheduler_step(config.scheduler, None)
    loop._batches_that_stepped += count
    if module.automatic_optimization and 0 < trainer.num_training_batches < math.inf:
        epochs = trainer.global_step // math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        for config in (c for c in trainer.lr_scheduler_configs if c.interval == "epoch" and not c.reduce_on_plateau):
            for _ in range(getattr(config.scheduler, "last_epoch", epochs), epochs // config.frequency):
                module.lr_scheduler_step(config.scheduler, None)
