"""Several connections and a window of buckets change when bytes travel, and nothing else."""

from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_diloco import DiLoCoStrategy, OuterLoop
from lightning_diloco.collective import window
from lightning_diloco.comm import connections, sockets
from tests.ranks import assert_all_fail, join_process_group, launch, own_rank, run
from tests.training import assert_identical, weights_of

OPTIONS = [
    {},
    {"compression": "int4", "fragments": 2, "overlap_steps": 1},
    {"compression": "int8", "merge": "isotropic"},
]


def drifted(options, count, window_bytes):
    window.WINDOW_BYTES = window_bytes
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(70, 90), nn.BatchNorm1d(90), nn.Linear(90, 50))
    loop = OuterLoop(model, sync_every=2, outer_bucket_mb=0.005, outer_connections=count, **options)
    torch.manual_seed(1 + own_rank())
    for _ in range(5):
        for value in model.state_dict().values():
            value += (0.01 * torch.randn(value.shape)).to(value.dtype)
        loop.step()
    loop.finish()
    return weights_of(model)


def with_each_number():
    join_process_group()
    connections._SMALLEST_PIECE_BYTES = 100
    return [[drifted(options, *how) for how in ((1, 1), (3, 12_000), (8, 2**24))] for options in OPTIONS]


@pytest.mark.system
def test_results_are_bit_equal_for_any_number_of_connections_and_any_window():
    for by_rank in zip(*run(with_each_number, 3), strict=True):
        assert_identical(*(weights for its in by_rank for weights in its))


def sockets_and_threads():
    join_process_group()
    loop = OuterLoop(nn.Linear(3, 3), sync_every=1)
    loop.step()
    return len(sockets._all_sockets()), len(list(Path("/proc/self/task").iterdir()))


@pytest.mark.system
def test_sockets_and_threads_stay_modest_with_sixteen_replicas():
    # The first rank also serves the rendezvous.
    for open_sockets, threads in run(sockets_and_threads, 16):
        assert 4 * 15 < open_sockets <= 200 and threads <= 60


def with_own_number():
    join_process_group()
    OuterLoop(nn.Linear(3, 3), outer_connections=1 + own_rank())


def test_ranks_must_agree_on_the_number():
    assert_all_fail(launch(with_own_number, 2), "outer_connections")


@pytest.mark.parametrize("count", [0, 33, 2.0, "4"])
def test_a_wrong_number_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="outer_connections"):
        DiLoCoStrategy(outer_connections=count)
