import pytest
import torch

from lightning_diloco.comm import Topology, plan_buckets
from lightning_diloco.comm.buckets import MB, plan_ranges


def test_buckets_respect_the_cap_and_the_dtype():
    sizes = [(2, torch.float32), (1, torch.float64), (0, torch.float32), (2, torch.float32), (9, torch.float32)]
    tensors = [torch.zeros(size, dtype=dtype) for size, dtype in [*sizes, (1, torch.float32)]]
    assert plan_buckets(tensors, 16 / MB) == [[0, 3], [1], [4], [5]]
    assert plan_buckets(tensors, 0) == [[0], [1], [3], [4], [5]]
    assert plan_buckets([], 1) == []
    with pytest.raises(ValueError, match="size in MB"):
        plan_buckets(tensors, -1)


def test_ranges_cut_through_tensors():
    assert plan_ranges([3, 0, 7], 4, 20 / MB, multiple=2) == [(0, 4), (4, 8), (8, 10)]
    assert plan_ranges([3, 0, 7], 4, 0, multiple=2) == [(0, 3), (3, 10)]
    assert plan_ranges([], 4, 1, multiple=2) == []


def test_replica_is_outermost_and_tensor_innermost():
    topology = Topology(world_size=16, ranks_per_replica=8, stages=2, tensor_size=2)
    assert topology.position(13) == (1, 1, 0, 1)
    assert [topology.rank(topology.position(rank)) for rank in range(16)] == list(range(16))
    assert [topology.data_shard(rank)[0] for rank in range(16)] == [0, 0, 1, 1, 0, 0, 1, 1, 2, 2, 3, 3, 2, 2, 3, 3]
    assert topology.partition(["data", "tensor"], stages=[1]) == [(4, 5, 6, 7), (12, 13, 14, 15)]


def test_sizes_must_multiply_out():
    with pytest.raises(ValueError, match=r"world size of 6 .* replicas of 4 ranks"):
        Topology(world_size=6, ranks_per_replica=4)
    with pytest.raises(ValueError, match="multiple of 4"):
        Topology(world_size=6, ranks_per_replica=6, stages=2, tensor_size=2)
