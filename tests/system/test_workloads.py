"""The examples with real models and data, run briefly."""

import math

import pytest
import torch

from lightning_diloco import load_global_weights
from lightning_diloco.command.main import main
from tests.ranks import run
from tests.rigs.bf16 import FastBFloat16
from tests.training import assert_identical

pytestmark = pytest.mark.system


def classify():
    from examples.digits import train

    return train(steps=240)


def test_the_classifier_learns():
    first, second = run(classify, 2)
    assert first == second and first["accuracy"] > 0.9 and first["loss"] < math.log(10) / 4


def with_muon():
    from examples.fabric_muon import train

    return train(steps=60)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_the_fabric_loop_learns():
    first, second = run(with_muon, 2)
    assert first == second and first[1] < first[0] < 3.5


def fine_tune(folder):
    from examples.finetune import train

    with FastBFloat16():
        return train(folder, steps=6, validation_windows=8)


@pytest.mark.timeout(900)
def test_distilgpt2_is_fine_tuned_and_opens_with_from_pretrained(tmp_path):
    from transformers import AutoModelForCausalLM

    losses = run(fine_tune, 2, tmp_path, timeout=800)[0]
    assert losses["after"] < losses["before"]
    trained = {
        key.removeprefix("model."): value for key, value in load_global_weights(tmp_path / "weights.ckpt").items()
    }
    export = ["export", f"{tmp_path}/weights.ckpt", f"{tmp_path}/model/model.safetensors", "--strip-prefix=model."]
    for written_by in ("save_pretrained", "the command"):
        if written_by == "the command":
            (tmp_path / "model/model.safetensors").unlink()
            assert main(export) == 0
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        assert_identical(trained, dict(model.state_dict()))
        assert model.lm_head.weight is model.transformer.wte.weight
