"""Follows the samples that are dealt to a site, from the loader to the sync that carries their update."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import msgspec

from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.ledger import DataLedger, DataReport, SampleOrder
from lightning_diloco.store.data.ranges import Ranges


def saved_ledger(state: dict[str, Any]) -> DataLedger:
    return msgspec.convert(state["ledger"], DataLedger)


class Assignment:
    """Tracks which of a site's samples are still to draw, trained, and reported to a sync.

    Every rank of a site has one and makes the same calls, so they agree without a message.
    A batch is that of the whole site, over all its data ranks.
    `ledger` is what the site would begin a run with. The run's own ledger replaces it when the site joins.
    """

    def __init__(
        self, replica: int, ledger: DataLedger, batch_size: int, drops_last: bool, accumulation: int, max_epochs: int
    ) -> None:
        self.replica = replica
        self.batch_size = batch_size
        self.drops_last = drops_last
        self._accumulation = accumulation
        self.max_epochs = max_epochs
        # False in a run that began without a ledger. Its sites keep their fixed shards.
        self.is_in_use = True
        # True while the site syncs only because it has nothing left to train.
        self.is_waiting = False
        # True if the loaders are built anew for some epochs, which may then have other lengths.
        self.may_change_length = False
        self.new_order: tuple[int, SampleOrder] | None = None
        # The batches that the loader has drawn and not yet yielded. One that was dealt away meanwhile is empty.
        self._drawn: deque[Ranges] = deque()
        self._latest: Ranges = []
        # The samples of the step under way, and those of the finished steps that no sync has reported.
        self._in_step: Ranges = []
        self._stepped: Ranges = []
        # What `_stepped` was at the latest syncs. A sample is reported once every fragment has been sent after it.
        self._stepped_at_syncs: deque[Ranges] = deque()
        # By sync: what was reported, until the ledger shows the outcome.
        self._reported: dict[int, Ranges] = {}
        self._own_steps = 0
        self._step_of_report = 0
        self._speed = 1.0
        self.ledger = ledger
        self.follow(ledger, next_sync=0)

    @property
    def step_samples(self) -> int:
        return self.batch_size * self._accumulation

    def follow(self, ledger: DataLedger, next_sync: int) -> None:
        """Take over the ledger that the syncs before `next_sync` have led to."""
        if ledger.order != self.ledger.order:
            self._drawn = deque([] for _ in self._drawn)
            self._in_step = []
            self.forget_training()
        self.ledger = ledger
        self._plain_ledger = asdict(ledger)
        self._remaining = ledger.remaining
        self._reported = {sync: samples for sync, samples in self._reported.items() if sync >= next_sync}
        self._find_undrawn()

    def forget_training(self) -> None:
        """Count the steps so far as not trained, because the global weights have replaced their result."""
        self._stepped = []
        self._stepped_at_syncs.clear()
        self._find_undrawn()

    def _find_undrawn(self) -> None:
        own = self.ledger.assigned_to(self.replica)
        left = ranges.without(own, self._in_step, self._stepped, *self._reported.values())
        self._drawn = deque([] if ranges.without(batch, left) else batch for batch in self._drawn)
        self._undrawn = ranges.without(left, *self._drawn)

    def _undrawn_by(self, epoch: int) -> Ranges:
        """Return what is left of this epoch, and of earlier ones that other sites have left unfinished."""
        return ranges.between(self._undrawn, 0, self.ledger.order.start_of(epoch + 1))

    def batches_left(self, epoch: int) -> int:
        undrawn = ranges.size(self._undrawn_by(epoch)) / self.batch_size
        return sum(map(bool, self._drawn)) + (math.floor if self.drops_last else math.ceil)(undrawn)

    def dealt_by(self, epoch: int) -> tuple[int, int]:
        """Return how many samples up to this epoch's end were left at the last sync: the run's, and this site's."""
        stop = self.ledger.order.start_of(epoch + 1)
        own = self.ledger.assigned_to(self.replica)
        return ranges.size(ranges.between(self._remaining, 0, stop)), ranges.size(ranges.between(own, 0, stop))

    def next_epoch(self, epoch: int) -> int | None:
        """Return the first epoch from `epoch` on in which this site has a batch, or None if it has none at all."""
        epochs = range(epoch, max(epoch + 1, self.ledger.next_epoch))
        return next((later for later in epochs if self.batches_left(later)), None)

    def draw(self, epoch: int) -> Ranges:
        """Return the loader's next batch, which is empty if there is none."""
        batch = ranges.first(self._undrawn_by(epoch), self.batch_size)
        if not batch or (self.drops_last and ranges.size(batch) < self.batch_size):
            return []
        self._undrawn = ranges.without(self._undrawn, batch)
        self._drawn.append(batch)
        return batch

    def take_drawn(self) -> bool:
        """Note that the loader has yielded its oldest batch. Return whether that is still this site's to train."""
        self._latest = batch = self._drawn.popleft()
        self._in_step = ranges.union(self._in_step, batch)
        return bool(batch)

    @property
    def is_within_step(self) -> bool:
        return bool(self._in_step)

    def put_back_drawn(self) -> None:
        self._drawn.clear()
        self._find_undrawn()

    def put_back_skipped(self) -> None:
        """Take back all batches of this step but the last, because a script has read them without training on them."""
        self._in_step = ranges.common(self._in_step, self._latest)
        self._find_undrawn()

    def put_back_step(self) -> None:
        self._in_step = []
        self.put_back_drawn()

    def end_step(self) -> None:
        self._own_steps += 1
        self._stepped = ranges.union(self._stepped, self._in_step)
        self._in_step = []

    def skip_rest(self, epoch: int) -> None:
        """Count what is left of an epoch as done, as `drop_last` or an epoch that a hook has ended calls for."""
        self.put_back_drawn()
        self._stepped = ranges.union(self._stepped, self._in_step, self._undrawn_by(epoch))
        self._in_step = []
        self._find_undrawn()

    def wait_in(self, sync: Callable[[], None]) -> None:
        """Make a sync to which the site comes only because it can't train on."""
        self.is_waiting = True
        sync()
        self.is_waiting = False

    def report(self, sync: int, step: int, fragments: int, overlap_steps: int, is_leaving: bool) -> DataReport:
        """Describe the site's data to the sync that it starts after the run's `step`."""
        self._stepped_at_syncs.append(self._stepped)
        trained: Ranges = []
        while len(self._stepped_at_syncs) >= fragments:
            trained = ranges.common(self._stepped_at_syncs.popleft(), self._stepped)
        self._stepped = ranges.without(self._stepped, trained)
        coming = ranges.first(self._undrawn, overlap_steps * self.step_samples)
        reserved = ranges.union(self._in_step, coming, *self._drawn, *self._reported.values())
        self._reported[sync] = trained
        if self._own_steps:
            self._speed = min(1.0, self._own_steps / max(1, step - self._step_of_report))
        self.time_from(step)
        speed = 0.0 if is_leaving else self._speed
        return DataReport(trained, self._stepped, reserved, self.step_samples, speed, self.new_order)

    def time_from(self, step: int) -> None:
        """Measure the site's speed from this step of the run on."""
        self._own_steps = 0
        self._step_of_report = step

    def state(self) -> dict[str, Any]:
        # A sync that is still undecided is started again after a resume, and then reports its samples again.
        return {
            "ledger": self._plain_ledger,
            "in_step": self._in_step,
            "stepped": ranges.union(self._stepped, *self._reported.values()),
            "stepped_at_syncs": list(self._stepped_at_syncs),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._in_step = msgspec.convert(state["in_step"], Ranges)
        self._stepped = msgspec.convert(state["stepped"], Ranges)
        self._stepped_at_syncs = deque(msgspec.convert(state["stepped_at_syncs"], list[Ranges]))
        self._find_undrawn()
