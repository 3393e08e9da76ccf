"""The part of the strategy that keeps a replica's data ranks together: DDP, and reductions for logging."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.placement import Placed
from lightning_diloco.trainer import internals


class DataRanksStrategy(internals.StrategyBase):
    """Scopes DDPStrategy's collectives to the replica."""

    _groups: Groups | None = None
    # This rank's parameters.
    placed: list[Placed]
    # True from an epoch's first training batch to its end.
    in_epoch = False

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def groups(self) -> Groups:
        if self._groups is None:
            raise RuntimeError("The ranks are not connected yet. Use this from `setup` or a later hook.")
        return self._groups

    @override
    def configure_ddp(self) -> None:
        if self.groups.data.size == 1:
            return
        if isinstance(self.model, DistributedDataParallel):
            self.model._remove_autograd_hooks()
        self.model = self.module
        self.ddp_options["process_group"] = self.groups.data.group
        self._ddp_parameters: list[bool] = [item.parameter.requires_grad for item in self.placed]
        # Lightning builds the wrapper on a side stream, and its broadcast could overtake a step's queued kernels.
        self._drain_device()
        super().configure_ddp()
        self._drain_device()
        self._settle_ddp_buckets()

    def _drain_device(self) -> None:
        if self.root_device.type == "cuda":
            torch.cuda.synchronize(self.root_device)

    def _settle_ddp_buckets(self) -> None:
        """DDP regroups its buckets after its first backward pass, so a dummy one goes first.

        From three ranks on, the grouping decides how sums are rounded. A resumed run's first step would differ.
        """
        ddp = self.model
        assert isinstance(ddp, DistributedDataParallel)
        if self.groups.data.size > 2 and not ddp.find_unused_parameters and not ddp.static_graph:
            parameters = [item.parameter for item in self.placed if item.parameter.requires_grad]
            gradients = [parameter.grad for parameter in parameters]
            self.module.zero_grad()
            with internals.replaced(self.module, "forward", lambda _: sum(p.sum() for p in parameters) * 0):
                ddp(None).backward()
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # DDP only ever averages the parameters that were trainable when it was built.
        if self.model is not self.module and self._ddp_parameters != [p.parameter.requires_grad for p in self.placed]:
            self.configure_ddp()

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        if self.model is not self.module:
            unseen = [p.parameter for p, seen in zip(self.placed, self._ddp_parameters, strict=True) if not seen]
            # Those that the training step itself has unfrozen.
            if unfrozen := [parameter for parameter in unseen if parameter.requires_grad]:
                self.groups.data.all_reduce_gradients(nn.ParameterList(unfrozen)).wait()

    def _data_ranks(self) -> Context:
        """One rank for each shard of the data: of this replica while it trains, and of all replicas otherwise."""
        return self.groups.data if self.in_epoch and self.module.trainer.training else self.groups.all_data

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group is not None or self._groups is None or not isinstance(tensor, Tensor):
            return super().reduce(tensor, group, reduce_op)
        context = self._data_ranks()
        op: Any = str(reduce_op or "sum").rpartition(".")[2].lower()
        if op not in ("mean", "avg", "sum", "max", "min"):
            return super().reduce(tensor, context.group, reduce_op)
        context.all_reduce(tensor, "sum" if op in ("mean", "avg") else op).wait()
        return tensor.copy_(tensor / context.size) if op in ("mean", "avg") and context.size > 1 else tensor

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        # `LightningModule.all_gather` names the world when its caller named no group.
        if self._groups is not None and group in (None, torch.distributed.group.WORLD):
            group = self._data_ranks().group
        return super().all_gather(tensor, group, sync_grads)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_groups": None, "placed": []}
