"""Counts the steps, samples and losses of a rank between syncs."""

from collections.abc import Sequence

from torch import Tensor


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
        self.first_batch = 0
        self._loss_sum: Tensor | float = 0.0
        self._loss_count = 0

    def note_batch(self, batches: int, optimizer_steps: int) -> None:
        """Record the totals so far. Errors use them to say where each rank is, and a lagging rank to catch up."""
        self.batches = batches
        self.optimizer_steps = optimizer_steps

    def note_first_batch(self, checksum: int) -> None:
        self.first_batch = checksum

    def add_loss(self, loss: Tensor | float) -> None:
        # Summed on the device, so that no step has to wait for it.
        self._loss_sum += loss.detach().float().mean() if isinstance(loss, Tensor) else loss
        self._loss_count += 1

    def add_step(self) -> None:
        self.steps = [count + 1 for count in self.steps]
        self.steps_trained = self.steps_trained + 1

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
