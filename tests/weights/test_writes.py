"""The outer step extrapolates only what an optimizer did."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.checkpoint.test_exact_resume import Noisy, check
from tests.ranks import run
from tests.store.sites import both
from tests.training import OneWeight, Regressor, assert_identical, make_trainer, weights_of

STEPS = 40
OPTIONS = [
    {"merge": merge, "compression": compression}
    for merge in ("spectral", "mean", "isotropic")
    for compression in (None, "int4")
]
OPTIONS += [{"compression": "bf16", "fragments": 2, "overlap_steps": 1}]
MASK = (torch.arange(33) % 4 > 0).view(3, 11)


class Constrained(Regressor):
    """Its first layer is clamped, and its head is pruned."""

    def __init__(self, seed=0):
        super().__init__()
        self.scored = []
        self.constrain()

    def constrain(self):
        self.net[0].weight.data.clamp_(min=0)
        self.head.weight.data.mul_(MASK)

    def on_train_batch_end(self, *_):
        self.constrain()

    def on_validation_start(self):
        self.scored.append(weights_of(self))


class ConstrainedInTheOptimizersStep(Constrained):
    on_train_batch_end = Regressor.on_train_batch_end

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.constrain()


def holds(weights):
    return weights["net.0.weight"].min() >= 0 and not weights["head.weight"][~MASK].any()


def broken_constraints(model):
    broken = []
    for options in OPTIONS:
        trainer = make_trainer({"sync_every": 4} | options, max_steps=STEPS, val_check_interval=4, limit_val_batches=1)
        trainer.fit(module := model())
        assert len(module.scored) == STEPS // 4 and module.head.weight[MASK].ne(model().head.weight[MASK]).all()
        broken += [] if all(map(holds, [*module.scored, weights_of(module)])) else [options]
    return broken


@pytest.mark.parametrize("model", [Constrained, ConstrainedInTheOptimizersStep])
def test_a_clamp_and_a_mask_hold_in_validation_and_after_fit_under_every_merge_and_codec(model):
    assert run(broken_constraints, 2, model) == [[], []]


def test_they_hold_at_sites(tmp_path):
    first, _ = both(tmp_path, model=Constrained, strategy={"sync_every": 4, "compression": "int4"}, max_steps=STEPS)
    assert holds(first["weights"])


class Reset(OneWeight):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.other = nn.Parameter(torch.ones(1))

    def training_step(self, batch, batch_idx):
        return (self.weight + self.other).sum() * self.slope()

    def on_train_batch_end(self, *_):
        if self.global_step == 5:
            with torch.no_grad():
                WRITES[self.write](self)


WRITES = {
    "in place": lambda model: model.weight.fill_(5),
    "through data": lambda model: model.weight.data.fill_(5),
    "new data": lambda model: setattr(model.weight, "data", torch.full((1,), 5.0)),
    "a state_dict": lambda model: model.load_state_dict({"weight": torch.full((1,), 5.0)}, strict=False),
}


def reset_in_the_second_round(write):
    options = {"sync_every": 4, "outer_lr": 2.0, "outer_momentum": 0.5, "momentum_warmup_steps": 0}
    make_trainer(options, max_steps=12, limit_val_batches=0).fit(model := Reset(write))
    return model.weight.item(), model.other.item()


@pytest.mark.parametrize("write", WRITES)
def test_a_reset_gets_the_plain_mean_and_loses_its_momentum(write):
    # A step's mean is 0.2. The momentum goes 0.8, 1.2 and 1.4, unless it starts again at 0.8.
    expected = 5 - 3 * 0.2 - 2 * (0.8 + 0.5 * 0.8), 1 - 2 * (3 * 0.8 + 0.5 * (0.8 + 1.2 + 1.4))
    assert run(reset_in_the_second_round, 2, write) == [pytest.approx(expected)] * 2


class FrozenWhenItSteps(OneWeight):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_start(self):
        self.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.requires_grad_(True)
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.requires_grad_(False)
        self.optimizers().step()


def fit(model):
    make_trainer({"sync_every": 4, "merge": "mean"}, max_steps=10, limit_val_batches=0).fit(module := model())
    return weights_of(module)


def test_what_an_optimizer_steps_is_trained_whatever_requires_grad_says():
    assert_identical(*run(fit, 2, FrozenWhenItSteps), *run(fit, 2, OneWeight))


class NoisyAndWritten(Noisy):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def on_train_batch_end(self, *_):
        if self.global_step in self.steps:
            self.head.weight.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize("steps", [range(99), [4]], ids=["always", "once"])
@pytest.mark.parametrize("options", [{}, {"compression": "int4", "fragments": 2, "overlap_steps": 1}], ids=str)
def test_writes_resume_exactly(tmp_path, steps, options):
    check(tmp_path, [2, 3, 4, 5, 6], partial(NoisyAndWritten, steps), options)
