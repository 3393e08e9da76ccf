"""The options of a site."""

import math
import os
import uuid
from copy import copy
from typing import Any

from lightning_diloco.comm.topology import check_count
from lightning_diloco.mistakes import checking_options
from lightning_diloco.storage.urls import checked_url

ROUNDS_PER_SNAPSHOT = 10


@checking_options
class StoreExchange:
    """Makes this job one replica of a run whose replicas meet in a bucket or a shared folder.

    Args:
        url: The run's own folder, such as "s3://bucket/run" or a path. Every site gives the same URL.
        replica: This site's number, counted from 0. By default the site takes the lowest free one.
        replicas: How many sites to expect at the start, and to split data over that the run can't deal.
        min_replicas: The fewest sites that a sync needs. While there are fewer, they wait for more.
        grace_seconds: How long the others wait for a site that was expected, before they go on without it.
        snapshot_every_n_rounds: How often the outer state is written to the bucket. A site that joins replays up to
            this many rounds, and the bucket holds up to twice as many.
        storage_options: Passed to fsspec.
    """

    def __init__(
        self,
        url: str | os.PathLike,
        *,
        replica: int | None = None,
        replicas: int | None = None,
        min_replicas: int = 1,
        grace_seconds: float = 60.0,
        snapshot_every_n_rounds: int = ROUNDS_PER_SNAPSHOT,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise ValueError(f'`url` must be a path or a URL such as "s3://bucket/run", but is {url!r}.')
        if replica is not None:
            check_count("replica", replica, 0)
        if replicas is not None:
            check_count("replicas", replicas)
        check_count("min_replicas", min_replicas)
        check_count("snapshot_every_n_rounds", snapshot_every_n_rounds)
        if replica is not None and replicas is not None and replica >= replicas:
            raise ValueError(f"`replica` counts from 0 and must be below `replicas` ({replicas}), but is {replica}.")
        if replicas is not None and min_replicas > replicas:
            raise ValueError(f"`min_replicas` must be at most `replicas` ({replicas}), but is {min_replicas}.")
        if not isinstance(grace_seconds, int | float) or not 0 < grace_seconds < math.inf:
            raise ValueError(f"`grace_seconds` must be a number above 0, but is {grace_seconds!r}.")
        self.url = checked_url(url)
        self.storage_options = storage_options
        self.replica = replica
        self.replicas = replicas
        self.min_replicas = min_replicas
        self.grace_seconds = grace_seconds
        self.snapshot_every_n_rounds = snapshot_every_n_rounds
        self._token = ""

    def with_number(self, replica: int, token: str) -> "StoreExchange":
        """Return a copy for a job that has reserved a number. The token is that of the reservation's heartbeat."""
        numbered = copy(self)
        numbered.replica = replica
        numbered._token = token
        return numbered

    def job_token(self) -> str:
        return self._token or uuid.uuid4().hex

    @property
    def number(self) -> int:
        assert self.replica is not None
        return self.replica

    @property
    def expected_replicas(self) -> int:
        """The sites that a run's first sync waits for."""
        return self.replicas or self.min_replicas


def check_exchange(exchange: object) -> None:
    if not isinstance(exchange, StoreExchange | None):
        raise TypeError(f"`exchange` must be a `lightning_diloco.StoreExchange(...)` or None, but is {exchange!r}.")
