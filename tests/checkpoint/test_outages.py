"""Storage that fails for a while, is slow, or hangs."""

import os
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import s3fs

from lightning_diloco import load_global_weights, tasks
from lightning_diloco.checkpoint.catalog import Catalog
from lightning_diloco.command.main import main
from lightning_diloco.storage import parts as storage_parts
from lightning_diloco.storage import retries
from lightning_diloco.storage.folder import Folder, crc32_checksum
from lightning_diloco.storage.retries import RetryPolicy
from tests.checkpoint.runs import At, saves_in, train
from tests.checkpoint.test_s3 import saved_steps
from tests.ranks import Job, assert_all_fail, launch, own_rank, succeeded
from tests.rigs.proxy import CUT, DROP
from tests.rigs.tools import wait_until
from tests.training import assert_identical

PATIENT = RetryPolicy(retries_until_timeout=True)


def shorten_waits(monkeypatch):
    """The S3 client's own retries are off, so that ours are what is tested."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0.01, 0.01))


@pytest.fixture
def hurried(monkeypatch):
    shorten_waits(monkeypatch)


def train_hurried(*args, notice_seconds=30, **kwargs):
    shorten_waits(pytest.MonkeyPatch())
    tasks.NOTICE_SECONDS = notice_seconds
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return train(*args, **kwargs)


def ask_for_healing(path, trainer):
    path.touch()
    trainer.strategy.saver.wait()


def test_training_goes_on_through_an_outage_and_makes_up_for_the_save(bucket, proxy, tmp_path):
    outage = proxy.fail(503, method="PUT", path="rank-00001.bin")
    options = {"saver": {"every_n_rounds": 2, "save_top_k": -1}, "steps": 12, "notice_seconds": 0.5}
    job = Job(train_hurried, 2, bucket.url, callbacks=[At(9, partial(ask_for_healing, tmp_path / "9"))], **options)
    wait_until(lambda: (tmp_path / "9").exists() and outage.hits > 10, "the step after the second save was due", 120)
    proxy.heal()
    succeeded(job.wait())
    assert saved_steps(bucket) == [4, 10, 12]


def pre_empt(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.system
def test_a_pre_emption_and_the_resume_after_it_outlast_outages(bucket, proxy, unbroken):
    outages = [proxy.fail(503, times=5, method="PUT", path=name) for name in ("rank0.*probe", "last.ckpt")]
    outcomes = launch(train_hurried, 2, bucket.url, saver={"every_n_rounds": 100}, callbacks=[At(3, pre_empt)])
    assert_all_fail(outcomes, "SIGTERMException")
    outages += [proxy.fail(500, times=5, method="GET", path=name) for name in ("last.ckpt", "rank-00001.bin")]
    for outcome in succeeded(launch(train_hurried, 2, bucket.url, saver={"every_n_rounds": 100})):
        assert_identical((unbroken, 4), outcome.value)
        assert not any("damaged" in text for text in outcome.warnings)
    assert [outage.hits for outage in outages] == [5] * 4


@pytest.mark.system
def test_a_failed_clean_up_only_warns_and_is_made_up_for(bucket, proxy, unbroken):
    proxy.fail(503, times=3, method="DELETE", path="step=2.ckpt")
    outcome = succeeded(launch(train_hurried, 2, bucket.url))[0]
    assert_identical(unbroken, outcome.value[0])
    assert sum("were not cleared away" in text and "step=2.ckpt" in text for text in outcome.warnings) == 1
    assert [key for key in bucket.names() if ".diloco" not in key] == ["epoch=0-step=8.ckpt", "last.ckpt"]
    assert saved_steps(bucket) == [8]


def train_on_a_slow_disk(folder, seconds, **options):
    """Rank 1's part takes that long, and flows all the while."""

    def slowly(chunks, part_bytes, cut=storage_parts.cut):
        pieces = list(cut(chunks, 256))
        for piece in pieces:
            time.sleep(seconds / len(pieces) if len(chunks) > 1 else 0)
            yield piece

    if own_rank() == 1:
        storage_parts.cut = slowly
    return train_hurried(folder, **options)


@pytest.mark.system
@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
def test_timeout_ends_a_wait_that_is_announced_but_no_transfer_that_flows(bucket, proxy, tmp_path):
    options = {"steps": 2, "strategy": {"timeout": timedelta(seconds=8)}, "notice_seconds": 1}
    proxy.pause(method="PUT", path="rank-00001.bin")
    hung, slow = Job(train_hurried, 2, bucket.url, **options), Job(train_on_a_slow_disk, 2, tmp_path, 10, **options)
    assert_all_fail(outcomes := hung.wait(), "TimeoutError", "`timeout` (8 s)", "rank-00001.bin", "are intact")
    assert "to be saved" in outcomes[0].output and "rank-00001.bin: no answer yet" in outcomes[1].output
    assert "to be saved" in succeeded(slow.wait())[0].output and list(saves_in(tmp_path)) == [2]


def test_ctrl_c_ends_a_wait_for_storage(bucket, proxy):
    held = {name: proxy.pause(path=f"/{name}/.*{file}") for name, file in [("a", "rank1"), ("b", "rank-00001.bin")]}
    jobs = {name: Job(train_hurried, 2, f"{bucket.url}/{name}", steps=2, notice_seconds=0.5) for name in held}
    for name, job in jobs.items():
        wait_until(lambda name=name: held[name].hits, "the request", 120)
        job.signal(signal.SIGINT)
    for job in jobs.values():
        assert all("KeyboardInterrupt" in outcome.output for outcome in job.wait(60))


def test_loading_and_the_command_say_what_they_wait_for_and_hear_ctrl_c(bucket, proxy, monkeypatch, caplog):
    monkeypatch.setattr(tasks, "NOTICE_SECONDS", 0.2)
    proxy.pause()

    def interrupt_after_notice(name):
        wait_until(lambda: f"to read {bucket.url}/{name}" in caplog.text, "the notice")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt_after_notice, args=["last.ckpt"]).start()
        with pytest.raises(KeyboardInterrupt):
            load_global_weights(f"{bucket.url}/last.ckpt")
        threading.Thread(target=interrupt_after_notice, args=["run/"]).start()
        assert main(["inspect", f"{bucket.url}/run"]) == 130
    finally:
        signal.signal(signal.SIGINT, before)


def test_an_outage_ends_at_the_timeout_with_its_cause(bucket, proxy, hurried):
    proxy.fail(503)
    with pytest.raises(TimeoutError, match=r"`timeout` \(2 s\).*SlowDown"):
        Folder(bucket.url, policy=RetryPolicy(2, retries_until_timeout=True)).write("file", b"")


def test_a_download_goes_on_from_the_range_that_was_cut(bucket, proxy, hurried, monkeypatch):
    monkeypatch.setattr(storage_parts, "PART_BYTES", 1000)
    bucket.write("big", data := os.urandom(4500))
    # More failures than an operation has tries, but each after some progress.
    cuts = [proxy.fail(CUT, times=2, method="GET", header=f"bytes={start}-") for start in (1000, 3000)]
    assert Folder(bucket.url).read("big") == data
    assert [cut.hits for cut in cuts] == [2, 2] and proxy.count("GET", header="bytes=0-") == 1
    proxy.fail(CUT, times=1, method="GET", header="bytes=2000-")
    assert Folder(bucket.url).checksum("big") == crc32_checksum([data])
    assert Folder(bucket.url).read("big", 700, 4000) == data[700:4000]


def test_a_file_that_is_replaced_during_its_download_is_not_mixed(bucket, proxy, hurried, monkeypatch):
    monkeypatch.setattr(storage_parts, "PART_BYTES", 1000)
    bucket.write("big", os.urandom(3000))
    held = proxy.pause(method="GET", after=1)
    download = tasks.Task(partial(Folder(bucket.url).read, "big"))
    wait_until(lambda: held.hits, "the second range")
    bucket.write("big", new := os.urandom(3000))
    proxy.resume()
    assert download.join(60) and download.result() == new


def test_a_broken_connection_is_not_taken_for_a_damaged_ckpt(bucket, proxy, hurried):
    bucket.write("last.ckpt", b"x" * 100)
    proxy.fail(DROP, method="GET")
    with pytest.raises(OSError, match="Could not read"):
        Catalog(Folder(bucket.url)).pointer("last.ckpt")


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)  # MinIO would refuse the made-up tokens
def test_renewed_session_keys_are_read_again(bucket, proxy, hurried, monkeypatch, tmp_path):
    def issue(token):
        lines = ["[default]", "aws_access_key_id=testing", "aws_secret_access_key=secret", f"aws_session_token={token}"]
        (tmp_path / "draft").write_text("\n".join(lines))
        (tmp_path / "draft").replace(tmp_path / "keys")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    folder = Folder(bucket.url, policy=PATIENT)
    issue("first-token")
    folder.write("file", b"1")
    refusals = proxy.fail(400, header="first-token")
    write = tasks.Task(partial(folder.write, "file", b"2"))
    wait_until(lambda: refusals.hits > 3 or write.done(), "more refusals than an operation has tries")
    issue("second-token")
    assert write.join(60) and write.exception() is None and bucket.read("file") == b"2"
    proxy.fail(400, header="second-token")
    issue("third-token")
    assert folder.read("file") == b"2"
