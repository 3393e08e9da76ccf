"""Validation sees the global weights, and a run ends at the same step on every rank."""

import csv
import time

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torchmetrics import SumMetric

from tests.ranks import launch, own_rank, run, succeeded
from tests.training import WORKED, OneWeight, Regressor, assert_identical, make_trainer, weights_of

AFTER_THREE_STEPS = 0.468 - 0.7 * (0.2 + 0.9 * 0.56)


def fit(model_class=OneWeight, strategy=WORKED, **options):
    model, trainer = model_class(), make_trainer(strategy, **options)
    trainer.fit(model)
    return {"weight": model.weight.item(), "step": trainer.global_step, "scored": model.scored}


def check(results, weight, step):
    assert [(result["weight"], result["step"]) for result in results] == [
        (pytest.approx(weight, abs=1e-6), step)
    ] * len(results)


def test_validation_scores_the_global_weights_and_warns_when_they_have_not_moved():
    outcomes = succeeded(launch(fit, 2, max_steps=3, val_check_interval=1, num_sanity_val_steps=1))
    for outcome in outcomes:
        assert outcome.value["scored"] == pytest.approx([1, 1, 0.468, AFTER_THREE_STEPS], abs=1e-6)
    assert any("no sync has moved them" in text for text in outcomes[0].warnings)


def fit_with_and_without_validation(strategy):
    results = []
    for batches in (0, 2):
        model = Regressor(dropout=0.3, batchnorm=True)
        make_trainer(strategy, max_steps=9, val_check_interval=2, limit_val_batches=batches).fit(model)
        results.append(weights_of(model))
    return results


def test_validation_does_not_change_what_training_computes():
    strategy = {"sync_every": 4, "fragments": 2, "overlap_steps": 1, "compression": "int8", "ranks_per_replica": 2}
    assert_identical(*(weights for pair in run(fit_with_and_without_validation, 4, strategy) for weights in pair))


class ThreeBatches(OneWeight):
    def __init__(self):
        super().__init__(batches=3)


class SkipsTheRest(OneWeight):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


@pytest.mark.parametrize("model_class", [ThreeBatches, SkipsTheRest])
def test_the_last_epochs_partial_round_is_synced(model_class):
    check(results := run(fit, 2, model_class, max_epochs=1), AFTER_THREE_STEPS, 3)
    assert results[0]["scored"] == pytest.approx([AFTER_THREE_STEPS] * (model_class is ThreeBatches), abs=1e-6)


def test_an_early_stop_keeps_the_weights_that_were_scored():
    stopper = EarlyStopping("weight", stopping_threshold=0.5)
    check(run(fit, 2, max_steps=50, val_check_interval=3, callbacks=[stopper]), 0.468, 3)


class AsksToStop(Callback):
    def __init__(self, ranks):
        self.ranks = ranks

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 3 and own_rank() in self.ranks


def test_a_stop_that_all_ranks_ask_for_is_immediate():
    check(run(fit, 2, max_steps=50, callbacks=[AsksToStop([0, 1])]), AFTER_THREE_STEPS, 3)


def test_a_stop_that_one_rank_asks_for_comes_at_the_next_sync():
    strategy = WORKED | {"ranks_per_replica": 2}
    check(run(fit, 4, strategy=strategy, max_steps=50, callbacks=[AsksToStop([3])]), -0.2908, 4)


class ClockJumps(OneWeight):
    def on_train_batch_start(self, batch, batch_idx):
        if (own_rank(), batch_idx) == (1, 2):
            real = time.monotonic
            time.monotonic = lambda: real() + 7200


def test_max_time_ends_the_run_at_a_sync():
    check(run(fit, 2, ClockJumps, max_steps=50, max_time={"hours": 1}), -0.2908, 4)


def fit_with_ema():
    return fit(max_steps=4, callbacks=[EMAWeightAveraging(decay=0.5)])


def test_weight_averaging_averages_the_global_weights():
    # It starts as a copy of 0.468, and then decays twice towards -0.2908.
    check(run(fit_with_ema, 2), 0.25 * 0.468 - 0.75 * 0.2908, 4)


class Logs(ThreeBatches):
    def __init__(self):
        super().__init__()
        self.total = SumMetric()

    def training_step(self, batch, batch_idx):
        self.total.update(own_rank())
        self.log("total", self.total, on_step=False, on_epoch=True)
        self.log("rank", float(own_rank()), on_step=True, on_epoch=True, sync_dist=True)
        self.gathered = self.all_gather(torch.tensor(own_rank())).tolist()
        return super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.log("tested", self.weight.sum(), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.weight.item()


def use_every_entry_point():
    model, trainer = Logs(), make_trainer(WORKED | {"ranks_per_replica": 2}, max_epochs=1)
    trainer.fit(model)
    metrics = [trainer.callback_metrics[name].item() for name in ("rank_step", "rank_epoch", "total")]
    loader = model.val_dataloader()
    scores = [trainer.validate(model)[0]["weight"], trainer.test(model, loader)[0]["tested"]]
    return metrics, model.gathered, [*scores, *trainer.predict(model, loader)]


def test_step_metrics_stay_in_the_replica_and_all_entry_points_work():
    for rank, (metrics, gathered, scores) in enumerate(run(use_every_entry_point, 4)):
        assert metrics == [0.5 + rank // 2 * 2, 1.5, 18] and gathered == [rank // 2 * 2, rank // 2 * 2 + 1]
        assert scores == pytest.approx([AFTER_THREE_STEPS] * 3, abs=1e-6)


class SlowSecondReplica(OneWeight):
    def on_train_batch_start(self, batch, batch_idx):
        time.sleep(0.2 * own_rank())


def test_the_rounds_metrics_the_layout_and_the_summary(tmp_path):
    logger = CSVLogger(tmp_path, name="", version=0)
    options = {"max_steps": 2, "logger": logger, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    output = succeeded(launch(fit, 2, SlowSecondReplica, **options))[0].output
    (row,) = csv.DictReader((tmp_path / "version_0/metrics.csv").read_text().splitlines())
    logged = {name.removeprefix("diloco/"): float(value) for name, value in row.items()}
    # Each step has two batches.
    assert logged.pop("step_seconds_1") > 0.4 > logged.pop("step_seconds_0")
    wait, transfer = logged.pop("wait_seconds"), logged.pop("transfer_seconds")
    assert logged.pop("bandwidth_mbit") == pytest.approx(32e-6 / transfer) and 0 < transfer < wait
    whole, blocked = logged.pop("round_seconds"), logged.pop("sync_seconds")
    assert whole > blocked > wait + transfer and logged.pop("compute_share") == pytest.approx(1 - blocked / whole)
    # Pseudo-gradients of 0.2 and 0.6, losses of 1, 0.9, 3 and 2.1, and one float from each replica.
    expected = {"round": 1, "pseudo_gradient_norm": 0.4, "drift": 0.2, "train_loss": 1.75, "bytes_sent": 4, "step": 2}
    assert logged == pytest.approx(expected | {"left_out": 0, "save_seconds": 0}, rel=1e-5)
    assert output.count("2 replicas of 1 rank,") == 1 and "step has 2 samples" in output
    assert "Replica 1 is the slowest" in output and "int4" not in output
