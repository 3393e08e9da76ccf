"""Every use of Fabric's private names."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.launchers import _MultiProcessingLauncher
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn
from typing_extensions import override


class _NoSync(_BackwardSyncControl):
    @override
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager:
        return module.no_sync() if enabled else nullcontext()


class OpenFabricStrategy(DDPStrategy):
    """A DDPStrategy that works with any model wrapper that has `no_sync`, and has public names for private parts."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._backward_sync_control = _NoSync()

    def before_launch(self) -> None:
        """Check the set-up in the user's own process, before Fabric starts any other rank."""
        raise NotImplementedError

    @override
    def _configure_launcher(self) -> None:
        self.before_launch()
        super()._configure_launcher()

    def connect(self) -> None:
        """Start the default process group. This is called once the ranks are known."""
        raise NotImplementedError

    @override
    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self.connect()

    @property
    def ddp_options(self) -> dict[str, Any]:
        return {"device_ids": self._determine_ddp_device_ids(), **self._ddp_kwargs}

    def plain_values(self, state: dict[str, Any], filters: dict[str, Callable[[str, Any], bool]]) -> dict[str, Any]:
        """Return each entry of `state` as `fabric.save` would store it, for example a model as its `state_dict`."""
        return self._convert_stateful_objects_in_state(state, filters)


def write_counts(model: nn.Module) -> dict[str, int]:
    """Return each parameter's and buffer's version counter, which rises when the tensor is written in place."""
    return {name: tensor._version for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def calling_fabric(strategy: object) -> Any:
    """Return the Fabric that is calling `strategy`, or None. Only the call stack shows it: no strategy is told."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self") if frame.f_globals.get("__name__", "").endswith("fabric.fabric") else None
        if getattr(caller, "_strategy", None) is strategy:
            return caller
    return None


def adopt_classes(strategy: type, package: Any) -> None:
    """Make `lightning_fabric`, whose classes are copies of `lightning.fabric`'s, and the strategy accept each other."""
    package.strategies.DDPStrategy.register(strategy)
    package.strategies.launchers._MultiProcessingLauncher.register(_MultiProcessingLauncher)
    # The launcher checks for this class, to keep spawned ranks from sharing the memory of their models.
    CPUAccelerator.register(package.accelerators.CPUAccelerator)
