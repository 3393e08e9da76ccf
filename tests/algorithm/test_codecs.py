import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_diloco.algorithm.codecs import CODECS

LEVELS = {"int8": 127, "int4": 7}
NAMES = st.sampled_from(["bf16", *LEVELS])
DTYPES = st.sampled_from([torch.float32, torch.float64])
quick = settings(deadline=None, max_examples=60, database=None, derandomize=True)


def round_trip(name, values, error=None):
    """Pads to whole blocks and spreads over two rows, as a bucket does."""
    codec = CODECS[name]()
    width = -(-len(values) // (2 * codec.multiple)) * codec.multiple
    rows = torch.nn.functional.pad(values, (0, 2 * width - len(values))).view(2, width)
    wire = torch.empty(2, codec.size(width, values.dtype), dtype=torch.uint8)
    codec.encode(rows.clone(), wire, error)
    codec.decode(wire, decoded := torch.empty_like(rows))
    return decoded.view(-1)[: len(values)]


@quick
@given(NAMES, DTYPES, st.integers(1, 1100), st.integers(-44, 37), st.integers(0, 99))
def test_the_error_is_at_most_half_a_level(name, dtype, size, exponent, seed):
    values = torch.randn(size, dtype=dtype, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    bound = values.abs().max() * (2**-8 if name == "bf16" else 0.5001 / LEVELS[name]) + torch.finfo().tiny
    assert ((round_trip(name, values) - values).abs() <= bound).all()


@quick
@given(NAMES, DTYPES, st.integers(1, 1100))
def test_zeros_stay_zeros(name, dtype, size):
    assert not round_trip(name, torch.zeros(size, dtype=dtype)).any()


@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_largest_floats_stay_finite(name, dtype):
    values = torch.tensor([1, -1], dtype=dtype) * torch.finfo(dtype).max
    torch.testing.assert_close(round_trip(name, values), values)


@quick
@given(NAMES, st.sampled_from([math.nan, math.inf, -math.inf]), st.integers(0, 1023))
def test_a_non_finite_value_stays_so_and_spoils_no_other_block(name, bad, position):
    values = torch.ones(1024)
    values[position] = bad
    decoded = round_trip(name, values)
    assert not decoded[position].isfinite()
    elsewhere = torch.arange(1024) // 256 != position // 256
    torch.testing.assert_close(decoded[elsewhere], values[elsewhere])


@pytest.mark.parametrize("name", LEVELS)
def test_error_feedback_delivers_what_is_too_small_for_one_round(name):
    values, error = torch.full((512,), 0.001), torch.zeros(2, 256)
    values[::64] = 1
    assert round_trip(name, values)[1] == 0
    delivered = sum(round_trip(name, values, error) for _ in range(200))
    torch.testing.assert_close(delivered + error.view(-1), 200 * values, rtol=1e-4, atol=1e-5)
    assert error.abs().max() <= 0.51 / LEVELS[name]


@pytest.mark.parametrize("name", LEVELS)
def test_values_of_several_tiles_round_as_their_parts_do(name):
    values, error = torch.randn(512 * 601, generator=torch.Generator().manual_seed(0)), torch.zeros(2, 256 * 601)
    decoded = round_trip(name, values, error)
    assert torch.equal(decoded, torch.cat([round_trip(name, part) for part in values.split(512)]))
    torch.testing.assert_close(decoded + error.view(-1), values)


@pytest.mark.parametrize(("name", "size"), [(None, 4096), ("bf16", 2048), ("int8", 1024 + 16), ("int4", 512 + 32)])
def test_bytes_on_the_wire(name, size):
    assert CODECS[name]().size(1024, torch.float32) == size
