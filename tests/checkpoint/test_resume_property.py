"""Seeded draws of options, callbacks, a kind of loader and the point of a save, against the unbroken run."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks as stock
from torch.utils.data import DataLoader, Sampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.checkpoint.test_exact_resume import Noisy, check, fit
from tests.checkpoint.test_resume_sweep import HOOKS, differing
from tests.ranks import run
from tests.training import dataset
from tests.weights.test_other_state import RemembersItsBatches

DRAWS_PER_JOB = 8


class KeepsItsOwnState(Sampler):
    """Its order depends on all its earlier passes."""

    def __init__(self, shard):
        self.indices = list(range(shard[0], 32, shard[1]))
        self.shuffler, self.numbers, self.passes = random.Random(0), np.random.default_rng(0), 0

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.passes += 1
        self.shuffler.shuffle(self.indices)
        return iter(np.roll(self.indices, self.passes + self.numbers.integers(9)).tolist())


class ByName(torch.utils.data.Dataset):
    def __getitem__(self, name):
        return dataset(32)[int(name.removeprefix("clip-"))]


def own_part(model):
    shard, shards = model.trainer.strategy.data_shard
    return range(shard, 32, shards)


LOADERS = {
    "shuffled": lambda model: DataLoader(dataset(32), 4, shuffle=True),
    "by the epoch and step": lambda model: DataLoader(
        Subset(dataset(96), [index + 5 * model.current_epoch + model.global_step for index in own_part(model)]), 4
    ),
    "a random subset": lambda model: DataLoader(Subset(dataset(96), torch.randperm(96)[:16].tolist()), 4, shuffle=True),
    "own state": lambda model: DataLoader(dataset(32), 4, sampler=KeepsItsOwnState(model.trainer.strategy.data_shard)),
    "names": lambda model: DataLoader(ByName(), 4, sampler=[f"clip-{index}" for index in own_part(model)]),
    "torchdata": lambda model: StatefulDataLoader(Subset(dataset(32), own_part(model)), 4, shuffle=True),
}
CALLBACKS = {
    "early stopping": lambda: stock.EarlyStopping("val_loss", min_delta=9, patience=3, strict=False),
    "average": lambda: stock.EMAWeightAveraging(decay=0.8),
    "timer": lambda: stock.Timer("01:00:00:00"),
}
STRATEGY = {
    "compression": [None, "int4"],
    "fragments": [1, 2],
    "overlap_steps": [0, 0, 1],
    "merge": ["spectral", "spectral", "mean"],
}
TRAINER = {
    "accumulate_grad_batches": [1, 1, 2],
    "reload_dataloaders_every_n_epochs": [0, 1, 2, 3],
    "val_check_interval": [1.0, 2],
    "check_val_every_n_epoch": [1, 2],
    "limit_train_batches": [1.0, 3],
    "num_sanity_val_steps": [0, 1],
}


class Drawn(Noisy):
    def __init__(self, loader):
        super().__init__()
        self.kind = loader
        self.net.append(RemembersItsBatches())

    def train_dataloader(self):
        return LOADERS[self.kind](self)


def draw(seed):
    chooser = random.Random(seed)
    strategy, trainer = (
        {name: chooser.choice(values) for name, values in kind.items()} for kind in (STRATEGY, TRAINER)
    )
    callbacks = chooser.sample(sorted(CALLBACKS), chooser.randrange(3))
    return list(LOADERS)[seed % len(LOADERS)], strategy, trainer, callbacks, chooser.randrange(10**6)


def differs(path, loader, strategy, trainer, callbacks, point):
    """Returns the hook of the save, if the resumed run differs."""
    calls = []

    def note(hook, save_at, trainer, *_, **__):
        calls.extend([] if trainer.sanity_checking else [hook])
        if len(calls) - 1 == save_at and not trainer.sanity_checking:
            trainer.save_checkpoint(path)

    def train(seed, save_at=None, ckpt_path=None):
        calls.clear()
        saver = stock.LambdaCallback(**{hook: partial(note, hook, save_at) for hook in HOOKS})
        options = trainer | {"max_epochs": 5, "limit_val_batches": 1, "use_distributed_sampler": loader == "shuffled"}
        options["callbacks"] = [CALLBACKS[name]() for name in callbacks]
        return fit(partial(Drawn, loader), strategy, lambda: options, seed, saver, ckpt_path)

    unbroken = train(0)
    hook = (hooks := sorted(set(calls)))[point % len(hooks)]
    save_at = random.Random(point).choice([index for index, called in enumerate(calls) if called == hook])
    return differing(unbroken, {"saving": train(0, save_at), f"{hook} {save_at}": train(99, ckpt_path=path)})


def failures(folder, seeds):
    found = {seed: differs(folder / f"{seed}.ckpt", *draw(seed)) for seed in seeds}
    return {seed: (hooks, draw(seed)) for seed, hooks in found.items() if hooks}


@pytest.mark.parametrize("job", [0, 1, *(pytest.param(job, marks=pytest.mark.system) for job in range(2, 6))])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, job):
    assert run(failures, 2, tmp_path, range(job * DRAWS_PER_JOB, (job + 1) * DRAWS_PER_JOB)) == [{}, {}]


class RestoredByItsOwner(Noisy):
    """Its sampler yields names, and skips what the checkpoint says was done."""

    done = 0

    def __iter__(self):
        skipped, self.done = self.done, 0
        return iter([f"clip-{index}" for index in own_part(self)][4 * skipped :])

    def train_dataloader(self):
        return DataLoader(ByName(), 4, sampler=Names(self))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["done"] = self.global_step % 4

    def on_load_checkpoint(self, checkpoint):
        self.done = checkpoint["done"]


class Names:
    def __init__(self, owner):
        self.owner = owner

    def __len__(self):
        return 16

    def __iter__(self):
        return iter(self.owner)


def test_a_sampler_of_names_that_restores_itself(tmp_path):
    check(tmp_path, [1, 6], RestoredByItsOwner, options=partial(dict, use_distributed_sampler=False))
