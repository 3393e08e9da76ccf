"""Real requeues and restarts: the shipped sbatch file on two SLURM nodes, and torchrun."""

import csv
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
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
    resources = ["--ntasks-per-node=1", "--cpus-per-task=2"]
    return slurm.submit(*resources, script, *options, env={"CHECKPOINTS": checkpoints}, cwd=ROOT)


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


def short_job(folder, *, has_slurm_commands=True):
    """A program that trains until it is pre-empted, and for one more round after a requeue."""
    path = os.environ["PATH"] if has_slurm_commands else folder
    command = shlex.join(["env", f"PATH={path}", sys.executable, "-m", "tests.checkpoint.short_job", str(folder)])
    (program := folder / "short-job").write_text(f"#!/bin/sh\nexec {command}\n")
    program.chmod(0o755)
    return program


def submit_program(slurm, folder, program):
    """Through the shipped sbatch file."""
    script = (ROOT / "examples/slurm.sbatch").read_text().replace("python -m examples.cli", shlex.quote(str(program)))
    (folder / "job.sbatch").write_text(script.replace("#SBATCH --gpus-per-node", "#"))
    resources = ["--ntasks-per-node=1", "--cpus-per-task=2"]
    return slurm.submit(*resources, folder / "job.sbatch", env={"CHECKPOINTS": folder}, cwd=ROOT)


def submit_short_job(slurm, folder, **options):
    """Returns once it trains."""
    job = submit_program(slurm, folder, short_job(folder, **options))
    slurm.wait_for_output(job, "lead time")
    return job


def assert_continued_once(slurm, job):
    assert (slurm.wait(job), slurm.restarts(job)) == ("COMPLETED", 1), slurm.output(job)
    (saved,) = re.findall(r"pre-empted at step (\d+)", slurm.output(job))
    assert f"continued from step {saved}\n" in slurm.output(job)


@pytest.mark.system
@pytest.mark.parametrize(
    ("event", "has_slurm_commands"), [("pre-emption", True), ("pre-emption", False), ("time limit", False)]
)
def test_one_save_and_one_requeue(slurm, tmp_path, event, has_slurm_commands):
    job = submit_short_job(slurm, tmp_path, has_slurm_commands=has_slurm_commands)
    assert "`GraceTime`" in slurm.output(job) and "`KillWait`" in slurm.output(job)
    slurm.preempt() if event == "pre-emption" else slurm.signal(job, "USR1")
    assert_continued_once(slurm, job)
    assert ("Requeueing" if has_slurm_commands else "Could not requeue") in slurm.output(job)


@pytest.mark.system
def test_a_heterogeneous_job_is_requeued(slurm, tmp_path):
    components = [
        "#SBATCH --nodelist=n1 --ntasks-per-node=1",
        "#SBATCH hetjob",
        "#SBATCH --nodelist=n2 --ntasks-per-node=1 -c2",
    ]
    lines = ["#!/bin/sh", *components, f"srun --het-group=0,1 {shlex.quote(str(short_job(tmp_path)))}"]
    (tmp_path / "job.sbatch").write_text("\n".join(lines))
    job = slurm.submit(tmp_path / "job.sbatch", cwd=ROOT)
    slurm.wait_for_output(job, "lead time")
    slurm.signal(job, "USR1")
    assert_continued_once(slurm, job)


@pytest.mark.system
@pytest.mark.parametrize(("event", "has_slurm_commands"), [("cancel", False), ("TERM", True)])
def test_a_job_that_is_meant_to_end_stays_ended(slurm, tmp_path, event, has_slurm_commands):
    job = submit_short_job(slurm, tmp_path, has_slurm_commands=has_slurm_commands)
    slurm.cancel(job) if event == "cancel" else slurm.signal(job, event)
    assert (slurm.wait(job), slurm.restarts(job)) == ("CANCELLED" if event == "cancel" else "FAILED", 0)
    assert (tmp_path / "last.ckpt").exists(), slurm.output(job)


SCRIPT = """
import os, sys, torch
from tests.checkpoint.runs import At, die, train

def die_once_saved(trainer):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        die(trainer)

result = train(sys.argv[1], callbacks=[At(6, die_once_saved, ranks=[1])])
torch.save(result, f"{sys.argv[1]}/rank{os.environ['RANK']}.pt")
"""


@pytest.mark.system
def test_torchrun_restarts_a_killed_rank_from_the_last_save(tmp_path, unbroken):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*launcher, script, tmp_path], env=environment, timeout=240, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("`--shutdown-timeout`") == 2  # once in each start
    for rank in (0, 1):
        weights, first_step = torch.load(tmp_path / f"rank{rank}.pt")
        assert_identical(unbroken, weights)
        assert first_step in (2, 4)


@pytest.mark.system
def test_a_dead_rank_frees_the_allocation_although_the_other_is_stuck(slurm, tmp_path):
    job = submit_short_job(slurm, tmp_path)
    ranks = [each for each in psutil.process_iter(["cmdline"]) if str(tmp_path) in (each.info["cmdline"] or ())]
    stuck, dead = ranks
    stuck.suspend()  # as inside a collective that only `timeout` would end
    dead.kill()
    assert slurm.wait(job, timeout=60) == "FAILED" and not stuck.is_running()


@pytest.mark.system
def test_a_rank_may_work_on_after_the_others_have_ended(slurm, tmp_path):
    (program := tmp_path / "export").write_text('#!/bin/sh\n[ "$SLURM_PROCID" = 1 ] || { sleep 50; echo exported; }\n')
    program.chmod(0o755)
    job = submit_program(slurm, tmp_path, program)
    assert slurm.wait(job) == "COMPLETED" and "exported" in slurm.output(job)
