"""Tasks with less usual losses, models and optimizers. They are there to find where the default rule fails."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.optim import Optimizer

from benchmarks.tasks import data
from benchmarks.tasks.ordinary import Classification, Embeddings, Regression
from benchmarks.tasks.task import Task, mlp


class SparseEmbeddings(Embeddings):
    """Matrix factorisation under SparseAdam, which moves a row only in the steps that see it."""

    sparse = True

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.SparseAdam(self.parameters(), lr)


class Autoencoder(Task):
    """A variational autoencoder of digits under Adam. The loss is the negative evidence lower bound."""

    lr = 2e-3

    def __init__(self) -> None:
        super().__init__()
        self.encoder = mlp(64, 128, 16)
        self.decoder = mlp(8, 128, 64)

    def data(self) -> data.Split:
        return data.digits(noise=0.0)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        pixels = images.flatten(1)
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        reconstruction = F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (reconstruction + divergence) / len(pixels)


class Contrastive(Task):
    """An encoder that matches two noisy views of a digit among the others of its batch, under Adam."""

    decays = True
    mixes_samples = True

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), mlp(64, 128, 128, 32))

    def data(self) -> data.Split:
        return data.digits(noise=0.0)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        first, second = (F.normalize(self.encoder(images + 0.3 * torch.randn_like(images))) for _ in range(2))
        # The held-out images are scored in batches of the same size as in training.
        pairs = zip(first.split(self.batch_size), second.split(self.batch_size), strict=True)
        return torch.stack([F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a))) for a, b in pairs]).mean()


class DeepAndNarrow(Regression):
    """Twelve weight-normalised layers of width 16 under RMSprop."""

    decays = True

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(10, *[16] * 11, 1)
        for layer in self.net[::2]:
            nn.init.kaiming_normal_(layer.weight)
            weight_norm(layer)

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.RMSprop(self.parameters(), lr)


class Muon(Classification):
    """An MLP without biases under Muon, whose steps are already orthogonal."""

    lr = 0.02

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), mlp(64, 64, 32, 10, bias=False))

    def optimizer(self, lr: float) -> Optimizer:
        return torch.optim.Muon(self.parameters(), lr)


class PolicyGradient(Task):
    """REINFORCE with a learned baseline on a contextual bandit, under Adam. The held-out loss is the expected cost."""

    lr = 3e-3

    def __init__(self) -> None:
        super().__init__()
        self.policy = mlp(12, 64, 8)
        self.baseline = mlp(12, 64, 1)

    def data(self) -> data.Split:
        return data.bandit()

    def forward(self, contexts: Tensor, costs: Tensor) -> Tensor:
        policy = Categorical(logits=self.policy(contexts))
        if not self.training:
            return torch.linalg.vecdot(policy.probs, costs).mean()
        actions = policy.sample()
        excess = (costs.gather(1, actions[:, None]) - self.baseline(contexts)).squeeze(1)
        return (excess.detach() * policy.log_prob(actions) + excess.square() - 0.01 * policy.entropy()).mean()


UNUSUAL: dict[str, type[Task]] = {
    "sparse-embeddings": SparseEmbeddings,
    "autoencoder": Autoencoder,
    "contrastive": Contrastive,
    "deep-rmsprop": DeepAndNarrow,
    "muon": Muon,
    "policy-gradient": PolicyGradient,
}
