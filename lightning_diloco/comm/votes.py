"""Lets some ranks find out whether all have come to the same point, at no cost to those that don't come."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_ALL, _NOT_ALL = b"all", b"not all"


def all_come(store: Any, point: str, ranks: int, patience_seconds: float) -> bool:
    """Wait for so many ranks to name `point` in the store. All ranks that ask get the same answer."""
    verdict = f"{point}/verdict"
    try:
        if store.add(point, 1) == ranks:
            return store.compare_set(verdict, "", _ALL) == _ALL
        with suppress(dist.DistStoreError):
            store.wait([verdict], timedelta(seconds=patience_seconds))
        return store.compare_set(verdict, "", _NOT_ALL) == _ALL
    except dist.DistNetworkError:  # the rank that kept the store has ended its script
        return False
