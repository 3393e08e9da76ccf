"""The DiLoCo strategy for Fabric. It passes Fabric's calls on to a `FabricRun` and to `FabricCheckpoints`."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning.fabric.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.context import DEFAULT_TIMEOUT, Context, check_timeout
from lightning_diloco.comm.tensors import is_dtensor, parameters_of
from lightning_diloco.comm.topology import Topology
from lightning_diloco.comm.world_defaults import share_rng_state, start_rng_tracker
from lightning_diloco.fabric.checkpoints import FabricCheckpoints
from lightning_diloco.fabric.compat import OpenFabricStrategy, adopt_classes, calling_fabric
from lightning_diloco.fabric.run import FabricRun
from lightning_diloco.fabric.wrapper import ReplicaModule, unwrapped
from lightning_diloco.mistakes import require_known_options
from lightning_diloco.patches import Patch, overriding
from lightning_diloco.replica.ddp import ddp_option_names
from lightning_diloco.replica.layout import SHARDED, Layout
from lightning_diloco.replica.replica import Replica
from lightning_diloco.replica.ties import tied_attributes
from lightning_diloco.replica.zero1 import ZeRO1
from lightning_diloco.startup import connect_ranks
from lightning_diloco.store.numbering import numbered
from lightning_diloco.store.options import StoreExchange, check_exchange
from lightning_diloco.strategy_names import register_names

if TYPE_CHECKING:
    _CheckpointIO = TorchCheckpointIO
else:
    _CheckpointIO = object

T = TypeVar("T")
# The options of the Trainer's strategy that Fabric has no hooks for, each with the value that turns it off.
_TRAINER_ONLY = {
    "pipeline": None,
    **dict.fromkeys(["ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period"]),
}
# Arguments of DDP that users can't pass, because the strategy sets them itself.
_NOT_FOR_DDP = {"module", "process_group", "device_mesh", "device_ids", "kwargs"}


class _AlreadyRead(_CheckpointIO):
    """A CheckpointIO that returns `entries` without reading a file, so that Fabric loads them into a state."""

    entries: dict[str, Any]

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.entries


class DiLoCoFabricStrategy(OpenFabricStrategy):
    """Trains a Fabric loop with DiLoCo. `optimizer.step()` triggers the syncs, and `finish` makes the last sync.

    It takes the options of `DiLoCoStrategy`, except `pipeline`.
    It also takes the options of Fabric's `DDPStrategy`, which apply inside a replica.

    Args:
        parallelize_fn: Shards a model over a replica's `device_mesh` and returns it, as for `ModelParallelStrategy`.
        tensor_parallel_size: Size of that mesh's "tensor_parallel" dimension. "auto" is the devices of a node.
        data_parallel_size: The number of data ranks in all replicas together. It is only checked.
    """

    # These exist only in the ranks' processes.
    _run: FabricRun | None = None
    _checkpoints: FabricCheckpoints | None = None
    _mesh: DeviceMesh | None = None
    # Whether the loader that is being set up has `use_distributed_sampler`. Only then does Fabric ask for the shard.
    _injects_sampler = False

    def __init__(
        self,
        *,
        ranks_per_replica: int | Literal["auto"] = "auto",
        zero1: ZeRO1 | None = None,
        parallelize_fn: Callable[[nn.Module, DeviceMesh], nn.Module] | None = None,
        tensor_parallel_size: int | Literal["auto"] = 1,
        data_parallel_size: int | Literal["auto"] = "auto",
        exchange: StoreExchange | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        if refused := [name for name, unset in _TRAINER_ONLY.items() if options.pop(name, unset) != unset]:
            raise ValueError(f"`{refused[0]}` can't be used under Fabric. Use a Trainer with DiLoCoStrategy for it.")
        diloco_options = {name: options.pop(name) for name in Settings.option_names() & set(options)}
        self.settings = Settings.from_options(**diloco_options)
        known = Settings.option_names() | ddp_option_names(DiLoCoFabricStrategy, DDPStrategy) - _NOT_FOR_DDP
        require_known_options("DiLoCoFabricStrategy", options, known)
        check_exchange(exchange)
        site = (exchange.replica, exchange.replicas) if exchange else None
        self._layout = Layout(
            ranks_per_replica=ranks_per_replica,
            zero1=zero1,
            tensor_parallel_size=1 if tensor_parallel_size == "auto" else tensor_parallel_size,
            broadcast_buffers=options.get("broadcast_buffers") is not False,
            site=site,
        )
        if zero1 and (parallelize_fn or tensor_parallel_size != 1):
            raise ValueError("Under Fabric, `zero1` can't go on top of a sharded model. Shard it with FSDP2 instead.")
        self._parallelize_fn = parallelize_fn
        self._fills_node = tensor_parallel_size == "auto"
        self._data_parallel_size = data_parallel_size
        check_timeout(timeout)
        super().__init__(timeout=timeout, **options)
        self.exchange = exchange
        self.timeout = timeout

    # For users

    @property
    def replica(self) -> int:
        return self.layout.replica_of(self.global_rank, self._topology)[0]

    @property
    def num_replicas(self) -> int:
        return self.layout.replica_of(self.global_rank, self._topology)[1]

    @property
    def data_shard(self) -> tuple[int, int]:
        """The (index, count) by which an iterable dataset or a custom sampler must shard the data."""
        return self.layout.training_shard(self.global_rank, self._topology)

    @property
    def device_mesh(self) -> DeviceMesh:
        """This replica's ranks, along "data_parallel" and "tensor_parallel"."""
        return _launched(self._mesh)

    @property
    def replica_context(self) -> Context:
        """This replica's ranks. Pass its `group` to a collective to keep that collective off the slow link."""
        return _launched(self._run).groups.replica

    @property
    def steps(self) -> int:
        """The run's steps so far. With `exchange`, the count follows the other sites and can jump ahead."""
        return self._run.steps if self._run else 0

    @property
    def is_ending(self) -> bool:
        """Whether another site has ended the run. If so, call `finish`."""
        return bool(self._run and self._run.loop and self._run.loop.is_ending)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest round's metrics, ready for `fabric.log_dict`."""
        return self._run.manual_loop.metrics if self._run and self._run.manual_loop else {}

    def global_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the models hold the global weights. All ranks of a replica must enter it.

        Use it for evaluation.
        """
        return _launched(self._run).global_weights()

    def finish(self) -> None:
        """Sync the last, partial round, and leave the global weights in the models. Call it on every rank."""
        _launched(self._run).finish()

    # Setting up

    @property
    def layout(self) -> Layout:
        return replace(self._layout, tensor_parallel_size=self.num_processes) if self._fills_node else self._layout

    @property
    def _topology(self) -> Topology:
        return self.layout.topology(self.num_nodes, self.num_processes)

    @override
    def before_launch(self) -> None:
        """Refuse a layout that doesn't fit the devices now, or each rank would report it as it starts."""
        if not self.cluster_environment or not self.cluster_environment.creates_processes_externally:
            self.layout.topology(self.num_nodes, self.num_processes)

    @override
    def connect(self) -> None:
        if self._run is not None:
            return
        topology = self._topology
        if self._data_parallel_size not in ("auto", data_ranks := topology.data_shard(0)[1]):
            raise ValueError(
                f"`data_parallel_size` is {self._data_parallel_size}, but {data_ranks} ranks read data. Leave it out."
            )
        groups = connect_ranks(self, self.layout, topology, self.settings, self.timeout)
        self._mesh = groups.device_mesh(self.root_device.type)
        start_rng_tracker(self._mesh)
        share_rng_state(self._mesh, groups.tensor)
        store = self.exchange
        if store:
            reservation = ExitStack()
            store = reservation.enter_context(numbered(store, groups))
            weakref.finalize(self, reservation.close)
            self._layout = self._layout.with_number(store.number)
        self._run = FabricRun(self.layout, self.settings, store, groups, self.root_device)
        self._checkpoints = FabricCheckpoints(self, self._run)
        Patch.FABRIC_INPUT.set(self.precision, self._convert_input)
        Patch.FABRIC_FORWARD.set(self.precision, self._forward_context)
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            rank_zero_warn("DiLoCo writes checkpoints through fsspec itself, and ignores the CheckpointIO plugin.")
        if self.layout.zero1 and topology.data_size == 1:
            rank_zero_warn("ZeRO-1 has no effect, because each replica has one rank. Raise `ranks_per_replica`.")

    @override
    def setup_module(self, module: nn.Module) -> ReplicaModule:  # type: ignore[override]
        run = _launched(self._run)
        run.meet("`fabric.setup`")
        if fabric := calling_fabric(self):
            run.log_metrics = fabric.log_dict
        tied = tied_attributes(module) if self._parallelize_fn else []
        if self._parallelize_fn:
            module = self._parallelize_fn(module, self.device_mesh)
            if not isinstance(module, nn.Module):
                raise TypeError(f"`parallelize_fn` must return the model, but returned {type(module).__name__}.")
        replica = Replica(module, self.layout, run.groups, self.root_device)
        if replica.is_sharded and getattr(self.precision, "scaler", None):
            raise ValueError(f'`precision="16-mixed"` can\'t be used with {SHARDED}. Use "bf16-mixed".')
        wrapper = ReplicaModule(replica, tied, self.ddp_options)
        run.tracked.models.append(wrapper)
        run.update_tracked()
        return wrapper

    @override
    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], *rest: Any) -> Any:
        before = set(module.parameters())
        wrapper, *others = super().setup_module_and_optimizers(module, optimizers, *rest)
        replaced = before - set(wrapper.parameters())
        if any(replaced.intersection(parameters_of(optimizer)) for optimizer in optimizers):
            raise ValueError(
                "`parallelize_fn` has replaced the parameters that this optimizer steps. Call `fabric.setup(model)` "
                "first, then build the optimizer, and pass it to `fabric.setup_optimizers`."
            )
        return wrapper, *others

    @override
    def module_to_device(self, module: nn.Module) -> None:
        if self._parallelize_fn is None:  # otherwise the model may not fit one device until it is sharded
            super().module_to_device(module)

    @override
    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            if self._parallelize_fn is None:
                stack.enter_context(super().module_init_context(empty_init))
            else:
                stack.enter_context(torch.device("meta" if empty_init else "cpu"))
                stack.enter_context(self.precision.module_init_context())
            yield

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        run = _launched(self._run)
        if optimizer not in run.tracked.optimizers:
            run.tracked.optimizers.append(optimizer)
            run.update_tracked()
        return optimizer

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        self._injects_sampler = True
        index, count = self.data_shard
        return {"rank": index, "num_replicas": count}

    @override
    def process_dataloader(self, dataloader: DataLoader) -> DataLoader:
        # Each pass over a loader draws a seed for its workers, so a resume within an epoch makes one extra draw.
        # Give the loader its own generator, so that this draw doesn't shift the global generator.
        run = _launched(self._run)
        if dataloader.generator is None:
            generators = _launched(self._checkpoints).loader_generators
            seed = (torch.initial_seed() + len(generators) + 1) % 2**64
            generators.append(torch.Generator().manual_seed(seed))
            Patch.LOADER_GENERATOR.set(dataloader, generators[-1])
        injects_sampler = self._injects_sampler
        self._injects_sampler = False
        return run.site.share(dataloader, injects_sampler) if run.site else dataloader

    # Steps

    @torch.compiler.disable
    def _convert_input(self, data: Any) -> Any:
        if self._run:
            self._run.before_forward(data)
        return type(self.precision).convert_input(self.precision, data)

    @torch.compiler.disable
    def _forward_context(self) -> AbstractContextManager[object]:
        stock = type(self.precision).forward_context(self.precision)
        if self._run is None or torch.is_grad_enabled():
            return stock
        return _both(self._run.around_forward(), stock)

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        run = _launched(self._run)
        run.before_backward(tensor)
        super().backward(tensor, module, *args, **kwargs)
        run.after_backward()

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float | int,
        norm_type: float | int = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        run = _launched(self._run)
        run.complete_gradients(optimizer)
        if not run.is_model_parallel:
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        if norm_type != 2:
            raise ValueError(f"A sharded model's gradients can be clipped only with `norm_type=2`, not {norm_type}.")
        norm = run.replica.clip_by_norm(optimizer, max_norm)
        assert norm is not None
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError("The gradients' norm is not finite. To clip anyway, pass `error_if_nonfinite=False`.")
        return norm

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float | int) -> None:
        run = _launched(self._run)
        run.complete_gradients(optimizer)
        if run.is_model_parallel:
            run.replica.clip_by_value(optimizer, clip_val)
        else:
            super().clip_gradients_value(module, optimizer, clip_val)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        """Step the optimizer and count the step.

        A step that the GradScaler skips counts too, so the replicas stay at the same step when one of them overflows.
        """
        with _launched(self._run).stepping(optimizer):
            return super().optimizer_step(optimizer, **kwargs)

    # Collectives, which cover all ranks as under DDP

    def _meet(self, occasion: str, group: Any = None) -> None:
        if self._run and group in (None, torch.distributed.group.WORLD):
            self._run.meet(occasion)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet("a barrier")

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        self._meet("a broadcast")
        return self._run.groups.world.broadcast_object(obj, src) if self._run else obj

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        self._meet("an all-reduce", group)
        return super().all_reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._meet("an all-gather", group)
        return super().all_gather(tensor, group, sync_grads)

    # Checkpoints

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        if _is_sharded(module):
            return get_model_state_dict(
                unwrapped(module), options=StateDictOptions(full_state_dict=True, cpu_offload=True)
            )
        return super().get_module_state_dict(unwrapped(module))

    @override
    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        if _is_sharded(module):
            set_model_state_dict(
                unwrapped(module), dict(state_dict), options=StateDictOptions(full_state_dict=True, strict=strict)
            )
        else:
            super().load_module_state_dict(unwrapped(module), state_dict, strict)

    @override
    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        _launched(self._checkpoints).save(os.fspath(path), state, storage_options, filter or {})

    @override
    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        load = partial(super().load_checkpoint, path, strict=strict, weights_only=weights_only)

        def apply(entries: dict[str, Any], target: Any) -> dict[str, Any]:
            with overriding(self, "checkpoint_io", _AlreadyRead, entries=entries):
                return load(target)

        if self._checkpoints is None:
            return load(state)
        read = self._checkpoints.load_raw if isinstance(state, nn.Module | Optimizer) else self._checkpoints.load
        return read(os.fspath(path), state, weights_only is False, apply)

    # Copying and pickling. Users do both to Fabric's model wrapper, which holds this strategy.

    def __deepcopy__(self, _: object) -> "DiLoCoFabricStrategy":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_run", "_checkpoints", "_mesh")}


def _launched(part: T | None) -> T:
    if part is None:
        raise RuntimeError("The ranks are not connected yet. Call `fabric.launch()` first.")
    return part


def _is_sharded(module: nn.Module) -> bool:
    return any(map(is_dtensor, module.parameters()))


@contextmanager
def _both(outer: AbstractContextManager[object], inner: AbstractContextManager[object]) -> Iterator[None]:
    with outer, inner:
        yield


def register_with(package: Any) -> None:
    """Make the strategy and its names work under `lightning_fabric`."""
    adopt_classes(DiLoCoFabricStrategy, package)
    register_names(package.strategies.STRATEGY_REGISTRY, DiLoCoFabricStrategy)


register_names(STRATEGY_REGISTRY, DiLoCoFabricStrategy)
