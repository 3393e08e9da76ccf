"""What sites compute without faults, against hand-worked numbers and the single-process reference."""

import time
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader

from lightning_diloco import OuterLoop, ZeRO1
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.reading import describe_run, read_global_weights
from tests.ranks import Job, succeeded
from tests.rigs.tools import wait_until
from tests.store.sites import FAST, PATIENT, Worked, assert_matches, both, results, start
from tests.training import WORKED, Regressor, assert_identical, reference


def test_sites_that_start_apart_match_the_reference(bucket):
    url = f"{bucket.url}/run"
    second = start(url, 1)
    wait_until(lambda: bucket.names("run/replicas/1"), "replica 1")
    time.sleep(0.5)
    first, _ = results(start(url, 0), second)
    assert_matches(first, reference(Regressor(), 11, **FAST))
    assert_identical(first["weights"], read_global_weights(url))
    assert [(r["members"], r["share_0"], r["share_1"]) for r in first["rounds"].values()] == [(2, 0.5, 0.5)] * 4


def test_validation_scores_the_worked_case(tmp_path):
    options = {"limit_val_batches": 1, "val_check_interval": 2, "max_steps": 4}
    for site in both(tmp_path, model=Worked, strategy=WORKED, **options):
        assert site["scored"] == pytest.approx([0.468, -0.2908], abs=1e-6)
        assert (site["rounds"][1]["pseudo_gradient_norm"], site["rounds"][1]["drift"]) == pytest.approx((0.4, 0.2))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"fragments": 2, "overlap_steps": 2, "outer_bucket_mb": 0.0002}, 1e-5),
        ({"sync_every": 7, "fragments": 7, "overlap_steps": 3}, 1e-5),
        ({"outer_optimizer": partial(torch.optim.Adam, lr=0.02, eps=0.01), "momentum_warmup_steps": 1000}, 1e-5),
        ({"compression": "int8", "fragments": 3}, 2e-3),
    ],
)
def test_options_match_the_reference(tmp_path, options, tolerance):
    model = partial(Regressor, batchnorm="overlap_steps" not in options)
    first, _ = both(tmp_path, model=model, strategy=FAST | options, store={"snapshot_every_n_rounds": 1})
    exact = {name: value for name, value in (FAST | options).items() if name not in ("outer_bucket_mb", "compression")}
    assert_matches(first, reference(model(), 11, **exact), tolerance)
    assert_identical(first["weights"], read_global_weights(tmp_path))


@pytest.mark.parametrize("compression", ["int8", "int4"])
def test_uploads_round_as_the_reference_does(tmp_path, compression):
    options = FAST | {"fragments": 2, "compression": compression}
    first, _ = both(tmp_path, strategy=options, precision="64-true")
    assert_matches(first, reference(Regressor().double(), 11, by_site=True, **options), 1e-10)


def test_sites_are_weighed_by_their_samples(tmp_path):
    options = {"model": Worked, "strategy": WORKED, "max_steps": 2}
    first, _ = results(start(tmp_path, 0, **options), start(tmp_path, 1, ranks=3, **options))
    # d = (0.2 * 2 + 0.6 * 6) / 8 = 0.5
    assert first["weights"]["weight"].item() == pytest.approx(1 - 0.7 * 1.9 * 0.5)
    assert [replica["share"] for replica in describe_run(tmp_path)["replicas"]] == [0.25, 0.75]


class Reader(Regressor):
    """Notes which samples it trains on and scores."""

    def __init__(self, seed):
        super().__init__(seed)
        self.scored = {"trained": [], "validated": []}

    def training_step(self, batch, batch_idx):
        self.scored["trained"] += batch[0][:, 0].tolist()
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.scored["validated"] += batch.tolist()

    def val_dataloader(self):
        return DataLoader(range(6))


def test_unlike_sites_train_on_disjoint_data_and_each_validate_on_all(tmp_path):
    options = {"model": Reader, "max_steps": 6, "limit_val_batches": 1.0, "val_check_interval": 6}
    jobs = start(tmp_path, 0, **options), start(tmp_path, 1, ranks=2, strategy=FAST | {"zero1": ZeRO1()}, **options)
    alone, first, second = (outcome.value for job in jobs for outcome in succeeded(job.wait()))
    assert_identical(alone["weights"], first["weights"], second["weights"])
    assert len({sample for rank in (alone, first, second) for sample in rank["scored"]["trained"]}) == 3 * 6 * 4
    assert sorted(first["scored"]["validated"] + second["scored"]["validated"]) == alone["scored"]["validated"]
    assert alone["scored"]["validated"] == list(range(6))


class FineTuner(Regressor):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.net.requires_grad_(False)

    def on_train_batch_start(self, *_):
        unfreeze(self, self.global_step + 1)


def unfreeze(model, step):
    model.net[4].requires_grad_(step >= 5)


def test_frozen_parameters_come_from_the_first_replica_and_can_join_in(tmp_path):
    first, _ = both(tmp_path, model=FineTuner)
    assert_matches(first, reference(FineTuner(), 11, before_step=unfreeze, **FAST))
    assert first["rounds"][1]["bytes_sent"] + 4 * 17 * 11 < first["rounds"][2]["bytes_sent"]
    assert_identical(first["weights"], read_global_weights(tmp_path))
    # A site that comes after the end has never unfrozen anything, and trains no more.
    (late,) = results(start(tmp_path, 1, model=FineTuner))
    assert (late["steps"], late["end"]) == ([], 11)
    assert_identical(first["weights"], late["weights"])


class Stop(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 7


def test_a_stop_at_every_site_syncs_the_partial_round(tmp_path):
    first, _ = both(tmp_path, strategy=FAST | {"fragments": 2, "sync_every": 6}, callbacks=[Stop()])
    assert_matches(first, reference(Regressor(), 7, **FAST | {"fragments": 2, "sync_every": 6}))


def test_one_site_ends_the_run_for_all(tmp_path):
    options = {"model": Worked, "strategy": WORKED, "max_steps": 50}
    stopper = EarlyStopping("weight", mode="max", patience=1)
    watcher = start(tmp_path, 0, callbacks=[stopper], limit_val_batches=1, val_check_interval=2, **options)
    other = start(tmp_path, 1, **options)
    for job in watcher, other:
        (site,) = results(job)
        assert site["weights"]["weight"].item() == pytest.approx(-0.2908) and site["end"] <= 6
    assert describe_run(tmp_path)["ended"]


def plain_loop(url, replica):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1 + replica)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    exchange = StoreExchange(url, replica=replica, replicas=2, grace_seconds=PATIENT)
    loop = OuterLoop(model, optimizer, exchange=exchange, **WORKED)
    while loop.steps < 4 and not loop.is_ending:
        model.weight.grad = torch.full((1, 1), 1.0 + 2 * replica)
        optimizer.step()
        loop.step()
    loop.finish()
    return model.weight.item()


def number_of_a_plain_loop(url):
    loop = OuterLoop(nn.Linear(1, 1), exchange=StoreExchange(url, min_replicas=3, grace_seconds=20))
    loop.step()
    loop.finish()
    return loop.replica


def test_plain_loops_that_start_together_get_different_numbers(tmp_path):
    jobs = [Job(number_of_a_plain_loop, 1, str(tmp_path)) for _ in range(3)]
    assert sorted(succeeded(job.wait())[0].value for job in jobs) == [0, 1, 2]


def test_a_plain_loop_is_a_site_too(tmp_path):
    jobs = [Job(plain_loop, 1, str(tmp_path), replica) for replica in (0, 1)]
    assert [succeeded(job.wait())[0].value for job in jobs] == [pytest.approx(-0.2908)] * 2
