"""The engine's state, keyed by parameter name so that another layout can take it over."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lightning_diloco.comm.placement import Placed, Slice
from lightning_diloco.outer.background import resolved
from lightning_diloco.outer.engine import Engine
from lightning_diloco.outer.exchange import Sync
from lightning_diloco.outer.segment import Bucket, Segment

VERSION = 1
# Kinds of slices that differ between replicas. The others exist once for the whole run.
PER_REPLICA = ("local", "sent_error")
# Fills `out` from position `start` of a parameter's local part. Returns False if that kind wasn't stored for it.
Reader = Callable[[str, Placed, int, Tensor], bool]


def export(engine: Engine, once: bool) -> tuple[dict[str, Any], list[Slice]]:
    """This rank's plain values, and views of its tensors. Collective.

    With `once`, each rank gives only its own part of what all replicas hold alike.
    """
    engine.wait()
    weights = engine.weights
    syncs = [(due, result.result()) for due, result in engine.in_flight]
    pending = {sync.fragment for _, sync in syncs}
    hidden_shares, local_buffers = weights.hidden or ({}, weights.buffers.read_local())
    slices: list[Slice] = []
    scalars: dict[str, dict[str, Any]] = {}
    for fragment, segments in enumerate(weights.fragments):
        for segment in segments:
            if segment in hidden_shares:
                slices += _slices("local", segment, 0, hidden_shares[segment])
            elif not engine.finished:
                parts = segment.local_parts(0, len(segment.weights))
                slices += [Slice("local", span.placed, span.in_parameter.start, part) for span, part in parts]
            for bucket in segment.buckets:
                start, stop = bucket.owned if once else (bucket.start, bucket.stop)
                slices += _slices("global", segment, start, segment.weights[start:stop])
                if fragment in pending and segment.staged is not None:
                    slices += _slices("pending", segment, start, segment.staged[start:stop])
                for kind, position, error in _errors(bucket):
                    slices += _slices(kind, segment, position, error)
                for key, value in bucket.state.items():
                    if isinstance(value, Tensor) and value.dim():
                        slices += _slices(f"outer/{key}", segment, bucket.owned[0], value)
                    else:
                        for span in segment.spans(*bucket.owned):
                            scalars.setdefault(span.placed.name, {})[key] = value
    if engine.settings.outer_optimizer is not None:
        scalars = {name: value for part in engine.groups.world.gather_objects(scalars) for name, value in part.items()}
    values = {
        "steps": engine.steps,
        "synced_at": engine.synced_at,
        "loss": (float(engine.loss_sum), engine.loss_count),
        "replicas": engine.num_replicas,
        "settings": engine.settings.summary(),
        "family": engine.rule.family,
        "fragment_of": weights.fragment_of,
        "in_flight": [(due, asdict(sync) | {"buffers": {}, "flags": 0}) for due, sync in syncs],
        "scalars": scalars,
        # These hold the names of this pipeline stage only.
        "by_name": {
            "tracked": {item.name: item.name in weights.trained for s in weights.segments for item in s.placed},
            "cohorts": dict(weights.cohorts),
            "global_buffers": weights.buffers.kept,
            "local_buffers": {} if engine.finished else local_buffers,
            "pending_buffers": engine.groups.data.broadcast_object(
                {name: value for _, sync in syncs for name, value in sync.buffers.items()}
            ),
        },
    }
    return values, slices


def restore(engine: Engine, values: dict[str, Any], read: Reader, outer_keys: list[str]) -> list[str]:
    """Continue from what `export` gave, under any layout. Returns what could not be carried over."""
    weights, settings, by_name = engine.weights, engine.settings, values["by_name"]
    same_replicas = values["replicas"] == engine.num_replicas
    same_schedule = all(
        values["settings"][name] == getattr(settings, name) for name in ("sync_every", "fragments", "overlap_steps")
    )
    keeps_round = same_replicas and (same_schedule or not values["in_flight"])
    keeps_errors = keeps_round and values["settings"]["compression"] == settings.compression
    keeps_optimizer = values["family"] == engine.rule.family

    engine.wait()
    engine.in_flight.clear()
    engine.steps, engine.finished = values["steps"], False
    engine.loss_sum, engine.loss_count = values["loss"]
    engine.synced_at = [min(values["synced_at"]) if keeps_round else engine.steps] * settings.fragments
    if keeps_round and len(values["synced_at"]) == settings.fragments:
        engine.synced_at = list(values["synced_at"])
        weights.fragment_of |= values["fragment_of"]
    weights.start_over(also=by_name["tracked"], cohorts=by_name.get("cohorts"))
    weights.trained = {name for name, trained in by_name["tracked"].items() if trained}

    for segment in weights.segments:
        _fill("global", segment, 0, segment.weights, read)
        pending = torch.zeros_like(segment.weights) if segment.staged is None else segment.staged
        if _fill("pending", segment, 0, pending, read) and not keeps_round:
            segment.weights.sub_(pending)
        share = segment.weights.clone()
        if keeps_round:
            _fill("local", segment, 0, share, read)
        segment.write_local(share)
        for bucket in segment.buckets:
            for kind, position, error in _errors(bucket) if keeps_errors else ():
                _fill(kind, segment, position, error, read)
            if keeps_optimizer:
                _restore_optimizer(segment, bucket, values["scalars"], read, outer_keys)

    def own(buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        modules = dict(weights.model.named_modules())
        return {
            k: v.clone() for k, v in buffers.items() if hasattr(modules.get(k.rpartition(".")[0]), k.split(".")[-1])
        }

    weights.buffers.adopt(own(by_name["global_buffers"] | ({} if keeps_round else by_name["pending_buffers"])))
    if keeps_round:
        weights.buffers.write_local(own(by_name["local_buffers"]))
        for due, sync in values["in_flight"]:
            engine.in_flight.append((due, resolved(Sync(**sync | {"buffers": own(by_name["pending_buffers"])}))))

    losses = {
        "the local steps since the last sync": not keeps_round and min(values["synced_at"]) < engine.steps,
        "the compression's error feedback": not keeps_errors and values["settings"]["compression"] in ("int8", "int4"),
        f"the state of the outer optimizer, which was {values['family']}": not keeps_optimizer,
    }
    return [what for what, lost in losses.items() if lost]


def adopt_momentum(engine: Engine, steps: int, read: Reader) -> None:
    """Take over only the outer momentum, from a run that has made `steps` steps."""
    engine.steps, engine.synced_at = steps, [steps] * len(engine.synced_at)
    for segment in engine.weights.segments:
        for bucket in segment.buckets:
            _restore_optimizer(segment, bucket, {}, read, ["momentum_buffer"])


def _restore_optimizer(segment: Segment, bucket: Bucket, scalars: dict, read: Reader, keys: list[str]) -> None:
    start, stop = bucket.owned
    for key in keys:
        values = segment.weights.new_zeros(stop - start)
        if _fill(f"outer/{key}", segment, start, values, read):
            bucket.state[key] = values
    for span in segment.spans(start, stop):
        bucket.state.update(deepcopy(scalars.get(span.placed.name, {})))


def _errors(bucket: Bucket) -> Iterator[tuple[str, int, Tensor]]:
    if bucket.sent_error is not None and bucket.update_error is not None:
        yield "sent_error", bucket.start, bucket.sent_error.view(-1)[: bucket.stop - bucket.start]
        yield "update_error", bucket.owned[0], bucket.update_error.view(-1)[: bucket.owned[1] - bucket.owned[0]]


def _slices(kind: str, segment: Segment, start: int, values: Tensor) -> list[Slice]:
    spans = segment.spans(start, start + len(values))
    return [Slice(kind, span.placed, span.in_parameter.start, values[span.in_range]) for span in spans]


def _fill(kind: str, segment: Segment, start: int, out: Tensor, read: Reader) -> bool:
    found = [read(*piece) for piece in _slices(kind, segment, start, out)]
    return any(found)


def outer_keys(kinds: list[str]) -> list[str]:
    return sorted({kind.removeprefix("outer/") for kind in kinds if kind.startswith("outer/")})


def to_dict(engine: Engine) -> dict[str, Any]:
    """A copy of this rank's state that `torch.load(weights_only=True)` accepts."""
    values, slices = export(engine, once=False)
    tensors: dict[tuple[str, str], list[tuple[int, Tensor]]] = {}
    for kind, placed, start, part in slices:
        tensors.setdefault((kind, placed.name), []).append((start, part.to("cpu", copy=True)))
    return {"version": VERSION, "layout": _layout(engine), "values": deepcopy(values), "tensors": tensors}


def from_dict(engine: Engine, saved: dict[str, Any]) -> None:
    def read(kind: str, placed: Placed, start: int, out: Tensor) -> bool:
        pieces = saved["tensors"].get((kind, placed.name), [])
        for origin, part in pieces:
            first, last = max(start, origin), min(start + len(out), origin + len(part))
            if first < last:
                out[first - start : last - start].copy_(part[first - origin : last - origin])
        return bool(pieces)

    if saved["version"] > VERSION:
        raise ValueError(f"This state has version {saved['version']}, above {VERSION}. Upgrade lightning-diloco.")
    if changed := [key for key, value in _layout(engine).items() if saved["layout"][key] != value]:
        raise ValueError(
            f"This state was saved with another {' and '.join(changed)}. "
            "Give each rank its own state, in an OuterLoop built like the one that saved it."
        )
    restore(engine, saved["values"], read, outer_keys([kind for kind, _ in saved["tensors"]]))


def _layout(engine: Engine) -> dict[str, Any]:
    """What decides which slices a rank holds."""
    topology, settings = engine.groups.topology, engine.settings
    return {
        "rank": engine.groups.rank,
        "number of ranks": (topology.world_size, topology.ranks_per_replica),
        "model": {item.name: tuple(item.parameter.shape) for item in engine.weights.placed},
        "bucket size, compression or fragment count": (
            settings.outer_bucket_mb,
            settings.compression,
            settings.fragments,
        ),
    }
