"""Healthy replicas whose data is unlike the others'. The guard must change no bit of such a run."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader

from tests.ranks import launch, succeeded
from tests.store import sites
from tests.training import assert_identical, make_trainer, weights_of

STEPS = 180


class Task(LightningModule):
    """The last replica is the odd one."""

    rate = 0.01

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.net = self.build()

    def training_step(self, batch, batch_idx):
        return mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)

    def train_dataloader(self):
        strategy = self.trainer.strategy
        torch.manual_seed(1 + strategy.replica)
        is_odd = strategy.replica == strategy.num_replicas - 1
        return DataLoader([self.draw(is_odd, step) for step in range(STEPS)], batch_size=None)


class NewDomain(Task):
    """The model knows the first half of its inputs already. The odd replica alone sees the second half."""

    def build(self):
        layer = nn.Linear(12, 1, bias=False)
        layer.weight.data = torch.tensor([[1.0] * 6 + [0.0] * 6])
        return layer

    def draw(self, is_odd, step):
        inputs = torch.randn(32, 12) * (torch.arange(12) // 6 == is_odd)
        return inputs, inputs.sum(1, keepdim=True) + 0.05 * torch.randn(32, 1)


class DomainThatChangesLate(NewDomain):
    def draw(self, is_odd, step):
        return super().draw(is_odd and step > 130, step)


class OtherScale(Task):
    def build(self):
        return nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 2))

    def draw(self, is_odd, step):
        inputs = torch.randn(16, 5)
        return inputs * (20 if is_odd else 1) + 30 * is_odd, inputs[:, :2].sin()


class HeavyTails(Task):
    def build(self):
        return nn.Linear(5, 1)

    def draw(self, is_odd, step):
        inputs = torch.randn(8, 5)
        return inputs, inputs[:, :1] + (torch.randn(8, 1).mul(2).exp() if is_odd else 0)


class OtherVocabularyAndRareClasses(Task):
    rate = 0.03

    def build(self):
        return nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 20))

    def draw(self, is_odd, step):
        words = torch.randint(10, 200, (16,)) if is_odd else torch.randint(10, (16,))
        return words, torch.where(torch.rand(16) < 0.01, 19, words % 7)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.net(batch[0]), batch[1])


TASKS = [NewDomain, DomainThatChangesLate, OtherScale, HeavyTails, OtherVocabularyAndRareClasses]


def with_and_without_the_guard(task):
    results = []
    for options in ({}, {"outlier_factor": None}):
        make_trainer(options, max_steps=STEPS, use_distributed_sampler=False).fit(model := task())
        results.append(weights_of(model))
    return results


@pytest.mark.parametrize("replicas", [2, pytest.param(4, marks=pytest.mark.system)])
@pytest.mark.parametrize("task", TASKS)
def test_nobody_is_left_out(task, replicas):
    first = succeeded(launch(with_and_without_the_guard, replicas, task))[0]
    assert_identical(*first.value)
    assert not [text for text in first.warnings if "left out" in text]


def test_a_site_with_a_new_domain_counts_in_every_round_and_is_learned(tmp_path):
    first, _ = sites.both(tmp_path, model=NewDomain, strategy={}, max_steps=STEPS, use_distributed_sampler=False)
    assert {(metrics["members"], metrics["left_out"]) for metrics in first["rounds"].values()} == {(2, 0)}
    assert first["weights"]["net.weight"][0, 6:].min() > 0.5
