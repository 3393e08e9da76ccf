"""Connections outlive a firewall's patience, and a failure of one is called what it is."""

import os
import signal
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_diloco import OuterLoop
from lightning_diloco.comm import Context, sockets
from lightning_diloco.comm.peer_waits import explain_failure
from tests.checkpoint.runs import saves_in
from tests.ranks import PROCESSES, assert_all_fail, join_process_group, launch, own_rank, run, succeeded
from tests.rigs.firewall import firewall
from tests.rigs.tools import wait_until
from tests.training import WORKED, OneWeight, make_trainer

FORGETS_AFTER = 3


def fit_across(link, model, strategy=None):
    link.enter()
    options = {"num_nodes": 2, "max_steps": 4, "val_check_interval": 2}
    make_trainer(WORKED | {"timeout": timedelta(seconds=15)} | (strategy or {}), **options).fit(model)


class SavesAfterIdling(OneWeight):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            time.sleep(FORGETS_AFTER + 1)
            self.trainer.save_checkpoint(self.folder / "last.ckpt")
            Context().barrier().wait()  # a new group needs the connection to the rendezvous
            dist.barrier()


def idle_and_save(link, folder, keep_alive_seconds):
    sockets.KEEP_ALIVE_SECONDS = keep_alive_seconds
    fit_across(link, SavesAfterIdling(folder))


def test_a_save_after_a_long_idle_passes_a_firewall(tmp_path):
    with firewall(FORGETS_AFTER) as between:
        succeeded(launch(idle_and_save, 2, between.link, tmp_path, 1, nodes=2))
    assert list(saves_in(tmp_path)) == [3] and not between.dropped


@pytest.mark.system
def test_without_timely_probes_it_does_not(tmp_path):
    with firewall(FORGETS_AFTER) as between:
        assert_all_fail(launch(idle_and_save, 2, between.link, tmp_path, 3600, nodes=2), "the network is down")
    assert not saves_in(tmp_path) and between.dropped


def has_probes(host):
    """For each connection, as the kernel reports it. One with data under way shows another timer for a moment."""
    listing = subprocess.run(host.command("ss", "-Htno", "state", "established"), capture_output=True, check=True)
    return {tuple(line.split()[2:4]): "timer:(keepalive," in line for line in listing.stdout.decode().splitlines()}


def connect_lazily(link):
    host = link.enter()
    join_process_group()
    dist.barrier()
    dist.barrier(dist.new_group())
    users = has_probes(host)
    loop = OuterLoop(OneWeight(), sync_every=1)
    before_the_sync = has_probes(host)
    dist.barrier()  # or the other rank could connect before this one has looked
    loop.step()
    of_the_sync = has_probes(host).keys() - before_the_sync.keys()
    assert of_the_sync
    wait_until(lambda: all(map(has_probes(host).get, of_the_sync)), "keep-alive on the sync's connections", 30)
    assert {ends: has_probes(host)[ends] for ends in users} == users
    Context().barrier().wait()


def test_connections_that_are_made_on_first_use_are_kept_alive_and_the_users_groups_are_left_alone(link):
    assert sockets.KEEP_ALIVE_SECONDS <= 30
    run(connect_lazily, 2, link, nodes=2, env={"TORCH_GLOO_LAZY_INIT": "1"})


class IsReset(OneWeight):
    """Has the firewall reset the connection that is used next at `place`."""

    def __init__(self, place, reset_next, meeting, folder):
        super().__init__()
        self.reach = lambda here: here == place and (meeting.wait(60), reset_next.set())
        self.folder = folder

    def on_fit_start(self):
        self.reach("barrier")
        self.trainer.strategy.barrier()

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.trainer.save_checkpoint(self.folder / "last.ckpt")
            self.reach("sync")

    def on_save_checkpoint(self, checkpoint):
        self.reach("save")

    def validation_step(self, batch, batch_idx):
        self.reach("validation")
        super().validation_step(batch, batch_idx)


def fit_until_reset(link, place, *arguments):
    fit_across(link, IsReset(place.removeprefix("overlapped "), *arguments), {"overlap_steps": int("overlap" in place)})


@pytest.mark.parametrize(
    "place",
    [
        "sync",
        "save",
        *(pytest.param(p, marks=pytest.mark.system) for p in ("overlapped sync", "barrier", "validation")),
    ],
)
def test_a_reset_is_called_a_reset(place, tmp_path):
    with firewall() as between:
        meeting = PROCESSES.Barrier(2)
        outcomes = launch(fit_until_reset, 2, between.link, place, between.reset_next, meeting, tmp_path, nodes=2)
    assert between.resets == 1
    assert_all_fail(outcomes, " reset", 'start the job again, under a Trainer with `ckpt_path="last"`')
    # A rank that is slow to notice has really lost the other by then.
    assert any("was reset" in outcome.error and "lost a peer" not in outcome.error for outcome in outcomes)


def die_with_unread_data():
    join_process_group()
    context, _ = Context(), Context()
    peer = context.gather_objects(os.getpid())[1]
    if own_rank() == 1:
        time.sleep(600)
    os.kill(peer, signal.SIGSTOP)
    wait_until(lambda: "T (stopped)" in Path(f"/proc/{peer}/status").read_text(), "the peer to stop")
    work = context.send_receive({1: torch.zeros(1)}, {})
    os.kill(peer, signal.SIGKILL)
    work.wait()


def test_a_peer_whose_death_resets_its_connection_is_a_lost_peer():
    assert_all_fail(launch(die_with_unread_data, 2)[:1], "lost a peer in a transfer: its connections were reset")


@pytest.mark.parametrize(
    "text", ["CUDA out of memory", "CUDA error: the launch timed out and was terminated", "shape '[2]' is invalid"]
)
def test_other_errors_are_not_blamed_on_a_peer(text):
    assert explain_failure(RuntimeError(text), 0, "in round 1", timedelta(seconds=1)) is None
