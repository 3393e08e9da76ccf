"""A run leaves the process as it found it, so that a sweep can make any number of them."""

import gc
import os
import socket
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.optim import optimizer as optimizer_module

from lightning_diloco import DiLoCoCheckpoint, OuterLoop, StoreExchange, ZeRO1, load_global_weights
from tests.fabric.loops import make_fabric
from tests.ranks import join_process_group, own_rank, run
from tests.rigs.tools import wait_until
from tests.training import WORKED, OneWeight, make_trainer


def held():
    """Threads, descriptors, and torch's process groups."""
    gc.collect()
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), len(dist.distributed_c10d._world.pg_map)


class Fails(OneWeight):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            raise ValueError("the user's own error")


def fit(folder, strategy, model=OneWeight):
    saver = DiLoCoCheckpoint(folder, every_n_rounds=1)
    trainer = make_trainer(WORKED | strategy, max_steps=5, val_check_interval=2, callbacks=[saver])
    with suppress(ValueError):
        trainer.fit(model())
    assert trainer.global_step == (3 if model is Fails else 5)
    return trainer


def fit_in_many_ways(folder):
    join_process_group()
    before = held()
    fits = {
        "plain": ({},),
        "overlapped": ({"overlap_steps": 1},),
        "DDP in the replica": ({"ranks_per_replica": 2},),
        "ZeRO-1": ({"ranks_per_replica": 2, "zero1": ZeRO1()},),
        "a site": ({"exchange": StoreExchange(folder / "run", replica=0, replicas=1)},),
        "an error": ({}, Fails),
        "an error with a sync in flight": ({"overlap_steps": 1, "sync_every": 3}, Fails),
    }
    # The Trainers stay alive, as in a sweep that keeps them for their scores.
    trainers = []
    for name, arguments in fits.items():
        trainers.append(fit(folder / name, *arguments))
        wait_until(lambda: held() == before, f"{before} after the fit '{name}', and not {held()}", 10)
    return [thread.name for thread in threading.enumerate()]


def test_a_fit_that_ends_well_or_badly_leaves_no_thread_descriptor_or_group(tmp_path):
    assert run(fit_in_many_ways, 2, tmp_path) == [["MainThread"]] * 2


def go_on_after_fit(folder, model):
    join_process_group()
    before = held()
    trainer = fit(folder / "run", {}, model)
    trainer.save_checkpoint(folder / "after.ckpt")
    total = trainer.strategy.reduce(torch.ones(()), reduce_op="sum").item()
    first_rank = trainer.strategy.broadcast(own_rank())
    (scores,) = trainer.validate(OneWeight(), ckpt_path=folder / "after.ckpt", verbose=False)
    wait_until(lambda: held() == before, "all to be freed", 10)
    return total, first_rank, scores["weight"]


@pytest.mark.parametrize("model", [OneWeight, Fails])
def test_a_trainer_can_still_save_reduce_and_validate_after_its_fit(tmp_path, model):
    results = run(go_on_after_fit, 2, tmp_path, model)
    weight = load_global_weights(tmp_path / "after.ckpt")["weight"].item()
    assert results == [(2, 0, pytest.approx(weight))] * 2 and weight < 0.5


def probes_on_the_users_sockets():
    """Another thread opens connections all the while, also in the moments in which the ranks connect."""

    def keep_connecting():
        while not is_done.wait(0.005):
            own.extend([socket.create_connection(listener.getsockname()), listener.accept()[0]])
            if len(own) > 600:
                return

    listener, own, is_done = socket.create_server(("127.0.0.1", 0)), [], threading.Event()
    (thread := threading.Thread(target=keep_connecting)).start()
    os.environ["WORLD_SIZE"] = "2"
    make_trainer(WORKED, max_steps=4, limit_val_batches=0).fit(OneWeight())
    is_done.set()
    thread.join()
    for client, server in zip(own[::2], own[1::2], strict=True):
        client.sendall(b"x")
        assert server.recv(1) == b"x"
    return len(own) > 2, sum(each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for each in [listener, *own])


def test_the_users_sockets_are_left_alone():
    assert run(probes_on_the_users_sockets, 2) == [(True, 0)] * 2


def global_hooks_around_a_fabric_run():
    fabric, model = make_fabric(), torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    counts = []
    for _ in range(2):
        fabric.backward(model(torch.ones(1)).sum())
        optimizer.step()
        counts.append(len(optimizer_module._global_optimizer_pre_hooks))
        fabric.strategy.finish()
        counts.append(len(optimizer_module._global_optimizer_pre_hooks))
    return counts


def test_no_global_hook_outlives_a_fabric_run():
    assert run(global_hooks_around_a_fabric_run, 2) == [[1, 0, 1, 0]] * 2


def gloo_threads():
    return sum("gloo_tcp_loop" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))


def groups_after_each_loop():
    join_process_group()
    counts = []
    for _ in range(4):
        OuterLoop(torch.nn.Linear(1, 1)).finish()
        counts.append(gloo_threads())
    return counts


def test_a_loop_that_was_dropped_leaves_only_the_group_that_its_user_may_hold():
    for counts in run(groups_after_each_loop, 2):
        assert counts[3] - counts[1] == 2 < counts[0]


def sync_after_other_runs():
    join_process_group()
    model = torch.nn.ParameterList([torch.ones(1)])
    loop = OuterLoop(model, sync_every=1, outer_lr=1, outer_momentum=0)
    # One rank holds on to loops that the other has dropped.
    kept = [
        OuterLoop(torch.nn.Linear(1, 1)) if own_rank() else bool(OuterLoop(torch.nn.Linear(1, 1))) for _ in range(3)
    ]
    model[0].data += own_rank()
    loop.step()
    return model[0].item(), len(kept)


def test_a_loop_in_use_keeps_its_groups():
    assert run(sync_after_other_runs, 2) == [(pytest.approx(1.5), 3)] * 2
