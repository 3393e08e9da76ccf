"""The half of the strategy that makes one replica out of its ranks."""

import inspect
import os
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_diloco.comm.context import DEFAULT_TIMEOUT, Context, join_world
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.placement import Placed, Tie, place_parameters
from lightning_diloco.comm.topology import Topology, check_count
from lightning_diloco.outer.agreement import describe_model, require_same
from lightning_diloco.trainer import internals


class ReplicaStrategy(internals.StrategyBase):
    """Lays the ranks out, and keeps every collective of a training step inside the replica."""

    def __init__(
        self,
        *,
        ranks_per_replica: int | Literal["auto"] = "auto",
        outer_backend: str = "gloo",
        timeout: timedelta = DEFAULT_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        if ranks_per_replica != "auto":
            check_count("ranks_per_replica", ranks_per_replica)
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ValueError(f"`timeout` must be a positive `datetime.timedelta`, but is {timeout!r}.")
        # A replica of one rank builds no DDP wrapper, which is what would otherwise notice a typo.
        known = {name for cls in (DDPStrategy, DistributedDataParallel) for name in inspect.signature(cls).parameters}
        if unknown := sorted(kwargs.keys() - known):
            raise TypeError(f"DiLoCoStrategy has no option {', '.join(unknown)}. Check the spelling.")
        super().__init__(timeout=timeout, **kwargs)
        self.timeout = timeout
        self._ranks_per_replica, self._outer_backend = ranks_per_replica, outer_backend
        self._groups: Groups | None = None
        self._ddp_parameters: list[bool] = []
        # This rank's parameters, and those of the whole model that pipeline stages share.
        self.placed: list[Placed] = []
        self.ties: list[Tie] = []
        # True from an epoch's first training batch to its end.
        self.in_epoch = False

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def groups(self) -> Groups:
        if self._groups is None:
            raise RuntimeError("The ranks are not connected yet. Use this from `setup` or a later hook.")
        return self._groups

    @property
    def job_is_one_replica(self) -> bool:
        """Whether the other replicas are separate jobs."""
        return False

    @property
    def topology(self) -> Topology:
        size = self._ranks_per_replica
        if size == "auto":
            size = self.world_size if self.job_is_one_replica else self.num_processes if self.num_nodes > 1 else 1
        return Topology(world_size=self.world_size, ranks_per_replica=size)

    @property
    def is_sharded(self) -> bool:
        """Whether no single rank holds the whole model. The same on every rank, once `setup` has built it."""
        return False

    def describe_settings(self) -> dict[str, Any]:
        """What all ranks must agree on before they build their groups."""
        return {"ranks_per_replica": self._ranks_per_replica, "outer_backend": self._outer_backend}

    def prepare_weights(self, trainer: Trainer) -> None:
        """Called when the parameters have their final place and dtype, before wrappers and optimizers exist."""

    @override
    def setup_distributed(self) -> None:
        on_cuda = self.root_device.type == "cuda"
        if self._outer_backend == "nccl" and not on_cuda:
            raise ValueError('`outer_backend="nccl"` needs CUDA devices. Use "gloo", or `accelerator="gpu"`.')
        assert self.cluster_environment is not None
        self.set_world_ranks()
        if self._groups is None:
            os.environ["MASTER_ADDR"] = self.cluster_environment.main_address
            os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
            join_world(self.global_rank, self.world_size, self.timeout, self._outer_backend)
            require_same("settings", self.describe_settings(), Context(timeout=self.timeout, cuda_backend="gloo"))
            inner = (self.process_group_backend or "nccl") if on_cuda else "gloo"
            self._groups = Groups(
                self.topology, timeout=self.timeout, inner_backend=inner, outer_backend=self._outer_backend
            )
        super().setup_distributed()

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting and self.syncs_batchnorm:
            self._sync_batchnorm()
        self.precision_plugin.convert_module(self.module)
        self.model_to_device()
        require_same("models", describe_model(self.module), self.groups.world, self.groups.position.stage)
        self.placed = place_parameters(self.module, self.groups, self.ties)
        self.prepare_weights(trainer)
        if fitting:
            self.configure_ddp()
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _sync_batchnorm(self) -> None:
        if self.groups.data.size == 1:
            rank_zero_warn(
                "`sync_batchnorm` has no effect: statistics are shared within a replica, and each has one data rank. "
                "Raise `ranks_per_replica` to share them."
            )
        else:
            nn.SyncBatchNorm.convert_sync_batchnorm(self.module, self.groups.data.group)

    @override
    def configure_ddp(self) -> None:
        if self.groups.data.size == 1:
            return
        if isinstance(self.model, DistributedDataParallel):
            self.model._remove_autograd_hooks()
        self.model = self.module
        self.ddp_options["process_group"] = self.groups.data.group
        self._ddp_parameters = [item.parameter.requires_grad for item in self.placed]
        super().configure_ddp()
        self._settle_ddp_buckets()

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

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        # Past the DDP wrapper, which would skip its next buffer broadcast and so let validation change training.
        with self.precision_plugin.val_step_context():
            return self.module.validation_step(*args, **kwargs)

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
