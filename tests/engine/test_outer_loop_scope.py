"""Under `OuterLoop` too, nothing crosses replicas by default, and what does gets a warning."""

from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torchmetrics import SumMetric

from lightning_diloco import OuterLoop
from tests.ranks import join_process_group, own_rank
from tests.replica.forcing import CpuSyncBatchNorm, observed
from tests.replica.models import run_each


def layers():
    model = nn.ModuleList([CpuSyncBatchNorm(1, momentum=1.0), SumMetric(dist_sync_on_step=True)])
    outer, seen = OuterLoop(model, sync_every=10), []
    for _ in range(4):
        model[0](torch.full((2, 1), 1.0 + own_rank()))
        seen = [model[0].running_mean.item(), model[1](10.0 ** own_rank()).item()]
        outer.step()
    outer.finish()
    return [*seen, model[1].compute().item(), len(model[0]._forward_pre_hooks)]


def reduce_every(steps, sync_every=10, to_evaluate=False):
    outer = OuterLoop(nn.Linear(1, 1), sync_every=sync_every)
    for _ in range(12):
        outer.step()
        if outer.steps % steps == 0:
            with outer.global_weights() if to_evaluate else nullcontext():
                dist.all_reduce(torch.zeros(1))
    outer.finish()


def zero():
    model = nn.Linear(1, 1)
    OuterLoop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD))


def with_device_id():
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)  # as Fabric leaves it on a GPU
    return OuterLoop(nn.Linear(1, 1)).replica_context.group.bound_device_id


QUIET = {
    "short epochs": partial(reduce_every, 2),
    "evaluation": partial(reduce_every, 1, to_evaluate=True),
    "after each sync": partial(reduce_every, 2, sync_every=2),
    "no step without a sync": partial(reduce_every, 1, sync_every=1),
    "every step": partial(reduce_every, 1),
}


@cache
def outcomes():
    scenarios = {"layers": layers, "ZeRO": zero, "device_id": with_device_id} | QUIET
    return run_each(2, {"": join_process_group} | {name: partial(observed, each) for name, each in scenarios.items()})


def test_layers_and_metrics_cover_the_replica():
    assert outcomes()["layers"] == [([1, 1, 44, 0], []), ([2, 10, 44, 0], [])]


def test_an_optimizer_that_spans_replicas_is_refused():
    assert all("ZeroRedundancyOptimizer would mix" in error for error, _ in outcomes()["ZeRO"])


def test_no_group_is_split_off_the_worlds_communicator():
    assert [device for device, _ in outcomes()["device_id"]] == [None, None]


@pytest.mark.parametrize("name", QUIET)
def test_the_user_may_run_collectives_over_the_world(name):
    assert outcomes()[name] == [(None, [])] * 2
