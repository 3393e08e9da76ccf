"""Chooses the options that the user has left open, from measurements of the link and of the first steps."""

import logging
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_diloco.algorithm.settings import TUNABLE, Settings, as_arguments
from lightning_diloco.comm.groups import Groups
from lightning_diloco.engine.transport import Transport
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.site_ranks import on_first_rank
from lightning_diloco.tuning.cost_model import GOOD_SHARE, CostModel
from lightning_diloco.tuning.probes import largest, measure_link, measure_machines
from lightning_diloco.tuning.sites import SiteTuning
from lightning_diloco.weights.global_weights import GlobalWeights

log = logging.getLogger("lightning_diloco")
# A choice is made again if the steps turn out this many times slower or faster than it assumed.
_RETUNE_FACTOR = 1.5


class MeasuringTuner:
    def __init__(
        self,
        groups: Groups,
        store: StoreExchange | None,
        build: Callable[[Settings], Transport],
        steps_left: Callable[[], int | None],
    ) -> None:
        self._groups = groups
        self._store = store
        self._build = build
        self._steps_left = steps_left
        # The inputs of `review`: the options as the user left them, the measurements, and the choice made from them.
        self._basis: tuple[Settings, CostModel, Settings] | None = None
        self._last_step_seconds = 0.0

    def build(self, settings: Settings) -> Transport:
        return self._build(settings)

    def at_start(self, settings: Settings) -> Settings:
        """Return the settings to start with. Nothing is left to tune if a replica is alone or a site has chosen."""
        if not settings.to_tune:
            return settings
        if self._store is None:
            return settings if self._groups.topology.replicas > 1 else settings.tuned({})
        chosen = on_first_rank(self._groups, SiteTuning(self._store, self._groups.timeout).chosen)
        return settings if chosen is None else self._follow(settings, chosen)

    def choose(self, settings: Settings, weights: GlobalWeights, step: int, step_seconds: float) -> Settings:
        model = self._measure(settings, weights, step, step_seconds)
        own = model.choose(settings, first_step=step)
        measured = (
            f"a step takes {1000 * model.step_seconds:,.0f} ms, and the link carries "
            f"{8e-6 * model.bytes_per_second:,.1f} "
            f"Mbit/s with a round trip of {1000 * model.round_trip_seconds:,.1f} ms. The rule's matrix products take "
            f"{model.rule_seconds:,.2f} s a round."
        )
        if self._store is None:
            self._basis = (settings, model, own)
            self._last_step_seconds = model.step_seconds
        else:  # running sites can't change their options, so `review` does nothing for them
            site = SiteTuning(self._store, self._groups.timeout)
            chosen = on_first_rank(self._groups, lambda: site.propose(_tunable(own)))
            if chosen != _tunable(own):
                return self._follow(settings, chosen)
        self._announce(measured, model, own)
        return own

    def review(self, step_seconds: float) -> Settings | None:
        if self._basis is None:
            return None
        settings, model, chosen = self._basis
        # Take the median, so that two measurements in a row must differ from the assumption, and not just one.
        seconds = statistics.median([model.step_seconds, self._last_step_seconds, step_seconds])
        self._last_step_seconds = step_seconds
        if 1 / _RETUNE_FACTOR < seconds / model.step_seconds < _RETUNE_FACTOR:
            return None
        model = replace(model, step_seconds=max(seconds, 1e-6))
        revised = model.choose(settings)
        self._basis = settings, model, revised
        if revised == chosen:
            return None
        cause = f"a step now takes {1000 * seconds:,.0f} ms, unlike the first ones, so the options are chosen again."
        self._announce(cause, model, revised)
        return revised

    def _announce(self, measured: str, model: CostModel, chosen: Settings) -> None:
        share = model.compute_share(chosen)
        when = " after the opening" if chosen.schedule.opening else ""
        options = as_arguments(_tunable(chosen))
        message = f"{measured} Tuning expects to compute {share:.0%} of the time{when}. To repeat: {options}."
        if share < GOOD_SHARE and not model.is_link_negligible(chosen.compression):
            message += (
                " No choice that suits the run's length and the free memory hides this link. Lengthen the steps with "
                "gradient accumulation, or set a higher `sync_every` and compare the validation loss."
            )
        self._log(message)

    def _measure(self, settings: Settings, weights: GlobalWeights, step: int, step_seconds: float) -> CostModel:
        groups = self._groups
        store = self._store
        replicas = (store.replicas or max(2, store.min_replicas)) if store else groups.topology.replicas
        limits = measure_machines(weights, groups, replicas, step_seconds)
        size = 4 * limits.parameters
        if store is None:
            rate, round_trip = measure_link(groups, groups.connections(settings.outer_connections), size)
        else:
            rate, round_trip = on_first_rank(self._groups, lambda: SiteTuning(store, groups.timeout).measure(size))
        steps_left = self._steps_left()
        # Take the largest count, because the ranks' loaders may differ in length and all must make the same choice.
        steps = int(largest(groups, 0 if steps_left is None else step + steps_left))
        return CostModel(
            **limits._asdict(),
            replicas=replicas,
            bytes_per_second=rate,
            round_trip_seconds=round_trip,
            through_store=store is not None,
            trains_on_cpu=weights.device.type == "cpu",
            steps=steps or None,
        )

    def _follow(self, settings: Settings, chosen: dict[str, Any]) -> Settings:
        settings = settings.tuned(chosen)
        self._log(f"this site follows the run's options: {as_arguments(_tunable(settings))}.")
        return settings

    def _log(self, message: str) -> None:
        if self._groups.rank == 0:
            log.warning(f"DiLoCo: {message}")  # the lowest level that shows without configuring logging


def _tunable(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in TUNABLE}
