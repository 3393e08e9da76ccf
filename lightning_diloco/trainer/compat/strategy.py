"""Access to the private parts of DDPStrategy, its launchers, and the Trainer's checkpoint connector."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from typing_extensions import override

from lightning_diloco.patches import Patch, overriding, replaced, with_overrides
from lightning_diloco.trainer.namespaces import AnyDDPStrategy, in_both_namespaces

if TYPE_CHECKING:
    from lightning.pytorch.strategies.launchers.launcher import _Launcher
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
else:
    _CheckpointConnector = _Launcher = object


class OpenDDPStrategy(AnyDDPStrategy):
    """A DDPStrategy with four more hooks, and with public names for its private parts."""

    def before_launch(self) -> None:
        """Check the set-up in the user's own process, before Lightning starts any other rank."""
        raise NotImplementedError

    def around_entry_point(self, trainer: Trainer) -> AbstractContextManager[object]:
        """Return the context that each rank enters for the whole of `fit`, `validate`, `test` or `predict`."""
        raise NotImplementedError

    def around_spawning(self, forward_signal: Callable[[int], None]) -> AbstractContextManager[object]:
        """Return the context that the parent process is in while its spawned or forked ranks run."""
        raise NotImplementedError

    def open_checkpoint(self, path: str | None, weights_only: bool | None) -> str | None:
        """Find and read the checkpoint that `ckpt_path` refers to. Return its URL, or None if there is none."""
        raise NotImplementedError

    @property
    @override
    def launcher(self) -> Any:
        return self._launcher and with_overrides(self._launcher, Launcher)

    def run_entry_point(self, trainer: Trainer, function: Callable, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(self.around_entry_point(trainer))
            stack.enter_context(overriding(trainer, "_checkpoint_connector", CheckpointConnector, strategy=self))
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                stack.enter_context(Patch.INFERENCE_MODE.replace(loop, False))
            return function(*args, **kwargs)

    @property
    def spawns(self) -> bool:
        return isinstance(self._launcher, in_both_namespaces(_MultiProcessingLauncher))

    @property
    def ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

    @property
    def syncs_batchnorm(self) -> bool:
        return self._layer_sync is not None

    def convert_batchnorm(self, module: LightningModule) -> None:
        assert self._layer_sync is not None
        self._layer_sync.apply(module)

    def forget_static_graph(self) -> None:
        """Make `post_backward` treat the next backward pass as a new DDP wrapper's first."""
        self._pl_static_graph_delay_done = False

    @property
    def comm_hook(self) -> tuple[Callable | None, object]:
        """DDP's communication hook and its state. Lightning registers them on CUDA only."""
        return self._ddp_comm_hook, self._ddp_comm_state

    def with_comm_hook_state(self, state: object) -> AbstractContextManager[None]:
        return replaced(self, "_ddp_comm_state", state)

    def optimizers_to_device(self) -> None:
        """Move the optimizers' state to the device. The end of an earlier `fit` may have moved it to the host."""
        _optimizers_to_device(self.optimizers, self.root_device)


class Launcher(_Launcher):
    @override
    def launch(self, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        strategy: OpenDDPStrategy = trainer.strategy
        strategy.before_launch()
        entry_point = partial(strategy.run_entry_point, trainer, function)
        with strategy.around_spawning(self.kill) if strategy.spawns else nullcontext():
            return super().launch(entry_point, *args, trainer=trainer, **kwargs)  # type: ignore[safe-super]


class CheckpointConnector(_CheckpointConnector):
    """Lets the strategy find the checkpoint to load.

    Lightning would look for "last" on each rank separately and by modification time, and would find nothing on S3.
    """

    strategy: OpenDDPStrategy

    @override
    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        if ckpt_path == "last":
            return "last"
        return super()._parse_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)

    @override
    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        path = checkpoint_path and os.fspath(checkpoint_path)
        super().resume_start(self.strategy.open_checkpoint(path, weights_only))


def set_device_mesh(module: LightningModule, mesh: Any) -> None:
    """Set `LightningModule.device_mesh`, which has no public setter."""
    module._device_mesh = mesh
