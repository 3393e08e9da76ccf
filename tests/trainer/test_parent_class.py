"""What `DDPStrategy` does is still done. One replica of two ranks, with no outer momentum, is DDP."""

import pytest
import torch
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.tuner import Tuner

from lightning_diloco import DiLoCoStrategy
from lightning_diloco.comm.tensors import copy_each
from tests.ranks import assert_all_fail, launch, run
from tests.training import Regressor, StepsByHand, assert_identical, make_trainer, weights_of

ONE_REPLICA = {"ranks_per_replica": 2, "sync_every": 3, "outer_lr": 1.0, "outer_momentum": 0.0}
DDP_OPTIONS = [
    {"static_graph": True},
    {"find_unused_parameters": True},
    {"gradient_as_bucket_view": True},
    {"bucket_cap_mb": 0.0002},
    {"broadcast_buffers": False},
    {"process_group_backend": "gloo"},
]


class Normalized(Regressor):
    def __init__(self):
        super().__init__(batchnorm=True)


class NormalizedByHand(StepsByHand, Normalized):
    pass


def trained(model, strategy, **options):
    make_trainer(strategy, **{"max_steps": 7, "limit_val_batches": 0} | options).fit(module := model())
    return {name: parameter.detach() for name, parameter in module.named_parameters()}


def under_each_option(model):
    return [
        {str(options): trained(model, build(options)) for options in DDP_OPTIONS}
        for build in (lambda options: DDPStrategy(**options), lambda options: ONE_REPLICA | options)
    ]


@pytest.mark.parametrize("model", [Normalized, NormalizedByHand])
def test_every_option_gives_ddps_result(model):
    for ddp, diloco in run(under_each_option, 2, model):
        torch.testing.assert_close(diloco, ddp, rtol=0, atol=1e-6)


@pytest.mark.parametrize("registry", [StrategyRegistry, STRATEGY_REGISTRY], ids=["Trainer", "Fabric"])
def test_each_of_ddps_names_has_its_counterpart(registry):
    names = [name for name in registry if name.startswith("ddp")]
    assert len(names) >= 4
    for name in names:
        strategies = [registry.get(name.replace("ddp", prefix)) for prefix in ("ddp", "diloco", "diloco_ddp")]
        assert len({(strategy._start_method, str(strategy._ddp_kwargs)) for strategy in strategies}) == 1


class Rated(Regressor):
    lr = 0.01

    def __init__(self):
        super().__init__(size=240)


def search_and_fit(ranks_per_replica):
    options = {"ranks_per_replica": ranks_per_replica, "sync_every": 4}
    trainer = make_trainer(options, max_epochs=1, limit_val_batches=0)
    rate = Tuner(trainer).lr_find(model := Rated(), num_training=25, update_attr=False).suggestion()
    assert_identical(weights_of(Rated()), weights_of(model))
    trainer.fit(model)
    make_trainer(options, max_epochs=1, limit_val_batches=0).fit(unsearched := Rated())
    assert_identical(weights_of(unsearched), weights_of(model))
    return rate


@pytest.mark.parametrize("ranks_per_replica", [1, 2])
def test_the_learning_rate_finder_suggests_one_rate_and_changes_nothing(ranks_per_replica):
    first, second = run(search_and_fit, 2, ranks_per_replica)
    assert first == second > 0


class Unscheduled(Regressor):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


CALLBACKS = {
    "pruning": lambda: ModelPruning("l1_unstructured", amount=0.2),
    "averaging": lambda: StochasticWeightAveraging(0.05, swa_epoch_start=2, device=None),
}


def with_callback(name):
    like_ddp = {"sync_every": 1, "outer_lr": 1.0, "outer_momentum": 0.0}
    options = {"max_steps": -1, "max_epochs": 4, "limit_train_batches": 3}
    return [trained(Unscheduled, strategy, callbacks=[CALLBACKS[name]()], **options) for strategy in ("ddp", like_ddp)]


@pytest.mark.parametrize("name", CALLBACKS)
def test_stock_callbacks_that_write_weights_give_ddps_result(name):
    for ddp, diloco in run(with_callback, 2, name):
        torch.testing.assert_close(diloco, ddp, rtol=0, atol=1e-5)


class Validated(Regressor):
    def __init__(self):
        super().__init__()
        self.validated_at = []

    def on_validation_start(self):
        self.validated_at.append(self.global_step)


def validate_by_the_clock():
    options = {"val_check_interval": {"microseconds": 1}, "check_val_every_n_epoch": None, "limit_val_batches": 1}
    make_trainer({"sync_every": 4, "merge": "mean"}, max_steps=10, **options).fit(model := Validated())
    return model.validated_at


def test_a_validation_by_the_clock_comes_at_the_next_sync():
    first, second = run(validate_by_the_clock, 2)
    assert first == second and first[:2] == [4, 8]


class ReadsTheSecondRank(Regressor):
    def training_step(self, batch, batch_idx):
        return self.all_gather(self.loss(batch), sync_grads=True)[1]


def test_an_index_past_the_replica_names_its_cause():
    assert_all_fail(launch(trained, 2, ReadsTheSecondRank, "diloco"), "IndexError", "covers one replica")


def test_an_outer_rate_like_adams_is_refused():
    with pytest.raises(ValueError, match="would learn almost nothing"):
        DiLoCoStrategy(outer_lr=1e-3)


def test_a_copy_of_mixed_dtypes_makes_one_call_for_each():
    sources = [torch.full((2,), 1.5) for _ in range(4)]
    targets = [torch.zeros(2, dtype=dtype) for dtype in (torch.bfloat16, torch.float32) * 2]
    with torch.profiler.profile() as profile:
        copy_each(targets, sources)
    assert sum(event.name == "aten::_foreach_copy_" for event in profile.events()) == 2
    assert all(target.tolist() == [1.5, 1.5] for target in targets)
