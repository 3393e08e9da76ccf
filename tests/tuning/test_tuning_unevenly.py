"""`tune=True` where the steps before the choice are not alike, and a fit after one that failed in a sync."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch
from torch import nn

from lightning_diloco import DiLoCoCheckpoint, OuterLoop, StoreExchange
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.engine.members import DivergedError
from lightning_diloco.engine.transport import PreemptedError
from lightning_diloco.store.transport import StoreTransport
from tests.fabric.loops import Worked, make_fabric
from tests.ranks import join_process_group, launch, own_rank, run, succeeded
from tests.training import Regressor, assert_identical, make_trainer, weights_of

TUNED = {"tune": True, "timeout": timedelta(seconds=60)}


def uneven_loops():
    join_process_group()
    short = OuterLoop(nn.Linear(3, 3), **TUNED)
    for _ in range((8, 3)[own_rank()]):
        short.step()
    short.finish()

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(700, 700).requires_grad_(False))
    thawing = OuterLoop(model, **TUNED)
    for step in range(8):
        model[1].requires_grad_(step >= 4 + own_rank())
        thawing.step()
    thawing.finish()
    return short.steps, thawing.steps


def test_a_replica_may_lag_or_unfreeze_later_at_the_choice():
    assert run(uneven_loops, 2) == [(8, 8)] * 2


def two_steps_of_a_critic():
    fabric = make_fabric(TUNED)
    critic, generator = Worked(fabric), Worked(fabric)
    for each in [critic, critic, generator] * 3:
        time.sleep(0.05)
        each.train(1)
    fabric.strategy.finish()


def test_steps_that_are_counted_together_share_their_time():
    output = succeeded(launch(two_steps_of_a_critic, 2))[0].output
    assert int(re.search(r"a step takes (\d+) ms", output)[1]) >= 50


def preempted_while_joining(folder, is_preempted):
    def join(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        raise PreemptedError(Flag.PREEMPT)

    if is_preempted:
        StoreTransport.join = join
    strategy = TUNED | {"exchange": StoreExchange(folder / "run", replica=0, replicas=1)}
    trainer = make_trainer(strategy, max_steps=12, limit_val_batches=0, callbacks=[DiLoCoCheckpoint(folder / "saves")])
    trainer.fit(Regressor(), ckpt_path="last")
    return trainer.global_step, trainer.strategy.loop.steps


def test_a_site_that_is_preempted_while_it_joins_keeps_its_step(tmp_path):
    assert launch(preempted_while_joining, 1, tmp_path, True)[0].exit_code == 143
    assert run(preempted_while_joining, 1, tmp_path, False) == [(12, 12)]


def fit_again():
    trainer = make_trainer({"sync_every": 2, "timeout": TUNED["timeout"]}, max_steps=8, limit_val_batches=0)
    model = Regressor()
    model.on_before_optimizer_step = lambda *_: model.head.weight.data.fill_(torch.nan)
    with pytest.raises(DivergedError):
        trainer.fit(model)
    trainer.fit(model := Regressor())
    return weights_of(model)


def test_a_trainer_fits_again_after_all_replicas_diverged():
    assert_identical(*run(fit_again, 2))
