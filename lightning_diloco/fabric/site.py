"""Shares a Fabric script's training data with the other sites."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler

from lightning_diloco.comm.groups import Groups
from lightning_diloco.engine.loop import TUNING_STEP, Loop
from lightning_diloco.patches import with_overrides
from lightning_diloco.store.data.assignment import Assignment, saved_ledger
from lightning_diloco.store.data.dealt_batches import DealtBatches, is_dealable, order_of
from lightning_diloco.store.data.ledger import DataLedger
from lightning_diloco.store.data.loaders import batch_size_of, sampler_of
from lightning_diloco.store.data.noise import keep_order_common, script_seeds, seed_for_site
from lightning_diloco.store.data.streams import StreamTurns
from lightning_diloco.store.data.undealt import UndealtLoader
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.transport import SiteData

# `_SharedLoader` is a mixin, and has this base only for type checking.
_Loader = DataLoader if TYPE_CHECKING else object


@dataclass(eq=False)
class _Source:
    """A loader from `setup_dataloaders`."""

    loader: DataLoader
    is_dealable: bool
    passes: int = 0
    batches: DealtBatches | None = None
    undealt: UndealtLoader | None = None


class FabricSite:
    """Gets a site its data and its noise.

    Only the first forward pass shows which loaders a script trains on. If that is one ordinary loader, it is dealt.
    `sync` makes a sync between two batches, and `is_training` tells a pass for training from an evaluation.
    """

    def __init__(
        self,
        store: StoreExchange,
        groups: Groups,
        training_shard: tuple[int, int],
        sync: Callable[[], None],
        is_training: Callable[[], bool],
    ) -> None:
        self._store = store
        self._training_shard = training_shard
        self._shard = groups.topology.data_shard(groups.rank)
        self._sync = sync
        self._is_training = is_training
        self._turns = StreamTurns(store, groups)
        self._loop: Loop | None = None
        self._seeds: tuple[int, int, int] | None = None
        # False until the site has been seeded, or has loaded a random state.
        self.has_own_noise = False
        # For each ordinary loader that is open before the site has joined: the samples that it deals to itself.
        self._candidates: list[Assignment | None] = []
        self._assignment: Assignment | None = None
        self._epoch = 0
        self._has_trained = False
        # True from a forward pass until its backward pass, which needs the weights to stay as they are.
        self.has_open_graph = False

    def share(self, loader: DataLoader, injects_sampler: bool) -> DataLoader:
        """Return a loader whose passes for training yield this site's part of the data."""
        keep_order_common(loader)
        source = _Source(loader, injects_sampler and is_dealable(loader, self._training_shard))
        return with_overrides(loader, _SharedLoader, read=staticmethod(lambda: self._read(source)))

    def data_for_joining(self) -> SiteData:
        if self._assignment is None and len(self._candidates) == 1:
            self._assignment = self._candidates[0]
        return SiteData(self._assignment, self._turns)

    def after_joining(self, loop: Loop) -> None:
        self._loop = loop
        self._turns.sync = self._sync
        if self._assignment and not self._assignment.is_in_use:
            self._assignment = None

    def before_forward(self) -> None:
        self.has_open_graph = True
        if self._loop and not self.has_own_noise:
            self.note_script_seeds()
            self.has_own_noise = True
            seed_for_site(self._store.number, self._loop.steps)
        if self._assignment and not self._has_trained:
            self._assignment.put_back_skipped()
        self._has_trained = True

    def note_script_seeds(self) -> tuple[int, int, int]:
        """Remember the script's random state, before the site's own replaces it."""
        self._seeds = self._seeds or script_seeds()
        return self._seeds

    def end_step(self) -> None:
        self.has_open_graph = False
        if self._assignment:
            self._assignment.end_step()

    def state(self) -> dict[str, Any] | None:
        if (assignment := self._assignment) is None:
            return None
        return assignment.state() | {"batch_size": assignment.batch_size, "epoch": self._epoch}

    def resume(self, state: dict[str, Any] | None) -> None:
        self.note_script_seeds()
        self._turns.has_resumed = True
        if state:
            ledger = saved_ledger(state)
            self._assignment = Assignment(self._store.number, ledger, state["batch_size"], False, 1, max_epochs=-1)
            self._assignment.restore(state)
            self._epoch = state["epoch"]

    def _read(self, source: _Source) -> Iterator[Any]:
        loop = self._loop
        if not self._is_training() or (loop and (loop.is_ending or loop.finished)):
            yield from source.loader
        elif loop is None:
            yield from self._read_while_joining(source)
        elif self._is_dealt(source):
            yield from self._read_dealt(source)
        else:
            yield from self._read_undealt(source)

    def _is_dealt(self, source: _Source) -> bool:
        """Return whether the run deals this loader. A script may set its loader up again, or resume without one."""
        if self._assignment is None or not source.is_dealable:
            return False
        return len(sampler_of(source.loader).dataset) == self._assignment.ledger.order.length

    def _read_while_joining(self, source: _Source) -> Iterator[Any]:
        own = self._own_assignment(source.loader) if source.is_dealable else None
        self._candidates.append(own)
        try:
            if own is None:
                yield from self._read_undealt(source)
                return
            batches = DealtBatches([source.loader], own, self._shard)
            count = 0
            for (batch,) in batches.read(lambda: self._epoch, self._steps):
                count += 1
                yield batch
                if self._loop:
                    break
        finally:
            self._candidates.remove(own)
        if self._is_dealt(source):
            source.batches = batches if own is self._assignment else None
            yield from self._read_dealt(source)
        elif self._loop:
            yield from islice(self._read_undealt(source), count, None)

    def _own_assignment(self, loader: Any) -> Assignment:
        store = self._store
        shards = max(store.expected_replicas, store.number + 1)
        batch_size = batch_size_of(loader) * self._shard[1]
        ledger = DataLedger(order_of(loader, shards)).dealt_ahead(TUNING_STEP * batch_size * shards, max_epochs=-1)
        drops_last = getattr(loader.batch_sampler, "drop_last", False)
        return Assignment(store.number, ledger, batch_size, drops_last, accumulation=1, max_epochs=-1)

    def _steps(self) -> int:
        return self._loop.steps if self._loop else 0

    def _read_dealt(self, source: _Source) -> Iterator[Any]:
        """Yield this site's part of the run's present epoch."""
        assignment, loop, loader = self._assignment, self._loop, source.loader
        assert assignment and loop
        assignment.batch_size = batch_size_of(loader) * self._shard[1]
        assignment.drops_last = getattr(loader.batch_sampler, "drop_last", False)
        source.batches = source.batches or DealtBatches([loader], assignment, self._shard)
        self._epoch = max(self._epoch, assignment.ledger.current_epoch)
        # Any pass may be the script's last, so a pass ends only with the run's epoch. That costs no sync, because the
        # next one comes later. An epoch that is shorter than a round leaves what is dealt late to the next.
        awaits_others = len(loader) >= loop.settings.sync_every
        while True:
            yield from (batch for (batch,) in source.batches.read(lambda: self._epoch, self._steps))
            if assignment.is_within_step and not self._has_trained:
                assignment.put_back_step()
                return
            assignment.skip_rest(self._epoch)
            is_unfinished = assignment.ledger.current_epoch <= self._epoch
            must_wait = is_unfinished if awaits_others else assignment.next_epoch(self._epoch) is None
            if not must_wait or loop.is_ending or loop.finished or self.has_open_graph:
                break
            assignment.wait_in(self._sync)
        self._epoch += 1

    def _read_undealt(self, source: _Source) -> Iterator[Any]:
        loader = source.loader
        turns = self._turns
        source.undealt = source.undealt or UndealtLoader(loader, turns, self.note_script_seeds())
        has_fixed_shard = self._store.replicas and isinstance(loader.sampler, DistributedSampler)
        if not has_fixed_shard:
            turns.identify_by_sampler(loader)
        with source.undealt.opening(source.passes):
            batches = source.undealt.open()
        source.passes += 1
        if has_fixed_shard:
            yield from batches
            return
        turns.start_pass(0)
        while own := turns.take(batches):
            yield own[0]


class _SharedLoader(_Loader):  # type: ignore[misc, valid-type]
    read: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.read()
