"""Real requeues and restarts: the shipped sbatch file on two SLURM nodes, and torchrun."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_diloco import load_global_weights
from tests.ranks import free_port
from tests.training import assert_identical

ROOT = Path(__file__).parents[2]
STEPS = 600


def submit(slurm, checkpoints, logs, steps=STEPS):
    """The test's nodes have no GPUs, and an option on the command line can't take back a request for them."""
    lines = (ROOT / "examples/slurm.sbatch").read_text().splitlines(keepends=True)
    (script := logs / "job.sbatch").write_text("".join(line for line in lines if "--gpus-per-node" not in line))
    options = [f"--trainer.max_steps={steps}", f"--trainer.logger.init_args.save_dir={logs}", "--model.width=16"]
    options.append("--trainer.accelerator=cpu")
    return slurm.submit("--ntasks-per-node=1", str(script), *options, env={"CHECKPOINTS": checkpoints}, cwd=ROOT)


@pytest.mark.system
@pytest.mark.timeout(600)
@pytest.mark.parametrize("bucket", ["minio"], indirect=True)
def test_the_sbatch_file_survives_a_requeue(slurm, bucket, tmp_path):
    job = submit(slurm, f"{bucket.url}/requeued", tmp_path)
    slurm.wait_for_output(job, "lead time")
    slurm.signal(job, "USR1")
    assert slurm.wait(job) == "COMPLETED", slurm.output(job)
    assert slurm.restarts(job) == 1 and slurm.output(job).count("Requeueing") == 1

    assert slurm.wait(submit(slurm, f"{bucket.url}/unbroken", tmp_path)) == "COMPLETED"
    assert_identical(*(load_global_weights(f"{bucket.url}/{run}/last.ckpt") for run in ("unbroken", "requeued")))
    starts = [(tmp_path / f"job-{job}/version_{start}/metrics.csv").read_text().splitlines() for start in (0, 1)]
    rounds = [float(row["diloco/round"]) for rows in starts for row in csv.DictReader(rows) if row["diloco/round"]]
    assert rounds == list(range(1, STEPS // 30 + 1))


@pytest.mark.system
def test_a_cancelled_job_saves_and_is_not_requeued(slurm, tmp_path):
    job = submit(slurm, str(tmp_path / "run"), tmp_path, steps=10**6)
    slurm.wait_for_output(job, "lead time")
    slurm.cancel(job)
    assert slurm.wait(job) == "CANCELLED"
    assert slurm.restarts(job) == 0 and "Requeueing" not in slurm.output(job)
    assert (tmp_path / "run/last.ckpt").exists(), slurm.output(job)


SCRIPT = """
import os, sys, torch
from tests.checkpoint.runs import At, die, train

def die_once_saved(trainer):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        die(trainer)

result = train(sys.argv[1], callbacks=[At(6, die_once_saved, ranks=[1])])
torch.save(result, f"{sys.argv[1]}/rank{os.environ['RANK']}.pt")
"""


def test_torchrun_restarts_a_killed_rank_from_the_last_save(tmp_path, unbroken):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, script, tmp_path], check=True, env=environment, timeout=240)
    for rank in (0, 1):
        weights, first_step = torch.load(tmp_path / f"rank{rank}.pt")
        assert_identical(unbroken, weights)
        assert first_step in (2, 4)
