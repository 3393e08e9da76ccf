"""Ordinary tasks of unlike kinds."""

import copy
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from benchmarks.tasks import data
from benchmarks.tasks.task import Task, mlp
from examples.text import VOCABULARY
from examples.transformer import Transformer, next_token_loss


class Regression(Task):
    """An MLP under Adam."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(10, 64, 64, 1)

    def data(self) -> data.Split:
        return data.friedman()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self.net(inputs), targets)


class Classification(Task):
    """An MLP that classifies noisy digits under SGD with momentum."""

    lr = 0.05
    decays = True

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), mlp(64, 128, 64, 10))

    def data(self) -> data.Split:
        return data.digits(noise=0.3)

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.SGD(self.parameters(), lr, momentum=0.9, weight_decay=1e-4)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.net(images), labels)


class Convolutions(Task):
    """Two convolutions with BatchNorm that classify noisy digits under AdamW."""

    lr = 2e-3
    decays = True
    batch_size = 16
    mixes_samples = True

    def __init__(self) -> None:
        super().__init__()
        first = [nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
        second = [nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()]
        self.net = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))

    def data(self) -> data.Split:
        return data.digits(noise=0.3)

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.AdamW(self.parameters(), lr)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.net(images), labels)


class Embeddings(Task):
    """Matrix factorisation of ratings under Adam."""

    lr = 1e-2
    batch_size = 64
    sparse = False

    def __init__(self) -> None:
        super().__init__()
        self.users = nn.Embedding(data.USERS, 10, sparse=self.sparse)
        self.items = nn.Embedding(data.ITEMS, 10, sparse=self.sparse)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1)

    def data(self) -> data.Split:
        return data.ratings()

    def forward(self, users: Tensor, items: Tensor, ratings: Tensor) -> Tensor:
        return F.mse_loss(torch.linalg.vecdot(self.users(users), self.items(items)), ratings)


class Recurrent(Task):
    """An LSTM that predicts the bytes of source code under Adam."""

    lr = 3e-3
    batch_size = 8
    max_gradient_norm = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.lstm = nn.LSTM(32, 64, batch_first=True)
        self.head = nn.Linear(64, VOCABULARY)

    def data(self) -> data.Split:
        return data.source_code()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return next_token_loss(self.head(self.lstm(self.embedding(tokens))[0]), targets)


class Adapter(nn.Module):
    """A frozen linear layer plus a trained one of low rank, which starts at zero."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.frozen(hidden) + self.up(self.down(hidden))


class LoRA(Task):
    """Adapters of rank 4 that take a transformer from source code to English under Adam."""

    lr = 2e-3
    decays = True
    batch_size = 4
    max_gradient_norm = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.net = copy.deepcopy(_pretrained_transformer()).requires_grad_(False)
        for block in self.net[1]:
            for name in ("attention_in", "attention_out", "mlp_in", "mlp_out"):
                setattr(block, name, Adapter(getattr(block, name), rank=4))

    def data(self) -> data.Split:
        return data.prose()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return next_token_loss(self.net(tokens), targets)


@cache
def _pretrained_transformer() -> nn.Sequential:
    tokens, targets = data.source_code().training
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1234)
        model = Transformer(context=data.CONTEXT)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for rows in torch.randint(len(tokens), (600, 8)):
            next_token_loss(model(tokens[rows]), targets[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return nn.Sequential(model.embedding, model.blocks, model.head)


ORDINARY: dict[str, type[Task]] = {
    "regression": Regression,
    "convolutions": Convolutions,
    "sgd": Classification,
    "embeddings": Embeddings,
    "recurrent": Recurrent,
    "lora": LoRA,
}
