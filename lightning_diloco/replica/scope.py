"""Keeps the collectives of a model's layers, metrics and optimizers inside the replica."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.tensors import is_dtensor, is_wrapper
from lightning_diloco.comm.world_defaults import crosses_replicas, group_in_replica, start_rng_tracker


class _GroupSwitch:
    """Swaps a module's `process_group` during each forward pass in training mode.

    At other times the module has its original group, so a metric's `compute` still covers all replicas.
    The model can also still be copied and pickled, which would fail if it held a process group.
    """

    def __init__(self, original: Any = None, in_training: Any = None) -> None:
        self._original = original
        self._in_training = in_training

    def before_forward(self, module: nn.Module, *_: Any) -> None:
        if module.training and self._in_training is not None:
            module.process_group = self._in_training

    def after_forward(self, module: nn.Module, *_: Any) -> None:
        if self._in_training is not None:
            module.process_group = self._original

    def disable(self) -> None:
        self._in_training = None

    def __deepcopy__(self, _: object) -> "_GroupSwitch":
        return self  # a teacher that is copied from the model trains in this replica too

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _GroupSwitch, ()


@contextmanager
def modules_in_replica(model: nn.Module, groups: Groups) -> Iterator[None]:
    """Make every module that has a `process_group` sync only inside the replica while it trains.

    Examples are SyncBatchNorm and a metric with `dist_sync_on_step`.
    """
    sharded: Any = next(filter(is_dtensor, model.parameters()), None)
    if sharded is not None:
        start_rng_tracker(sharded.device_mesh)
    with ExitStack() as stack:

        def install() -> None:
            for name, module in model.named_modules():
                if _syncs_in_forward(module):
                    original = module.process_group
                    if (group := group_in_replica(original, groups, f"Module {name}")) is not original:
                        switch = _GroupSwitch(original, group)
                        stack.callback(switch.disable)
                        stack.enter_context(module.register_forward_pre_hook(switch.before_forward))
                        stack.enter_context(module.register_forward_hook(switch.after_forward, always_call=True))

        gather_or_raise(groups.world, install)
        yield


def _syncs_in_forward(module: nn.Module) -> bool:
    return "process_group" in vars(module) and getattr(module, "dist_sync_on_step", True) and not is_wrapper(module)


def check_optimizers_in_replica(optimizers: Iterable[Optimizer], groups: Groups) -> None:
    for optimizer in optimizers:
        # PostLocalSGDOptimizer keeps its group in `averager`.
        owner = getattr(optimizer, "averager", optimizer)
        if hasattr(owner, "process_group") and crosses_replicas(owner.process_group, groups):
            raise ValueError(
                f"{type(optimizer).__name__} would mix the replicas' weights between syncs. Use a plain optimizer. "
                "To split its state under a Trainer, pass `zero1=ZeRO1()` to DiLoCoStrategy."
            )
