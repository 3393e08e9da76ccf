"""Refuses, or warns of, layouts of a replica that can't do what their user expects."""

from typing import TYPE_CHECKING

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import LBFGS

if TYPE_CHECKING:
    from lightning_diloco.trainer.replica_strategy import ReplicaStrategy

_SHARDED = "a pipeline, tensor parallelism or FSDP2"


def check_options(strategy: "ReplicaStrategy") -> None:
    """Before the model exists."""
    topology = strategy.topology
    if strategy.job_is_one_replica:
        if topology.replicas > 1:
            raise ValueError(
                f"Under `StoreExchange` the whole job is one replica, but `ranks_per_replica` is "
                f'{topology.ranks_per_replica} of {topology.world_size} ranks. Leave it at "auto".'
            )
        if topology.stages * topology.tensor_size > 1:
            raise _store_error()


def check_model(strategy: "ReplicaStrategy", uses_fsdp: bool, has_dtensors: bool) -> None:
    """`uses_fsdp` and `has_dtensors` are about the whole model."""
    if uses_fsdp and strategy.zero1:
        raise ValueError("ZeRO-1 can't go on top of FSDP2, which already shards the optimizer's state. Remove `zero1`.")
    if strategy.is_sharded and strategy.job_is_one_replica:
        raise _store_error()
    if strategy.is_sharded and strategy.spawns:
        raise ValueError(
            f"With {_SHARDED}, the parent of ranks started by spawn or fork would get only a part of the trained "
            'model. Use the default `start_method="popen"` from a script, or torchrun.'
        )
    if strategy.tensor_parallel_size > 1 and not has_dtensors:
        rank_zero_warn(
            f"`tensor_parallel_size` is {strategy.tensor_parallel_size}, but no parameter is sharded, so those ranks "
            'repeat each other\'s work. Shard over `self.device_mesh["tensor_parallel"]` in `configure_model`.'
        )


def check_training(strategy: "ReplicaStrategy", trainer: Trainer, uses_fsdp: bool) -> None:
    wishes = {"ZeRO-1": strategy.zero1, "FSDP2": uses_fsdp, "`sync_batchnorm`": strategy.syncs_batchnorm}
    for name in (name for name, wish in wishes.items() if wish and strategy.groups.data.size == 1):
        rank_zero_warn(
            f"{name} has no effect: it works over a replica's data ranks, and each replica has one data rank. "
            "Raise `ranks_per_replica` to give it more."
        )
    if (strategy.is_sharded or strategy.pipeline) and getattr(strategy.precision_plugin, "scaler", None) is not None:
        raise ValueError(
            f'`precision="16-mixed"` can\'t be used with {_SHARDED}: its GradScaler would decide on overflows for each '
            'part of the model alone. Use "bf16-mixed".'
        )
    if strategy.syncs_batchnorm and strategy.groups.data.size > 1 and (uses_fsdp or strategy.pipeline):
        raise ValueError(
            "`sync_batchnorm` would replace modules that a pipeline or FSDP2 has taken over. In `configure_model`, "
            'call `nn.SyncBatchNorm.convert_sync_batchnorm(self, self.device_mesh.get_group("data_parallel"))` instead.'
        )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if strategy.is_sharded and isinstance(callback, WeightAveraging):
            raise ValueError(
                f"`{type(callback).__name__}` needs the whole model on one rank, so it can't be used with {_SHARDED}. "
                "Remove it, and average checkpoints from `load_global_weights` instead."
            )


def check_optimizers(strategy: "ReplicaStrategy") -> None:
    if strategy.is_sharded and any(isinstance(optimizer, LBFGS) for optimizer in strategy.optimizers):
        raise ValueError(f"`LBFGS` needs the whole model on one rank, so it can't be used with {_SHARDED}. Use AdamW.")


def _store_error() -> ValueError:
    return ValueError(
        f"`StoreExchange` needs the whole model on each rank, so it can't be used with {_SHARDED}. "
        "Use `zero1` within a site, or run all replicas as one job."
    )
