"""Several jobs in one checkpoint folder."""

import os
import signal
from functools import partial

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.checkpoint import claim
from lightning_diloco.checkpoint.claim import WriterClaim
from lightning_diloco.command.main import main
from lightning_diloco.storage.folder import Folder
from lightning_diloco.tasks import Task
from tests.checkpoint.runs import ROUNDS, At, die, saves_in, train
from tests.ranks import Job, assert_all_fail, launch, run, succeeded
from tests.rigs.tools import wait_until
from tests.training import Regressor, assert_identical, make_trainer


def with_beats_of(seconds, function, *args, **kwargs):
    claim.BEAT_SECONDS = seconds
    return function(*args, **kwargs)


def hold(signs, trainer):
    trainer.strategy.saver.wait()
    (signs / "held").touch()
    wait_until((signs / "go").exists, "the test", 200)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if ".beat" not in path.name and path.is_file()}


def come_second(folder):
    trainer = make_trainer(ROUNDS, callbacks=[DiLoCoCheckpoint(folder)])
    (scores,) = trainer.validate(Regressor(), ckpt_path="last", verbose=False)
    for write in [
        partial(train, folder),
        partial(train, None, callbacks=[ModelCheckpoint(folder)], ckpt_path=None),
        partial(trainer.save_checkpoint, folder / "last.ckpt"),
    ]:
        with pytest.raises(FileExistsError, match=f"Another job is writing checkpoints to {folder}"):
            write()
    return list(scores)


def test_a_second_writer_is_refused_before_it_touches_anything_and_readers_are_not(tmp_path, unbroken):
    folder = tmp_path / "run"
    first = Job(with_beats_of, 2, 1, train, folder, callbacks=[At(5, partial(hold, tmp_path))])
    wait_until((tmp_path / "held").exists, "two saves", 120)
    before = files_in(folder)
    assert run(come_second, 2, folder) == [["val_loss"]] * 2
    assert main(["inspect", str(folder)]) == 0 and files_in(folder) == before
    (tmp_path / "go").touch()
    assert_identical((unbroken, 0), succeeded(first.wait())[0].value)
    assert not list(folder.glob(".writer*"))


def test_a_frozen_job_is_replaced_and_writes_nothing_when_it_wakes(tmp_path, unbroken):
    folder = tmp_path / "run"
    options = {"callbacks": [At(5, partial(hold, tmp_path))], "saver": {"save_on_exception": True}}
    frozen = Job(with_beats_of, 2, 0.1, train, folder, **options)
    wait_until((tmp_path / "held").exists, "two saves", 120)
    frozen.signal(signal.SIGSTOP)
    try:
        assert_identical((unbroken, 4), *run(train, 2, folder))
    finally:
        before = files_in(folder)
        (tmp_path / "go").touch()
        frozen.signal(signal.SIGCONT)
    assert_all_fail(frozen.wait(), "Another job has taken the folder over")
    assert files_in(folder) == before and list(saves_in(folder)) == [8]


def save_by_hand(folder, name):
    trainer = make_trainer(ROUNDS, max_steps=2, limit_val_batches=0)
    trainer.fit(Regressor())
    (folder / f"ready-{name}").touch()
    wait_until(lambda: len(list(folder.glob("ready-*"))) == 2, "the other job", 120)
    for index in range(4):
        trainer.save_checkpoint(folder / f"{name}{index}.ckpt")


def test_two_jobs_save_by_hand_into_one_folder(tmp_path):
    for job in [Job(with_beats_of, 1, 1, save_by_hand, tmp_path, name) for name in "ab"]:
        succeeded(job.wait())
    assert len(list(tmp_path.glob(".diloco/*/manifest.json"))) == len(list(tmp_path.glob("*.ckpt"))) == 8
    assert main(["inspect", str(tmp_path)]) == 0


def train_under_two_names(folder):
    os.symlink(folder, "link")
    alias = ModelCheckpoint("placeholder", filename="stock")
    alias.dirpath = "link"
    return train(folder, steps=4, callbacks=[alias])[1], train(folder, steps=6)[1]


def test_a_restart_on_the_same_host_and_a_second_fit_do_not_wait(tmp_path):
    # With such beats, to watch for one would outlast the test.
    launch(with_beats_of, 1, 60, train, tmp_path, callbacks=[At(2, die)])
    assert list(tmp_path.glob(".writer*"))
    assert run(with_beats_of, 1, 60, train_under_two_names, tmp_path) == [(0, 4)]
    assert not list(tmp_path.glob(".writer*"))


@pytest.fixture
def other_hosts(monkeypatch):
    """Makes each claim in this process look like one from another host."""
    monkeypatch.setattr(claim, "process_table", lambda: None)
    monkeypatch.setattr(claim, "BEAT_SECONDS", 1)


def test_of_jobs_that_start_at_once_one_wins(bucket, other_hosts):
    claims = [WriterClaim(Folder(bucket.url), is_brief=False) for _ in range(3)]
    attempts = [Task(each.acquire) for each in claims]
    assert all(attempt.join(120) for attempt in attempts)
    for each in claims:
        each.release()
    assert sorted(type(attempt.exception()).__name__ for attempt in attempts) == ["FileExistsError"] * 2 + ["NoneType"]
    wait_until(lambda: not bucket.names(), "the claim to be given up")


def test_a_brief_claim_is_waited_for(tmp_path, other_hosts):
    first, second = (WriterClaim(Folder(tmp_path), is_brief=True) for _ in range(2))
    first.acquire()
    attempt = Task(second.acquire)
    wait_until(lambda: [path for path in tmp_path.glob("*.beat") if path.read_bytes() != b"0"], "two beats")
    first.check()
    assert not attempt.done()
    first.release()
    assert attempt.join(60) and attempt.exception() is None
    second.release()


def test_a_damaged_claim_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.05)
    (damaged := tmp_path / ".writer.01234567.claim").write_text('{"host')
    (own := WriterClaim(Folder(tmp_path), is_brief=False)).acquire()
    own.release()
    assert not damaged.exists()


def test_a_commit_that_an_outage_held_up_spares_the_successor(bucket, proxy, other_hosts):
    folder = Folder(bucket.url)
    (own := WriterClaim(folder, is_brief=False)).acquire()
    bucket.write("save", b"old")
    held = proxy.pause(method="HEAD", path="save")
    proxy.fail(403, times=1, method="PUT", path="last.ckpt")
    commit = Task(partial(folder.copy, "save", "last.ckpt", own.check))
    wait_until(lambda: held.hits, "the copy")
    bucket.delete(*[name for name in bucket.names() if name.endswith(".claim")])
    bucket.write(".writer.01234567.claim", b"the successor's")
    bucket.write("last.ckpt", b"new")
    proxy.resume()
    assert commit.join(60) and "taken the folder over" in str(commit.exception())
    own.release()
    assert bucket.read("last.ckpt") == b"new"
