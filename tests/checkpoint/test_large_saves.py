"""Saves of many parts on S3: how they go up, what a kill leaves, and how often a resume reads them."""

import gc
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_diloco.storage import folder as storage
from lightning_diloco.storage import parts as storage_parts
from lightning_diloco.storage.multipart import PARTS_AT_ONCE
from lightning_diloco.tasks import Task
from tests.checkpoint.runs import At, train
from tests.ranks import Job, run
from tests.rigs.proxy import DROP_REPLY
from tests.rigs.tools import wait_until
from tests.training import Regressor, assert_identical

# The least that S3 allows.
PART_BYTES = 5 * 2**20


class Wide(Regressor):
    """4 MB of weights, so a .ckpt with AdamW's state has three parts."""

    def __init__(self, dropout):
        super().__init__(dropout=dropout)
        self.wide = nn.Parameter(torch.randn(10**6))

    def loss(self, batch):
        return super().loss(batch) * (1 + self.wide.square().mean())


def train_wide(url, steps, **options):
    storage_parts.PART_BYTES = PART_BYTES
    return train(url, steps, model=Wide, saver={"every_n_rounds": 100}, **options)


def stored_bytes(bucket):
    """The size of the newest save, whose .ckpt has two names."""
    sizes = Counter({key: len(bucket.read(key)) for key in bucket.names() if "step=" not in key})
    return sizes.total()


def open_uploads(bucket):
    return bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix="epoch=1-step=2.ckpt").get("Uploads", [])


@pytest.mark.parametrize("strategy", [{}, {"ranks_per_replica": 2}], ids=["four replicas", "two of two ranks"])
def test_a_save_goes_up_once_and_a_node_reads_it_once(bucket, proxy, strategy):
    run(train_wide, 4, bucket.url, 2, strategy=strategy)
    size = stored_bytes(bucket)
    assert size < sum(passage.up for passage in proxy.passages) < 1.05 * size
    assert bucket.read("last.ckpt") == bucket.read("epoch=1-step=2.ckpt")
    proxy.passages.clear()
    run(train_wide, 4, bucket.url, 2, strategy=strategy)
    assert 0.95 * size < sum(passage.down for passage in proxy.passages) < 1.2 * size


def test_parts_travel_side_by_side(bucket, proxy, monkeypatch):
    monkeypatch.setattr(storage_parts, "PART_BYTES", PART_BYTES)
    folder, data = storage.Folder(bucket.url), bytes(range(256)) * (9 * PART_BYTES // 256)
    transfers = [
        ("PUT", "/first.*partNumber", lambda: folder.write("first", data)),
        ("PUT", "/second.*partNumber", lambda: folder.copy("first", "second")),
        ("GET", "/second", lambda: folder.read("second")),
    ]
    for method, path, action in transfers:
        waiting = proxy.pause(method=method, path=path)
        task = Task(action)
        wait_until(lambda waiting=waiting: waiting.hits == PARTS_AT_ONCE, f"{PARTS_AT_ONCE} requests at once")
        proxy.resume()
        assert task.join(60) and task.exception() is None
    assert task.result() == data


def test_an_upload_whose_completion_got_no_reply_ends_whole(bucket, proxy, monkeypatch):
    monkeypatch.setattr(storage_parts, "PART_BYTES", PART_BYTES)
    lost = proxy.fail(DROP_REPLY, times=1, method="POST", path="uploadId")
    storage.Folder(bucket.url).write("file", data := bytes(PART_BYTES + 1))
    assert lost.hits == 1 and bucket.read("file") == data


def test_the_parts_of_a_killed_save_are_never_seen_and_are_freed(bucket, proxy):
    waiting = proxy.pause(method="PUT", path="manifest.json")
    job = Job(train_wide, 2, bucket.url, 2)
    wait_until(lambda: waiting.hits, "the commit", 120)
    job.signal(signal.SIGKILL)
    job.wait()
    proxy.resume()
    assert open_uploads(bucket) and not [key for key in bucket.names() if key.endswith(".ckpt")]
    (weights, first_step), _ = run(train_wide, 2, bucket.url, 2)
    assert first_step == 0 and not open_uploads(bucket)
    assert_identical(weights, run(train_wide, 2, None, 2, ckpt_path=None)[0][0])


def descriptors_during_a_resumed_run(folder):
    def note(_):
        links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        found.append(sum("memfd:diloco" in link for link in links))

    gc.disable()
    found = []
    train(folder, 4, callbacks=[At(4, note)])
    return found


def test_a_resume_gives_its_copies_back_before_it_trains_on(tmp_path):
    run(train, 2, tmp_path, 2)
    assert run(descriptors_during_a_resumed_run, 2, tmp_path) == [[0], [0]]
