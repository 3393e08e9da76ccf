"""Seeded mixtures of Trainer options, each saved from every hook of a batch and an epoch, against the unbroken run."""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from tests.checkpoint.test_exact_resume import Noisy, fit
from tests.ranks import launch, run, succeeded
from tests.training import assert_identical, dataset

HOOKS = [
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_validation_start"),
    *("on_validation_epoch_start", "on_validation_batch_start", "on_validation_batch_end", "on_validation_epoch_end"),
    *("on_validation_end", "on_train_epoch_end", "on_train_end"),
]
CHOICES = {
    "accumulate_grad_batches": [1, 2, 3],
    "limit_train_batches": [1.0, 3, 0.75],
    "val_check_interval": [1.0, 2, 0.5],
    "check_val_every_n_epoch": [1, 2],
    "reload_dataloaders_every_n_epochs": [0, 1, 2],
    "num_sanity_val_steps": [0, 1],
    "max_steps": [-1, -1, 7],
    "min_epochs": [None, 3],
    "overfit_batches": [0, 0, 0, 3],
    "use_distributed_sampler": [True, True, False],
}
STRATEGIES = [{}, {"compression": "int4", "fragments": 2, "overlap_steps": 1}, {"merge": "isotropic"}]


def own_sampler(shard):
    return DataLoader(dataset(32), batch_size=4, sampler=DistributedSampler(dataset(32), shard[1], shard[0]))


def mixture(seed):
    draw = random.Random(seed)
    # Each value comes up within four seeds, in company that the seed decides.
    options = {name: random.Random(f"{name} {seed // 4}").sample(its, len(its)) for name, its in CHOICES.items()}
    options = {name: its[seed % len(its)] for name, its in options.items()} | {"limit_val_batches": 2}
    if isinstance(options["val_check_interval"], int) and draw.random() < 0.5:
        options["check_val_every_n_epoch"] = None
    model = partial(Noisy, None if options["use_distributed_sampler"] else own_sampler)
    return model, STRATEGIES[seed % 3], options


def save_everywhere_and_resume(folder, seed):
    model, strategy, options = mixture(seed)
    calls = {hook: [] for hook in HOOKS}

    def note(hook, trainer, *_, **__):
        calls[hook] += [] if trainer.sanity_checking else [len(calls[hook])]
        if not trainer.sanity_checking and chosen.get(hook) == calls[hook][-1]:
            trainer.save_checkpoint(Path(folder, f"{hook}.ckpt"))

    def train(seed, ckpt_path=None):
        calls.update({hook: [] for hook in HOOKS})
        saver = LambdaCallback(**{hook: partial(note, hook) for hook in HOOKS})
        return fit(model, strategy, lambda: options, seed, saver, ckpt_path)

    chosen = {}
    unbroken = train(0)
    chosen = {hook: random.Random(f"{hook} {seed}").choice(its) for hook, its in calls.items() if its}
    results, hooks, chosen = {"saving": train(0)}, list(chosen), {}
    return unbroken, results | {hook: train(99, Path(folder, f"{hook}.ckpt")) for hook in hooks}


def differing(unbroken, resumed):
    return [name for name, its in resumed.items() if not all(torch.equal(its[key], unbroken[key]) for key in its)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(1, 8))])
def test_from_every_hook(tmp_path, seed):
    for unbroken, resumed in run(save_everywhere_and_resume, 2, tmp_path, seed):
        assert len(resumed) > 10 and not differing(unbroken, resumed), mixture(seed)


def fail_and_resume(folder, hook):
    def fail(trainer, *_, **__):
        if trainer.current_epoch == 1 and trainer.global_step >= 3:
            raise FloatingPointError

    options = partial(dict, accumulate_grad_batches=2, limit_val_batches=1)
    callbacks = [LambdaCallback(**{hook: fail}), OnExceptionCheckpoint(folder)]
    with pytest.raises(FloatingPointError):
        fit(Noisy, {}, partial(options, callbacks=callbacks), 0)
    return fit(Noisy, {}, options, 0), fit(Noisy, {}, options, 99, ckpt_path=Path(folder, "on_exception.ckpt"))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_backward", "on_validation_batch_end"])
def test_from_an_exception(tmp_path, hook):
    for unbroken, resumed in run(fail_and_resume, 2, tmp_path, hook):
        assert_identical(unbroken, resumed)


class Bookmark(Callback):
    """Keeps a sampler's place in the checkpoint, as Megatron's samplers have it kept."""

    def __init__(self):
        self.consumed = 0

    def on_train_batch_end(self, *_):
        self.consumed += 1

    def state_dict(self):
        return {"consumed": self.consumed}

    def load_state_dict(self, state):
        self.consumed = state["consumed"]


class FromTheBookmark(DistributedSampler):
    def __iter__(self):
        return iter(list(super().__iter__())[4 * self.bookmark.consumed :])


class Bookmarked(Noisy):
    def configure_callbacks(self):
        self.bookmark = Bookmark()
        return self.bookmark

    def train_dataloader(self):
        shard, shards = self.trainer.strategy.data_shard
        sampler = FromTheBookmark(dataset(96), shards, shard)
        sampler.bookmark = self.bookmark
        return DataLoader(dataset(96), batch_size=4, sampler=sampler)


class Compiled(Noisy):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(self.net, backend="eager")


def across(folder, saved_as, resumed_as):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = partial(dict, max_epochs=1)
    runs = (
        fit(saved_as, {}, options, 0, saver),
        fit(resumed_as, {}, options, 99, ckpt_path=Path(folder, "step=2.ckpt")),
    )
    return [{name.replace("_orig_mod.", ""): value for name, value in each.items()} for each in runs]


@pytest.mark.parametrize("models", [(Bookmarked, Bookmarked), (Compiled, Noisy), (Noisy, Compiled)])
@pytest.mark.system
def test_with_a_sampler_that_resumes_itself_or_a_model_compiled_on_one_side(tmp_path, models):
    assert_identical(*run(across, 2, tmp_path, *models)[0])


class WithAnAdapter(Noisy):
    def __init__(self):
        super().__init__()
        self.strict_loading, self.adapter = False, torch.nn.Linear(3, 3)

    def forward(self, inputs):
        return self.adapter(super().forward(inputs))


def test_state_that_is_not_found_is_listed(tmp_path):
    first = succeeded(launch(across, 2, tmp_path, Noisy, WithAnAdapter))[0]
    assert any("adapter.weight" in text for text in first.warnings), first.warnings


class WithALateQueue(Noisy):
    """Its queue is constant until `first_step`, and from then on shapes the loss."""

    def __init__(self, write, first_step):
        super().__init__()
        self.register_buffer("queue", torch.ones(5000))
        self.write, self.first_step = write, first_step

    def training_step(self, batch, batch_idx):
        if self.global_step >= self.first_step:
            if self.write == "replaced":
                self.queue = self.queue * 0.9
            else:
                (self.queue.data if self.write == "through data" else self.queue).mul_(0.9)
        return super().training_step(batch, batch_idx) * self.queue[0].item()


def save_within_steps(folder, write, first_step, steps):
    def save(trainer, *_):
        if trainer.global_step in steps:
            trainer.save_checkpoint(Path(folder, f"{trainer.global_step}.ckpt"))

    train = partial(fit, partial(WithALateQueue, write, first_step), {"sync_every": 6, "merge": "mean"}, dict)
    unbroken = train(0, LambdaCallback(on_after_backward=save))
    return unbroken, {step: train(99, ckpt_path=Path(folder, f"{step}.ckpt")) for step in steps}


@pytest.mark.parametrize(
    ("write", "first_step", "steps"),
    [("in place", 3, (3, 4)), ("replaced", 3, (3, 4)), ("through data", 0, (0, 2)), ("through data", 3, (3, 4))],
)
def test_a_buffer_is_taken_back_in_the_round_of_its_first_change(tmp_path, write, first_step, steps):
    for unbroken, resumed in run(save_within_steps, 2, tmp_path, write, first_step, steps):
        assert not differing(unbroken, resumed)
