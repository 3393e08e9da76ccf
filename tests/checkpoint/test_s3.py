"""Checkpoints over HTTP. `bucket.client` is boto3, which shares nothing with the code under test."""

import io
import json
import os
import random
import signal
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_diloco import load_global_weights
from lightning_diloco.storage import parts as storage_parts
from lightning_diloco.storage import retries
from lightning_diloco.storage.folder import Folder
from tests.checkpoint.runs import At, train
from tests.ranks import Job, assert_all_fail, free_port, launch, run, succeeded
from tests.rigs.proxy import DROP, DROP_REPLY
from tests.rigs.tools import wait_until
from tests.training import assert_identical

IMPATIENT = {"AWS_MAX_ATTEMPTS": 1}


def saved_steps(bucket):
    return [json.loads(bucket.read(key))["step"] for key in bucket.names() if key.endswith("manifest.json")]


def test_save_rotate_and_resume(bucket, unbroken):
    url = f"{bucket.url}/run"
    assert run(train, 2, url, steps=4)[0][1] == 0
    crashed = "run/.diloco/00000002-00000000/rank-00000.bin"
    bucket.write(crashed, b"left by a crash")
    assert_identical((unbroken, 4), *run(train, 2, url))
    assert [key for key in bucket.names() if "/.diloco/" not in key] == ["run/epoch=0-step=8.ckpt", "run/last.ckpt"]
    assert saved_steps(bucket) == [8] and crashed not in bucket.names()
    assert_identical(unbroken, torch.load(io.BytesIO(bucket.read("run/last.ckpt")), weights_only=True)["state_dict"])
    assert_identical(unbroken, load_global_weights(f"{url}/last.ckpt"))


def with_stock_callback(url, steps):
    return train(None, steps, callbacks=[ModelCheckpoint(url, every_n_train_steps=2)])


@pytest.mark.system
def test_a_stock_callback_warns_works_and_spares_what_it_resumed_from(bucket, unbroken):
    outcome = succeeded(launch(with_stock_callback, 2, bucket.url, 2))[0]
    assert any("remote folder" in text and "DiLoCoCheckpoint" in text for text in outcome.warnings)
    assert_identical((unbroken, 2), *run(with_stock_callback, 2, bucket.url, 8))
    assert [key for key in bucket.names() if ".diloco" not in key] == ["epoch=0-step=2.ckpt", "epoch=0-step=8.ckpt"]
    assert saved_steps(bucket) == [2, 8]


def test_storage_options_replace_the_environment(bucket, unbroken):
    nowhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"} | IMPATIENT
    saver = {"storage_options": {"endpoint_url": bucket.endpoint}}
    run(train, 2, bucket.url, steps=4, saver=saver, env=nowhere)
    assert_identical((unbroken, 4), *run(train, 2, bucket.url, saver=saver, env=nowhere))


@pytest.mark.system
def test_passing_errors_are_retried(bucket, proxy, unbroken):
    proxy.fail(503, times=2, method="PUT", path="rank-00001.bin")
    proxy.fail(DROP_REPLY, times=1, method="PUT", path="last.ckpt")
    run(train, 2, bucket.url, steps=4, env=IMPATIENT)
    proxy.fail(500, times=2, method="GET", path="list-type")
    proxy.fail(DROP, times=1, method="GET", path="rank-00000.bin")
    assert_identical((unbroken, 4), *run(train, 2, bucket.url, env=IMPATIENT))


def must_not_train(trainer):
    raise AssertionError("training began")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("writing", "PermissionError"), ("listing", "PermissionError"), ("bucket", "bucket"), ("endpoint", "connect")],
)
def test_a_bad_store_is_found_before_the_first_step(bucket, proxy, fault, cause):
    url, env = f"{bucket.url}{'-missing' * (fault == 'bucket')}/run", dict(IMPATIENT)
    if fault in ("writing", "listing"):
        proxy.fail(
            403,
            times=1000,
            method="PUT" if fault == "writing" else "GET",
            path="." if fault == "writing" else "list-type",
        )
    if fault == "endpoint":
        env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
    assert_all_fail(launch(train, 2, url, callbacks=[At(1, must_not_train)], env=env), url, cause)
    assert f"{bucket.name}-missing" not in [found["Name"] for found in bucket.client.list_buckets()["Buckets"]]


def test_denied_reading_is_not_taken_for_an_empty_folder_or_for_damage(bucket, proxy):
    run(train, 2, bucket.url, steps=4)
    proxy.fail(403, times=1000, method="GET", path="rank-00001.bin")
    assert_all_fail(
        launch(train, 2, bucket.url, callbacks=[At(3, must_not_train)]), "PermissionError", "rank-00001.bin"
    )


@pytest.mark.system
def test_a_failed_background_upload_stops_the_run_and_spares_the_last_checkpoint(bucket, proxy, unbroken):
    proxy.fail(403, times=1000, method="PUT", path="00000002-.*rank-00001.bin")
    assert_all_fail(launch(train, 2, bucket.url), "Earlier checkpoints are intact", "rank-00001.bin")
    proxy.heal()
    assert_identical((unbroken, 2), *run(train, 2, bucket.url))


def touch(path, trainer):
    Path(path).touch()


def test_training_goes_on_during_an_upload_and_timed_saves_are_put_off(bucket, proxy, tmp_path):
    proxy.pause(method="PUT", path="rank-00001.bin")
    saver = {"every_n_rounds": None, "train_time_interval": timedelta(0), "save_top_k": -1}
    job = Job(train, 2, bucket.url, saver=saver, callbacks=[At(8, partial(touch, tmp_path / "last step"))])
    wait_until((tmp_path / "last step").exists, "the last step", 120)
    assert "last.ckpt" not in bucket.names()
    proxy.resume()
    succeeded(job.wait())
    assert saved_steps(bucket) == [2, 8]


def resume_each(urls):
    return [train(url) for url in urls]


@pytest.mark.system
def test_a_kill_at_seeded_requests_of_a_save_loses_nothing(bucket, proxy, unbroken):
    writes = ["rank-00000.bin", "rank-00001.json", "rank-00001.bin", "manifest.json", "step=4.ckpt", "last.ckpt"]
    urls = []
    for index, name in enumerate(random.Random(0).sample(writes, 3)):
        urls.append(f"{bucket.url}/{index}")
        pattern = f"/{index}/.*{name.replace('=', '(=|%3D)')}"
        held = proxy.pause(method="PUT", path=pattern, after=0 if "step" in name else 1)
        job = Job(train, 2, urls[-1])
        wait_until(lambda held=held: held.hits, "the request", 120)
        job.signal(signal.SIGKILL)
        job.wait()
        proxy.resume()
    for weights, first_step in run(resume_each, 2, urls)[0]:
        assert_identical(unbroken, weights)
        assert first_step in (2, 4)


def test_large_objects_go_up_in_equal_parts_and_a_failure_keeps_the_old_object(bucket, proxy, monkeypatch):
    monkeypatch.setattr(storage_parts, "PART_BYTES", 5 * 2**20)
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0,))
    chunks = [os.urandom(size) for size in (10, 11 * 2**20, 2**20)]
    Folder(bucket.url).write("big", *chunks)
    sizes = [bucket.client.head_object(Bucket=bucket.name, Key="big", PartNumber=n)["ContentLength"] for n in (1, 2, 3)]
    assert sizes == [5 * 2**20, 5 * 2**20, 2 * 2**20 + 10]
    proxy.fail(403, times=1000, method="PUT", path="partNumber=2")
    with pytest.raises(PermissionError, match=f"{bucket.url}/big"):
        Folder(bucket.url).write("big", *reversed(chunks))
    assert bucket.read("big") == b"".join(chunks)
    assert not bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix="big").get("Uploads")


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.parametrize("bucket", ["minio"], indirect=True)
def test_an_object_above_5_gb_is_written_and_copied(bucket):
    block, folder = os.urandom(2**26), Folder(bucket.url)
    try:
        folder.write("huge", *[block] * 81)
        folder.copy("huge", "copy")
        assert bucket.client.head_object(Bucket=bucket.name, Key="copy")["ContentLength"] == 81 * 2**26 > 5 * 2**30
        assert folder.read("copy", 80 * 2**26, None) == block
    finally:
        bucket.delete("huge")
        bucket.delete("copy")
