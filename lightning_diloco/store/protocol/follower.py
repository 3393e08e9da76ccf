"""Keeps a site's outer state up to date with the run, however many syncs the site has missed."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lightning_diloco.storage.clock import poll_intervals
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.records import (
    DIFFERENT,
    Marker,
    RunPlan,
    RunPosition,
    RunRecord,
    Snapshot,
    StateRequest,
    SyncManifest,
)
from lightning_diloco.store.bucket.spool import Spool
from lightning_diloco.store.protocol.admission import changes
from lightning_diloco.store.protocol.history import History, ReplayableState, base_of
from lightning_diloco.store.protocol.lease import heartbeats, living_sites
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.site import Site
from lightning_diloco.store.protocol.snapshots import SnapshotWriter

log = logging.getLogger("lightning_diloco")


class _StartedSync(NamedTuple):
    marker: Marker
    # None on all ranks but the first.
    decision: "Future[SyncManifest | None] | None"
    merged: "Future[Spool]"


class Follower:
    """Starts a site's syncs, and applies the run's manifests to its outer state.

    Its methods are collective and run on the training thread. Transfers and decisions run in the background.
    """

    run: RunRecord
    _plan: RunPlan

    def __init__(self, site: Site, ranks: SingleRank, state: ReplayableState, incarnation: int) -> None:
        self._site = site
        self._ranks = ranks
        self._state = state
        self.incarnation = incarnation
        self._files = site.files
        self._clock = site.files.clock
        self._history = History(site.files, site.transfers, ranks, state)
        self.snapshots = SnapshotWriter(site, ranks, state, incarnation)
        self._requests = StateRequests(site)
        self._started: dict[int, _StartedSync] = {}
        self.has_joined = self._is_fallback = False
        self._answer_others: Callable[[], None] = lambda: None
        self._after_missed: Callable[[], None] = lambda: None

    @property
    def head(self) -> RunPosition:
        return self._history.head

    def join(self, run: RunRecord, plan: RunPlan) -> None:
        self.run = run
        self._plan = plan
        self._restore()
        self.has_joined = True

    def set_callbacks(self, answer_others: Callable[[], None], after_missed: Callable[[], None]) -> None:
        """Set two callbacks.

        `answer_others` is called while the site waits for a decision.
        `after_missed` is called for each sync that was decided without this site.
        """
        self._answer_others = answer_others
        self._after_missed = after_missed

    def is_under_way(self, fragment: int) -> bool:
        index_to_sync = self.head.manifest.next_sync - self.head.next_index
        schedule = self._plan.schedule
        return any(schedule.fragment_of(index + index_to_sync) == fragment for index in self._started)

    def start_sync(self, sync: int, marker: Marker, uploads: Spool, slices: int, is_late: bool) -> "Future[Spool]":
        """Start a sync in the background. `slices` is the number of slices that all ranks upload together.

        The returned future completes when `complete` can apply the sync without waiting.
        """
        site = self._site
        transfers = self._site.transfers
        is_first = self._ranks.rank == 0
        index = self.head.next_index + sync - self.head.manifest.next_sync
        marker = replace(marker, incarnation=self.incarnation, is_fallback=self._is_fallback)
        folder = records.job_folder(index, site.replica, self.incarnation)

        def is_decided() -> bool:
            return self._files.posts(index).decided

        def upload() -> bool:
            if is_late and is_decided():
                return False
            with self._files.activity.timing("upload"):
                transfers.upload(folder, uploads)
            return True

        def decide() -> SyncManifest | None:
            is_whole = self._clock.wait(uploaded)
            if is_whole and (self._ranks.size == 1 or transfers.await_uploads(folder, slices, is_needless)):
                return site.post_ready(index, marker)
            return site.post_ready(index, replace(marker, exclusion=records.EMPTY))

        def is_needless() -> bool:
            return is_decided() or self._files.floor() > index

        def fetch() -> Spool:
            self._clock.wait(uploaded)
            manifest = self._clock.wait(decided) if is_first else transfers.await_manifest(index)
            is_own = manifest and any(m.replica == site.replica for m in manifest.members)
            return self._history.fetch(RunPosition(manifest, self._plan), bool(is_own)) if manifest else Spool()

        decided = site.decided(index)
        uploaded = self._clock.submit(upload)
        decision = self._clock.submit(decide) if is_first else None
        merged = self._clock.submit(fetch)
        self._started[index] = _StartedSync(marker, decision, merged)
        return merged

    def complete(self, sync: int) -> None:
        """Apply the syncs up to and including `sync`. If the site came too late for it, catch up with the run."""
        while self.head.manifest.next_sync <= sync and not self.head.manifest.final:
            self._apply_started()
        if not self._is_attending:
            self.catch_up()

    def catch_up(self) -> None:
        self.apply_all_started()
        while not self.head.manifest.final and self._apply_decided():
            self._after_missed()

    def apply_all_started(self) -> None:
        while self.head.next_index in self._started and not self.head.manifest.final:
            self._apply_started()

    def end(self, step: int, reason: str) -> None:
        """End the run with the global weights as they are."""
        self.apply_all_started()
        was_final = self.head.manifest.final
        while not self.head.manifest.final:
            base = base_of(self._state.digests(self.head), None)
            self._ranks.on_first(partial(self._site.propose_end, step, base, reason))
            self._apply_decided()
        if not was_final and self.head.manifest.author == self._site.replica:
            self.snapshots.write_last(self.run, self.head)

    def leave(self) -> None:
        """Tell the other sites not to wait for this site. Not collective."""
        if self.has_joined:
            self._site.leave(min([self._site.head.next_index, *self._started]))

    @property
    def _is_attending(self) -> bool:
        return any(marker.replica == self._site.replica for marker in self.head.manifest.attending)

    def _apply_started(self) -> None:
        before = self.head
        index = self.head.next_index
        started = self._started[index]
        try:
            manifest = self._ranks.share(self._ranks.wait(started.decision, self._answer_others))
            if manifest is None:
                self._reload_and_decide(index, started)
                return
            if started.marker.exclusion == DIFFERENT:
                raise DamagedError("its own global weights are damaged")
            self._history.advance(manifest, partial(self._ranks.wait, started.merged))
        except DamagedError as error:
            self._reload(error)
            return
        overdue = self._site.transfers.overdue
        for rank_overdue in self._ranks.gather(dict(overdue)):
            overdue.update({replica: at for replica, at in rank_overdue.items() if at == index})
        self._note_new_head()
        if not self._is_attending and not manifest.final:
            self._after_missed()
        self._snapshot_if_due(before)

    def _reload_and_decide(self, index: int, started: _StartedSync) -> None:
        """Handle a sync at which no state had a majority: rebuild the state from a snapshot, and decide again."""
        self._warn(f"the sites' global weights differ. Replica {self._site.replica} reloads its own as a precaution.")
        self._restore(suspect_index=index)
        if self.head.next_index == index and not self.head.manifest.final:
            digest = self._state.digests(self.head)[self._plan.schedule.fragment_of(self.head.manifest.next_sync)]
            decide = partial(self._site.decide, index, started.marker, digest)
            self._started[index] = started._replace(decision=started.decision and self._clock.submit(decide))

    def _apply_decided(self) -> bool:
        """Apply the next manifest if it exists, and return whether it was applied."""
        try:
            if manifest := self._history.next_manifest():
                self._history.advance(manifest)
                self._note_new_head()
        except DamagedError as error:
            self._reload(error)
            return False
        return manifest is not None

    def _note_new_head(self) -> None:
        head = self.head
        if report := changes(head.plan.settings, self._plan.settings):
            raise ValueError(
                f"Other sites have changed the settings of the run at {self._files.store.url()} while this one was "
                f"silent: {report}. Start this site again with their settings."
            )
        self._site.advance_to(head)
        self._started = {index: started for index, started in self._started.items() if index >= head.next_index}

    def _snapshot_if_due(self, before: RunPosition) -> None:
        manifest = self.head.manifest
        replica = self._site.replica
        turn, rest = divmod(manifest.next_sync, self._site.options.rounds_per_snapshot * self._plan.schedule.fragments)
        is_wanted = (
            rest == 0
            or any(marker.exclusion == DIFFERENT for marker in manifest.left_out)
            # Without a new snapshot, a joining site would need the frozen values, the old settings or lost files.
            or manifest.tracked != before.manifest.tracked
            or before.manifest.plan is not None
            or any(member.is_fallback for member in manifest.members)
        )
        self._is_fallback &= not any(member.replica == replica for member in manifest.members)
        writers = manifest.members or manifest.left_out
        if is_wanted and writers and writers[turn % len(writers)].replica == replica:
            self.snapshots.start(self.run, self.head)

    def _reload(self, error: DamagedError) -> None:
        self._warn(f"replica {self._site.replica} reloads the run's state from a snapshot: {error}.")
        self._restore()

    def _restore(self, suspect_index: int | None = None) -> None:
        """Rebuild the state from a snapshot and the manifests after it. Snapshots at `suspect_index` are tried last."""
        tries: Counter[str] = Counter()
        self._is_fallback = False
        self._site.lease.note(has_state=False)
        while True:
            snapshots, goal = self._ranks.on_first(self._find_snapshots_and_goal)
            cause = ""
            for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.index == suspect_index):
                tries[snapshot.folder] += 1
                # Download a snapshot only on tries 1, 2, 4, 8, ..., because a download costs more than a listing.
                if tries[snapshot.folder].bit_count() == 1:
                    cause = self._rebuild(snapshot, goal, is_fresh=not self.has_joined and tries.total() == 1)
                    if not cause:
                        break
                cause = cause or "no stored snapshot leads to the run's state"
            if not cause:
                break
            may_get_snapshot = self._ranks.on_first(partial(self._ask_for_snapshot, snapshots, cause))
            if not may_get_snapshot and self._fall_back(cause):
                break
        self._site.lease.note(has_state=True, loading=None)
        self._note_new_head()

    def _find_snapshots_and_goal(self) -> tuple[list[Snapshot], RunPosition]:
        self._site.lease.check()
        self._files.activity.will_wait("the store")
        snapshots = self._files.snapshots(self.run)
        self._site.lease.beat(loading=snapshots[0].index)
        known = [self._site.head] if self.has_joined else []
        return snapshots, max([self._files.newest_head(self.run), *known], key=lambda head: head.next_index)

    def _rebuild(self, snapshot: Snapshot, goal: RunPosition, is_fresh: bool) -> str:
        """Load a snapshot and replay up to `goal`. Return the reason for a failure, or "" on success."""
        try:
            self._site.lease.note(loading=snapshot.index)
            self._history.load(snapshot, is_fresh)
            self._history.replay(goal)
        except DamagedError as error:
            return str(error)
        return ""

    def _ask_for_snapshot(self, tried: list[Snapshot], cause: str) -> bool:
        """Ask a live site for a new snapshot. Return False if none has appeared and no site can write one."""

        def has_come() -> bool:
            return any(snapshot not in tried for snapshot in self._files.snapshots(self.run))

        self._site.lease.note(loading=None)
        return has_come() or self._requests.ask(f"a usable snapshot ({cause})", has_come)

    def _fall_back(self, cause: str) -> bool:
        """Continue from the last state that can be rebuilt, because no live site has the run's exact state.

        Return False if that fails but the snapshots have changed meanwhile, so that the caller should try again.
        """
        snapshots, goal = self._ranks.on_first(self._find_snapshots_and_goal)
        try:
            step = self._history.salvage(snapshots, goal)
        except DamagedError as error:
            if self._ranks.on_first(partial(self._files.snapshots, self.run)) != snapshots:
                return False
            raise OSError(f"The run can't go on: {error}. Start a new URL from a site's checkpoint.") from None
        self._is_fallback = True
        lost = f"The steps from there to {goal.manifest.step} are lost" if step < goal.manifest.step else "None is lost"
        self._warn(
            f"the run at {self._files.store.url()} can't be replayed exactly ({cause}), and no live site can help. "
            f"Replica {self._site.replica} falls back to the last sound state, from step {step}. {lost}."
        )
        return True

    def _warn(self, text: str) -> None:
        if self._ranks.rank == 0:
            log.warning(f"DiLoCo: {text}")


class StateRequests:
    """Asks the live sites, in turn, for a snapshot. It runs on a job's first rank.

    A request is a `.need` file in the folder of the other site's heartbeat.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._files = site.files
        self._clock = site.files.clock
        self._asked = 0

    def ask(self, what: str, has_come: Callable[[], bool]) -> bool:
        """Send a request, and wait up to the grace time for `has_come`. Return False if no live site could answer."""
        site = self._site
        self._asked = self._asked + 1
        site.lease.beat()
        self._files.activity.will_wait(what)
        others = {r: beat for r, beat in heartbeats(self._files).items() if r != site.replica and beat.has_state}
        living = living_sites(self._clock, others, partial(heartbeats, self._files))
        if has_come() or not living:
            return has_come()
        helpers = sorted(living)
        name = f"replicas/{helpers[self._asked % len(helpers)]:d}/{site.replica:d}.need"
        self._files.write(name, StateRequest().dump())
        deadline = self._clock.now() + site.options.grace
        waits = poll_intervals(site.lease.period)
        while not has_come() and self._clock.now() < deadline:
            site.lease.check()
            self._clock.sleep(next(waits))
        return True
