"""How a job's first rank gets into a run: it finds or begins it, and brings its settings to the job's own."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_diloco.replica.agreement import differences
from lightning_diloco.storage.clock import pauses
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.records import EMPTY, Marker, RunPlan, RunPosition, RunRecord, SyncManifest
from lightning_diloco.store.protocol.lease import heartbeats, living_sites, newest_heartbeat
from lightning_diloco.store.protocol.site import Site

log = logging.getLogger("lightning_diloco")


def changes(theirs: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    """In words. A plain loop states no `max_steps`, and then any will do."""
    stated = {name: value for name, value in theirs.items() if name in own}
    return differences(stated, json.loads(json.dumps(own)), ("in the run", "here"))


def first_manifest(replica: int, plan: RunPlan, step: int, tracked: str) -> SyncManifest:
    """What a run's first sync follows. Replica 0 is not expected if it has stayed away so long that another begins."""
    replicas, next_sync = plan.settings["replicas"], plan.schedule.syncs_by(step)
    expected = [Marker(other, 0, step, exclusion=EMPTY) for other in range(bool(replica), replicas)]
    return SyncManifest(next_sync - 1, step, next_sync, replica, None, "", [], expected, [0] * replicas, tracked)


class Admission:
    """`plan` is what the job was started with, and `step` that of its checkpoint."""

    def __init__(self, site: Site, plan: RunPlan, step: int, check: Callable[[RunRecord], None]) -> None:
        self._site, self._files, self._clock = site, site.files, site.files.clock
        self._plan, self._step, self._check = plan, step, check
        self._url, self._checksum = site.files.store.url(), records.checksum_of(plan.settings)

    def find_run(self) -> RunRecord | None:
        """Take the replica number. None if this job is to begin the run."""
        if run := self._files.run():  # a job that is refused must not fence one that was only silent
            self._check(run)
            self.require_fit(self._files.newest_head(run))
        self._site.lease.note(settings=self._checksum)
        self._site.lease.acquire()
        return run or self._await_run()

    def begin(self, run: RunRecord) -> RunRecord:
        """Once its origin is uploaded. Returns the run that has won."""
        if not self._files.create(records.RUN, run.dump()):
            self._files.remove_folder(run.origin.folder)
        return self._files.run() or run

    def settle_plan(self, run: RunRecord) -> RunPlan:
        """The run's plan, changed first if no live site stands against that."""
        self._check(run)
        while self.require_fit(head := self._files.newest_head(run)):
            self._site.lease.check()
            change = self._change(head)
            if self._files.create(records.manifest_name(change.index), change.dump()):
                verb = "extends" if head.manifest.final else "continues"
                report = changes(head.plan.settings, self._plan.settings)
                log.warning(f"DiLoCo: replica {change.author} {verb} the run from step {change.step}: {report}.")
        return head.plan

    def _await_run(self) -> RunRecord | None:
        """The run starts from the first replica's weights, unless that one stays away."""
        grace, last_beat = self._site.options.grace * bool(self._site.replica), None
        deadline, waits = self._clock.now() + grace, pauses(longest=min(self._site.options.grace / 2, 5))
        while True:
            has_syncs = self._files.names("syncs", r"\d+")
            if run := self._files.run():
                return run
            if has_syncs:
                raise ValueError(f"{self._url} holds a run's syncs but no {records.RUN}. Use a new URL.")
            if grace and (beat := newest_heartbeat(self._files, 0)[1]) != last_beat:  # it may be uploading
                deadline, last_beat = self._clock.now() + grace, beat
            if self._clock.now() >= deadline:
                self._files.activity.will_wait("the store")
                return None
            self._files.activity.will_wait("replica 0 to begin the run", deadline - self._clock.now())
            self._clock.sleep(next(waits))

    def require_fit(self, head: RunPosition, is_alone: bool = False) -> bool:
        """Raise unless this job can join. Returns whether the run's settings must change for that."""
        last, schedule = head.manifest, head.plan.schedule
        report = changes(head.plan.settings, self._plan.settings)
        if self._step >= schedule.step_of(last.next_sync + schedule.fragments) and (report or not last.final):
            raise ValueError(
                f"This site's checkpoint is from step {self._step}, but the run at {self._url} is only at step "
                f"{last.step}. Start without the checkpoint to join that run, or use a new URL."
            )
        refusal = f"This site and the run at {self._url} differ in their settings: {report}."
        if report and last.final and not self._extends(head):
            raise ValueError(f"{refusal} That run has ended. Raise `max_steps` to extend it, or use a new URL.")
        if report and not last.final and not is_alone:
            others = {r: beat for r, beat in heartbeats(self._files).items() if beat.settings != self._checksum}
            self._files.activity.will_wait("sites with other settings to prove dead", 20)
            if living := living_sites(self._clock, others, partial(heartbeats, self._files)):
                raise ValueError(
                    f"{refusal} Replicas {sorted(living)} are alive. Start this site like them, or stop all sites and "
                    "start them again with the new settings."
                )
        return bool(report)

    def _extends(self, head: RunPosition) -> bool:
        limits = head.plan.settings.get("max_steps", 0), self._plan.settings.get("max_steps", 0)
        theirs, own = (math.inf if limit == -1 else limit for limit in limits)
        # A run without a limit has ended for another reason.
        return own != theirs and own > head.manifest.step and (own > theirs or theirs == math.inf)

    def _change(self, head: RunPosition) -> SyncManifest:
        last, plan, replicas = head.manifest, self._plan, self._plan.settings["replicas"]
        if plan.schedule.fragments == head.plan.schedule.fragments:
            plan = replace(plan, fragment_of=head.plan.fragment_of)
        is_same_schedule = plan.schedule == head.plan.schedule
        return last.following(
            self._site.replica,
            plan=plan,
            next_sync=last.next_sync if is_same_schedule and not last.final else plan.schedule.syncs_by(last.step),
            left_out=[Marker(replica, 0, last.step, exclusion=EMPTY) for replica in range(replicas)],
            totals=[*last.totals, *[0] * (replicas - len(last.totals))],
            accepted=last.accepted if is_same_schedule else [],
        )
