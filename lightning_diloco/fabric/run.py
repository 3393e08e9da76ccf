"""Starts, drives and ends the outer loop from what a Fabric loop does anyway."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from multiprocessing.util import Finalize
from typing import Any
from weakref import WeakSet

import torch
from lightning.fabric.utilities import rank_zero_info, rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.tensors import parameters_of
from lightning_diloco.exchange.connect import connect
from lightning_diloco.exchange.store import StoreExchange
from lightning_diloco.fabric.compat import write_counts
from lightning_diloco.fabric.meetings import ON_UNEVEN, explaining_mismatch, meet_in_replica
from lightning_diloco.fabric.members import Members
from lightning_diloco.fabric.step_count import StepCount
from lightning_diloco.fabric.unfinished import watch_exit
from lightning_diloco.outer.frozen import OptimizedParameters
from lightning_diloco.outer.header import Flag, Header, agreed_flags, meet
from lightning_diloco.outer.loop import Loop
from lightning_diloco.outer.manual import ManualLoop
from lightning_diloco.outer.settings import Settings
from lightning_diloco.outer.weight_memory import check_optimizers
from lightning_diloco.patching import replaced
from lightning_diloco.replica.layout import Layout
from lightning_diloco.replica.replica import Replica


class FabricRun:
    """Fabric never says that setting up is over, so the loop starts at the first forward pass that could train."""

    def __init__(
        self, layout: Layout, settings: Settings, store: StoreExchange | None, groups: Groups, device: torch.device
    ) -> None:
        self.layout, self.settings, self.store, self.groups, self.device = layout, settings, store, groups, device
        self.members = Members()
        self.driver: ManualLoop | None = None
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
        _watched_runs().add(self)

    @property
    def loop(self) -> Loop | None:
        return self.driver.loop if self.driver else None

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
        if (loop := self.loop) is None:
            return
        if self.members.trained == self._models:
            later = [optimizer for optimizer in self.members.inner if optimizer not in self._inner]
            self._adopt(later)
            self._inner += later
            return
        if loop.finished:
            self.members.retire(self._inner)
        elif loop.tally.steps_trained or self._count.uncounted:
            raise RuntimeError(
                "A model got its optimizer after training had begun, and can't join the syncs. Set up all models and "
                "optimizers before the first step or `fabric.load`, or call `fabric.strategy.finish()` first."
            )
        self._drop_loop()

    def _adopt(self, optimizers: list[Optimizer]) -> None:
        check_optimizers(optimizers, self.replica.model)
        self.replica.adopt_optimizers(optimizers)

    def _drop_loop(self) -> None:
        if self.loop:
            self.loop.close()
        self._forget_exit()
        self.driver, self._count = None, StepCount()

    def start(self) -> None:
        """Unless the loop runs, or nothing is set up to train. Collective."""
        if self.driver or not (models := self.members.trained):
            return
        self.meet("its first training step")
        self._models, self._inner = models, self.members.inner
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        self.replica = replica = Replica(model, self.layout, self.groups, self.device)
        replica.describe()
        gather_or_raise(self.groups.world, lambda: self._adopt(self._inner))
        parts = model, replica.parameters, self._inner, self.groups
        loop = connect(*parts, self.settings, self.store, lambda: Flag.NONE)
        loop.weights.train_only(OptimizedParameters(self._inner))
        restore, self._restore, self._restored_steps = self._restore, None, 0
        if restore:
            restore(loop)
        self.driver = ManualLoop(loop, ON_UNEVEN)
        self._at_exit = watch_exit(loop)
        if loop.exchange.steps_can_jump and any("initial_lr" in each.param_groups[0] for each in self._inner):
            rank_zero_warn(
                "A site that joins late or lags jumps to the run's step, and a scheduler that you step yourself won't "
                "jump with it. Compute the learning rate from `fabric.strategy.steps` instead."
            )
        options = loop.settings.describe()
        rank_zero_info(f"DiLoCo: {loop.exchange.describe(loop.steps)} {self.groups.replica.size} ranks, {options}")

    def check_can_resume(self) -> None:
        """Call before a checkpoint overwrites the weights."""
        if self.driver:
            self.driver.require_local_weights("fabric.load")
            self.driver.loop.exchange.check_can_rewind()
            self.driver.loop.settle()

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
        for model in self.members.stepped_by(optimizer) if self.groups.data.size > 1 else ():
            model.complete_gradients()

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        self._before_step(optimizer)
        with replaced(self, "_is_stepping", True):
            yield
        self._after_step(optimizer)

    def refuse_bypass(self, optimizer: Optimizer) -> None:
        """Sees the steps of all optimizers in the process."""
        if not self._is_stepping and not (self.loop and self.loop.finished) and self.members.stepped_by(optimizer):
            raise RuntimeError(
                f"`{type(optimizer).__name__}.step()` was called past Fabric, so the replicas would never sync. Step "
                "the optimizer that `fabric.setup(model, optimizer)` or `fabric.setup_optimizers(optimizer)` returns."
            )

    def _before_step(self, optimizer: Any) -> None:
        if self.members.has_changed(optimizer):
            self.admit()
        if self.loop and self.loop.finished and optimizer in self._inner:
            self._go_on(self.loop)
        self.start()
        if self.driver and optimizer in self._inner:
            self.driver.require_local_weights("optimizer.step")
            self.complete_gradients(optimizer)
            self.driver.loop.weights.note_trainable()

    def _go_on(self, loop: Loop) -> None:
        """After `finish`. Weights that have been replaced since begin a new run."""
        if self.store:
            raise RuntimeError("`finish()` has ended the run for all sites. To train on, start one at a new URL.")
        is_written = any(segment.moved() for segment in loop.weights.segments)
        if self.meet("a step after `finish`", Flag.WEIGHTS_WRITTEN if is_written else Flag.NONE):
            self._drop_loop()
        else:
            loop.continue_from(loop.steps, loop.synced_at, ())
            self._at_exit = watch_exit(loop)

    def _after_step(self, optimizer: Any) -> None:
        if self.driver is None or optimizer not in self._inner:
            return
        loop = self.driver.loop
        self._have_stepped.add(optimizer)
        if loop.is_ending and not self._count.uncounted:
            rank_zero_warn(
                "Another site has ended the run, so these steps are lost. Leave the loop when "
                "`fabric.strategy.is_ending`, and call `fabric.strategy.finish()`."
            )
        number = self._inner.index(optimizer)
        self._step(self.driver, self._count.add(number, len(self._inner), patience=loop.settings.sync_every))

    def _step(self, driver: ManualLoop, steps: int) -> None:
        if steps:
            driver.loop.tally.add_samples(self._samples or 1)
            self._samples = 0
            with explaining_mismatch():
                driver.step(steps)

    def finish(self) -> None:
        self.start()
        if self.driver:
            self.driver.require_local_weights("finish")
            meet_in_replica("`finish`", self.groups.replica)
            self._step(self.driver, self._count.take())
            with explaining_mismatch():
                self.driver.finish()
            self._forget_exit()

    def _forget_exit(self) -> None:
        if self._at_exit:
            self._at_exit.cancel()
        self._at_exit = None

    def global_weights(self) -> AbstractContextManager[None]:
        if self.driver is None:
            return nullcontext()
        if not (self.driver.loop.finished or self.driver.shows_global_weights):
            meet_in_replica("`global_weights()`", self.groups.replica)
        return self.driver.global_weights()

    @contextmanager
    def loading_weights(self) -> Iterator[None]:
        """What is loaded inside becomes the global weights. As local ones, the next sync would take it for a step."""
        if self.driver is None or self.driver.shows_global_weights or self.driver.loop.finished:
            yield
            return
        loop, before = self.driver.loop, write_counts(self.replica.model)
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
            "samples": list(self.loop.tally.samples),
            "samples_since_step": self._samples,
            "step_count": self._count.state_dict(),
            "gradients": {item.name: item.parameter.grad for item in unused if item.parameter.grad is not None},
        }

    def continue_from(self, progress: dict[str, Any]) -> None:
        self._samples = progress["samples_since_step"]
        self._count.load_state_dict(progress["step_count"])
        self._have_stepped.clear()


@cache
def _watched_runs() -> "WeakSet[FabricRun]":
    """One hook serves all, because the garbage collector could remove a run's own while torch walks the hooks."""
    runs: WeakSet[FabricRun] = WeakSet()

    def check(optimizer: Optimizer, *_: Any) -> None:
        for run in runs:
            run.refuse_bypass(optimizer)

    register_optimizer_step_pre_hook(check)
    return runs
