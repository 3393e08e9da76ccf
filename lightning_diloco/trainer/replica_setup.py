"""Builds a rank's part of a replica from a LightningModule."""

from lightning.pytorch import LightningModule

from lightning_diloco.checkpoint.sources import CheckpointSource
from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.world_defaults import share_rng_state, start_rng_tracker
from lightning_diloco.replica.replica import Replica
from lightning_diloco.replica.ties import TensorAttribute
from lightning_diloco.trainer import checks
from lightning_diloco.trainer.compat.strategy import OpenDDPStrategy, set_device_mesh
from lightning_diloco.trainer.namespaces import counterpart


def give_device_mesh(module: LightningModule, groups: Groups, device_type: str) -> None:
    mesh = groups.device_mesh(device_type)
    set_device_mesh(module, mesh)
    start_rng_tracker(mesh)
    share_rng_state(mesh, groups.tensor)


def prepare_replica(
    strategy: OpenDDPStrategy, replica: Replica, tied: list[list[TensorAttribute]], source: CheckpointSource | None
) -> None:
    """Cut out this rank's part of the model, move it to its device, and load its weights."""
    module = strategy.lightning_module
    groups = replica.groups
    assert module is not None
    if module.trainer.state.fn == "fit":
        checks.check_layout_can_train(replica, module.trainer, strategy.syncs_batchnorm)
        if strategy.syncs_batchnorm and groups.data.size > 1:
            strategy.convert_batchnorm(module)
    replica.cut(tied, _step_methods(module))
    strategy.precision_plugin.convert_module(module)
    strategy.model_to_device()
    replica.describe()
    if source is not None:
        gather_or_raise(groups.world, lambda: source.load_weights(replica, module.strict_loading))
    replica.connect()


def _step_methods(module: LightningModule) -> list[str]:
    """Return the names of the module's step methods that FSDP2 should treat as forward passes."""
    steps = ["validation_step", "test_step"]
    # FSDP2 prepares for the backward pass when the method returns.
    # That is too late under manual optimization, where the backward pass runs inside `training_step`.
    if module.automatic_optimization:
        steps.insert(0, "training_step")
    stock = counterpart(LightningModule, module)
    return [name for name in steps if getattr(type(module), name) is not getattr(stock, name)]
