"""The tasks' data. It is the same for every seed, method and rank.

The digits are scikit-learn's copy of UCI's Optical Recognition of Handwritten Digits (E. Alpaydin and C. Kaynak).
"""

import math
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from examples.text import read_windows, split_files

CONTEXT = 32
USERS = 400
ITEMS = 250
TABLE_ROWS = 256

# Tensors that each have one row for every sample.
Samples = list[Tensor]


class Split(NamedTuple):
    training: Samples
    held_out: Samples


@cache
def friedman() -> Split:
    """Friedman's first regression problem: five of ten inputs matter. The target is about standardised."""
    generator = _generator()
    x = torch.rand(40_000, 10, generator=generator)
    y = 10 * torch.sin(math.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    y += torch.randn(len(y), generator=generator)
    return _hold_out_a_tenth((x - 0.5) * math.sqrt(12), (y[:, None] - 14.4) / 5)


@cache
def digits(noise: float) -> Split:
    """Images of 8 by 8 pixels and their labels. Each image comes ten times, with other noise."""
    from sklearn.datasets import load_digits

    generator = _generator()
    source = load_digits()
    images = torch.tensor(source.images / 16).float().unsqueeze(1)
    labels = torch.tensor(source.target)
    parts = []
    for rows in torch.randperm(len(images), generator=generator).tensor_split([1300]):
        copies = images[rows.repeat(10)]
        parts.append([copies + noise * torch.randn(copies.shape, generator=generator), labels[rows.repeat(10)]])
    return Split(*parts)


@cache
def ratings() -> Split:
    """Users, items and noisy ratings of rank 5. Popularity has a long tail, so most rows are seldom seen."""
    generator = _generator()
    count = 50_000
    ids, factors = [], []
    for size in (USERS, ITEMS):
        popularity = torch.arange(1, size + 1) ** -0.8
        ids.append(torch.multinomial(popularity, count, replacement=True, generator=generator))
        factors.append(torch.randn(size, 5, generator=generator)[ids[-1]])
    scores = torch.linalg.vecdot(*factors) / math.sqrt(5)
    return _hold_out_a_tenth(*ids, scores + 0.4 * torch.randn(count, generator=generator))


@cache
def source_code() -> Split:
    """Windows of bytes from Python's standard library, and their next bytes."""
    training, held_out = (read_windows(files, CONTEXT) for files in split_files())
    return Split(_with_next_tokens(training), _with_next_tokens(held_out[:: len(held_out) // 1024]))


@cache
def prose() -> Split:
    """Windows of bytes from the English text of Python's `help`, and their next bytes."""
    topics = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")
    return _hold_out_a_tenth(*_with_next_tokens(read_windows([topics], CONTEXT)))


@cache
def bandit() -> Split:
    """Contexts, and the cost of each of 8 actions in them. The best action costs 0.1."""
    generator = _generator()
    contexts = torch.randn(40_000, 12, generator=generator)
    hidden = torch.tanh(contexts @ torch.randn(12, 20, generator=generator) / math.sqrt(12))
    rewards = hidden @ torch.randn(20, 8, generator=generator) / math.sqrt(20)
    return _hold_out_a_tenth(contexts, 0.1 + rewards.amax(1, keepdim=True) - rewards)


@cache
def linear_map() -> Split:
    """Uncorrelated inputs, and noisy linear functions of them."""
    generator = _generator()
    inputs = torch.randn(40_000, 24, generator=generator)
    outputs = inputs @ torch.randn(24, 12, generator=generator) / math.sqrt(24)
    return _hold_out_a_tenth(inputs, outputs + 0.3 * torch.randn(outputs.shape, generator=generator))


@cache
def lookups() -> Split:
    """Keys that are equally frequent, and a noisy copy of each key's vector."""
    generator = _generator()
    keys = torch.randint(TABLE_ROWS, (50_000,), generator=generator)
    values = torch.randn(TABLE_ROWS, 8, generator=generator)[keys]
    return _hold_out_a_tenth(keys, values + 0.3 * torch.randn(values.shape, generator=generator))


def _generator() -> torch.Generator:
    # The seed is none of the runs', or a model could start from the very numbers that it is to learn.
    return torch.Generator().manual_seed(1234)


def _hold_out_a_tenth(*columns: Tensor) -> Split:
    count = len(columns[0]) // 10
    return Split([column[count:] for column in columns], [column[:count] for column in columns])


def _with_next_tokens(windows: Tensor) -> Samples:
    return [windows[:, :-1], windows[:, 1:]]
