"""The exchange between replicas that are one job, over its process groups."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from lightning_diloco.comm.groups import Groups
from lightning_diloco.exchange.background import Background, resolved
from lightning_diloco.exchange.changed_buffers import ChangedBuffers
from lightning_diloco.exchange.matrices import Wave
from lightning_diloco.exchange.passage import Passage, Trip
from lightning_diloco.exchange.plain import send_weights
from lightning_diloco.exchange.rows import send_pseudo_gradients
from lightning_diloco.exchange.shards import ShardedMatrices
from lightning_diloco.exchange.totals import Totals
from lightning_diloco.outer.buffers import Buffers
from lightning_diloco.outer.frozen import fingerprints
from lightning_diloco.outer.global_weights import GlobalWeights
from lightning_diloco.outer.header import Header, agreed_flags, meet
from lightning_diloco.outer.memory import Workspace
from lightning_diloco.outer.outliers import Movement, OutlierGuard
from lightning_diloco.outer.protocol import DivergedError, Offer, Outcome, Progress, Sync, Timing
from lightning_diloco.outer.schedule import Slot
from lightning_diloco.outer.segment import Ownership, Segment
from lightning_diloco.outer.settings import Settings
from lightning_diloco.replica.placement import LocalParameter


class CollectiveExchange:
    """Each replica owns a part of every fragment: it merges that part, steps it, and sends the update to all."""

    weighs_by_samples = steps_can_jump = False

    def __init__(
        self, model: nn.Module, parameters: Sequence[LocalParameter], groups: Groups, settings: Settings
    ) -> None:
        self._groups, self.settings, self._schedule = groups, settings, settings.schedule
        self.replica, self.replicas = groups.position.replica, groups.topology.replicas
        overlaps = self._schedule.overlap_steps > 0
        self.weights = GlobalWeights(
            model, parameters, groups, settings, Ownership(self.replica, self.replicas), overlaps
        )
        self.steps_to_agree = math.ceil(self._schedule.steps_between_syncs) + self._schedule.overlap_steps
        self._background = Background(self.weights.device) if overlaps else None
        self._connections = groups.connections(settings.outer_connections)
        self._workspace, self.guard = Workspace(), OutlierGuard(settings.outlier_factor)
        self._matrices = ShardedMatrices(parameters, groups, self.weights.rule, self.weights.device)

    def join(self, step: int, settings: Mapping[str, Any]) -> Outcome:
        return Outcome(self._schedule.syncs_by(step), step)

    def poll(self, step: int, next_sync: int) -> Progress:
        return Progress()

    def start(self, slot: Slot, offer: Offer) -> "_Transfer":
        segments = list(self.weights.fragments[slot.fragment])
        run = partial(self._run, slot, offer, segments, [s for s in segments if s in self.weights.unconfirmed])
        self.weights.unconfirmed.difference_update(segments)
        return _Transfer(self._background.submit(run) if self._background else resolved(run()), self.weights.buffers)

    def end(self, step: int) -> Outcome:
        return Outcome(self._schedule.syncs_by(step), step)

    def rebase(self, names: Collection[str]) -> bool:
        self.weights.rebase(names)
        return True

    def check_can_rewind(self) -> None:
        """The run is whatever its ranks load."""

    def describe(self, step: int) -> str:
        return f"{self.replicas} replicas of"

    def summarize(self, steps: int, bytes_sent: float) -> list[str]:
        if self.replicas == 1 or not bytes_sent:
            return []
        ddp_bytes = steps * self.weights.trainable_bytes * 2 * (self.replicas - 1) / self.replicas
        return [
            f"Each replica sent {bytes_sent / 1e6:,.1f} MB, where DDP would have sent {ddp_bytes / 1e6:,.1f} MB: "
            f"{ddp_bytes / bytes_sent:.0f}x less traffic."
        ]

    def close(self) -> None:
        self._workspace = Workspace()

    def _run(self, slot: Slot, offer: Offer, segments: list[Segment], unconfirmed: list[Segment]) -> Outcome:
        """Hand every segment its update. Touches no parameter if the segments are staged."""
        groups, codec, started = self._groups, self.weights.codec, time.perf_counter()
        passage = Passage(self._connections, self._workspace, codec, self.weights.rule, slot, segments)
        totals, changed = Totals(groups, passage), ChangedBuffers(self.weights.buffers, offer.changed_buffers, groups)
        trips = [*self._trips(passage, segments), totals.trip()]

        header = replace(offer.header, buffer_bytes=len(changed.message))
        headers = meet(header, groups, meanwhile=partial(passage.get_ready, [] if unconfirmed else trips))
        totals.note_meeting(time.perf_counter() - started)
        size = groups.topology.ranks_per_replica
        by_replica = [headers[start : start + size] for start in range(0, len(headers), size)]
        members, outliers = self._admit(slot, by_replica)

        for segment in unconfirmed:
            self._confirm(segment, members[0])
        changed.send(headers)
        passage.count(list(changed.own.values()) * len(passage.peers))
        passage.run(trips, members)
        has_buffers = any(header.has_buffers for header in headers)
        buffers = changed.merge(members) if has_buffers else {}

        of_replicas = totals.by_replica()
        of_ranks = [each for its in of_replicas for each in its]
        sound = [header for replica in members for header in by_replica[replica]]
        # The last to arrive waited for nobody, so the length of its meeting belongs to the transfer.
        meetings = [min(each.meeting_seconds for each in its) for its in of_replicas]
        wait = meetings[self.replica] - min(meetings)
        step_seconds = {replica: max(header.step_seconds for header in its) for replica, its in enumerate(by_replica)}
        sync = Sync(
            slot.fragment,
            slot.step,
            diverged=tuple(replica for replica in range(self.replicas) if replica not in members + outliers),
            outliers=tuple(outliers),
            loss_sum=sum(header.loss_sum for header in sound),
            loss_count=sum(header.loss_count for header in sound),
            norm_squared=sum(each.norm_squared for each in of_ranks),
            drift_squared=max(sum(each.drift_squared for each in of_ranks), 0.0),
            bytes_sent=sum(each.bytes_sent for each in of_ranks) / self.replicas,
            has_buffers=has_buffers,
            ending=slot.ending,
            timing=Timing(time.perf_counter() - started - wait, wait, step_seconds),
        )
        return Outcome(slot.number + 1, slot.step, [slot.fragment], buffers, sync, agreed_flags(headers))

    def _admit(self, slot: Slot, by_replica: list[list[Header]]) -> tuple[list[int], list[int]]:
        """The replicas that count, and the outliers. The rest have diverged."""
        movements = {
            replica: Movement.of_all(header.movement for header in its)
            for replica, its in enumerate(by_replica)
            if all(header.finite for header in its)
        }
        if not movements:
            raise DivergedError(slot.step)
        outliers = self.guard.outliers(slot.fragment, movements)
        members = [replica for replica in movements if replica not in outliers]
        self.guard.accept(slot.fragment, [movements[replica] for replica in members])
        return members, sorted(outliers)

    def _trips(self, passage: Passage, segments: list[Segment]) -> list[Trip]:
        """One for each bucket. All replicas choose the same way."""
        trips: list[Trip] = []
        waves: dict[tuple[object, ...], list[Segment]] = {}
        for segment in segments:
            if segment.assignment is not None:
                if segment.assignment.holder == segment.holders.rank:
                    waves.setdefault((segment.assignment.kind, segment.assignment.turn), []).append(segment)
                continue
            has_exceptions = bool(segment.frozen_names) or segment.ignores_rounding
            is_plain = self.weights.codec.is_lossless and segment.staged is None and not has_exceptions
            for bucket in segment.moving_buckets():
                trips.append(
                    (send_weights if is_plain else send_pseudo_gradients)(passage, segment, bucket, len(trips))
                )
        # Sorted, so that the ranks which share a matrix come to it in the same order.
        for key in sorted(waves):
            trips += Wave(passage, waves[key], self._matrices, self.weights.brakes).trips(len(trips))
        return trips

    def _confirm(self, segment: Segment, source: int) -> None:
        """A parameter may have moved before it was seen to be unfrozen. Then one replica's `G` has to serve all."""
        link = self._groups.link
        if len(set(link.gather_objects(tuple(fingerprints([segment.weights]))))) > 1:
            # `staged` is `G - x`, and follows `G`.
            if segment.staged is not None:
                segment.staged.sub_(segment.weights)
            link.broadcast(segment.weights, source).wait()
            if segment.staged is not None:
                segment.staged.add_(segment.weights)


class _Transfer:
    def __init__(self, future: "Future[Outcome]", buffers: Buffers) -> None:
        self._future, self._buffers = future, buffers

    def settle(self) -> Outcome:
        return self._future.result()

    def result(self) -> Outcome:
        outcome = self._future.result()
        if outcome.sync and outcome.sync.has_buffers:
            return replace(outcome, buffers=self._buffers.spread(outcome.buffers))
        return outcome
