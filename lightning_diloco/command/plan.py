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
from lightning_diloco.command.quantities import format_bytes, not_negative, parameter_count, positive, whole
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


def cost_model_of(options: argparse.Namespace) -> CostModel:
    check_count("replicas", options.replicas, 2)
    if options.steps is not None:
        check_count("steps", options.steps, 1)
    rate = 1e6 * options.bandwidth_mbit / 8 * _GOODPUT
    round_trip = options.latency_ms / 1000
    return CostModel(
        parameters=options.parameters,
        replicas=options.replicas,
        step_seconds=options.step_seconds,
        bytes_per_second=min(rate, _BYTES_PER_ROUND_TRIP / round_trip) if round_trip else rate,
        round_trip_seconds=round_trip,
        through_store=options.store,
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


def predict(model: CostModel, options: Mapping[str, Any]) -> dict[str, float]:
    settings = Settings(**options)
    return {
        "compute_share": model.compute_share(settings),
        "opening_seconds": model.opening_seconds(settings),
        "bytes_sent_per_step": model.sent_bytes(settings.compression) / settings.sync_every,
        "extra_memory_bytes": model.memory_bytes(settings),
    }


def recommend(model: CostModel) -> dict[str, Any]:
    """Return the settings that `tune=True` would choose: `sync_every`, and any other that differs from its default."""
    chosen = model.choose(Settings(to_tune=TUNABLE))
    changed = {name: getattr(chosen, name) for name in TUNABLE if getattr(chosen, name) != getattr(Settings, name)}
    return {"sync_every": chosen.sync_every} | changed


def describe(model: CostModel, chosen: Mapping[str, Any]) -> dict[str, Any]:
    named: dict[str, dict[str, Any]] = {"default": {}, "recommended": recommend(model)}
    if chosen:
        named["yours"] = dict(chosen)
    facts: dict[str, Any] = {"ddp": predict_ddp(model)}
    for name, settings in named.items():
        facts[name] = predict(model, settings) | {"settings": settings}
    return facts


def render(model: CostModel, facts: Mapping[str, Any]) -> str:
    lines = [f"{'':<20}{'computing':>10}{'sent a step':>14}{'extra memory':>14}"]
    for name, row in facts.items():
        sizes = "".join(f"{format_bytes(row[key]):>14}" for key in ("bytes_sent_per_step", "extra_memory_bytes"))
        lines.append(f"{'DDP' if name == 'ddp' else f'DiLoCo, {name}':<20}{row['compute_share']:>10.0%}{sizes}")
    best = facts["recommended"]
    lines += ["Traffic and memory are for one replica, and are split over its ranks.", ""]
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parameters", type=parameter_count, required=True, help="the trainable parameters, such as 125M or 7B")
    add("--step-seconds", type=positive, required=True, help="a step's time when one replica trains alone")
    add("--bandwidth-mbit", type=positive, required=True, help="Mbit/s that each replica can send, and receive")
    add("--latency-ms", type=not_negative, default=0.0, help="the round trip that `ping` reports")
    add("--store", action="store_true", help="the replicas are sites, and the link leads to their bucket")
    add("--replicas", type=partial(whole, _MAX_REPLICAS), default=2)
    add("--steps", type=partial(whole, _LONGEST_RUN), help="the run's length, which limits a round's length")
    add("--free-memory-gb", type=positive, default=math.inf, help="the total free memory on a replica's devices")
    add("--rule-seconds", type=not_negative, default=0.0, help="the outer rule's time per round, as tuning logs it")
    add("--sync-every", type=partial(whole, _MAX_STEPS), help="also predict for these settings of your own")
    add("--compression", choices=[name for name in CODECS if name])
    add("--fragments", type=partial(whole, _MAX_STEPS))
    add("--overlap-steps", type=partial(whole, _MAX_STEPS))
    add("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    chosen = {name: getattr(options, name) for name in TUNABLE if getattr(options, name) is not None}
    model = cost_model_of(options)
    facts = describe(model, chosen)
    print(json.dumps(facts, indent=2) if options.json else render(model, facts))
    return 0
