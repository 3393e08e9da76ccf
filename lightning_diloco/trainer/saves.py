"""Makes the saves of a `fit` that no hook triggers: those that the ranks agree on at a sync, and the last save."""

import os
import re

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_diloco.checkpoint.saver import Saver
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.storage.folder import Folder
from lightning_diloco.trainer.checkpoint_callback import CheckpointMixin
from lightning_diloco.trainer.compat.callbacks import mark_step_saved
from lightning_diloco.trainer.folders import Folders
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type

_LAST = re.compile(r"last(-v\d+)?\.ckpt")


class Saves:
    def __init__(self, trainer: Trainer, saver: Saver, folders: Folders) -> None:
        self._trainer = trainer
        self.saver = saver
        self._folders = folders
        self.callbacks: list[CheckpointMixin] = callbacks_of_type(trainer, CheckpointMixin)

    def begin(self, steps: int, resumed_url: str | None) -> None:
        for diloco_checkpoint in self.callbacks:
            diloco_checkpoint.begin(steps)
        if not resumed_url:
            return
        for callback in callbacks_of_type(self._trainer, ModelCheckpoint):
            mark_step_saved(callback, self._trainer.global_step)
            # A callback without restored state would assume that last.ckpt is another run's, and write last-v1.ckpt.
            name = os.path.basename(resumed_url)
            if callback.save_last and _LAST.fullmatch(name) and resumed_url == Folder(callback.dirpath).url(name):
                callback.last_model_path = os.path.join(callback.dirpath, name)

    def requests(self) -> Flag:
        is_due = self._trainer.is_global_zero and any(callback.is_due() for callback in self.callbacks)
        return self.saver.flags() | (Flag.SAVE if is_due else Flag.NONE)

    def queue_due(self, loop: Loop, agreed: Flag) -> None:
        if agreed & Flag.UPLOAD_FAILED:
            self.saver.wait()
        timed = [False] * len(self.callbacks)
        if agreed & Flag.SAVE and not agreed & Flag.UPLOADING:
            timed = loop.groups.world.broadcast_object([callback.is_due() for callback in self.callbacks])
        for callback, is_due in zip(self.callbacks, timed, strict=True):
            callback.after_batch(self._trainer, loop, is_due)

    def flush(self) -> None:
        for callback in self.callbacks:
            callback.flush(self._trainer)

    def save_last(self) -> str:
        """Commit a last.ckpt now, and return its URL."""
        trainer = self._trainer
        if callbacks := self.callbacks:
            callbacks[0].queue(trainer, ranked=False)
            for callback in reversed(callbacks):
                callback.flush(trainer, in_background=False)
            return callbacks[0].last_model_path
        folder = self._folders.preemption_folder()
        stock_callbacks = [
            callback
            for callback in callbacks_of_type(trainer, ModelCheckpoint)
            if callback.save_last and Folder(callback.dirpath).root == folder.root
        ]
        known_urls = (callback.last_model_path for callback in stock_callbacks if callback.last_model_path)
        url = trainer.strategy.broadcast(next(known_urls, None)) or self.saver.own_last_file(folder)
        for callback in stock_callbacks:
            callback.last_model_path = url
        trainer.save_checkpoint(url, weights_only=False)
        return url
