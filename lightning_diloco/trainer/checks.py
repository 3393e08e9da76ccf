"""Refuses, or warns of, Trainer set-ups that can't do what their user expects."""

import zlib
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.placement import as_bytes
from lightning_diloco.trainer import internals
from lightning_diloco.trainer.stock_callbacks import of_kind

_TUNE_ELSEWHERE = "rewinds training behind the outer optimizer's back. Run it on one device, and set what it finds"
_REFUSED = {
    stock.StochasticWeightAveraging: "would average each replica's local weights. Use `WeightAveraging`",
    stock.ModelPruning: "would prune each replica's local weights differently. Prune before or after `fit`",
    stock.SpikeDetection: "makes all ranks meet after every batch. Remove it: a diverged replica is left out anyway",
    stock.BatchSizeFinder: _TUNE_ELSEWHERE,
    stock.LearningRateFinder: _TUNE_ELSEWHERE,
}


def check_trainer(trainer: Trainer) -> None:
    for kind, reason in _REFUSED.items():
        for callback in of_kind(trainer, kind):
            raise ValueError(f"DiLoCo can't train with `{type(callback).__name__}`: it {reason}.")
    if type(trainer.strategy.checkpoint_io) is not TorchCheckpointIO:
        rank_zero_warn("DiLoCo writes checkpoints through fsspec itself, and ignores the CheckpointIO plugin.")
    if internals.validates_by_clock(trainer):
        raise ValueError(
            "DiLoCo can't use a duration as `val_check_interval`: each rank would go by its own clock. "
            "Give a number of batches, best a multiple of `sync_every`."
        )


def check_optimizers(optimizers: list[Optimizer]) -> None:
    if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in optimizers):
        raise ValueError(
            "ZeroRedundancyOptimizer would mix the replicas' weights at every step. Return a plain optimizer from "
            "`configure_optimizers`, and pass `zero1=ZeRO1()` to DiLoCoStrategy."
        )


def describe_trainer(trainer: Trainer) -> dict[str, Any]:
    """The Trainer's options that decide when ranks meet."""
    names = ("max_steps", "max_epochs", "min_steps", "min_epochs", "check_val_every_n_epoch", "precision")
    return {name: getattr(trainer, name) for name in names}


def check_epoch_lengths(trainer: Trainer, groups: Groups) -> None:
    lengths = groups.world.gather_objects(trainer.num_training_batches)
    batches_left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
    ends_first = trainer.max_steps != -1 and batches_left <= min(lengths)
    if len(set(lengths)) > 1 and not ends_first:
        raise ValueError(
            f"The ranks would run out of data at different batches: their epochs have {lengths} batches. "
            f"Give each the same number, for example with `limit_train_batches={min(lengths)}`."
        )


def check_first_batches_differ(trainer: Trainer, batch: Any, groups: Groups) -> None:
    checksums: list[int] = []
    loaders = internals.train_loaders(trainer)
    if not all(isinstance(getattr(loader, "sampler", None), DistributedSampler) for loader in loaders):
        apply_to_collection(batch, Tensor, lambda t: checksums.append(0 if t.is_sparse else zlib.crc32(as_bytes(t))))
        apply_to_collection(batch, str, lambda text: checksums.append(zlib.crc32(text.encode())))
    gathered = [tuple(theirs) for theirs in groups.all_data.gather_objects(checksums) if any(theirs)]
    if len(set(gathered)) < len(gathered):
        rank_zero_warn(
            "Two replicas or data ranks got identical first batches, so they probably train on the same data. "
            "Shard the dataset by `trainer.strategy.data_shard`, which is (index, count)."
        )
