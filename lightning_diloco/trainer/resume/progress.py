"""Records what an exact resume needs and Lightning's checkpoint lacks, even for a save in the middle of a batch."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor

from lightning_diloco import random_state
from lightning_diloco.comm.tensors import local
from lightning_diloco.engine.counters import RoundCounters
from lightning_diloco.names import listed
from lightning_diloco.replica.replica import Replica
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.resume.buffer_copies import BufferCopies
from lightning_diloco.trainer.resume.data import DataPosition
from lightning_diloco.trainer.resume.hooks import HookProgress
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type
from lightning_diloco.weights import extra_state


class StepStart:
    """A rank's state before it drew a step's first batch. A save within the step resumes from this state."""

    def __init__(self, trainer: Trainer, replica: Replica, data: DataPosition, counters: RoundCounters) -> None:
        is_accumulating = trainer_state.batches_this_epoch(trainer) % trainer.accumulate_grad_batches
        # Gradients matter here only if a resumed run starts in the middle of an accumulation.
        gradients = _gradients(replica) if is_accumulating else {}
        self.progress: dict[str, Any] = {
            "batches": trainer_state.batches_processed(trainer),
            "random": random_state.capture(replica.device),
            "data": data.state(may_end_pass=trainer_state.batches_this_epoch(trainer) == 0),
            "samples": list(counters.samples),
            "gradients": {name: value.clone() for name, value in gradients.items()},
        }


def _gradients(replica: Replica) -> dict[str, Tensor]:
    return {item.name: local(item.parameter.grad) for item in replica.parameters if item.parameter.grad is not None}


class ProgressLog:
    def __init__(self, trainer: Trainer, replica: Replica, data: DataPosition, hook_progress: HookProgress) -> None:
        self._trainer = trainer
        self._replica = replica
        self._data = data
        self._hook_progress = hook_progress
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._requires_grad_at_setup = {item.name: item.parameter.requires_grad for item in replica.parameters}
        self._start: StepStart | None = None
        self._buffers: BufferCopies | None = None
        self._steps_begun = 0
        self._with_extra_state = extra_state.modules_with_extra_state(replica.model)
        # The modules' extra state before the step or the validation under way, which a resume would repeat.
        self._extra_state: dict[str, Tensor] = {}
        # True from the drawing of a batch until its `on_train_batch_end`.
        self.is_in_batch = False
        self._has_run_backward = False
        self._mixed_gradients = False
        self._has_moved_weights = False

    def draw_batch(self, counters: RoundCounters) -> None:
        trainer = self._trainer
        if self._start is None or not trainer_state.batches_this_epoch(trainer) % trainer.accumulate_grad_batches:
            self._start = StepStart(trainer, self._replica, self._data, counters)
            self._copy_buffers(counters)
            self.note_extra_state()
        self.is_in_batch = True
        self._has_run_backward = False
        self._mixed_gradients = False
        self._has_moved_weights = False

    def _copy_buffers(self, counters: RoundCounters) -> None:
        self._steps_begun += 1
        if self._buffers is None:
            self._buffers = BufferCopies(self._replica.model)
        elif self._steps_begun == 2 or not counters.steps[-1]:  # after the first step, and after each round
            self._buffers.review()
        self._buffers.refresh()

    def note_extra_state(self) -> None:
        self._extra_state = extra_state.encode_all(self._with_extra_state)

    def note_backward(self) -> None:
        if not (self._is_automatic or self._has_run_backward):
            self._mixed_gradients = any(item.parameter.grad is not None for item in self._replica.parameters)
        self._has_run_backward = True

    def note_weights_moved(self, *_: Any) -> None:
        self._has_moved_weights = True

    def end_batch(self) -> None:
        self.is_in_batch = False

    def record(self, counters: RoundCounters, is_after_batch: bool, random: dict[str, Any] | None) -> dict[str, Any]:
        trainer = self._trainer
        replica = self._replica
        hook_progress = self._hook_progress
        # Under manual optimization any optimizer may be in the middle of an accumulation.
        is_accumulating = not self._is_automatic or trainer_state.is_accumulating(trainer)
        waiting = hook_progress.waiting()
        if trainer.validating:
            phase = self._validation_phase(waiting)
        elif is_after_batch or trainer_state.batch_is_ending(trainer):
            phase = "batch"
        else:
            phase = "done"
        progress: dict[str, Any] = {
            "phase": phase,
            "random": random or random_state.capture(replica.device),
            "data": self._data.state(),
            "data_shards": replica.groups.topology.data_shard(0)[1],
            "samples": list(counters.samples),
            "metrics": {name: value.detach().cpu() for name, value in trainer_state.known_metrics(trainer).items()},
            "gradients": _gradients(replica) if is_accumulating else {},
            # Only the changes since setup are stored, so that a resumed script may still freeze other parameters.
            "requires_grad": {
                item.name: item.parameter.requires_grad
                for item in replica.parameters
                if item.parameter.requires_grad != self._requires_grad_at_setup.get(item.name)
            },
            "waiting": (hook_progress.hook, waiting),
        }
        if self.is_in_batch:
            return progress | self._within_batch()
        if trainer.validating and phase == "batch":
            progress["buffers"] = self._extra_state
        if waiting and hook_progress.hook == "on_train_batch_end":
            progress["losses"] = [
                f"the last batch's `on_train_batch_end` of {listed(waiting)}, which followed the save"
            ]
        return progress

    def _validation_phase(self, waiting: list[str]) -> str:
        """Return the phase of a save made during validation.

        "batch" makes a resumed run validate again. That is needed unless every `EarlyStopping` has seen the score.
        """
        stoppers = callbacks_of_type(self._trainer, EarlyStopping)
        is_judged = not any(stopper.state_key in waiting for stopper in stoppers)
        return "validation" if self._hook_progress.hook == "on_validation_end" and is_judged else "batch"

    def _within_batch(self) -> dict[str, Any]:
        """Return the entries that differ for a save in the middle of a batch.

        A resume repeats the step, unless an optimizer has already stepped. Then it continues with the next batch.
        """
        assert self._start is not None and self._buffers is not None
        if self._has_moved_weights:
            loss = "the rest of the batch in which it was saved, where an optimizer had already stepped"
            return {"phase": "done", "batches": trainer_state.batches_drawn(self._trainer), "losses": [loss]}
        not_restored: list[str] = []
        buffers, uncopied = self._buffers.before_step()
        buffers |= self._extra_state
        progress = self._start.progress | {"phase": "done", "buffers": buffers, "losses": not_restored}
        if not (self._is_automatic or self._has_run_backward):
            del progress["gradients"]  # save the current gradients, which this batch has not changed yet
        if self._mixed_gradients:
            not_restored.append("the gradients of an unfinished accumulation")
        if uncopied:
            not_restored.append(f"the values of {listed(uncopied)} from before the step in which it was saved")
        return progress
