"""OuterLoop under the mistakes and corners of a hand-written loop."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_diloco import OuterLoop, StoreExchange
from tests.engine.test_outer_loop import build
from tests.ranks import join_process_group, run
from tests.training import assert_identical, weights_of


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": [torch.ones(1)]}, "`model` must be"),
        ({"optimizers": "adamw"}, "`optimizers` must be"),
        ({"timeout": 600}, "timedelta"),
        ({"exchange": "s3://bucket/run"}, "`exchange` must be"),
        ({"model": nn.LazyLinear(3)}, "(?i)lazy|uninitialized"),
    ],
)
def test_arguments_are_checked(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        OuterLoop(**{"model": nn.Linear(1, 1)} | arguments)


def test_sample_counts_are_checked_and_converted(tmp_path):
    _, loop, _ = build(0, exchange=StoreExchange(str(tmp_path), replica=0, replicas=1))
    for samples in (math.nan, math.inf, -1, "8", torch.ones(2)):
        with pytest.raises(ValueError, match="`samples` must be a number"):
            loop.step(samples=samples)
    assert [loop.step(samples=samples) for samples in (np.int64(8), torch.tensor(8))] == [False, True]
    loop.finish()


def fail_while_evaluating():
    model, loop, step = build(join_process_group())
    step()
    with pytest.raises(RuntimeError, match="inside `global_weights"), loop.global_weights():
        loop.step()
    local = model.weight.item()
    with loop.global_weights():
        return local, model.weight.item()


def test_an_exception_inside_global_weights_leaves_both_sets_of_weights():
    assert run(fail_while_evaluating, 2) == [pytest.approx((0.9, 1)), pytest.approx((0.7, 1))]


def thaw(tells_of_the_optimizer, bucket_mb):
    rank = join_process_group()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"sync_every": 2, "momentum_warmup_steps": 0, "outer_bucket_mb": bucket_mb}
    loop = OuterLoop(model, optimizer if tells_of_the_optimizer else (), **options)
    for step in range(12):
        model[0].weight.requires_grad_(step >= 3)
        model[1].weight.requires_grad_(not 4 <= step < 8)
        optimizer.zero_grad()
        model(torch.ones(4) + rank).tanh().sum().backward()
        optimizer.step()
        loop.step()
    loop.finish()
    return weights_of(model)


def test_unfreezing_keeps_the_replicas_equal_without_optimizers_too():
    assert_identical(*run(thaw, 2, False, 25))


def test_a_parameter_that_is_frozen_again_fares_alike_at_any_bucket_size():
    torch.testing.assert_close(run(thaw, 2, True, 25), run(thaw, 2, True, 1e-5), rtol=0, atol=1e-6)
