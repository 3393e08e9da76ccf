"""How a job's first rank takes part in decisions. It knows neither tensors nor real time."""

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
from lightning_diloco.storage.clock import pauses
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.files import COMING, LEFT, READY, RunFiles, SyncListing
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
    """`head` is after the last decision that this job knows of. Waits last until the clock is stopped."""

    head: RunPosition

    def __init__(self, files: RunFiles, options: SiteOptions, token: str) -> None:
        self.files, self.options, self.token, self._clock = files, options, token, files.clock
        self.replica, self._grace, self._will_wait = options.replica, options.grace, files.activity.will_wait
        self.lease = SiteLease(files, self.replica, self._grace, token)
        self.transfers = SliceTransfers(files, self.replica, self._grace)
        self._awaited: dict[int, Future[SyncManifest | None]] = {}
        self._lock = threading.Lock()
        self._joined_at: int | None = None
        self._announced, self._misses = -1, 0

    def reach(self, head: RunPosition) -> None:
        with self._lock:
            if self._joined_at is None:
                self._joined_at, self.head = head.next_index, head
            elif head.next_index > self.head.next_index:
                self.head = head
            passed = {index: self._awaited.pop(index) for index in sorted(self._awaited) if index < head.next_index}
        for index, future in passed.items():
            future.set_result(head.manifest if index == head.manifest.index else None)

    def decided(self, index: int) -> "Future[SyncManifest | None]":
        """Done once `head` is past `index`. It holds the manifest, unless the job has jumped over that."""
        with self._lock:
            if index >= self.head.next_index:
                return self._awaited.setdefault(index, Future())
        (passed := Future[SyncManifest | None]()).set_result(None)
        return passed

    def post_ready(self, index: int, marker: Marker) -> SyncManifest | None:
        """Post the marker of a complete upload, and then `decide`."""
        self._clock.wait(self.decided(index - 1))
        if self.head.next_index != index or self.head.manifest.final:
            return None
        self.lease.check()
        self._will_wait("the store")
        self.files.write(self._post(index, READY), marker.dump())
        with self.files.activity.timing("waiting"):
            return self.decide(index, marker)

    def decide(self, index: int, own: Marker, verified: str = "") -> SyncManifest | None:
        """The sync's manifest, which any replica may create.

        None if the sites' states differ and none has a majority. Then rebuild it, and give its `verified` digest.
        """
        last, markers, manifest = self.head, self._await_markers(index, own), None
        if markers:
            if (proposal := self._propose(last, markers, verified)) is None:
                return None
            manifest = proposal if self.files.create(records.manifest_name(index), proposal.dump()) else None
        if manifest is None:
            manifest = self.files.manifest(index)
        else:
            self.files.require_kept(index)
        if manifest is None:
            raise DamagedError(f"{records.manifest_name(index)} is missing")
        self.reach(last.after(manifest))
        self._misses = 0 if self.is_attending else self._misses + (self._announced >= index)
        return manifest

    def propose_end(self, step: int, base: str, reason: str) -> None:
        """It is put down to whoever first asked for it."""
        self.lease.check()
        self._will_wait("the store")
        last = self.head.manifest
        asked = [(marker.replica, marker.stop) for marker in last.attending if marker.stop]
        ended_by, reason = (*asked, (self.replica, reason))[0]
        final = last.following(self.replica, step=max(step, last.step), base=base, ended_by=ended_by, reason=reason)
        self.files.create(records.manifest_name(final.index), final.dump())

    @property
    def is_attending(self) -> bool:
        """Whether the others will wait for this replica at the next sync, as they do for all who came to the last."""
        return any(marker.replica == self.replica for marker in self.head.manifest.attending)

    @property
    def has_to_announce(self) -> bool:
        is_expected = self.is_attending and self.head.next_index != self._joined_at
        return not (is_expected or self.head.manifest.final or self._announced >= self.head.next_index)

    def announce(self) -> None:
        """Ask the others to wait for this job. One that keeps them waiting in vain asks ever more rarely."""
        index = self.head.next_index
        is_turn = self._misses & (self._misses - 1) == 0
        if not self.has_to_announce:
            return
        while is_turn:
            self.files.write(self._post(index, COMING))
            if not self.files.posts(index).decided:
                break
            index += 1
        self._announced = index

    def leave(self, since: int) -> None:
        """Spare the others their waits, from the sync `since` on. One try, which works on a stopped clock."""
        if not self.head.manifest.final:
            with suppress(OSError):
                for index in range(since, self.head.next_index + 2):
                    self.files.store.write(self.files.path(self._post(index, LEFT)), b"")

    def look(self, index: int) -> Marker | SyncManifest | None:
        """The manifest if there is one, or else the marker of a replica that waits for it."""
        posts = self.files.posts(index)
        with suppress(DamagedError):
            if posts.decided:
                return self.files.manifest(index)
            for replica, incarnation in posts.of_kind(READY).items():
                if replica != self.replica:
                    return self.files.record(Marker, records.post_name(index, replica, incarnation, READY))
        return None

    def _await_markers(self, index: int, own: Marker) -> list[Marker]:
        """Those of the replicas that count. Empty if the sync has a manifest, or has been cleaned up."""
        deadline, needed = math.inf, self.options.min_replicas
        for polls, pause in enumerate(self._pauses(), start=1):
            self.lease.check()
            now = self._clock.now()
            posts = self.files.posts(index)
            if posts.decided or (polls % 4 == 0 and self.files.floor() > index):
                break
            ready = posts.of_kind(READY)
            absent = self._expected(index, posts) - ready.keys()
            if len(ready) < needed:
                self._will_wait(f"more replicas: only {sorted(ready)} are ready, and `min_replicas` is {needed}")
            elif absent and now < (deadline := min(deadline, now + self._grace)):
                self._will_wait(f"replicas {sorted(absent)}", deadline - now)
                pause = min(pause, deadline - now)
            else:
                self.transfers.give_up_on(absent)
                self._will_wait("the store")
                return list(self._clock.map(partial(self._marker, index, own), ready.items()))
            self._clock.sleep(pause)
        self._will_wait("the store")
        return []

    def _expected(self, index: int, posts: SyncListing) -> set[int]:
        # Those that left before this job came may well be restarting too.
        left = posts.of_kind(LEFT) if index > (self._joined_at or 0) + 1 else {}
        staying = {m.replica for m in self.head.manifest.attending if left.get(m.replica, -1) < m.incarnation}
        # One that has failed to merge has had its grace time.
        lost = {replica for replica, at in list(self.transfers.overdue.items()) if at == index - 1}
        return (staying - lost) | posts.of_kind(COMING).keys()

    def _marker(self, index: int, own: Marker, job: tuple[int, int]) -> Marker:
        marker = own if job == (own.replica, own.incarnation) else None
        with suppress(DamagedError):
            marker = marker or self.files.record(Marker, records.post_name(index, *job, READY))
        return marker or Marker(*job, 0, exclusion=DAMAGED)

    def _propose(self, head: RunPosition, markers: list[Marker], verified: str) -> SyncManifest | None:
        voters = [marker for marker in markers if marker.base]
        votes = Counter(marker.base for marker in [m for m in voters if not m.is_fallback] or voters)
        base = max([verified, *votes], key=lambda digest: votes[digest] + (digest == verified != ""))
        if votes and not verified and votes[base] * 2 <= votes.total():
            return None
        markers = [m if m.exclusion or m.base == base else replace(m, exclusion=DIFFERENT) for m in markers]

        last, guard = head.manifest, OutlierGuard(self.options.outlier_factor)
        fragment = head.plan.schedule.fragment_of(last.next_sync)
        guard.restore({its: (norm, largest) for its, norm, largest in last.accepted})
        movements = {m.replica: Movement(*m.movement) if m.movement else None for m in markers if not m.exclusion}
        diverged = [marker.replica for marker in markers if marker.exclusion == DIVERGED]
        step = max(last.step, *(marker.step for marker in markers))
        outliers = choose_members(guard, fragment, step, movements, diverged, len(markers)).outliers
        markers = [replace(marker, exclusion=OUTLIER) if marker.replica in outliers else marker for marker in markers]

        members = [marker for marker in markers if not marker.exclusion]
        samples = {member.replica: member.samples for member in members}
        return last.following(
            self.replica,
            step=step,
            next_sync=last.next_sync + 1,
            fragment=fragment,
            base=base,
            members=members,
            left_out=[marker for marker in markers if marker.exclusion],
            totals=[total + samples.get(replica, 0) for replica, total in enumerate(last.totals)],
            tracked=union(last.tracked, *(member.moved for member in members)),
            accepted=[[its, *sizes] for its, sizes in guard.accepted.items()],
        )

    def _post(self, index: int, kind: str) -> str:
        return records.post_name(index, self.replica, self.lease.incarnation, kind)

    def _pauses(self) -> Iterator[float]:
        return pauses(longest=min(self._grace / 2, 5))
