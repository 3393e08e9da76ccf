"""Which weights each hook sees, as the docs' table has it, and what becomes of a write."""

import re
from collections import defaultdict
from functools import partial

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.core.hooks import ModelHooks

from tests.ranks import launch, own_rank, run, succeeded
from tests.system.commands import ROOT
from tests.training import OneWeight, make_trainer

PLAIN = {"sync_every": 4, "outer_lr": 1.0, "outer_momentum": 0.0}
OUTSIDE_FIT = re.compile("test|predict|load_checkpoint|exception")
HOOKS = sorted(h for h in {*vars(Callback), *vars(ModelHooks)} if h.startswith("on_") and not OUTSIDE_FIT.search(h))


def documented():
    table = (ROOT / "docs/hooks.md").read_text().partition("| hooks | see |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| (.+?) \| (global|local)", table, re.M)
    return {hook: weights for hooks, weights in rows for hook in re.findall(r"`(on_\w+)`", hooks)}


def look_in_every_hook(path):
    """Three epochs of three steps. The global weight is 1 until step 4, then 0.2, -0.6, and at the end -0.8."""
    model, seen = OneWeight(batches=3), defaultdict(set)

    def look(hook, owner, then, *args, **kwargs):
        seen[hook, owner].add(round(model.weight.item(), 4))
        return then(*args, **kwargs)

    callback = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(path))
    for owner in (model, callback):
        for hook in (hook for hook in HOOKS if hasattr(owner, hook)):
            setattr(owner, hook, partial(look, hook, type(owner).__name__, getattr(owner, hook)))
    make_trainer(PLAIN, max_epochs=3, callbacks=[callback], num_sanity_val_steps=1).fit(model)
    return {(hook, "global" if values <= {1, 0.2, -0.6, -0.8} else "local") for (hook, _), values in seen.items()}


def test_the_table_in_the_docs_holds_for_the_module_and_for_callbacks(tmp_path):
    assert sorted(documented()) == sorted([*HOOKS, "on_exception"])
    seen = run(look_in_every_hook, 2, tmp_path / "x.ckpt")[0]
    assert seen == {(hook, weights) for hook, weights in documented().items() if hook != "on_exception"}


def write_in(hook, step, by_rank=0):
    model = OneWeight(batches=2)

    def write(trainer, *_):
        if trainer.global_step == step:
            model.weight.data.fill_(5 + by_rank * own_rank())

    make_trainer(PLAIN, max_steps=8, callbacks=[LambdaCallback(**{hook: write})]).fit(model)
    return model.weight.item()


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end", "on_train_epoch_start"])
def test_a_write_becomes_the_global_weights(hook):
    outcomes = succeeded(launch(write_in, 2, hook, 4))
    assert [outcome.value for outcome in outcomes] == [pytest.approx(5 - 0.8)] * 2
    assert not any("written" in text for text in outcomes[0].warnings)


def test_a_write_that_costs_local_steps_says_so():
    outcomes = succeeded(launch(write_in, 2, "on_validation_end", 6))
    assert [outcome.value for outcome in outcomes] == [pytest.approx(5 - 0.4)] * 2
    assert any("in the middle of a round" in text for text in outcomes[0].warnings)


def test_unlike_writes_are_averaged():
    assert run(write_in, 2, "on_validation_end", 4, 2) == [pytest.approx(6 - 0.8)] * 2


def test_ranks_that_end_unlike_are_told_which_tensors_differ():
    warnings = succeeded(launch(write_in, 2, "on_train_end", 8, 1))[0].warnings
    assert any("the ranks hold different values of weight" in text and "EMA" in text for text in warnings)
