"""Ensures that only one live job has each replica number, and tells live jobs from dead ones."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from typing_extensions import override

from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.lease import MISSED_BEATS, Lease, living_holders
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import Heartbeat, StateRequest

Heartbeats = dict[int, Heartbeat]


class NumberTakenError(ValueError):
    """A live job has this replica number."""


def heartbeat_name(replica: int, incarnation: int) -> str:
    return f"replicas/{replica:d}/{incarnation:d}.json"


def incarnations(files: RunFiles, replica: int) -> list[int]:
    return sorted(int(match[1]) for match in files.names(f"replicas/{replica:d}", r"(\d+)\.json"))


def newest_heartbeat(files: RunFiles, replica: int) -> tuple[int, Heartbeat | None]:
    incarnation = max(incarnations(files, replica), default=0)
    with suppress(DamagedError):
        return incarnation, files.record(Heartbeat, heartbeat_name(replica, incarnation)) if incarnation else None
    return incarnation, None


def heartbeats(files: RunFiles, replicas: Iterable[int] | None = None) -> Heartbeats:
    """Return the heartbeat of each replica's newest job."""
    numbers = [int(match[0]) for match in files.names("replicas", r"\d+")] if replicas is None else list(replicas)
    found = files.clock.map(lambda replica: newest_heartbeat(files, replica)[1], numbers)
    return {replica: beat for replica, beat in zip(numbers, found, strict=True) if beat}


def living_sites(
    clock: Clock, seen: Heartbeats, read: Callable[[Iterable[int]], Heartbeats], beats: int = MISSED_BEATS
) -> set[int]:
    """Return the replicas whose heartbeat changes from its value in `seen` within `beats` heartbeat periods."""

    def read_staying(replicas: Iterable[int]) -> dict[int, Heartbeat | None]:
        return {replica: None if beat.left else beat for replica, beat in read(replicas).items()}

    staying = {replica: beat for replica, beat in seen.items() if not beat.left}
    period = max((beat.period for beat in staying.values()), default=0.0)
    return living_holders(clock, staying, read_staying, beats * period, period / 4)


class SiteLease(Lease):
    """The lease on a replica number.

    The job with the highest incarnation holds it. A job that sees a higher incarnation than its own has lost it.
    """

    def __init__(self, files: RunFiles, replica: int, grace: float, token: str) -> None:
        super().__init__(files.clock, period=min(grace / 4, 5.0))
        self._files = files
        self._replica = replica
        self._grace = grace
        self._beat = Heartbeat(token, self.period)
        self._lock = threading.Lock()
        self.incarnation = 0
        # The requests from other sites that this site has not answered yet.
        self.requests: deque[StateRequest] = deque()

    def acquire(self) -> None:
        older, seen = newest_heartbeat(self._files, self._replica)
        # A heartbeat with this job's token is that with which it has reserved the number.
        if seen is not None and not seen.left and seen.token != self._beat.token and self._is_alive(older, seen):
            raise self._taken_error()
        own = older + 1
        while not self._files.create(name := heartbeat_name(self._replica, own), self._beat.dump()):
            if self._files.read(name) != b"":  # an empty file is a stray one, and the next name counts
                raise self._taken_error()
            own += 1
        *earlier, newest = incarnations(self._files, self._replica) or [0]
        if newest != own:
            raise self._taken_error()
        self.incarnation = newest
        self._start_heartbeat()
        for incarnation in earlier:
            self._files.remove(heartbeat_name(self._replica, incarnation))

    def check(self) -> None:
        if self.is_lost:
            raise RuntimeError(
                f"Another job has taken over replica {self._replica} in {self._files.store.url()}, because this one "
                "was silent for `grace_seconds`. That job carries on, and this one ends."
            )

    def note(self, **fields: Any) -> bytes:
        """Update the fields of the next heartbeat, and return its bytes."""
        with self._lock:
            self._beat = replace(self._beat, count=self._beat.count + 1, **fields)
            return self._beat.dump()

    def beat(self, **fields: Any) -> None:
        self._files.write(heartbeat_name(self._replica, self.incarnation), self.note(**fields))

    def _is_alive(self, incarnation: int, seen: Heartbeat) -> bool:
        """Watch this replica's earlier job, and return whether it is alive or a newer job has replaced it."""

        def read(_: object) -> dict[int, object]:
            newest, beat = newest_heartbeat(self._files, self._replica)
            has_left = newest == incarnation and (beat is None or beat.left)
            return {self._replica: None if has_left else (newest, beat)}

        seconds = max(self._grace, MISSED_BEATS * seen.period)
        self._files.activity.will_wait(f"the earlier job of replica {self._replica} to prove dead", seconds)
        interval = min(seen.period, self.period)
        return bool(living_holders(self._clock, {self._replica: (incarnation, seen)}, read, seconds, interval))

    @override
    def _renew(self) -> None:
        self.beat()
        self._read_folder()

    @override
    def _give_up(self) -> None:
        name = self._files.path(heartbeat_name(self._replica, self.incarnation))
        self._files.store.write(name, self.note(left=True))

    def _read_folder(self) -> None:
        """Check whether a newer job has taken the lease, and collect the requests of other sites."""
        folder = f"replicas/{self._replica:d}"
        found = self._files.names(folder, r"(\d+)\.(json|need)")
        self.is_lost = any(match[2] == "json" and int(match[1]) > self.incarnation for match in found)
        for name in (f"{folder}/{match[0]}" for match in found if match[2] == "need"):
            with suppress(DamagedError):
                if (request := self._files.record(StateRequest, name)) and request not in self.requests:
                    self.requests.append(request)
            self._files.remove(name)

    def _taken_error(self) -> NumberTakenError:
        return NumberTakenError(
            f"Replica {self._replica} of {self._files.store.url()} belongs to another job, which is alive. "
            "Give each job its own `replica` number or none, or stop the other one first."
        )
