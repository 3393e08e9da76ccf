"""Sites as they are really started: from the example, from YAML and by SLURM."""

import re
import sys

import pytest
from jsonargparse import ArgumentParser
from lightning.pytorch.strategies import Strategy

from lightning_diloco import load_global_weights
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.reading import describe_run, is_run, read_global_weights
from tests.rigs.slurm import ENDED
from tests.rigs.tools import wait_until
from tests.system.commands import ROOT, run
from tests.training import assert_identical

# With a short grace time, a site that the other tests slow down would cut its round short.
EXAMPLE = [sys.executable, "-m", "examples.two_sites", "--steps=60", "--grace-seconds=600"]
EPOCH_BATCHES = 4000


def assert_one_model(output, url):
    scores = dict(re.findall(r"site (\d), step +60: perplexity (\S+)", output))
    assert scores["0"] == scores["1"] and float(scores["0"]) < 40  # an untrained model scores 128
    assert output.count("replica 0 50%, replica 1 50%") == 2 and describe_run(f"{url}/store")["ended"]
    saved = [load_global_weights(f"{url}/checkpoints/replica-{replica}/last.ckpt") for replica in (0, 1)]
    assert_identical(read_global_weights(f"{url}/store"), *saved)


@pytest.mark.system
def test_the_example_trains_one_model(tmp_path):
    assert_one_model(run(*EXAMPLE, cwd=tmp_path, env={"PYTHONPATH": ROOT}), tmp_path / "runs/two_sites")


@pytest.mark.system
@pytest.mark.parametrize("bucket", ["minio"], indirect=True)
def test_two_slurm_jobs_train_one_model(bucket, slurm, tmp_path):
    command = f"srun {' '.join(EXAMPLE)} --url={bucket.url}"
    jobs = [
        slurm.submit(f"--nodelist=n{r + 1}", f"--wrap={command} --replica={r}", env={"PYTHONPATH": ROOT}, cwd=tmp_path)
        for r in (0, 1)
    ]
    assert [slurm.wait(job) for job in jobs] == ["COMPLETED"] * 2, [slurm.output(job) for job in jobs]
    assert_one_model("".join(map(slurm.output, jobs)), bucket.url)


def test_yaml_builds_the_exchange_and_opens_no_connection():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=Strategy)
    config = parser.parse_string("""
        strategy:
          class_path: lightning_diloco.DiLoCoStrategy
          init_args:
            exchange:
              class_path: lightning_diloco.StoreExchange
              init_args: {url: "s3://absent/run", replica: 1, replicas: 3, storage_options: {anon: true}}
    """)
    exchange = parser.instantiate(config).strategy.exchange
    assert isinstance(exchange, StoreExchange)
    assert (exchange.url, exchange.replica, exchange.storage_options) == ("s3://absent/run", 1, {"anon": True})


def submit_sites(slurm, folder, nodes):
    resources = [f"--nodes={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1"]
    options = [
        "--trainer.accelerator=cpu",
        "--model.width=16",
        f"--trainer.limit_train_batches={EPOCH_BATCHES}",
        "--trainer.limit_val_batches=1",
        f"--trainer.logger.init_args.save_dir={folder}/logs",
        "--trainer.strategy.init_args.exchange.init_args.grace_seconds=8",
    ]
    # The test's nodes have no GPUs, and an option on the command line can't take back a request for them.
    script = folder / "sites.sbatch"
    script.write_text((ROOT / "examples/sites.sbatch").read_text().replace("#SBATCH --gpus-per-node", "#"))
    return slurm.submit(*resources, script, *options, env={"RUN": folder}, cwd=ROOT)


def samples_by_site(url):
    return [replica["samples"] for replica in describe_run(url, verify=False)["replicas"]] if is_run(url) else []


def start_two_sites(slurm, folder):
    job, url = submit_sites(slurm, folder, nodes=2), folder / "store"
    wait_until(lambda: sum(map(bool, samples_by_site(url))) == 2 or slurm.state(job) in ENDED, "both nodes to train")
    return job, url


@pytest.mark.system
def test_a_requeued_job_of_sites_finishes_the_epoch(slurm, tmp_path):
    job, url = start_two_sites(slurm, tmp_path)
    slurm.signal(job, "USR1")
    assert (slurm.wait(job), slurm.restarts(job)) == ("COMPLETED", 1), slurm.output(job)
    assert len(samples_by_site(url)) == 2 and sum(samples_by_site(url)) >= 0.99 * 8 * EPOCH_BATCHES
    assert "max_epochs" in describe_run(url)["reason"]


@pytest.mark.system
def test_one_slurm_job_survives_a_node_and_a_later_job_joins_in(slurm, tmp_path):
    job, url = start_two_sites(slurm, tmp_path)
    slurm.signal(f"{job}.1", "KILL")
    slurm.wait_for_output(job, "going on without")
    later = submit_sites(slurm, tmp_path, nodes=1)
    assert [slurm.wait(job), slurm.wait(later)] == ["COMPLETED"] * 2, slurm.output(job) + slurm.output(later)
    assert re.search(r"joined the run .* as replica [01],.*\d+ rounds", slurm.output(later), re.S)
    assert "NOTHING WILL BE TRAINED" not in slurm.output(later)
    assert sum(samples_by_site(url)) >= 0.99 * 8 * EPOCH_BATCHES and "max_epochs" in describe_run(url)["reason"]
