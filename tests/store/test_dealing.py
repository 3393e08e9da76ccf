"""Real sites share out a dataset. The model has one weight for each sample, which shows whether it has counted."""

from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Timer
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.reading import describe_run
from tests.ranks import Job, assert_all_fail, succeeded
from tests.store import sites
from tests.store.sites import PATIENT, Script, await_file, die, wait_for_step
from tests.training import Regressor, assert_identical, make_trainer, reference

PLAIN_MEAN = {"sync_every": 6, "outer_lr": 1.0, "outer_momentum": 0.0}
NO_NUMBERS = {"replica": None, "replicas": None}


class OneWeightEach(L.LightningModule):
    def __init__(self, size, batch_size, schedule, loader):
        super().__init__()
        # Two tensors, so that there can be two fragments.
        self.first, self.second = nn.Parameter(torch.zeros(size)), nn.Parameter(torch.zeros(size))
        self.batch_size, self.schedule, self.loader = batch_size, schedule, loader
        self.trained, self.validated_at = [], []
        self.poison = self.skips_at = None

    def on_train_batch_start(self, batch, index):
        return -1 if (self.current_epoch, index) == self.skips_at else None

    def training_step(self, indices, _):
        self.trained += indices.tolist()
        scale = torch.nan if self.poison in indices.tolist() else 1
        return -scale * (self.first[indices] + self.second[indices]).sum()

    def validation_step(self, *_):
        self.validated_at.append(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        if self.schedule is None:
            return optimizer
        return [optimizer], [self.schedule(optimizer, self.trainer)]

    def train_dataloader(self):
        options = {"shuffle": "sampler" not in self.loader} | self.loader
        return DataLoader(range(len(self.first)), self.batch_size, **options)

    def val_dataloader(self):
        return DataLoader(range(self.trainer.world_size))


def one_cycle(optimizer, trainer):
    total = trainer.estimated_stepping_batches
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=total, cycle_momentum=False)
    return {"scheduler": scheduler, "interval": "step"}


def halving_by_epoch(optimizer, _):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def fit(url, replica, samples=120, batch_size=2, seed=0, pace=0, actions=None, schedule=None, **more):
    L.seed_everything(seed, verbose=False)
    model, script = OneWeightEach(samples, batch_size, schedule, more.pop("loader", {})), Script(pace, actions)
    vars(model).update(more.pop("model", {}))
    store = {"replica": replica, "replicas": 2, "grace_seconds": PATIENT} | more.pop("store", {})
    strategy = PLAIN_MEAN | more.pop("strategy", {}) | {"exchange": StoreExchange(url, **store)}
    folder = more.pop("checkpoints", None)
    callbacks = [script, *([DiLoCoCheckpoint(folder)] if folder else [])]
    trainer = make_trainer(strategy, **{"max_epochs": 1, "callbacks": callbacks} | more)
    trainer.fit(model, ckpt_path="last" if folder else None)
    return {
        "weights": torch.stack([model.first, model.second]).detach(),
        "trained": model.trained,
        "rates": list(script.rates.values()),
        "last rate": trainer.optimizers[0].param_groups[0]["lr"],
        "validated at": model.validated_at,
        "replica": trainer.strategy.replica,
        "end": trainer.global_step,
    }


def start(url, replica, ranks=1, **options):
    return Job(fit, ranks, str(url), replica, **options)


def ranks_of(*jobs, untrained=range(1)):
    """Every rank's result, once all samples but so many have reached weights that are the same everywhere."""
    ranks = [outcome.value for job in jobs for outcome in succeeded(job.wait(120))]
    assert_identical(*(rank["weights"] for rank in ranks))
    assert (ranks[0]["weights"] == 0).any(0).sum() in untrained
    return ranks


def times_trained(ranks):
    return Counter(Counter(index for rank in ranks for index in rank["trained"]).values())


def test_a_fast_site_takes_more_and_one_cycle_ends_with_the_data(tmp_path):
    options = {"samples": 240, "schedule": one_cycle, "store": {"grace_seconds": 4}, "max_epochs": 2}
    options["store"] |= {"min_replicas": 2}
    ranks = ranks_of(start(tmp_path, 0, pace=0.01, **options), start(tmp_path, 1, pace=0.05, seed=1, **options))
    fast, slow = ranks
    assert len(fast["trained"]) > 1.5 * len(slow["trained"])
    assert times_trained(ranks)[2] >= 236  # a last batch of one sample is filled up
    for rank in ranks:
        rates = rank["rates"]
        peak = rates.index(max(rates))
        assert rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(rates[peak:], reverse=True)
        assert rates[peak] > 0.95 and rates[-1] < 0.02 and len(rank["validated at"]) == 2
    shares = [replica["share"] for replica in describe_run(tmp_path)["replicas"]]
    assert shares[1] < len(slow["trained"]) / 480


@pytest.mark.parametrize(
    "options",
    [
        {"loader": {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True}},
        {"strategy": {"fragments": 2}, "accumulate_grad_batches": 2},
        {"strategy": {"overlap_steps": 2}},
        {"loader": {"sampler": SubsetRandomSampler(range(240))}},
    ],
    ids=["workers", "fragments", "overlap", "sampler"],
)
def test_unlike_batches_ranks_and_seeds(tmp_path, options):
    options = options | {"samples": 240, "max_epochs": 2}
    ranks = ranks_of(start(tmp_path, 0, **options), start(tmp_path, 1, ranks=2, batch_size=4, seed=1, **options))
    counts = times_trained(ranks)
    is_discarding = "overlap_steps" in options.get("strategy", {})
    assert min(counts) == 2 and (is_discarding or counts[2] >= 232)  # a short batch is filled up to two samples a rank
    assert len(ranks[1]["trained"]) > 1.5 * len(ranks[0]["trained"])


@pytest.mark.parametrize("size", [96, 88])
def test_equal_sites_end_their_epochs_as_one_job_does(tmp_path, size):
    model = partial(Regressor, size=size)
    first, _ = sites.both(tmp_path, model=model, strategy={"sync_every": 4}, max_steps=-1, max_epochs=2)
    sites.assert_matches(first, reference(model(), size // 4, sync_every=4), 1e-4)


def test_the_data_of_a_dead_site_is_dealt_again(tmp_path):
    options = {"store": {"grace_seconds": 1}, "strategy": {"fragments": 2}}
    meet = [{1: partial(sites.touch_and_await, tmp_path, replica)} for replica in (0, 1)]
    doomed = start(tmp_path / "run", 1, actions=meet[1] | {11: die}, **options)
    (survivor,) = ranks_of(start(tmp_path / "run", 0, actions=meet[0], **options))
    assert doomed.wait()[0].value is None and 60 < len(survivor["trained"]) <= 120


def test_after_all_sites_were_killed_the_bucket_says_what_is_left(tmp_path):
    options = {"schedule": halving_by_epoch, "max_epochs": 3, "store": {"grace_seconds": 2, "min_replicas": 2}}
    for job in [start(tmp_path, replica, actions={46: die}, **options) for replica in (0, 1)]:
        job.wait()
    ranks = ranks_of(*(start(tmp_path, replica, **options) for replica in (0, 1)))
    # The sync after step 42 was the last, so 18 of the second epoch's 30 steps and the third epoch were left.
    assert [rank["rates"] for rank in ranks] == [[0.5] * 18 + [0.25] * 30] * 2
    assert ranks[0]["weights"].unique().tolist() == [(1 + 0.5 + 0.25) / 2]


def test_a_higher_max_epochs_extends_a_run(tmp_path):
    def run(epochs):
        options = {"max_epochs": epochs, "checkpoints": tmp_path / "saves", "samples": 40}
        return [start(tmp_path / "run", replica, **options) for replica in (0, 1)]

    ranks_of(*run(1))
    for job in run(1):
        assert "NOTHING WILL BE TRAINED" in "".join(succeeded(job.wait())[0].warnings)
    assert ranks_of(*run(3))[0]["weights"].unique().tolist() == [3 / 2]


def test_sites_need_only_the_url(tmp_path):
    url, third = tmp_path / "run", tmp_path / "third"
    options = {"samples": 600, "store": NO_NUMBERS | {"grace_seconds": 8}, "pace": 0.02, "schedule": one_cycle}
    held = {30: partial(await_file, third)}
    jobs = [start(url, None, actions=held, **options) for _ in range(2)]
    wait_for_step(url, 18)
    jobs.append(start(url, None, **options))
    sites.wait_until(lambda: any(url.glob("syncs/*/2-*.idle")), "the third site")
    third.touch()
    ranks = ranks_of(*jobs)
    assert {ranks[0]["replica"], ranks[1]["replica"]} == {0, 1} and ranks[2]["replica"] == 2
    assert all(rank["trained"] and rank["last rate"] < 0.01 for rank in ranks)


def test_a_restarted_site_takes_its_number_and_its_checkpoint_back(tmp_path):
    options = {"store": NO_NUMBERS, "checkpoints": tmp_path / "saves"}
    start(tmp_path / "run", None, actions={9: partial(sites.send, 15)}, **options).wait()
    (rank,) = ranks_of(start(tmp_path / "run", None, **options))
    assert (rank["replica"], len(rank["trained"])) == (0, 120 - 9 * 2) and rank["weights"].unique().tolist() == [1]


def test_a_slow_site_validates_at_the_runs_steps(tmp_path):
    options = {"max_epochs": -1, "max_steps": 60, "val_check_interval": 12, "check_val_every_n_epoch": None}
    options |= {"samples": 20, "store": {"grace_seconds": 4, "min_replicas": 2}}
    fast, slow = ranks_of(start(tmp_path, 0, pace=0.01, **options), start(tmp_path, 1, pace=0.08, **options))
    assert len(slow["trained"]) < len(fast["trained"])
    assert fast["validated at"] == slow["validated at"] == [12, 24, 36, 48, 60]


def test_another_dataset_is_refused(tmp_path):
    first = sites.start(tmp_path, 0, store={"replicas": 1})
    assert "began a new run" in succeeded(first.wait())[0].output
    other = sites.start(tmp_path, 0, model=partial(Regressor, size=95), store={"replicas": 1}, max_steps=20)
    assert_all_fail(other.wait(), "a dataset of 96 samples, and this site's has 95")
    assert "joined the run" in succeeded(sites.start(tmp_path, 0, store={"replicas": 1}, max_steps=20).wait())[0].output


def test_drop_last_drops_only_a_short_batch_of_each_site(tmp_path):
    options = {"samples": 125, "batch_size": 4, "loader": {"drop_last": True}}
    ranks = ranks_of(*(start(tmp_path, replica, **options) for replica in (0, 1)), untrained=[5])
    assert times_trained(ranks) == {1: 120} and ranks[0]["end"] == 15


def test_limit_train_batches_and_an_epoch_that_a_hook_ends(tmp_path):
    options = {"max_epochs": 2, "limit_train_batches": 10, "model": {"skips_at": (0, 4)}}
    ranks = ranks_of(*(start(tmp_path, replica, **options) for replica in (0, 1)), untrained=range(64, 81))
    assert [len(rank["trained"]) for rank in ranks] == [2 * (4 + 10)] * 2


def test_a_sample_that_holds_a_nan_does_not_keep_the_run_from_ending(tmp_path):
    options = {"samples": 240, "model": {"poison": 40}}
    ranks = ranks_of(*(start(tmp_path, replica, **options) for replica in (0, 1)), untrained=range(1, 13))
    assert [rank["trained"].count(40) for rank in ranks] == [1, 1]


def let_time_run_out(trainer):
    (timer,) = (callback for callback in trainer.callbacks if isinstance(callback, Timer))
    timer.load_state_dict({"time_elapsed": {"train": 3600}})


def test_a_site_that_runs_out_of_time_leaves_its_samples_to_the_other(tmp_path):
    leaver, other = start(tmp_path, 1, max_time={"hours": 1}, actions={15: let_time_run_out}), start(tmp_path, 0)
    assert times_trained([succeeded(leaver.wait())[0].value, *ranks_of(other)]) == {1: 120}


def test_sites_without_numbers_tune_and_then_share_the_data(tmp_path):
    options = {"samples": 240, "store": NO_NUMBERS | {"min_replicas": 2, "grace_seconds": 20}}
    ranks = ranks_of(*(start(tmp_path, None, strategy={"tune": True}, **options) for _ in range(2)))
    assert all(len(rank["trained"]) > 60 for rank in ranks)
