"""Sites never train on the same batches of a stream, and draw random numbers of their own."""

from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, random_split

from lightning_diloco import OuterLoop
from lightning_diloco.fabric import DiLoCoFabricStrategy
from lightning_diloco.store.options import StoreExchange
from tests.ranks import Job, succeeded
from tests.rigs.tools import wait_until
from tests.store.sites import FAST, PATIENT, Script, await_file, wait_for_step
from tests.training import OneWeight, make_trainer


class Stream(IterableDataset):
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        return iter(range(self.start + 1, self.start + 41))


class Shuffled(IterableDataset):
    """Shuffles with the global generator, twice in a pass, and keeps one shard."""

    def __init__(self, shard=(0, 1)):
        self.index, self.count = shard

    def __iter__(self):
        for start in (1, 21):
            yield from (start + torch.randperm(20))[self.index :: self.count].tolist()


class Augmented(Stream):
    def __iter__(self):
        return (number + torch.rand((), dtype=torch.float64) / 2 for number in super().__iter__())


class AugmentedRange(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + 1 + torch.rand((), dtype=torch.float64) / 2


class ShuffledIndices:
    def __init__(self, shard):
        self.stream = Shuffled(shard)

    def __len__(self):
        return 20

    def __iter__(self):
        return iter(self.stream)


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


def fabric_loop(url, replica, loader, use_distributed_sampler=True):
    L.seed_everything(1, workers=True, verbose=False)
    fabric = L.Fabric(accelerator="cpu", strategy=DiLoCoFabricStrategy(exchange=exchange(url, replica), **FAST))
    fabric.launch()
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-4))
    seen = []
    for batch in fabric.setup_dataloaders(loader, use_distributed_sampler=use_distributed_sampler):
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
    assert sorted(int(row[0]) for row in rows) == list(expected)
    assert len({row[1] for row in rows}) == len(rows)


@pytest.mark.parametrize("train", [fit, fabric_loop])
@pytest.mark.parametrize("numbers", [(0, 1), (None, None)], ids=["numbered", "not numbered"])
def test_sites_with_one_stream_take_turns(tmp_path, train, numbers):
    assert_disjoint(at_two_sites(train, tmp_path, [DataLoader(Stream())] * 2, numbers), range(1, 41))


def noise_in(results):
    return {round(row[0] % 1, 10) for seen, _ in results for row in seen}


@pytest.mark.parametrize("train", [fit, fabric_loop])
def test_a_global_shuffle_that_is_split_by_hand_stays_disjoint(tmp_path, train):
    streams = [DataLoader(Shuffled((index, 2))) for index in (0, 1)]
    assert_disjoint(at_two_sites(train, tmp_path / "stream", streams), range(1, 41))
    sampled = [DataLoader(range(41), sampler=ShuffledIndices((index, 2))) for index in (0, 1)]
    assert_disjoint(at_two_sites(train, tmp_path / "sampler", sampled, use_distributed_sampler=False), range(1, 41))


@pytest.mark.parametrize("train", [fit, fabric_loop])
@pytest.mark.parametrize("dataset", [Augmented(), AugmentedRange()], ids=["stream", "map"])
def test_augmentations_in_workers_do_not_hide_common_data(tmp_path, train, dataset):
    loader = DataLoader(dataset, num_workers=1, shuffle=isinstance(dataset, AugmentedRange))
    results = at_two_sites(train, tmp_path, [loader] * 2, use_distributed_sampler=False)
    assert_disjoint(results, range(1, 41))
    assert len(noise_in(results)) == 40


def test_the_workers_of_unlike_streams_draw_unlike_noise(tmp_path):
    results = at_two_sites(fit, tmp_path, [DataLoader(Augmented(start), num_workers=1) for start in (0, 40)])
    assert_disjoint(results, range(1, 81))
    assert len(noise_in(results)) == 80


def test_the_workers_of_a_fabric_loader_with_a_generator_draw_unlike_noise(tmp_path):
    loaders = [DataLoader(AugmentedRange(), num_workers=1)] * 2
    assert len(noise_in(at_two_sites(with_generator, tmp_path, loaders))) == 40


def with_generator(url, replica, loader):
    loader.generator = torch.Generator().manual_seed(3)
    return fabric_loop(url, replica, loader)


def fit_late(url, actions):
    model = Recording()
    strategy = FAST | {"exchange": StoreExchange(url, grace_seconds=20)}
    trainer = make_trainer(strategy, max_epochs=1, limit_val_batches=0, callbacks=[Script(0, actions)])
    trainer.fit(model, DataLoader(Stream()))
    return [row[0] for row in model.scored]


def test_a_late_site_repeats_no_batch_of_a_stream(tmp_path):
    url, go = tmp_path / "run", tmp_path / "go"
    first = Job(fit_late, 1, str(url), {11: partial(await_file, go)})
    wait_for_step(url, 9)
    late = Job(fit_late, 1, str(url), {})
    wait_until(lambda: any(url.glob("syncs/*/1-*.idle")), "the late site")
    go.touch()
    early_batches, late_batches = (succeeded(job.wait(120))[0].value for job in (first, late))
    assert late_batches and sorted(early_batches + late_batches) == list(range(1, 41))


def outer_loop(url, replica, _):
    torch.manual_seed(1)
    model = torch.nn.Linear(1, 1)
    loop = OuterLoop(model, exchange=exchange(url, replica), **FAST)
    before = torch.rand(()).item()
    loop.step()
    after = torch.rand(()).item()
    loop.finish()
    return before, after


def test_an_outer_loop_seeds_its_site_once_training_has_begun(tmp_path):
    first, second = at_two_sites(outer_loop, tmp_path, [None, None])
    assert first[0] == second[0] and first[1] != second[1]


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
