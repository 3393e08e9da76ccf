"""With epochs shorter than a round, most validations score weights that have not moved."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from tests.ranks import launch, run, succeeded
from tests.training import OneWeight, StepsByHand, make_trainer

# Each round of 4 steps takes the global weight down by 0.8. An epoch is one step.
PLAIN = {"sync_every": 4, "outer_lr": 1.0, "outer_momentum": 0.0}


def fit(model, *callbacks, epochs=12):
    trainer = make_trainer(PLAIN, max_epochs=epochs, callbacks=list(callbacks))
    trainer.fit(module := model(batches=1))
    return trainer.global_step, module.weight.item(), trainer.optimizers[0].param_groups[0]["lr"]


@pytest.mark.parametrize(("mode", "expected"), [("min", (12, -1.4, 0.1)), ("max", (8, -0.6, 0.1))])
@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_early_stopping_counts_each_set_of_weights_once(mode, expected, at_epoch_end):
    stopper = EarlyStopping("weight", patience=1, mode=mode, check_on_train_epoch_end=at_epoch_end)
    outcomes = succeeded(launch(fit, 2, OneWeight, stopper))
    assert [outcome.value for outcome in outcomes] == [pytest.approx(expected)] * 2
    assert any("no sync has moved them" in text for text in outcomes[0].warnings)


class Plateau(OneWeight):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0, threshold_mode="abs")
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "weight"}


class PlateauByHand(StepsByHand, Plateau):
    def on_train_epoch_end(self):
        self.lr_schedulers().step(self.trainer.callback_metrics["weight"])


class PlateauOfItsOwn(OneWeight):
    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            options = {"mode": "max", "factor": 0.5, "patience": 0, "threshold_mode": "abs"}
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.trainer.optimizers[0], **options)

    def on_train_epoch_end(self):
        self.plateau.step(self.trainer.callback_metrics["weight"])
        assert "step" not in self.plateau.state_dict()


@pytest.mark.parametrize("model", [Plateau, PlateauByHand, PlateauOfItsOwn])
def test_a_plateau_scheduler_cuts_the_rate_once_for_each_worse_score(model):
    assert run(fit, 2, model) == [pytest.approx((12, -1.0, 0.025))] * 2


def test_monitor_keeps_neither_untrained_weights_nor_the_same_ones_twice(tmp_path):
    run(fit, 2, OneWeight, ModelCheckpoint(tmp_path, "{step}", monitor="weight", mode="max", save_top_k=2))
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["step=4.ckpt", "step=8.ckpt"]


class StopsInValidation(OneWeight):
    def on_validation_end(self):
        self.trainer.should_stop = True


def test_a_stop_before_the_first_sync_returns_trained_weights():
    assert run(fit, 2, StopsInValidation) == [pytest.approx((1, 0.8, 0.1))] * 2
