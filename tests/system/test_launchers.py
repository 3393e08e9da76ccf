import sys
from contextlib import ExitStack

import pytest

from tests.ranks import free_port
from tests.system.commands import HAND_WORKED, assert_hand_worked, run, started


@pytest.mark.parametrize("start_method", ["popen", "spawn", "fork"])
@pytest.mark.system
def test_lightning_starts_the_ranks(tmp_path, start_method):
    run(sys.executable, HAND_WORKED, tmp_path, "--start-method", start_method, cwd=tmp_path)
    assert_hand_worked(tmp_path)


@pytest.mark.system
def test_torchrun_starts_the_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    run(*torchrun, HAND_WORKED, tmp_path, cwd=tmp_path)
    assert_hand_worked(tmp_path, environment="TorchElasticEnvironment")


@pytest.mark.system
def test_srun_makes_each_node_a_replica(slurm, tmp_path):
    script = [sys.executable, HAND_WORKED, tmp_path, "--nodes=2", "--gradients", 0, 2, 1, 5]
    slurm.run("srun", "--nodes=2", "--ntasks-per-node=2", *script, cwd=tmp_path)
    assert_hand_worked(tmp_path, replicas=(0, 0, 1, 1), environment="SLURMEnvironment")


@pytest.mark.parametrize(
    ("gradients", "replicas"),
    [((1, 3), (0, 1)), ((0, 2, 1, 5), (0, 0, 1, 1))],
    ids=["one rank a host", "two ranks a host"],
)
@pytest.mark.system
def test_two_hosts_train_over_the_link_between_them(link, tmp_path, gradients, replicas):
    script = [sys.executable, HAND_WORKED, tmp_path, "--nodes=2", "--gradients", *gradients]
    rendezvous = {"MASTER_ADDR": link.hosts[0].address, "MASTER_PORT": 29500}
    with ExitStack() as stack:
        outputs = [
            stack.enter_context(started(host.command(*script), tmp_path, {**rendezvous, "NODE_RANK": node}))
            for node, host in enumerate(link.hosts)
        ]
        for output in outputs:
            output()
    assert_hand_worked(tmp_path, replicas)
