"""The protocol under seeded schedules of faults, and its costs in virtual time."""

import random
from functools import partial
from itertools import pairwise

import pytest

from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.protocol.history import base_of
from tests.store.simulation import STEPS_PER_SYNC, World

GRACE = 8.0


def chaotic_world(seed):
    """Every replica is started again until one of its jobs has seen the run's end."""
    dice = random.Random(seed)
    replicas = dice.randint(2, 4)
    world = World(seed, replicas, syncs=10, min_replicas=dice.choice([1, 1, 2]), syncs_per_snapshot=dice.randint(1, 3))
    risks = {"error": 0.03, "truncate": 0.05, "freeze": 0.003, "miscalculate": 0.03}
    risks |= {"die merging": 0.02, "stall merging": 0.02}
    risks = {fault: risk for fault, risk in risks.items() if dice.random() < 0.6}

    def supervise(replica):
        pace = dice.choice([1, 1, 1, 3])
        while world.time < 2900 and not any(job.digest for job in world.jobs if job.replica == replica):
            job = world.start(replica, world.time, pace=pace, risks=risks)
            world.wait_until(world.time + dice.uniform(0, 80))
            fault = dice.choice(["kill", "stop", "freeze", "cut_off", "twin", None])
            if fault in ("kill", "stop"):
                getattr(job, fault)()
            elif fault in ("freeze", "cut_off"):
                getattr(job, fault)(dice.uniform(1, 60))
            # Sometimes the next job starts while this one lives, or only seems dead.
            while (
                fault != "twin"
                and not (job.is_stopped or job.is_dead)
                and world.time < 2900
                and (not fault or dice.random() < 0.9)
            ):
                world.wait_until(world.time + 5)

    for replica in range(replicas):
        world.at(dice.choice([0, 0, dice.uniform(0, 30)]), partial(supervise, replica))
    return world.run()


def forks(world):
    return [key for key, seen in (*world.applied.items(), *world.results.items()) if len(seen) > 1]


@pytest.mark.system
@pytest.mark.parametrize("seeds", [range(50), range(50, 175), range(175, 300)], ids=str)
def test_all_survivors_apply_the_same_manifests(seeds):
    exclusions = set()
    for seed in seeds:
        world = chaotic_world(seed)
        assert not forks(world), seed
        assert sorted(world.applied) == list(range(11)) and world.applied[10][0].final, seed
        assert {job.replica for job in world.jobs if job.digest} == {job.replica for job in world.jobs}, seed
        assert {base_of([job.digest], None) for job in world.jobs if job.digest} == {world.applied[10][0].base}, seed
        assert records.manifest_name(10) in world.files, seed
        exclusions |= {marker.exclusion for (manifest,) in world.applied.values() for marker in manifest.left_out}
    assert exclusions == {records.DAMAGED, records.DIFFERENT}


def test_the_schedules_find_the_fork_that_the_floor_prevents(monkeypatch):
    monkeypatch.setattr(RunFiles, "require_kept", lambda files, index: None)
    assert any(forks(chaotic_world(seed)) for seed in range(100))


def calm_world(syncs=12, paces=(1, 1, 1), **options):
    world = World(0, len(paces), syncs, **options)
    return world, [world.start(replica, pace=pace, latency=0.005) for replica, pace in enumerate(paces)]


def round_seconds(world):
    times = [world.decided_at[index] for index in range(world.syncs)]
    return [later - earlier for earlier, later in pairwise(times)]


def members(world, index):
    return [member.replica for member in world.applied[index][0].members]


@pytest.mark.parametrize("fault", ["kill", "freeze", "cut_off"])
@pytest.mark.system
def test_a_lost_replica_costs_the_grace_time_once_whenever_it_goes(fault):
    for moment in range(24):
        world, jobs = calm_world(syncs=8)
        world.at(12 + moment * 0.29, partial(getattr(jobs[1], fault), *[] if fault == "kill" else [100]))
        slow = [seconds for seconds in round_seconds(world.run()) if seconds > STEPS_PER_SYNC + 1]
        assert len(slow) == 1 and slow[0] < STEPS_PER_SYNC + GRACE + 1
        assert members(world, 7) == [0, 2]


@pytest.mark.parametrize("fault", ["die merging", "stall merging"])
def test_a_lost_merger_costs_the_grace_time_once_and_its_upload_still_counts(fault):
    world, jobs = calm_world(syncs=6)
    world.at(16, partial(jobs[1].risks.update, {fault: 1}))
    jobs[1].freeze = lambda _: type(jobs[1]).freeze(jobs[1], 1000)
    slow = [seconds for seconds in round_seconds(world.run()) if seconds > STEPS_PER_SYNC + 1]
    assert len(slow) == 1 and slow[0] < STEPS_PER_SYNC + GRACE + 1
    assert (members(world, 2), members(world, 3)) == ([0, 1, 2], [0, 2]) and not forks(world)


def test_requests_grow_no_faster_than_the_number_of_sites():
    def requests(sites):
        world, _ = calm_world(syncs=8, paces=(1,) * sites, slices=sites, syncs_per_snapshot=4)
        return world.run().requests.total() / sites

    assert requests(16) < 4 * requests(4)


def test_a_run_is_extended_and_admits_another_site_while_a_site_that_slept_is_turned_away():
    world, (first, sleeper) = calm_world(syncs=4, paces=(1, 1))
    world.settings["max_steps"] = 4 * STEPS_PER_SYNC
    world.at(8, partial(sleeper.freeze, 200))
    later = [world.start(r, at=100, settings={"max_steps": 40 * STEPS_PER_SYNC, "replicas": 3}) for r in (0, 2)]
    world.run()
    assert first.digest and "have changed the settings" in sleeper.refusal and not forks(world)
    assert later[0].digest == later[1].digest != first.digest and members(world, 41) == [0, 2]


def test_a_replica_that_leaves_in_order_costs_nothing():
    world, jobs = calm_world()
    world.at(20, jobs[1].stop)
    assert max(round_seconds(world.run())) < STEPS_PER_SYNC + 1
    assert members(world, 11) == [0, 2]


def test_a_replica_that_comes_back_is_waited_for_again():
    world, jobs = calm_world()
    world.at(10, partial(jobs[1].freeze, 25))
    world.run()
    assert members(world, 2) == [0, 2] and all(members(world, index) == [0, 1, 2] for index in range(6, 12))


def test_a_slow_replica_sends_what_it_has():
    world, _ = calm_world(paces=(1, 3))
    world.run()
    assert all(members(world, index) == [0, 1] for index in range(12))
    assert max(round_seconds(world)) < STEPS_PER_SYNC + 3.5  # one of its steps, where its round would take 18 s


def test_a_replica_that_is_always_too_late_is_waited_for_ever_more_rarely():
    world, jobs = calm_world(syncs=200, paces=(1, 1))
    write = jobs[1].write

    def upload_slowly(name, *chunks):
        jobs[1].sleep(GRACE + 2 if name.startswith("syncs") and name.endswith("/1.slice") else 0)
        write(name, *chunks)

    jobs[1].write = upload_slowly
    assert 2 < sum(seconds > STEPS_PER_SYNC + 1 for seconds in round_seconds(world.run())) <= 10


def test_files_and_requests_do_not_grow_with_the_run():
    short, long = (calm_world(syncs, syncs_per_snapshot=4)[0].run() for syncs in (20, 200))
    assert long.most_files <= short.most_files + 3
    assert long.requests.total() / 200 < 1.05 * short.requests.total() / 20


def test_polling_backs_off_below_min_replicas():
    world = World(0, 2, syncs=1, min_replicas=2, grace=60)
    world.start(0)
    world.run(until=1000)
    # Every 5 s a poll and a heartbeat.
    assert not world.applied and world.requests[0] < 800


def test_clean_up_keeps_what_a_newcomer_is_loading_while_it_lives():
    world = World(0, 3, syncs=40, syncs_per_snapshot=1)
    world.start(0)
    newcomer, doomed = (world.start(replica, at=30, snapshot_download=50) for replica in (1, 2))
    world.at(50, doomed.kill)
    floors = []
    for time in (70, 200):
        world.at(time, lambda: floors.append(max(int(name[10:19]) for name in world.files if name.endswith("floor"))))
    world.at(85, lambda: floors.append(newcomer.downloads) or setattr(newcomer, "snapshot_download", 0))
    world.run()
    assert floors[0] <= 4 and floors[1] == 1 and floors[2] > 20
    assert members(world, 39) == [0, 1]


def test_a_twin_is_refused_while_the_first_job_lives_and_fences_it_otherwise():
    world, (first, _) = calm_world(paces=(1, 1))
    twin, heir = world.start(0, at=10), world.start(0, at=31)
    world.at(30, partial(first.freeze, 20))
    world.run()
    assert "belongs to another job" in twin.refusal and "taken over" in first.refusal
    assert base_of([heir.digest], None) == world.applied[12][0].base
