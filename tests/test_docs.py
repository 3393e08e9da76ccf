"""Runs the docs' snippets, configs and commands, with only the devices, the length and the bucket's name replaced."""

import inspect
import os
import re
import runpy
import shlex
import sys

import lightning as L
import pytest
import torch

import lightning_diloco
from examples.text import TextData
from examples.transformer import Transformer, next_token_loss
from lightning_diloco.command.main import COMMANDS, main
from tests.ranks import Job, run, succeeded
from tests.system.commands import ROOT
from tests.training import assert_identical

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Its snippets quote the source, and test_architecture.py compares them with it.
TOUR = "architecture"
# It needs a download, so tests/system/test_workloads.py follows it.
LORA = "lora"
STEPS = 3
SMALL = {"width": 8, "heads": 2}


def blocks(page, language, bucket="s3://bucket"):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page].read_text(), re.M | re.S)
    return [text.replace("s3://bucket", bucket) for its, text in found if its == language]


def case(page, *rest):
    return pytest.param(page, *rest, marks=[pytest.mark.sharding] * (page == "large-replicas"))


def run_snippets(snippets):
    """Later snippets see the names of earlier ones. Returns the steps of every `fit`, and each snippet's weights."""
    fits, weights = [], []
    here = {"accelerator": "cpu", "devices": int(os.environ["WORLD_SIZE"]), "num_nodes": 1, "max_steps": STEPS}

    class Brief(L.Trainer):
        def __init__(self, **options):
            super().__init__(**options | here, limit_val_batches=1)

        def fit(self, *args, **kwargs):
            super().fit(*args, **kwargs)
            fits.append(self.strategy.loop.steps)

    L.Trainer = Brief
    data = TextData(batch_size=4)
    data.setup("fit")
    batches = [data.training_set[start : start + 4] for start in torch.randint(1000, (STEPS,))]
    names = {"data": data, "batches": batches, "loss_fn": next_token_loss}
    for snippet in snippets:
        names["model"] = model = Transformer(**SMALL)
        exec(snippet, names)
        weights.append(model.state_dict())
    return fits, weights


def count_fits(snippets):
    return [STEPS] * sum(snippet.count(".fit(") for snippet in snippets)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page, "python") and page not in (TOUR, LORA)])
@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
def test_snippets(page, bucket):
    snippets = blocks(page, "python", bucket.url)
    sites, size = {"sites": (2, 1), "large-replicas": (1, 4)}.get(page, (1, 2))
    jobs = [Job(run_snippets, size, snippets) for _ in range(sites)]
    results = [outcome.value for job in jobs for outcome in succeeded(job.wait())]
    assert [fits for fits, _ in results] == [count_fits(snippets)] * len(results)
    for snippet, *weights in zip(snippets, *(weights for _, weights in results), strict=True):
        if "(model" in snippet or "model.load" in snippet:
            assert_identical(*weights)


def run_config(path, script):
    brief = ["--trainer.accelerator=cpu", "--trainer.devices=2", f"--trainer.max_steps={STEPS}"]
    sys.argv = [script, "fit", f"--config={path}", *brief, "--trainer.limit_val_batches=0", "--model.width=8"]
    if script == "examples.cli":
        runpy.run_module(script, run_name="__main__")
    else:
        from lightning.pytorch.cli import LightningCLI

        from examples.pipeline import PipelinedTransformer

        LightningCLI(PipelinedTransformer, TextData)


@pytest.mark.parametrize(
    ("page", "index"), [case(page, index) for page in PAGES for index in range(len(blocks(page, "yaml")))]
)
def test_configs(page, index, tmp_path):
    (tmp_path / "config.yaml").write_text(config := blocks(page, "yaml")[index])
    job = Job(run_config, 2, tmp_path / "config.yaml", "pipelined" if "Pipeline" in config else "examples.cli")
    assert f"DiLoCo: 1 round, {STEPS} steps" in succeeded(job.wait())[0].output


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
def test_commands(bucket, tmp_path, monkeypatch, capsys):
    run(run_snippets, 2, blocks("checkpoints", "python", bucket.url)[:1])
    monkeypatch.chdir(tmp_path)
    run(run_snippets, 2, [f"import os; os.chdir({str(tmp_path)!r})", *blocks("first-run", "python")])
    pages = [page for page in PAGES if page != LORA]
    lines = [line for page in pages for text in blocks(page, "sh", bucket.url) for line in text.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("lightning-diloco")]
    assert {command[0] for command in commands} == set(COMMANDS)
    assert [main(command) for command in commands] == [0] * len(commands)
    assert blocks("command", "")[0] in capsys.readouterr().out
    assert Transformer.load_from_checkpoint("weights.ckpt").hparams["width"] == SMALL["width"]


@pytest.mark.parametrize("name", ["DiLoCoStrategy", "DiLoCoCheckpoint", "ZeRO1", "Pipeline", "StoreExchange"])
def test_every_option_is_listed_with_its_default(name):
    section = PAGES["options"].read_text().partition(f"## {name}\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| `(\w+)` \| `?(.+?)`? \|", section, re.M)
    parameters = inspect.signature(getattr(lightning_diloco, name)).parameters.values()
    actual = {p.name: "required" if p.default is p.empty else repr(p.default) for p in parameters if p.name != "kwargs"}
    actual = {
        name: default.replace("datetime.timedelta(seconds=1800)", "30 minutes") for name, default in actual.items()
    }
    assert {option: default.replace('"', "'") for option, default in rows} == actual


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
