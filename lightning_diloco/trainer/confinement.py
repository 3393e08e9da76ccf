"""Keeps a fit's steps inside the replica, and warns of what leaves it all the same."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_diloco.comm.groups import run_or_raise
from lightning_diloco.comm.world_defaults import hook_state_in_replica
from lightning_diloco.comm.world_traffic import WorldTraffic
from lightning_diloco.outer.loop import Loop
from lightning_diloco.patching import wrapped
from lightning_diloco.replica.replica import Replica
from lightning_diloco.replica.scope import modules_in_replica
from lightning_diloco.trainer.compat.ddp_strategy import OpenDDPStrategy


def comm_hook_in_replica(strategy: OpenDDPStrategy, replica: Replica) -> AbstractContextManager[None]:
    """Enter before the DDP wrapper is built."""
    (hook, state), groups = strategy.comm_hook, replica.groups
    state = run_or_raise(groups.world, partial(hook_state_in_replica, state, groups))
    if hook is not None and not replica.needs_ddp:
        rank_zero_warn(
            "`ddp_comm_hook` has no effect: it acts on DDP inside a replica, and this layout has none. "
            "To send less between replicas, set `compression`."
        )
    return strategy.with_comm_hook_state(state)


@contextmanager
def steps_in_replica(trainer: Trainer, replica: Replica, loop: Loop) -> Iterator[None]:
    """Validation and an epoch's end lie outside of a batch, and may use the world."""
    groups, epoch = replica.groups, trainer.fit_loop.epoch_loop
    default_group = WorldTraffic(groups, patience=1)
    # The strategy's `barrier` and `broadcast`, which `trainer.log_dir` calls. A save does too, now and then.
    own_group = WorldTraffic(groups, patience=3, group=groups.world.group)

    @contextmanager
    def watched(traffic: WorldTraffic, steps_ahead: int) -> Iterator[None]:
        traffic.start_step()
        yield
        if not trainer.is_last_batch and not loop.finished:
            traffic.end_step(loop.steps + steps_ahead, loop.settings.sync_every)

    optimization = (
        epoch.automatic_optimization if trainer.lightning_module.automatic_optimization else epoch.manual_optimization
    )
    with (
        modules_in_replica(replica.model, groups),
        wrapped(epoch, "advance", partial(watched, default_group, 0)),
        wrapped(optimization, "run", partial(watched, own_group, 1)),
        wrapped(trainer, "save_checkpoint", default_group.allowed),
    ):
        yield
