"""Starts, drives and ends the outer loop from what a Fabric loop does anyway."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from multiprocessing.util import Finalize
from typing import Any

import torch
from lightning.fabric.utilities import rank_zero_info, rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.checksums import checksum
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.tensors import parameters_of
from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.manual import ManualLoop
from lightning_diloco.engine.meetings import Flag, Header, OutOfStepError, agreed_flags, meet
from lightning_diloco.engine.optimizer_checks import check_optimizers
from lightning_diloco.fabric import bypass
from lightning_diloco.fabric.compat import write_counts
from lightning_diloco.fabric.tracking import StepCount, TrackedObjects
from lightning_diloco.patches import replaced
from lightning_diloco.replica.layout import Layout
from lightning_diloco.replica.replica import Replica
from lightning_diloco.startup import build_loop
from lightning_diloco.store.options import StoreExchange


class FabricRun:
    """Fabric never says that setting up is over, so the loop starts at the first forward pass that could train."""

    def __init__(
        self, layout: Layout, settings: Settings, store: StoreExchange | None, groups: Groups, device: torch.device
    ) -> None:
        self.layout, self.settings, self.store, self.groups, self.device = layout, settings, store, groups, device
        self.tracked = TrackedObjects()
        self.manual_loop: ManualLoop | None = None
        self.replica: Replica
        # Puts a checkpoint into the loop before it joins, and the step that this will lead to.
        self._restore: Callable[[Loop], None] | None = None
        self._restored_steps = 0
        self._models: list[nn.Module] = []
        # The loop holds this list, and so sees later optimizers.
        self._inner: list[Optimizer] = []
        self._count, self._samples = StepCount(), 0
        # Since the last forward pass. Their gradients are used up.
        self._have_stepped: set[Optimizer] = set()
        self._at_exit: Finalize | None = None
        self._is_stepping = False

    @property
    def loop(self) -> Loop | None:
        return self.manual_loop.loop if self.manual_loop else None

    @property
    def steps(self) -> int:
        return self.loop.steps + self._count.uncounted if self.loop else self._restored_steps

    def meet(self, occasion: str, flags: Flag = Flag.NONE) -> Flag:
        """Before a collective of the world, so that a rank which is elsewhere gets an error and not a hang."""
        meet_in_replica(occasion, self.groups.replica)
        own, loop = Header(occasion, 0), self.loop
        with explaining_mismatch():
            return agreed_flags(loop.meet(occasion, flags=flags) if loop else meet(own, self.groups))

    def admit(self) -> None:
        """Call when the members have changed."""
        bypass.start_checking(self, FabricRun._refuse_bypass)
        if (loop := self.loop) is None:
            return
        if self.tracked.trained == self._models:
            later = [optimizer for optimizer in self.tracked.inner if optimizer not in self._inner]
            check_optimizers(later, self.replica.model)
            self.replica.adopt_optimizers(later)
            self._inner += later
            return
        if loop.finished:
            self.tracked.retire(self._inner)
        elif loop.counters.steps_trained or self._count.uncounted:
            raise RuntimeError(
                "A model got its optimizer after training had begun, and can't join the syncs. Set up all models and "
                "optimizers before the first step or `fabric.load`, or call `fabric.strategy.finish()` first."
            )
        self._drop_loop()

    def _drop_loop(self) -> None:
        if self.loop:
            self.loop.close()
        self._forget_exit()
        self.manual_loop, self._count = None, StepCount()

    def start(self) -> None:
        """Unless the loop runs, or nothing is set up to train. Collective."""
        if self.manual_loop or not (models := self.tracked.trained):
            return
        self.meet("its first training step")
        self._models, self._inner = models, self.tracked.inner
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        self.replica = replica = Replica(model, self.layout, self.groups, self.device)
        replica.describe()
        gather_or_raise(self.groups.world, lambda: replica.adopt_optimizers(self._inner))
        parts = model, replica.parameters, self._inner, self.groups
        loop = build_loop(*parts, self.settings, self.store, FrontEnd(gives_all_optimizers=True))
        restore, self._restore, self._restored_steps = self._restore, None, 0
        if restore:
            restore(loop)
        self.manual_loop = ManualLoop(loop, ON_UNEVEN)
        self._watch(loop)
        if loop.transport.is_site and any("initial_lr" in each.param_groups[0] for each in self._inner):
            rank_zero_warn(
                "A site that joins late or lags jumps to the run's step, and a scheduler that you step yourself won't "
                "jump with it. Compute the learning rate from `fabric.strategy.steps` instead."
            )
        options = loop.settings.describe()
        rank_zero_info(f"DiLoCo: {loop.describe_replicas()}, {options}")

    def check_can_resume(self) -> None:
        """Call before a checkpoint overwrites the weights."""
        if self.manual_loop:
            self.manual_loop.require_local_weights("fabric.load")
            self.manual_loop.loop.check_can_rewind()
            self.manual_loop.loop.settle()

    def resume(self, restore: Callable[[Loop], None], steps: int) -> None:
        """Have the next start continue a saved loop."""
        self._drop_loop()
        self._restore, self._restored_steps = restore, steps

    def before_forward(self, inputs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self.start()
        if self._have_stepped:
            meet_in_replica("a forward pass with gradients", self.groups.replica)
        self._have_stepped.clear()
        if self.store:
            sizes: list[int] = []
            apply_to_collection(inputs, Tensor, lambda tensor: sizes.extend(tensor.shape[:1]), allow_frozen=True)
            self._samples += sizes[0] if sizes else 1

    def complete_gradients(self, optimizer: Any) -> None:
        for model in self.tracked.stepped_by(optimizer) if self.groups.data.size > 1 else ():
            model.complete_gradients()

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        self._before_step(optimizer)
        with replaced(self, "_is_stepping", True):
            yield
        self._after_step(optimizer)

    def _refuse_bypass(self, optimizer: Optimizer) -> None:
        """Sees the steps of all optimizers in the process."""
        if not self._is_stepping and not (self.loop and self.loop.finished) and self.tracked.stepped_by(optimizer):
            raise RuntimeError(
                f"`{type(optimizer).__name__}.step()` was called past Fabric, so the replicas would never sync. Step "
                "the optimizer that `fabric.setup(model, optimizer)` or `fabric.setup_optimizers(optimizer)` returns."
            )

    def _before_step(self, optimizer: Any) -> None:
        if self.tracked.has_changed(optimizer):
            self.admit()
        if self.loop and self.loop.finished and optimizer in self._inner:
            self._go_on(self.loop)
        self.start()
        if self.manual_loop and optimizer in self._inner:
            self.manual_loop.require_local_weights("optimizer.step")
            self.complete_gradients(optimizer)
            self.manual_loop.loop.weights.note_trainable()

    def _go_on(self, loop: Loop) -> None:
        """After `finish`. Weights that have been replaced since begin a new run."""
        if self.store:
            raise RuntimeError("`finish()` has ended the run for all sites. To train on, start one at a new URL.")
        is_written = any(segment.moved() for segment in loop.weights.segments)
        if self.meet("a step after `finish`", Flag.WEIGHTS_WRITTEN if is_written else Flag.NONE):
            self._drop_loop()
        else:
            loop.continue_from(loop.steps, loop.synced_at, ())
            self._watch(loop)

    def _after_step(self, optimizer: Any) -> None:
        if self.manual_loop is None or optimizer not in self._inner:
            return
        loop = self.manual_loop.loop
        self._have_stepped.add(optimizer)
        if loop.is_ending and not self._count.uncounted:
            rank_zero_warn(
                "Another site has ended the run, so these steps are lost. Leave the loop when "
                "`fabric.strategy.is_ending`, and call `fabric.strategy.finish()`."
            )
        number = self._inner.index(optimizer)
        self._step(self.manual_loop, self._count.add(number, len(self._inner), patience=loop.settings.sync_every))

    def _step(self, manual_loop: ManualLoop, steps: int) -> None:
        if steps:
            manual_loop.loop.counters.add_samples(self._samples or 1)
            self._samples = 0
            with explaining_mismatch():
                manual_loop.step(steps)

    def finish(self) -> None:
        self.start()
        if self.manual_loop:
            self.manual_loop.require_local_weights("finish")
            meet_in_replica("`finish`", self.groups.replica)
            self._step(self.manual_loop, self._count.take())
            with explaining_mismatch():
                self.manual_loop.finish()
            self._forget_exit()
        bypass.stop_checking(self)

    def _watch(self, loop: Loop) -> None:
        """Until the run finishes, notice steps past Fabric, and an exit without `finish`."""
        bypass.start_checking(self, FabricRun._refuse_bypass)
        self._at_exit = watch_exit(loop)

    def _forget_exit(self) -> None:
        if self._at_exit:
            self._at_exit.cancel()
        self._at_exit = None

    def global_weights(self) -> AbstractContextManager[None]:
        if self.manual_loop is None:
            return nullcontext()
        if not (self.manual_loop.loop.finished or self.manual_loop.shows_global_weights):
            meet_in_replica("`global_weights()`", self.groups.replica)
        return self.manual_loop.global_weights()

    @contextmanager
    def loading_weights(self) -> Iterator[None]:
        """What is loaded inside becomes the global weights. As local ones, the next sync would take it for a step."""
        if self.manual_loop is None or self.manual_loop.shows_global_weights or self.manual_loop.loop.finished:
            yield
            return
        loop, before = self.manual_loop.loop, write_counts(self.replica.model)
        loop.settle()
        yield
        if not (names := {name for name, n in write_counts(self.replica.model).items() if n != before.get(name)}):
            return
        if not loop.rebase(names):
            raise RuntimeError(
                "One site can't replace the weights of a run that it has joined. Load them before the first forward "
                "pass, or after `fabric.strategy.finish()`."
            )
        buffers = loop.weights.buffers
        buffers.override({name: (value, False) for name, value in buffers.read_local().items() if name in names})
        if loop.steps:
            rank_zero_warn(
                "Weights were loaded during a run. They are its global weights now, and its outer momentum goes on "
                "moving them. To keep them as they are, call `fabric.strategy.finish()` before loading."
            )

    def progress(self) -> dict[str, Any]:
        """What a save needs, beyond the loop and the optimizers, to continue from within an iteration."""
        assert self.loop
        used_up = {id(parameter) for optimizer in self._have_stepped for parameter in parameters_of(optimizer)}
        unused = [item for item in self.replica.parameters if id(item.parameter) not in used_up]
        return {
            "samples": list(self.loop.counters.samples),
            "samples_since_step": self._samples,
            "step_count": self._count.state_dict(),
            "gradients": {item.name: item.parameter.grad for item in unused if item.parameter.grad is not None},
        }

    def continue_from(self, progress: dict[str, Any]) -> None:
        self._samples = progress["samples_since_step"]
        self._count.load_state_dict(progress["step_count"])
        self._have_stepped.clear()


ON_UNEVEN = "Call `optimizer.step()` equally often on every rank, with zeroed gradients where you would skip it."


def meet_in_replica(occasion: str, replica: Context) -> None:
    if replica.size == 1:
        return
    own = checksum(occasion)
    extremes = torch.tensor([own, -own], device="cpu")
    replica.all_reduce(extremes, "max").wait()
    if extremes.sum():
        occasions = zip(replica.ranks, replica.gather_objects(occasion), strict=True)
        raise OutOfStepError(
            f"A replica's ranks are out of step: {'; '.join(f'rank {rank} reached {its}' for rank, its in occasions)}. "
            "They must take the same steps and enter `global_weights()` together. Evaluate under `torch.no_grad()`."
        )


@contextmanager
def explaining_mismatch() -> Iterator[None]:
    """Around a meeting of all ranks."""
    try:
        yield
    except OutOfStepError as error:
        # The remedy that follows the first sentence is the Trainer's.
        raise OutOfStepError(
            f"{str(error).partition('. ')[0]}. Make the same calls to Fabric on every rank. {ON_UNEVEN} "
            "Loops of different lengths must end in `fabric.strategy.finish()`."
        ) from None


def watch_exit(loop: Loop) -> Finalize:
    """Unlike `atexit`, this also runs in ranks that were forked, and not in their loaders' workers."""
    return Finalize(None, _leave, args=[loop], exitpriority=0)


def _leave(loop: Loop) -> None:
    # A site that says it has left spares its successor a wait.
    with closing(loop.transport):
        if hasattr(sys, "last_value"):  # the script has failed
            return
        # The other ranks may need this one for a sync in flight.
        with suppress(RuntimeError):
            loop.settle()
    if (synced := min(loop.synced_at)) < loop.steps and loop.groups.rank == 0:
        warnings.warn(
            f"Training ended at step {loop.steps} without `fabric.strategy.finish()`. The global weights, which "
            f"`fabric.save` exports, date from step {synced}, and each replica's model holds its own local ones. "
            "Call it after the loop, unless you mean to resume.",
            stacklevel=1,
        )
