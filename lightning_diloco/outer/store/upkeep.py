"""Writes snapshots, and removes what they make needless."""

import logging
from contextlib import suppress

from lightning_diloco.outer.store import records
from lightning_diloco.outer.store.clock import Clock
from lightning_diloco.outer.store.history import Head
from lightning_diloco.outer.store.lease import newest_heartbeat
from lightning_diloco.outer.store.ledger import Ledger
from lightning_diloco.outer.store.records import Heartbeat, Run, Snapshot, UnusableError

log = logging.getLogger("lightning_diloco")


def upload_state(ledger: Ledger, head: Head, replica: int, incarnation: int) -> Snapshot:
    data = head.state.dump()
    snapshot = Snapshot(replica, incarnation, head.manifest, head.state.digest, records.checksum(data))
    ledger.write_verified(snapshot.name("safetensors"), data)
    return snapshot


class Upkeep:
    def __init__(self, ledger: Ledger, clock: Clock, run: Run, replica: int, incarnation: int, grace: float) -> None:
        self._ledger, self._clock, self._run, self._grace = ledger, clock, run, grace
        self._job = replica, incarnation
        self._busy = False
        self._published = run.origin.index
        # By replica: the heartbeat of a job that is loading, and since when it has been that.
        self._loaders: dict[int, tuple[Heartbeat, float]] = {}

    def start(self, head: Head) -> None:
        """Like `publish`, but beside training. Does nothing while the last one is still under way."""

        def work() -> None:
            try:
                self.publish(head)
            except Exception:
                log.exception("DiLoCo: a snapshot failed. Training goes on, and the bucket grows until one succeeds.")
            finally:
                self._busy = False

        if not self._busy:
            self._busy = True
            self._clock.spawn(work)

    def publish(self, head: Head) -> None:
        if head.next_index > self._published:
            self._published = head.next_index
            snapshot = upload_state(self._ledger, head, *self._job)
            self._ledger.write_verified(snapshot.name("json"), snapshot.dump())
            self._clean_up(min([head.next_index - 1, *self._being_loaded()]))

    def _clean_up(self, highest: int) -> None:
        ledger, old_floor = self._ledger, self._ledger.floor()
        candidates = (snapshot for snapshot in ledger.snapshots(self._run) if old_floor < snapshot.index <= highest)
        floor = next((snapshot.index for snapshot in candidates if self._is_sound(snapshot)), old_floor)
        if floor > old_floor:
            ledger.write(records.floor_name(floor))
        for match in ledger.names("snapshots", r"(\d+)\D.*"):
            if int(match[1]) < floor:
                ledger.remove(f"snapshots/{match[0]}")
        for match in ledger.names("syncs", r"\d+"):
            if int(match[0]) < floor:
                ledger.remove(f"syncs/{match[0]}", recursive=True)
        # Left by a job that lost the race to begin the run, and died.
        for match in ledger.names("", r"frozen-\d+-\d+\.safetensors"):
            if match[0] != self._run.frozen_name:
                ledger.remove(match[0])

    def _is_sound(self, snapshot: Snapshot) -> bool:
        """Whether the file is whole, and holds the state that the run went on from."""
        with suppress(UnusableError):
            following = self._ledger.manifest(snapshot.index)
            if following is not None and following.base == snapshot.digest:
                self._ledger.verified(snapshot.name("safetensors"), snapshot.checksum)
                return True
        return False

    def _being_loaded(self) -> list[int]:
        held = []
        for replica in range(self._run.settings["replicas"]):
            _, beat = newest_heartbeat(self._ledger, replica)
            if beat is not None and beat.loading is not None and not beat.left:
                if replica not in self._loaders or self._loaders[replica][0] != beat:
                    self._loaders[replica] = beat, self._clock.now()
                if self._clock.now() - self._loaders[replica][1] < max(self._grace, 4 * beat.period):
                    held.append(beat.loading)
        return held
