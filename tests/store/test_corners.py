"""Sites that are interrupted at the very end, or whose modules assume one job."""

import signal
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, DistributedSampler

from lightning_diloco import DiLoCoCheckpoint, load_global_weights
from tests.ranks import succeeded
from tests.store.sites import FixedShards, await_file, results, send, start, wait_for_step
from tests.training import Regressor, assert_identical, dataset, reference


class HasEpochEnd(Regressor):
    def on_train_epoch_end(self):
        self.trainer.should_stop = True


class SignalAtEpochEnd(Callback):
    def on_train_epoch_end(self, trainer, model):
        send(signal.SIGTERM, trainer)


def test_a_site_that_is_preempted_while_it_ends_early_does_not_return_from_fit(tmp_path):
    options = {"max_steps": 100, "strategy": {"sync_every": 30, "merge": "mean"}, "store": {"min_replicas": 2}}
    callbacks = [SignalAtEpochEnd(), DiLoCoCheckpoint(tmp_path / "saves")]
    (outcome,) = start(tmp_path / "run", 0, model=HasEpochEnd, callbacks=callbacks, **options).wait(60)
    assert outcome.exit_code == 143 and (tmp_path / "saves/replica-0/last.ckpt").exists()


def test_a_site_that_only_completes_the_last_sync_saves_its_result(tmp_path):
    url, options = tmp_path / "run", {"max_steps": 6, "resume": "last", "callbacks": [DiLoCoCheckpoint(tmp_path)]}
    other = start(url, 1, actions={6: partial(await_file, tmp_path / "go")}, **options)
    assert start(url, 0, actions={6: partial(send, signal.SIGTERM)}, **options).wait(60)[0].exit_code == 143
    (tmp_path / "go").touch()
    first, _ = results(start(url, 0, **options), other)
    assert_identical(first["weights"], dict(load_global_weights(tmp_path / "replica-0/last.ckpt")))


class OwnSampler(Regressor):
    """Its sampler knows only its own job."""

    def train_dataloader(self):
        return DataLoader(dataset(), batch_size=4, sampler=DistributedSampler(dataset()))

    def on_train_batch_start(self, batch, _):
        self.scored = [*getattr(self, "scored", ()), *batch[0][:, 0].tolist()]


def test_sites_with_a_sampler_of_their_own_never_get_the_same_batch(tmp_path):
    first, second = results(*(start(tmp_path, replica, model=OwnSampler, max_steps=12) for replica in (0, 1)))
    assert len({*first["scored"], *second["scored"]}) == 96


class ByEpoch(Regressor):
    """Three steps an epoch."""

    def __init__(self, seed):
        super().__init__(seed, size=24)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class ShardsByEpoch(FixedShards, ByEpoch):
    pass


# Dealt, the early site's 9 steps are one and a half epochs of the run. Otherwise they are three epochs of its shard.
@pytest.mark.parametrize(("model", "rate"), [(ByEpoch, 0.01 / 2), (ShardsByEpoch, 0.01 / 8)], ids=["dealt", "shards"])
def test_a_late_site_brings_its_epoch_scheduler_to_the_runs_step(tmp_path, model, rate):
    url, options = tmp_path / "run", {"model": model, "max_steps": 15, "store": {"grace_seconds": 1}}
    early = start(url, 0, actions={10: partial(await_file, tmp_path / "go")}, **options)
    wait_for_step(url, 9)
    late = start(url, 1, actions={10: partial(touch, tmp_path / "go")}, **options)
    assert results(early, late)[1]["rates"][10] == rate


def touch(path, trainer):
    path.touch()


class HasPlaceholder(Regressor):
    def __init__(self, seed):
        super().__init__(seed)
        self.register_buffer("unset", torch.tensor(torch.nan))


def test_a_buffer_that_stays_nan_changes_nothing(tmp_path):
    strategy = {"sync_every": 4, "fragments": 2}
    for job in [start(tmp_path, replica, model=HasPlaceholder, strategy=strategy) for replica in (0, 1)]:
        weights = succeeded(job.wait(60))[0].value["weights"]
        assert weights.pop("unset").isnan()
        torch.testing.assert_close(weights, reference(Regressor(), 11, **strategy), rtol=0, atol=1e-5)
