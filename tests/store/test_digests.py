"""A digest tells different tensors apart, however they are split."""

import pytest
import torch

from lightning_diloco.comm.parts import Shard
from lightning_diloco.storage.clock import Clock
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.tensors.digests import DIGEST, Part


def digest(*parts):
    return DIGEST.of([("key", part) for part in parts], SingleRank(Clock()))["key"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_similar_tensors_differ(dtype):
    values = torch.randn(2**19, generator=torch.Generator().manual_seed(0)).to(dtype)
    two_signs = values.clone()
    two_signs[:2] *= -1
    constants = [torch.full_like(values, value) for value in (0, 1, 2, -1)]
    tensors = [values, values.flip(0), values.roll(1), values.roll(2**17), -values, two_signs, *constants]
    assert len({digest(Part.whole(tensor)) for tensor in tensors}) == len(tensors)


def test_the_layout_makes_no_difference():
    matrix = torch.randn(700, 400, generator=torch.Generator().manual_seed(0))
    boxes = [Shard((0, 0), (700, 150)), Shard((0, 150), (700, 250))]
    columns = [(box, matrix[box.slices].flatten()) for box in boxes]
    parts = [Part(flat[a:b], box, a, matrix.shape) for box, flat in columns for a, b in [(0, 999), (999, None)]]
    assert digest(*parts) == digest(Part.whole(matrix))
