"""The samples that a run has yet to train, and the site that each is dealt to.

Every manifest holds the ledger after its sync, so samples leave the ledger together with the update that they made.
Nothing here reads a clock or a file.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Annotated

import msgspec

from lightning_diloco.storage.records import Count
from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.ranges import Ranges

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**53)]
# Epochs are dealt this many rounds ahead, so that even a site with much larger batches than expected has enough.
_ROUNDS_AHEAD = 8
_MOST_EPOCHS_AHEAD = 1000
# An epoch is dealt anew only if a site has less than this part of its due. Following every change in speed would
# cut the epoch into ever more ranges.
_FAIR_ENOUGH = 0.75


@dataclass(frozen=True)
class SampleOrder:
    """Gives every sample of every epoch a position.

    An epoch's permutation is split into shards as `DistributedSampler` splits it, and the shards lie end to end.
    Each site starts with one shard, so equal sites train on exactly the batches that DDP's ranks would.
    """

    length: Positive
    seed: int
    is_shuffled: bool
    shards: Annotated[int, msgspec.Meta(ge=1, le=100_000)]
    # The samples of a shard that are used. `limit_train_batches` makes this less than all.
    shard_limit: Positive

    @property
    def shard_length(self) -> int:
        return math.ceil(self.length / self.shards)

    @property
    def epoch_size(self) -> int:
        return min(self.length, self.shards * self.shard_limit)

    def start_of(self, epoch: int) -> int:
        return epoch * self.shards * self.shard_length

    def epoch_of(self, position: int) -> int:
        return position // self.start_of(1)

    def shard(self, epoch: int, number: int) -> Ranges:
        start = self.start_of(epoch) + number * self.shard_length
        count = min(len(range(number, self.length, self.shards)), self.shard_limit)
        return [(start, start + count)] if count else []

    def place_of(self, position: int) -> int:
        """Return where a position lies in its epoch's permutation."""
        number, offset = divmod(position % self.start_of(1), self.shard_length)
        return number + offset * self.shards

    def count_before(self, position: int) -> int:
        """Return how many samples of its epoch lie before a position. Shards that are one short leave gaps."""
        number, offset = divmod(position % self.start_of(1), self.shard_length)
        return number * (self.length // self.shards) + min(number, self.length % self.shards) + offset


def require_same_length(runs: SampleOrder, own: SampleOrder, url: str) -> None:
    if runs.length != own.length:
        raise ValueError(
            f"The run at {url} trains on a dataset of {runs.length} samples, and this site's has {own.length}. Give "
            "every site the same dataset. If each has data of its own, set `use_distributed_sampler=False` at all "
            "sites, and begin a run at a new URL."
        )


@dataclass(frozen=True)
class DataReport:
    """What a site says about its data at a sync."""

    # The samples whose update is complete with this sync.
    trained: Ranges = field(default_factory=list)
    # The samples whose update some fragments have yet to carry.
    partly_sent: Ranges = field(default_factory=list)
    # The samples that its loader has fetched, or will have fetched before it learns of this sync.
    reserved: Ranges = field(default_factory=list)
    step_samples: Positive = 1
    # The share of the run's latest steps that it has made itself. It is 0 for a site that is leaving.
    speed: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    # An epoch that the site can't begin, and the order of the loader that it has built anew for that epoch.
    new_order: tuple[Count, SampleOrder] | None = None

    @property
    def rate(self) -> float:
        return self.step_samples * self.speed


@dataclass(frozen=True)
class DataLedger:
    order: SampleOrder
    # The first epoch that has not been dealt.
    next_epoch: Count = 0
    # By replica.
    assigned: list[Ranges] = field(default_factory=list)
    # What no site was there to take.
    unassigned: Ranges = field(default_factory=list)
    # By replica: the samples of the rounds in which it blew up.
    rejected: list[Ranges] = field(default_factory=list)
    # The epoch from which `order` holds.
    ordered_since: Count = 0

    @property
    def remaining(self) -> Ranges:
        return ranges.union(self.unassigned, *self.assigned)

    @property
    def current_epoch(self) -> int:
        """The first epoch that has samples left."""
        return self.order.epoch_of(remaining[0][0]) if (remaining := self.remaining) else self.next_epoch

    def assigned_to(self, replica: int) -> Ranges:
        return self.assigned[replica] if replica < len(self.assigned) else []

    def is_complete(self, max_epochs: int) -> bool:
        return 0 <= max_epochs <= self.next_epoch and not self.remaining

    def without(self, done: Ranges) -> "DataLedger":
        return replace(
            self,
            assigned=[ranges.without(own, done) for own in self.assigned],
            unassigned=ranges.without(self.unassigned, done),
            rejected=[ranges.without(own, done) for own in self.rejected],
        )

    def up_to(self, max_epochs: int) -> "DataLedger":
        """Take back the epochs that were dealt beyond a new, lower limit."""
        if not 0 <= max_epochs < self.next_epoch:
            return self
        beyond = [(self.order.start_of(max_epochs), self.order.start_of(self.next_epoch))]
        return replace(self.without(beyond), next_epoch=max_epochs)

    def dealt_ahead(self, round_samples: int, max_epochs: int) -> "DataLedger":
        """Add the coming epochs, a shard to each site. All sites together train `round_samples` in a round."""
        lacking = _ROUNDS_AHEAD * round_samples - ranges.size(self.remaining)
        count = min(math.ceil(lacking / self.order.epoch_size), _MOST_EPOCHS_AHEAD)
        if max_epochs >= 0:
            count = min(count, max_epochs - self.next_epoch)
        epochs = range(self.next_epoch, self.next_epoch + count)
        if not epochs:
            return self
        added = ([self.order.shard(epoch, number) for epoch in epochs] for number in range(self.order.shards))
        assigned = [ranges.union(own or [], *new or []) for own, new in zip_longest(self.assigned, added)]
        return replace(self, next_epoch=epochs.stop, assigned=assigned)

    def after_sync(
        self,
        reports: Mapping[int, DataReport],
        counted: Collection[int],
        blown_up: Collection[int],
        sync_every: int,
        max_epochs: int,
    ) -> "DataLedger":
        """Return the ledger after a sync. `reports` are those of all sites that came, and the others lose their data.

        Only the training of the `counted` sites has reached the global weights.
        """
        ledger = self.without(ranges.union(*(reports[replica].trained for replica in counted)))
        for replica in blown_up:
            ledger = ledger._rejecting(replica, ranges.union(reports[replica].trained, reports[replica].partly_sent))
        for epoch, order in filter(None, (report.new_order for _, report in sorted(reports.items()))):
            if ledger.ordered_since < epoch == ledger.current_epoch:
                ledger = DataLedger(order, next_epoch=epoch, ordered_since=epoch)
        staying = {replica: report for replica, report in sorted(reports.items()) if report.rate}
        round_samples = sync_every * sum(report.step_samples for report in staying.values())
        return ledger.dealt_ahead(round_samples, max_epochs)._dealt_to(staying)

    def _rejecting(self, replica: int, samples: Ranges) -> "DataLedger":
        """Note that a site blew up on these samples. Those on which a second site blew up are given up.

        Otherwise one sample that holds a NaN would keep the run from ever ending.
        """
        rejected = self.rejected + [[]] * (replica + 1 - len(self.rejected))
        elsewhere = ranges.union(*rejected[:replica], *rejected[replica + 1 :])
        rejected[replica] = ranges.union(rejected[replica], ranges.common(samples, self.remaining))
        return replace(self, rejected=rejected).without(ranges.common(samples, elsewhere))

    def _dealt_to(self, sites: Mapping[int, DataReport]) -> "DataLedger":
        remaining = self.remaining
        if not (sites and remaining):
            return replace(self, assigned=[], unassigned=remaining)
        pieces: dict[int, Ranges] = {replica: [] for replica in sites}
        for epoch in range(self.order.epoch_of(remaining[0][0]), self.next_epoch):
            span = self.order.start_of(epoch), self.order.start_of(epoch + 1)
            held = {replica: ranges.between(self.assigned_to(replica), *span) for replica in sites}
            for replica, own in _share_out(ranges.between(remaining, *span), held, sites).items():
                pieces[replica] += own
        assigned = [ranges.union(pieces.get(replica, [])) for replica in range(max(sites) + 1)]
        # The fault may be the site's and not the samples', so another site gets to try them.
        for replica, rejected in enumerate(self.rejected):
            others = [other for other in sites if other != replica]
            if replica in sites and others and (moved := ranges.common(rejected, assigned[replica])):
                soundest = min(others, key=lambda other: sum(map(ranges.size, self.rejected[other : other + 1])))
                assigned[replica] = ranges.without(assigned[replica], moved)
                assigned[soundest] = ranges.union(assigned[soundest], moved)
        return replace(self, assigned=assigned, unassigned=[])


def _share_out(samples: Ranges, held: dict[int, Ranges], sites: Mapping[int, DataReport]) -> dict[int, Ranges]:
    """Split the rest of one epoch so that all sites finish it together, and move as few samples as that takes."""
    per_rate = ranges.size(samples) / sum(report.rate for report in sites.values())
    due = {replica: per_rate * report.rate for replica, report in sites.items()}
    free = ranges.without(samples, *held.values())
    if not free and all(ranges.size(held[replica]) >= _FAIR_ENOUGH * due[replica] for replica in sites):
        return held
    for replica, report in sites.items():
        spare = ranges.without(held[replica], report.trained, report.partly_sent, report.reserved)
        surplus = ranges.last(spare, math.floor(ranges.size(held[replica]) - due[replica]))
        if ranges.size(surplus) >= report.step_samples:
            held[replica] = ranges.without(held[replica], surplus)
            free = ranges.union(free, surplus)
    lacking = {replica: due[replica] - ranges.size(held[replica]) for replica in sites}
    for replica in sorted(sites, key=lambda replica: -lacking[replica]):
        taken = ranges.first(free, max(math.ceil(lacking[replica]), sites[replica].step_samples))
        held[replica] = ranges.union(held[replica], taken)
        free = ranges.without(free, taken)
    return held
