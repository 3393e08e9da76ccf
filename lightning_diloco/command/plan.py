"""The `plan` command: predicts speed, traffic and memory before a run.

It assumes fp32 weights. Of a sync's arithmetic, it counts only the outer rule's time, given as `--rule-seconds`.
"""

import argparse
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_diloco.algorithm.codecs import CODECS
from lightning_diloco.algorithm.settings import TUNABLE, Settings, as_arguments
from lightning_diloco.comm.topology import check_count
from lightning_diloco.command.quantities import not_negative, parameter_count, positive, whole
from lightning_diloco.names import format_bytes
from lightning_diloco.store.bucket.slices import slice_count
from lightning_diloco.store.options import ROUNDS_PER_SNAPSHOT
from lightning_diloco.tuning.cost_model import GOOD_SHARE, CostModel

SUMMARY = "Predict speed, traffic and memory under DDP and DiLoCo, and choose settings."
# A prediction simulates the schedule sync by sync, so a round's length is limited.
_MAX_STEPS = 10_000
_MAX_REPLICAS = 10**6
_LONGEST_RUN = 10**12
# The fraction of a link's rate that is payload.
_GOODPUT = 0.95
# The bytes that the default connections to one peer carry per round trip. This is also the size of a sync's window.
_BYTES_PER_ROUND_TRIP = 12e6
# Gloo's all-reduce moves this many bytes to a neighbour per round trip.
_DDP_BYTES_PER_ROUND_TRIP = 2**21
_DAY_SECONDS = 86_400
# Besides those for slices: a site's markers, manifests and polls in a sync, and its heartbeats and polls between two.
_REQUESTS_PER_SYNC = 45
_IDLE_REQUESTS_PER_SECOND = 3 / 5


def cost_model_of(
    options: argparse.Namespace, bytes_per_second: float, round_trip: float, through_store: bool
) -> CostModel:
    check_count("replicas", options.replicas, 2)
    if options.steps is not None:
        check_count("steps", options.steps, 1)
    return CostModel(
        parameters=options.parameters,
        replicas=options.replicas,
        step_seconds=options.step_seconds,
        bytes_per_second=bytes_per_second,
        round_trip_seconds=round_trip,
        through_store=through_store,
        rule_seconds=options.rule_seconds,
        steps=options.steps,
        free_bytes=1e9 * options.free_memory_gb,
    )


def predict_ddp(model: CostModel) -> dict[str, float]:
    """Predict DDP's costs. This ignores DDP's overlap with the backward pass, which helps little on a slow link."""
    model = replace(model, through_store=False)
    round_trips = max(2 * (model.replicas - 1), model.sent_bytes(None) / _DDP_BYTES_PER_ROUND_TRIP)
    seconds = model.link_seconds(None) + round_trips * model.round_trip_seconds
    share = model.step_seconds / (model.step_seconds + seconds)
    return {"compute_share": share, "bytes_sent_per_step": model.sent_bytes(None), "extra_memory_bytes": 0}


def predict(model: CostModel, settings: Settings) -> dict[str, float]:
    return {
        "compute_share": model.compute_share(settings),
        "opening_seconds": model.opening_seconds(settings),
        "bytes_sent_per_step": model.sent_bytes(settings.compression) / settings.sync_every,
        "extra_memory_bytes": model.memory_bytes(settings),
    }


def predict_day(model: CostModel, settings: Settings, options: argparse.Namespace) -> dict[str, float]:
    """Predict what all sites together move and request in a day, and what that costs at the given prices."""
    sites = model.replicas
    rounds = _DAY_SECONDS * model.compute_share(settings) / (settings.sync_every * model.step_seconds)
    payload = model.payload(settings.compression)
    slices = settings.fragments * slice_count(model.parameters // settings.fragments, settings.outer_bucket_mb, sites)
    # One site writes a snapshot of the weights and the momentum, and reads it back before it removes older ones.
    snapshot_bytes = 8 * model.parameters / ROUNDS_PER_SNAPSHOT
    requests = (3 * sites + 1) * slices + sites * settings.fragments * _REQUESTS_PER_SYNC
    day = {
        "bytes_up_per_day": rounds * (sites * model.sent_bytes(settings.compression) + snapshot_bytes),
        "bytes_down_per_day": rounds * ((2 * sites - 1) * payload + snapshot_bytes),
        "requests_per_day": rounds * requests + sites * _DAY_SECONDS * _IDLE_REQUESTS_PER_SECOND,
    }
    if options.price_per_gb is not None or options.price_per_1000_requests is not None:
        day["cost_per_day"] = day["bytes_down_per_day"] / 1e9 * (options.price_per_gb or 0)
        day["cost_per_day"] += day["requests_per_day"] / 1000 * (options.price_per_1000_requests or 0)
    return day


def recommend(model: CostModel) -> dict[str, Any]:
    """Return the settings that `tune=True` would choose: `sync_every`, and any other that differs from its default."""
    chosen = model.choose(Settings(to_tune=TUNABLE))
    changed = {name: getattr(chosen, name) for name in TUNABLE if getattr(chosen, name) != getattr(Settings, name)}
    return {"sync_every": chosen.sync_every} | changed


def describe(model: CostModel, chosen: Mapping[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    named: dict[str, dict[str, Any]] = {"default": {}, "recommended": recommend(model)}
    if chosen:
        named["yours"] = dict(chosen)
    facts: dict[str, Any] = {"ddp": predict_ddp(model)}
    for name, settings in named.items():
        facts[name] = predict(model, Settings(**settings)) | {"settings": settings}
        if model.through_store:
            facts[name] |= predict_day(model, Settings(**settings), options)
    return facts


def render(model: CostModel, facts: Mapping[str, Any]) -> str:
    lines = [f"{'':<20}{'computing':>10}{'sent a step':>14}{'extra memory':>14}"]
    for name, row in facts.items():
        sizes = "".join(f"{format_bytes(row[key]):>14}" for key in ("bytes_sent_per_step", "extra_memory_bytes"))
        lines.append(f"{'DDP' if name == 'ddp' else f'DiLoCo, {name}':<20}{row['compute_share']:>10.0%}{sizes}")
    best = facts["recommended"]
    lines += ["Traffic and memory are for one replica, and are split over its ranks.", ""]
    if model.through_store:
        lines += [*_render_day(facts), ""]
    lines.append(f"Recommended: DiLoCoStrategy({as_arguments(best['settings'])})")
    lines.append(f"Its first four rounds sync more often, which blocks training for {best['opening_seconds']:,.0f} s.")
    if facts["ddp"]["compute_share"] >= 0.9:
        lines.append("This link is fast enough for DDP, which needs no tuning and no extra memory.")
    elif best["compute_share"] < GOOD_SHARE:
        lines.append("Even then the link slows training. Lengthen the steps with `accumulate_grad_batches`.")
        if model.steps is None:
            lines.append("A long run can also take longer rounds: give its length with `--steps`.")
    if best["settings"]["sync_every"] > Settings.sync_every:
        lines.append("Longer rounds can cost quality: compare the validation loss with that of a shorter round.")
    return "\n".join(lines)


def _render_day(facts: Mapping[str, Any]) -> list[str]:
    is_priced = "cost_per_day" in facts["default"]
    lines = [f"{'all sites, a day':<20}{'up':>10}{'down':>14}{'requests':>14}" + f"{'cost':>12}" * is_priced]
    for name, row in facts.items():
        if name != "ddp":
            up, down = format_bytes(row["bytes_up_per_day"]), format_bytes(row["bytes_down_per_day"])
            cost = f"{row['cost_per_day']:>12,.2f}" if is_priced else ""
            lines.append(f"{f'DiLoCo, {name}':<20}{up:>10}{down:>14}{row['requests_per_day']:>14,.0f}{cost}")
    hint = "Clouds bill downloads that leave their region. For the cost, add --price-per-gb."
    return lines if is_priced else [*lines, hint]


def add_run_arguments(parser: argparse.ArgumentParser, are_required: bool) -> None:
    """Add the options that describe the run, and not its link."""
    add = parser.add_argument
    add("--parameters", type=parameter_count, required=are_required, help="the trainable ones, such as 125M or 7B")
    add("--step-seconds", type=positive, required=are_required, help="a step's time when one replica trains alone")
    add("--replicas", type=partial(whole, _MAX_REPLICAS), default=2 if are_required else None)
    add("--steps", type=partial(whole, _LONGEST_RUN), help="the run's length, which limits a round's length")
    add("--free-memory-gb", type=positive, default=math.inf, help="the total free memory on a replica's devices")
    add("--rule-seconds", type=not_negative, default=0.0, help="the outer rule's time per round, as tuning logs it")
    add("--price-per-gb", type=not_negative, help="what a site's download from the bucket costs, such as 0.09")
    add("--price-per-1000-requests", type=not_negative, help="such as 0.005")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, are_required=True)
    add = parser.add_argument
    add("--bandwidth-mbit", type=positive, required=True, help="Mbit/s that each replica can send, and receive")
    add("--latency-ms", type=not_negative, default=0.0, help="the round trip that `ping` reports")
    add("--store", action="store_true", help="the replicas are sites, and the link leads to their bucket")
    add("--sync-every", type=partial(whole, _MAX_STEPS), help="also predict for these settings of your own")
    add("--compression", choices=[name for name in CODECS if name])
    add("--fragments", type=partial(whole, _MAX_STEPS))
    add("--overlap-steps", type=partial(whole, _MAX_STEPS))
    add("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    chosen = {name: getattr(options, name) for name in TUNABLE if getattr(options, name) is not None}
    if not options.store and (options.price_per_gb, options.price_per_1000_requests) != (None, None):
        raise ValueError("The prices are those of a bucket. Add --store.")
    rate = 1e6 * options.bandwidth_mbit / 8 * _GOODPUT
    round_trip = options.latency_ms / 1000
    rate = min(rate, _BYTES_PER_ROUND_TRIP / round_trip) if round_trip else rate
    model = cost_model_of(options, rate, round_trip, options.store)
    facts = describe(model, chosen, options)
    print(json.dumps(facts, indent=2) if options.json else render(model, facts))
    return 0
