"""The outer loop for programs that don't use a Trainer."""

import inspect
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.context import DEFAULT_TIMEOUT, check_timeout
from lightning_diloco.comm.tensors import ddp_ranks
from lightning_diloco.comm.topology import Topology
from lightning_diloco.comm.world import world
from lightning_diloco.engine import state
from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.engine.manual import ManualLoop
from lightning_diloco.mistakes import require_known_options
from lightning_diloco.replica.agreement import describe_model
from lightning_diloco.replica.placement import describe_parameters
from lightning_diloco.replica.scope import check_optimizers_in_replica, modules_in_replica
from lightning_diloco.startup import build_groups, build_loop
from lightning_diloco.store.data.noise import seed_for_site
from lightning_diloco.store.numbering import numbered
from lightning_diloco.store.options import StoreExchange, check_exchange


class OuterLoop:
    """DiLoCo for a plain PyTorch loop. Build it on every rank, after the process group is initialised.

    `optimizers` are the inner optimizers. Their state is reset when this replica diverges.
    `options` are the options of `DiLoCoStrategy` from `sync_every` to `tune`.
    If a replica has several ranks, average the gradients over `replica_context` before each inner step.

    With `exchange`, the whole job is one replica, and the constructor joins the run.
    `steps` then follows the run and can jump ahead, so compute the learning rate from it.
    Train until `steps` reaches the last step or `is_ending` is true.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizer | Sequence[Optimizer] = (),
        *,
        ranks_per_replica: int = 1,
        timeout: timedelta = DEFAULT_TIMEOUT,
        exchange: StoreExchange | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a `torch.nn.Module`, but is a {type(model).__name__}.")
        require_known_options(
            "OuterLoop", options, {*Settings.option_names(), *inspect.signature(OuterLoop).parameters}
        )
        check_exchange(exchange)
        inner = _inner_optimizers(optimizers)
        settings = Settings.from_options(**options)
        check_timeout(timeout)
        _, world_size = world()
        topology = Topology(world_size=world_size, ranks_per_replica=world_size if exchange else ranks_per_replica)
        groups = build_groups(topology, settings, timeout, "nccl", "settings and models", describe_model(model))
        if not ddp_ranks(model) <= set(groups.replica.ranks):
            raise ValueError(
                "This model is wrapped in a DistributedDataParallel that spans replicas, so every step would cross the "
                'slow link. Leave it unwrapped, or use `Fabric(strategy="diloco")` in place of an OuterLoop.'
            )
        check_optimizers_in_replica(inner, groups)
        with ExitStack() as stack:
            stack.enter_context(modules_in_replica(model, groups))
            parameters = describe_parameters(model, groups)
            store = exchange and stack.enter_context(numbered(exchange, groups))
            self._loop = build_loop(model, parameters, inner, groups, settings, store, FrontEnd())
            self._until_finish = stack.pop_all()
        self.replica = self._loop.transport.replica
        self.num_replicas = self._loop.transport.replicas
        self.replica_context = groups.replica
        self._has_own_noise = exchange is None
        self._manual_loop = ManualLoop(self._loop, on_uneven="Call `step` also where you skip the optimizer's.")

    @property
    def metrics(self) -> dict[str, float]:
        """The latest round's metrics, under the names that a Trainer logs."""
        return self._manual_loop.metrics

    @property
    def steps(self) -> int:
        return self._loop.steps

    @property
    def is_ending(self) -> bool:
        """Whether another site has ended the run. If so, call `finish`."""
        return self._loop.is_ending

    def step(self, loss: Tensor | float | None = None, *, samples: int = 1) -> bool:
        """Count an inner step, and return whether the global weights moved. Call it after each inner step.

        `samples` is the number of samples in the step. In a run of several sites, it weights this site's update.
        """
        self._manual_loop.require_local_weights("step")
        if not isinstance(loss, Tensor | Real | None):
            raise TypeError(f"`loss` must be a tensor, a number or None, but is {loss!r}.")
        # Not before the first step, so that what a script draws to set itself up is equal at all sites.
        if not self._has_own_noise:
            self._has_own_noise = True
            seed_for_site(self.replica, self.steps)
        self._loop.counters.add_samples(_sample_count(samples))
        if loss is not None:
            self._loop.counters.add_loss(loss if isinstance(loss, Tensor) else float(loss))
        return self._manual_loop.step()

    def finish(self) -> None:
        """Sync the last, partial round, and leave the global weights in the model."""
        self._manual_loop.finish()
        self._until_finish.close()

    def global_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the global weights, for evaluation."""
        return self._manual_loop.global_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's outer state and local weights. Call it on every rank, and store every rank's result."""
        if _is_called_by_fabric() and (self._loop.groups.world.size > 1 or self._loop.transport.is_site):
            raise RuntimeError(
                "`fabric.save` can't keep an OuterLoop: it writes only the first rank's state, and a site can't load "
                'a saved state at all. Use `Fabric(strategy="diloco")` instead of an OuterLoop, or `torch.save` its '
                "`state_dict()` on each rank."
            )
        return state.to_dict(self._loop)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from this rank's `state_dict()`. The layout must be the one that it was saved with."""
        self._loop.check_can_rewind()
        state.from_dict(self._loop, state_dict)


def _is_called_by_fabric() -> bool:
    """Return whether Fabric has called `state_dict`. Only the call stack shows this: `fabric.save` has no hook."""
    caller = inspect.stack(context=0)[2].frame.f_globals.get("__name__", "")
    return caller.startswith(("lightning.fabric.strategies.", "lightning_fabric.strategies."))


def _inner_optimizers(given: Any) -> list[Optimizer]:
    optimizers = given if isinstance(given, Iterable) else [given]
    # Fabric wraps optimizers. Hooks belong on the optimizer inside the wrapper, which makes the step.
    inner: list[Any] = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]
    if not all(isinstance(optimizer, Optimizer) for optimizer in inner):
        raise TypeError(f"`optimizers` must be an optimizer or a list of them, but is {given!r}.")
    return inner


def _sample_count(samples: Any) -> Any:
    """Check `samples`, and return it as a plain number, which a site can write into its records."""
    count = samples.item() if isinstance(samples, Tensor | np.generic) and math.prod(samples.shape) == 1 else samples
    if not isinstance(count, int | float) or not 0 <= count < math.inf:
        raise ValueError(f"`samples` must be a number of at least 0, but is {samples!r}.")
    return count
