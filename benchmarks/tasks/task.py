"""What the benchmarks need to know about a task."""

from itertools import pairwise

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.tasks.data import Samples, Split


class Task(nn.Module):
    """A model with its data and its inner settings. `forward` takes a batch and returns its mean loss."""

    lr = 1e-3
    # Whether the learning rate falls along a cosine. Otherwise it is constant.
    decays = False
    # Samples in one replica's batch.
    batch_size = 32
    max_gradient_norm: float | None = None
    # Whether a sample's loss depends on the rest of its batch, so that one large batch can't stand in for DDP.
    mixes_samples = False

    def data(self) -> Split:
        raise NotImplementedError

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], lr)

    def batches(self, seed: int, steps: int, replicas: int, replica: int | None) -> list[Samples]:
        """One replica's batch for each step. With `replica=None`, each batch holds the samples of all replicas."""
        training = self.data().training
        shape = (steps, replicas, self.batch_size)
        drawn = torch.randint(len(training[0]), shape, generator=torch.Generator().manual_seed(seed))
        rows_by_step = drawn.flatten(1) if replica is None else drawn[:, replica]
        return [[column[rows] for column in training] for rows in rows_by_step]

    @torch.no_grad()
    def held_out_loss(self) -> float:
        self.eval()
        # Some losses draw noise, and every method is to get the same.
        torch.manual_seed(0)
        return self(*self.data().held_out).item()


def mlp(*widths: int, bias: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
