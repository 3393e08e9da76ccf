"""On the stored samples of the worked case, and on a pipeline's checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_diloco import DiLoCoCheckpoint, Pipeline
from lightning_diloco.checkpoint.catalog import Catalog
from lightning_diloco.command.main import main
from tests.ranks import run
from tests.replica.models import Tiny, assemble, fit
from tests.training import assert_identical

TESTS = Path(__file__).parents[1]
CHECKPOINTS, STORE = TESTS / "checkpoint/samples/version-1", TESTS / "store/sample_v1"


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        found = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed
        return printed.err if status == 2 else printed.out

    return call


@pytest.mark.parametrize("name", ["", "last.ckpt"])
def test_inspecting_a_checkpoint(command, name):
    (save,) = json.loads(command("inspect", "--json", CHECKPOINTS / name))["checkpoints"]
    assert (save["step"], save["round"], save["parameters"], save["problems"]) == (3, 2, 1, [])
    assert save["bytes"] == sum(p.stat().st_size for p in CHECKPOINTS.glob(".diloco/*/*") if p.name != "manifest.json")
    text = command("inspect", CHECKPOINTS / name)
    assert "2 replicas of pipeline 1 x data 1 x tensor 1" in text and "all checksums match" in text


@pytest.mark.parametrize(
    ("sample", "pattern"),
    [
        (CHECKPOINTS, ".diloco/*/rank-00001.bin"),
        (CHECKPOINTS, ".diloco/*/manifest.json"),
        (CHECKPOINTS, "last.ckpt"),
        (STORE, "syncs/000000001/1-2.payload"),
    ],
)
def test_damage_is_named(command, tmp_path, sample, pattern):
    (file,) = Path(shutil.copytree(sample, tmp_path / "run")).glob(pattern)
    file.write_bytes(file.read_bytes()[:-30])
    assert file.name in command("inspect", tmp_path / "run", status=1).partition("DAMAGED")[2]


def test_both_kinds_on_s3(command, bucket):
    for name, sample in (("checkpoints", CHECKPOINTS), ("store", STORE)):
        for file in filter(Path.is_file, sample.rglob("*")):
            bucket.write(f"{name}/{file.relative_to(sample)}", file.read_bytes())
    assert "step        3" in command("inspect", f"{bucket.url}/checkpoints/last.ckpt")
    assert "replica 1   50% of the update, 50% since step 0\n" in command("inspect", f"{bucket.url}/store")
    for name, weight in (("checkpoints", 0.468), ("store/", -0.2908)):
        command("export", f"{bucket.url}/{name}", f"{bucket.url}/out.safetensors", "--force")
        assert safetensors.torch.load(bucket.read("out.safetensors"))["weight"].item() == pytest.approx(weight)
    assert command("inspect", bucket.url).startswith(f"{bucket.url}/store\n")
    bucket.delete("store/run.json")
    assert "only: checkpoints, out.safetensors, store" in command("inspect", bucket.url, status=2)
    assert f"{bucket.url}/absent" in command("inspect", f"{bucket.url}/absent", status=2)


def save_a_pipeline(folder):
    return fit(Tiny(seed=3), {"pipeline": Pipeline(stages=2)}, callbacks=[DiLoCoCheckpoint(folder)])


@pytest.mark.sharding
def test_a_pipelines_tied_weights_are_exported_whole(command, tmp_path):
    expected = assemble(run(save_a_pipeline, 2, tmp_path / "run"))
    for name in ("all.safetensors", "all.ckpt"):
        command("export", tmp_path / "run", tmp_path / name)
    assert_identical(expected, safetensors.torch.load_file(tmp_path / "all.safetensors"))
    model = Tiny.load_from_checkpoint(tmp_path / "all.ckpt")
    assert_identical(expected, dict(model.state_dict()))
    assert model.hparams.seed == 3 and "diloco" not in torch.load(tmp_path / "all.ckpt")

    count = sum(parameter.numel() for parameter in model.parameters())
    assert f"{count} trained parameters" in command("inspect", tmp_path / "run/last.ckpt")
    assert f"{count} parameters" in (text := command("inspect", tmp_path / "all.ckpt")) and "ordinary" in text
    command("export", tmp_path / "all.ckpt", tmp_path / "head.safetensors", "--strip-prefix=head")
    assert safetensors.torch.load_file(tmp_path / "head.safetensors").keys() == {"weight", "bias"}


def test_export_refuses_and_loses_nothing(command, tmp_path):
    folder = shutil.copytree(CHECKPOINTS, tmp_path / "run")
    (taken := tmp_path / "taken.safetensors").write_text("mine")
    assert "--force" in command("export", folder, taken, status=2) and taken.read_text() == "mine"
    assert "can resume from" in command("export", folder, folder / "last.ckpt", "--force", status=2)
    assert ".safetensors or .ckpt" in command("export", folder, tmp_path / "out.pt", status=2)
    assert "start with: weight" in command("export", folder, tmp_path / "out.ckpt", "--strip-prefix=net", status=2)
    assert "is damaged, or is no checkpoint" in command("export", taken, tmp_path / "out.ckpt", status=2)
    assert "absent.ckpt" in command("export", tmp_path / "absent.ckpt", tmp_path / "out.ckpt", status=2)
    assert not (tmp_path / "out.ckpt").exists() and "all checksums match" in command("inspect", folder)


@pytest.mark.parametrize("weights", [None, [1], torch.ones(2), {1: torch.ones(1)}])
def test_a_state_dict_that_is_none_is_refused(command, tmp_path, weights):
    torch.save({"state_dict": weights}, path := tmp_path / "odd.ckpt")
    assert "is no Lightning checkpoint" in command("inspect", path, status=2)
    assert "is no Lightning checkpoint" in command("export", path, tmp_path / "out.safetensors", status=2)


def test_odd_values_are_described(command, tmp_path):
    weights = {"sparse": torch.eye(2).to_sparse(), "note": "text"}
    torch.save({"state_dict": weights, "global_step": torch.ones(2)}, path := tmp_path / "odd.ckpt")
    assert json.loads(command("inspect", "--json", path))["checkpoints"][0]["parameters"] == 4


def test_a_save_that_is_cleared_away_meanwhile_is_not_called_damaged(command, tmp_path, monkeypatch):
    folder, verify = shutil.copytree(CHECKPOINTS, tmp_path / "run"), Catalog.verify

    def rotate_and_verify(catalog, manifest):
        monkeypatch.undo()
        shutil.rmtree(folder)
        shutil.copytree(TESTS / "samples/checkpoint-v1-int4", folder)
        verify(catalog, manifest)

    monkeypatch.setattr(Catalog, "verify", rotate_and_verify)
    assert "compression=int4" in command("inspect", folder)


@pytest.mark.parametrize(
    ("option", "value", "limit"),
    [
        *((name, 10**9, "10,000") for name in ("--sync-every", "--fragments", "--overlap-steps")),
        ("--replicas", 10**400, "1,000,000"),
        ("--parameters", "9e99T", "1000T"),
        ("--bandwidth-mbit", 1e-320, "1e-09"),
        ("--step-seconds", 1e308, "1e+09"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_numbers_past_a_limit_are_refused(capsys, option, value, limit):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--parameters=1B", "--step-seconds=1", "--bandwidth-mbit=100", option, str(value)])
    assert limit in capsys.readouterr().err
