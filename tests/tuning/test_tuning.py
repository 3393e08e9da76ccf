"""`tune=True`, on loopback and on capped links."""

import json
import re
import shutil
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_diloco import DiLoCoCheckpoint, DiLoCoStrategy, OuterLoop, StoreExchange
from lightning_diloco.algorithm.settings import TUNABLE, Settings
from lightning_diloco.tuning import cost_model, probes, sites, tuner
from lightning_diloco.tuning.cost_model import CostModel
from tests.ranks import Job, join_process_group, launch, own_rank, run, succeeded
from tests.rigs.tools import wait_until
from tests.rigs.tunnel import far_hosts
from tests.store.sites import Worked, assert_matches, both
from tests.training import WORKED, Regressor, assert_identical, make_trainer, reference, weights_of

PLAIN = {"sync_every": 30, "compression": None, "fragments": 1, "overlap_steps": 0}


def options_of(settings):
    return {name: getattr(settings, name) for name in TUNABLE}


def chosen(mbit, round_trip=0.0, first_step=4, limits=None, **given):
    """For 10 MB and steps of 0.1 s, where a round of 30 may lose 93 ms. Arithmetic takes 11 ms, or 20 to compress.

    `mbit` is the part of the link that the choice counts on. It counts on all but 75 ms of an overlap.
    """
    link = {"bytes_per_second": mbit / 8e-6 / 0.85, "round_trip_seconds": round_trip, "steps": 10**5} | (limits or {})
    job = CostModel(parameters=2_500_000, replicas=2, step_seconds=0.1, pass_seconds=0.001, **link)
    options = options_of(job.choose(Settings.from_options(tune=True, **given), first_step))
    return {name: value for name, value in options.items() if value != PLAIN[name]}


def test_the_mildest_options_that_hide_the_link_are_chosen():
    assert chosen(1000) == {}  # 80 ms
    assert chosen(800) == {"compression": "bf16"}
    assert chosen(160) == {"compression": "int4"}  # 66 ms
    # The round trips take 250 ms whatever the bytes. Three steps hide all but 75 ms of bf16's time, and 50 of int8's.
    assert chosen(800, round_trip=0.1) == {"compression": "int8", "overlap_steps": 3}
    # Four fragments hide 0.9 s with three steps, and 1.3 s with four. int4 takes 0.89 s, and then 1.06 s.
    assert chosen(12) == {"compression": "int4", "fragments": 4, "overlap_steps": 3}
    assert chosen(10) == {"sync_every": 50, "compression": "int4", "fragments": 4, "overlap_steps": 4}


def test_a_long_rounds_overlap_covers_the_pauses_of_tcp():
    # A round of 100 may lose 309 ms. The arithmetic takes 11 ms, the round trips 500, and a pause 500 more.
    # So eight steps of overlap hide 214 ms of the round trips, and 298 ms are lost.
    assert chosen(10**5, round_trip=0.2, compression=None) == {"sync_every": 100, "overlap_steps": 8}


def test_what_the_user_has_set_stays():
    assert chosen(500, compression=None) == {"fragments": 4, "overlap_steps": 1}  # hides 100 of 160 ms
    assert chosen(5, sync_every=30) == {"compression": "int4", "fragments": 4, "overlap_steps": 3}
    assert chosen(20, outer_backend="nccl") == {"sync_every": 200, "compression": "int4"}
    assert chosen(800, overlap_steps=40) == {"sync_every": 41, "overlap_steps": 40}
    # With four fragments of 12 steps, a sync would have been due at step 3.
    assert [chosen(20, first_step=step, sync_every=12, merge="mean")["fragments"] for step in (3, 5)] == [4, 2]
    assert DiLoCoStrategy(tune=True, **PLAIN).settings.to_tune == DiLoCoStrategy().settings.to_tune == ()
    with pytest.raises(ValueError, match="`tune` must be True or False"):
        DiLoCoStrategy(tune="yes")


def test_a_round_is_long_only_in_a_run_that_has_twenty_of_them():
    lengths = {steps: chosen(0.5, limits={"steps": steps}).get("sync_every", 30) for steps in (300, None, 4000, 10**4)}
    assert lengths == {300: 30, None: 50, 4000: 200, 10**4: 500}


def test_the_rules_own_time_counts():
    # 80 ms on the link and 11 of passes were within the 93 that a round may lose. With 50 more, int8 just is.
    assert chosen(1000, limits={"rule_seconds": 0.05}) == {"compression": "int8"}


def test_on_a_cpu_a_round_loses_half_as_much_if_it_can():
    # Of 46 ms, int8 takes 20 on the link, 20 to compress and 5 to send. With 45 more, it is within the usual 93.
    assert chosen(1000, limits={"trains_on_cpu": True}) == {"compression": "int8"}
    assert chosen(1000, limits={"trains_on_cpu": True, "rule_seconds": 0.045, "steps": 300}) == {"compression": "int8"}


def test_options_that_the_free_memory_cannot_hold_are_left_out():
    # With a validation's copy, bf16 takes 2.5 models of 10 MB, overlap 3.5, int4 4, and int4 with overlap 5.
    choices = [chosen(12, limits={"free_bytes": 1e7 * models, "steps": 300}) for models in (0, 3.5, 4, 5)]
    streaming = {"fragments": 4, "overlap_steps": 3}
    bf16, int4 = {"compression": "bf16"}, {"compression": "int4"}
    assert choices == [bf16, bf16 | streaming, int4, int4 | streaming]


def fit_with_changing_steps(first, later, steps):
    """On a link whose sync takes 0.2 s, whatever its bytes. The first ten steps take `first` seconds."""
    tuner.measure_link = lambda *_: (1e12, 0.08)
    probes._time = lambda _: 0.0  # on shared cores, the arithmetic could seem to take as long
    model, seen = Regressor(), []

    def take_time(*_):
        seen.append(options_of(model.trainer.strategy.loop.settings)["sync_every"])
        time.sleep(first if len(seen) <= 10 else later)
        model.trainer.should_stop = len(seen) == 60

    model.on_train_batch_start = take_time
    make_trainer({"tune": True, "overlap_steps": 0}, max_steps=steps, limit_val_batches=0).fit(model)
    return seen[5], seen[-1], weights_of(model)


@pytest.mark.parametrize(
    ("first", "later", "steps", "lengths"),
    [(0, 0.3, 2000, (100, 50)), (0.3, 0, 2000, (50, 100)), (0, 0, 300, (30, 30))],
    ids=["quick at first", "slow at first", "a short run"],
)
def test_first_steps_that_are_unlike_the_rest_do_not_settle_the_choice(first, later, steps, lengths):
    results = run(fit_with_changing_steps, 2, first, later, steps)
    assert [result[:2] for result in results] == [lengths] * 2
    assert_identical(*(result[2] for result in results))


def fit_on_loopback(steps):
    model = Regressor()
    model.on_train_batch_start = lambda *_: time.sleep(0.02)
    # Tests share their cores, and a busy machine's round trip is that of a far link.
    cost_model._NEGLIGIBLE_SECONDS = 5
    trainer = make_trainer("diloco_auto", max_steps=steps, limit_val_batches=0)
    trainer.fit(model)
    return options_of(trainer.strategy.loop.settings), weights_of(model)


@pytest.mark.parametrize("steps", [3, 32])
def test_a_fast_link_gets_plain_diloco(steps):
    outcomes = succeeded(launch(fit_on_loopback, 2, steps))
    for options, weights in (outcome.value for outcome in outcomes):
        assert options == PLAIN
        torch.testing.assert_close(weights, reference(Regressor(), steps))
    assert re.search(r"a step takes \d+ ms, and the link carries .* Mbit/s with a round trip of", outcomes[0].output)
    assert "To repeat: sync_every=30, compression=None, fragments=1, overlap_steps=0." in outcomes[0].output


class Wide(Regressor):
    """370 kB in four large tensors, with buffers, a frozen parameter that changes, and one that thaws."""

    def __init__(self):
        super().__init__(batchnorm=True, size=512)
        self.head = nn.Sequential(nn.Linear(11, 150), *(nn.Linear(150, 150) for _ in range(4)), nn.Linear(150, 3))
        self.average = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.head[0].bias.requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.head[0].bias.requires_grad_(self.global_step >= 2)
        self.average.lerp_(self.head[-1].bias.detach(), 0.5)
        time.sleep(0.02)


def fit_wide(strategy, folder=None, ckpt_path=None):
    saves = [DiLoCoCheckpoint(folder, every_n_train_steps=3, save_top_k=-1, filename="{step}")] if folder else []
    trainer = make_trainer(strategy, max_steps=64, num_nodes=2, limit_val_batches=0, callbacks=saves)
    trainer.fit(model := Wide(), ckpt_path=ckpt_path)
    return options_of(trainer.strategy.loop.settings), weights_of(model)


def tune_repeat_and_resume(link, folder):
    tuner._RETUNE_FACTOR = 1e9  # the tests beside this one change its step time, and it compares single choices
    link.enter()
    join_process_group()
    options, weights = fit_wide({"tune": True, "sync_every": 30}, folder)
    link.shape(10_000)  # where tuning again would choose otherwise
    again = [fit_wide(options), fit_wide("diloco_auto", ckpt_path=folder / "step=9.ckpt")]
    early, from_early = fit_wide("diloco_auto", ckpt_path=folder / "step=3.ckpt")
    return options, weights, again, (from_early, fit_wide(early)[1])


@pytest.mark.system
def test_a_tuned_run_equals_one_with_its_options_and_resumes_exactly(tmp_path):
    with far_hosts(2, 0) as link:
        results = run(tune_repeat_and_resume, 4, link, tmp_path, nodes=2, timeout=280)
    options, weights, _, _ = results[0]
    assert options["sync_every"] == 30 and options["compression"] in ("int8", "int4") and options["overlap_steps"]
    for its_options, its_weights, again, from_early in results:
        assert [its_options, *(each for each, _ in again)] == [options] * 3
        assert_identical(weights, its_weights, *(each for _, each in again))
        assert_identical(*from_early)


def loop_on_far_link(link):
    link.enter()
    join_process_group()

    def train(loop, steps):
        for _ in range(steps):
            time.sleep(0.08 + 0.04 * own_rank())
            model.weight.data += 1 + own_rank()
            loop.step()

    model = nn.Linear(10, 10)
    # The first round won't do: the tuner's meeting lets both replicas come to its first sync at the same moment.
    train(loop := OuterLoop(model, tune=True), 66)
    state = loop.state_dict()
    resumed = OuterLoop(model, tune=True)
    resumed.load_state_dict(state)
    return options_of(loop._loop.settings), options_of(resumed._loop.settings), loop.metrics


@pytest.mark.system
def test_an_outer_loop_hides_a_long_round_trip_and_reports_its_time():
    with far_hosts(1000, 100) as link:
        results = run(loop_on_far_link, 2, link, nodes=2)
    for options, resumed, metrics in results:
        assert options == resumed == results[0][0] and options["overlap_steps"] and options["sync_every"] == 30
        assert metrics["diloco/transfer_seconds"] > 0.15 and metrics["diloco/round"] == 2
        assert metrics["diloco/step_seconds_1"] > 0.12 and metrics["diloco/step_seconds_0"] > 0.08
    assert results[0][2]["diloco/wait_seconds"] > results[1][2]["diloco/wait_seconds"] == 0


def tuned_site(url, replica, seconds_a_request):
    """Site 0's store seems far. Site 1 would choose plain DiLoCo by itself."""
    sites.SiteTuning.measure = lambda *_: (1e9, seconds_a_request)
    model = Regressor()
    model.on_train_batch_start = lambda *_: time.sleep(0.05)
    exchange = StoreExchange(url, replica=replica, replicas=2, min_replicas=2)
    trainer = make_trainer({"tune": True, "exchange": exchange}, max_steps=40, limit_val_batches=0)
    trainer.fit(model)
    return options_of(trainer.strategy.loop.settings), weights_of(model)


def test_the_first_site_chooses_and_the_others_follow(tmp_path):
    first, deadline = Job(tuned_site, 1, tmp_path, 0, 0.05), time.monotonic() + 100
    while not (tmp_path / "tuning.json").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    second = Job(tuned_site, 1, tmp_path, 1, 0.0)
    (first,), (second,) = succeeded(first.wait()), succeeded(second.wait())
    assert first.value[0] == second.value[0] != PLAIN and "follows the run's options" in second.output
    assert_identical(first.value[1], second.value[1])


def test_a_site_measures_its_store_and_leaves_nothing_there(tmp_path):
    site = sites.SiteTuning(StoreExchange(tmp_path, replica=0, replicas=2), timedelta(seconds=60))
    assert min(site.measure(10**6)) > 0 and not list(tmp_path.iterdir())
    assert site.propose(PLAIN) == site.propose(PLAIN | {"fragments": 2}) == site.chosen() == PLAIN


def meet_at_first_step(folder, trainer):
    (folder / f"stepping-{trainer.strategy.replica}").touch()
    wait_until(lambda: len(list(folder.glob("stepping-*"))) == 2, "both sites")


def test_sites_that_tune_side_by_side_keep_their_first_steps(tmp_path):
    given = {"sync_every": 8, "compression": None, "fragments": 1}
    options = {"model": Alike, "max_steps": 16, "actions": {1: partial(meet_at_first_step, tmp_path)}}
    first, second = both(tmp_path / "run", strategy={"tune": True, **given}, **options)
    assert first["steps"] == second["steps"] == list(range(1, 17))
    # Overlap stays within a tenth of a round, so it is 0.
    assert_matches(first, reference(Regressor(), 16, sync_every=8))
    for metrics in first["rounds"].values():
        assert metrics["transfer_seconds"] > 0 and metrics["wait_seconds"] > 0
        # One payload up, and then both down or the merged one.
        assert 1e6 / 8 * metrics["bandwidth_mbit"] * metrics["transfer_seconds"] > 1.9 * metrics["bytes_sent"]


class Alike(Regressor):
    def __init__(self, seed):
        super().__init__()


def test_a_site_that_tunes_follows_the_run_and_not_an_earlier_choice(tmp_path):
    url = shutil.copytree(Path(__file__).parents[1] / "store/sample_v1", tmp_path / "run")
    (url / "tuning.json").write_text(json.dumps({"version": 1, "options": PLAIN}))
    (url / "tuning-1.probe").touch()
    strategy = {name: value for name, value in WORKED.items() if name != "sync_every"} | {"tune": True}
    first, _ = both(url, model=Worked, strategy=strategy, max_steps=6)
    assert first["weights"]["weight"].item() == pytest.approx(-0.2908 - 0.7 * (0.4 + 0.9 * 1.084))
    both(url, model=Worked, strategy=WORKED | {"sync_every": 4}, max_steps=8)
    site = sites.SiteTuning(StoreExchange(url, replica=0, replicas=2), timedelta(seconds=60))
    assert site.chosen() == site.propose(PLAIN) == PLAIN | {"sync_every": 4}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2}', "format version 2, and this release reads up to 1"),
        ('{"version": 1, "opt', "is damaged"),
        ("[]", "is damaged"),
    ],
)
def test_a_choice_that_cannot_be_read_is_refused(tmp_path, content, message):
    (tmp_path / "tuning.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        sites.SiteTuning(StoreExchange(tmp_path, replica=0, replicas=2), timedelta(seconds=60)).chosen()
