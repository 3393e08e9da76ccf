"""Refuses, or warns of, layouts of a replica that can't do what their user expects."""

from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import LBFGS, Optimizer

from lightning_diloco.comm.topology import Topology

_SHARDED = "a pipeline, tensor parallelism or FSDP2"
# In 2.8, for one, FSDP2 gives wrong gradients over Gloo, and stages can't pass integers. The tests pass on this.
_TORCH_FOR_SHARDING = "2.13"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the whole replica uses. `fsdp` and `dtensors` are known once the model is built."""

    topology: Topology
    under_store: bool
    spawns: bool
    zero1: bool
    pipeline: bool
    sync_batchnorm: bool
    fsdp: bool
    dtensors: bool
    is_sharded: bool


def check_options(layout: Layout) -> None:
    """Before the model exists."""
    topology = layout.topology
    if layout.under_store:
        if topology.replicas > 1:
            raise ValueError(
                f"Under `StoreExchange` the whole job is one replica, but `ranks_per_replica` is "
                f'{topology.ranks_per_replica} of {topology.world_size} ranks. Leave it at "auto".'
            )
        if topology.stages * topology.tensor_size > 1:
            raise _store_error()


def check_model(layout: Layout) -> None:
    if (layout.pipeline or layout.fsdp) and torch.__version__ < _TORCH_FOR_SHARDING:
        raise ValueError(
            f"A pipeline or FSDP2 needs torch {_TORCH_FOR_SHARDING} or later, and this is {torch.__version__}. "
            "Upgrade torch, or use `zero1` or tensor parallelism."
        )
    if layout.fsdp and layout.zero1:
        raise ValueError("ZeRO-1 can't go on top of FSDP2, which already shards the optimizer's state. Remove `zero1`.")
    if layout.is_sharded and layout.under_store:
        raise _store_error()
    if layout.is_sharded and layout.spawns:
        raise ValueError(
            f"With {_SHARDED}, the parent of ranks started by spawn or fork would get only a part of the trained "
            'model. Use the default `start_method="popen"` from a script, or torchrun.'
        )
    if layout.topology.tensor_size > 1 and not layout.dtensors:
        rank_zero_warn(
            f"`tensor_parallel_size` is {layout.topology.tensor_size}, but no parameter is sharded, so those ranks "
            'repeat each other\'s work. Shard over `self.device_mesh["tensor_parallel"]` in `configure_model`.'
        )


def check_training(layout: Layout, trainer: Trainer) -> None:
    wishes = {"ZeRO-1": layout.zero1, "FSDP2": layout.fsdp, "`sync_batchnorm`": layout.sync_batchnorm}
    for name in (name for name, wish in wishes.items() if wish and layout.topology.data_size == 1):
        rank_zero_warn(
            f"{name} has no effect: it works over a replica's data ranks, and each replica has one data rank. "
            "Raise `ranks_per_replica` to give it more."
        )
    if (layout.is_sharded or layout.pipeline) and getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise ValueError(
            f'`precision="16-mixed"` can\'t be used with {_SHARDED}: its GradScaler would decide on overflows for each '
            'part of the model alone. Use "bf16-mixed".'
        )
    if layout.sync_batchnorm and layout.topology.data_size > 1 and (layout.fsdp or layout.pipeline):
        raise ValueError(
            "`sync_batchnorm` would replace modules that a pipeline or FSDP2 has taken over. In `configure_model`, "
            'call `nn.SyncBatchNorm.convert_sync_batchnorm(self, self.device_mesh.get_group("data_parallel"))` instead.'
        )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if layout.is_sharded and isinstance(callback, WeightAveraging):
            raise ValueError(
                f"`{type(callback).__name__}` needs the whole model on one rank, so it can't be used with {_SHARDED}. "
                "Remove it, and average checkpoints from `load_global_weights` instead."
            )


def check_optimizers(layout: Layout, optimizers: list[Optimizer]) -> None:
    if layout.is_sharded and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise ValueError(f"`LBFGS` needs the whole model on one rank, so it can't be used with {_SHARDED}. Use AdamW.")


def _store_error() -> ValueError:
    return ValueError(
        f"`StoreExchange` needs the whole model on each rank, so it can't be used with {_SHARDED}. "
        "Use `zero1` within a site, or run all replicas as one job."
    )
