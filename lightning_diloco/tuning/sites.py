"""Measures a site's store, and lets the sites of a run agree on their options."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from lightning_diloco.algorithm.settings import TUNABLE, Settings
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.records import DamagedError, Record
from lightning_diloco.storage.retries import RetryPolicy
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.reading import is_run, read_settings
from lightning_diloco.tuning.probes import ENOUGH_SECONDS

CHOICE = "tuning.json"
_FIRST_BYTES, _MOST_BYTES = 2**18, 2**26


@dataclass
class _Choice(Record):
    """The options chosen by the first site that tuned."""

    options: dict[str, Any]


class SiteTuning:
    def __init__(self, store: StoreExchange, timeout: timedelta) -> None:
        self._folder = Folder(store.url, store.storage_options, RetryPolicy(timeout.total_seconds()))
        self._probe = f"tuning-{store.replica}.probe"

    def chosen(self) -> dict[str, Any] | None:
        """Return the options that the sites must follow, or None if none are chosen yet.

        A run's own options take precedence over `tuning.json`. The run may have begun without tuning, or have been
        restarted with other options.
        """
        place = self._folder.root, self._folder.storage_options
        if is_run(*place):
            options = read_settings(*place)
        elif CHOICE in self._folder.entries():
            options = self._proposed()
        else:
            return None
        return {name: options[name] for name in TUNABLE}

    def propose(self, options: dict[str, Any]) -> dict[str, Any]:
        """Propose options, and return those that apply. The first proposal of any site wins."""
        if chosen := self.chosen():
            return chosen
        self._folder.create(CHOICE, _Choice(options).dump())
        return self.chosen() or options

    def _proposed(self) -> dict[str, Any]:
        url = self._folder.url(CHOICE)
        try:
            options = _Choice.parse(self._folder.read_record(CHOICE), url).options
            chosen = {name: options[name] for name in TUNABLE}
            Settings(**chosen)
            return chosen
        except (DamagedError, KeyError, ValueError) as error:
            raise ValueError(
                f"{url} can't be used: {error}. Remove it, and the sites will choose their options again."
            ) from None

    def measure(self, payload_bytes: int) -> tuple[float, float]:
        """Return the bytes per second of an upload followed by a download, and the seconds of a small request."""
        folder = self._folder
        name = self._probe

        def both_ways(size: int) -> float:
            data = os.urandom(size)  # random, so that nothing on the way can compress it
            return _seconds(lambda: folder.write(name, data)) + _seconds(lambda: folder.read(name, 0, size))

        request = min(both_ways(1) for _ in range(3)) / 2
        size = _FIRST_BYTES
        most = max(_FIRST_BYTES, min(payload_bytes, _MOST_BYTES))
        while (seconds := both_ways(size)) - 2 * request < 2 * ENOUGH_SECONDS and size < most:
            size = min(most, 4 * size)
        folder.remove(name)
        return 2 * size / max(seconds - 2 * request, seconds / 10), request


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
