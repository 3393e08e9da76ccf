"""What a rank has trained on since its syncs."""

from collections.abc import Sequence

from torch import Tensor


class RoundCounters:
    """Counts by fragment, since each last became `x = G`. There are no `samples` where replicas are not weighed."""

    def __init__(self, fragments: int, counts_samples: bool) -> None:
        self.samples, self.steps = [0] * fragments * counts_samples, [0] * fragments
        # Unlike the loop's steps, these leave out those that a replica has jumped over.
        self.steps_trained = 0
        self.batches = self.optimizer_steps = self.first_batch = 0
        self._loss_sum: Tensor | float = 0.0
        self._loss_count = 0

    def note_batch(self, batches: int, optimizer_steps: int) -> None:
        """Given these counts so far, errors can say where each rank is, and one that lags can catch up."""
        self.batches, self.optimizer_steps = batches, optimizer_steps

    def note_first_batch(self, checksum: int) -> None:
        self.first_batch = checksum

    def add_loss(self, loss: Tensor | float) -> None:
        # Summed on the device, so that no step has to wait for it.
        self._loss_sum += loss.detach().float().mean() if isinstance(loss, Tensor) else loss
        self._loss_count += 1

    def add_step(self) -> None:
        self.steps, self.steps_trained = [earlier + 1 for earlier in self.steps], self.steps_trained + 1

    def add_samples(self, samples: int) -> None:
        self.samples = [earlier + samples for earlier in self.samples]

    def split(self, fragments: int) -> None:
        """Change the number of fragments, while all of them have the same counts."""
        self.samples, self.steps = self.samples[:1] * fragments, self.steps[:1] * fragments

    def samples_of(self, fragment: int) -> int:
        return self.samples[fragment] if self.samples else 0

    def clear(self, fragment: int) -> None:
        self.steps[fragment] = 0
        if self.samples:
            self.samples[fragment] = 0

    @property
    def loss(self) -> tuple[float, int]:
        """The sum and the count."""
        return float(self._loss_sum), self._loss_count

    def take_loss(self) -> tuple[float, int]:
        loss, self._loss_sum, self._loss_count = self.loss, 0.0, 0
        return loss

    def restore(
        self, loss: tuple[float, int], samples: Sequence[int], steps: Sequence[int], steps_trained: int
    ) -> None:
        self._loss_sum, self._loss_count = loss
        self.steps, self.steps_trained = list(steps), steps_trained
        if len(samples) == len(self.samples):
            self.samples = list(samples)
