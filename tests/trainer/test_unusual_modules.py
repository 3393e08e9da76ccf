"""Modules that step outside the usual: they work, or say that they don't."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_diloco import DiLoCoCheckpoint
from tests.checkpoint.runs import At
from tests.ranks import assert_all_fail, launch, run
from tests.training import Regressor, assert_identical, make_trainer, reference, weights_of

FAST = {"sync_every": 3, "momentum_warmup_steps": 6}


def fit(make_model, strategy=FAST, ckpt_path=None, **options):
    make_trainer(strategy, **{"max_steps": 7, "limit_val_batches": 0} | options).fit(
        model := make_model(), ckpt_path=ckpt_path
    )
    return weights_of(model)


class Filters(Regressor):
    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if key != "head.bias"}


class Copies(Regressor):
    def state_dict(self, *args, **kwargs):
        return {key: value.clone() for key, value in super().state_dict(*args, **kwargs).items()}


def save_mid_round(folder, kind):
    saver = ModelCheckpoint(folder, every_n_train_steps=5, filename="saved")
    final = fit(partial(kind, batchnorm=True), callbacks=[saver])
    return torch.load(folder / "saved.ckpt")["state_dict"], final


@pytest.mark.parametrize("kind", [Filters, Copies])
def test_an_overridden_state_dict_saves_the_global_weights_and_buffers_are_still_averaged(tmp_path, kind):
    for found, steps in zip(run(save_mid_round, 2, tmp_path, kind)[1], (3, 7), strict=True):
        torch.testing.assert_close(dict(found), reference(kind(batchnorm=True), steps, **FAST), rtol=0, atol=1e-5)


class SwapsItsHead(Regressor):
    def on_fit_start(self):
        self.head = nn.Linear(11, 3)


class Aliased(Regressor):
    def __init__(self):
        super().__init__()
        self.twin = nn.Parameter(self.head.weight.data[1:])


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(SwapsItsHead, "head.bias, head.weight were added or replaced"), (Aliased, "head.weight and twin share memory")],
)
def test_parameters_that_cannot_be_synced_are_refused(kind, cause):
    assert_all_fail(launch(fit, 2, kind), cause)


class ActsByHand(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("unset", torch.tensor(torch.nan))

    def on_validation_epoch_end(self):
        self.threshold.fill_(self.global_step)


def test_what_validation_writes_to_a_buffer_stays():
    results = run(fit, 2, ActsByHand, limit_val_batches=1, val_check_interval=4, max_steps=7)
    assert [weights["threshold"] for weights in results] == [4, 4]


class Collects(Regressor):
    def __init__(self):
        super().__init__()
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := self.loss(batch)).detach())
        return loss

    def on_train_epoch_end(self):
        assert len(self.losses) == 12
        self.losses.clear()


def fail(trainer):
    trainer.strategy.saver.wait()
    raise KeyError


def crash_after_an_epoch(folder, trigger):
    options = {"max_steps": 24, "limit_val_batches": 1}
    with pytest.raises(KeyError):
        fit(Collects, callbacks=[At(14, fail), DiLoCoCheckpoint(folder, **trigger)], **options)
    resumed = fit(Collects, ckpt_path=folder / "last.ckpt", callbacks=[watcher := At()], **options)
    assert watcher.first_step == 12
    return resumed, fit(Collects, **options)


@pytest.mark.parametrize("trigger", [{"every_n_rounds": 4}, {"monitor": "val_loss"}])
def test_a_save_at_an_epochs_last_batch_follows_its_validation_and_its_end(tmp_path, trigger):
    assert_identical(*run(crash_after_an_epoch, 2, tmp_path, trigger)[0])
