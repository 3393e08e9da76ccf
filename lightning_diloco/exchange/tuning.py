"""Chooses the options that the user has left open, from measurements of the link and of the first steps."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from lightning_diloco.comm.groups import Groups, gather_or_raise
from lightning_diloco.exchange.link_probe import largest, measure_link
from lightning_diloco.exchange.prediction import GOOD_SHARE, Job
from lightning_diloco.exchange.store.options import StoreExchange
from lightning_diloco.exchange.store.site_tuning import SiteTuning
from lightning_diloco.outer.global_weights import GlobalWeights
from lightning_diloco.outer.protocol import Exchange
from lightning_diloco.outer.settings import TUNABLE, Settings, as_arguments

T = TypeVar("T")
log = logging.getLogger("lightning_diloco")


class MeasuringTuner:
    def __init__(
        self, settings: Settings, groups: Groups, store: StoreExchange | None, build: Callable[[Settings], Exchange]
    ) -> None:
        self._settings, self._groups, self._store, self._build = settings, groups, store, build

    def build(self, settings: Settings) -> Exchange:
        return self._build(settings)

    def at_start(self) -> Settings:
        """With nothing left to tune, where a replica is alone or another site has chosen already."""
        if not self._settings.to_tune:
            return self._settings
        if self._store is None:
            return self._settings if self._groups.topology.replicas > 1 else self._settings.tuned({})
        chosen = self._on_first_rank(SiteTuning(self._store, self._groups.timeout).chosen)
        return self._settings if chosen is None else self._follow(chosen)

    def choose(self, weights: GlobalWeights, step: int, step_seconds: float) -> Settings:
        job = self._measure(weights, step_seconds)
        own = job.choose(self._settings, first_step=step)
        self._tell(
            f"a step takes {1000 * job.step_seconds:,.0f} ms, and the link carries {8e-6 * job.bytes_a_second:,.1f} "
            f"Mbit/s with a round trip of {1000 * job.round_trip_seconds:,.1f} ms."
        )
        if self._store is not None:
            site = SiteTuning(self._store, self._groups.timeout)
            if (chosen := self._on_first_rank(lambda: site.propose(_tunable(own)))) != _tunable(own):
                return self._follow(chosen)
        share = job.compute_share(own)
        self._tell(f"tuning expects to compute {share:.0%} of the time. To repeat: {as_arguments(_tunable(own))}.")
        if share < GOOD_SHARE and not job.is_link_negligible(own.compression):
            self._tell(
                "no choice hides this link. Lengthen the steps with gradient accumulation, or set fewer options."
            )
        return own

    def _measure(self, weights: GlobalWeights, step_seconds: float) -> Job:
        groups, store = self._groups, self._store
        own = sum(len(segment.weights) for segment in weights.segments)
        # One replica may have unfrozen more than another so far.
        parameters = max(1, int(largest(groups, sum(groups.replica_link.gather_objects(own)))))
        pass_seconds = min(_time_pass(weights) for _ in range(2))
        if store is None:
            connections = groups.connections(self._settings.outer_connections)
            rate, round_trip = measure_link(groups, connections, 4 * parameters)
        else:
            rate, round_trip = self._on_first_rank(lambda: SiteTuning(store, groups.timeout).measure(4 * parameters))
        return Job(
            parameters=parameters,
            replicas=store.replicas if store else groups.topology.replicas,
            step_seconds=max(largest(groups, step_seconds), 1e-6),
            pass_seconds=largest(groups, pass_seconds),
            bytes_a_second=rate,
            round_trip_seconds=round_trip,
            through_store=store is not None,
        )

    def _follow(self, chosen: dict[str, Any]) -> Settings:
        settings = self._settings.tuned(chosen)
        self._tell(f"this site follows the run's options: {as_arguments(_tunable(settings))}.")
        return settings

    def _on_first_rank(self, action: Callable[[], T]) -> T:
        return cast(T, gather_or_raise(self._groups.world, action if self._groups.rank == 0 else lambda: None)[0])

    def _tell(self, message: str) -> None:
        if self._groups.rank == 0:
            log.warning(f"DiLoCo: {message}")  # the lowest level that shows without any set-up


def _tunable(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in TUNABLE}


def _time_pass(weights: GlobalWeights) -> float:
    started = time.perf_counter()
    for fragment in range(len(weights.fragments)):
        weights.movement(fragment)
    return time.perf_counter() - started
