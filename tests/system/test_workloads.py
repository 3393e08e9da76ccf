"""The examples with real models and data, run briefly."""

import math
import os
import runpy
import shlex
import shutil
import sys

import pytest
import torch

from lightning_diloco import load_global_weights
from lightning_diloco.command.main import main
from tests.ranks import Job, run, succeeded
from tests.rigs.bf16 import FastBFloat16
from tests.system.commands import ROOT
from tests.test_docs import blocks
from tests.training import assert_identical

pytestmark = pytest.mark.system
PROMPT = torch.arange(100, 116)[None]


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


@pytest.mark.timeout(900)
def test_the_lora_page_tunes_an_adapter_at_two_sites_and_it_opens_with_from_pretrained(tmp_path, monkeypatch):
    for name in ("lora.py", "lora.yaml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    fit, *exports = (shlex.split(command)[1:] for command in blocks("lora", "sh"))
    brief = ["--trainer.max_steps=8", "--trainer.val_check_interval=4", "--trainer.limit_val_batches=2"]
    brief += ["--trainer.strategy.init_args.exchange.init_args.replicas=2", "--trainer.accelerator=cpu"]
    jobs = [Job(tune_at_a_site, 1, tmp_path, [*fit, *brief]) for _ in range(2)]
    first, second = (succeeded(job.wait(800))[0].value for job in jobs)
    assert torch.equal(first, second)
    # The frozen base has 330 MB, and never travels.
    assert sum(path.stat().st_size for path in (tmp_path / "runs/lora/store").rglob("*")) < 200e6

    monkeypatch.chdir(tmp_path)
    assert [main(command) for command in exports] == [0, 0]
    for folder in ("adapter", "final-adapter"):
        exec(blocks("lora", "python")[0].replace("adapter", folder), names := {})
        model = names["model"].eval()
        torch.testing.assert_close(model(PROMPT).logits, first)
    with model.disable_adapter():
        assert not torch.allclose(model(PROMPT).logits, first, atol=1e-2)


def tune_at_a_site(folder, arguments):
    """Run the script, and return the trained model's outputs."""
    os.chdir(folder)
    sys.argv = arguments
    return runpy.run_path(arguments[0], run_name="__main__")["cli"].model.model.eval()(PROMPT).logits.detach()
