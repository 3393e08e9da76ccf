"""Tasks that each replica solves within a round. A longer outer step than the plain mean overshoots on them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from benchmarks.tasks import data
from benchmarks.tasks.task import Task


class LinearWithAdam(Task):
    lr = 1e-2
    batch_size = 16

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(24, 12)

    def data(self) -> data.Split:
        return data.linear_map()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self.layer(inputs), targets)


class LinearWithSGD(LinearWithAdam):
    lr = 0.05

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.SGD(self.parameters(), lr, momentum=0.9)


class SparseTable(Task):
    lr = 0.05
    batch_size = 64

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(data.TABLE_ROWS, 8, sparse=True)

    def data(self) -> data.Split:
        return data.lookups()

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.SparseAdam(self.parameters(), lr)

    def forward(self, keys: Tensor, values: Tensor) -> Tensor:
        return F.mse_loss(self.table(keys), values)


EASY: dict[str, type[Task]] = {"linear-sgd": LinearWithSGD, "linear-adam": LinearWithAdam, "sparse-table": SparseTable}
