"""Makes Lightning's backward pass and gradient clipping cover the replica, through DDP or through the `Replica`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_diloco.comm.groups import gather_or_raise
from lightning_diloco.comm.world_defaults import hook_state_in_replica
from lightning_diloco.patches import Patch, overriding, replaced
from lightning_diloco.replica.ddp import DdpCoverage
from lightning_diloco.replica.replica import Replica
from lightning_diloco.trainer.checks import has_scaler
from lightning_diloco.trainer.compat.strategy import OpenDDPStrategy
from lightning_diloco.trainer.namespaces import overrides

if TYPE_CHECKING:
    from lightning.pytorch.plugins.precision import Precision
else:
    Precision = object


class _Precision(Precision):
    """Extends the Trainer's precision plugin, in a replica that averages its gradients without DDP."""

    gradients: "Backward"

    @override
    def backward(self, *args: Any, **kwargs: Any) -> None:
        # Averaging here lets `on_after_backward` see averaged gradients, as it does under DDP.
        super().backward(*args, **kwargs)
        self.gradients.average_gradients()

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self.gradients.replica.clip_by_norm(optimizer, clip_val)

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self.gradients.replica.clip_by_value(optimizer, clip_val)


class _Accumulation:
    """Tracks whether gradients are being accumulated.

    It is separate from `Backward`, because it is attached to the module, which users copy and pickle.
    """

    is_on = False

    def begin(self) -> AbstractContextManager[None]:
        return replaced(self, "is_on", True)


class Backward:
    def __init__(self, trainer: Trainer, replica: Replica, wrap_in_ddp: Callable[[], DistributedDataParallel]) -> None:
        self._trainer = trainer
        self.replica = replica
        self._wrap_in_ddp = wrap_in_ddp
        self._coverage: DdpCoverage | None = None
        self._accumulation = _Accumulation()
        module = trainer.lightning_module
        hooks = ("optimizer_step", "on_before_optimizer_step", "on_after_backward")
        sees_gradients = not module.automatic_optimization or any(overrides(module, hook) for hook in hooks)
        self._may_skip_steps = sees_gradients or has_scaler(trainer)

    @contextmanager
    def installed(self) -> Iterator[None]:
        replica = self.replica
        with ExitStack() as stack:
            if replica.averages_gradients:
                stack.enter_context(overriding(self._trainer.strategy, "precision_plugin", _Precision, gradients=self))
            if not replica.needs_ddp and not hasattr(replica.model, "no_sync"):
                stack.enter_context(Patch.MODULE_NO_SYNC.replace(replica.model, self._accumulation.begin))
            try:
                yield
            finally:
                self._coverage = None

    @contextmanager
    def comm_hook_in_replica(self, strategy: OpenDDPStrategy) -> Iterator[None]:
        """Keep the user's DDP comm hook inside the replica. Enter this before the DDP wrapper is built."""
        hook, state = strategy.comm_hook
        groups = self.replica.groups
        with ExitStack() as stack:

            def enter() -> None:
                scoped = stack.enter_context(hook_state_in_replica(state, groups))
                stack.enter_context(strategy.with_comm_hook_state(scoped))

            gather_or_raise(groups.world, enter)
            if hook is not None and not self.replica.needs_ddp:
                rank_zero_warn(
                    "`ddp_comm_hook` has no effect: it acts on DDP inside a replica, and this layout has none. "
                    "To send less between replicas, set `compression`."
                )
            yield

    def wrap(self) -> None:
        replica = self.replica
        if not replica.needs_ddp:
            return
        if self._coverage is not None:
            self._coverage.release()
        # Lightning builds the wrapper on a side stream, where DDP's broadcast could overtake a step's queued kernels.
        self._synchronize_device()
        wrapper = self._wrap_in_ddp()
        self._synchronize_device()
        self._coverage = DdpCoverage(wrapper, [item.parameter for item in replica.parameters], replica.groups.data)

    def start_batch(self, batch_index: int) -> None:
        if self._coverage is not None and self._coverage.is_outdated:
            self.wrap()
        module = self._trainer.lightning_module
        starts_afresh = module.automatic_optimization and not batch_index % self._trainer.accumulate_grad_batches
        # Lightning clears the last step's gradients only after `training_step`.
        # That is too late for a pipeline, which has computed the new gradients by then.
        if self.replica.runner is not None and starts_afresh:
            module.zero_grad()

    def accumulating(self) -> AbstractContextManager[None]:
        return self._accumulation.begin()

    def complete(self) -> None:
        if self._coverage is not None:
            self._coverage.average_uncovered()

    def average_gradients(self) -> None:
        self.replica.after_backward(self._accumulation.is_on, self._may_skip_steps)

    def _synchronize_device(self) -> None:
        if self.replica.device.type == "cuda":
            torch.cuda.synchronize(self.replica.device)
