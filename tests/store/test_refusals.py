"""What a site refuses, on every rank, and without harm to the run."""

import signal
from functools import partial

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.storage.folder import Folder
from lightning_diloco.store.bucket.files import probe
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.reading import describe_run
from tests.ranks import Job, assert_all_fail, own_rank
from tests.rigs.tools import wait_until
from tests.store.sites import (
    FAST,
    FixedShards,
    assert_matches,
    await_file,
    both,
    die,
    results,
    send,
    start,
    train,
    wait_for_step,
)
from tests.training import Regressor, reference


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replica": 2}, "below `replicas`"),
        ({"replica": "0"}, "`replica` must be a whole number"),
        ({"min_replicas": 3}, "at most `replicas`"),
        ({"grace_seconds": 0}, "`grace_seconds`"),
        ({"snapshot_every_n_rounds": 0}, "`snapshot_every_n_rounds`"),
        ({"url": None}, "`url`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        StoreExchange(**{"url": "s3://bucket/run", "replica": 0, "replicas": 2} | options)


def test_a_store_that_ignores_create_if_absent(monkeypatch):
    write = MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda fs, path, data, **_: write(fs, path, data))
    with pytest.raises(ValueError, match="does not enforce create-if-absent"):
        probe(Folder("memory://run"), "token")


def test_a_missing_bucket_fails_at_once(bucket):
    assert_all_fail(start(f"{bucket.url}-missing/run", 0, ranks=2).wait(60), "needs an existing bucket")


class Wider(Regressor):
    def __init__(self, seed):
        super().__init__(seed)
        self.head = nn.Linear(11, 4)


def test_jobs_that_do_not_fit_leave_the_run_unharmed(tmp_path):
    url = tmp_path / "run"
    first = start(url, 0, store={"grace_seconds": 8}, actions={1: partial(await_file, tmp_path / "go")})
    wait_for_step(url, 0)
    twin = start(url, 0, ranks=2)
    for options, message in [
        ({"model": Wider, "ranks": 2}, "head.weight is (3, 11) torch.float32 in the run but (4, 11)"),
        ({"strategy": FAST | {"compression": "int8"}}, "compression is None in the run but int8 here"),
        ({"max_steps": 12}, "max_steps is 11 in the run but 12 here"),
        ({"store": {"replicas": 3}, "model": FixedShards}, "replicas is 2 in the run but 3 here"),
        ({"strategy": FAST | {"ranks_per_replica": 1}, "ranks": 2}, "one replica"),
    ]:
        assert_all_fail(start(url, 1, **options).wait(), message)
    assert_all_fail(twin.wait(), "Replica 0", "belongs to another job")
    second = start(url, 1)
    wait_until(lambda: list(url.glob("syncs/*/1-1.ready")), "replica 1")
    (tmp_path / "go").touch()
    assert_matches(results(first, second)[0], reference(Regressor(), 11, **FAST))


def test_a_job_that_was_taken_for_dead_is_fenced(tmp_path):
    options = {"store": {"replicas": 1, "grace_seconds": 1}}
    zombie = start(tmp_path, 0, actions={5: partial(send, signal.SIGSTOP)}, **options)
    wait_for_step(tmp_path, 3)
    heir = start(tmp_path, 0, actions={8: partial(await_file, tmp_path / "go")}, **options)
    wait_for_step(tmp_path, 6)
    zombie.signal(signal.SIGCONT)
    assert_all_fail(zombie.wait(), "Another job has taken over replica 0")
    assert describe_run(tmp_path)["step"] == 6
    (tmp_path / "go").touch()
    assert results(heir)[0]["steps"] == list(range(4, 12))


def numbered_by_rank(url):
    return train(url, own_rank())


def test_ranks_that_number_themselves(tmp_path):
    assert_all_fail(Job(numbered_by_rank, 2, tmp_path).wait(), "They number jobs, not ranks")


def test_a_checkpoint_that_is_ahead_of_the_run(tmp_path):
    options = {"callbacks": [DiLoCoCheckpoint(tmp_path / "saves")], "resume": "last"}
    both(tmp_path / "old", max_steps=9, **options)
    fresh = start(tmp_path / "new", 0, actions={1: die})
    fresh.wait()
    assert_all_fail(start(tmp_path / "new", 1, **options).wait(), "checkpoint is from step 9", "only at step 0")
