"""What a step between two syncs costs, counted and not timed."""

import pytest
import torch

from benchmarks.step_cost import measure_step
from lightning_diloco.weights import buffers
from tests.ranks import join_process_group, own_rank, run
from tests.training import Regressor, make_trainer


def calls_of_each():
    join_process_group()
    return [measure_step(method, steps=10)[1] for method in ("ddp", "diloco")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_makes_no_more_python_calls_than_under_ddp(ranks):
    theirs, ours = run(calls_of_each, ranks)[0]
    assert 2000 < ours <= 1.05 * theirs


class WithTables(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(100, 100))
        self.register_buffer("queue", torch.arange(10_000.0))

    def on_train_batch_end(self, *_):
        if self.global_step == 3 and own_rank() == 0:
            self.queue.data.copy_(self.queue.roll(100))  # neither its version nor its sum shows this


def copies_to_the_host():
    copied, on_host = [], buffers._on_host
    buffers._on_host = lambda tensors: (copied.extend(tensors), on_host(tensors))[1]
    model = WithTables()
    version = model.table._version
    make_trainer({"sync_every": 2}, max_steps=9, val_check_interval=3).fit(model)
    return copied.count("table"), model.table._version - version, model.queue[0].item()


def test_a_constant_buffer_is_copied_once_and_a_shifted_one_is_synced():
    assert run(copies_to_the_host, 2) == [(1, 0, 9900)] * 2
