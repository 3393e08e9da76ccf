"""What would fall back on the world's group stays in the replica, is refused, or gets a warning."""

import copy
import pickle
import tempfile
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, ones
from torchmetrics import SumMetric

from tests.ranks import own_rank
from tests.replica.forcing import (
    CpuSyncBatchNorm,
    RegistersHooks,
    dtensor_rng_tracking,
    observed,
    steps_that_use_the_world,
)
from tests.replica.models import FAST, Tiny, fit, run_each, trainer_for
from tests.training import OneWeight, Regressor, make_trainer, reference, weights_of

DATA = {"ranks_per_replica": 2}


class Sloped(OneWeight):
    """The gradient is the rank plus one."""

    def slope(self):
        return 1.0 + own_rank()

    def on_before_optimizer_step(self, optimizer):
        self.scored.append(self.weight.grad.item())


def gradients_under(hook, state=None, wrapper=None, layout=DATA):
    trainer_for({})  # restores the variables that the last Trainer removed
    options = {"ddp_comm_hook": hook, "ddp_comm_state": state() if state else None, "ddp_comm_wrapper": wrapper}
    make_trainer(RegistersHooks(**FAST, **layout, **options), max_steps=4, limit_val_batches=0).fit(model := Sloped())
    return model.scored


def hook_that_spares_the_default_group(group, bucket):
    assert group not in (None, dist.group.WORLD)
    return hooks.allreduce_hook(group, bucket)


def group_across_replicas():
    return [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][own_rank() % 2]


HOOKS = {
    "fp16": (hooks.fp16_compress_hook,),
    "the world by name": (hooks.allreduce_hook, lambda: dist.group.WORLD),
    "a wrapper": (hooks.allreduce_hook, None, hooks.fp16_compress_wrapper),
    "PowerSGD": (powerSGD_hook, partial(PowerSGDState, None, start_powerSGD_iter=2)),
}


def fit_with_sync_batchnorm():
    model = Regressor(batchnorm=True)
    model.net[1] = CpuSyncBatchNorm(17)
    trainer_for({}).fit(model)
    return weights_of(model)


class Summing(OneWeight):
    def __init__(self):
        super().__init__(batches=2)
        self.total, self.seen = SumMetric(dist_sync_on_step=True), []

    def add(self, metric):
        return metric(10.0 ** own_rank()).item()

    def training_step(self, batch, batch_idx):
        pickle.dumps(self.total)
        self.seen.append(self.add(self.total if batch_idx else copy.deepcopy(self.total)))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.add(self.total))

    def on_train_epoch_end(self):
        self.seen.append(self.total.compute().item())


def sums():
    trainer_for(DATA, max_steps=2, limit_val_batches=1).fit(model := Summing())
    return model.seen, len(model.total._forward_pre_hooks)


def with_optimizer(build):
    model = Sloped()
    model.configure_optimizers = lambda: build(model.parameters())
    trainer_for({}).fit(model)


def post_local_optimizer(parameters):
    return {"optimizer": PostLocalSGDOptimizer(torch.optim.SGD(parameters), PeriodicModelAverager(period=4))}


class Drawing(Tiny):
    """Only the first replica draws, as only some stages of a pipeline would."""

    def configure_model(self):
        super().configure_model()
        self.drawn = None
        if self.trainer.strategy.replica == 0:
            values = ones(3, device_mesh=self.device_mesh["tensor_parallel"], placements=[Replicate()])
            self.drawn = values.normal_().to_local()


def draws():
    model = Drawing(tensor="rows")
    torch.manual_seed(own_rank())
    with dtensor_rng_tracking():
        fit(model, {"tensor_parallel_size": 2}, max_steps=1)
    return model.drawn


def all_reduce(_):
    dist.all_reduce(torch.zeros(1))


def compute(module):
    module.total.update(1.0)
    module.total.compute()


def fit_calling(action, hook="training_step", when=lambda trainer: True, **options):
    def call(self, *args):
        if when(self.trainer):
            action(self)
        return getattr(Sloped, hook)(self, *args)

    model = type("Calling", (Sloped,), {hook: call})(batches=6)
    model.total = SumMetric()
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder, every_n_train_steps=2)
        trainer_for({"sync_every": 5}, callbacks=[saver] * (hook == "on_save_checkpoint"), max_steps=7, **options).fit(
            model
        )


QUIET = {
    "validation": partial(fit_calling, compute, "validation_step", limit_val_batches=1, val_check_interval=3),
    "an epoch's end": partial(fit_calling, compute, "on_train_epoch_end"),
    "an epoch's last batch": partial(fit_calling, compute, when=lambda trainer: trainer.is_last_batch),
    "a round's last step": partial(fit_calling, compute, when=lambda trainer: trainer.global_step % 5 == 4),
    "a save": partial(fit_calling, compute, "on_save_checkpoint"),
}


WITH_TWO_RANKS_A_REPLICA = {
    **{name: partial(gradients_under, *options) for name, options in HOOKS.items()},
    "across": partial(gradients_under, hooks.allreduce_hook, group_across_replicas),
    "sums": sums,
    "draws": draws,
}
WITH_ONE = {
    "no DDP": partial(gradients_under, hooks.fp16_compress_hook, layout={}),
    "one replica": partial(gradients_under, hook_that_spares_the_default_group),
    "post-local": partial(gradients_under, post_localSGD_hook, partial(PostLocalSGDState, None, None, 2)),
    "post-local optimizer": partial(with_optimizer, post_local_optimizer),
    "ZeRO": partial(with_optimizer, partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD)),
    "batchnorm": fit_with_sync_batchnorm,
    "once": partial(fit_calling, all_reduce, "on_train_batch_end", lambda trainer: trainer.global_step == 2),
    **QUIET,
}


def observe(name):
    with steps_that_use_the_world() as batches:
        return *observed((WITH_ONE | WITH_TWO_RANKS_A_REPLICA)[name]), batches


@cache
def launched(size):
    names = WITH_ONE if size == 2 else WITH_TWO_RANKS_A_REPLICA
    return run_each(size, {name: partial(observe, name) for name in names})


def outcomes(name):
    return launched(2 if name in WITH_ONE else 4)[name]


def results(name):
    """Of a scenario in which nothing may use the world."""
    assert outcomes(name)[0][2] == []
    return [result for result, *_ in outcomes(name)]


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.system
def test_a_comm_hook_averages_over_the_replica(name):
    assert results(name) == [[mean] * 4 for mean in (1.5, 1.5, 3.5, 3.5)]


def test_a_single_replica_uses_its_own_group_too_which_on_a_gpu_is_the_one_with_nccl():
    assert results("one replica") == [[1.5] * 4] * 2


def test_a_comm_hook_without_ddp_gets_a_warning():
    assert results("no DDP") == [[slope] * 4 for slope in (1, 2)]
    assert any("`ddp_comm_hook` has no effect" in message for message in outcomes("no DDP")[0][1])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("across", "`ddp_comm_state` has a process group of the ranks"),
        ("post-local", "Post-local SGD averages"),
        ("post-local optimizer", "PostLocalSGDOptimizer would mix the replicas' weights"),
        ("ZeRO", "ZeroRedundancyOptimizer would mix the replicas' weights"),
    ],
)
def test_what_cannot_be_scoped_is_refused_on_every_rank(name, cause):
    assert all(cause in error for error in results(name))


def test_a_sync_batchnorm_in_the_model_covers_only_the_replica():
    for weights in results("batchnorm"):
        torch.testing.assert_close(weights, reference(Regressor(batchnorm=True), 7, **FAST), rtol=0, atol=1e-5)


def test_a_metric_covers_the_replica_in_a_step_and_all_ranks_elsewhere():
    assert results("sums") == [([own, own, 1111, 2222], 0) for own in (11, 11, 1100, 1100)]


def test_random_dtensors_involve_only_the_tensor_ranks_which_draw_alike():
    first, second, *others = results("draws")
    assert torch.equal(first, second) and first.unique().numel() == 3 and others == [None, None]


def test_a_collective_of_the_users_own_over_the_world_runs_as_under_ddp():
    assert [(result, batches) for result, _, batches in outcomes("once")] == [(None, [1])] * 2


@pytest.mark.parametrize("name", QUIET)
def test_where_the_replicas_meet_anyway_the_world_may_be_used(name):
    assert [result for result, *_ in outcomes(name)] == [None, None]
