"""Reloaded loaders, several loaders and Fabric's are dealt too. Each sample has a weight that shows if it counted."""

import time
from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_diloco import StoreExchange
from lightning_diloco.fabric import DiLoCoFabricStrategy
from tests.ranks import Job, succeeded
from tests.store.sites import Script, die, touch_and_await
from tests.store.test_dealing import PLAIN_MEAN
from tests.training import make_trainer

# Each epoch has samples of its own.
CHUNKS = [range(0, 60), range(60, 150), range(150, 200)]
# name: (seconds a step at the second site, the step before which it dies)
FAULTS = {"slow": (0.05, None), "dead": (0.01, 14)}


class Chunked(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weights, self.batches = nn.Parameter(torch.zeros(200)), []

    def training_step(self, batch, _):
        self.batches.append(batch)
        return -self.weights[torch.cat(batch) if isinstance(batch, list) else batch].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def train_dataloader(self):
        return DataLoader(CHUNKS[self.current_epoch], 2, shuffle=True)


class ThreeLoaders(Chunked):
    def train_dataloader(self):
        paired = [DataLoader(range(start, start + 80), 2, shuffle=True) for start in (0, 80)]
        return [*paired, DataLoader(range(160, 200), 3, shuffle=True)]


def exchange(folder, replica):
    return StoreExchange(folder / "run", replica=replica, replicas=2, grace_seconds=2)


def fit(model_class, options, folder, replica, pace, dies_at):
    actions = {1: partial(touch_and_await, folder, replica)} | ({dies_at: die} if dies_at else {})
    strategy = PLAIN_MEAN | {"exchange": exchange(folder, replica)}
    make_trainer(strategy, callbacks=[Script(pace, actions)], **options).fit(model := model_class())
    return model.weights.detach(), model.batches


def fabric_loop(folder, replica, pace, dies_at):
    strategy = DiLoCoFabricStrategy(exchange=exchange(folder, replica), **PLAIN_MEAN)
    fabric = L.Fabric(accelerator="cpu", strategy=strategy)
    fabric.launch()
    model = nn.Embedding.from_pretrained(torch.zeros(200, 1), freeze=False)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1.0))
    loader = fabric.setup_dataloaders(DataLoader(range(200), 2, shuffle=True))
    next(iter(loader))  # a look at a batch trains nothing
    batches = []
    for batch in loader:
        optimizer.zero_grad()
        fabric.backward(-model(batch).sum())
        batches.append(batch)
        if len(batches) == 1:
            touch_and_await(folder, replica)
        if len(batches) == dies_at:
            die(None)
        time.sleep(pace)
        optimizer.step()
    strategy.finish()
    return model.weight.detach(), batches


def batches_of_a_complete_run(train, folder, fault):
    """Run a healthy site beside a faulty one. Return the batches of those that lived, once every sample has counted."""
    healthy, faulty = Job(train, 1, folder, 0, 0.01, None), Job(train, 1, folder, 1, *FAULTS[fault])
    (weights, batches), other = succeeded(healthy.wait(120))[0].value, faulty.wait()[0]
    assert (other.error is None) == (fault == "slow"), other.output
    assert weights.min() > 0
    return batches, other.value[1] if other.value else []


def assert_once_each(fast, slow):
    counts = Counter(torch.cat(fast + slow).tolist())
    assert len(fast) > 1.3 * len(slow) and Counter(counts.values())[2] <= 6  # a batch of one sample is filled up


@pytest.mark.parametrize("fault", FAULTS)
def test_loaders_that_are_reloaded_with_other_lengths(tmp_path, fault):
    train = partial(fit, Chunked, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1})
    assert_once_each(*batches_of_a_complete_run(train, tmp_path, fault))


@pytest.mark.parametrize("fault", FAULTS)
def test_several_loaders_stay_paired(tmp_path, fault):
    fast, slow = batches_of_a_complete_run(partial(fit, ThreeLoaders, {"max_epochs": 1}), tmp_path, fault)
    assert all(torch.equal(first + 80, second) for first, second, _ in fast + slow)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fabric_loop(tmp_path, fault):
    assert_once_each(*batches_of_a_complete_run(fabric_loop, tmp_path, fault))
