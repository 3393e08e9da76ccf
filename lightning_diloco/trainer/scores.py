"""Keeps Lightning's callbacks and plateau schedulers from counting a second score for the same global weights."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_diloco.patches import Patch
from lightning_diloco.trainer.compat.trainer_state import fresh_metrics, known_metrics
from lightning_diloco.trainer.namespaces import in_both_namespaces
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type

# Identifies the global weights by the step of the last sync, and by how often hooks have replaced them.
Version = tuple[int, int]
UNTRAINED = (0, 0)


class Scores:
    def __init__(
        self, trainer: Trainer, version: Callable[[], Version], saved: dict[str, Any], patches: ExitStack
    ) -> None:
        self._patches = patches
        self._schedulers: list[ReduceLROnPlateau] = []
        self._trainer = trainer
        self._version = version
        # The version that the latest validation scored, whether it had been scored before, and the logged metrics.
        self._scored_version: Version = saved.get("scored", UNTRAINED)
        self._is_repeat: bool = saved.get("is_repeat", False)
        self._metric_names: list[str] = saved.get("names", [])
        # For each callback or scheduler, the version and the value that it last counted.
        self._counted: dict[str, tuple[Version, float | None]] = dict(saved.get("counted", {}))

    def state(self) -> dict[str, Any]:
        return {
            "scored": self._scored_version,
            "is_repeat": self._is_repeat,
            "names": self._metric_names,
            "counted": dict(self._counted),
        }

    def start_validation(self, sync_every: int) -> None:
        self._is_repeat = self._scored_version == self._version()
        self._scored_version = self._version()
        if self._is_repeat:
            rank_zero_warn(
                "Validation scores the global weights, and no sync has moved them since they were last scored or set. "
                "Early stopping, plateau schedulers and `monitor` ignore such a score. To save its time, validate at "
                f"most once in `sync_every` ({sync_every}) steps, or lower that."
            )

    def end_validation(self) -> None:
        self._metric_names = list(fresh_metrics(self._trainer))

    def watch_callbacks(self) -> None:
        """Make `EarlyStopping` and `ModelCheckpoint` ignore repeated scores.

        Only their comparison of scores is skipped. Their hooks still do the rest, such as keeping last.ckpt.
        """
        for callback in callbacks_of_type(self._trainer, EarlyStopping, ModelCheckpoint):
            if callback.monitor is not None:
                is_stopper = isinstance(callback, in_both_namespaces(EarlyStopping))
                patch = Patch.EARLY_STOPPING_CHECK if is_stopper else Patch.CHECKPOINT_RANKING
                counts = partial(self._should_callback_count, callback)
                self._patches.enter_context(patch.wrap(callback, partial(_call_if, counts)))

    def watch_schedulers(self) -> None:
        """Make every plateau scheduler ignore repeated scores. Call it before scores are used.

        It also searches the attributes of the module and the callbacks, which may step a scheduler of their own.
        """
        trainer: Any = self._trainer
        held = [config.scheduler for config in trainer.lr_scheduler_configs]
        for owner in (trainer.lightning_module, *trainer.callbacks):
            for value in vars(owner).values():
                if type(value) is dict:
                    held += value.values()
                elif type(value) in (list, tuple):
                    held += value
                else:
                    held.append(value)
        for scheduler in held:
            if isinstance(scheduler, ReduceLROnPlateau) and scheduler not in self._schedulers:
                self._schedulers.append(scheduler)
                counts = partial(self._should_scheduler_count, scheduler)
                self._patches.enter_context(Patch.PLATEAU_STEP.wrap(scheduler, partial(_call_if, counts)))
                self._patches.enter_context(Patch.PLATEAU_STATE.wrap(scheduler, _state_without_patches))

    def _should_callback_count(self, callback: Any, *_: Any) -> bool:
        value = self._trainer.callback_metrics.get(callback.monitor)
        if value is None:
            return True  # the callback reports the missing metric itself
        # The ranks must agree, because the callback runs collectives, and an unsynced metric may repeat on one rank.
        agree = self._trainer.strategy.reduce_boolean_decision
        return self._should_count(callback.state_key, float(value), callback.monitor in self._metric_names, agree)

    def _should_scheduler_count(self, scheduler: ReduceLROnPlateau, metrics: Any, *_: Any, **__: Any) -> bool:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        if scheduler.optimizer not in self._trainer.optimizers and scheduler not in schedulers:
            return True
        logged = (known_metrics(self._trainer).get(name) for name in self._metric_names)
        value = float(metrics)
        is_score = self._trainer.validating or any(
            isinstance(metric, Tensor) and metric.item() == value for metric in logged
        )
        is_configured = scheduler in schedulers
        index = schedulers.index(scheduler) if is_configured else self._trainer.optimizers.index(scheduler.optimizer)
        return self._should_count(f"scheduler {is_configured} {index}", value, is_score, bool)

    def _should_count(self, reader: str, value: float, is_from_validation: bool, agree: Callable[[bool], bool]) -> bool:
        """Return whether `reader`, a callback or a scheduler, should count this value. If so, record the value.

        A value from outside validation may be a score of the global weights, or something else.
        Such a value is ignored only if both the version and the value are the ones that `reader` last counted.
        """
        version = self._scored_version if is_from_validation else self._version()
        last_version, last_value = self._counted.get(reader, (UNTRAINED, None))
        if version == last_version and (self._is_repeat if is_from_validation else agree(value == last_value)):
            return False
        self._counted[reader] = version, value
        return True


def _call_if(condition: Callable[..., bool], method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if condition(*args, **kwargs):
        method(*args, **kwargs)


def _state_without_patches(state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    patched = Patch.PLATEAU_STEP.attribute, Patch.PLATEAU_STATE.attribute
    return {name: value for name, value in state_dict().items() if name not in patched}
