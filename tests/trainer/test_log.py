"""What a run prints when all goes well, and when its user has made a mistake."""

import os
import re
import subprocess
import sys
import textwrap
from importlib import import_module

import pytest
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_diloco import DiLoCoCheckpoint, DiLoCoStrategy, OuterLoop, Pipeline, StoreExchange, ZeRO1
from lightning_diloco.fabric import DiLoCoFabricStrategy
from lightning_diloco.trainer.namespaces import PUBLIC_MODULE
from tests.ranks import launch, succeeded
from tests.system.commands import ROOT
from tests.training import Regressor, make_trainer


def train(folder, strategy, **options):
    options |= {"default_root_dir": folder, "enable_checkpointing": True, "logger": True}
    make_trainer(strategy, max_steps=150, **options).fit(Regressor())


@pytest.mark.parametrize(("strategy", "count"), [("diloco", 2), ("diloco_auto", 4)])
def test_a_default_run_is_quiet(tmp_path, strategy, count):
    outcomes = succeeded(launch(train, 2, tmp_path, strategy))
    lines = [
        line for outcome in outcomes for line in outcome.output.splitlines() + outcome.warnings if "DiLoCo" in line
    ]
    assert 2 <= len(lines) <= count, lines
    # 353 weights of 4 bytes, in each of 150 steps.
    assert re.search(
        r"150 steps, \d+% of .* computing. Each replica sent .*, where DDP would have sent 211.8 kB", lines[-1]
    )


def test_a_line_starts_below_the_progress_bar(tmp_path):
    first, _ = succeeded(launch(train, 2, tmp_path, "diloco", callbacks=[TQDMProgressBar()], enable_progress_bar=True))
    lines = [line for line in first.output.splitlines() if "DiLoCo" in line]
    assert "Epoch 0" in first.output and [line[:7] for line in lines] == ["DiLoCo:"] * 2, lines


@pytest.mark.parametrize(
    ("build", "meant"),
    [
        (lambda: DiLoCoStrategy(sync_evry=3), "sync_every"),
        (lambda: DiLoCoStrategy(find_unused_params=True), "find_unused_parameters"),
        (lambda: DiLoCoFabricStrategy(compresion="int4"), "compression"),
        (lambda: DiLoCoCheckpoint(every_n_round=3), "every_n_rounds"),
        (lambda: DiLoCoCheckpoint(save_topk=3), "save_top_k"),
        (lambda: StoreExchange("run", grace_second=3), "grace_seconds"),
        (lambda: Pipeline(stages=2, micro_batches=3), "microbatches"),
        (lambda: ZeRO1(all_gather_bucket=3), "all_gather_bucket_mb"),
        (lambda: OuterLoop(Regressor(), [], fragment=3), "fragments"),
    ],
)
def test_a_misspelt_option_gets_a_suggestion(build, meant):
    with pytest.raises(TypeError, match=f"Did you mean `{meant}`"):
        build()


def output_of_failing(tmp_path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, timeout=120, **streams)
    assert done.returncode != 0
    return done.stdout


SCRIPT = """
    import lightning as L
    import lightning_diloco
    import torch
    from tests.training import Regressor

    class Faulty(Regressor):
        def training_step(self, *_):
            raise ValueError("my own")

    class Lazy(Regressor):
        def setup(self, stage):
            self.late = torch.nn.LazyLinear(2)

    strategy = lightning_diloco.DiLoCoStrategy({options})
    L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=3).fit({model}())
"""


@pytest.mark.system
@pytest.mark.parametrize(
    ("options", "model", "message"),
    [
        ("ranks_per_replica=3", "Regressor", "ranks_per_replica"),
        ("", "Lazy", "lazy module"),
        ("", "Faulty", "ValueError: my own"),
    ],
)
def test_a_mistake_ends_in_its_message_once_and_the_scripts_own_error_keeps_its_traceback(
    tmp_path, options, model, message
):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT).format(options=options, model=model))
    output = output_of_failing(tmp_path, "script.py")
    assert message in output and ("Traceback" in output) == (model == "Faulty"), output
    if model != "Faulty":
        assert output.count("ValueError") == 1 and 'script.py", line' in output, output


def test_fabric_refuses_a_layout_before_it_starts_any_rank():
    with pytest.raises(ValueError, match="ranks_per_replica"):
        Fabric(strategy=DiLoCoFabricStrategy(ranks_per_replica=3), accelerator="cpu", devices=2)


@pytest.mark.system
def test_a_config_gets_a_suggestion_in_a_program_that_has_not_imported_the_package(tmp_path):
    config = "trainer:\n  strategy:\n    class_path: lightning_diloco.DiLoCoStrategy\n    init_args: {sync_evry: 3}\n"
    (tmp_path / "config.yaml").write_text(config)
    program = "from lightning.pytorch import cli, demos; cli.LightningCLI(demos.BoringModel)"
    output = output_of_failing(tmp_path, "-c", program, "fit", "--config=config.yaml")
    assert "'sync_evry' is not accepted. Did you mean `sync_every`?" in output and "Traceback" not in output, output


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("strategy.compresion=int4", "Did you mean `compression`?"),
        ("strategy.exchange={url: run, grace_second: 3}", "Did you mean `grace_seconds`?"),
        ("callbacks={class_path: DiLoCoCheckpoint, init_args: {every_n_round: 3}}", "Did you mean `every_n_rounds`?"),
        ("strategy.xyzzy=3", "Check the spelling."),
    ],
)
def test_a_misspelt_option_in_lightning_cli_gets_a_suggestion(capsys, package, flag, advice):
    lightning = import_module(package)
    parser = import_module(f"{package}.cli").LightningArgumentParser()
    parser.add_lightning_class_args(lightning.Trainer, "trainer")
    ours = PUBLIC_MODULE[package]
    flag = flag.replace("DiLoCoCheckpoint", f"{ours}.DiLoCoCheckpoint")
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args([f"--trainer.strategy={ours}.DiLoCoStrategy", f"--trainer.{flag}"])
    assert advice in capsys.readouterr().err
