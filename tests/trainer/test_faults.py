"""Bad input and failing replicas end in a clear error on every rank, or are survived."""

import math
import os
import signal
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_diloco import DiLoCoStrategy
from tests.ranks import Job, assert_all_fail, launch, own_rank, run, succeeded
from tests.training import WORKED, OneWeight, Regressor, assert_identical, make_trainer, weights_of


def fit(model_class=OneWeight, strategy=WORKED, **options):
    model = model_class()
    strategy = strategy() if callable(strategy) else strategy
    make_trainer(strategy, **{"max_steps": 8, "limit_val_batches": 0} | options).fit(model)
    return weights_of(model)


class Lamb(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= parameter.detach().norm()
        super().step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sync_every": 0}, "`sync_every` must be a whole number of at least 1"),
        ({"sync_every": 2.5}, "`sync_every` must be a whole number"),
        ({"outer_lr": math.nan}, "`outer_lr` must be a number above 0"),
        ({"outer_momentum": 1}, "below 1"),
        ({"momentum_warmup_steps": -1}, "at least 0"),
        ({"fragments": 31}, r"at most `sync_every` \(30\)"),
        ({"overlap_steps": 30}, r"below `sync_every` \(30\)"),
        ({"compression": "int3"}, "int4"),
        ({"merge": "median"}, "isotropic"),
        ({"outlier_factor": 1}, "above 1, or None"),
        ({"outer_bucket_mb": -1}, "size in MB"),
        ({"outer_backend": "mpi"}, '"gloo" or "nccl"'),
        ({"outer_backend": "nccl", "overlap_steps": 1}, "deadlock"),
        ({"ranks_per_replica": 0}, "`ranks_per_replica`"),
        ({"timeout": 60}, "timedelta"),
        ({"sync_evry": 3}, "no option sync_evry"),
        ({"outer_optimizer": torch.optim.SGD, "outer_lr": 0.1}, "`outer_lr` must be left out"),
        ({"outer_optimizer": torch.optim.LBFGS}, r"\(LBFGS\) must build an element-wise"),
        ({"outer_optimizer": torch.optim.Adafactor}, r"\(Adafactor\) must build an element-wise"),
        ({"outer_optimizer": Lamb}, "another result on two halves"),
    ],
)
def test_options_out_of_range(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DiLoCoStrategy(**options)


def differing_model():
    model = OneWeight()
    model.extra = nn.Parameter(torch.zeros(1 + own_rank()))
    return model


def differing_settings():
    return {"sync_every": 2 + own_rank()}


class Stream(IterableDataset):
    def __init__(self, length, first=0):
        self.items = range(first, first + length)

    def __iter__(self):
        return iter(self.items)


class Uneven(OneWeight):
    def __init__(self, lengths, sized=False):
        super().__init__()
        self.lengths, self.sized = lengths, sized

    def train_dataloader(self):
        length = self.lengths[own_rank()]
        return DataLoader(range(length) if self.sized else Stream(length, 100 * own_rank() + 1))


BAD_RUNS = {
    "layout": ({"strategy": {"ranks_per_replica": 3}}, "world size of 2", "divisor"),
    "nccl": ({"strategy": {"outer_backend": "nccl"}}, "needs CUDA"),
    "models": ({"model_class": differing_model}, "extra is (1,) torch.float32 on rank 0 but (2,)"),
    "settings": ({"strategy": differing_settings}, "sync_every is 2 on rank 0 but 3 on rank 1"),
    "lengths": ({"model_class": partial(Uneven, [3, 5], True), "use_distributed_sampler": False}, "[3, 5] batches"),
    "streams": ({"model_class": partial(Uneven, [3, 5])}, "end of its data", "after 3 batches", "after 4 batches"),
    "streams, overlapped": (
        {"model_class": partial(Uneven, [3, 7]), "strategy": WORKED | {"overlap_steps": 1}},
        "after 3 batches",
    ),
    "streams that end before their limit": (
        {"model_class": partial(Uneven, [3, 5]), "strategy": {"ranks_per_replica": 2}, "limit_train_batches": 6},
        "the end of an epoch at step 3",
        "a batch with more to come",
    ),
    "streams in a replica": (
        {"model_class": partial(Uneven, [3, 5]), "strategy": {"ranks_per_replica": 2}},
        "(ranks [0]) reached the end of its data",
    ),
    "an empty stream": ({"model_class": partial(Uneven, [0, 5])}, "after 0 batches"),
}


@pytest.mark.parametrize("name", BAD_RUNS)
def test_every_rank_gets_the_cause(name):
    options, *phrases = BAD_RUNS[name]
    assert_all_fail(launch(fit, 2, **options), *phrases)


class Unsharded(OneWeight):
    def train_dataloader(self):
        return DataLoader(Stream(9, first=1))


def test_identical_first_batches_and_a_pointless_sync_batchnorm_get_warnings():
    warnings = succeeded(launch(fit, 2, Unsharded, sync_batchnorm=True))[0].warnings
    assert any("identical first batches" in text for text in warnings)
    assert any("`sync_batchnorm` has no effect" in text for text in warnings)
    assert not any("identical" in text for text in succeeded(launch(fit, 2, partial(Uneven, [9, 9])))[0].warnings)


class Vanishes(OneWeight):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def on_train_batch_start(self, batch, batch_idx):
        if (own_rank(), batch_idx) == (1, 3):
            os.kill(os.getpid(), self.number)


@pytest.mark.parametrize(("number", "overlap"), [(signal.SIGKILL, 0), (signal.SIGKILL, 1), (signal.SIGSTOP, 0)])
def test_a_dead_or_frozen_peer_is_an_error_that_names_the_round(number, overlap):
    job = Job(fit, 2, partial(Vanishes, number), WORKED | {"overlap_steps": overlap, "timeout": timedelta(seconds=8)})
    job.processes[0].join(90)
    job.signal(signal.SIGKILL, ranks=[1])
    assert_all_fail(job.wait(timeout=0.1 if job.processes[0].is_alive() else 10)[:1], "lost a peer in round 2")


class Diverges(OneWeight):
    """Inner momentum keeps a NaN alive unless the optimizer is reset."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks
        self.register_buffer("mark", torch.zeros(1))

    def slope(self):
        self.mark += super().slope()
        return math.nan if self.global_step == 0 and own_rank() in self.ranks else super().slope()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=1e-9)


@pytest.mark.parametrize(("data_ranks", "ranks"), [(1, [1]), (2, [3])])
def test_a_diverged_replica_is_left_out_and_restarts(data_ranks, ranks):
    strategy = WORKED | {"ranks_per_replica": data_ranks}
    outcomes = succeeded(launch(fit, 2 * data_ranks, partial(Diverges, ranks), strategy, max_steps=4))
    # Round 1 has replica 0 alone: d = 0.2, and round 2 has both: d = 0.4. The buffer is the first replica's.
    expected = {"weight": torch.tensor([1 - 0.7 * 0.38 - 0.7 * (0.4 + 0.9 * 0.58)]), "mark": torch.tensor([4.0])}
    for outcome in outcomes:
        torch.testing.assert_close(dict(outcome.value), expected)
        assert any("Replica 1 had NaN" in text for text in outcome.warnings)


class DivergesWhileStreaming(Regressor):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (math.nan if (own_rank(), batch_idx) == (1, 2) else 1)


def test_divergence_with_fragments_in_flight_and_error_feedback():
    strategy = {"sync_every": 3, "fragments": 3, "overlap_steps": 2, "compression": "int4"}
    results = run(fit, 2, DivergesWhileStreaming, strategy, max_steps=12)
    assert_identical(*results)
    assert all(value.isfinite().all() for value in results[0].values())


def test_if_all_replicas_diverge_the_run_fails():
    assert_all_fail(launch(fit, 2, partial(Diverges, [0, 1])), "every replica", "step 2")


class SavesOnOneRank(OneWeight):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self.trainer.save_checkpoint("never.ckpt")


def test_saving_on_one_rank_only_is_an_error_and_no_hang():
    assert_all_fail(launch(fit, 2, SavesOnOneRank), "replica 0 (ranks [0]) reached a save")
