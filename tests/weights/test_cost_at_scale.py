"""Costs that a small model on a CPU would hide."""

import pytest
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_diloco import OuterLoop
from tests.ranks import join_process_group, run


class HostReads(TorchFunctionMode):
    """Counts what would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__bool__)
        return function(*args, **kwargs or {})


def layers(count):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))


def reads_by_model_size(compression):
    join_process_group()
    counts = []
    for model in (layers(1), layers(12)):
        loop = OuterLoop(model, sync_every=1, outer_bucket_mb=0.004, compression=compression)
        loop.step()
        with HostReads() as reads:
            loop.step()
        counts.append(reads.count)
    return counts


@pytest.mark.parametrize("compression", [None, "int4"])
def test_more_buckets_and_tensors_cost_no_more_reads_from_the_device(compression):
    for few, many in run(reads_by_model_size, 2, compression):
        assert 0 < few == many


def gathered_values():
    join_process_group()
    model = layers(3)
    state = OuterLoop(model, ranks_per_replica=2)._loop.swap.state_dict()
    return sum(value.data_ptr() != model.state_dict()[name].data_ptr() for name, value in state.items())


def test_a_save_gathers_the_model_on_the_first_rank_alone():
    assert run(gathered_values, 4) == [6, 0, 0, 0]
