"""Records when Lightning has asked for the loaders, so that a resumed run builds the same ones."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_diloco import random_state
from lightning_diloco.trainer.compat import trainer_state


class Reloads:
    """A hook such as `train_dataloader` may read the epoch, the step and the random state."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # By loop, "train" or "validation": those three at the time when its loaders were built.
        self.built: dict[str, dict[str, Any]] = {}
        # True from the restoring of the loaders until the first epoch starts. A reload that is due must wait for that.
        self.is_paused = False

    def build(self, loop: str, set_up: Callable[[], None]) -> None:
        trainer = self._trainer
        random = random_state.capture(trainer.strategy.root_device)
        self.built = self.built | {
            loop: {"epoch": trainer.current_epoch, "step": trainer.global_step, "random": random}
        }
        set_up()

    def restore(self, saved: dict[str, dict[str, Any]], with_random_state: bool) -> None:
        trainer = self._trainer
        device = trainer.strategy.root_device
        for loop, then in saved.items():
            with random_state.isolated(device), trainer_state.counters_at(trainer, then["epoch"], then["step"]):
                if with_random_state:
                    random_state.restore(then["random"], device)
                trainer_state.set_up_data_again(trainer, loop)
        self.is_paused = bool(saved)
