"""Starts, steps and ends the outer loop from the calls that a Fabric training loop makes anyway."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from multiprocessing.util import Finalize
from typing import Any

import torch
from lightning.fabric.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.comm.nested import instances_in
from lightning_diloco.comm.tensors import local, parameters_of
from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.manual import ManualLoop
from lightning_diloco.engine.meetings import SAVE, Flag, Header, agreed_flags, meet
from lightning_diloco.engine.optimizer_checks import check_optimizers
from lightning_diloco.fabric import bypass
from lightning_diloco.fabric.compat import write_counts
from lightning_diloco.fabric.evaluation import Evaluations
from lightning_diloco.fabric.meetings import ON_UNEVEN, CatchUpToSave, explaining_mismatch, meet_in_replica
from lightning_diloco.fabric.signals import handlers_deferred
from lightning_diloco.fabric.site import FabricSite
from lightning_diloco.fabric.tracking import StepCount, TrackedObjects
from lightning_diloco.patches import do_nothing, replaced
from lightning_diloco.replica.layout import Layout
from lightning_diloco.replica.placement import private_names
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
        shard = layout.training_shard(groups.rank, groups.topology)
        self.site = FabricSite(store, groups, shard, self._sync_for_data, self.is_training) if store else None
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
        self._inner: list[Optimizer] = []
        # The models that came in training mode. Some scripts train a pretrained model without ever setting that mode.
        self._set_up_for_training: list[nn.Module] = []
        self._step_count = StepCount()
        self._samples = 0
        # The optimizers that have stepped since the last forward pass. A save doesn't need their gradients.
        self._have_stepped: set[Optimizer] = set()
        self._at_exit: Finalize | None = None
        self._is_stepping = False
        # The steps that the loop has counted to catch up for a save, and that the script has yet to make.
        self._steps_ahead = 0
        self._evaluations = Evaluations()
        # True from a forward pass with gradients until the next step.
        self._is_in_iteration = False
        self.log_metrics: Callable[[dict[str, float], int], None] = do_nothing

    @property
    def loop(self) -> Loop | None:
        return self.manual_loop.loop if self.manual_loop else None

    @property
    def steps(self) -> int:
        return self.loop.steps + self._step_count.uncounted - self._steps_ahead if self.loop else self._restored_steps

    def meet(self, occasion: str, flags: Flag = Flag.NONE) -> Flag:
        """Check that all ranks have come for the same `occasion`, and return the flags that any of them has set.

        Call it before a collective over all ranks, so that a rank which is elsewhere causes an error and not a hang.
        """
        meet_in_replica(occasion, self.groups.replica)
        loop = self.loop
        with explaining_mismatch():
            headers = loop.meet(occasion, flags=flags) if loop else meet(Header(occasion, 0), self.groups)
        return agreed_flags(headers)

    def meet_to_save(self, flags: Flag) -> Flag:
        """Like `meet`, but first bring all replicas to the step of the furthest."""
        if (loop := self.loop) and not loop.finished and self.groups.topology.replicas > 1:
            meet_in_replica(SAVE, self.groups.replica)
            before = loop.steps
            with explaining_mismatch():
                CatchUpToSave(loop).run()
            self._steps_ahead += loop.steps - before
        return self.meet(SAVE, flags)

    @property
    def _replicas_differ(self) -> bool:
        """Whether the replicas of this job hold weights of their own at the moment."""
        loop = self.loop
        if loop is None or loop.finished or loop.swap.parked_local is not None or self.groups.topology.replicas == 1:
            return False
        return min(loop.synced_at) < loop.steps + self._step_count.uncounted

    def weights_to_save(self) -> AbstractContextManager[None]:
        """Return a context in which the models hold every replica's steps so far. Call it after `meet_to_save`."""
        return self._evaluations.for_save(self.loop) if self.loop and self._replicas_differ else nullcontext()

    def around_forward(self) -> AbstractContextManager[None]:
        """Return the context for a forward pass. In an evaluation, the models hold the weights that a save would."""
        if torch.is_grad_enabled() or self._is_in_iteration or self.loop is None or not self._replicas_differ:
            return nullcontext()
        if all(model.training for model in self._models):
            return nullcontext()
        return self._evaluations.for_forward(self.loop, self.steps)

    def is_training(self) -> bool:
        """Tell a training loader from one for evaluation, by the state in which the script opens it."""
        return torch.is_grad_enabled() and all(model.training for model in self._set_up_for_training)

    @property
    def is_model_parallel(self) -> bool:
        return self.loop is not None and (self.replica.is_sharded or self.groups.tensor.size > 1)

    def update_tracked(self) -> None:
        """Bring the run up to date after a model or an optimizer has been added or changed.

        A new optimizer for the same models joins the running loop. A different set of models needs a new loop.
        """
        bypass.start_checking(self, FabricRun.refuse_bypass)
        self._set_up_for_training = [model for model in self.tracked.trained if model.training]
        if (loop := self.loop) is None:
            return
        if self.tracked.trained == self._models:
            later = [optimizer for optimizer in self.tracked.inner if optimizer not in self._inner]
            check_optimizers(later, self.replica.model)
            self.replica.adopt_optimizers(later)
            self._inner += later
            for optimizer in later:
                loop.add_optimizer(optimizer)
            self._follow(loop)
            return
        if loop.finished:
            self.tracked.retire(self._inner)
        elif loop.counters.steps_trained or self._step_count.uncounted:
            raise RuntimeError(
                "A model got its optimizer after training had begun, and can't join the syncs. Set up all models and "
                "optimizers before the first step or `fabric.load`, or call `fabric.strategy.finish()` first."
            )
        self._drop_loop()

    def _follow(self, loop: Loop) -> None:
        for index, model in enumerate(self.tracked.followers):
            loop.weights.buffers.follow(f"_followers.{index}.", model)

    def _drop_loop(self) -> None:
        self._steps_ahead = 0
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
        model = models[0] if len(models) == 1 else _as_one_model(models)
        self.replica = replica = Replica(model, self.layout, self.groups, self.device)
        replica.describe()
        gather_or_raise(self.groups.world, lambda: replica.adopt_optimizers(self._inner))
        if replica.is_sharded or self.groups.tensor.size > 1:
            replica.connect()
        front_end = FrontEnd(gives_all_optimizers=True, broadcast_buffers=self.layout.broadcast_buffers)
        loop = build_loop(
            model,
            replica.parameters,
            list(self._inner),
            self.groups,
            self.settings,
            self.store,
            front_end,
            self.site.data_for_joining() if self.site else None,
        )
        self._follow(loop)
        self._evaluations.begin_loop()
        restore = self._restore
        self._restore = None
        self._restored_steps = 0
        if restore:
            restore(loop)
        self.manual_loop = ManualLoop(loop, ON_UNEVEN)
        if self.site:
            self.site.after_joining(loop)
        self._watch()
        if loop.transport.is_site and any("initial_lr" in optimizer.param_groups[0] for optimizer in self._inner):
            rank_zero_warn(
                "A site that joins late or lags jumps to the run's step, and a scheduler that you step yourself won't "
                "jump with it. Compute the learning rate from `fabric.strategy.steps` instead."
            )
        rank_zero_info(f"DiLoCo: {loop.describe_replicas()}, {loop.settings.describe()}.")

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
        if self.site:
            self.site.before_forward()
        self._is_in_iteration = True
        self._evaluations.forget_mean()
        if self._have_stepped:
            meet_in_replica("a forward pass with gradients", self.groups.replica)
        self._have_stepped.clear()
        if self.store:
            self._samples += next((len(tensor) for tensor in instances_in(inputs, Tensor) if tensor.dim()), 1)

    def before_backward(self, loss: Tensor) -> None:
        if loop := self.loop:
            loop.weights.note_trainable()
            loop.counters.note_backward(loss)

    def after_backward(self) -> None:
        if self.site:
            self.site.has_open_graph = False
        if self.is_model_parallel:
            is_accumulating = any(model.is_accumulating for model in self.tracked.models)
            self.replica.after_backward(is_accumulating, checks_gradients=False)

    def complete_gradients(self, optimizer: Any) -> None:
        if self.groups.data.size > 1:
            for model in self.tracked.stepped_by(optimizer):
                model.complete_gradients()

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        self._before_step(optimizer)
        with handlers_deferred():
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

    def _continue_after_finish(self, loop: Loop) -> None:
        """Continue training after `finish`. If the weights have been changed since, start a new run from them."""
        if self.store:
            raise RuntimeError("`finish()` has ended the run for all sites. To train on, start one at a new URL.")
        is_written = any(segment.moved() for segment in loop.weights.segments)
        if self.meet("a step after `finish`", Flag.WEIGHTS_WRITTEN if is_written else Flag.NONE):
            self._drop_loop()
        else:
            loop.continue_from(loop.steps, loop.synced_at, ())
            self._watch()

    def _after_step(self, optimizer: Any) -> None:
        if self.manual_loop is None or optimizer not in self._inner:
            return
        loop = self.manual_loop.loop
        self._have_stepped.add(optimizer)
        if self.site:
            self.site.end_step()
        self._is_in_iteration = False
        self._evaluations.forget_mean()
        if loop.is_ending and not self._step_count.uncounted:
            rank_zero_warn(
                "Another site has ended the run, so these steps are lost. Leave the loop when "
                "`fabric.strategy.is_ending`, and call `fabric.strategy.finish()`."
            )
        number = self._inner.index(optimizer)
        self._step(self.manual_loop, self._step_count.add(number, len(self._inner), patience=loop.settings.sync_every))

    def _step(self, manual_loop: ManualLoop, steps: int) -> None:
        already_counted = min(steps, self._steps_ahead)
        self._steps_ahead -= already_counted
        if steps > already_counted:
            manual_loop.loop.counters.add_samples(self._samples or 1)
            self._samples = 0
            self._advance(manual_loop, lambda: manual_loop.step(steps - already_counted))

    def _sync_for_data(self) -> None:
        assert self.manual_loop
        self._step(self.manual_loop, self._step_count.take())
        self._advance(self.manual_loop, self.manual_loop.sync_for_data)

    def _advance(self, manual_loop: ManualLoop, action: Callable[[], object]) -> None:
        """Call a method of the loop, and log the metrics of a round that it ends."""
        before = manual_loop.metrics
        with explaining_mismatch():
            action()
        if manual_loop.metrics is not before:
            self.log_metrics(manual_loop.metrics, self.steps)

    def finish(self) -> None:
        self.start()
        if self.manual_loop:
            self.manual_loop.require_local_weights("finish")
            meet_in_replica("`finish`", self.groups.replica)
            self._step(self.manual_loop, self._step_count.take())
            was_finished = self.manual_loop.loop.finished
            self._steps_ahead = 0
            self._advance(self.manual_loop, self.manual_loop.finish)
            if not was_finished:
                rank_zero_info(self.manual_loop.rounds.summary())
            self._cancel_exit_handler()
        bypass.stop_checking(self)

    def _watch(self) -> None:
        """Until the run finishes, watch for steps that bypass Fabric, and for an exit without `finish`."""
        bypass.start_checking(self, FabricRun.refuse_bypass)
        # Unlike an `atexit` handler, this also runs in forked ranks, and doesn't run in their loaders' workers.
        self._at_exit = Finalize(None, _leave, args=[self.manual_loop], exitpriority=0)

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
        with loop.writes.ignored():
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

    def progress(self) -> dict[str, Any]:
        """Return what a resume in the middle of an iteration needs, besides the loop's and the optimizers' state."""
        assert self.loop
        used_up = {id(parameter) for optimizer in self._have_stepped for parameter in parameters_of(optimizer)}
        unused = [item for item in self.replica.parameters if id(item.parameter) not in used_up]
        return {
            "samples": list(self.loop.counters.samples),
            "samples_since_step": self._samples,
            "step_count": self._step_count.state_dict(),
            "steps_ahead": self._steps_ahead,
            "evaluations": self._evaluations.state_dict(),
            "gradients": {item.name: local(item.parameter.grad) for item in unused if item.parameter.grad is not None},
        }

    def continue_from(self, progress: dict[str, Any]) -> None:
        self._samples = progress["samples_since_step"]
        self._step_count.load_state_dict(progress["step_count"])
        self._steps_ahead = progress["steps_ahead"]
        self._evaluations.load_state_dict(progress["evaluations"])
        self._have_stepped.clear()


def _as_one_model(models: list[nn.Module]) -> nn.Module:
    joined = nn.ModuleList(models)
    private = [f"{index}.{name}" for index, model in enumerate(models) for name in private_names(model)]
    vars(joined)["_ddp_params_and_buffers_to_ignore"] = private
    return joined


def _leave(manual_loop: ManualLoop) -> None:
    """Close the transport when a script exits without `finish`, and give the run's summary."""
    loop = manual_loop.loop
    # Closing announces that this site has left, so the job that replaces it doesn't have to wait.
    with closing(loop.transport):
        if hasattr(sys, "last_value"):  # the script has failed
            return
        # The other ranks may need this one for a sync in flight.
        with suppress(RuntimeError):
            loop.settle()
        manual_loop.rounds.warn_of_lasting_faults()
        if not loop.transport.is_site:  # a site's summary needs all its ranks
            rank_zero_info(manual_loop.rounds.summary())
