"""Tensor parallelism and FSDP2, as users of Lightning's ModelParallelStrategy write them."""

import warnings
from datetime import timedelta
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from lightning_diloco.replica.materialize import materialize
from lightning_diloco.replica.pipeline.runner import Pipeline
from tests.ranks import own_rank
from tests.replica.models import FAST, HIDDEN, Tiny, assemble, check, fit, parts_of, run_each, trainer_for
from tests.training import Regressor, reference

pytestmark = pytest.mark.sharding

TENSOR, DATA = {"tensor_parallel_size": 2}, {"ranks_per_replica": 2}


def alone(model, data_ranks=1, **options):
    return reference(model, 7, replicas=1, data_ranks=data_ranks, **options, **FAST)


class SequenceParallelNorms(Tiny):
    """Replicated DTensors, whose gradients arrive as partial sums. Its optimizer asks for kernels over lists."""

    def configure_model(self):
        mesh = self.device_mesh["tensor_parallel"]
        split = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(0))
        plan = {"norm": SequenceParallel(sequence_dim=0), "up": ColwiseParallel(), "down": RowwiseParallel()}
        for block in self.blocks:
            parallelize_module(block.norm, mesh, split)
            parallelize_module(block, mesh, plan)

    def build_optimizer(self, groups):
        return torch.optim.AdamW(groups, lr=0.01, eps=1e-3, foreach=True)


class Dropping(Tiny):
    def configure_pipeline(self):
        return [self.embed, *self.blocks, nn.Dropout(0.5), self.head]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1:
            self.mid_round = parts_of(self)


class RootOnly(Regressor):
    """Its steps call `forward` inside the root's hooks. One rank's shard of `gain` is empty."""

    def __init__(self):
        super().__init__(batchnorm=True)
        self.gain = nn.Parameter(torch.ones(1))

    def loss(self, batch):
        return super().loss((batch[0] * self.gain, batch[1]))

    def configure_model(self):
        if not isinstance(self, torch.distributed.fsdp.FSDPModule):
            fully_shard(self, mesh=self.device_mesh["data_parallel"])


def fit_root():
    model = RootOnly()
    options = {"limit_val_batches": 1, "num_sanity_val_steps": 1, "val_check_interval": 2}
    trainer = trainer_for(DATA, gradient_clip_val=0.1, **options)
    trainer.fit(model)
    trainer.validate(model, verbose=False)
    assert all(isinstance(parameter, torch.distributed.tensor.DTensor) for parameter in model.parameters())
    return parts_of(model)


class OnMeta(Tiny):
    def __init__(self, **options):
        with torch.device("meta"):
            super().__init__(**options)
        self.register_buffer("real", torch.arange(3.0))

    def on_train_start(self):
        self.at_start = parts_of(self)


def fit_from_meta(strategy, **options):
    model = OnMeta(**options)
    return fit(model, strategy), model.at_start


def mesh_facts():
    model = Tiny(tensor="rows")
    fit(model, TENSOR | {"timeout": timedelta(seconds=77)}, max_steps=1)
    group = model.device_mesh.get_group("tensor_parallel")
    return model.device_mesh.mesh.tolist(), group._get_backend(torch.device("cpu")).options._timeout


def fit_new(build, strategy, **options):
    return fit(build(), strategy, **options)


def fit_with_dropout():
    model = Dropping(tensor="rows", seed=own_rank())
    fit(model, TENSOR, max_steps=3)
    return model.mid_round


ON_META = {
    "tensor": (TENSOR, {"tensor": "rows"}, 1),
    "fsdp": (DATA, {"fsdp": "root"}, 2),
    "pipeline and fsdp": ({"pipeline": Pipeline(stages=2)}, {"fsdp": "parts"}, 1),
}


@cache
def results():
    scenarios = {
        "sequence": partial(fit_new, SequenceParallelNorms, TENSOR, gradient_clip_val=0.5),
        "dropout": fit_with_dropout,
        "root": fit_root,
        "mesh": mesh_facts,
    }
    return run_each(2, scenarios | {name: partial(fit_from_meta, s, **o) for name, (s, o, _) in ON_META.items()})


@pytest.mark.system
def test_sequence_parallel_norms_and_a_foreach_optimizer():
    check(results()["sequence"], alone(SequenceParallelNorms(), clip=0.5))


def test_plain_parameters_stay_equal_when_tensor_ranks_draw_different_dropout():
    weights = assemble(results()["dropout"])
    assert not torch.equal(weights["blocks.0.norm.bias"], Tiny().blocks[0].norm.bias)


def test_fsdp_on_the_lightning_module_with_validation_between_syncs():
    weights, expected = assemble(results()["root"]), alone(RootOnly(), data_ranks=2, clip=0.1)
    # The reference runs both data ranks' batches through one BatchNorm.
    assert weights["net.1.num_batches_tracked"] == 7
    for name, _ in RootOnly().named_parameters():
        torch.testing.assert_close(weights[name], expected[name], rtol=0, atol=1e-5)


def test_the_mesh_has_the_strategys_timeout():
    assert results()["mesh"] == [([[0, 1]], timedelta(seconds=77))] * 2


@pytest.mark.parametrize("name", ON_META)
def test_a_model_built_on_the_meta_device(name):
    at_end, at_start = zip(*results()[name], strict=True)
    start, model = assemble(at_start), Tiny()
    assert start["real"].tolist() == [0, 1, 2]
    assert torch.equal(start["embed.weight"], start["head.weight"])
    assert not torch.equal(*start["blocks.0.up.weight"].split(HIDDEN // 2))
    model.register_buffer("real", torch.zeros(3))
    model.load_state_dict(start)
    check(at_end, alone(model, data_ranks=ON_META[name][2]))


def test_materializing_gives_the_values_of_an_ordinary_build():
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.MultiheadAttention(4, 2), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[3].weight = model[0].weight
        return model

    with torch.device("meta"):
        model = build()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        materialize(model, torch.device("cpu"), shard=None)
    torch.manual_seed(0)
    torch.testing.assert_close(model.state_dict(), build().state_dict(), rtol=0, atol=0)
    assert model[3].weight is model[0].weight


def test_a_tensor_that_nothing_initialises_is_named_and_cannot_pass_for_a_weight():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2))
        model.positions = nn.Parameter(torch.randn(2))
    with pytest.warns(UserWarning, match="initialised positions, built on the meta device"):
        materialize(model, torch.device("cpu"), shard=None)
    assert model.positions.isnan().all()
