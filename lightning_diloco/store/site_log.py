"""Reports to a site's operator, in the log and in the heartbeat that `inspect` shows."""

import logging
import math
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_diloco.names import format_bytes
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket.records import Marker, Profile, RunPosition, RunRecord, SyncManifest, sha256_checksum
from lightning_diloco.store.profiles import describe_differences
from lightning_diloco.store.protocol.site import Site

log = logging.getLogger("lightning_diloco")
# Batch sizes may differ between sites, but a factor this large suggests that they count different things.
_SUSPICIOUS_BATCH_RATIO = 16


class SiteLog:
    """Logs a site's warnings without repeating them, and updates its status. It runs on a job's first rank."""

    def __init__(self, site: Site, profile: Profile) -> None:
        self._site = site
        self._profile = profile
        self._activity = site.files.activity
        self._url = site.files.store.url()
        self._replica = site.replica
        self.checksum = sha256_checksum(profile.dump())[-8:]
        self._seen: set[object] = {self.checksum}
        self._status: dict[str, Any] = {}
        # The other sites that came to the latest sync.
        self._present: set[int] = set()
        self._missed = self._cut_short = 0

    def publish_profile(self) -> None:
        self._site.files.write(_profile_name(self._replica), self._profile.dump())

    def note_joined(self, run: RunRecord, head: RunPosition) -> None:
        last = head.manifest
        if report := describe_differences(run.profile, self._profile, "at the run's start"):
            warnings.warn(
                f"Replica {self._replica} trains with other settings than the run began with: {report}.", stacklevel=1
            )
        if last.final:
            warnings.warn(
                f"NOTHING WILL BE TRAINED: the run at {self._url} has already ended at step {last.step}. The model "
                "gets its final weights. Raise `max_steps` or `max_epochs` to extend it, or use a new URL.",
                stacklevel=1,
            )
        self._present = {marker.replica for marker in last.attending} - {self._replica}
        self.note_status(step=last.step)

    def note_status(self, **values: Any) -> None:
        seconds = {f"{part}_seconds": self._activity.totals[part] for part in ("upload", "download", "waiting")}
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
        self._status = self._status | seconds | finite
        self._site.lease.note(status=self._status)

    def note_head(self, head: RunPosition, damaged: frozenset[int]) -> None:
        last = head.manifest
        self.note_status(step=last.step)
        self._note_attendance(last)
        if damaged:
            log.warning(
                f"DiLoCo: the uploads of replicas {sorted(damaged)} at step {last.step} were damaged, and left out."
            )
        own = next((marker for marker in last.attending if marker.replica == self._replica), None)
        for other in (marker for marker in last.attending if marker.profile):
            if self._is_new(other.profile):
                self._site.files.clock.spawn(partial(self._compare_profiles, other.replica))
            if own is not None:
                self._compare_batches(own, other)

    def _note_attendance(self, last: SyncManifest) -> None:
        """Log who has come, and who has left in good order. `SliceTransfers` logs those who were waited for in vain."""
        if last.fragment is None:
            return
        present = {marker.replica for marker in last.attending} - {self._replica}
        before = self._present
        self._present = present
        for replica in sorted(present - before):
            log.warning(f"DiLoCo: replica {replica} has joined at step {last.step}.")
        for replica in sorted(before - present - self._site.transfers.just_given_up()):
            log.warning(f"DiLoCo: replica {replica} has left at step {last.step}.")

    def note_missed(self) -> None:
        """Count a sync that was decided without this site, and warn if a slow link is the cause."""
        self._missed += 1
        up = self._activity.latest["upload"]
        down = self._activity.latest["download"]
        grace = self._site.options.grace
        if self._missed > 1 and up + down > grace / 2:
            self._warn(
                "missed",
                f"replica {self._replica} misses syncs because its link is slow: it needs {down:.1f} s to download one "
                f"and {up:.1f} s to upload one, and the others wait only {grace:g} s. Set `grace_seconds` to at least "
                f'{math.ceil(3 * (up + down))} at every site, or send less with `compression="int4"`.',
            )

    def note_cut_short(self, head: RunPosition) -> None:
        """Count a round that this site has ended early to keep up, and warn if a slow link is the cause."""
        self._cut_short += 1
        pace = min((marker.pace for marker in head.manifest.attending if marker.pace), default=0.0)
        seconds = self._activity.latest["download"]
        schedule = head.plan.schedule
        if self._cut_short > 2 and pace and seconds > max(0.25, pace * schedule.steps_between_syncs / 2):
            steps = math.ceil(seconds / pace)
            self._warn(
                "cut short",
                f"replica {self._replica} trains few steps of each round because its link is slow: it needs "
                f"{seconds:.1f} s to download a sync, in which the fastest site makes {steps} steps. Restart all sites "
                f"with `sync_every` at {10 * steps * schedule.fragments} or more, or send less with "
                '`compression="int4"`.',
            )

    def _compare_profiles(self, replica: int) -> None:
        with suppress(DamagedError):
            profile = self._site.files.record(Profile, _profile_name(replica))
            if profile and (report := describe_differences(profile, self._profile, f"at replica {replica}")):
                log.warning(f"DiLoCo: replicas {replica} and {self._replica} train differently: {report}.")

    def _compare_batches(self, own: Marker, other: Marker) -> None:
        if max(own.batch, other.batch) >= _SUSPICIOUS_BATCH_RATIO * min(own.batch, other.batch) > 0:
            self._warn(
                ("batch", other.replica),
                f"replica {other.replica} counts {other.batch:g} samples a step and rank, this one {own.batch:g}. "
                "Sites are weighed by these counts, so all must count the same thing, be it tokens or sequences.",
            )

    def _warn(self, key: object, text: str) -> None:
        if self._is_new(key):
            log.warning(f"DiLoCo: {text}")

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def describe_totals(totals: Counter[str], ddp_bytes: float) -> str:
    up, down = (format_bytes(totals[f"sync bytes {way}"] + totals[f"snapshot bytes {way}"]) for way in ("up", "down"))
    with_ddp = f", where DDP would have sent {format_bytes(ddp_bytes)}" * bool(ddp_bytes)
    return f"This site uploaded {up} and downloaded {down}{with_ddp}."


def _profile_name(replica: int) -> str:
    return f"replicas/{replica:d}/profile.json"
