"""Starts, steps and ends the outer loop from the calls that a Fabric training loop makes anyway."""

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
    """The state of DiLoCo training under Fabric.

    Fabric never signals that setup is over, so the outer loop starts at the first forward pass with gradients enabled.
    """

    def __init__(
        self, layout: Layout, settings: Settings, store: StoreExchange | None, groups: Groups, device: torch.device
    ) -> None:
        self.layout = layout
        self.settings = settings
        self.store = store
        self.groups = groups
        self.device = device
        self.tracked = TrackedObjects()
        self.manual_loop: ManualLoop | None = None
        self.replica: Replica
        # Loads a checkpoint into the loop, before the loop joins the run.
        self._restore: Callable[[Loop], None] | None = None
        # The step of that checkpoint.
        self._restored_steps = 0
        self._models: list[nn.Module] = []
        # The loop shares this list, so it also sees the optimizers that are added later.
        self._inner: list[Optimizer] = []
        self._step_count = StepCount()
        self._samples = 0
        # The optimizers that have stepped since the last forward pass. A save doesn't need their gradients.
        self._have_stepped: set[Optimizer] = set()
        self._at_exit: Finalize | None = None
        self._is_stepping = False

    @property
    def loop(self) -> Loop | None:
        return self.manual_loop.loop if self.manual_loop else None

    @property
    def steps(self) -> int:
        return self.loop.steps + self._step_count.uncounted if self.loop else self._restored_steps

    def meet(self, occasion: str, flags: Flag = Flag.NONE) -> Flag:
        """Check that all ranks have come for the same `occasion`, and return the flags that any of them has set.

        Call it before a collective over all ranks, so that a rank which is elsewhere causes an error and not a hang.
        """
        meet_in_replica(occasion, self.groups.replica)
        loop = self.loop
        with explaining_mismatch():
            headers = loop.meet(occasion, flags=flags) if loop else meet(Header(occasion, 0), self.groups)
        return agreed_flags(headers)

    def update_tracked(self) -> None:
        """Bring the run up to date after a model or an optimizer has been added or changed.

        A new optimizer for the same models joins the running loop. A different set of models needs a new loop.
        """
        bypass.start_checking(self, FabricRun.refuse_bypass)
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
        elif loop.counters.steps_trained or self._step_count.uncounted:
            raise RuntimeError(
                "A model got its optimizer after training had begun, and can't join the syncs. Set up all models and "
                "optimizers before the first step or `fabric.load`, or call `fabric.strategy.finish()` first."
            )
        self._drop_loop()

    def _drop_loop(self) -> None:
        if self.loop:
            self.loop.close()
        self._cancel_exit_handler()
        self.manual_loop = None
        self._step_count = StepCount()

    def start(self) -> None:
        """Start the outer loop, unless it has started or nothing is set up to train. Every rank must call this."""
        if self.manual_loop or not (models := self.tracked.trained):
            return
        self.meet("its first training step")
        self._models = models
        self._inner = self.tracked.inner
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        self.replica = replica = Replica(model, self.layout, self.groups, self.device)
        replica.describe()
        gather_or_raise(self.groups.world, lambda: replica.adopt_optimizers(self._inner))
        front_end = FrontEnd(gives_all_optimizers=True)
        loop = build_loop(model, replica.parameters, self._inner, self.groups, self.settings, self.store, front_end)
        restore = self._restore
        self._restore = None
        self._restored_steps = 0
        if restore:
            restore(loop)
        self.manual_loop = ManualLoop(loop, ON_UNEVEN)
        self._watch(loop)
        if loop.transport.is_site and any("initial_lr" in optimizer.param_groups[0] for optimizer in self._inner):
            rank_zero_warn(
                "A site that joins late or lags jumps to the run's step, and a scheduler that you step yourself won't "
                "jump with it. Compute the learning rate from `fabric.strategy.steps` instead."
            )
        options = loop.settings.describe()
        rank_zero_info(f"DiLoCo: {loop.describe_replicas()}, {options}")

    def check_can_resume(self) -> None:
        """Raise if the run can't resume now, and wait for the syncs in flight. Call it before loading any weights."""
        if self.manual_loop:
            self.manual_loop.require_local_weights("fabric.load")
            self.manual_loop.loop.check_can_rewind()
            self.manual_loop.loop.settle()

    def resume(self, restore: Callable[[Loop], None], steps: int) -> None:
        """Drop the current loop, and make the next `start` continue a saved loop."""
        self._drop_loop()
        self._restore = restore
        self._restored_steps = steps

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
        if self.groups.data.size > 1:
            for model in self.tracked.stepped_by(optimizer):
                model.complete_gradients()

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        self._before_step(optimizer)
        with replaced(self, "_is_stepping", True):
            yield
        self._after_step(optimizer)

    def refuse_bypass(self, optimizer: Optimizer) -> None:
        """Raise if a tracked model is stepped without Fabric. This runs before every optimizer step in the process."""
        if self._is_stepping or (self.loop and self.loop.finished):
            return
        if self.tracked.stepped_by(optimizer):
            raise RuntimeError(
                f"`{type(optimizer).__name__}.step()` was called past Fabric, so the replicas would never sync. Step "
                "the optimizer that `fabric.setup(model, optimizer)` or `fabric.setup_optimizers(optimizer)` returns."
            )

    def _before_step(self, optimizer: Any) -> None:
        if self.tracked.has_changed(optimizer):
            self.update_tracked()
        if self.loop and self.loop.finished and optimizer in self._inner:
            self._continue_after_finish(self.loop)
        self.start()
        if self.manual_loop and optimizer in self._inner:
            self.manual_loop.require_local_weights("optimizer.step")
            self.complete_gradients(optimizer)
            self.manual_loop.loop.weights.note_trainable()

    def _continue_after_finish(self, loop: Loop) -> None:
        """Continue training after `finish`. If the weights have been changed since, start a new run from them."""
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
        if loop.is_ending and not self._step_count.uncounted:
            rank_zero_warn(
                "Another site has ended the run, so these steps are lost. Leave the loop when "
                "`fabric.strategy.is_ending`, and call `fabric.strategy.finish()`."
            )
        number = self._inner.index(optimizer)
        self._step(self.manual_loop, self._step_count.add(number, len(self._inner), patience=loop.settings.sync_every))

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
            self._step(self.manual_loop, self._step_count.take())
            with explaining_mismatch():
                self.manual_loop.finish()
            self._cancel_exit_handler()
        bypass.stop_checking(self)

    def _watch(self, loop: Loop) -> None:
        """Until the run finishes, watch for steps that bypass Fabric, and for an exit without `finish`."""
        bypass.start_checking(self, FabricRun.refuse_bypass)
        self._at_exit = watch_exit(loop)

    def _cancel_exit_handler(self) -> None:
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
        """Make the weights that are loaded inside this context the global weights.

        If they stayed local weights, the next sync would treat the change as a pseudo-gradient.
        """
        if self.manual_loop is None or self.manual_loop.shows_global_weights or self.manual_loop.loop.finished:
            yield
            return
        loop = self.manual_loop.loop
        before = write_counts(self.replica.model)
        loop.settle()
        yield
        names = {name for name, count in write_counts(self.replica.model).items() if count != before.get(name)}
        if not names:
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
        """Return what a resume in the middle of an iteration needs, besides the loop's and the optimizers' state."""
        assert self.loop
        used_up = {id(parameter) for optimizer in self._have_stepped for parameter in parameters_of(optimizer)}
        unused = [item for item in self.replica.parameters if id(item.parameter) not in used_up]
        return {
            "samples": list(self.loop.counters.samples),
            "samples_since_step": self._samples,
            "step_count": self._step_count.state_dict(),
            "gradients": {item.name: item.parameter.grad for item in unused if item.parameter.grad is not None},
        }

    def continue_from(self, progress: dict[str, Any]) -> None:
        self._samples = progress["samples_since_step"]
        self._step_count.load_state_dict(progress["step_count"])
        self._have_stepped.clear()


ON_UNEVEN = "Call `optimizer.step()` equally often on every rank, with zeroed gradients where you would skip it."


def meet_in_replica(occasion: str, replica: Context) -> None:
    """Raise unless all ranks of the replica have come for the same `occasion`."""
    if replica.size == 1:
        return
    own = checksum(occasion)
    extremes = torch.tensor([own, -own], device="cpu")
    replica.all_reduce(extremes, "max").wait()
    if extremes.sum():
        occasions = zip(replica.ranks, replica.gather_objects(occasion), strict=True)
        report = "; ".join(f"rank {rank} reached {reached}" for rank, reached in occasions)
        raise OutOfStepError(
            f"A replica's ranks are out of step: {report}. "
            "They must take the same steps and enter `global_weights()` together. Evaluate under `torch.no_grad()`."
        )


@contextmanager
def explaining_mismatch() -> Iterator[None]:
    """Reword an `OutOfStepError` from a meeting of all ranks, so that its advice fits Fabric."""
    try:
        yield
    except OutOfStepError as error:
        # Keep only the first sentence. The rest is advice for Trainer users.
        raise OutOfStepError(
            f"{str(error).partition('. ')[0]}. Make the same calls to Fabric on every rank. {ON_UNEVEN} "
            "Loops of different lengths must end in `fabric.strategy.finish()`."
        ) from None


def watch_exit(loop: Loop) -> Finalize:
    """Arrange for `_leave` to run when the process exits.

    Unlike an `atexit` handler, a `Finalize` also runs in forked ranks, and doesn't run in their loaders' workers.
    """
    return Finalize(None, _leave, args=[loop], exitpriority=0)


def _leave(loop: Loop) -> None:
    """Close the transport at exit, and warn if the last steps were never synced."""
    # Closing announces that this site has left, so the job that replaces it doesn't have to wait.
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
