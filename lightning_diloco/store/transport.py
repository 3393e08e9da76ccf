"""The transport of a site. Each rank holds its share of the outer state, and moves its share of the slices."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_diloco.algorithm.guard import Movement, OutlierGuard
from lightning_diloco.algorithm.rule import Ending
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.engine.transport import (
    Contribution,
    PeerProgress,
    PreemptedError,
    SyncReport,
    SyncResult,
    SyncTiming,
)
from lightning_diloco.names import counted
from lightning_diloco.replica.placement import LocalParameter
from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.folder import Folder
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import DIFFERENT, DIVERGED, EMPTY, OUTLIER, Marker, RunPosition
from lightning_diloco.store.bucket.spool import Spool
from lightning_diloco.store.data.assignment import Assignment
from lightning_diloco.store.data.streams import StreamTurns
from lightning_diloco.store.joining import Joining
from lightning_diloco.store.numbering import job_origin
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.profiles import profile_of
from lightning_diloco.store.protocol.accounts import is_counted
from lightning_diloco.store.protocol.pacing import Pacer
from lightning_diloco.store.protocol.site import Site, SiteOptions
from lightning_diloco.store.site_log import SiteLog, describe_totals
from lightning_diloco.store.site_ranks import SiteRanks
from lightning_diloco.store.tensors.payloads import pack
from lightning_diloco.tasks import Cancelled
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.merging import NamedTensors
from lightning_diloco.weights.segment import Ownership


@dataclass(frozen=True)
class SiteData:
    """How a site shares the training data with the others. A program whose loaders are unknown sets neither field."""

    # Set if the run can deal the data.
    assignment: Assignment | None = None
    stream_turns: StreamTurns | None = None


@dataclass(frozen=True)
class _PendingSync:
    """A sync that has been started. It lives in the store, so a save neither waits for it nor includes it."""

    result: Callable[[], SyncResult]

    def settle(self) -> None:
        return None


class StoreTransport:
    is_site = True

    def __init__(
        self,
        store: StoreExchange,
        model: nn.Module,
        parameters: Sequence[LocalParameter],
        optimizers: Sequence[Optimizer],
        groups: Groups,
        settings: Settings,
        front_end: FrontEnd,
        data: SiteData,
    ) -> None:
        if len(set(groups.world.gather_objects((store.replica, store.replicas)))) > 1:
            raise ValueError("The ranks of this job differ in `replica` or `replicas`. They number jobs, not ranks.")
        self._optimizers = optimizers
        self._groups = groups
        self.settings = settings
        self._front_end = front_end
        self._store = store
        self.replica = store.number
        self.replicas = store.expected_replicas
        self._assignment = data.assignment
        self._stream_turns = data.stream_turns
        self._has_begun_run = False
        self._schedule = settings.schedule
        # An upload is encoded as soon as its sync starts, so overlap needs no second copy of the pseudo-gradient.
        self.weights = GlobalWeights(model, parameters, groups, settings, Ownership(0, 1, sends_updates=False))
        self.guard = OutlierGuard(None)  # the state of the run's real guard is in the manifests
        options = SiteOptions(
            replica=store.number,
            min_replicas=store.min_replicas,
            grace=store.grace_seconds,
            rounds_per_snapshot=store.snapshot_every_n_rounds,
            outlier_factor=settings.outlier_factor,
        )
        self._site = Site(RunFiles(Folder(store.url, store.storage_options), Clock()), options, store.job_token())
        self._site.lease.note(origin=job_origin())
        self._ranks = SiteRanks(groups, self._site, front_end.requests)
        self._pacer = Pacer(self._site, self._schedule.steps_between_syncs)
        self._is_first = groups.rank == 0
        # The position, digests and buffers last handed to the model. The position is None until the site has joined.
        self._head: RunPosition | None = None
        self._digests: list[str] = []
        self._buffers: NamedTensors = {}
        # By fragment: the number of steps since its local weights were last set to `G`.
        self._steps_since: dict[int, int] = {}
        self._reported: Counter[str] = Counter()
        self._is_cut_short = self._is_lagging = False
        self._idle_since: float | None = None

    def join(self, step: int, settings: Mapping[str, Any]) -> SyncResult:
        is_fresh = not (step or self._front_end.first_global_step())
        profile = profile_of(self._optimizers, is_fresh)
        self._site_log = SiteLog(self._site, profile)
        self._ranks.begin_waiting(Flag.PREEMPT)  # a requeue doesn't end this wait, because its save needs a step
        joining = Joining(self._site, self._ranks, self.weights, self._groups, self.settings, step, self._assignment)
        changed = joining.enter(self._store, settings, profile, self._front_end)
        self.settings = joining.settings
        self._schedule = joining.settings.schedule
        self.weights.follow_rule(self.settings.rule)
        self._follower = joining.follower
        self._state = joining.state
        self._local_state = joining.local_state
        self._has_begun_run = joining.has_begun_run
        self._ranks.on_first(self._site_log.publish_profile)
        self._follower.set_callbacks(
            self._answer_others, self._site_log.note_missed if self._is_first else lambda: None
        )
        head = self._follower.head
        if self._assignment and head.manifest.ledger is None:
            self._assignment.is_in_use = False
            self._assignment = None
        if self._is_first:
            self._site.files.clock.spawn(self._watch)
            self._site_log.note_joined(self._follower.run, head)
        self._steps_since = {} if step else dict.fromkeys(range(self._schedule.fragments), 0)
        # A fragment whose `G` already equals the run's keeps the local steps from the site's checkpoint.
        fragments = {head.plan.fragment_of[name] for name in changed}
        result = self._update_model(set(range(self._schedule.fragments)) if head.manifest.step > step else fragments)
        if result.fragments:
            self.weights.clear_error_feedback()
        if self._assignment:
            self._assignment.time_from(max(step, result.step))
            # A sync that was decided after the site's save, and with it, has taken nothing away.
            if result.fragments and not (head.manifest.step <= step and self._was_counted):
                self._assignment.forget_training()
        return result

    def poll(self, step: int, next_sync: int) -> PeerProgress:
        closing_step, has_results, is_lost, is_needed = self._ranks.agree(*self._observe(step, next_sync))
        self._steps_since = {fragment: steps + 1 for fragment, steps in self._steps_since.items()}
        if is_lost:
            gather_or_raise(self._groups.replica, self._site.lease.check)
        if is_needed:
            self._answer_others()
        self._is_cut_short = bool(closing_step)
        self._idle_since = time.perf_counter()
        return PeerProgress(closing_step, bool(closing_step or has_results), self._ranks.flags)

    def start(self, planned: PlannedSync, contribution: Contribution) -> _PendingSync:
        state = self._state
        head = self._follower.head
        uploads = Spool()
        segments = self.weights.fragments[planned.fragment]
        moving = {name for segment in segments for name in segment.names if name not in segment.frozen_names}
        own = contribution._replace(changes={}), moving, bool(contribution.changes)
        by_rank = self._ranks.gather(own)
        contributions = [rank_contribution for rank_contribution, _, _ in by_rank]
        moved = state.model.mask(set().union(*(names for _, names, _ in by_rank)))
        has_changed_buffers = any(has_changed for _, _, has_changed in by_rank)
        marker = self._marker(planned, contributions)
        square = 0.0
        if planned.ending is Ending.UNDO_MOMENTUM:
            marker = replace(marker, moved=moved)
        if not marker.exclusion:
            state.refresh()
            square = self._local_state.encode(state, state.model.sync_slices(moved, head.plan), uploads)
            share_bytes = sum(segment.weights.nbytes for segment in self.weights.segments)
            self._site.transfers.limit_memory(share_bytes, max(uploads.sizes.values(), default=1))
            changed = self._local_state.whole_changes(contribution.changes) if has_changed_buffers else {}
            if changed:
                uploads.put(0, pack(changed))
            marker = replace(marker, moved=moved, has_buffers=bool(changed))
        sums = self._ranks.gather((len(uploads.sizes), sum(uploads.sizes.values()), square))
        slices, size, square = map(sum, zip(*sums, strict=True))
        if self._is_first:
            loss = {"loss": marker.loss_sum / marker.loss_count} if marker.loss_count else {}
            speed = 1 / marker.pace if marker.pace else None
            # A sync without steps, such as a run's last, leaves the figures of the round before.
            norm = {"pseudo_gradient_norm": math.sqrt(square)} if square else {}
            self._site_log.note_status(steps_per_second=speed, **norm, **loss)
            if self._is_cut_short:
                self._site_log.note_cut_short(head)
        self._pacer.note_transfer(
            self._follower.start_sync(planned.number, marker, uploads, slices, self._is_cut_short)
        )
        self._is_lagging = self._is_cut_short
        self._idle_since = time.perf_counter()
        return _PendingSync(partial(self._complete, planned, marker, size))

    def end(self, step: int) -> SyncResult:
        """End the run for all sites. A site that has only run out of time leaves the run instead."""
        if self._head is None:
            return SyncResult(self._schedule.syncs_by(step), step)
        self._ranks.agree()
        if not self._ranks.flags & Flag.OUT_OF_TIME:
            return self._follow(partial(self._follower.end, step, self._front_end.why_stopping()))
        result = self._follow(self._follower.apply_all_started, set(range(self._schedule.fragments)))
        self._ranks.on_first(self._follower.leave)
        return result

    def publish(self, figures: Mapping[str, float]) -> None:
        if self._is_first and self._head is not None:
            self._site_log.note_status(**figures)

    def describe_replicas(self, step: int) -> str:
        verb = "began a new run" if self._has_begun_run else "joined the run"
        site = f"replica {self.replica}" + (f" of {self._store.replicas}" if self._store.replicas else "")
        ranks = counted(self._groups.replica.size, "rank")
        return f"{verb} in {self._store.url} at step {step} as {site}, with {ranks}"

    def describe_traffic(self, steps: int, bytes_sent: float) -> list[str]:
        """Return the summary's sentences on the run's end, the shares and this site's traffic. Collective."""
        credits = self._head.manifest.credits_by_replica if self._head else []
        shares = (f"replica {replica} {credit / (sum(credits) or 1):.0%}" for replica, credit in enumerate(credits))
        traffic = sum(self._ranks.gather(self._site.files.activity.totals.copy()), Counter[str]())
        ddp_bytes = self.weights.ddp_bytes(steps, max(1, sum(map(bool, credits))))
        sentences = [describe_totals(traffic, ddp_bytes), f"Shares in the run's updates: {', '.join(shares)}."]
        if self._head and (last := self._head.manifest).final:
            sentences.append(f"Replica {last.ended_by} ended the run at step {last.step}: {last.reason}.")
        return sentences

    def close(self) -> None:
        self._site.files.clock.stop(patience=0)
        self._pacer.wake()
        self._site.files.clock.stop(patience=5)
        if self._head is not None:
            self._state.release()
            self._local_state.release()

    def _watch(self) -> None:
        try:
            self._pacer.watch()
        except Cancelled:
            self._follower.leave()

    def _observe(self, step: int, next_sync: int) -> tuple[int, bool, bool, bool]:
        """Return what the first rank knows for `poll`. The other ranks return zeros.

        The values are the step to jump to, whether results are ready to apply, whether another job has taken the
        lease, and whether other sites have sent requests.
        """
        if not self._is_first or self._head is None:
            return 0, False, False, False
        if self._idle_since is not None:
            self._pacer.note_step(time.perf_counter() - self._idle_since)
        self._pacer.announce()  # only after a step, so that nobody waits for a site that can't train
        # With overlap, a site that lags might never reach the step at which a sync is due.
        has_results = self._is_lagging and next_sync > self._head.manifest.next_sync and not self._pacer.is_transferring
        is_needed = bool(self._site.lease.requests)
        return self._pacer.closing_step(next_sync, step), has_results, self._site.lease.is_lost, is_needed

    def _answer_others(self) -> None:
        follower = self._follower
        requests = self._site.lease.requests
        if self._ranks.share(requests.popleft() if requests else None):
            follower.snapshots.start(follower.run, follower.head)

    def _marker(self, planned: PlannedSync, contributions: Sequence[Contribution]) -> Marker:
        head = self._follower.head
        state = self._state
        topology = self._groups.topology
        # The ranks of a pipeline or a tensor group have all seen the same batches.
        readers = [contributions[rank] for rank in topology.partition(["data"])[0]]
        headers = [contribution.header for contribution in contributions]
        samples = sum(contribution.samples for contribution in readers)
        movement = Movement.combine(header.movement for header in headers)
        names = [n for n in state.model.named(head.manifest.tracked) if head.plan.fragment_of[n] == planned.fragment]
        if not state.is_intact(names):
            base = ""
            exclusion = DIFFERENT
        elif self._follower.is_under_way(planned.fragment):  # an earlier sync is about to change this fragment's `G`
            base = ""
            exclusion = EMPTY
        else:
            base = state.digests(head)[planned.fragment]
            exclusion = "" if samples else EMPTY
            if not all(header.finite for header in headers):
                exclusion = DIVERGED
        is_asked_to_stop = any(header.flags & Flag.STOP for header in headers)
        is_stopping = planned.is_closing or is_asked_to_stop
        is_leaving = any(header.flags & Flag.OUT_OF_TIME for header in headers)
        # This is 0 for a round that began before the site's checkpoint, whose length is not known.
        steps = self._steps_since.get(planned.fragment, 0)
        figures = contributions[0].figures.items()
        marker = Marker(
            self.replica,
            0,
            min(planned.step, self._schedule.step_of(planned.number)),
            base,
            exclusion=exclusion,
            samples=samples,
            batch=samples / len(readers) / steps if steps else 0.0,
            pace=self._pacer.pace,
            stop=self._front_end.why_stopping() if is_stopping and not is_leaving else "",
            loss_sum=sum(contribution.header.loss_sum for contribution in readers),
            loss_count=sum(contribution.header.loss_count for contribution in readers),
            movement=list(movement) if movement.steps else [],
            profile=self._site_log.checksum,
            steps=contributions[0].steps,
            figures={name: _shortened(value) for name, value in figures if math.isfinite(value)},
        )
        if assignment := self._assignment:
            schedule = self._schedule
            data = assignment.report(
                planned.number, planned.step, schedule.fragments, planned.apply_at - planned.step, is_leaving
            )
            if assignment.is_waiting and not is_asked_to_stop:
                stop = f"the run has trained its `max_epochs` ({assignment.max_epochs})"
                marker = replace(marker, stop=stop, is_out_of_data=True)
            return replace(marker, data=data)
        if turns := self._stream_turns:
            marker = replace(marker, first_batch=turns.checksum or 0, stream_position=turns.position)
            return replace(marker, stop="", is_out_of_data=True) if turns.is_waiting else marker
        return marker

    def _complete(self, planned: PlannedSync, own: Marker, bytes_sent: int) -> SyncResult:
        result = self._follow(partial(self._follower.complete, planned.number))
        manifest = self._follower.head.manifest
        notes = self._state.notes
        if manifest.final:
            return result
        members = [member for member in manifest.members if member.replica not in notes.damaged]
        if self.replica not in (member.replica for member in members) or manifest.next_sync > planned.number + 1:
            self.weights.clear_error_feedback()
        # Applying the only fragment discards the steps that were made during its overlap.
        keeps_steps = self._was_counted and manifest.next_sync == planned.number + 1 and self._schedule.fragments > 1
        if self._assignment and not keeps_steps:
            self._assignment.forget_training()
        diverged = {m.replica for m in (*manifest.left_out, own) if m.exclusion == DIVERGED}
        totals = self._site.files.activity.totals.copy()
        spent = totals - self._reported
        self._reported = totals
        carried = sum(self._ranks.gather(spent["sync bytes up"] + spent["sync bytes down"]))
        with_loss = [marker for marker in manifest.attending if math.isfinite(marker.loss_sum)]
        paces = {marker.replica: marker.pace for marker in manifest.attending if marker.pace}
        shares = manifest.shares
        sync = SyncReport(
            self._schedule.fragment_of(manifest.next_sync - 1),
            manifest.step,
            diverged=tuple(sorted(diverged)),
            outliers=tuple(marker.replica for marker in manifest.left_out if marker.exclusion == OUTLIER),
            loss_sum=sum(marker.loss_sum for marker in with_loss),
            loss_count=sum(marker.loss_count for marker in with_loss),
            norm_squared=notes.norm_squared,
            drift_squared=notes.drift_squared,
            bytes_sent=bytes_sent,
            ending=self._follower.head.ending,
            shares=dict.fromkeys(range(len(manifest.totals)), 0.0) | {m.replica: shares[m.replica] for m in members},
            samples=sum(member.samples for member in members),
            timing=SyncTiming(spent["upload"] + spent["download"], spent["waiting"], paces, carried),
        )
        return replace(result, sync=sync)

    @property
    def _was_counted(self) -> bool:
        """Whether the latest sync holds all that this site had trained for it."""
        markers = self._follower.head.manifest.attending
        return any(marker.replica == self.replica and is_counted(marker) for marker in markers)

    def _follow(self, action: Callable[[], None], fragments: Collection[int] = ()) -> SyncResult:
        """Run an action of the follower, and then pass the fragments whose `G` has changed to the model."""
        self._ranks.begin_waiting(Flag.PREEMPT | Flag.REQUEUE)
        try:
            action()
        except (PreemptedError, TimeoutError):
            # The site is about to save, so `x` must catch up with any `G` that has already changed.
            result = self._update_model(self._moved_fragments())
            self.weights.apply(result.fragments, result.buffers, result.step)
            raise
        return self._update_model({*fragments, *self._moved_fragments()})

    def _moved_fragments(self) -> set[int]:
        assert self._head is not None
        head = self._follower.head
        count = self._schedule.fragments
        passed = range(self._head.manifest.next_sync, head.manifest.next_sync)[:count]
        digests = zip(self._digests, self._state.digests(head), strict=False)
        repaired = {fragment for fragment, (before, now) in enumerate(digests) if before != now}
        return {*map(self._schedule.fragment_of, passed), *repaired}

    def _update_model(self, fragments: set[int]) -> SyncResult:
        """Copy these fragments' `G` into this rank's share of `x`.

        The loop then spreads `x` to the other ranks, and adopts the buffers in the result.
        """
        head = self._follower.head
        state = self._state
        new = {name: value for name, value in state.buffers.items() if value is not self._buffers.get(name)}
        buffers = self._local_state.own_buffers(self._ranks.share(new))
        if head.manifest.final:
            fragments = set(range(self._schedule.fragments))
        elif any(self._ranks.gather(bool(buffers))):
            fragments = fragments | {self._schedule.last_fragment}
        buffers |= self._local_state.own_written(state.take_written())
        self.weights.write_shares(fragments)
        self.weights.take_brakes(state.brakes)
        self._steps_since |= dict.fromkeys(fragments, 0)
        if self._is_first and head != self._head:
            self._site_log.note_head(head, state.notes.damaged if self._head else frozenset())
            self._pacer.wake()
        if self._assignment and head.manifest.ledger:
            self._assignment.follow(head.manifest.ledger, head.manifest.next_sync)
        elif self._stream_turns:
            self._stream_turns.follow(head.manifest.attending)
        self._digests = state.digests(head)
        self._buffers = state.buffers
        self._head = head
        self._idle_since = self._idle_since and time.perf_counter()
        last = head.manifest
        is_ending = last.final or any(marker.stop for marker in last.attending)
        return SyncResult(last.next_sync, last.step, fragments, buffers, None, self._ranks.flags, is_ending, last.final)


def _shortened(figure: float) -> float:
    """Round a measurement, to keep markers small. The number of a step or a round stays exact."""
    return figure if figure % 1 == 0 else float(f"{figure:.5g}")
