"""Layouts that can't work are refused on every rank, with the cause and the numbers."""

import warnings
from functools import cache, partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_diloco import DiLoCoStrategy, StoreExchange
from lightning_diloco.replica.pipeline.runner import Pipeline
from lightning_diloco.replica.zero1 import ZeRO1
from tests.ranks import own_rank
from tests.replica.models import Tiny, run_each, token_loss, tokens, trainer_for

pytestmark = pytest.mark.sharding

TWO, DATA, TENSOR = {"pipeline": Pipeline(stages=2)}, {"ranks_per_replica": 2}, {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Pipeline(stages=0), "`stages` must be a whole number of at least 1, but is 0"),
        (lambda: Pipeline(stages=2, microbatches=1.5), "`microbatches` must be a whole number"),
        (lambda: Pipeline(stages=2, schedule="zbv"), "'1f1b', 'gpipe'.*'zbv'"),
        (lambda: Pipeline(stages=2, shared=[["embed"]]), "at least two stages"),
        (lambda: Pipeline(stages=2, shared=["embed", "head"]), "must list names.*an entry is 'embed'"),
        (lambda: ZeRO1(all_gather_bucket_mb=-1), "`all_gather_bucket_mb` must be a size in MB"),
        (lambda: DiLoCoStrategy(zero1=True), r"`zero1` must be a `lightning_diloco.ZeRO1\(...\)`"),
        (lambda: DiLoCoStrategy(pipeline=2), "`pipeline` must be a `lightning_diloco.Pipeline"),
        (lambda: DiLoCoStrategy(tensor_parallel_size=0), "`tensor_parallel_size` must be a whole number"),
    ],
)
def test_bad_options(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


Site = partial(DiLoCoStrategy, exchange=StoreExchange("unused", replica=0, replicas=2))


def laid_out(kind, devices, nodes=1, **options):
    strategy = L.Trainer(
        accelerator="cpu", devices=devices, num_nodes=nodes, logger=False, strategy=kind(**options)
    ).strategy
    return strategy.topology


def test_auto_makes_replicas_as_small_as_the_layout_allows_or_one_a_node():
    assert laid_out(DiLoCoStrategy, 8, **TWO, **TENSOR).ranks_per_replica == 4
    assert laid_out(DiLoCoStrategy, 8, nodes=2, **TWO).data_size == 4
    assert laid_out(Site, 4, zero1=ZeRO1()).data_size == 4
    assert laid_out(Site, 8, **TWO, **TENSOR).data_size == 2


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (DiLoCoStrategy, TWO | TENSOR, r"world size of 6 .* replicas of 4 ranks \(2 pipeline stages, tensor size 2"),
        (DiLoCoStrategy, TWO | {"ranks_per_replica": 3}, "3 ranks can't hold 2 pipeline stages"),
        (Site, DATA, "whole job is one replica, but `ranks_per_replica` is 2 of 6"),
    ],
)
def test_sizes_that_do_not_fit(kind, options, message):
    with pytest.raises(ValueError, match=message):
        laid_out(kind, 6, **options)


def step_with(inputs=lambda batch: batch[0], target=lambda batch: batch[1], loss_fn=token_loss, **keywords):
    class Stepping(Tiny):
        def training_step(self, batch, batch_idx):
            return self.trainer.strategy.pipeline_step(inputs(batch), target(batch), loss_fn, **keywords)

    return Stepping()


def with_stages(stages):
    model = Tiny()
    model.configure_pipeline = partial(stages, model)
    return model


def with_optimizer(kind):
    model = Tiny(tensor="rows")
    model.build_optimizer = lambda groups: kind(groups[1]["params"])
    return model


class OverTheWorld(Tiny):
    def configure_model(self):
        fully_shard(self.blocks[0])


class UnevenlyTied(Tiny):
    def tensor_plan(self):
        return {"embed": super().tensor_plan()["embed"]}


class OwnData(Tiny):
    def train_dataloader(self):
        return DataLoader(tokens(8), batch_sampler=[[own_rank()] * 4])


def sharing(*names):
    return {"pipeline": Pipeline(stages=2, shared=[names])}


def refusals():
    """name: (model, the strategy's options, the Trainer's, what the error says)"""
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    return {
        "stage count": (
            Tiny(stages=3),
            TWO,
            {},
            "`Pipeline(stages=2)` doesn't match `configure_pipeline`, which returned 3",
        ),
        "no stages": (with_stages(lambda _: None), TWO, {}, "must return a list of modules"),
        "a stranger": (
            with_stages(lambda m: [m.embed, nn.Linear(6, 11)]),
            TWO,
            {},
            "Stage 1 has parameters that the model",
        ),
        "tie in one stage": (Tiny(), sharing("blocks.0.norm.bias", "blocks.0.down.bias"), {}, "at least two stages"),
        "tie of two shapes": (
            Tiny(),
            sharing("blocks.0.up.bias", "head.bias"),
            {},
            "(10,) torch.float32, not sharded; head.bias is (11,)",
        ),
        "tie of two modules": (Tiny(), sharing("embed", "head"), {}, "modules with the same tensors"),
        "tie of nothing": (Tiny(), sharing("embed.weight", "haed.weight"), {}, "names ['haed.weight']"),
        "tie half sharded": (
            UnevenlyTied(tensor="rows"),
            TENSOR,
            {},
            "head.weight is (11, 6) torch.float32, not sharded",
        ),
        "tie cut by fsdp": (Tiny(fsdp="parts"), DATA, {}, "leave both to one `fully_shard` call"),
        "fsdp over stages": (Tiny(fsdp="root"), TWO, {}, "reaches beyond one pipeline stage"),
        "fsdp over replicas": (OverTheWorld(), {}, {}, "Shard over `self.device_mesh`"),
        "zero1 on fsdp": (Tiny(fsdp="root"), DATA | {"zero1": ZeRO1()}, {}, "ZeRO-1 can't go on top of FSDP2"),
        "zero1 of adafactor": (
            with_optimizer(torch.optim.Adafactor),
            DATA | {"zero1": ZeRO1()},
            {},
            "`Adafactor` failed",
        ),
        "lbfgs": (with_optimizer(torch.optim.LBFGS), TENSOR, {}, "`LBFGS` needs the whole model"),
        "fp16": (Tiny(), TWO, {"plugins": [scaler]}, 'Use "bf16-mixed"'),
        "averaging": (Tiny(), TWO, {"callbacks": [EMAWeightAveraging()]}, "`EMAWeightAveraging` needs the whole model"),
        "sync_batchnorm": (Tiny(fsdp="root"), DATA, {"sync_batchnorm": True}, "convert_sync_batchnorm"),
        "keyword": (step_with(mask=torch.ones(4)), TWO, {}, "got ['mask'], which no stage's `forward` takes"),
        "flat target": (
            step_with(target=lambda batch: batch[1].flatten()),
            TWO,
            {},
            "4 samples in dimension 0, but its shape is (20,)",
        ),
        "two batches": (step_with(lambda batch: batch[0][:, own_rank() :]), TWO, {}, "their batches differ"),
        "failing stage": (step_with(lambda batch: batch[0] + 99), TWO, {}, "index out of range"),
    }


def cautions():
    return {
        "zero1 alone": (Tiny(), {"zero1": ZeRO1()}, {}, "ZeRO-1 has no effect"),
        "fsdp alone": (Tiny(fsdp="root"), {}, {}, "FSDP2 has no effect"),
        "sync_batchnorm alone": (Tiny(), {}, {"sync_batchnorm": True}, "`sync_batchnorm` has no effect"),
        "nothing sharded": (Tiny(), TENSOR, {}, "no parameter is sharded"),
        "own data": (OwnData(), TWO, {"use_distributed_sampler": False}, "got different first batches"),
    }


def attempt(name):
    model, strategy, options, _ = (refusals() | cautions())[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer_for(strategy, max_steps=1, **options).fit(model)
        except Exception as error:
            return str(error), []
    return None, [str(warning.message) for warning in caught]


@cache
def attempts():
    return run_each(2, {name: partial(attempt, name) for name in refusals() | cautions()})


@pytest.mark.parametrize("name", refusals())
def test_a_refusal_reaches_every_rank(name):
    for error, _ in attempts()[name]:
        assert refusals()[name][-1] in error


@pytest.mark.parametrize("name", cautions())
def test_a_layout_that_works_but_is_probably_not_meant_gets_a_warning(name):
    error, caught = attempts()[name][0]
    assert error is None
    assert any(cautions()[name][-1] in message for message in caught)
