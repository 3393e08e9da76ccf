"""Sites that are slow, late, killed, frozen, pre-empted, cut off or wrong, as real processes."""

import signal
from datetime import timedelta
from functools import partial

import pytest
import torch

from lightning_diloco import DiLoCoCheckpoint, load_global_weights
from lightning_diloco.algorithm.rule import Rule
from lightning_diloco.storage.folder import Folder
from lightning_diloco.store.reading import describe_run, read_global_weights
from tests.ranks import assert_all_fail, succeeded
from tests.rigs.proxy import DROP, DROP_REPLY
from tests.rigs.tools import wait_until
from tests.store.sites import (
    FAST,
    Worked,
    assert_matches,
    await_file,
    both,
    die,
    results,
    send,
    start,
    wait_for_step,
)
from tests.training import WORKED, Regressor, assert_identical, reference

HASTY = {"grace_seconds": 2, "snapshot_every_n_rounds": 2}


def until_member(url, replica, trainer):
    """Keeps a site's steps slow until `replica` has contributed anew, however long that one takes to start."""
    script, before = trainer.callbacks[1], describe_run(url)["replicas"][replica]["samples"]

    def check(trainer):
        if describe_run(url)["replicas"][replica]["samples"] > before:
            script.pace = 0
        else:
            script.actions[trainer.global_step + 4] = check

    script.pace = 0.3
    check(trainer)


@pytest.mark.system
def test_a_killed_site_restarts_without_a_checkpoint_at_the_current_step(bucket):
    url = f"{bucket.url}/run"
    options = {"store": HASTY, "max_steps": 60, "strategy": FAST | {"compression": "int4"}}
    doomed = start(url, 0, actions={5: die}, **options)
    wait_for_step(url, 0)
    survivor = start(url, 1, actions={22: partial(until_member, url, 0)}, **options)
    assert doomed.wait()[0].error == "died"
    wait_for_step(url, 24)
    first, second = results(start(url, 0, **options), survivor)
    assert first["steps"][0] > 24 and first["end"] == 60
    assert first["rates"] == pytest.approx({step: 0.01 * 0.95 ** (step - 1) for step in first["steps"]})
    assert [second["rounds"][n]["members"] for n in (3, 4, 5, 6, 7, 20)] == [1] * 5 + [2]
    assert_identical(first["weights"], read_global_weights(url))
    # Twenty rounds and the end, of which two snapshot intervals are left, or three if one was being loaded.
    assert len({key.split("/")[2] for key in bucket.names("run/syncs")}) <= 7
    assert describe_run(url)["problems"] == []


@pytest.mark.system
def test_a_frozen_site_is_waited_for_once_and_catches_up(tmp_path):
    options = {"store": HASTY, "max_steps": 60, "strategy": FAST | {"fragments": 3, "overlap_steps": 1}}
    sleeper = start(tmp_path, 0, actions={5: partial(send, signal.SIGSTOP)}, **options)
    wait_for_step(tmp_path, 0)
    survivor = start(tmp_path, 1, actions={25: partial(until_member, tmp_path, 0)}, **options)
    wait_for_step(tmp_path, 27)
    wait_until(lambda: not (tmp_path / "syncs/000000010").exists(), "the clean-up of what the sleeper has missed")
    sleeper.signal(signal.SIGCONT)
    (woken,), (stayed,) = succeeded(sleeper.wait()), succeeded(survivor.wait())
    assert stayed.output.count("going on without replicas [0]") == 1
    assert "reloads the run's state from a snapshot" in woken.output
    assert not set(range(10, 25)) & set(woken.value["steps"])
    assert woken.value["end"] == 60 and stayed.value["rounds"][20]["members"] == 2
    assert_identical(woken.value["weights"], stayed.value["weights"])


@pytest.mark.parametrize("streaming", [{}, {"fragments": 2, "overlap_steps": 6}], ids=["blocking", "streaming"])
@pytest.mark.system
def test_a_slow_site_sends_what_it_has(tmp_path, streaming):
    options = {"store": {"grace_seconds": 10}, "max_steps": 72, "strategy": {"sync_every": 12, **streaming}}
    fast, slow = results(start(tmp_path, 0, pace=0.04, **options), start(tmp_path, 1, pace=0.16, **options))
    assert len(fast["steps"]) == 72 and len(slow["steps"]) < 40
    assert all(fast["rounds"][n]["share_0"] > fast["rounds"][n]["share_1"] > 0 for n in (3, 4, 5))


def test_sites_that_are_all_preempted_continue_exactly(tmp_path):
    strategy = FAST | {"sync_every": 4, "fragments": 2, "compression": "int4"}
    unbroken, _ = both(tmp_path / "unbroken", strategy=strategy)
    options = {"strategy": strategy, "callbacks": [DiLoCoCheckpoint(tmp_path / "saves")], "resume": "last"}
    jobs = [start(tmp_path / "run", r, actions={7: partial(send, signal.SIGTERM)}, **options) for r in (0, 1)]
    assert [job.wait()[0].exit_code for job in jobs] == [143, 143]
    assert not describe_run(tmp_path / "run")["ended"]
    assert_identical(read_global_weights(tmp_path / "run"), load_global_weights(tmp_path / "saves/replica-1/last.ckpt"))
    resumed, _ = both(tmp_path / "run", **options)
    assert resumed["steps"] == [8, 9, 10, 11]
    assert_identical(unbroken["weights"], resumed["weights"])


def test_checkpoints_carry_a_run_over_to_a_new_store(tmp_path):
    options = {"callbacks": [DiLoCoCheckpoint(tmp_path / "saves")], "resume": "last"}
    both(tmp_path / "old", max_steps=6, **options)
    first, _ = both(tmp_path / "new", **options)
    assert first["steps"] == [7, 8, 9, 10, 11]
    assert_matches(first, reference(Regressor(), 11, **FAST))


def test_a_site_is_preempted_while_it_waits(tmp_path):
    options = {"callbacks": [DiLoCoCheckpoint(tmp_path / "saves")], "resume": "last", "ranks": 2}
    url = tmp_path / "run"
    early = start(url, 0, **options)
    wait_until(lambda: list(url.glob("syncs/*/0-1.ready")), "the first marker")
    early.signal(signal.SIGTERM, ranks=[1])
    assert [outcome.exit_code for outcome in early.wait(60)] == [143, 143]
    first, _ = both(url, **options)
    assert first["steps"][0] == 4
    assert_matches(first, reference(Regressor(), 11, data_ranks=2, by_site=True, **FAST))


@pytest.mark.parametrize("last_step", [5, 11], ids=["midway", "at the last sync"])
@pytest.mark.system
def test_too_few_sites_wait_say_so_and_fail_with_their_state_saved(tmp_path, last_step):
    options = {"store": {"min_replicas": 2}, "default_root_dir": tmp_path, "resume": "last"}
    url = tmp_path / "run"
    other = start(url, 1, actions={last_step: partial(await_file, tmp_path / "go")}, **options)
    wait_until((url / "replicas/1").exists, "replica 1")
    (alone,) = start(url, 0, strategy=FAST | {"timeout": timedelta(seconds=3)}, **options).wait()
    assert_all_fail([alone], "TimeoutError", "only [0] are ready", "`min_replicas` is 2")
    assert "has waited 2 s for more replicas" in alone.output
    again = start(url, 0, **options)
    wait_until(lambda: list(url.glob("syncs/*/0-2.ready")), "the payload to be sent again")
    (tmp_path / "go").touch()
    first, _ = results(again, other)
    assert first["steps"] == list(range(min(last_step + 1, 11) + 1, 12))
    assert_matches(first, reference(Regressor(), 11, **FAST))


@pytest.mark.system
def test_store_errors_and_a_cut_change_nothing(bucket, proxy):
    faults = [
        proxy.fail(DROP_REPLY, method="PUT", path="manifest", times=2),
        proxy.fail(503, method="PUT", path=r"syncs/.*slice", times=2),
        proxy.fail(DROP, method="GET", path=r"syncs/.*slice", times=2),
    ]
    jobs = [start(f"{bucket.url}/run", replica) for replica in (0, 1)]
    wait_until(lambda: bucket.names("run/syncs/000000001"), "the second round")
    cut = proxy.fail(403)
    wait_until(lambda: cut.hits > 8, "retries")
    proxy.heal()
    first, _ = results(*jobs)
    assert all(fault.hits for fault in faults)
    assert_matches(first, reference(Regressor(), 11, **FAST))


@pytest.mark.system
def test_a_site_that_is_cut_off_for_good_fails_with_its_state_saved(bucket, proxy, tmp_path):
    proxy.pause(path=r"syncs/.*slice")
    options = {"strategy": FAST | {"timeout": timedelta(seconds=4)}, "default_root_dir": tmp_path}
    assert_all_fail(start(f"{bucket.url}/run", 0, **options).wait(), "TimeoutError", "for the store")
    assert (tmp_path / "checkpoints/replica-0/last.ckpt").exists()


def truncate_next_upload(trainer):
    write = Folder.write

    def truncating(folder, name, *chunks):
        if name.startswith("syncs") and name.endswith("slice"):
            Folder.write, chunks = write, [b"".join(chunks)[:-4]]
        write(folder, name, *chunks)

    Folder.write = truncating


def damage_global_weights(trainer):
    trainer.strategy.loop.weights.segments[0].weights += 1


def miscalculate_next_sync(trainer):
    update = Rule.update

    def wrong(rule, gradient, *arguments):
        Rule.update = update
        update(rule, gradient, *arguments)
        gradient += 1

    Rule.update = wrong


def diverge(trainer):
    trainer.lightning_module.weight.data.fill_(torch.nan)


@pytest.mark.parametrize(
    ("fault", "step", "message"),
    [
        (truncate_next_upload, 3, "were damaged"),
        (damage_global_weights, 3, "are damaged"),
        (miscalculate_next_sync, 1, "reloads"),
        (diverge, 3, "NaN or infinite"),
    ],
)
def test_a_faulty_site_is_left_out_for_one_round(tmp_path, fault, step, message):
    options = {"model": Worked, "strategy": WORKED, "max_steps": 6}
    jobs = start(tmp_path, 0, actions={step: fault}, **options), start(tmp_path, 1, **options)
    outcomes = [succeeded(job.wait())[0] for job in jobs]
    # d = 0.4, then 0.6 from replica 1 alone, then 0.4. So u = 0.4, 0.96, 1.264.
    expected = 0.468 - 0.7 * (0.6 + 0.9 * 0.96) - 0.7 * (0.4 + 0.9 * 1.264)
    assert [outcome.value["weights"]["weight"].item() for outcome in outcomes] == [pytest.approx(expected)] * 2
    assert [metrics["members"] for metrics in outcomes[1].value["rounds"].values()] == [2, 1, 2]
    assert message in outcomes[0].output + "".join(outcomes[0].warnings)


def test_all_sites_diverging_is_an_error(tmp_path):
    jobs = [start(tmp_path, replica, model=Worked, actions={2: diverge}) for replica in (0, 1)]
    assert_all_fail([job.wait()[0] for job in jobs], "every replica are NaN")
