"""A run that is left, extended, joined, given other settings, or damaged."""

import re
import signal
import time
from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Timer
from torch import nn

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.storage.folder import Folder
from lightning_diloco.store.reading import describe_run, read_global_weights
from tests.ranks import assert_all_fail, run, succeeded
from tests.rigs.tools import wait_until
from tests.store.sites import (
    FAST,
    Worked,
    assert_matches,
    await_file,
    both,
    results,
    send,
    start,
    touch_and_await,
    wait_for_step,
)
from tests.training import WORKED, Regressor, assert_identical, reference

WORKED_CASE = {"model": Worked, "strategy": WORKED}


def weight_of(result):
    return result["weights"]["weight"].item()


def stop_both(url, step, **options):
    jobs = [start(url, replica, actions={step: partial(send, signal.SIGTERM)}, **options) for replica in (0, 1)]
    assert [job.wait()[0].exit_code for job in jobs] == [143, 143]


def run_out_of_time(trainer):
    (timer,) = (callback for callback in trainer.callbacks if isinstance(callback, Timer))
    timer._duration = 0


def test_max_time_is_one_site_leaving_and_the_end_is_named(tmp_path):
    options = WORKED_CASE | {"max_steps": 12}
    leaver = start(tmp_path, 0, max_time=timedelta(hours=1), actions={6: run_out_of_time}, **options)
    stayer = start(tmp_path, 1, **options)
    (left,), (stayed,) = succeeded(leaver.wait()), succeeded(stayer.wait())
    assert left.value["end"] == 6 and "this site leaves at step 6" in left.output
    assert stayed.value["steps"] == list(range(1, 13)) and "going on without" not in stayed.output
    assert "Replica 1 ended the run at step 12: it reached `max_steps` (12)" in stayed.output

    (late,) = succeeded(start(tmp_path, 0, **options).wait())
    assert not late.value["steps"] and "Replica 1 ended the run at step 12" in late.output
    assert any("NOTHING WILL BE TRAINED" in text for text in late.warnings)


def test_a_dry_run_leaves_the_url_unused(tmp_path):
    (outcome,) = succeeded(start(tmp_path / "run", 1, fast_dev_run=2, max_steps=-1).wait())
    assert outcome.value["steps"] == [1, 2] and not (tmp_path / "run").exists()


def test_an_ended_run_is_extended_and_then_admits_a_third_site(tmp_path):
    url, options = tmp_path / "run", WORKED_CASE | {"callbacks": [DiLoCoCheckpoint(tmp_path)], "resume": "last"}
    url.mkdir()
    (url / "tuning.json").write_text("{}")
    both(url, max_steps=2, **options)
    first, _ = both(url, max_steps=4, **options)
    assert first["steps"] == [3, 4] and weight_of(first) == pytest.approx(-0.2908)
    third = results(*(start(url, r, max_steps=6, store={"replicas": 3}, **options) for r in range(3)))[2]
    # d = (0.2 + 0.6 + 1.0) / 3, and u = 0.9 * 0.76 + 0.6
    assert third["steps"] == [5, 6] and weight_of(third) == pytest.approx(-0.2908 - 0.7 * (0.6 + 0.9 * 1.284))
    assert [replica["samples"] for replica in describe_run(url)["replicas"]] == [6, 6, 2]
    assert (url / "tuning.json").read_text() == "{}"


def test_a_stopped_run_continues_under_other_outer_constants_and_another_schedule(tmp_path):
    stop_both(tmp_path, 3, max_steps=6, **WORKED_CASE)
    first, _ = both(tmp_path, model=Worked, strategy=WORKED | {"sync_every": 6, "outer_lr": 0.5}, max_steps=6)
    # Four steps from 0.468 give d = 0.8, and u = 0.9 * 0.4 + 0.8.
    assert first["steps"] == [3, 4, 5, 6] and weight_of(first) == pytest.approx(0.468 - 0.5 * (0.8 + 0.9 * 1.16))
    assert describe_run(tmp_path)["settings"]["sync_every"] == 6


def test_a_stopped_run_continues_under_other_fragments_and_compression(tmp_path):
    options = {"callbacks": [DiLoCoCheckpoint(tmp_path / "saves")], "resume": "last", "max_steps": 9}
    strategy = FAST | {"fragments": 3, "compression": "int8"}
    stop_both(tmp_path / "run", 6, **options)
    changed, _ = both(
        tmp_path / "run", strategy=strategy, **options | {"callbacks": [DiLoCoCheckpoint(tmp_path / "saves")]}
    )
    assert_identical(changed["weights"], read_global_weights(tmp_path / "run"))
    assert changed["steps"] == [7, 8, 9] and describe_run(tmp_path / "run")["settings"]["fragments"] == 3
    before = reference(Regressor(), 6, **FAST)
    assert all(not torch.allclose(value, before[name], atol=1e-3) for name, value in changed["weights"].items())


@pytest.mark.parametrize("lost", [["manifest.json"], ["*.merged", "0-1/*.slice"]], ids=["manifest", "slices"])
def test_damage_that_nobody_can_replay_past_falls_back_to_the_last_sound_state(tmp_path, lost):
    stop_both(tmp_path, 5, max_steps=6, **WORKED_CASE)
    for pattern in lost:
        (path,) = tmp_path.glob(f"syncs/000000001/{pattern}")
        path.write_bytes(path.read_bytes()[:-1])
    assert len(describe_run(tmp_path)["problems"]) == 1
    with pytest.warns(match="weights of step 2, the last sound state"):
        assert read_global_weights(tmp_path)["weight"].item() == pytest.approx(0.468)
    for job in [start(tmp_path, replica, max_steps=6, **WORKED_CASE) for replica in (0, 1)]:
        (outcome,) = succeeded(job.wait(60))
        assert "falls back to the last sound state, from step 2" in outcome.output
        assert outcome.value["steps"] == [5, 6] and weight_of(outcome.value) == pytest.approx(-0.2908)
    assert describe_run(tmp_path)["problems"] == []


def test_a_damaged_merged_slice_is_merged_again(tmp_path):
    stop_both(tmp_path, 5, max_steps=6, **WORKED_CASE)
    next(tmp_path.glob("syncs/000000001/*.merged")).write_bytes(b"")
    first, _ = both(tmp_path, max_steps=6, **WORKED_CASE)
    assert weight_of(first) == pytest.approx(-0.2908 - 0.7 * (0.4 + 0.9 * 1.084))


class Adapted(Regressor):
    """A frozen base of 4 MB beside the trained layers."""

    def __init__(self, seed, base_seed=0, width=1000):
        super().__init__(seed)
        base = torch.randn(width, width, generator=torch.Generator().manual_seed(base_seed))
        self.base = nn.Parameter(base, requires_grad=False)


def test_a_frozen_base_that_every_site_has_is_never_moved(tmp_path):
    first, _ = both(tmp_path, model=Adapted, max_steps=3)
    assert describe_run(tmp_path)["bytes"] < 50_000
    with pytest.warns(match="frozen base are left out"):
        assert read_global_weights(tmp_path).keys() == first["weights"].keys() - {"base"}


def test_a_site_with_another_base_is_refused_and_the_run_goes_on(tmp_path):
    options = {"max_steps": 3, "store": {"min_replicas": 2}}
    first = start(tmp_path, 0, model=Adapted, **options)
    wait_for_step(tmp_path, 0)
    other = start(tmp_path, 1, ranks=2, model=partial(Adapted, base_seed=1), **options)
    assert_all_fail(other.wait(), "frozen base differ", "same revision")
    results(first, start(tmp_path, 1, model=Adapted, **options))


def test_a_small_base_is_refused_unless_another_seed_explains_it(tmp_path):
    small = partial(Adapted, width=10)
    alone = {"max_steps": 3, "store": {"replicas": None}}
    results(start(tmp_path, 0, model=small, **alone))
    assert_all_fail(start(tmp_path, 0, model=partial(small, base_seed=1), **alone).wait(), "frozen base differ")
    (other,) = start(tmp_path, 1, model=partial(small, base_seed=1), **alone).wait()
    assert other.error is None and any("now have the run's values" in warning for warning in other.warnings)


class Thawing(Regressor):
    """The second site trains a layer more from its second step on."""

    def __init__(self, seed):
        super().__init__(0)
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, *_):
        self.net[0].requires_grad_(self.trainer.strategy.replica == 1 and self.global_step >= 1)


def test_members_that_have_trained_different_parameters_are_merged_by_name(tmp_path):
    options = {"model": Thawing, "strategy": FAST | {"outer_bucket_mb": 0.001, "outlier_factor": None}, "max_steps": 3}
    first, _ = both(tmp_path, **options)
    models = []

    def thaw(model, step):
        models.extend([model] * (model not in models))
        # The reference goes by the first replica for what is trainable, so that one gets zero gradients instead.
        model.net[0].requires_grad_(step >= 2)
        if step == 2 and model is models[0]:
            for parameter in model.net[0].parameters():
                parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

    assert_matches(first, reference(Thawing(0), 3, before_step=thaw, **FAST))


def train_alone(path):
    trainer = L.Trainer(max_steps=2, logger=False, enable_checkpointing=False, limit_val_batches=0, accelerator="cpu")
    trainer.fit(Regressor())
    trainer.save_checkpoint(path)


def test_an_ordinary_checkpoint_at_only_some_sites_is_refused(tmp_path):
    run(train_alone, 1, tmp_path / "start.ckpt")
    options = {"max_steps": 5, "store": {"grace_seconds": 0.5}}
    succeeded(start(tmp_path / "run", 0, resume=tmp_path / "start.ckpt", **options).wait())
    assert_all_fail(start(tmp_path / "run", 1, **options).wait(), "began at `global_step` 2, and this site at 0")


def begin_meanwhile(url, path, trainer):
    path.with_name("stepping").touch()
    wait_for_step(url, 0)


def test_an_ordinary_checkpoint_at_only_some_sites_is_refused_after_tuning_too(tmp_path):
    run(train_alone, 1, path := tmp_path / "start.ckpt")
    url, options = tmp_path / "run", {"max_steps": 9, "store": {"grace_seconds": 0.5}}
    tuner = start(url, 1, strategy=FAST | {"tune": True}, actions={1: partial(begin_meanwhile, url, path)}, **options)
    await_file(tmp_path / "stepping")
    succeeded(start(url, 0, resume=path, **options).wait())
    assert_all_fail(tuner.wait(), "began at `global_step` 2, and this site at 0")


def download_slowly(trainer):
    read = Folder.read_small
    Folder.read_small = lambda folder, name, *limit: (
        time.sleep(0.5 * name.endswith(("slice", "merged"))),
        read(folder, name, *limit),
    )[1]


@pytest.mark.system
def test_a_site_with_a_slow_download_keeps_contributing_and_is_told_what_to_change(tmp_path):
    options = {"strategy": {"sync_every": 10}, "max_steps": 100, "pace": 0.02, "store": {"grace_seconds": 8}}
    jobs = start(tmp_path, 0, **options), start(tmp_path, 1, actions={1: download_slowly}, **options)
    fast, slow = (succeeded(job.wait())[0] for job in jobs)
    assert all(metrics["members"] == 2 for metrics in fast.value["rounds"].values())
    assert len(slow.value["steps"]) > 80 or "Restart all sites with `sync_every` at" in slow.output


def test_a_site_whose_download_outlasts_the_grace_time_is_told_what_to_change(tmp_path):
    options = {"strategy": {"sync_every": 5}, "max_steps": 150, "pace": 0.02, "store": {"grace_seconds": 0.3}}
    slow = start(tmp_path, 0, actions={1: download_slowly}, **options)
    wait_for_step(tmp_path, 0)
    fast = start(tmp_path, 1, **options)
    assert "Set `grace_seconds` to at least" in succeeded(slow.wait())[0].output
    succeeded(fast.wait())


def test_a_site_logs_who_comes_and_who_leaves(tmp_path):
    url, options = tmp_path / "run", WORKED_CASE | {"max_steps": 20, "store": {"replicas": None}}
    host = start(url, 0, actions={5: partial(await_file, tmp_path / "go")}, **options)
    wait_for_step(url, 4)
    guest = start(url, 1, max_time=timedelta(hours=1), actions={10: run_out_of_time}, **options)
    wait_until(lambda: list(url.glob("syncs/*/1-1.idle")), "the guest's request for samples")
    (tmp_path / "go").touch()
    lines = [line for line in succeeded(host.wait())[0].output.splitlines() if line.startswith("DiLoCo")]
    succeeded(guest.wait())
    assert len(lines) == 4 and "replica 1 has joined" in lines[1] and "replica 1 has left" in lines[2], lines


def test_a_site_that_was_once_late_is_logged_when_it_leaves(tmp_path):
    url, options = tmp_path / "run", WORKED_CASE | {"max_steps": 120, "pace": 0.05, "store": {"grace_seconds": 1}}
    actions = {1: partial(touch_and_await, tmp_path, 1), 3: partial(await_file, tmp_path / "go"), 90: run_out_of_time}
    host = start(url, 0, actions={1: partial(touch_and_await, tmp_path, 0)}, **options)
    guest = start(url, 1, max_time=timedelta(hours=1), actions=actions, **options)
    wait_for_step(url, 6)
    (tmp_path / "go").touch()
    output = succeeded(host.wait())[0].output
    succeeded(guest.wait())
    assert re.search(r"going on without replicas \[1\].*replica 1 has joined.*replica 1 has left", output, re.S), output
