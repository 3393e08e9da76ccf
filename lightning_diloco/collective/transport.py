"""Syncs the replicas of one job over its process groups."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_diloco.algorithm.guard import Movement, OutlierGuard
from lightning_diloco.algorithm.memory import Workspace
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.collective.matrices import MatrixGroup, ShardedMatrices
from lightning_diloco.collective.rows import send_pseudo_gradients, send_weights
from lightning_diloco.collective.side_messages import ChangedBuffers, SyncTotals
from lightning_diloco.collective.window import BucketTransfer, TransferWindow
from lightning_diloco.comm import sockets
from lightning_diloco.comm.checksums import fingerprints
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.peer_waits import watched
from lightning_diloco.comm.world import world
from lightning_diloco.engine.meetings import Header, agreed_flags, meet
from lightning_diloco.engine.members import Members, choose_members
from lightning_diloco.engine.transport import Contribution, PeerProgress, SyncReport, SyncResult, SyncTiming
from lightning_diloco.names import counted, format_bytes
from lightning_diloco.replica.placement import LocalParameter
from lightning_diloco.tasks import Task
from lightning_diloco.weights.buffers import Buffers
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.merging import flattened
from lightning_diloco.weights.segment import Ownership, Segment

T = TypeVar("T")
# A link counts as far if even the last replica to arrive waits this long for the headers.
_FAR_SECONDS = 0.01


class CollectiveTransport:
    """Each replica owns a part of every fragment: it merges that part, steps it, and sends the update to all."""

    is_site = False

    def __init__(
        self, model: nn.Module, parameters: Sequence[LocalParameter], groups: Groups, settings: Settings
    ) -> None:
        self._groups = groups
        self.settings = settings
        self._schedule = settings.schedule
        self.replica = groups.position.replica
        self.replicas = groups.topology.replicas
        overlaps = self._schedule.overlap_steps > 0
        self.weights = GlobalWeights(
            model, parameters, groups, settings, Ownership(self.replica, self.replicas), overlaps
        )
        self._has_synced = False
        # As the last sync found it. All ranks have the same times from that sync, so both ends of a connection agree.
        self._is_far = True
        self._background = Background(self.weights.device) if overlaps else None
        self._connections = groups.connections(settings.outer_connections)
        self._workspace = Workspace()
        self.guard = OutlierGuard(settings.outlier_factor)
        self._matrices = ShardedMatrices(parameters, groups, self.weights.rule, self.weights.device)

    def join(self, step: int, settings: Mapping[str, Any]) -> SyncResult:
        return SyncResult(self._schedule.syncs_by(step), step)

    def poll(self, step: int, next_sync: int) -> PeerProgress:
        return PeerProgress()

    def start(self, planned: PlannedSync, contribution: Contribution) -> "_PendingSync":
        segments = list(self.weights.fragments[planned.fragment])
        unconfirmed = [segment for segment in segments if segment in self.weights.unconfirmed]
        run = partial(self._run, planned, contribution, segments, unconfirmed)
        self.weights.unconfirmed.difference_update(segments)
        if not self._has_synced:
            self._has_synced = True
            run = partial(self._run_first, run)
        future = self._background.submit(run) if self._background else resolved(run())
        return _PendingSync(future, self.weights.buffers)

    def end(self, step: int) -> SyncResult:
        return SyncResult(self._schedule.syncs_by(step), step)

    def publish(self, figures: Mapping[str, float]) -> None:
        """Do nothing, because a run in one job is inspected through its logs and saves."""

    def describe_replicas(self, step: int) -> str:
        return f"{counted(self.replicas, 'replica')} of {counted(self._groups.replica.size, 'rank')}"

    def describe_traffic(self, steps: int, bytes_sent: float) -> list[str]:
        if self.replicas == 1 or not bytes_sent:
            return []
        ddp_bytes = self.weights.ddp_bytes(steps, self.replicas)
        return [f"Each replica sent {format_bytes(bytes_sent)}, where DDP would have sent {format_bytes(ddp_bytes)}."]

    def close(self) -> None:
        self._workspace = Workspace()

    def _run_first(self, run: Callable[[], SyncResult]) -> SyncResult:
        """Run the first sync and record its new sockets. NCCL connects on first use, and those need keep-alive too."""
        with sockets.recording(self._groups.link.sockets):
            return run()

    def _run(
        self, planned: PlannedSync, contribution: Contribution, segments: list[Segment], unconfirmed: list[Segment]
    ) -> SyncResult:
        """Run one sync, and give every segment its update. If the segments are staged, no parameter is touched."""
        groups = self._groups
        codec = self.weights.codec
        started = time.perf_counter()
        rule = self.weights.rule
        window = TransferWindow(self._connections, self._workspace, codec, rule, planned, segments, self._is_far)
        totals = SyncTotals(groups, window)
        changed = ChangedBuffers(self.weights.buffers, contribution.changes, groups)
        transfers = [*self._bucket_transfers(window, segments), totals.transfer()]

        header = replace(contribution.header, buffer_bytes=len(changed.message))
        headers = meet(header, groups, meanwhile=partial(window.get_ready, [] if unconfirmed else transfers))
        totals.note_meeting(time.perf_counter() - started)
        size = groups.topology.ranks_per_replica
        by_replica = [headers[start : start + size] for start in range(0, len(headers), size)]
        members, outliers = self._choose_members(planned, by_replica)

        for segment in unconfirmed:
            self._confirm(segment, members[0])
        changed.send(headers)
        window.count(list(flattened(changed.own).values()) * len(window.peers))
        window.run(transfers, members)
        has_buffers = any(header.has_buffers for header in headers)
        buffers = changed.merge(members) if has_buffers else {}

        replica_totals = totals.by_replica()
        rank_totals = [rank for ranks in replica_totals for rank in ranks]
        with_loss = [header for header in headers if math.isfinite(header.loss_sum)]
        # The last replica to arrive waited for nobody, so the duration of its meeting counts as transfer time.
        meeting_seconds = [min(rank.meeting_seconds for rank in ranks) for ranks in replica_totals]
        wait = meeting_seconds[self.replica] - min(meeting_seconds)
        self._is_far = min(meeting_seconds) > _FAR_SECONDS
        step_seconds = {
            replica: max(header.step_seconds for header in replica_headers)
            for replica, replica_headers in enumerate(by_replica)
        }
        sync = SyncReport(
            planned.fragment,
            planned.step,
            diverged=tuple(replica for replica in range(self.replicas) if replica not in members + outliers),
            outliers=tuple(outliers),
            loss_sum=sum(header.loss_sum for header in with_loss),
            loss_count=sum(header.loss_count for header in with_loss),
            norm_squared=sum(rank.norm_squared for rank in rank_totals),
            drift_squared=max(sum(rank.drift_squared for rank in rank_totals), 0.0),
            bytes_sent=sum(rank.bytes_sent for rank in rank_totals) / self.replicas,
            has_buffers=has_buffers,
            ending=planned.ending,
            timing=SyncTiming(time.perf_counter() - started - wait, wait, step_seconds),
        )
        return SyncResult(planned.number + 1, planned.step, [planned.fragment], buffers, sync, agreed_flags(headers))

    def _choose_members(self, planned: PlannedSync, by_replica: list[list[Header]]) -> Members:
        movements = {
            replica: Movement.combine(header.movement for header in headers)
            for replica, headers in enumerate(by_replica)
            if all(header.finite for header in headers)
        }
        diverged = set(range(self.replicas)) - movements.keys()
        return choose_members(self.guard, planned.fragment, planned.step, movements, diverged, self.replicas)

    def _bucket_transfers(self, window: TransferWindow, segments: list[Segment]) -> list[BucketTransfer]:
        """Return the transfers of all buckets. Every replica builds the same list."""
        transfers: list[BucketTransfer] = []
        matrix_groups: dict[tuple[object, ...], list[Segment]] = {}
        for segment in segments:
            if segment.assignment is not None:
                assignment = segment.assignment
                if assignment.holder == segment.holders.rank:
                    matrix_groups.setdefault((assignment.kind, assignment.turn), []).append(segment)
                continue
            has_exceptions = bool(segment.frozen_names) or segment.ignores_rounding
            can_send_weights = self.weights.codec.is_lossless and segment.staged is None and not has_exceptions
            send = send_weights if can_send_weights else send_pseudo_gradients
            for bucket in segment.moving_buckets():
                transfers.append(send(window, segment, bucket, len(transfers)))
        # Sorted, so that the ranks which share a matrix come to it in the same order.
        for key in sorted(matrix_groups):
            group = MatrixGroup(window, matrix_groups[key], self._matrices, self.weights.brakes)
            transfers += group.transfers(len(transfers))
        return transfers

    def _confirm(self, segment: Segment, source: int) -> None:
        """Give all replicas the `G` of replica `source`, if they disagree on a new segment's `G`.

        They can disagree if a parameter moved before it was seen to be unfrozen.
        """
        link = self._groups.link
        if len(set(link.gather_objects(tuple(fingerprints([segment.weights]))))) > 1:
            # `staged` holds `G - x`, so it must change along with `G`.
            if segment.staged is not None:
                segment.staged.sub_(segment.weights)
            link.broadcast(segment.weights, source).wait()
            if segment.staged is not None:
                segment.staged.add_(segment.weights)


class _PendingSync:
    def __init__(self, future: "Future[SyncResult]", buffers: Buffers) -> None:
        self._future = future
        self._buffers = buffers

    def settle(self) -> SyncResult:
        # This wait needs no timeout, because each of the sync's own waits has one.
        if self._future.done():
            return self._future.result()
        return watched(world()[0], "the other replicas in an overlapped sync", self._future.result)

    def result(self) -> SyncResult:
        result = self.settle()
        if result.sync and result.sync.has_buffers:
            return replace(result, buffers=self._buffers.spread(result.buffers))
        return result


def resolved(result: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(result)
    return future


class Background:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._last: Future | None = None

    def submit(self, action: Callable[[], T]) -> "Future[T]":
        """Run `action` after the earlier actions, and after the kernels that this thread has queued so far."""
        previous = self._last
        stream = self._stream
        queued = torch.cuda.current_stream(stream.device).record_event() if stream else None

        def work() -> T:
            if previous is not None:
                previous.result()
            if stream is not None and queued is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
                stream.wait_event(queued)
            result = action()
            if stream is not None:
                stream.synchronize()
            return result

        self._last = task = Task(work, "diloco-exchange")
        return task
