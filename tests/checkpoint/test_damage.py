"""Kills, damaged files and files that must not be loaded."""

import json
import os
import random
import re
import shutil
import signal
import sys

import pytest
import torch
from torch import nn

from lightning_diloco import load_global_weights
from lightning_diloco.checkpoint.catalog import UNREADABLE, Catalog
from lightning_diloco.checkpoint.stored_weights import read_main
from lightning_diloco.storage.folder import Folder, crc32_checksum
from tests.checkpoint.runs import At, saves_in, train
from tests.ranks import Job, assert_all_fail, launch, run, succeeded
from tests.training import Regressor, assert_identical


@pytest.fixture(scope="module")
def saved_twice(tmp_path_factory):
    run(train, 2, folder := tmp_path_factory.mktemp("saved"), steps=4, saver={"save_top_k": -1})
    (folder / "epoch=0-step=4.ckpt").unlink()
    return folder


@pytest.fixture
def folder(saved_twice, tmp_path):
    """Holds saves of steps 2 and 4."""
    return shutil.copytree(saved_twice, tmp_path / "run")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00001.bin", flip_a_bit),
        ("rank-00000.json", os.remove),
        ("manifest.json", flip_a_bit),
        ("../../last.ckpt", truncate),
    ],
)
def test_a_damaged_part_falls_back_to_the_previous_save(folder, unbroken, name, damage):
    damage(path := (saves_in(folder)[4] / name).resolve())
    for outcome in succeeded(launch(train, 2, folder)):
        assert_identical((unbroken, 2), outcome.value)
        assert any(str(path) in text and "Falling back" in text for text in outcome.warnings)


def test_a_path_never_falls_back_to_another_save(folder):
    flip_a_bit(part := saves_in(folder)[4] / "rank-00001.bin")
    first = succeeded(launch(train, 2, None, ckpt_path=folder / "last.ckpt"))[0]
    assert first.value[1] == 4 and any(str(part) in text for text in first.warnings)
    truncate(folder / "last.ckpt")
    assert_all_fail(launch(train, 2, None, ckpt_path=folder / "last.ckpt"), "last.ckpt is damaged")
    with pytest.raises(ValueError, match=r"last\.ckpt is damaged"):
        load_global_weights(folder / "last.ckpt")


def test_with_no_sound_side_folder_the_newest_file_resumes_alone(folder):
    for side in saves_in(folder).values():
        flip_a_bit(side / "rank-00001.bin")
    assert run(train, 2, folder)[0][1] == 4


def test_with_no_sound_file_every_rank_raises_naming_them(folder):
    paths = list(folder.glob("*.ckpt"))
    for path in paths:
        truncate(path)
    assert_all_fail(launch(train, 2, folder), *map(str, paths), "Restore what is missing or damaged")
    assert list(saves_in(folder)) == [2, 4]


def test_a_newer_format_is_refused(folder):
    path = saves_in(folder)[4] / "manifest.json"
    newer = {key: value for key, value in json.loads(path.read_text()).items() if key != "checksum"} | {"version": 3}
    path.write_text(json.dumps(newer | {"checksum": crc32_checksum([json.dumps(newer, sort_keys=True).encode()])}))
    assert_all_fail(launch(train, 2, folder), "format version 3", "Upgrade")


def replace_bytes(path, pattern, replacement):
    data, count = re.subn(pattern, replacement, path.read_bytes(), count=1, flags=re.DOTALL)
    assert count == 1
    path.write_bytes(data)


def test_a_damaged_version_digit_or_a_damaged_bystander_stops_nothing(saved_twice, unbroken, tmp_path):
    manifest, ckpt, bystander = (shutil.copytree(saved_twice, tmp_path / name) for name in "abc")
    replace_bytes(saves_in(manifest)[4] / "manifest.json", b'"version": 2', b'"version": 3')
    replace_bytes(ckpt / "last.ckpt", b"(\0diloco.{6,24}K)\x02", b"\\1\x03")
    # This bit of the zip directory says that an entry is encrypted.
    replace_bytes(shutil.copy(bystander / "last.ckpt", bystander / "old.ckpt"), b"(PK\1\2.{4})\x08", b"\\1\x09")
    assert_identical([(unbroken, 2), (unbroken, 2), (unbroken, 4)], *run(resume_each, 2, [manifest, ckpt, bystander]))


def test_no_flipped_bit_in_a_zip_directory_raises_or_names_another_save(folder):
    catalog, data = Catalog(Folder(folder)), (folder / "last.ckpt").read_bytes()
    first, end = data.index(b"PK\1\2"), data.index(b"PK\6\6")
    found = set()
    for position in [*range(first, first + 64), *range(end, len(data))]:
        for bit in range(8):
            damaged = bytearray(data)
            damaged[position] ^= 1 << bit
            (folder / "other.ckpt").write_bytes(damaged)
            found.add(catalog.pointer("other.ckpt"))
    assert found == {saves_in(folder)[4].name, UNREADABLE}


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_sound_file_that_needs_trust_is_not_called_damaged(tmp_path, is_zip):
    path = tmp_path / "last.ckpt"
    torch.save({"state_dict": {}}, path, pickle_protocol=4, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ValueError, match="weights_only=False") as caught, pytest.warns(UserWarning, match="protocol"):
        read_main(Folder(tmp_path), path.name)
    assert "damaged" not in str(caught.value)


def test_a_damaged_file_is_not_said_to_need_trust(tmp_path):
    torch.save({"state_dict": {"weight": torch.ones(1)}}, path := tmp_path / "last.ckpt")
    replace_bytes(path, b"FloatStorage", b"GloatStorage")
    with pytest.raises(ValueError, match="is damaged"):
        load_global_weights(path)


def wider(dropout):
    model = Regressor()
    model.head = nn.Linear(11, 4)
    return model


def test_a_different_model_is_refused(folder):
    assert_all_fail(launch(train, 2, folder, model=wider), "different model", "head.weight")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_runs_no_code(tmp_path):
    torch.save({"state_dict": {}, "extra": Trap(tmp_path / "sprung")}, tmp_path / "last.ckpt")
    assert_all_fail(launch(train, 2, tmp_path), "could run code")
    assert load_global_weights(tmp_path / "last.ckpt") == {}
    assert not (tmp_path / "sprung").exists()


class TrapInHyperparameters(Regressor):
    def setup(self, stage):
        self.hparams.trap = Trap("sprung")


def resume_despite_a_trap(folder):
    train(folder, steps=2, model=TrapInHyperparameters)
    return train(folder, steps=3, model=TrapInHyperparameters)[1], os.path.exists("sprung")


def test_objects_among_the_hyperparameters_neither_run_nor_block_a_resume(tmp_path):
    assert run(resume_despite_a_trap, 1, tmp_path) == [(2, False)]


class KillAtFileOperation:
    """Kills the process just before its n-th creation, renaming or removal of a file from now on."""

    def __init__(self, count):
        self.count = count

    def __call__(self, trainer):
        sys.addaudithook(self.note)

    def note(self, event, arguments):
        writes = event == "open" and "w" in str(arguments[1])
        if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            self.count -= 1
            if self.count < 0:
                os.kill(os.getpid(), signal.SIGKILL)


def resume_each(folders):
    return [train(folder) for folder in folders]


@pytest.mark.system
def test_a_kill_at_any_point_of_a_save_loses_nothing(saved_twice, unbroken, tmp_path):
    # A save takes the first rank about 32 file operations, and the other 8.
    choose, folders = random.Random(0), []
    for rank, count in [(0, start + choose.randrange(3)) for start in range(0, 33, 3)] + [(1, 1), (1, 6)]:
        folders.append(shutil.copytree(saved_twice, tmp_path / f"{rank}-{count}"))
        job = Job(train, 2, folders[-1], callbacks=[At(5, KillAtFileOperation(count), ranks=[rank])])
        job.processes[rank].join(120)
        job.signal(signal.SIGKILL)
        assert job.wait()[rank].error == "died"
    results = run(resume_each, 2, folders)[0]
    assert_identical(unbroken, *(weights for weights, _ in results))
    assert {first_step for _, first_step in results} == {4, 6}
