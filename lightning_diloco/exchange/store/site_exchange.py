"""The exchange of a site. Each rank holds its share of the outer state, and moves its share of the slices."""

import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.exchange.store.clock import Clock, Stopped
from lightning_diloco.exchange.store.joining import Joining
from lightning_diloco.exchange.store.notices import Notices, describe_traffic
from lightning_diloco.exchange.store.options import StoreExchange
from lightning_diloco.exchange.store.pacing import Pacer
from lightning_diloco.exchange.store.payloads import pack
from lightning_diloco.exchange.store.profiles import Driver, profile_of
from lightning_diloco.exchange.store.records import DIFFERENT, DIVERGED, EMPTY, OUTLIER, Head, Marker
from lightning_diloco.exchange.store.run_files import RunFiles
from lightning_diloco.exchange.store.site import NoneFiniteError, Site, SiteOptions
from lightning_diloco.exchange.store.site_ranks import SiteRanks
from lightning_diloco.exchange.store.spool import Spool
from lightning_diloco.outer.buffers import NamedTensors
from lightning_diloco.outer.global_weights import GlobalWeights
from lightning_diloco.outer.header import Flag
from lightning_diloco.outer.outliers import Movement, OutlierGuard
from lightning_diloco.outer.protocol import (
    DivergedError,
    Offer,
    Outcome,
    PreemptedError,
    Progress,
    Requests,
    Sync,
    Timing,
)
from lightning_diloco.outer.rule import Ending
from lightning_diloco.outer.schedule import Slot
from lightning_diloco.outer.segment import Ownership
from lightning_diloco.outer.settings import Settings
from lightning_diloco.replica.placement import LocalParameter
from lightning_diloco.storage.folder import Folder


@dataclass(frozen=True)
class _Upload:
    """A sync that has left lives in the store, so a save neither waits for it nor keeps it."""

    result: Callable[[], Outcome]

    def settle(self) -> None:
        return None


class SiteExchange:
    weighs_by_samples = steps_can_jump = True
    steps_to_agree = 1

    def __init__(
        self,
        store: StoreExchange,
        model: nn.Module,
        parameters: Sequence[LocalParameter],
        optimizers: Sequence[Optimizer],
        groups: Groups,
        settings: Settings,
        requests: Requests,
        driver: Driver,
    ) -> None:
        if len(set(groups.world.gather_objects((store.replica, store.replicas)))) > 1:
            raise ValueError("The ranks of this job differ in `replica` or `replicas`. They number jobs, not ranks.")
        self._optimizers, self._groups, self.settings, self._driver = optimizers, groups, settings, driver
        self.replica, self.replicas, self._schedule = store.replica, store.replicas, settings.schedule
        # Not staged: an upload is encoded at its start, so overlap needs no second copy of the pseudo-gradient.
        self.weights = GlobalWeights(model, parameters, groups, settings, Ownership(0, 1, sends_updates=False))
        self.guard = OutlierGuard(None)  # the run's own is a part of its manifests
        options = SiteOptions(
            replica=store.replica,
            min_replicas=store.min_replicas,
            grace=store.grace_seconds,
            rounds_per_snapshot=store.snapshot_every_n_rounds,
            outlier_factor=settings.outlier_factor,
        )
        self._site = Site(RunFiles(Folder(store.url, store.storage_options), Clock()), options, uuid.uuid4().hex)
        self._ranks = SiteRanks(groups, self._site, requests)
        self._pacer, self._is_first = Pacer(self._site, self._schedule.steps_between_syncs), groups.rank == 0
        # What the model has been given: the place in the run, once the site has joined, its digests and its buffers.
        self._head: Head | None = None
        self._digests: list[str] = []
        self._buffers: NamedTensors = {}
        # By fragment, the steps since it last became `G`.
        self._steps_since: dict[int, int] = {}
        self._reported: Counter[str] = Counter()
        self._is_hurried = self._is_lagging = False
        self._idle_since: float | None = None

    def join(self, step: int, settings: Mapping[str, Any]) -> Outcome:
        profile = profile_of(self._optimizers, self._driver, is_fresh=not (step or self._driver.first_global_step()))
        self._notices = Notices(self._site, profile)
        self._ranks.begin_waiting(Flag.PREEMPT)  # a requeue waits for a step to save
        joining = Joining(self._site, self._ranks, self.weights, self._groups, self.settings, step)
        changed = joining.enter({"replicas": self.replicas, **settings}, profile, self._driver)
        self.settings, self._schedule = joining.settings, joining.settings.schedule
        self.weights.follow_rule(self.settings.rule())
        self._follower, self._state = joining.follower, joining.state
        self._holdings, self._base = joining.holdings, joining.base
        self._ranks.on_first(self._notices.publish_profile)
        self._follower.serve(self._answer_others, self._notices.note_missed if self._is_first else lambda: None)
        head = self._follower.head
        if self._is_first:
            self._site.files.clock.spawn(self._watch)
            self._notices.note_joined(self._follower.run, head)
        self._steps_since = {} if step else dict.fromkeys(range(self._schedule.fragments), 0)
        # What still equals the run's weights keeps the local steps of the site's checkpoint.
        fragments = {head.plan.fragment_of[name] for name in changed}
        outcome = self._hand_over(set(range(self._schedule.fragments)) if head.manifest.step > step else fragments)
        if outcome.fragments:
            self.weights.clear_error_feedback()
        return outcome

    def poll(self, step: int, next_sync: int) -> Progress:
        closing_step, has_results, is_fenced, is_needed = self._ranks.agree(*self._observe(step, next_sync))
        self._steps_since = {fragment: steps + 1 for fragment, steps in self._steps_since.items()}
        if is_fenced:
            gather_or_raise(self._groups.replica, self._site.lease.check)
        if is_needed:
            self._answer_others()
        self._is_hurried, self._idle_since = bool(closing_step), time.perf_counter()
        return Progress(closing_step, bool(closing_step or has_results), self._ranks.flags)

    def start(self, slot: Slot, offer: Offer) -> _Upload:
        state, head, uploads = self._state, self._follower.head, Spool()
        segments = self.weights.fragments[slot.fragment]
        moving = {name for segment in segments for name in segment.names if name not in segment.frozen_names}
        by_rank = self._ranks.gather((offer._replace(changed_buffers={}), moving, bool(offer.changed_buffers)))
        offers, moved = [its[0] for its in by_rank], state.model.mask(set().union(*(its[1] for its in by_rank)))
        marker, square = self._marker(slot, offers), 0.0
        if slot.ending is Ending.UNDO_MOMENTUM:
            marker = replace(marker, moved=moved)
        if not marker.exclusion:
            state.refresh()
            square = self._holdings.encode(state, state.model.sync_slices(moved, head.plan), uploads)
            share_bytes = sum(segment.weights.nbytes for segment in self.weights.segments)
            self._site.transfers.limit_memory(share_bytes, max(uploads.sizes.values(), default=1))
            changed = self._holdings.whole_buffers(offer.changed_buffers) if any(its[2] for its in by_rank) else {}
            if changed:
                uploads.put(0, pack({"buffer": changed}))
            marker = replace(marker, moved=moved, has_buffers=bool(changed))
        sums = self._ranks.gather((len(uploads.sizes), sum(uploads.sizes.values()), square))
        slices, size, square = map(sum, zip(*sums, strict=True))
        if self._is_first:
            loss = {"loss": marker.loss_sum / marker.loss_count} if marker.loss_count else {}
            speed = 1 / marker.pace if marker.pace else None
            self._notices.note_status(steps_per_second=speed, pseudo_gradient_norm=math.sqrt(square), **loss)
            if self._is_hurried:
                self._notices.note_cut_short(head)
        self._pacer.note_transfer(self._follower.offer(slot.number, marker, uploads, slices, self._is_hurried))
        self._is_lagging, self._idle_since = self._is_hurried, time.perf_counter()
        return _Upload(partial(self._complete, slot, marker, size))

    def end(self, step: int) -> Outcome:
        """Ends the run for all sites. One that is out of time only leaves it."""
        if self._head is None:
            return Outcome(self._schedule.syncs_by(step), step)
        self._ranks.agree()
        if not self._ranks.flags & Flag.OUT_OF_TIME:
            return self._follow(partial(self._follower.end, step, self._driver.why_stopping()), step)
        outcome = self._follow(self._follower.take_all_offered, step, set(range(self._schedule.fragments)))
        self._ranks.on_first(self._follower.leave)
        return outcome

    def rebase(self, names: Collection[str]) -> bool:
        """`G` is the run's, and no site's to write."""
        return False

    def check_can_rewind(self) -> None:
        raise ValueError("With `exchange` the store holds the outer state. Restore only the inner optimizer's.")

    def describe(self, step: int) -> str:
        return f"joined at step {step} as replica {self.replica} of {self.replicas}, with"

    def summarize(self, steps: int, bytes_sent: float) -> list[str]:
        """Collective."""
        totals = self._head.manifest.totals if self._head else []
        shares = (f"replica {replica} {total / (sum(totals) or 1):.0%}" for replica, total in enumerate(totals))
        traffic = sum(self._ranks.gather(self._site.files.activity.totals.copy()), Counter[str]())
        return [f"Shares of the samples that the run accepted: {', '.join(shares)}.", describe_traffic(traffic)]

    def close(self) -> None:
        self._site.files.clock.stop(patience=0)
        self._pacer.wake()
        self._site.files.clock.stop(patience=5)
        if self._head is not None:
            self._state.release()
            self._holdings.release()

    def _watch(self) -> None:
        try:
            self._pacer.watch()
        except Stopped:
            self._follower.leave()

    def _observe(self, step: int, next_sync: int) -> tuple[int, bool, bool, bool]:
        """On the first rank: the step to jump to, and whether results wait, the job is fenced, or others need it."""
        if not self._is_first or self._head is None:
            return 0, False, False, False
        if self._idle_since is not None:
            self._pacer.note_step(time.perf_counter() - self._idle_since)
        self._pacer.announce()  # only now, so that nobody waits for a site that can't step
        # With overlap, a site that lags might never reach the step at which a sync is due.
        has_results = self._is_lagging and next_sync > self._head.manifest.next_sync and not self._pacer.is_transferring
        is_needed = bool(self._site.lease.needs)
        return self._pacer.closing_step(next_sync, step), has_results, self._site.lease.is_fenced, is_needed

    def _answer_others(self) -> None:
        follower, needs = self._follower, self._site.lease.needs
        if need := self._ranks.share(needs.popleft() if needs else None):
            if need.parameters:
                self._base.give(follower.run, self._state.model.named(need.parameters))
            else:
                follower.snapshots.start(follower.run, follower.head)

    def _marker(self, slot: Slot, offers: Sequence[Offer]) -> Marker:
        head, state, topology = self._follower.head, self._state, self._groups.topology
        # The ranks of a pipeline or a tensor group have all seen the same batches.
        readers = [offers[rank] for rank in topology.partition(["data"])[0]]
        headers, samples = [offer.header for offer in offers], sum(offer.samples for offer in readers)
        movement = Movement.of_all(header.movement for header in headers)
        names = [n for n in state.model.named(head.manifest.tracked) if head.plan.fragment_of[n] == slot.fragment]
        if not state.is_intact(names):
            base, exclusion = "", DIFFERENT
        elif self._follower.is_under_way(slot.fragment):  # its `G` is about to move
            base, exclusion = "", EMPTY
        else:
            base = state.digests(head)[slot.fragment]
            exclusion = DIVERGED if not all(header.finite for header in headers) else "" if samples else EMPTY
        is_stopping = slot.is_closing or any(header.flags & Flag.STOP for header in headers)
        is_leaving = any(header.flags & Flag.OUT_OF_TIME for header in headers)
        # Not known for a round that began before the site's checkpoint.
        steps = self._steps_since.get(slot.fragment, 0)
        return Marker(
            self.replica,
            0,
            min(slot.step, self._schedule.step_of(slot.number)),
            base,
            exclusion=exclusion,
            samples=samples,
            batch=samples / len(readers) / steps if steps else 0.0,
            pace=self._pacer.pace,
            stop=self._driver.why_stopping() if is_stopping and not is_leaving else "",
            loss_sum=sum(offer.header.loss_sum for offer in readers),
            loss_count=sum(offer.header.loss_count for offer in readers),
            first_batch=offers[0].first_batch,
            movement=list(movement) if movement.steps else [],
            profile=self._notices.checksum,
        )

    def _complete(self, slot: Slot, own: Marker, bytes_sent: int) -> Outcome:
        outcome = self._follow(partial(self._follower.complete, slot.number), slot.step)
        manifest, notes = self._follower.head.manifest, self._state.notes
        if manifest.final:
            return outcome
        members = [member for member in manifest.members if member.replica not in notes.damaged]
        if self.replica not in (member.replica for member in members) or manifest.next_sync > slot.number + 1:
            self.weights.clear_error_feedback()
        diverged = {m.replica for m in (*manifest.left_out, own) if m.exclusion == DIVERGED}
        totals = self._site.files.activity.totals.copy()
        spent, self._reported = totals - self._reported, totals
        carried = sum(self._ranks.gather(spent["sync bytes up"] + spent["sync bytes down"]))
        paces = {marker.replica: marker.pace for marker in manifest.attending if marker.pace}
        sync = Sync(
            self._schedule.fragment_of(manifest.next_sync - 1),
            manifest.step,
            diverged=tuple(sorted(diverged)),
            outliers=tuple(marker.replica for marker in manifest.left_out if marker.exclusion == OUTLIER),
            loss_sum=sum(member.loss_sum for member in members),
            loss_count=sum(member.loss_count for member in members),
            norm_squared=notes.norm_squared,
            drift_squared=notes.drift_squared,
            bytes_sent=bytes_sent,
            ending=self._follower.head.ending,
            samples={replica: 0 for replica in range(self.replicas)} | {m.replica: m.samples for m in members},
            first_batches=tuple(member.first_batch for member in members),
            timing=Timing(spent["upload"] + spent["download"], spent["waiting"], paces, carried),
        )
        return replace(outcome, sync=sync)

    def _follow(self, action: Callable[[], None], step: int, fragments: Collection[int] = ()) -> Outcome:
        """Let the follower move `G`, and hand the model what has moved."""
        self._ranks.begin_waiting(Flag.PREEMPT | Flag.REQUEUE)
        try:
            action()
        except NoneFiniteError:
            raise DivergedError(step) from None
        except (PreemptedError, TimeoutError):  # the site will save, and `x` must not lag behind a `G` that has moved
            outcome = self._hand_over(self._moved_fragments())
            self.weights.apply(outcome.fragments, outcome.buffers)
            raise
        return self._hand_over({*fragments, *self._moved_fragments()})

    def _moved_fragments(self) -> set[int]:
        assert self._head is not None
        head, count = self._follower.head, self._schedule.fragments
        passed = range(self._head.manifest.next_sync, head.manifest.next_sync)[:count]
        digests = zip(self._digests, self._state.digests(head), strict=False)
        repaired = {fragment for fragment, (before, now) in enumerate(digests) if before != now}
        return {*map(self._schedule.fragment_of, passed), *repaired}

    def _hand_over(self, fragments: set[int]) -> Outcome:
        """Make `G` this rank's share of `x`. The loop then spreads it, and adopts the buffers."""
        head, state = self._follower.head, self._state
        new = {name: value for name, value in state.buffers.items() if value is not self._buffers.get(name)}
        buffers = self._holdings.own_buffers(self._ranks.share(new))
        if head.manifest.final:
            fragments = set(range(self._schedule.fragments))
        elif any(self._ranks.gather(bool(buffers))):
            fragments = fragments | {self._schedule.last_fragment}
        self.weights.write_shares(fragments)
        self.weights.take_brakes(state.brakes)
        self._steps_since |= dict.fromkeys(fragments, 0)
        if self._is_first and head != self._head:
            self._notices.note_head(head, state.notes.damaged if self._head else frozenset())
            self._pacer.wake()
        self._head, self._digests, self._buffers = head, state.digests(head), state.buffers
        self._idle_since = self._idle_since and time.perf_counter()
        last = head.manifest
        is_ending = last.final or any(marker.stop for marker in last.attending)
        return Outcome(last.next_sync, last.step, fragments, buffers, None, self._ranks.flags, is_ending, last.final)
