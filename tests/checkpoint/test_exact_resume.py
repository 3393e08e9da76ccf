"""A run that is resumed from any of its checkpoints ends with the unbroken run's bits."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from lightning_diloco import DiLoCoCheckpoint
from tests.ranks import launch, own_rank, run, succeeded
from tests.training import Regressor, assert_identical, make_trainer, weights_of

ROUNDS = {"sync_every": 3, "momentum_warmup_steps": 6}


class Noisy(Regressor):
    """Draws from every generator, and has 4 batches an epoch on two data shards."""

    def __init__(self, loader=None):
        super().__init__(dropout=0.3, batchnorm=True, size=32)
        self.loader = loader

    def training_step(self, batch, batch_idx):
        parts = batch if isinstance(batch[0], list) else [batch]
        return sum(self.loss(part) for part in parts) * (1 + random.random() + np.random.rand())

    def train_dataloader(self):
        return self.loader(self.trainer.strategy.data_shard) if self.loader else super().train_dataloader()


def fit(make_model, strategy, make_options, seed, saver=None, ckpt_path=None):
    model, options = make_model(), make_options()
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed + own_rank())
    options = {"max_epochs": 3, "limit_val_batches": 0} | options
    options["callbacks"] = [*options.get("callbacks", ()), *([saver] if saver else [])]
    trainer = make_trainer(ROUNDS | strategy, **options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return weights_of(model) | {"step": torch.tensor(trainer.global_step), "epoch": torch.tensor(trainer.current_epoch)}


def resume_from_each(folder, make_model, strategy, make_options, make_saver, steps):
    unbroken = fit(make_model, strategy, make_options, 0, make_saver(folder, filename="{step:02d}", save_top_k=-1))
    paths = [Path(folder, f"step={step:02d}.ckpt") for step in steps]
    return unbroken, {path.name: fit(make_model, strategy, make_options, 99, ckpt_path=path) for path in paths}


def check(tmp_path, steps, model=Noisy, strategy=None, options=dict, saver=None, ranks=2):
    saver = saver or partial(ModelCheckpoint, every_n_train_steps=1)
    outcomes = succeeded(launch(resume_from_each, ranks, tmp_path, model, strategy or {}, options, saver, steps))
    for outcome in outcomes:
        unbroken, resumed = outcome.value
        assert_identical(dict.fromkeys(resumed, unbroken), resumed)
        assert not [text for text in outcome.warnings if "REPEAT" in text or "could not carry" in text]


def test_from_every_step(tmp_path):
    check(tmp_path, range(1, 13))


def test_with_fragments_in_flight_and_error_feedback(tmp_path):
    strategy = {"compression": "int4", "fragments": 3, "overlap_steps": 2, "outer_bucket_mb": 0.0005}
    check(tmp_path, [1, 2, 3, 7, 11], strategy=strategy, saver=partial(DiLoCoCheckpoint, every_n_train_steps=1))


def test_with_three_data_ranks_and_an_outer_adam(tmp_path):
    strategy = {"ranks_per_replica": 3, "outer_optimizer": torch.optim.Adam, "momentum_warmup_steps": 1000}
    check(tmp_path, [2, 4], strategy=strategy | {"bucket_cap_mb": 0.0003}, ranks=3)


def with_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


@pytest.mark.parametrize(
    "options", [partial(dict, precision="64-true"), partial(dict, precision="bf16-true"), with_scaler]
)
def test_in_other_precisions(tmp_path, options):
    check(tmp_path, [5], options=options)


def test_from_a_validation_in_the_middle_of_an_accumulation(tmp_path):
    options = partial(dict, accumulate_grad_batches=2, val_check_interval=3, limit_val_batches=1)
    check(tmp_path, [1, 3], options=options, saver=ModelCheckpoint)


class Plateau(Noisy):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def stopping_early():
    callbacks = [EarlyStopping("val_loss", min_delta=10, patience=3), EMAWeightAveraging(decay=0.8)]
    return {"max_epochs": 9, "limit_val_batches": 2, "callbacks": callbacks}


@pytest.mark.parametrize(
    "trigger", [{"every_n_train_steps": 2}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}]
)
def test_around_an_epochs_end_with_a_plateau_scheduler_early_stopping_and_ema(tmp_path, trigger):
    check(tmp_path, [4, 8], Plateau, options=stopping_early, saver=partial(ModelCheckpoint, **trigger))


class Thaws(Noisy):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)


@pytest.mark.parametrize(
    "strategy", [{"compression": "int4"}, {"outer_optimizer": torch.optim.Adam, "momentum_warmup_steps": 1000}]
)
def test_after_a_parameter_has_thawed(tmp_path, strategy):
    check(tmp_path, [2, 5, 9], Thaws, strategy)


class TwoPaces(Noisy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.net, self.head)]

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 1 + (batch_idx == 3)]:
            optimizer.step()
            optimizer.zero_grad()


def test_while_one_of_two_optimizers_accumulates(tmp_path):
    check(tmp_path, [2, 7], TwoPaces)


def extend_a_finished_run(folder):
    fit(Noisy, {}, partial(dict, max_steps=6), 0, DiLoCoCheckpoint(folder))
    again = fit(Noisy, {}, partial(dict, max_steps=6), 1, DiLoCoCheckpoint(folder), "last")
    longer = fit(Noisy, {}, dict, 2, DiLoCoCheckpoint(folder), "last")
    return again, fit(Noisy, {}, partial(dict, max_steps=6), 0), longer, fit(Noisy, {}, dict, 0)


def test_a_run_that_ended_mid_epoch_can_be_run_again_or_extended(tmp_path):
    for again, short, longer, unbroken in run(extend_a_finished_run, 2, tmp_path):
        assert_identical(short | {"epoch": 0}, again | {"epoch": 0})
        assert_identical(unbroken, longer)


class RecordSaves(Callback):
    def __init__(self):
        self.batches = []

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        self.batches.append(trainer.fit_loop.total_batch_idx + 1)


def resume_with_accumulation(folder):
    saver = partial(ModelCheckpoint, folder, every_n_train_steps=1)
    fit(Noisy, {}, partial(dict, accumulate_grad_batches=2, max_steps=1), 0, saver())
    record = RecordSaves()
    fit(Noisy, {}, partial(dict, accumulate_grad_batches=2, max_steps=3, callbacks=[record]), 0, saver(), "last")
    return record.batches


def test_a_resumed_run_does_not_save_again_in_the_middle_of_an_accumulation(tmp_path):
    assert run(resume_with_accumulation, 2, tmp_path) == [[4, 6]] * 2
