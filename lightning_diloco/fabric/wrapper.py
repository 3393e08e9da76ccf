"""The wrapper that `fabric.setup` puts around a model."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.tensors import is_dtensor, is_wrapper
from lightning_diloco.replica.agreement import describe_model, require_same
from lightning_diloco.replica.ddp import DdpCoverage
from lightning_diloco.replica.placement import align, describe_parameters, persistent_buffers
from lightning_diloco.replica.scope import modules_in_replica

# These attributes are left out of a copy, for example an EMA's, so the copy behaves like a plain model.
_PER_PROCESS = ("_ddp", "_coverage", "_scope", "_data")


class ReplicaModule(nn.Module):
    """Gives all ranks the first rank's weights, and averages gradients inside the replica. Every rank must build it.

    The model is wrapped even if the replica has only one rank.
    Without a wrapper, Fabric would not apply its precision to marked methods such as `training_step`.
    """

    _ddp: DistributedDataParallel | None = None
    _coverage: DdpCoverage | None = None

    def __init__(self, module: nn.Module, groups: Groups, ddp_options: dict[str, Any]) -> None:
        super().__init__()
        self.module = module
        gather_or_raise(groups.world, lambda: _check_plain_model(module))
        require_same("models", describe_model(module), groups.world)
        align(describe_parameters(module, groups), list(persistent_buffers(module).values()), groups)
        self._scope = ExitStack()
        self._scope.enter_context(modules_in_replica(module, groups))
        parameters = list(module.parameters())
        self._data = groups.data
        if groups.data.size > 1 and any(parameter.requires_grad for parameter in parameters):
            ddp = DistributedDataParallel(module, process_group=groups.data.group, **ddp_options)
            # Setting `self._ddp` would register a submodule, and every tensor would be listed twice.
            vars(self).update(_ddp=ddp, _coverage=DdpCoverage(ddp, parameters, groups.data))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Evaluation bypasses DDP. Otherwise DDP would skip its next buffer broadcast, which would change training.
        if self._ddp is None or not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        return self._ddp(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext() if self._ddp is None else self._ddp.no_sync()

    def complete_gradients(self) -> None:
        """Average the gradients that DDP misses, which are those of parameters unfrozen after `fabric.setup`."""
        if self._coverage is not None:
            self._coverage.average_uncovered()
        elif self._data.size > 1 and any(parameter.requires_grad for parameter in self.parameters()):
            self._data.all_reduce_gradients(self).wait()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _PER_PROCESS}


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, ReplicaModule) else module


def _check_plain_model(module: nn.Module) -> None:
    if any(map(is_wrapper, module.modules())) or any(map(is_dtensor, module.parameters())):
        raise ValueError(
            "Under Fabric, DiLoCo needs a plain model, and this one is wrapped in DDP or sharded by FSDP or tensor "
            "parallelism. Pass the plain model to `fabric.setup`, or shard it under a Trainer with DiLoCoStrategy."
        )
    describe_model(module)
