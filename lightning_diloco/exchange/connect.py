"""Builds the loop over the exchange that the options ask for."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from lightning_diloco.comm.groups import Groups
from lightning_diloco.exchange.collective import CollectiveExchange
from lightning_diloco.exchange.store.options import StoreExchange
from lightning_diloco.exchange.store.profiles import Driver
from lightning_diloco.exchange.store.site_exchange import SiteExchange
from lightning_diloco.exchange.tuning import MeasuringTuner
from lightning_diloco.outer.loop import Loop
from lightning_diloco.outer.protocol import Exchange, Requests
from lightning_diloco.outer.settings import Settings
from lightning_diloco.replica.placement import LocalParameter, align


def connect(
    model: nn.Module,
    parameters: Sequence[LocalParameter],
    optimizers: Sequence[Optimizer],
    groups: Groups,
    settings: Settings,
    store: StoreExchange | None,
    requests: Requests,
    driver: Driver | None = None,
) -> Loop:
    """Collective. Restore the loop's state, if there is any, and then call its `join`."""
    align(parameters, list(model.buffers()), groups)
    driver = driver or Driver()

    def build(settings: Settings) -> Exchange:
        if store is None:
            return CollectiveExchange(model, parameters, groups, settings)
        return SiteExchange(store, model, parameters, optimizers, groups, settings, requests, driver)

    tuner = MeasuringTuner(groups, store, build, driver.steps_left)
    return Loop(build(tuner.at_start(settings)), optimizers, groups, requests, tuner)
