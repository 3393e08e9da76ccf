"""The weights come out of a checkpoint that holds a library's own objects, and nothing in it runs."""

import os
from collections import defaultdict
from enum import Enum

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lightning_diloco import load_global_weights
from lightning_diloco.command.main import main
from tests.checkpoint.test_damage import Trap
from tests.ranks import run, succeeded
from tests.store.sites import start
from tests.training import Regressor, assert_identical, make_trainer, weights_of
from tests.weights.test_other_state import RemembersItsBatches


class Mode(Enum):
    FAST = 1


class Config(dict):
    pass


class Layers(list):
    pass


class Tagged(torch.Tensor):
    pass


class Shell:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.system, (f"touch {self.path}",)


def objects(folder):
    config = Config(layers=Layers([1]), counts=defaultdict(list, a=[1]), steps=range(3), seen={1}, data=b"x")
    return [Trap(folder / "sprung"), Shell(folder / "sprung"), Mode.FAST, Regressor, nn.Linear(1, 1), config]


@pytest.mark.parametrize("how", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_an_ordinary_checkpoint(tmp_path, how):
    weights = weights_of(Regressor(batchnorm=True).bfloat16())
    stored = weights | {"head.bias": weights["head.bias"].as_subclass(Tagged), "_extra_state": Mode.FAST}
    hyperparameters = {"width": 3, "objects": objects(tmp_path)}
    torch.save({"state_dict": stored, "hyper_parameters": hyperparameters}, path := tmp_path / "theirs.ckpt", **how)
    with pytest.warns(match="_extra_state .* left out"):
        assert_identical(weights, dict(load_global_weights(path)))
        assert [main(["export", str(path), str(tmp_path / name)]) for name in ("out.safetensors", "out.ckpt")] == [0, 0]
    assert_identical(weights, load_file(tmp_path / "out.safetensors"))
    assert torch.load(tmp_path / "out.ckpt", weights_only=True)["hyper_parameters"] == {"width": 3}
    assert not (tmp_path / "sprung").exists()


class KeepsObjects(Regressor):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["theirs"] = [Mode.FAST, Config(steps=range(3))]


def save(path):
    (trainer := make_trainer(max_steps=2, limit_val_batches=0)).fit(model := KeepsObjects())
    trainer.save_checkpoint(path)
    return weights_of(model)


def test_a_save_of_this_package(tmp_path, capsys):
    weights = run(save, 2, path := str(tmp_path / "last.ckpt"))[0]
    assert main(["export", path, str(tmp_path / "out.safetensors"), "--trained-only"]) == main(["inspect", path]) == 0
    assert_identical(weights, load_file(tmp_path / "out.safetensors"))
    assert main(["export", path, str(tmp_path / "out.ckpt"), "--resumable"]) == 2
    assert "Export without --resumable" in capsys.readouterr().err


class WithExtraState(Regressor):
    def __init__(self, seed=0):
        super().__init__(seed, batchnorm=True)
        self.net.append(RemembersItsBatches())


def test_the_export_of_a_run_at_sites_loads_strictly(tmp_path):
    jobs = [start(tmp_path / "run", replica, model=WithExtraState) for replica in range(2)]
    first, _ = (succeeded(job.wait())[0].value for job in jobs)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out.ckpt")]) == 0
    assert_identical(first["weights"], weights_of(WithExtraState.load_from_checkpoint(tmp_path / "out.ckpt")))
