"""`lightning-diloco check`, on stores that work and that don't, and on links."""

import json
import os
import sys
from pathlib import Path

import pytest

from lightning_diloco.command import main as command
from lightning_diloco.command.check import link as link_check
from lightning_diloco.command.check import storage
from tests.ranks import Job, free_port, launch, own_rank, succeeded
from tests.system.commands import run

CHECK = [Path(sys.executable).with_name("lightning-diloco"), "check"]
JOB = ["--parameters=100M", "--step-seconds=1"]


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(storage, "_MOST_BYTES", 2**18)


def check(capsys, *arguments):
    code = command.main(["check", "--json", *map(str, arguments)])
    return code, json.loads(capsys.readouterr().out)


def failed(facts):
    return {each["name"]: each["detail"] for each in facts["checks"] if not each["ok"]}


def test_a_folder_is_left_as_it_was(tmp_path, capsys):
    (tmp_path / "mine").write_text("kept")
    for folder in (tmp_path, tmp_path / "not yet/there"):
        assert command.main(["check", str(folder), *JOB]) == 0
        text = capsys.readouterr().out
        assert "ok      create if absent" in text and "All is well." in text and "Recommended" in text
        assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_bucket_is_measured_and_left_as_it_was(bucket, proxy, capsys):
    proxy.delay = 0.05
    code, facts = check(capsys, f"{bucket.url}/run", *JOB, "--price-per-gb=0.09")
    assert (code, facts["ok"], failed(facts)) == (0, True, {})
    assert min(facts["read_ms"], facts["write_ms"]) >= 50 and min(facts["upload_mbit"], facts["download_mbit"]) > 0
    assert facts["plan"]["default"]["cost_per_day"] > 0
    assert proxy.count("PUT", header="(?i)if-none-match") == 2
    assert bucket.names() == []
    assert not bucket.client.list_multipart_uploads(Bucket=bucket.name).get("Uploads")


@pytest.mark.parametrize(
    ("denied", "name", "remedy"),
    [
        ({"method": "PUT"}, "write", "s3:PutObject"),
        ({"method": "GET", "path": "/file$"}, "read", "s3:GetObject"),
        ({"method": "GET", "path": "list-type"}, "list", "s3:ListBucket"),
        ({"method": "GET", "path": "/missing$"}, "tell a missing file", "no limit on prefixes"),
        ({"method": "PUT", "header": "(?i)if-none-match"}, "create if absent", "If-None-Match"),
        ({"method": "GET", "path": r"\?uploads"}, "free a killed upload", "s3:ListBucketMultipartUploads"),
    ],
)
@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
def test_a_missing_permission_is_named_with_its_remedy(bucket, proxy, capsys, denied, name, remedy):
    proxy.fail(403, **denied)
    code, facts = check(capsys, f"{bucket.url}/run")
    assert (code, facts["ok"]) == (1, False) and remedy in failed(facts)[name]
    assert bucket.names() == []


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
def test_what_cannot_be_deleted_is_named(bucket, proxy, capsys):
    proxy.fail(403, method="DELETE", path="^[^?]*$")
    proxy.fail(403, method="POST", path=r"\?delete")
    code, facts = check(capsys, f"{bucket.url}/run")
    assert code == 1 and "s3:DeleteObject" in failed(facts)["delete"]
    assert all(name.rpartition("/")[0] in failed(facts)["delete"] for name in bucket.names())


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)
def test_a_bucket_that_does_not_exist_is_not_made(bucket, capsys):
    code, facts = check(capsys, "s3://no-such-bucket/run")
    assert code == 1 and list(failed(facts)) == ["write"]
    assert "no-such-bucket" not in [each["Name"] for each in bucket.client.list_buckets()["Buckets"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "srun or torchrun"), (["s3:/bucket/run"], "s3://"), ([".", "--parameters=1B"], "--step-seconds")],
)
def test_bad_arguments(capsys, monkeypatch, arguments, message):
    monkeypatch.delenv("RANK", raising=False)
    assert command.main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


def check_link(hosts=None, interfaces=None, start_seconds=30):
    link_check._START_SECONDS = start_seconds
    if hosts:
        hosts[own_rank()].enter()
    if interfaces:
        os.environ["GLOO_SOCKET_IFNAME"] = interfaces[own_rank()]
    return command.main(["check", *JOB])


def test_the_link_is_measured_and_the_first_task_speaks():
    first, second = succeeded(launch(check_link, 2))
    assert (first.value, second.value) == (0, 0)
    assert first.output.count("uses the interface lo") == 2 and "Mbit/s each way" in first.output
    assert "Recommended" in first.output and "Recommended" not in second.output


def test_a_misspelt_interface_is_named_beside_those_that_exist():
    first, second = succeeded(launch(check_link, 2, interfaces=["lo", "eht0"]))
    assert (first.value, second.value) == (1, 1)
    assert "FAILED  node 1" in first.output and "no interface eht0" in first.output and "lo" in first.output


@pytest.mark.parametrize(("rank", "message"), [(0, "FAILED  node 1: It did not reach"), (1, "can't reach the first")])
def test_a_node_that_never_comes_is_named(rank, message):
    place = {"WORLD_SIZE": 2, "GROUP_RANK": rank, "GROUP_WORLD_SIZE": 2}
    (alone,) = succeeded(launch(check_link, 1, start_seconds=2, env=place))
    assert alone.value == 1 and message in alone.output


@pytest.mark.system
def test_a_capped_link_is_measured(link):
    link.shape(100)
    outcomes = Job(check_link, 2, link.hosts, nodes=2, env={"MASTER_ADDR": link.hosts[0].address}).wait()
    output = succeeded(outcomes)[0].output
    assert all(f"{host.interface}, {host.address}" in output for host in link.hosts)
    assert 0 < int(output.partition("speed: ")[2].split()[0]) <= 110


@pytest.mark.system
def test_a_peer_that_listens_on_the_wrong_interface_is_named(link):
    environment = {"MASTER_ADDR": link.hosts[0].address}
    first, second = succeeded(launch(check_link, 2, link.hosts, [link.hosts[0].interface, "lo"], env=environment))
    assert (first.value, second.value) == (1, 1)
    assert "can't reach node 1" in first.output and "127.0.0.1 on lo" in first.output


@pytest.mark.system
def test_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    assert run(*torchrun, "--no-python", *CHECK, cwd=tmp_path).count("All is well.") == 1


@pytest.mark.system
def test_under_srun_one_task_of_each_node_takes_part(slurm):
    facts = json.loads(slurm.run("srun", "--nodes=2", "--ntasks-per-node=2", *CHECK, "--json"))
    assert facts["ok"] and len(facts["nodes"]) == 2 and facts["bandwidth_mbit"] > 0
