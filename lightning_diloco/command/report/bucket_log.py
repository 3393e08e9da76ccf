"""Turns the syncs of a run in a store into the metrics that a logger would have."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lightning_diloco.command.report.run_log import Metrics, Series
from lightning_diloco.store.reading import read_syncs, validations_in


def read_bucket(url: str, facts: Mapping[str, Any]) -> Metrics:
    """`facts` describe the run, and hold any validation that came after its last sync."""
    points: dict[str, dict[float, float]] = defaultdict(dict)
    validations: dict[int, float] = {}
    latest_round = 0.0
    step_before = 0
    for sync in read_syncs(url):
        if sync.loss is not None:
            points["diloco/train_loss"][sync.step] = sync.loss
        by_name = defaultdict(list)
        for site in sync.sites:
            points[f"diloco/share_{site.replica}"][sync.step] = site.share
            if site.pace:
                points[f"diloco/step_seconds_{site.replica}"][sync.step] = site.pace
            for name, value in site.figures.items():
                by_name[name].append(value)
        # A site brings the figures of the round that ended with an earlier sync, and repeats them until the next ends.
        if (number := max(by_name.get("round", [0]))) > latest_round:
            latest_round = number
            for name in by_name.keys() - {"validation_loss", "validation_step"}:
                points[f"diloco/{name}"][step_before] = statistics.median(by_name[name])
        validations |= validations_in(site.figures for site in sync.sites)
        step_before = sync.step
    if validations := validations | validations_in([facts]):
        points["validation loss"].update(sorted(validations.items()))
    return {name: Series.of(list(by_step), list(by_step.values())) for name, by_step in points.items()}
