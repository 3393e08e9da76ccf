"""The default rule through a store, where one site merges each matrix and publishes its brake with it."""

import signal
from functools import partial

import pytest
import torch
from torch import nn

from lightning_diloco import DiLoCoCheckpoint, OuterLoop, StoreExchange
from lightning_diloco.store.reading import describe_run, read_global_weights
from tests.algorithm.test_spectral import (
    DEFAULT_RULE,
    SHARDED,
    STEPS,
    STREAMING,
    fit_tiny,
    tiny_reference,
)
from tests.ranks import Job, assert_all_fail, join_process_group, succeeded
from tests.reference_rule import ReferenceRule
from tests.replica.models import check
from tests.store.sites import PATIENT, assert_matches, both, die, results, send, start, wait_for_step
from tests.store.test_faults import HASTY, until_member
from tests.store.test_isotropic import round_otherwise
from tests.training import Regressor, assert_identical, dataset, reference

# So that both sites have a matrix to merge.
IN_SLICES = DEFAULT_RULE | {"outer_bucket_mb": 0.001}


@pytest.mark.parametrize(("streaming", "steps"), [({}, 2), ({}, 15), (STREAMING, 15), (STREAMING, 17)])
def test_sites_that_round_unlike_stay_bit_equal_and_match_the_reference(tmp_path, streaming, steps):
    options = {"strategy": IN_SLICES | streaming, "max_steps": steps}
    first, _ = results(start(tmp_path, 0, **options), start(tmp_path, 1, actions={1: round_otherwise}, **options))
    assert_matches(first, reference(Regressor(), steps, **DEFAULT_RULE | streaming), 1e-4)
    assert [metrics["members"] for metrics in first["rounds"].values()] == [2] * -(-steps // 3)
    assert_identical(first["weights"], read_global_weights(tmp_path))


def fit_tiny_site(url, replica, strategy, model):
    exchange = StoreExchange(url, replica=replica, replicas=2, grace_seconds=PATIENT)
    return fit_tiny(strategy | {"exchange": exchange}, **model)


@pytest.mark.sharding
@pytest.mark.system
@pytest.mark.parametrize("layout", ["fsdp", "rows", "pipeline"])
def test_blocks_of_sharded_sites_match_the_reference(tmp_path, layout):
    _, data_ranks, strategy, model = SHARDED[layout]
    jobs = [Job(fit_tiny_site, 2, tmp_path, replica, strategy, model) for replica in (0, 1)]
    parts = [outcome.value for job in jobs for outcome in succeeded(job.wait())]
    check(parts, tiny_reference(2, data_ranks, strategy, by_site=True), 1e-9)


def stop_in_the_opening(folder, options):
    """Both sites save at step 7 and leave. The bucket then has a snapshot, and a sync after it."""
    actions = {7: partial(send, signal.SIGTERM)}
    for job in [start(folder / "store", replica, actions=actions, **options) for replica in (0, 1)]:
        assert "SIGTERM" in job.wait()[0].error


@pytest.mark.parametrize("url", ["store", "another store"])
def test_stopped_sites_resume_exactly_from_the_bucket_or_from_their_checkpoints(tmp_path, url):
    options = {"strategy": IN_SLICES, "max_steps": STEPS, "store": {"snapshot_every_n_rounds": 3}}
    unbroken, _ = both(tmp_path / "unbroken", **options)
    options["callbacks"] = [DiLoCoCheckpoint(tmp_path / "saves")]
    stop_in_the_opening(tmp_path, options)
    resumed, _ = both(tmp_path / url, resume="last", **options)
    assert resumed["steps"][0] == 8
    assert_identical(unbroken["weights"], resumed["weights"])


@pytest.mark.parametrize("rule", [{"outer_lr": 0.5}, {"merge": "isotropic", "outer_momentum": 0.5}])
def test_a_site_that_sets_no_rule_follows_the_runs(tmp_path, rule):
    both(tmp_path, strategy={"sync_every": 3} | rule, max_steps=3)
    before = describe_run(tmp_path)["settings"]
    first, _ = both(tmp_path, strategy={"sync_every": 3}, max_steps=9)
    assert describe_run(tmp_path)["settings"] == before | {"max_steps": 9}
    assert list(first["rounds"]) == [2, 3]


def test_sites_that_set_the_isotropic_constants_take_the_runs_brake_off(tmp_path):
    both(tmp_path, strategy={"sync_every": 3, "merge": "isotropic"}, max_steps=3)
    assert describe_run(tmp_path)["settings"]["brake"]
    unbraked = {"sync_every": 3, "merge": "isotropic", "outer_lr": 2.0}
    assert_all_fail(start(tmp_path, 0, strategy=unbraked, max_steps=3).wait(), "brake is True in the run")
    both(tmp_path, strategy=unbraked, max_steps=6)
    assert describe_run(tmp_path)["settings"]["brake"] is False


def pseudo_gradients():
    """Of three syncs. The last leaves half of the rows alone, and has a few large values.

    They are whole numbers up to 7 in every block of int4, which carries them without an error to feed back.
    """
    generator = torch.Generator().manual_seed(0)
    means = [torch.randint(1, 8, (64, 48), generator=generator).float() for _ in range(3)]
    means[2] = torch.randint(2, (64, 48), generator=generator) * 2.0 - 1
    means[2][::2] = 0
    for mean in means:
        mean[1::2, 0] = 7
    return means


def move_by_hand(url, replica, options, samples):
    join_process_group()
    model, seen = nn.ParameterList([torch.zeros(64, 48)]), []
    exchange = StoreExchange(url, replica=replica, replicas=2, grace_seconds=PATIENT)
    loop = OuterLoop(model, sync_every=1, exchange=exchange, **options)
    for mean in pseudo_gradients():
        model[0].data -= mean
        loop.step(samples=samples)
        seen.append(model[0].detach().clone())
    loop.finish()
    return seen


def by_hand_at_two_sites(url, options, samples):
    jobs = [Job(move_by_hand, 1, url, replica, options, samples[replica]) for replica in (0, 1)]
    first, second = (succeeded(job.wait())[0].value for job in jobs)
    assert_identical(first, second)
    return first


def test_unequal_shares_count_as_fewer_replicas(tmp_path):
    # Shares of 1/4 and 3/4 make 1 / (1/16 + 9/16) replicas.
    expected = -ReferenceRule().update("", None, pseudo_gradients()[0], 1.6, 1)
    torch.testing.assert_close(by_hand_at_two_sites(tmp_path, {}, (1, 3))[0], expected, rtol=0, atol=1e-4)


def test_momentum_moves_the_weights_that_int4_rounds_to_zero_but_not_those_that_nobody_moved(tmp_path):
    _, second, third = by_hand_at_two_sites(tmp_path, {"compression": "int4"}, (1, 1))
    assert torch.equal(third == second, pseudo_gradients()[2] == 0)


def loss_of(weights):
    (model := Regressor()).load_state_dict(weights)
    return model.loss(dataset().tensors).item()


def test_a_site_that_is_killed_in_the_opening_comes_back_to_the_same_weights(tmp_path):
    options = {"store": HASTY, "max_steps": 60, "strategy": IN_SLICES | {"compression": "int4"}}
    doomed = start(tmp_path, 0, actions={5: die}, **options)
    wait_for_step(tmp_path, 0)
    survivor = start(tmp_path, 1, actions={22: partial(until_member, tmp_path, 0)}, **options)
    assert doomed.wait()[0].error == "died"
    wait_for_step(tmp_path, 24)
    first, second = results(start(tmp_path, 0, **options), survivor)
    assert first["steps"][0] > 24 and first["end"] == 60
    assert [second["rounds"][n]["members"] for n in (3, 7, 20)] == [1, 1, 2]
    assert_identical(first["weights"], read_global_weights(tmp_path))
    assert describe_run(tmp_path)["problems"] == []
    assert loss_of(first["weights"]) < 0.5 * loss_of(Regressor().state_dict())


@pytest.mark.system
def test_a_slow_site_keeps_up_through_the_opening_and_the_ending(tmp_path):
    options = {"store": {"grace_seconds": 10}, "max_steps": 90, "strategy": IN_SLICES | {"sync_every": 12}}
    fast, slow = results(start(tmp_path, 0, pace=0.04, **options), start(tmp_path, 1, pace=0.16, **options))
    assert len(fast["steps"]) == 90 and len(slow["steps"]) < 60
    assert all(fast["rounds"][n]["share_0"] > fast["rounds"][n]["share_1"] > 0 for n in (4, 5, 6, 7))
    assert_identical(fast["weights"], read_global_weights(tmp_path))
    assert loss_of(fast["weights"]) < 0.5 * loss_of(Regressor().state_dict())
