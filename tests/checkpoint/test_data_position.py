"""A resumed run reads on from where its data loaders stood, or warns that it cannot."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from lightning_diloco import DiLoCoCheckpoint
from tests.checkpoint.test_exact_resume import Noisy, check, fit
from tests.ranks import launch, run, succeeded
from tests.training import dataset


class Augmented(Dataset):
    """Draws random numbers while loading, in the training process."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        inputs, targets = dataset(32)[index]
        return inputs + torch.rand(6), targets


class Stream(IterableDataset):
    def __init__(self, shard):
        self.shard, self.position = shard, 0

    def __iter__(self):
        while self.position < 16:
            self.position += 1
            yield Augmented()[(self.position - 1) * self.shard[1] + self.shard[0]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stateful(shard, source=None, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(source(shard) if source else dataset(32), batch_size=4, **options)


def augmented(shard):
    return DataLoader(Augmented(), batch_size=4)


def weighted(shard):
    return DataLoader(dataset(32), batch_size=4, sampler=WeightedRandomSampler(torch.arange(32.0), 32))


def own_shuffle(shard, **options):
    return DataLoader(dataset(16), batch_size=4, shuffle=True, **options)


def own_generator(shard):
    generator = torch.Generator().manual_seed(shard[0])
    return own_shuffle(shard, generator=generator, num_workers=1, persistent_workers=True)


def two_loaders(shard):
    return [own_shuffle(shard), DataLoader(dataset(12), batch_size=4, shuffle=True)]


OWN_SAMPLER = partial(dict, use_distributed_sampler=False)
LOADERS = {
    "augmented": (augmented, dict),
    "weighted sampler": (weighted, dict),
    "own shuffle": (own_shuffle, OWN_SAMPLER),
    "own generator, persistent worker": (own_generator, OWN_SAMPLER),
    "two loaders, one cycling": (two_loaders, OWN_SAMPLER),
    "torchdata": (partial(stateful, shuffle=True), dict),
    "torchdata, a worker": (partial(stateful, shuffle=True, num_workers=1), dict),
    "torchdata, cut short": (stateful, partial(dict, limit_train_batches=2, max_epochs=5)),
    "torchdata, no length": (partial(stateful, source=Stream), dict),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.system if "worker" in name else ()) for name in LOADERS]
)
def test_loaders(tmp_path, name):
    loader, options = LOADERS[name]
    check(tmp_path, [4, 5, 7], partial(Noisy, loader), options=options)


def write_litdata(folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=4)
    for index, sample in enumerate(dataset(32)):
        cache[index] = [part.clone() for part in sample]
    cache.done()
    cache.merge()


def read_litdata(folder, shard):
    from litdata import StreamingDataLoader, StreamingDataset

    return StreamingDataLoader(StreamingDataset(str(folder), shuffle=True), batch_size=4)


def test_litdata(tmp_path):
    (tmp_path / "data").mkdir()
    run(write_litdata, 1, tmp_path / "data")
    check(tmp_path / "run", [2, 4, 7], partial(Noisy, partial(read_litdata, tmp_path / "data")))


class Loads(Dataset):
    def __init__(self):
        self.count = 0

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.count += 1
        return dataset(32)[index]


def count_loads(folder):
    fit(Noisy, {}, partial(dict, max_steps=3), 0, DiLoCoCheckpoint(folder))
    data = Loads()
    model = partial(Noisy, lambda shard: DataLoader(data, batch_size=4))
    return fit(model, {}, partial(dict, max_epochs=1), 0, DiLoCoCheckpoint(folder), "last")["step"], data.count


def test_consumed_samples_are_not_loaded_again(tmp_path):
    assert run(count_loads, 2, tmp_path) == [(4, 4)] * 2


def resume_a_plain_stream(folder):
    model = partial(Noisy, lambda shard: DataLoader(Stream(shard), batch_size=4))
    fit(model, {}, partial(dict, max_steps=3), 0, DiLoCoCheckpoint(folder))
    return fit(model, {}, partial(dict, max_steps=5), 0, DiLoCoCheckpoint(folder), "last")["step"]


def test_a_stream_that_cannot_be_repositioned_gets_a_warning(tmp_path):
    outcome = succeeded(launch(resume_a_plain_stream, 2, tmp_path))[0]
    assert outcome.value == 5
    assert any("DATA WILL REPEAT" in text for text in outcome.warnings)
