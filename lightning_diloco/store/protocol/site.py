"""Posts a site's markers and proposes manifests. This runs on a job's first rank."""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from lightning_diloco.algorithm.guard import Movement, OutlierGuard
from lightning_diloco.engine.members import choose_members
from lightning_diloco.storage.clock import poll_intervals
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import COMING, IDLE, LEFT, READY, RunFiles, SyncListing
from lightning_diloco.store.bucket.records import (
    DAMAGED,
    DIFFERENT,
    DIVERGED,
    OUTLIER,
    Marker,
    RunPosition,
    SyncManifest,
)
from lightning_diloco.store.bucket.slices import union
from lightning_diloco.store.protocol.accounts import settle_data, with_totals
from lightning_diloco.store.protocol.lease import SiteLease
from lightning_diloco.store.protocol.transfers import SliceTransfers


@dataclass(frozen=True, kw_only=True)
class SiteOptions:
    replica: int
    min_replicas: int
    grace: float
    rounds_per_snapshot: int
    outlier_factor: float | None = None


class Site:
    """Takes part in the run's decisions for one job.

    `head` is the position after the last decision that this job knows of.
    Waits have no timeout of their own: stopping the clock ends them.
    """

    head: RunPosition

    def __init__(self, files: RunFiles, options: SiteOptions, token: str) -> None:
        self.files = files
        self.options = options
        self.token = token
        self._clock = files.clock
        self.replica = options.replica
        self._grace = options.grace
        self._will_wait = files.activity.will_wait
        self.lease = SiteLease(files, self.replica, self._grace, token)
        self.transfers = SliceTransfers(files, self.replica, self._grace)
        self._awaited: dict[int, Future[SyncManifest | None]] = {}
        self._lock = threading.Lock()
        self._joined_at: int | None = None
        self._announced = -1
        self._misses = 0

    def advance_to(self, head: RunPosition) -> None:
        """Advance `head`, and complete the futures of the decisions that it has passed."""
        with self._lock:
            if self._joined_at is None:
                self._joined_at = head.next_index
                self.head = head
            elif head.next_index > self.head.next_index:
                self.head = head
            passed = {index: self._awaited.pop(index) for index in sorted(self._awaited) if index < head.next_index}
        for index, future in passed.items():
            future.set_result(head.manifest if index == head.manifest.index else None)

    def decided(self, index: int) -> "Future[SyncManifest | None]":
        """Return a future that completes once `head` is past `index`.

        Its result is the manifest, or None if the job has jumped over that manifest or is past it already.
        """
        with self._lock:
            if index >= self.head.next_index:
                return self._awaited.setdefault(index, Future())
        passed = Future[SyncManifest | None]()
        passed.set_result(None)
        return passed

    def post_ready(self, index: int, marker: Marker) -> SyncManifest | None:
        """Post the marker of a complete upload, and then call `decide`."""
        self._clock.wait(self.decided(index - 1))
        if self.head.next_index != index or self.head.manifest.final:
            return None
        self.lease.check()
        self._will_wait("the store")
        self.files.write(self._post(index, IDLE if marker.is_idle else READY), marker.dump())
        with self.files.activity.timing("waiting"):
            return self.decide(index, marker)

    def decide(self, index: int, own: Marker, verified: str = "") -> SyncManifest | None:
        """Wait for the other sites and return the sync's manifest, which any replica may create.

        Return None if the sites' states differ and no state has a majority.
        The caller then rebuilds its state from a snapshot, and calls again with that state's digest as `verified`.
        """
        last = self.head
        markers = self._await_markers(index, own)
        if not markers:
            manifest = self.files.manifest(index)
        elif proposal := self._propose(last, markers, verified):
            manifest = self.files.settle_manifest(proposal)
        else:
            return None
        if manifest is None:
            raise DamagedError(f"{records.manifest_name(index)} is missing")
        self.advance_to(last.after(manifest))
        if self.is_attending:
            self._misses = 0
        elif self._announced >= index:
            self._misses += 1
        return manifest

    def propose_end(self, step: int, base: str, reason: str) -> None:
        """Try to create the final manifest. It names the first replica that asked for the end, or else this replica."""
        self.lease.check()
        self._will_wait("the store")
        last = self.head.manifest
        asked = [(marker.replica, marker.stop) for marker in last.attending if marker.stop]
        ended_by, reason = asked[0] if asked else (self.replica, reason)
        final = last.following(self.replica, step=max(step, last.step), base=base, ended_by=ended_by, reason=reason)
        self.files.create_manifest(final)

    @property
    def is_attending(self) -> bool:
        """Whether this replica came to the last sync, in which case the others will wait for it at the next."""
        return any(marker.replica == self.replica for marker in self.head.manifest.attending)

    @property
    def has_to_announce(self) -> bool:
        is_expected = self.is_attending and self.head.next_index != self._joined_at
        return not (is_expected or self.head.manifest.final or self._announced >= self.head.next_index)

    def announce(self) -> None:
        """Ask the other sites to wait for this job at the next sync.

        A job that keeps missing the syncs that it has announced asks less and less often.
        """
        index = self.head.next_index
        is_turn = self._misses & (self._misses - 1) == 0  # after 0, 1, 2, 4, 8, ... misses
        if not self.has_to_announce:
            return
        while is_turn:
            self.files.write(self._post(index, COMING))
            if not self.files.posts(index).decided:
                break
            index += 1
        self._announced = index

    def leave(self, since: int) -> None:
        """Tell the other sites not to wait for this job, from the sync with index `since` on.

        The writes are not retried for long, and work after the clock has stopped.
        """
        if not self.head.manifest.final:
            with suppress(OSError):
                for index in range(since, self.head.next_index + 2):
                    self.files.store.write(self.files.path(self._post(index, LEFT)), b"")

    def peek(self, index: int) -> Marker | SyncManifest | None:
        """Return the sync's manifest, or else the marker of another replica that is ready, or else None."""
        posts = self.files.posts(index)
        with suppress(DamagedError):
            if posts.decided:
                return self.files.manifest(index)
            for replica, incarnation in posts.of_kind(READY).items():
                if replica != self.replica:
                    return self.files.record(Marker, records.post_name(index, replica, incarnation, READY))
        return None

    def _await_markers(self, index: int, own: Marker) -> list[Marker]:
        """Wait until the sync can be decided, and return the markers of the replicas that are ready.

        Return an empty list if the sync already has a manifest, or has been cleaned up.
        """
        deadline = math.inf
        needed = self.options.min_replicas
        for polls, pause in enumerate(self._pauses(), start=1):
            self.lease.check()
            now = self._clock.now()
            posts = self.files.posts(index)
            if posts.decided or (polls % 4 == 0 and self.files.floor() > index):
                break
            ready = dict(sorted((posts.of_kind(READY) | posts.of_kind(IDLE)).items()))
            absent = self._expected(index, posts) - ready.keys()
            # An idle site comes early. The others are late only after they have had the time for their round.
            patience = self._grace + (0 if posts.of_kind(READY) else self._round_seconds())
            if len(ready) < needed:
                self._will_wait(f"more replicas: only {sorted(ready)} are ready, and `min_replicas` is {needed}")
            elif absent and now < (deadline := min(deadline, now + patience)):
                self._will_wait(f"replicas {sorted(absent)}", deadline - now)
                pause = min(pause, deadline - now)
            else:
                self.transfers.give_up_on(absent)
                self._will_wait("the store")
                return list(self._clock.map(partial(self._marker, index, own, posts), ready))
            self._clock.sleep(pause)
        self._will_wait("the store")
        return []

    def _expected(self, index: int, posts: SyncListing) -> set[int]:
        """Return the replicas to wait for at this sync."""
        # Replicas that left before this job joined may be restarting too, so they are still expected at first.
        left = posts.of_kind(LEFT) if index > (self._joined_at or 0) + 1 else {}
        staying = {m.replica for m in self.head.manifest.attending if left.get(m.replica, -1) < m.incarnation}
        # A replica that failed to merge its slices of the last sync has already had its grace time.
        overdue_replicas = {replica for replica, at in list(self.transfers.overdue.items()) if at == index - 1}
        return (staying - overdue_replicas) | posts.of_kind(COMING).keys()

    def _round_seconds(self) -> float:
        """Estimate how long the fastest site trains between the last sync and the next."""
        last, plan = self.head
        fastest = min((marker.pace for marker in last.attending if marker.pace), default=0.0)
        return fastest * max(0, plan.schedule.step_of(last.next_sync) - last.step)

    def _marker(self, index: int, own: Marker, posts: SyncListing, replica: int) -> Marker:
        incarnation, kind = posts.latest[replica]
        marker = own if (replica, incarnation) == (own.replica, own.incarnation) else None
        with suppress(DamagedError):
            marker = marker or self.files.record(Marker, records.post_name(index, replica, incarnation, kind))
        return marker or Marker(replica, incarnation, 0, exclusion=DAMAGED)

    def _propose(self, head: RunPosition, markers: list[Marker], verified: str) -> SyncManifest | None:
        """Build the sync's manifest. Return None if no state has a majority and none is verified."""
        voters = [marker for marker in markers if marker.base]
        exact_voters = [marker for marker in voters if not marker.is_fallback]
        votes = Counter(marker.base for marker in exact_voters or voters)
        # The digest with the most votes wins. A verified digest gets one extra vote, and wins a tie.
        base = max([verified, *votes], key=lambda digest: votes[digest] + (digest == verified != ""))
        if votes and not verified and votes[base] * 2 <= votes.total():
            return None
        markers = [m if m.exclusion or m.base == base else replace(m, exclusion=DIFFERENT) for m in markers]

        last = head.manifest
        guard = OutlierGuard(self.options.outlier_factor)
        fragment = head.plan.schedule.fragment_of(last.next_sync)
        guard.restore(
            {number: (norm, largest) for number, norm, largest in last.accepted},
            {(number, replica): tuple(sizes) for number, replica, *sizes in last.by_replica},
        )
        movements = {m.replica: Movement(*m.movement) if m.movement else None for m in markers if not m.exclusion}
        diverged = [marker.replica for marker in markers if marker.exclusion == DIVERGED]
        step = max(last.step, *(marker.step for marker in markers))
        outliers = choose_members(guard, fragment, step, movements, diverged, len(markers)).outliers
        markers = [replace(marker, exclusion=OUTLIER) if marker.replica in outliers else marker for marker in markers]

        ledger, markers = settle_data(head, markers)
        members = [marker for marker in markers if not marker.exclusion]
        manifest = last.following(
            self.replica,
            step=step,
            next_sync=last.next_sync + 1,
            fragment=fragment,
            base=base,
            members=members,
            left_out=[marker for marker in markers if marker.exclusion],
            tracked=union(last.tracked, *(member.moved for member in members)),
            accepted=[[number, *sizes] for number, sizes in guard.accepted.items()],
            by_replica=[[*key, *sizes] for key, sizes in guard.by_replica.items()],
            ledger=ledger,
        )
        return with_totals(manifest)

    def _post(self, index: int, kind: str) -> str:
        return records.post_name(index, self.replica, self.lease.incarnation, kind)

    def _pauses(self) -> Iterator[float]:
        return poll_intervals(longest=min(self._grace / 2, 5))
