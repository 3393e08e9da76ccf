"""The demo, from code and from YAML, and LightningCLI's handling of the strategy."""

import csv
import io
import re
import runpy
import sys
from contextlib import redirect_stdout

import pytest
import yaml

from tests import ranks
from tests.system.commands import ROOT, run

CONFIG = ROOT / "examples" / "demo.yaml"
SHORT = ("--trainer.max_steps=60", "--trainer.val_check_interval=30")
ADAM = """
trainer:
  strategy:
    class_path: lightning_diloco.DiLoCoStrategy
    init_args:
      sync_every: 7
      compression: int8
      timeout: "0:05:00"
      outer_optimizer:
        class_path: torch.optim.Adam
        init_args: {lr: 0.05, betas: [0.8, 0.9]}
"""


def _main(module, *arguments):
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__")


def _logged(folder, column):
    (metrics,) = folder.rglob("metrics.csv")
    return [float(row[column]) for row in csv.DictReader(metrics.read_text().splitlines()) if row[column]]


@pytest.mark.system
def test_the_demo_learns_and_reports_the_traffic_saved(tmp_path):
    output = run(sys.executable, "-m", "examples.demo", "--steps=60", cwd=tmp_path, env={"PYTHONPATH": ROOT})
    first, second = map(float, re.findall(r"step +\d+: perplexity ([\d.]+)", output))
    assert second < first < 128  # what guessing scores
    # The two rounds have 8 and 4 syncs, and the ending one more.
    sent, with_ddp = map(float, re.search(r"sent ([\d.]+) MB, where DDP would have sent ([\d.]+) MB", output).groups())
    assert "2 replicas" in output and with_ddp / sent == pytest.approx(60 / 13, rel=0.02)


@pytest.mark.parametrize("strategy", [(), ("--trainer.strategy=diloco",)], ids=["class_path", "name"])
@pytest.mark.system
def test_the_demo_runs_from_yaml(tmp_path, strategy):
    logger = ("--trainer.logger=CSVLogger", f"--trainer.logger.save_dir={tmp_path}")
    ranks.run(_main, 2, "examples.cli", "fit", "--config", CONFIG, *SHORT, *logger, *strategy)
    first, second = _logged(tmp_path, "perplexity")
    assert second < first < 128
    assert _logged(tmp_path, "diloco/round") == [1, 2]


def _printed_config(*paths):
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit, match="0"):
        _main("examples.cli", "fit", *(f"--config={path}" for path in paths), "--print_config")
    return printed.getvalue()


def _print_twice(folder):
    (folder / "printed.yaml").write_text(_printed_config(CONFIG, folder / "adam.yaml"))
    return _printed_config(folder / "printed.yaml")


def test_print_config_round_trips_with_an_outer_optimizer(tmp_path):
    (tmp_path / "adam.yaml").write_text(ADAM)
    (again,) = ranks.run(_print_twice, 1, tmp_path)
    assert again == (tmp_path / "printed.yaml").read_text()
    options = yaml.safe_load(again)["trainer"]["strategy"]["init_args"]
    assert (options["sync_every"], options["compression"], options["timeout"]) == (7, "int8", "0:05:00")

    brief = ("--trainer.max_steps=14", "--trainer.limit_val_batches=0")
    outcomes = ranks.launch(_main, 2, "examples.cli", "fit", "--config", tmp_path / "printed.yaml", *brief)
    output = ranks.succeeded(outcomes)[0].output
    assert re.search(r"outer_optimizer=.Adam \{'lr': 0.05, 'betas': .0.8, 0.9.", output) and "2 rounds" in output
