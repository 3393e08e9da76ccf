"""Seeded damage to the records of a side folder and a bucket ends in a clear error, or changes nothing."""

import json
import random
import shutil
import warnings
from pathlib import Path

import pytest

from lightning_diloco import DiLoCoStrategy
from lightning_diloco.checkpoint.catalog import _json_checksum
from lightning_diloco.checkpoint.claim import ClaimHolder
from lightning_diloco.command.main import main
from lightning_diloco.storage.folder import Folder, crc32_checksum
from lightning_diloco.storage.records import MOST_BYTES, DamagedError
from lightning_diloco.store.bucket.records import Heartbeat, checksum_of
from lightning_diloco.store.reading import describe_run
from tests.checkpoint.runs import train
from tests.ranks import run
from tests.store.sites import Worked, both
from tests.training import WORKED, assert_identical

SAMPLES = Path(__file__).parents[1] / "samples"
ODD_VALUES = [None, True, -1, 0, 1.5, 10**9, 10**30, float("nan"), "", "../x", [], [[]], {}, {"a": None}]
GARBAGE = [b"", b"[]", b"null", b"\xff\xfe", b"[" * 200_000, b'{"a":' * 40 + b"1" + b"}" * 40, b"1" * 5000]


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places_in(item)


def damaged(data, chooser):
    """Most results have a wrong value under a right checksum, as a faulty writer would leave."""
    if (kind := chooser.random()) < 0.2:
        cut = chooser.randrange(len(data))
        return chooser.choice([*GARBAGE, data[:cut], data[:cut] + bytes([chooser.randrange(256)]) + data[cut + 1 :]])
    document = json.loads(data)
    parent, key = chooser.choice(list(places_in(document)))
    if kind < 0.35:
        del parent[key]
    else:
        parent["unknown" if kind < 0.45 and isinstance(parent, dict) else key] = chooser.choice(ODD_VALUES)
    if "content" in document:
        document["checksum"] = checksum_of(document["content"])
    elif "side" in document:
        document["checksum"] = _json_checksum({key: value for key, value in document.items() if key != "checksum"})
    return json.dumps(document).encode()


def confirm_in_the_manifest(index):
    manifest = json.loads((path := index.with_name("manifest.json")).read_bytes())
    manifest["files"][index.name] = crc32_checksum([index.read_bytes()])
    del manifest["checksum"]
    path.write_text(json.dumps(manifest | {"checksum": _json_checksum(manifest)}))


@pytest.mark.parametrize(
    "sample", ["checkpoint-v1-pipeline", "checkpoint-v2-int4", "bucket-v1-int4/store", "bucket-v3-int4/store"]
)
def test_the_readers_survive_fuzzing(tmp_path, capsys, sample):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "run")
    originals = {path: path.read_bytes() for path in sorted(folder.rglob("*.json")) if "replicas" not in path.parts}
    codes, faults = set(), {}
    for seed in range(150):
        path = (chooser := random.Random(seed)).choice(list(originals))
        path.write_bytes(damaged(originals[path], chooser))
        if path.name.startswith("rank"):
            confirm_in_the_manifest(path)
        for command in (["inspect", str(folder)], ["export", str(folder), str(tmp_path / "out.ckpt"), "--force"]):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    codes.add(code := main(command))
                message = capsys.readouterr().err
                assert code < 2 or path.name in message or str(folder) in message, message
            except Exception as error:
                faults[seed] = path.name, repr(error)[:150]
        for path, data in originals.items():
            path.write_bytes(data)
    assert not faults and codes >= {0, 1}


@pytest.mark.parametrize(("data", "limit"), [(GARBAGE[4], "32 deep"), (GARBAGE[5], "32 deep"), (None, "64 MB")])
def test_a_record_past_a_limit_is_refused_by_name(tmp_path, data, limit):
    with open(tmp_path / "run.json", "wb") as file:
        file.write(data) if data else file.truncate(2 * MOST_BYTES)
    with pytest.raises(DamagedError, match=f"run.json is damaged: .* {limit}"):
        describe_run(tmp_path)
    assert len(Folder(tmp_path).read_record("run.json")) <= MOST_BYTES + 1


@pytest.mark.parametrize("record", [Heartbeat("token", 1e9), ClaimHolder("host", 1, None, 1e9, False)])
def test_nobody_waits_for_an_absurd_heartbeat(record):
    with pytest.raises(DamagedError, match=r"beat\.json is damaged"):
        type(record).parse(record.dump(), "beat.json")


def test_an_absurd_number_of_fragments_is_refused():
    with pytest.raises(ValueError, match="`fragments` must be at most 10000"):
        DiLoCoStrategy(sync_every=10**9, fragments=10**9)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_stray_files_in_a_bucket_change_nothing(tmp_path):
    both(tmp_path, model=Worked, strategy=WORKED, max_steps=2)
    before = describe_run(tmp_path)
    manifests = [f"syncs/{index:09d}/manifest.json" for index in (2, 3, 4, 900)]
    touch(tmp_path, *manifests, "snapshots/000000777.floor", "snapshots/000000778-0-1-1.json", "syncs/000000005")
    touch(tmp_path, "replicas/0/2.json", "replicas/1/99.json", "syncs/.DS_Store", "frozen/0-1-1.json")
    assert describe_run(tmp_path) == before
    first, _ = both(tmp_path, model=Worked, strategy=WORKED, max_steps=4)
    assert first["weights"]["weight"].item() == pytest.approx(-0.2908) and first["steps"] == [3, 4]


def test_stray_files_in_a_folder_of_checkpoints_change_nothing(tmp_path):
    side = ".diloco/00000007-0123456789ab-01234567"
    touch(tmp_path, "empty.ckpt", ".writer.01234567.claim", ".diloco/.DS_Store", ".diloco/99999999-01234567")
    touch(tmp_path, f"{side}/manifest.json")
    run(train, 2, tmp_path, steps=4)
    assert_identical((run(train, 2, None, ckpt_path=None)[0][0], 4), *run(train, 2, tmp_path))
