"""State that is no gradient is merged as what it is."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.ao import quantization

from tests.checkpoint.test_exact_resume import Noisy, check
from tests.ranks import own_rank, run
from tests.store.sites import both
from tests.training import OneWeight, Regressor, assert_identical, make_trainer, weights_of

ROUNDS = {"sync_every": 4}
OVERLAPPED = {"sync_every": 4, "merge": "mean", "fragments": 1, "overlap_steps": 2}


class Stateful(OneWeight):
    def __init__(self, seed=0):
        super().__init__()
        self.ring = nn.Module()
        self.ring.register_buffer("entries", torch.zeros(5))
        self.ring.register_buffer("position", torch.tensor(0))
        self.calibration = nn.Module()
        self.calibration.register_buffer("scale", torch.tensor(1.0))
        self.seen = []

    def training_step(self, batch, batch_idx):
        replica = self.trainer.strategy.replica
        self.ring.entries[self.ring.position % 5] = 100 * replica + self.global_step
        self.ring.position += 1
        self.seen.append((replica, self.global_step))
        if replica == 1 and self.global_step == 2:
            self.calibration.scale = torch.tensor(0.25)
        return super().training_step(batch, batch_idx)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def fit(model, options, steps=12):
    make_trainer(options, max_steps=steps, limit_val_batches=0).fit(module := model())
    return module.state_dict()


def assert_is_the_first_replicas(state):
    assert (state["ring.entries"].tolist(), state["ring.position"]) == ([10, 11, 7, 8, 9], 12)
    assert state["_extra_state"] == {"seen": [(0, step) for step in range(12)]}
    assert state["calibration.scale"] == 0.25


@pytest.mark.parametrize("options", [ROUNDS, ROUNDS | {"compression": "int4", "fragments": 2}], ids=str)
def test_a_queue_a_measured_scale_and_extra_state_come_whole_from_the_first_replica_that_changed_them(options):
    for state in run(fit, 2, Stateful, options):
        assert_is_the_first_replicas(state)


def test_a_counter_loses_no_step_to_an_overlap():
    assert [state["ring.position"] for state in run(fit, 2, Stateful, OVERLAPPED)] == [12, 12]


class Queued(Stateful):
    get_extra_state, set_extra_state = nn.Module.get_extra_state, nn.Module.set_extra_state


def test_sites_merge_alike(tmp_path):
    first, _ = both(tmp_path, model=Queued, strategy=ROUNDS, max_steps=12)
    assert first["weights"]["ring.entries"].tolist() == [10, 11, 7, 8, 9]
    assert first["weights"]["calibration.scale"] == 0.25


def test_buffers_that_ddp_would_not_broadcast_stay_each_ranks_own():
    first, second = run(fit, 2, Queued, ROUNDS | {"broadcast_buffers": False})
    assert second["ring.entries"].tolist() == [110, 111, 107, 108, 109]
    assert (first["calibration.scale"], second["calibration.scale"]) == (1, 0.25)
    assert first["weight"] == second["weight"]


class OwnHead(OneWeight):
    _ddp_params_and_buffers_to_ignore = ("own.head",)

    def __init__(self):
        super().__init__()
        self.own = nn.ParameterDict({"head": torch.full((1,), float(own_rank()))})

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.own.head.sum() * (1 + own_rank())


@pytest.mark.parametrize("ranks_per_replica", [1, 2])
def test_parameters_that_ddp_ignores_stay_each_ranks_own(ranks_per_replica):
    states = run(fit, 2, OwnHead, ROUNDS | {"ranks_per_replica": ranks_per_replica})
    assert [state["own.head"].item() for state in states] == pytest.approx([0 - 1.2, 1 - 2.4])
    assert states[0]["weight"] == states[1]["weight"]


class Quantized(Regressor):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 11), quantization.DeQuantStub())
        self.net.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(self.net, inplace=True)


def test_observers_that_grow():
    first, second = run(fit, 2, Quantized, ROUNDS)
    assert_identical(first, second)
    assert first["net.1.weight_fake_quant.scale"].shape == (11,)


class RemembersItsBatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = 1.0

    def forward(self, inputs):
        self.level = 0.5 * self.level + inputs.abs().max().item()
        return inputs / self.level

    def get_extra_state(self):
        return torch.tensor(self.level, dtype=torch.float64)

    def set_extra_state(self, state):
        self.level = state.item()


class WithOwnState(Noisy):
    def __init__(self, ignored=()):
        super().__init__()
        self.net.append(RemembersItsBatches())
        self._ddp_params_and_buffers_to_ignore = list(ignored)


@pytest.mark.parametrize(
    ("ignored", "options"), [((), {}), (["head.weight"], {"broadcast_buffers": False}), ((), {"overlap_steps": 1})]
)
def test_each_ranks_own_state_resumes_exactly(tmp_path, ignored, options):
    check(tmp_path, [2, 3, 7], partial(WithOwnState, ignored), options)


class WithABaseline(Noisy):
    """Replaces its frozen copy with a new one at each epoch's end, as REINFORCE does its baseline."""

    def __init__(self):
        super().__init__()
        self.baseline = copy.deepcopy(self.head)

    def loss(self, batch):
        with torch.no_grad():
            weight = self.baseline(torch.ones(11)).sigmoid().mean()
        return super().loss(batch) * weight

    def on_train_epoch_end(self):
        self.baseline = copy.deepcopy(self.head)


def test_a_frozen_copy_that_is_replaced_agrees_and_resumes_exactly(tmp_path):
    first, second = run(fit, 2, WithABaseline, {"sync_every": 3})
    assert_identical(first, second)
    assert first["baseline.weight"].equal(first["head.weight"])
    check(tmp_path, [4, 5, 7, 9], WithABaseline)


def bytes_sent(model):
    (trainer := make_trainer(ROUNDS, max_steps=4, limit_val_batches=0)).fit(module := model())
    return trainer.callback_metrics["diloco/bytes_sent"].item(), weights_of(module)["weight"]


class WithATable(OneWeight):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(1000.0))


def test_state_that_never_changes_sends_nothing():
    assert run(bytes_sent, 2, WithATable) == run(bytes_sent, 2, OneWeight)
