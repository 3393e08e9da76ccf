"""What training computes, against hand-worked numbers and the single-process reference."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.ranks import own_rank, run
from tests.training import WORKED, OneWeight, Regressor, assert_identical, make_trainer, reference, weights_of

FAST = {"sync_every": 3, "momentum_warmup_steps": 6}


def fit_one_weight(strategy, model_class=OneWeight, **options):
    model = model_class()
    make_trainer(strategy, limit_val_batches=0, **options).fit(model)
    return model.weight.item()


@pytest.mark.parametrize(
    ("strategy", "steps", "expected"),
    [
        (WORKED, 2, 0.468),
        (WORKED, 4, -0.2908),
        # A last round of one step: d = 0.2, u = 0.56.
        (WORKED, 3, 0.468 - 0.7 * (0.2 + 0.9 * 0.56)),
        # Momentum 0.45, then 0.9.
        ({"sync_every": 2, "momentum_warmup_steps": 4}, 4, 1 - 0.7 * 0.4 * 1.45 - 0.7 * (0.4 + 0.9 * 0.76)),
        ({"merge": "mean"}, 30, 1 - 0.7 * 6 * 1.027),
        # Launched at step 2 and applied at 3, so that the last round holds one step.
        (WORKED | {"overlap_steps": 1}, 4, 0.468 - 0.7 * (0.2 + 0.9 * 0.56)),
    ],
)
def test_the_worked_case(strategy, steps, expected):
    assert run(fit_one_weight, 2, strategy, max_steps=steps) == [pytest.approx(expected, abs=1e-5)] * 2


def fit(model_class, strategy, **options):
    model = model_class(seed=own_rank())
    make_trainer(strategy, **{"max_steps": 11, "limit_val_batches": 0} | options).fit(model)
    return weights_of(model)


def check(results, expected, tolerance=1e-5):
    assert_identical(*results)
    torch.testing.assert_close(results[0], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("replicas", "data_ranks"), [(1, 1), (1, 2), (3, 1), (2, 2)])
def test_any_layout_matches_the_reference(replicas, data_ranks):
    strategy = FAST | {"ranks_per_replica": data_ranks, "outer_bucket_mb": 0.0002}
    results = run(fit, replicas * data_ranks, Regressor, strategy, accumulate_grad_batches=2, gradient_clip_val=0.1)
    check(results, reference(Regressor(), 11, replicas, data_ranks, accumulate=2, clip=0.1, **FAST))


def test_auto_makes_each_node_a_replica():
    check(run(fit, 4, Regressor, FAST, nodes=2, num_nodes=2), reference(Regressor(), 11, 2, 2, **FAST))


@pytest.mark.parametrize(
    "options",
    [
        {"fragments": 3},
        {"fragments": 2, "overlap_steps": 2},
        {"sync_every": 7, "fragments": 7, "overlap_steps": 3},
        {"outer_optimizer": partial(torch.optim.Adam, lr=0.02, eps=0.01), "momentum_warmup_steps": 1000},
    ],
)
def test_streaming_and_outer_optimizers_match_the_reference(options):
    results = run(fit, 2, Regressor, FAST | options | {"offload": True, "outer_bucket_mb": 0})
    check(results, reference(Regressor(), 11, **FAST | options))


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("64-true", torch.float64, 1e-12), ("bf16-true", torch.bfloat16, 0), ("bf16-mixed", torch.float32, 1e-5)],
)
def test_precisions(precision, dtype, tolerance):
    # Powers of two make fused and unfused outer steps round alike, which bf16 would otherwise magnify.
    options = {"sync_every": 3, "momentum_warmup_steps": 0, "outer_momentum": 0.5, "outer_lr": 0.5}
    expected = reference(Regressor().to(dtype), 11, autocast=precision == "bf16-mixed", **options)
    check(run(fit, 2, Regressor, options, precision=precision), expected, tolerance)


@pytest.mark.parametrize(("compression", "tolerance"), [("bf16", 1e-3), ("int8", 2e-3), ("int4", 3e-2)])
def test_compression_stays_close_and_bit_equal(compression, tolerance):
    options = FAST | {"fragments": 2, "overlap_steps": 1}
    results = run(fit, 3, Regressor, options | {"compression": compression})
    exact = reference(Regressor(), 11, replicas=3, **options)
    check(results, exact, tolerance)
    assert (results[0]["head.weight"] - exact["head.weight"]).abs().max() > 1e-5


@pytest.mark.parametrize(("compression", "replicas", "data_ranks"), [("int8", 3, 1), ("int4", 2, 2)])
def test_both_legs_round_as_the_reference_does(compression, replicas, data_ranks):
    """In fp64, where no value lies so near the middle of two levels that the inner steps' rounding would flip it."""
    options = FAST | {"fragments": 2, "overlap_steps": 1, "compression": compression}
    results = run(
        fit, replicas * data_ranks, Regressor, options | {"ranks_per_replica": data_ranks}, precision="64-true"
    )
    check(results, reference(Regressor().double(), 11, replicas, data_ranks, blocks_by_rank=True, **options), 1e-10)


def test_buffers_are_averaged_and_bypass_the_outer_optimizer():
    with_norm = partial(Regressor, batchnorm=True)
    results = run(fit, 2, with_norm, FAST)
    check(results, reference(with_norm(), 11, **FAST))
    assert results[0]["net.1.num_batches_tracked"] == 11


class Quirky(Regressor):
    """Has frozen, unused, tied and channels-last parameters. One thaws at step 5, and one freezes at step 7."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.unused, self.twin, self.twin_again = nn.Linear(2, 2), nn.Linear(3, 3), nn.Linear(3, 3)
        self.twin_again.weight = self.twin.weight
        self.conv = nn.Conv2d(3, 3, 2, padding=1).to(memory_format=torch.channels_last)
        self.net[0].requires_grad_(False)

    def forward(self, inputs):
        hidden = self.twin_again(self.twin(super().forward(inputs)))
        return hidden + self.conv(hidden[:, :, None, None]).mean((2, 3))

    def change_what_trains(self, step):
        self.net[0].weight.requires_grad_(step >= 5)
        self.head.bias.requires_grad_(step < 7)

    def on_train_batch_start(self, batch, batch_idx):
        self.change_what_trains(self.global_step + 1)


class ThawsInsideTheStep(Quirky):
    def on_train_batch_start(self, batch, batch_idx):
        self.head.bias.requires_grad_(self.global_step + 1 < 7)

    def training_step(self, batch, batch_idx):
        self.change_what_trains(self.global_step + 1)
        return self.loss(batch)


@pytest.mark.parametrize(("model_class", "data_ranks"), [(Quirky, 1), (Quirky, 2), (ThawsInsideTheStep, 2)])
def test_frozen_unused_tied_and_thawed_parameters(model_class, data_ranks):
    strategy = FAST | {"ranks_per_replica": data_ranks, "find_unused_parameters": True}
    results = run(fit, 2 * data_ranks, model_class, strategy)
    check(results, reference(Quirky(), 11, 2, data_ranks, before_step=Quirky.change_what_trains, **FAST))
    assert torch.equal(results[0]["net.0.bias"], Quirky().net[0].bias)


class TwoOptimizers(Regressor):
    """The same arithmetic as its parent, by hand. `global_step` advances by two a batch, or not at all."""

    def __init__(self, seed=0, wrapped=True):
        super().__init__(seed)
        self.automatic_optimization, self.wrapped = False, wrapped

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer, scheduler in zip(self.optimizers(self.wrapped), self.lr_schedulers(), strict=True):
            optimizer.step()
            scheduler.step()

    def configure_optimizers(self):
        optimizers = [torch.optim.AdamW(part.parameters(), lr=0.01, eps=1e-4) for part in (self.net, self.head)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95) for optimizer in optimizers]


@pytest.mark.parametrize(("wrapped", "data_ranks"), [(True, 2), (False, 1)])
def test_manual_optimization_counts_one_step_a_batch(wrapped, data_ranks):
    strategy, model_class = FAST | {"ranks_per_replica": data_ranks}, partial(TwoOptimizers, wrapped=wrapped)
    results = run(fit, 2 * data_ranks, model_class, strategy, max_steps=-1, max_epochs=1, limit_train_batches=5)
    check(results, reference(Regressor(), 5, 2, data_ranks, **FAST))


def compiled(seed):
    return torch.compile(Regressor(seed), backend="aot_eager")


def test_a_compiled_model():
    results = [{key.removeprefix("_orig_mod."): v for key, v in each.items()} for each in run(fit, 2, compiled, FAST)]
    check(results, reference(Regressor(), 11, **FAST))


class Overflows(OneWeight):
    def slope(self):
        return float("inf") if (own_rank(), self.global_step) == (1, 0) else super().slope()


def fit_with_scaler():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
    return fit_one_weight(WORKED, Overflows, max_steps=4, plugins=[plugin])


def test_an_overflow_on_one_replica_keeps_the_syncs_aligned():
    # Replica 1 skips its first step, so d = (0.2 + 0.3) / 2 and then 0.4.
    expected = 1 - 0.7 * 0.25 * 1.9 - 0.7 * (0.4 + 0.9 * (0.9 * 0.25 + 0.4))
    assert run(fit_with_scaler, 2) == [pytest.approx(expected, abs=1e-5)] * 2
