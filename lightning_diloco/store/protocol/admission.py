"""Admits a job to a run: finds or begins the run, and changes the run's settings to the job's if that is allowed."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_diloco.replica.agreement import differences
from lightning_diloco.storage.clock import poll_intervals
from lightning_diloco.store.bucket import records
from lightning_diloco.store.bucket.records import EMPTY, Marker, RunPlan, RunPosition, RunRecord, SyncManifest
from lightning_diloco.store.data.ledger import DataLedger, DataReport
from lightning_diloco.store.protocol.lease import heartbeats, living_sites, newest_heartbeat
from lightning_diloco.store.protocol.site import Site

log = logging.getLogger("lightning_diloco")


def changes(run_settings: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    """Describe how a job's settings differ from the run's. Return "" if they agree.

    A setting that the job doesn't state is not compared. For example, a plain loop states no `max_steps`.
    """
    stated = {name: value for name, value in run_settings.items() if name in own}
    return differences(stated, json.loads(json.dumps(own)), ("in the run", "here"))


def first_manifest(
    replica: int, plan: RunPlan, step: int, tracked: str, ledger: DataLedger | None = None
) -> SyncManifest:
    """Build the manifest that comes before a run's first sync. It lists the replicas to wait for at that sync.

    If another replica begins the run, replica 0 has already stayed away for the grace time, and is not listed.
    """
    replicas = plan.settings["replicas"]
    next_sync = plan.schedule.syncs_by(step)
    expected = [Marker(other, 0, step, exclusion=EMPTY) for other in range(bool(replica), replicas)]
    return SyncManifest(
        next_sync - 1, step, next_sync, replica, None, "", [], expected, [0] * replicas, tracked, ledger=ledger
    )


class Admission:
    """Decides whether a job may join a run, and on what settings. It runs on the job's first rank.

    `plan` has the job's own settings, and `step` is the step of its checkpoint.
    `states_replicas` is False if the job was given no count of sites.
    """

    def __init__(
        self,
        site: Site,
        plan: RunPlan,
        step: int,
        check: Callable[[RunRecord], None],
        states_replicas: bool = True,
        step_samples: int = 1,
    ) -> None:
        self._states_replicas = states_replicas
        self._step_samples = step_samples
        self._site = site
        self._files = site.files
        self._clock = site.files.clock
        self._plan = plan
        self._step = step
        self._check = check
        self._url = site.files.store.url()
        self._checksum = records.checksum_of(plan.settings)

    def find_run(self) -> RunRecord | None:
        """Acquire the replica's lease and return the run. Return None if this job should begin the run."""
        # Check before taking the lease, so that a refused job doesn't displace a job that was only silent.
        if run := self._files.run():
            self._check(run)
            self.check_can_join(self._files.newest_head(run))
        self._site.lease.note(settings=self._checksum)
        self._site.lease.acquire()
        return run or self._await_run()

    def begin(self, run: RunRecord) -> RunRecord:
        """Try to create the run, whose first snapshot must be uploaded already.

        Return the run that is stored, which is another job's if that job was faster.
        """
        if not self._files.create(records.RUN, run.dump()):
            self._files.remove_folder(run.origin.folder)
        return self._files.run() or run

    def agree_on_plan(self, run: RunRecord) -> RunPlan:
        """Return the run's plan, after changing it to this job's settings if they differ and no live site objects."""
        self._check(run)
        while self.check_can_join(head := self._files.newest_head(run)):
            self._site.lease.check()
            change = self._change(head)
            if self._files.create_manifest(change):
                verb = "extends" if head.manifest.final else "continues"
                report = changes(head.plan.settings, self._settings_at(head))
                log.warning(f"DiLoCo: replica {change.author} {verb} the run from step {change.step}: {report}.")
        return head.plan

    def _settings_at(self, head: RunPosition) -> dict[str, Any]:
        """Return the settings that this job asks of the run.

        Dealt data needs no count of sites, and only a run that deals its data has epochs of its own.
        """
        own = dict(self._plan.settings)
        if head.manifest.ledger is None:
            own.pop("max_epochs", None)
        if "max_epochs" in own or not self._states_replicas:
            own["replicas"] = head.plan.settings["replicas"]
        return own

    def _await_run(self) -> RunRecord | None:
        """Wait for replica 0 to begin the run from its weights. Return None if this job is replica 0, or it is away."""
        grace = self._site.options.grace * bool(self._site.replica)
        last_beat = None
        deadline = self._clock.now() + grace
        waits = poll_intervals(longest=min(self._site.options.grace / 2, 5))
        while True:
            has_syncs = self._files.names("syncs", r"\d+")
            if run := self._files.run():
                return run
            if has_syncs:
                raise ValueError(f"{self._url} holds a run's syncs but no {records.RUN}. Use a new URL.")
            # Keep waiting while replica 0 is alive, because it may be uploading the first snapshot.
            if grace and (beat := newest_heartbeat(self._files, 0)[1]) != last_beat:
                deadline = self._clock.now() + grace
                last_beat = beat
            if self._clock.now() >= deadline:
                self._files.activity.will_wait("the store")
                return None
            self._files.activity.will_wait("replica 0 to begin the run", deadline - self._clock.now())
            self._clock.sleep(next(waits))

    def check_can_join(self, head: RunPosition, is_alone: bool = False) -> bool:
        """Raise unless this job can join the run. Return whether the run's settings must be changed first."""
        last = head.manifest
        schedule = head.plan.schedule
        report = changes(head.plan.settings, self._settings_at(head))
        if self._step >= schedule.step_of(last.next_sync + schedule.fragments) and (report or not last.final):
            raise ValueError(
                f"This site's checkpoint is from step {self._step}, but the run at {self._url} is only at step "
                f"{last.step}. Start without the checkpoint to join that run, or use a new URL."
            )
        refusal = f"This site and the run at {self._url} differ in their settings: {report}."
        if report and last.final and not self._extends(head):
            raise ValueError(f"{refusal} That run has ended. Raise its limit to extend it, or use a new URL.")
        if report and not last.final and not is_alone:
            # A job that has only reserved its number has no settings yet.
            others = {r: b for r, b in heartbeats(self._files).items() if b.settings not in ("", self._checksum)}
            self._files.activity.will_wait("sites with other settings to prove dead", 20)
            if living := living_sites(self._clock, others, partial(heartbeats, self._files)):
                raise ValueError(
                    f"{refusal} Replicas {sorted(living)} are alive. Start this site with their settings, or stop all "
                    "sites and start them again with the new settings."
                )
        return bool(report)

    def _extends(self, head: RunPosition) -> bool:
        """Return whether this job's `max_steps` or `max_epochs` lets an ended run continue."""
        ledger = head.manifest.ledger
        max_epochs = self._settings_at(head).get("max_epochs", head.plan.max_epochs)
        if ledger and max_epochs != head.plan.max_epochs and ledger.is_complete(head.plan.max_epochs):
            max_steps = self._plan.settings.get("max_steps", -1)
            return not ledger.is_complete(max_epochs) and not 0 <= max_steps <= head.manifest.step
        limits = head.plan.settings.get("max_steps", 0), self._plan.settings.get("max_steps", 0)
        run_limit, own_limit = (math.inf if limit == -1 else limit for limit in limits)
        if own_limit == run_limit or own_limit <= head.manifest.step:
            return False
        # A run without a limit has ended for another reason, so any limit beyond its step extends it.
        return own_limit > run_limit or run_limit == math.inf

    def _change(self, head: RunPosition) -> SyncManifest:
        """Build the manifest that changes the run's settings to this job's."""
        last = head.manifest
        settings = self._settings_at(head)
        replicas = max(settings["replicas"], self._plan.settings["replicas"])
        plan = replace(self._plan, settings=settings | {"replicas": replicas})
        if plan.schedule.fragments == head.plan.schedule.fragments:
            plan = replace(plan, fragment_of=head.plan.fragment_of)
        ledger = last.ledger
        if ledger:  # until the sites have reported, they are taken to be like this one
            sites = dict.fromkeys(range(replicas), DataReport(step_samples=self._step_samples))
            ledger = ledger.up_to(plan.max_epochs).after_sync(sites, [], [], settings["sync_every"], plan.max_epochs)
        is_same_schedule = plan.schedule == head.plan.schedule
        return last.following(
            self._site.replica,
            plan=plan,
            next_sync=last.next_sync if is_same_schedule and not last.final else plan.schedule.syncs_by(last.step),
            left_out=[Marker(replica, 0, last.step, exclusion=EMPTY) for replica in range(replicas)],
            totals=[*last.totals, *[0] * (replicas - len(last.totals))],
            accepted=last.accepted if is_same_schedule else [],
            by_replica=last.by_replica if is_same_schedule else [],
            ledger=ledger,
        )
