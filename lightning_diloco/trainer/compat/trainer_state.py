"""Reads and sets a Trainer's private state: its counters, its loaders and its logged metrics."""

import math
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from lightning_diloco.trainer.compat.fetcher import LazyFetcher


def fresh_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the metrics of the batch, validation or epoch that is ending. `callback_metrics` has older ones too."""
    return trainer._logger_connector.metrics["callback"]


def known_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return `callback_metrics` without computing any metric, because that may need a collective."""
    return trainer._logger_connector._callback_metrics


def batch_is_ending(trainer: Trainer) -> bool:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return progress.completed < progress.processed


def batches_this_epoch(trainer: Trainer) -> int:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.processed


def batches_processed(trainer: Trainer) -> tuple[int, int]:
    """Return the number of processed batches, in total and in this epoch."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    return progress.total.processed, progress.current.processed


def batches_drawn(trainer: Trainer) -> tuple[int, int]:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.total.ready, progress.current.ready


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def set_batches(trainer: Trainer, total: int, this_epoch: int) -> None:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    progress.total.ready = progress.total.started = progress.total.processed = progress.total.completed = total
    set_batches_this_epoch(trainer, this_epoch)


def set_batches_this_epoch(trainer: Trainer, count: int) -> None:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    progress.current.ready = progress.current.started = progress.current.processed = progress.current.completed = count
    progress.is_last_batch = count >= trainer.num_training_batches


def repair_restored_counters(trainer: Trainer, owes_epoch_end: bool) -> bool:
    """Set the restored counters to those of an uninterrupted run, and return whether an epoch is under way.

    Lightning's own restart logic skips validations, epoch ends or plateau schedulers, depending on which hook saved.
    """
    fit: Any = trainer.fit_loop
    loop = fit.epoch_loop
    batches = fit.epoch_loop.batch_progress
    epochs = fit.epoch_progress
    for restarted_loop in (fit, loop, loop.val_loop):
        restarted_loop.on_iteration_done()
    for tracker in (batches.total, batches.current):
        tracker.ready = tracker.started = tracker.completed = tracker.processed
    started = epochs.current.started
    ended = epochs.current.processed == epochs.current.started
    # At `max_steps`, Lightning ends the epoch although batches are left. Such an epoch is still under way.
    has_batches_left = started > 0 and not batches.is_last_batch and batches.current.processed > 0
    under_way = not ended or owes_epoch_end or has_batches_left
    if ended and not under_way and epochs.current.completed < started:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    for tracker in (epochs.total, epochs.current):
        tracker.ready = tracker.started
        tracker.processed = tracker.completed = tracker.started - under_way
    return under_way


def count_epoch_cut_short(trainer: Trainer) -> None:
    """Count the epoch that `max_steps` cut short as completed, as an uninterrupted run does.

    This is for a resumed run that had no step left to train.
    """
    epochs: Any = trainer.fit_loop.epoch_progress
    if not trainer.is_last_batch:
        for tracker in (epochs.total, epochs.current):
            tracker.processed = tracker.completed = tracker.started


def is_validation_due(trainer: Trainer) -> bool:
    fit: Any = trainer.fit_loop
    return fit.epoch_loop._should_check_val_fx(fit._data_fetcher)


def raise_global_step(trainer: Trainer, global_step: int) -> None:
    """Raise `global_step` to the given value under manual optimization, where it counts calls of `optimizer.step`."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by(
        max(0, global_step - trainer.global_step)
    )


def can_stop_early(trainer: Trainer) -> bool:
    """Return whether `min_steps` and `min_epochs` are met."""
    return trainer.fit_loop._can_stop_early


def batches_seen(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def cycles_loaders(trainer: Trainer) -> bool:
    """Return whether an epoch of several loaders lasts as long as the longest, while the others start again."""
    return getattr(trainer.fit_loop._combined_loader, "_mode", None) == "max_size_cycle"


def validates_by_clock(trainer: Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def is_validation_due_by_clock(trainer: Trainer) -> bool:
    interval = getattr(trainer, "_val_check_time_interval", None)
    return interval is not None and time.monotonic() - getattr(trainer, "_last_val_time", math.inf) >= interval


def skip_steps(trainer: Trainer, count: int, intervals: Collection[str] = ("step", "epoch")) -> None:
    """Advance `global_step` and the schedulers of these intervals, as if `count` steps had been trained."""
    loop = trainer.fit_loop.epoch_loop
    module = trainer.lightning_module
    if module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.increment_by(count)
    else:
        loop.manual_optimization.optim_step_progress.increment_by(count * len(trainer.optimizers))
    if "step" in intervals:
        step_schedulers(trainer, range(loop._batches_that_stepped + 1, loop._batches_that_stepped + count + 1))
    loop._batches_that_stepped += count
    if "epoch" in intervals and module.automatic_optimization and 0 < trainer.num_training_batches < math.inf:
        epochs = trainer.global_step // math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        for config in trainer.lr_scheduler_configs:
            if config.interval == "epoch" and not config.reduce_on_plateau:
                for _ in range(getattr(config.scheduler, "last_epoch", epochs), epochs // config.frequency):
                    module.lr_scheduler_step(config.scheduler, None)


def step_schedulers(trainer: Trainer, steps: range) -> None:
    """Step the schedulers that go by steps, as they would after each of these steps."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        for step in steps:
            for config in trainer.lr_scheduler_configs:
                if config.interval == "step" and not config.reduce_on_plateau and step % config.frequency == 0:
                    trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def step_epoch_schedulers(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop._update_learning_rates("epoch", update_plateau_schedulers=False)


def skip_epoch(trainer: Trainer) -> None:
    epochs: Any = trainer.fit_loop.epoch_progress
    for tracker in (epochs.total, epochs.current):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = tracker.processed + 1


def is_in_epoch(trainer: Trainer) -> bool:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return epochs.started > epochs.processed


def start_epoch_counters(trainer: Trainer) -> None:
    """Reset the count of an epoch's batches, a little sooner than Lightning does."""
    trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()


def was_batch_skipped(trainer: Trainer) -> bool:
    """Return whether `on_train_batch_start` has ended the epoch."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.started < progress.ready


def set_batches_left(trainer: Trainer, count: int) -> None:
    """Make the fetcher end the epoch after so many more batches."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.length = fetcher.fetched + count
    fetcher.done = not count


def close_epoch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def reopen_epoch(trainer: Trainer) -> None:
    """Go on after what seemed the epoch's last batch. That batch has ended an accumulation, so a new one must begin."""
    batches = batches_this_epoch(trainer)
    set_batches_this_epoch(trainer, batches + -batches % trainer.accumulate_grad_batches)
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = False


def has_tracked_fetcher(trainer: Trainer) -> bool:
    return isinstance(trainer.fit_loop._data_fetcher, LazyFetcher)


def injects_samplers(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def has_sampler_for(trainer: Trainer, shard: tuple[int, int]) -> bool:
    """Return whether every training loader has a `DistributedSampler` for this shard."""
    samplers = (getattr(loader, "sampler", None) for loader in train_loaders(trainer))
    return all(isinstance(each, DistributedSampler) and (each.rank, each.num_replicas) == shard for each in samplers)


def set_up_data_again(trainer: Trainer, loop: str = "train") -> None:
    """Build the loaders of the "train" or the "validation" loop anew."""
    if loop == "train":
        trainer.fit_loop._combined_loader = None
        trainer.fit_loop.setup_data()
        return
    validation = trainer.fit_loop.epoch_loop.val_loop
    validation._combined_loader = None
    stage = trainer.state.stage
    trainer.validating = True
    validation.setup_data()
    trainer.state.stage = stage


@contextmanager
def counters_at(trainer: Trainer, epoch: int, step: int) -> Iterator[None]:
    """Let `current_epoch` and `global_step` have these values inside the context."""
    loop = trainer.fit_loop.epoch_loop
    trackers = (
        trainer.fit_loop.epoch_progress.current,
        loop.automatic_optimization.optim_progress.optimizer.step.total,
        loop.manual_optimization.optim_step_progress.total,
    )
    before = [tracker.completed for tracker in trackers]
    for tracker, value in zip(trackers, (epoch, step, step), strict=True):
        tracker.completed = value
    yield
    for tracker, value in zip(trackers, before, strict=True):
        tracker.completed = value
