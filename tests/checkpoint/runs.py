"""Runs that the checkpoint tests interrupt and continue."""

import json
import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback

from lightning_diloco import DiLoCoCheckpoint
from tests.ranks import own_rank
from tests.training import Regressor, make_trainer, weights_of

ROUNDS = {"sync_every": 2, "momentum_warmup_steps": 0}


class At(Callback):
    """Calls `action(trainer)` on some ranks before the batch that makes a given step, and notes the first step."""

    def __init__(self, step=None, action=None, ranks=None):
        self.step, self.action, self.ranks, self.first_step = step, action, ranks, None

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.first_step = trainer.global_step if self.first_step is None else self.first_step
        if trainer.global_step + 1 == self.step and (self.ranks is None or own_rank() in self.ranks):
            self.action(trainer)


def send_own_group(number, trainer):
    """Loader workers get the signal too."""
    os.killpg(0, number)


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


def train(folder, steps=8, strategy=None, saver=None, callbacks=(), ckpt_path="last", model=Regressor, **options):
    """Returns the final weights and the step that training began at. `saver` holds DiLoCoCheckpoint's options."""
    module, watcher = model(dropout=0.2), At()
    torch.manual_seed(own_rank())
    savers = [DiLoCoCheckpoint(folder, **{"every_n_rounds": 1} | (saver or {}))] if folder else []
    options = {"max_steps": steps, "limit_val_batches": 0, "callbacks": [watcher, *callbacks, *savers]} | options
    make_trainer(ROUNDS | (strategy or {}), **options).fit(module, ckpt_path=ckpt_path)
    return weights_of(module), watcher.first_step


def saves_in(folder):
    """{step: side folder} of a local folder's committed saves."""
    manifests = sorted(Path(folder).glob(".diloco/*/manifest.json"))
    return {json.loads(path.read_text())["step"]: path.parent for path in manifests}
