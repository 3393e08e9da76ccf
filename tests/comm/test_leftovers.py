"""Many runs in one process, as in a sweep."""

import os
from pathlib import Path

import pytest
import torch

from lightning_diloco import OuterLoop
from tests.ranks import join_process_group, own_rank, run
from tests.training import WORKED, OneWeight, make_trainer


def fit():
    os.environ["WORLD_SIZE"] = "2"
    make_trainer(WORKED, max_steps=2, limit_val_batches=0).fit(model := OneWeight())
    return model.weight.item()


def gloo_threads():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return sum("gloo_tcp_loop" in name for name in names)


def groups_after_each_fit():
    return [(fit(), gloo_threads()) for _ in range(4)]


def test_an_ended_run_leaves_only_the_groups_that_the_model_may_still_use():
    for results in run(groups_after_each_fit, 2):
        weights, groups = zip(*results, strict=True)
        assert len(set(weights)) == 1
        # Of the whole job, and of the replica.
        assert groups[3] - groups[1] == 2 * 2 < groups[0]


def sync_after_other_runs():
    join_process_group()
    model = torch.nn.ParameterList([torch.ones(1)])
    loop = OuterLoop(model, sync_every=1, outer_lr=1, outer_momentum=0)
    # One rank holds on to loops that the other has dropped.
    kept = [
        OuterLoop(torch.nn.Linear(1, 1)) if own_rank() else bool(OuterLoop(torch.nn.Linear(1, 1))) for _ in range(3)
    ]
    model[0].data += own_rank()
    loop.step()
    return model[0].item(), len(kept)


def test_a_loop_in_use_keeps_its_groups():
    assert run(sync_after_other_runs, 2) == [(pytest.approx(1.5), 3)] * 2
