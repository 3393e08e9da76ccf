"""The disk holds what is kept, and holds it once."""

import shutil
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_diloco import DiLoCoCheckpoint
from tests.checkpoint.runs import At, saves_in, train
from tests.checkpoint.test_exact_resume import Noisy, check
from tests.ranks import run
from tests.training import Regressor, assert_identical, make_trainer

VALUES = 2**19


def models_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / (4 * VALUES)


class Wide(Regressor):
    def __init__(self):
        super().__init__(size=24)
        self.wide = nn.Parameter(torch.randn(VALUES))

    def loss(self, batch):
        return super().loss(batch) * self.wide.square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), sync_dist=True)


def fit(model, saver, epochs=4, **strategy):
    options = {"sync_every": 4, "merge": "mean"} | strategy
    make_trainer(options, max_epochs=epochs, callbacks=[saver()]).fit(model())


@pytest.mark.parametrize(
    ("saver", "options", "models"),
    [
        (ModelCheckpoint, {}, 6),
        (ModelCheckpoint, {"every_n_train_steps": 5}, 8),
        (ModelCheckpoint, {"filename": "{epoch}-{val/loss:.3f}"}, 6),
        (DiLoCoCheckpoint, {"every_n_rounds": 1}, 9),
    ],
    ids=["after a sync", "within a round", "with a slash", "with last.ckpt"],
)
def test_the_top_one_of_two_replicas_under_adamw(tmp_path, saver, options, models):
    run(fit, 2, Wide, partial(saver, tmp_path, **options))
    assert models_in(tmp_path) == pytest.approx(models, abs=0.2)


def test_a_slash_in_a_background_saves_name_leaves_nothing_behind(tmp_path):
    run(fit, 2, Wide, partial(DiLoCoCheckpoint, tmp_path, filename="{step}/model", every_n_rounds=1))
    assert len(list(tmp_path.rglob("*.ckpt"))) == len(list(tmp_path.rglob(".diloco/*"))) == 2


class WithABase(Noisy):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(VALUES), requires_grad=False)
        self.register_buffer("table", torch.randn(VALUES))
        self.register_buffer("queue", torch.zeros(2**14))

    def loss(self, batch):
        self.queue += batch[0].mean()
        return super().loss(batch) * (self.base[0] + self.table[0] + self.queue[0])


def test_what_never_changes_is_only_in_the_files_and_resumes_exactly(tmp_path):
    check(tmp_path, [3, 5], WithABase)
    assert len(saves_in(tmp_path)) == 12 and models_in(tmp_path / ".diloco") < 3


def remove(folder, waits, trainer):
    if waits:
        trainer.strategy.saver.wait()
    if trainer.is_global_zero:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize("waits", [True, False], ids=["between saves", "during a save"])
def test_a_folder_that_is_removed_is_made_again(tmp_path, unbroken, waits):
    run(train, 2, folder := tmp_path / "run", steps=6, callbacks=[At(3, partial(remove, folder, waits))])
    assert_identical((unbroken, 6), *run(train, 2, folder))
