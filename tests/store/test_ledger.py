"""The dealing of data as a pure state machine, under seeded joins, deaths and delays."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest
from torch.utils.data import DistributedSampler

from lightning_diloco.store.data import ranges
from lightning_diloco.store.data.assignment import Assignment
from lightning_diloco.store.data.ledger import DataLedger, DataReport, SampleOrder

SYNC_EVERY = 6


def as_ranges(numbers):
    return ranges.union([(number, number + 1) for number in numbers])


@pytest.mark.parametrize("seed", range(20))
def test_ranges_behave_as_sets(seed):
    chooser = random.Random(seed)
    first, second = (set(chooser.sample(range(40), chooser.randrange(40))) for _ in range(2))
    a, b, count = as_ranges(first), as_ranges(second), chooser.randrange(45)
    assert ranges.union(a, b) == as_ranges(first | second)
    assert ranges.common(a, b) == as_ranges(first & second)
    assert ranges.without(a, b) == as_ranges(first - second)
    assert list(ranges.positions(ranges.first(a, count))) == sorted(first)[:count]
    assert list(ranges.positions(ranges.last(a, count))) == sorted(first)[::-1][:count][::-1]


def test_the_first_shards_are_those_of_distributed_sampler():
    order = SampleOrder(10, 0, False, 3, 10)
    shards = [[order.place_of(position) for position in ranges.positions(order.shard(2, n))] for n in range(3)]
    padded = [list(DistributedSampler(range(10), 3, n, shuffle=False)) for n in range(3)]
    assert shards == [padded[0], padded[1][:-1], padded[2][:-1]]


def test_a_sync_by_hand():
    ledger = DataLedger(SampleOrder(100, 0, True, 2, 100)).dealt_ahead(100, max_epochs=1)
    fast, slow = DataReport([(0, 15)]), DataReport([(50, 55)], reserved=[(55, 60)], speed=1 / 3)
    after = ledger.after_sync({0: fast, 1: slow}, [0, 1], [], SYNC_EVERY, 1)
    assert after.assigned == [[(15, 50), (75, 100)], [(55, 75)]]  # 60 and 20 of the 80 that are left
    assert ledger.after_sync({0: fast}, [0], [], SYNC_EVERY, 1).assigned == [[(15, 100)]]


def test_samples_on_which_two_sites_blow_up_are_given_up():
    ledger = DataLedger(SampleOrder(100, 0, True, 2, 100)).dealt_ahead(100, max_epochs=1)
    once = ledger.after_sync({0: DataReport([(0, 5)]), 1: DataReport([(50, 55)])}, [1], [0], SYNC_EVERY, 1)
    assert ranges.common(once.assigned[1], [(0, 5)]) == [(0, 5)]
    twice = once.after_sync({0: DataReport([(5, 10)]), 1: DataReport([(0, 3), (55, 57)])}, [0], [1], SYNC_EVERY, 1)
    assert twice.remaining == [(3, 5), (10, 50), (55, 100)]


@dataclass
class SimulatedSite:
    data: Assignment
    steps: int
    prefetch: int
    # By fragment: the samples that it has trained since it last sent that fragment.
    unsent: list
    drawn: list

    def train(self, steps, max_epochs):
        for _ in range(min(steps, self.steps)):
            while len(self.drawn) <= self.prefetch and (batch := self.data.draw(max_epochs)):
                self.drawn.append(batch)
            if self.drawn and (batch := self.drawn.pop(0), self.data.take_drawn())[1]:
                self.data.end_step()
                for samples in self.unsent:
                    samples += ranges.positions(batch)


def simulate(seed, most_sites, length, max_epochs, fragments=1, risk=0.03):
    """Return how often each sample reached each fragment, the most ranges in a ledger, and the samples cut off."""
    chooser = random.Random(seed)
    order = SampleOrder(length, 0, True, chooser.randint(1, most_sites), length)
    ledger = DataLedger(order).dealt_ahead(1, max_epochs)
    sites, counts, most_ranges, sync = {}, [Counter() for _ in range(fragments)], 0, 0
    cut_off = 0
    while not ledger.is_complete(max_epochs):
        assert sync < 3000
        for replica in range(most_sites):
            if replica in sites and chooser.random() < risk:
                cut_off += max(map(len, sites.pop(replica).unsent))
            elif replica not in sites and chooser.random() < 0.3:
                data = Assignment(replica, ledger, chooser.choice([1, 2, 8]), False, 1, max_epochs)
                data.time_from(sync * SYNC_EVERY)
                steps, prefetch = chooser.choice([2, 6, 6]), chooser.choice([0, 4])
                sites[replica] = SimulatedSite(data, steps, prefetch, [[] for _ in counts], [])
        reports = {}
        for replica, site in sites.items():
            site.train(SYNC_EVERY, max_epochs)
            report = site.data.report(sync, (sync + 1) * SYNC_EVERY, fragments, 0, is_leaving=False)
            if chooser.random() > risk:  # otherwise it comes too late
                reports[replica] = report
        counted = [replica for replica in reports if chooser.random() > risk]
        ledger = ledger.after_sync(reports, counted, [], SYNC_EVERY, max_epochs)
        assert ranges.size(ledger.remaining) == sum(map(ranges.size, [ledger.unassigned, *ledger.assigned]))
        for replica, site in sites.items():
            site.data.follow(ledger, sync + 1)
            if replica in counted:
                counts[sync % fragments].update(site.unsent[sync % fragments])
                site.unsent[sync % fragments] = []
            else:
                site.data.forget_training()
                cut_off += max(map(len, site.unsent))
                site.unsent = [[] for _ in counts]
        most_ranges, sync = max(most_ranges, sum(map(len, ledger.assigned))), sync + 1
    everything = ranges.union(*(order.shard(e, n) for e in range(max_epochs) for n in range(order.shards)))
    assert ranges.size(everything) == length * max_epochs
    return [[count[position] for position in ranges.positions(everything)] for count in counts], most_ranges, cut_off


@pytest.mark.parametrize(
    ("sites", "length", "epochs", "seeds"), [(1, 97, 3, 8), (3, 41, 30, 8), (4, 5003, 2, 8), (100, 20_011, 2, 2)]
)
def test_every_sample_counts_once(sites, length, epochs, seeds):
    for seed in range(seeds):
        (counts,), most_ranges, _ = simulate(seed, sites, length, epochs)
        assert set(counts) == {1}, seed
        assert most_ranges <= 12 * sites * epochs, seed


@pytest.mark.parametrize("seed", range(8))
def test_with_fragments_every_sample_reaches_each_and_only_rounds_in_flight_repeat(seed):
    counts, _, cut_off = simulate(seed, 4, 3001, 2, fragments=3, risk=0.01)
    assert all(min(each) == 1 and sum(each) <= len(each) + cut_off for each in counts)
    counts, _, _ = simulate(seed, 4, 3001, 2, fragments=3, risk=0)
    assert all(set(each) == {1} for each in counts)
