"""Finds a number for a site that was given none, and holds it until the site has joined the run."""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count

from lightning_diloco.comm.groups import Groups
from lightning_diloco.storage.clock import Clock
from lightning_diloco.storage.folder import Folder
from lightning_diloco.store.bucket.files import RunFiles, probe
from lightning_diloco.store.bucket.records import checksum_of
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.protocol.lease import NumberTakenError, SiteLease, heartbeats, living_sites
from lightning_diloco.store.site_ranks import on_first_rank


def job_origin() -> str:
    """Return a text that is the same for a job that is started again in the same place."""
    return checksum_of([os.environ.get("SLURMD_NODENAME", socket.gethostname()), os.getcwd()])


@contextmanager
def numbered(store: StoreExchange, groups: Groups) -> Iterator[StoreExchange]:
    """Yield `store` with a number, which no other job can take inside this context. Collective.

    The number names the site's checkpoints, so it is needed long before the site joins.
    """
    if store.replica is not None:
        yield store
        return
    files = RunFiles(Folder(store.url, store.storage_options), Clock())
    try:
        yield store.with_number(*on_first_rank(groups, partial(_reserve, store, files)))
    finally:
        files.clock.stop(patience=5)


def _reserve(store: StoreExchange, files: RunFiles) -> tuple[int, str]:
    """Take the lease of a free number. Return the number, and the token by which the site takes the lease over."""
    token = uuid.uuid4().hex
    probe(files.store, token)
    if files.version() == 1:
        raise ValueError(f"{store.url} holds a run of version 1. Continue it once with `replica` and `replicas`.")
    files.run()  # a run that was converted keeps its files in a subfolder
    seen = heartbeats(files)
    living = living_sites(files.clock, seen, partial(heartbeats, files), beats=2)
    origin = job_origin()
    earlier = sorted(number for number, beat in seen.items() if beat.origin == origin)
    for number in chain(earlier, range(store.replicas) if store.replicas else count()):
        if number not in living and number < (store.replicas or number + 1):
            lease = SiteLease(files, number, store.grace_seconds, token)
            lease.note(origin=origin)
            with suppress(NumberTakenError):
                lease.acquire()
                return number, token
    raise ValueError(f"All {store.replicas} `replicas` of {store.url} are alive. Leave `replicas` out to add a site.")
