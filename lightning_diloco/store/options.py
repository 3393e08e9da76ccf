"""The options of a site."""

import math
import os
from typing import Any

from lightning_diloco.comm.topology import check_count
from lightning_diloco.storage.urls import checked_url


class StoreExchange:
    """Makes this job one replica of a run whose replicas meet in a bucket or a shared folder.

    Args:
        url: The run's own folder, such as "s3://bucket/run" or a path. Every site gives the same URL.
        replica: This site's number, from 0 to `replicas` - 1.
        replicas: How many sites the data is split over.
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
        replica: int,
        replicas: int,
        min_replicas: int = 1,
        grace_seconds: float = 60.0,
        snapshot_every_n_rounds: int = 10,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise ValueError(f'`url` must be a path or a URL such as "s3://bucket/run", but is {url!r}.')
        check_count("replica", replica, 0)
        check_count("replicas", replicas)
        check_count("min_replicas", min_replicas)
        check_count("snapshot_every_n_rounds", snapshot_every_n_rounds)
        if replica >= replicas:
            raise ValueError(f"`replica` counts from 0 and must be below `replicas` ({replicas}), but is {replica}.")
        if min_replicas > replicas:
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


def check_exchange(exchange: object) -> None:
    if not isinstance(exchange, StoreExchange | None):
        raise TypeError(f"`exchange` must be a `lightning_diloco.StoreExchange(...)` or None, but is {exchange!r}.")
