"""The wrapper that `fabric.setup` puts around a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_diloco.comm.groups import gather_or_raise
from lightning_diloco.comm.tensors import fsdp_modules, is_wrapper, reshard
from lightning_diloco.patches import replaced
from lightning_diloco.replica.ddp import DdpCoverage
from lightning_diloco.replica.placement import align, shared_buffers
from lightning_diloco.replica.replica import Replica
from lightning_diloco.replica.scope import modules_in_replica
from lightning_diloco.replica.ties import TensorAttribute

# These attributes are left out of a copy, for example an EMA's, so the copy behaves like a plain model.
_PER_PROCESS = ("_ddp", "_coverage", "_scope", "_data")


class ReplicaModule(nn.Module):
    """Gives all ranks the first rank's weights, and averages gradients inside the replica. Every rank must build it.

    The model is wrapped even if the replica has only one rank.
    Without a wrapper, Fabric would not apply its precision to marked methods such as `training_step`.
    """

    _ddp: DistributedDataParallel | None = None
    _coverage: DdpCoverage | None = None
    is_accumulating = False

    def __init__(self, replica: Replica, tied: list[list[TensorAttribute]], ddp_options: dict[str, Any]) -> None:
        """`tied` lists the parameters that were tied before the model was sharded."""
        super().__init__()
        groups = replica.groups
        self.module = module = replica.model
        gather_or_raise(groups.world, lambda: _check_unwrapped(module))
        # The gradients of a sharded model are averaged after the backward pass, and not by DDP.
        self._is_sharded = replica.is_sharded or groups.tensor.size > 1
        if self._is_sharded:
            replica.cut(tied, step_methods=())
            module.to(replica.device)
        replica.describe()
        align(replica.parameters, list(shared_buffers(module, replica.layout.broadcast_buffers).values()), groups)
        self._scope = ExitStack()
        self._scope.enter_context(modules_in_replica(module, groups))
        parameters = [item.parameter for item in replica.parameters]
        self._data = groups.data
        if not self._is_sharded and groups.data.size > 1 and any(parameter.requires_grad for parameter in parameters):
            ddp = DistributedDataParallel(module, process_group=groups.data.group, **ddp_options)
            # Setting `self._ddp` would register a submodule, and every tensor would be listed twice.
            vars(self).update(_ddp=ddp, _coverage=DdpCoverage(ddp, parameters, groups.data))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return (self.module if self._ddp is None else self._ddp)(*args, **kwargs)
        # Evaluation bypasses DDP. Otherwise DDP would skip its next buffer broadcast, which would change training.
        output = self.module(*args, **kwargs)
        if self._is_sharded:
            reshard(self.module)
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(self, "is_accumulating", True))
            if self._ddp is not None:
                stack.enter_context(self._ddp.no_sync())
            if self._is_sharded:
                for module in fsdp_modules(self.module):
                    module.set_requires_gradient_sync(False, recurse=False)
                    stack.callback(module.set_requires_gradient_sync, True, recurse=False)
            yield

    def complete_gradients(self) -> None:
        """Average the gradients that DDP misses, which are those of parameters unfrozen after `fabric.setup`."""
        if self._coverage is not None:
            self._coverage.average_uncovered()
        elif (
            not self._is_sharded
            and self._data.size > 1
            and any(parameter.requires_grad for parameter in self.parameters())
        ):
            self._data.all_reduce_gradients(self).wait()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _PER_PROCESS}


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, ReplicaModule) else module


def _check_unwrapped(module: nn.Module) -> None:
    if any(map(is_wrapper, module.modules())):
        raise ValueError(
            "Under Fabric, DiLoCo needs a plain model, and this one is wrapped in DDP or FSDP1. Pass the plain model "
            "to `fabric.setup`. To shard it, give DiLoCoFabricStrategy a `parallelize_fn`."
        )
