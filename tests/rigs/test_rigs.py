"""Other tests trust these rigs to inject faults and count bytes, so show that they do."""

from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
import s3fs
import torch
import torch.distributed as dist
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionClosedError

from tests import ranks
from tests.rigs.network import keep_packets_in_order
from tests.rigs.proxy import DROP, DROP_REPLY
from tests.rigs.tools import wait_until


def test_proxy_forwards_what_s3fs_sends(bucket, proxy):
    files, data = s3fs.S3FileSystem(), bytes(range(256)) * 50_000
    with files.open(f"{bucket.url}/a b/parts", "wb", block_size=5 * 2**20) as file:
        file.write(data)
    assert bucket.names() == ["a b/parts"] and bucket.read("a b/parts") == data
    assert files.size(f"{bucket.url}/a b/parts") == len(data) and files.cat(f"{bucket.url}/a b/parts") == data
    assert proxy.count("PUT", "a b/parts") >= 1


def test_proxy_injects_each_fault(bucket, proxy):
    client = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))

    def put(key):
        client.put_object(Bucket=bucket.name, Key=key, Body=b"x")

    proxy.fail(503, times=1, method="PUT", path="busy", after=1)
    proxy.fail(DROP, path="unseen")
    proxy.fail(DROP_REPLY, path="unanswered")
    put("busy1")
    for key, error in ("busy2", ClientError), ("unseen", ConnectionClosedError), ("unanswered", ConnectionClosedError):
        with pytest.raises(error):
            put(key)
    put("busy3")
    assert bucket.names() == ["busy1", "busy3", "unanswered"]

    proxy.heal()
    paused = proxy.pause()
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(put, "unseen")
        wait_until(lambda: paused.hits, "the request")
        seen_while_paused = bucket.names("unseen")
        proxy.resume()
        upload.result()
    assert (seen_while_paused, bucket.names("unseen"), proxy.count()) == ([], ["unseen"], 6)


def _broadcast_over(link):
    link.enter()
    keep_packets_in_order()
    ranks.join_process_group()
    dist.broadcast(torch.zeros(1_000_000), src=0)
    dist.barrier()


def test_link_counts_each_direction(link):
    link.shape(200)
    assert link.sent_bytes() == 0
    ranks.run(_broadcast_over, 2, link, nodes=2)
    assert 4_000_000 < link.hosts[0].sent_bytes() < 4_400_000
    assert link.hosts[1].sent_bytes() < 200_000


@pytest.mark.system
def test_slurm_signals_and_requeues_a_job_on_two_nodes(slurm, tmp_path):
    task = tmp_path / "task.sh"
    task.write_text("""
        echo "started on $SLURMD_NODENAME"
        [ -n "$SLURM_RESTART_COUNT" ] && exit 0
        trap '[ $SLURM_PROCID = 0 ] && scontrol requeue $SLURM_JOB_ID' USR1
        echo armed
        for second in $(seq 60); do sleep 1; done
    """)
    job = slurm.submit("--nodes=2", f"--wrap=srun bash {task}")
    slurm.wait_for_output(job, "armed", count=2)
    slurm.signal(job)
    assert (slurm.wait(job), slurm.restarts(job)) == ("COMPLETED", 1)
    assert slurm.output(job).count("started on n2") == 2
