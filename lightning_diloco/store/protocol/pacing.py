"""Watches the next sync during training, and tells a slow site when to cut its round short."""

import statistics
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from lightning_diloco.store.bucket.records import Marker, SyncManifest
from lightning_diloco.store.protocol.site import Site

# Sites whose step times differ by less than this factor count as equally fast.
SLOWER = 1.5


class ClosingSync(NamedTuple):
    """A sync that other sites have reached or decided, and to which this site has sent nothing yet."""

    sync: int
    seen: Marker | SyncManifest
    since: float
    is_awaited: bool


def should_send(closing: ClosingSync, now: float, steps: int, pace: float, grace: float) -> bool:
    """Return whether the site should cut its round short and send now.

    Equally fast sites finish the round, so that their result doesn't depend on timing.
    """
    seen = closing.seen
    if seen.step == steps:
        return False  # the sync is due anyway
    if seen.step < steps or not closing.is_awaited or (isinstance(seen, SyncManifest) and not seen.final):
        return True
    is_slower = isinstance(seen, Marker) and 0 < SLOWER * seen.pace < pace
    needed = (seen.step - steps) * pace
    return (is_slower and needed > grace / 100) or now - closing.since + needed > grace / 2


def pause_between_polls(idle: float, round_seconds: float, is_slow: bool) -> float:
    """Return the seconds until the next poll, `idle` seconds into a round that the fastest site needs so long for.

    There are few polls in the first half of that round. After that, the pauses grow with the wait.
    A slow site polls more often around the round's end, because the others then wait for it to notice.
    """
    pause = max(round_seconds / 2 - idle, idle / 8)
    if is_slow:
        pause = min(pause, max(abs(round_seconds - idle) / 2, round_seconds / 50))
    return max(pause, 0.01)


class Pacer:
    """Measures the site's speed and polls the next sync. It runs on a job's first rank."""

    def __init__(self, site: Site, steps_per_sync: float) -> None:
        self._site = site
        self._clock = site.files.clock
        self._grace = site.options.grace
        self._steps_per_sync = steps_per_sync
        self._closing: ClosingSync | None = None
        self._durations: deque[float] = deque(maxlen=15)
        self._transfer: Future[Any] | None = None
        self._announcement: Future[None] | None = None
        self._idle_since = self._clock.now()
        self._wake = threading.Event()

    def note_step(self, seconds: float) -> None:
        self._durations.append(seconds)

    def note_transfer(self, transfer: "Future[Any]") -> None:
        """Stop polling until this transfer is done."""
        self._transfer = transfer
        transfer.add_done_callback(self.wake)

    def wake(self, _: object = None) -> None:
        self._idle_since = self._clock.now()
        self._wake.set()

    def announce(self) -> None:
        if self._site.has_to_announce and (self._announcement is None or self._announcement.done()):
            self._announcement = self._clock.submit(self._site.announce)

    @property
    def pace(self) -> float:
        """Seconds per step, or 0 if not known yet. It is a median, so a validation or a slow batch doesn't move it."""
        durations = list(self._durations)  # the polling thread reads them too
        return statistics.median(durations) if len(durations) >= 3 else 0.0

    @property
    def is_transferring(self) -> bool:
        return self._transfer is not None and not self._transfer.done()

    def closing_step(self, sync: int, steps: int) -> int:
        """Return the run's step if the site, now at step `steps`, should send `sync` at once. Otherwise return 0."""
        closing = self._closing
        if closing and closing.sync == sync and should_send(closing, self._clock.now(), steps, self.pace, self._grace):
            return max(closing.seen.step, steps)
        return 0

    def watch(self) -> None:
        """Poll the next sync in a loop. To end the loop, stop the clock and call `wake`."""
        while True:
            was_woken = self._wake.wait(self._pause())
            self._wake.clear()
            self._clock.sleep(0)
            if not (was_woken or self.is_transferring or self._site.head.manifest.final):
                self._look()

    def _pause(self) -> float:
        idle = self._clock.now() - self._idle_since
        last, plan = self._site.head
        fastest = min((marker.pace for marker in last.attending if not marker.is_idle), default=0.0)
        # During the opening, syncs are closer together than usual.
        steps = min(self._steps_per_sync, plan.schedule.step_of(last.next_sync) - last.step)
        pause = pause_between_polls(idle, fastest * steps, is_slow=0 < SLOWER * fastest < self.pace)
        return min(pause, self._grace / 4, 5)

    def _look(self) -> None:
        head = self._site.head
        sync = head.manifest.next_sync
        last = self._closing if self._closing and self._closing.sync == sync else None
        if last and isinstance(last.seen, SyncManifest):
            return
        if seen := self._site.peek(head.next_index):
            self._closing = ClosingSync(sync, seen, last.since if last else self._clock.now(), self._site.is_attending)
