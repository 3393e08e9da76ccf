"""Counts the steps, samples and losses of a rank between syncs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_diloco.algorithm.guard import Step
from lightning_diloco.comm.tensors import local

Number = Tensor | float


class RoundCounters:
    """Counts steps and samples for each fragment, since the fragment was last set to `G`.

    `samples` is empty unless replicas are weighted by their samples.
    """

    def __init__(self, fragments: int, counts_samples: bool) -> None:
        self.samples = [0] * fragments * counts_samples
        self.steps = [0] * fragments
        # Unlike `Loop.steps`, this leaves out the steps that the replica has jumped over.
        self.steps_trained = 0
        self.batches = 0
        self.optimizer_steps = 0
        # Figures of the latest round and validation, which a site passes on for the run's report.
        self.figures: dict[str, float] = {}
        self._loss_sum: Tensor | float = 0.0
        self._loss_count = 0
        # The latest loss of the step under way.
        self._step_loss: Number = math.nan
        # The sum of what it has run backward passes from. That stands in for a loss that is not reported.
        self._backward_loss: Tensor | None = None
        # The fields of a `Step` for each of the latest steps. They stay on the device until a sync reads them.
        self._history: list[Sequence[Number]] = []

    def note_batch(self, batches: int, optimizer_steps: int) -> None:
        """Record the totals so far. Errors use them to say where each rank is, and a lagging rank to catch up."""
        self.batches = batches
        self.optimizer_steps = optimizer_steps

    def add_loss(self, loss: Tensor | float) -> None:
        # The losses are summed on the device, so that no step has to wait for it.
        self._step_loss = loss.detach().float().mean() if isinstance(loss, Tensor) else loss
        self._loss_sum = self._loss_sum + self._step_loss
        self._loss_count += 1

    def note_backward(self, loss: Tensor) -> None:
        if loss.numel() == 1:
            self._backward_loss = local(loss) if self._backward_loss is None else self._backward_loss + local(loss)

    def add_step(self, written: Number, stepped: Number) -> None:
        """Count a step, in which the weights were written and stepped this far."""
        if self._backward_loss is not None and not isinstance(self._step_loss, Tensor):
            self.add_loss(self._backward_loss)
        self._backward_loss = None
        self.steps = [count + 1 for count in self.steps]
        self.steps_trained = self.steps_trained + 1
        self._history.append((self._step_loss, written, stepped))
        self._step_loss = math.nan

    def history(self, fragment: int | None = None) -> list[Step]:
        """Return the steps since this fragment, or by default the earliest fragment, was last set to `G`."""
        rows = self._history[max(0, len(self._history) - max(self.steps)) :]
        tensors = [value for row in rows for value in row if isinstance(value, Tensor)]
        numbers = iter(torch.stack([value.to(tensors[0].device) for value in tensors]).tolist() if tensors else ())
        steps = [Step(*(next(numbers) if isinstance(value, Tensor) else value for value in row)) for row in rows]
        self._history = list(steps)
        return steps if fragment is None else steps[max(0, len(steps) - self.steps[fragment]) :]

    def restore_history(self, steps: Sequence[Sequence[float]]) -> None:
        self._history = list(steps)

    def add_samples(self, samples: int) -> None:
        self.samples = [count + samples for count in self.samples]

    def split(self, fragments: int) -> None:
        """Change the number of fragments. All fragments must have the same counts at this point."""
        self.samples = self.samples[:1] * fragments
        self.steps = self.steps[:1] * fragments

    def samples_of(self, fragment: int) -> int:
        return self.samples[fragment] if self.samples else 0

    def clear(self, fragment: int) -> None:
        self.steps[fragment] = 0
        del self._history[: max(0, len(self._history) - max(self.steps))]
        if self.samples:
            self.samples[fragment] = 0

    @property
    def loss(self) -> tuple[float, int]:
        """The sum and the number of the losses since the last `take_loss`."""
        return float(self._loss_sum), self._loss_count

    def take_loss(self) -> tuple[float, int]:
        loss = self.loss
        self._loss_sum = 0.0
        self._loss_count = 0
        return loss

    def restore(
        self, loss: tuple[float, int], samples: Sequence[int], steps: Sequence[int], steps_trained: int
    ) -> None:
        self._loss_sum, self._loss_count = loss
        self.steps = list(steps)
        self.steps_trained = steps_trained
        if len(samples) == len(self.samples):
            self.samples = list(samples)
