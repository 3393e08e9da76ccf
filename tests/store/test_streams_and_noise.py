"""Sites never train on the same batches of a stream, and draw random numbers of their own."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, random_split

from lightning_diloco.fabric import DiLoCoFabricStrategy
from lightning_diloco.store.options import StoreExchange
from tests.ranks import Job, succeeded
from tests.store.sites import FAST, PATIENT
from tests.training import OneWeight, make_trainer


class Stream(IterableDataset):
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        return iter(range(self.start + 1, self.start + 41))


class Noise(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, _):
        return torch.rand(())


class Recording(OneWeight):
    def training_step(self, batch, batch_idx):
        self.scored.append([*batch.flatten().tolist(), torch.rand(()).item()])
        return super().training_step(batch, batch_idx)


def exchange(url, replica):
    numbers = {} if replica is None else {"replica": replica, "replicas": 2}
    return StoreExchange(url, min_replicas=2, grace_seconds=PATIENT if numbers else 20, **numbers)


def fit(url, replica, loader, **options):
    L.seed_everything(1, workers=True, verbose=False)
    split = random_split(range(9), [4, 5])[0].indices
    model = Recording()
    strategy = FAST | {"exchange": exchange(url, replica)}
    make_trainer(strategy, max_epochs=1, limit_val_batches=0, **options).fit(model, loader)
    return model.scored, split


def fabric_loop(url, replica, loader):
    L.seed_everything(1, verbose=False)
    fabric = L.Fabric(accelerator="cpu", strategy=DiLoCoFabricStrategy(exchange=exchange(url, replica), **FAST))
    fabric.launch()
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-4))
    seen = []
    for batch in fabric.setup_dataloaders(loader):
        fabric.backward(model(batch.float()).sum())
        optimizer.step()
        seen.append([batch.item(), torch.rand(()).item()])
    fabric.strategy.finish()
    return seen, None


def at_two_sites(train, url, loaders, numbers=(0, 1), **options):
    jobs = [Job(train, 1, str(url), n, loader, **options) for n, loader in zip(numbers, loaders, strict=True)]
    return [succeeded(job.wait(120))[0].value for job in jobs]


def assert_disjoint(results, expected):
    rows = [row for seen, _ in results for row in seen]
    assert sorted(row[0] for row in rows) == list(expected)
    assert len({row[1] for row in rows}) == len(rows)


@pytest.mark.parametrize("train", [fit, fabric_loop])
@pytest.mark.parametrize("numbers", [(0, 1), (None, None)], ids=["numbered", "not numbered"])
def test_sites_with_one_stream_take_turns(tmp_path, train, numbers):
    assert_disjoint(at_two_sites(train, tmp_path, [DataLoader(Stream())] * 2, numbers), range(1, 41))


def test_sites_with_streams_of_their_own_skip_nothing(tmp_path):
    assert_disjoint(at_two_sites(fit, tmp_path, [DataLoader(Stream()), DataLoader(Stream(40))]), range(1, 81))


def test_sites_with_one_unsplit_loader_take_turns(tmp_path):
    results = at_two_sites(fit, tmp_path, [DataLoader(range(1, 21))] * 2, use_distributed_sampler=False)
    assert_disjoint(results, range(1, 21))


def test_fabric_sites_without_numbers_share_a_dataset(tmp_path):
    assert_disjoint(at_two_sites(fabric_loop, tmp_path, [DataLoader(range(1, 21))] * 2, (None, None)), range(1, 21))


@pytest.mark.parametrize("workers", [0, 1])
def test_noise_is_each_sites_own_and_repeatable(tmp_path, workers):
    loaders = [DataLoader(Noise(), 2, num_workers=workers)] * 2
    first, again = (at_two_sites(fit, tmp_path / name, loaders) for name in ("first", "again"))
    draws = [draw for seen, _ in first for row in seen for draw in row]
    assert len(set(draws)) == len(draws) == 16 + 8
    assert first == again and first[0][1] == first[1][1]
