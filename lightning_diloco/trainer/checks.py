"""Refuses, or warns of, Trainer set-ups that can't do what their user expects."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn

from lightning_diloco.comm.checksums import content_checksum, tensor_checksums
from lightning_diloco.comm.groups import Groups
from lightning_diloco.replica.layout import SHARDED
from lightning_diloco.replica.replica import Replica
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.namespaces import in_both_namespaces
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type


def check_trainer(trainer: Trainer) -> None:
    if type(trainer.strategy.checkpoint_io) not in in_both_namespaces(TorchCheckpointIO):
        rank_zero_warn("DiLoCo writes checkpoints through fsspec itself, and ignores the CheckpointIO plugin.")


def check_model(replica: Replica, spawns: bool, was_built_empty: bool) -> None:
    if replica.is_sharded and spawns:
        raise ValueError(
            f"With {SHARDED}, the parent of ranks started by spawn or fork would get only a part of the trained "
            'model. Use the default `start_method="popen"` from a script, or torchrun.'
        )
    if replica.groups.tensor.size > 1 and not replica.has_dtensors:
        rank_zero_warn(
            f"`tensor_parallel_size` is {replica.groups.tensor.size}, but no parameter is sharded, so those ranks "
            'repeat each other\'s work. Shard over `self.device_mesh["tensor_parallel"]` in `configure_model`.'
        )
    if replica.uses_fsdp and was_built_empty:
        rank_zero_warn(
            "`init_module(empty_init=True)` has left the weights uninitialised, unless you load them. "
            'For FSDP2, build the model under `torch.device("meta")` instead.'
        )


def check_layout_can_train(replica: Replica, trainer: Trainer, sync_batchnorm: bool) -> None:
    layout = replica.layout
    data_ranks = replica.groups.data.size
    features = {"ZeRO-1": layout.zero1, "FSDP2": replica.uses_fsdp, "`sync_batchnorm`": sync_batchnorm}
    for name, is_used in features.items():
        if is_used and data_ranks == 1:
            rank_zero_warn(
                f"{name} has no effect: it works over a replica's data ranks, and each replica has one data rank. "
                "Raise `ranks_per_replica` to give it more."
            )
    if (replica.is_sharded or layout.pipeline) and has_scaler(trainer):
        raise ValueError(
            f'`precision="16-mixed"` can\'t be used with {SHARDED}: its GradScaler would decide on overflows for each '
            'part of the model alone. Use "bf16-mixed".'
        )
    if sync_batchnorm and data_ranks > 1 and (replica.uses_fsdp or layout.pipeline):
        raise ValueError(
            "`sync_batchnorm` would replace modules that a pipeline or FSDP2 has taken over. In `configure_model`, "
            'call `nn.SyncBatchNorm.convert_sync_batchnorm(self, self.device_mesh.get_group("data_parallel"))` instead.'
        )
    need_whole_model = stock.WeightAveraging, stock.StochasticWeightAveraging, stock.ModelPruning
    if replica.is_sharded and (refused := callbacks_of_type(trainer, *need_whole_model)):
        raise ValueError(
            f"`{type(refused[0]).__name__}` needs the whole model on one rank, so it can't be used with {SHARDED}. "
            "Remove it, and work on checkpoints from `load_global_weights` instead."
        )


def has_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def describe_trainer(trainer: Trainer) -> dict[str, Any]:
    """Return the Trainer's options that decide when the ranks meet, and so must be equal on all ranks."""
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


def first_batch_checksum(trainer: Trainer, batch: Any, shard: tuple[int, int]) -> int:
    """Return a checksum of the first batch, which is used to detect ranks that read the same data.

    Return 0, which is never compared, if every loader has a `DistributedSampler` for this rank's shard.
    """
    return 0 if trainer_state.has_sampler_for(trainer, shard) else content_checksum(batch)


def check_batch_is_common(replica: Replica, batch: Any) -> None:
    if replica.averages_gradients and not replica.batches_match(tuple(tensor_checksums(batch))):
        rank_zero_warn(
            "Ranks of one pipeline or tensor group got different first batches, but must read the same. Shard the "
            "data by `trainer.strategy.data_shard`, and seed its random choices by that, not by the global rank."
        )


def check_first_batches_differ(checksums: Sequence[int]) -> None:
    known = list(filter(None, checksums))
    if len(set(known)) < len(known):
        rank_zero_warn(
            "Two replicas or data ranks got identical first batches, so they probably train on the same data. "
            "Shard the dataset by `trainer.strategy.data_shard`, which is (index, count)."
        )


def check_schedulers_can_jump(trainer: Trainer) -> None:
    is_manual = not trainer.lightning_module.automatic_optimization
    if any(is_manual or config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        rank_zero_warn(
            "A site that joins late or lags jumps to the run's step, and a plateau scheduler or one that you step "
            "yourself won't jump with it. Compute the learning rate from `global_step` instead."
        )
