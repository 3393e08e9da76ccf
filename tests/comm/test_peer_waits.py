"""A wait for a peer that never comes says so, yields to Ctrl-C, and ends at `timeout`."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_diloco import StoreExchange, tasks
from lightning_diloco.comm import Context, peer_watchdog
from lightning_diloco.comm.world import join_world
from tests.checkpoint.runs import At
from tests.ranks import Job, assert_all_fail, free_port, join_process_group, launch, own_rank, run
from tests.system.commands import ROOT
from tests.training import WORKED, OneWeight, make_trainer

FOREVER = timedelta(hours=1)


class CtrlC(logging.Handler):
    """Is pressed once a wait has been reported."""

    def emit(self, record):
        if "has waited" in record.getMessage():
            print(record.getMessage(), flush=True)
            logging.getLogger("lightning_diloco").removeHandler(self)
            os.kill(os.getpid(), signal.SIGINT)


def part(absent=1, impatient=True):
    """From here on one rank is stuck, and the other's user is impatient."""
    if own_rank() == absent:
        time.sleep(600)
    if impatient:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        tasks.NOTICE_SECONDS, peer_watchdog._DISCONNECT_AFTER_SECONDS = 0.3, 0.2
        logging.getLogger("lightning_diloco").addHandler(CtrlC())


def rendezvous(timeout, part, absent=1):
    part(absent)
    join_world(own_rank(), 2, timeout, "gloo")


def new_group(timeout, part):
    join_process_group()
    part()
    Context(timeout=timeout)


def collective(action, timeout, part):
    join_process_group()
    Context().barrier().wait()
    context = Context(timeout=timeout)
    part()
    action(context)


def fit(strategy, timeout, part):
    callbacks = [At(2, lambda _: part()), OnExceptionCheckpoint(".")]
    trainer = make_trainer(
        WORKED | {"timeout": timeout} | strategy, max_steps=8, limit_val_batches=0, callbacks=callbacks
    )
    trainer.fit(OneWeight())


def save_after_ctrl_c(timeout, part):
    fit({}, timeout, lambda: (part(), signal.raise_signal(signal.SIGINT)))


def site(timeout, part):
    os.environ["WORLD_SIZE"] = "1"
    if own_rank() == 1:
        part()
    fit({"exchange": StoreExchange("run", replica=0, replicas=2, min_replicas=2, grace_seconds=600)}, timeout, part)


WAITS = {
    "rendezvous": (rendezvous, "a connection to the other ranks through 127.0.0.1:"),
    "rendezvous without its host": (partial(rendezvous, absent=0), "a connection to the other ranks through"),
    "new group": (new_group, "a connection to rank 1"),
    "barrier": (partial(collective, lambda context: context.barrier().wait()), "rank 1 in a barrier"),
    "objects": (partial(collective, lambda context: context.gather_objects(0)), "rank 1 in an all-gather"),
    "object": (partial(collective, lambda context: context.broadcast_object(0, 1)), "rank 1 in a broadcast"),
    "send": (partial(collective, lambda c: c.send_receive({1: torch.ones(1)}, {}).wait()), "rank 1 in a transfer"),
    "header": (partial(fit, {}), "rank 1 in an all-gather, in round 1"),
    "overlapped": (partial(fit, {"overlap_steps": 1}), "the other replicas in an overlapped sync, in round 1"),
    "after a first Ctrl-C": (save_after_ctrl_c, "rank 1 in an all-gather"),
    "site": (site, "more replicas"),
}


def wait_in(name, timeout=FOREVER, impatient=True):
    WAITS[name][0](timeout, partial(part, impatient=impatient))


def waiting_rank(name):
    return int(name == "rendezvous without its host")


def outcomes_of_waiting(names, **options):
    """All at once, since they mostly sleep."""
    jobs, outcomes = {name: Job(wait_in, 2, name, **options) for name in names}, {}
    deadline = time.monotonic() + 120
    for name, job in jobs.items():
        job.processes[waiting_rank(name)].join(max(0, deadline - time.monotonic()))
        job.signal(signal.SIGKILL)
        outcomes[name] = job.wait()[waiting_rank(name)]
    return outcomes


def test_each_wait_says_what_it_is_for_and_yields_to_ctrl_c():
    for name, outcome in outcomes_of_waiting(WAITS).items():
        assert f" s for {WAITS[name][1]}" in outcome.output, (name, outcome.output)
        assert "KeyboardInterrupt" in outcome.output and outcome.exit_code == 1, (name, outcome.output)


def test_waits_end_at_the_timeout_and_not_in_a_timeout_error():
    names = ["rendezvous", "rendezvous without its host", "new group", "objects", "send"]
    for name, outcome in outcomes_of_waiting(names, timeout=timedelta(seconds=4), impatient=False).items():
        cause = "gave up waiting for a connection" if name in names[:3] else "did not answer within `timeout`"
        assert_all_fail([outcome], "PeerError", cause, "0:00:04")


@pytest.mark.system
@pytest.mark.parametrize("name", ["rendezvous", "send", "header", "overlapped", "site"])
def test_after_ctrl_c_the_interpreter_exits(name, tmp_path):
    """The ranks of other tests skip the interpreter's own shutdown, where a process group can hang."""
    command = [sys.executable, "-c", f"from tests.comm.test_peer_waits import wait_in; wait_in({name!r})"]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "PYTHONPATH": str(ROOT)}
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, **options)))
            stack.callback(ranks[-1].kill)
        output = ranks[0].communicate(timeout=120)[0]
    assert "KeyboardInterrupt" in output and ranks[0].returncode in (1, -signal.SIGINT), output


def wait_that_nothing_ends():
    """As for a GPU whose NCCL kernel waits: the call does not return, and there is no connection to end."""
    part()
    peer_watchdog._EXIT_AFTER_SECONDS = 0.5
    peer_watchdog.watch(
        0, "a mutex", lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) or time.sleep(600)
    )


def test_where_ctrl_c_cannot_end_a_wait_it_ends_the_process():
    (outcome,) = launch(wait_that_nothing_ends, 1)
    assert outcome.exit_code == 128 + signal.SIGINT and "could not end the wait for a mutex" in outcome.output


def signalled_while_waiting():
    join_process_group()
    context = Context()
    peer = context.gather_objects(os.getpid())[0]

    async def wait_for_peer():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, heard.set)
        context.barrier().wait()
        context.barrier().wait()
        await asyncio.wait_for(heard.wait(), 30)

    if own_rank() == 0:
        asyncio.run(wait_for_peer())
    else:
        context.barrier().wait()
        time.sleep(0.2)
        os.kill(peer, signal.SIGINT)
        time.sleep(1.5)
        context.barrier().wait()
    return context.gather_objects(own_rank())


def test_a_handler_of_the_users_hears_ctrl_c_and_keeps_the_connections():
    assert run(signalled_while_waiting, 2) == [[0, 1]] * 2
