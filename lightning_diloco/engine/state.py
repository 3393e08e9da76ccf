"""The loop's state, keyed by parameter name so that another layout can take it over."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diloco.algorithm import brake
from lightning_diloco.algorithm.arithmetic import descend, is_elementwise
from lightning_diloco.algorithm.rule import RULES
from lightning_diloco.algorithm.schedule import PlannedSync, Schedule
from lightning_diloco.algorithm.settings import as_arguments
from lightning_diloco.comm.groups import gather_or_raise
from lightning_diloco.comm.world import warn_on_first_rank
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.transport import CompletedSync, SyncReport, SyncResult
from lightning_diloco.migrations import upgrade_outer_loop_dict
from lightning_diloco.names import NameMatcher, listed
from lightning_diloco.replica.placement import LocalParameter, StateSlice
from lightning_diloco.weights.assignment import Block
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.segment import Bucket, Segment, outer_dtype

log = logging.getLogger("lightning_diloco")

VERSION = 1
# The kinds of slices that differ between replicas. Every other kind exists once for the whole run.
PER_REPLICA = ("local", "sent_error")
_SYNC_FIELDS = (
    *("fragment", "step", "diverged", "loss_sum", "loss_count"),
    *("norm_squared", "drift_squared", "bytes_sent", "has_buffers", "outliers"),
)
# Fills `out` with a kind of state, from position `start` of a parameter's local part.
# Returns False if that kind wasn't stored for the parameter.
Reader = Callable[[str, LocalParameter, int, Tensor], bool]


def export(loop: Loop, once: bool) -> tuple[dict[str, Any], list[StateSlice]]:
    """Return this rank's plain values, and views of its tensors. Collective.

    With `once`, state that all replicas share is exported only once: each rank returns just the part that it owns.
    """
    weights = loop.weights
    in_flight = loop.settle()
    pending = {planned.fragment for planned, _ in in_flight}
    weights.take_in_copies()
    weights.buffers.notice_changes()
    local_shares, local_buffers = loop.swap.parked_local or ({}, weights.buffers.read_local())
    writes = weights.writes.state_dict()
    newly_moving = weights.buffers.changed_frozen - local_buffers.keys()
    slices: list[StateSlice] = []
    scalars: dict[str, dict[str, Any]] = {}
    for fragment, segments in enumerate(weights.fragments):
        for segment in segments:
            if segment in local_shares:
                slices += _slices("local", segment, 0, local_shares[segment])
            elif not loop.finished or writes["shown"]:
                parts = segment.local_parts(0, len(segment.weights))
                slices += [StateSlice("local", segment.source_of(span), span.start, part) for span, part in parts]
            for bucket in segment.buckets:
                start, stop = bucket.owned if once else (bucket.start, bucket.stop)
                slices += _slices("global", segment, start, segment.weights[start:stop])
                if fragment in pending and segment.staged is not None:
                    slices += _slices("pending", segment, start, segment.staged[start:stop])
                for kind, position, error in _errors(bucket):
                    slices += _slices(kind, segment, position, error)
                for key, value in bucket.state.items():
                    if is_elementwise(value):
                        slices += _slices(f"outer/{key}", segment, bucket.owned[0], value)
                    else:
                        for span in segment.spans(*bucket.owned):
                            scalars.setdefault(span.name, {})[key] = value
    slices += [_brake_slice(b, weights.brakes[b.key]) for b in weights.own_blocks() if b.key in weights.brakes]
    if loop.settings.outer_optimizer is not None:
        scalars = {name: value for part in loop.groups.world.gather_objects(scalars) for name, value in part.items()}
    own_buffers = {} if loop.finished else weights.buffers.read_frozen(newly_moving) | local_buffers
    values = {
        "steps": loop.steps,
        "synced_at": loop.synced_at,
        "ended_at": loop.ended_at,
        "loss": loop.counters.loss,
        "replicas": loop.transport.replicas,
        "settings": loop.settings.summary(),
        "is_tuning": bool(loop.settings.to_tune),
        "family": weights.rule.family,
        "fragment_of": weights.fragment_of,
        "in_flight": [(planned.apply_at, _stored_sync(result.sync)) for planned, result in in_flight if result.sync],
        "scalars": scalars,
        "steps_trained": (list(loop.counters.steps), loop.counters.steps_trained),
        "accepted_movement": loop.transport.guard.accepted,
        "movement_by_replica": loop.transport.guard.by_replica,
        "step_history": ([tuple(step) for step in loop.counters.history()], weights.writes.written_size),
        "sent_buffers": weights.buffers.sent,
        "left_out_at": loop.left_out.left_out_at,
        # These hold the names of this pipeline stage only.
        "by_name": {
            "tracked": {item.name: item.name in weights.trained for s in weights.segments for item in s.parameters},
            "cohorts": dict(weights.unfreeze_groups),
            "global_buffers": weights.buffers.synced_values,
            "local_buffers": own_buffers | weights.buffers.read_unswapped(),
            "written_buffers": dict(weights.buffers.overrides),
            "pending_buffers": weights.buffers.spread(
                {name: value for _, result in in_flight for name, value in result.buffers.items()}
            ),
            **{f"writes/{kind}": named for kind, named in writes.items()},
        },
    }
    return values, slices


def global_slices(loop: Loop) -> list[StateSlice]:
    """Return views of this rank's whole share of `G`."""
    return [part for segment in loop.weights.segments for part in _slices("global", segment, 0, segment.weights)]


def _stored_sync(sync: SyncReport) -> dict[str, Any]:
    return {name: getattr(sync, name) for name in _SYNC_FIELDS}


def restore(
    loop: Loop, values: dict[str, Any], read: Reader, outer_keys: list[str], samples: Sequence[int] = ()
) -> list[str]:
    """Restore what `export` returned, under any layout. Return descriptions of what could not be carried over."""
    with loop.writes.ignored():
        return _restore(loop, values, read, outer_keys, samples)


def _restore(
    loop: Loop, values: dict[str, Any], read: Reader, outer_keys: list[str], samples: Sequence[int]
) -> list[str]:
    keep_options(loop, values)
    weights = loop.weights
    settings = loop.settings
    by_name = values["by_name"]
    parameters = NameMatcher(weights.fragment_of)
    buffers = NameMatcher([*weights.fragment_of, *dict(weights.model.named_buffers())])
    by_name = {kind: buffers.rename_keys(named) for kind, named in by_name.items()}
    same_replicas = values["replicas"] == loop.transport.replicas
    schedule = loop.schedule
    steps = values["steps"]
    saved_settings = values["settings"]
    merge = values["settings"]["merge"]
    same_schedule = schedule == Schedule(
        saved_settings["sync_every"], saved_settings["fragments"], saved_settings["overlap_steps"], RULES[merge].opening
    )
    keeps_round = same_replicas and (same_schedule or not values["in_flight"])
    keeps_errors = keeps_round and values["settings"]["compression"] == settings.compression
    same_family = values["family"] == weights.rule.family
    same_merge = merge == settings.merge
    keeps_optimizer = same_family and same_merge

    loop.settle()
    keeps_fragments = keeps_round and len(values["synced_at"]) == schedule.fragments
    fragment_of = None
    if keeps_fragments:
        saved_fragments = parameters.rename_keys(values["fragment_of"])
        fragment_of = {name: fragment for name, fragment in saved_fragments.items() if name in parameters}
    weights.reset(
        also=by_name["tracked"],
        unfreeze_groups=by_name["cohorts"],
        fragment_of=fragment_of,
        trained=[name for name, trained in by_name["tracked"].items() if trained],
    )

    def read_segments() -> None:
        scalars = parameters.rename_keys(values["scalars"])
        for segment in weights.segments:
            _fill("global", segment, 0, segment.weights, read)
            pending = torch.zeros_like(segment.weights) if segment.staged is None else segment.staged
            if _fill("pending", segment, 0, pending, read) and not keeps_round:
                descend(segment.weights, pending)
            share = segment.weights.clone()
            if keeps_round:
                _fill("local", segment, 0, share, read)
            segment.write_share(0, share)
            for bucket in segment.buckets:
                if keeps_errors:
                    for kind, position, error in _errors(bucket):
                        _fill(kind, segment, position, error, read)
                if keeps_optimizer:
                    _restore_optimizer(segment, bucket, scalars, read, outer_keys)
        if keeps_optimizer:
            _restore_brakes(weights, read)

    # Reading can fail on a single rank, so finish it before the first collective.
    gather_or_raise(loop.groups.world, read_segments)
    for segment in weights.segments:
        segment.spread()

    stored_buffers = by_name["global_buffers"] | by_name["local_buffers"] | by_name["pending_buffers"]
    misfits = {name for name, value in stored_buffers.items() if not weights.buffers.fits(name, value)}

    def usable(named: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in weights.buffers.known(named).items() if name not in misfits}

    pending_written = {n: v for n, v in by_name["pending_buffers"].items() if n in weights.tracked - misfits}
    weights.buffers.sent = None
    weights.buffers.adopt(usable(by_name["global_buffers"] | ({} if keeps_round else by_name["pending_buffers"])))
    if keeps_round:
        written = by_name["written_buffers"]
        written_values = {name: value for name, (value, _) in written.items()}
        weights.buffers.override({name: written[name] for name in usable(written_values)})
        weights.buffers.write_local(usable(by_name["local_buffers"]))
        weights.buffers.sent = values["sent_buffers"] if values["in_flight"] else None
    else:
        weights.writes.write(pending_written)
        weights.rebase(pending_written.keys())
    writes = {kind.removeprefix("writes/"): named for kind, named in by_name.items() if kind.startswith("writes/")}
    weights.writes.load_state_dict(writes if keeps_round else writes | {"written": {}, "shown": {}})

    # Only a staged segment has a place for an update in flight.
    stored = values["in_flight"] if keeps_round and weights.is_staged else []
    in_flight = []
    for number, (apply_at, record) in enumerate(stored, start=schedule.syncs_by(steps) - len(stored)):
        sync = SyncReport(**{name: record[name] for name in _SYNC_FIELDS})
        merged = usable(by_name["pending_buffers"]) | pending_written
        result = SyncResult(number + 1, sync.step, [sync.fragment], merged, sync)
        in_flight.append((PlannedSync(number, sync.fragment, sync.step, apply_at), CompletedSync(result)))
    oldest = min(values["synced_at"]) if keeps_round else steps
    loop.continue_from(steps, values["synced_at"] if keeps_fragments else [oldest] * schedule.fragments, in_flight)
    loop.note_ended_at(values["ended_at"])
    since_sync, steps_trained = values["steps_trained"]
    since_sync = since_sync if keeps_fragments else [steps - step for step in loop.synced_at]
    loop.counters.restore(values["loss"], samples, since_sync, steps_trained)
    loop.left_out.restore(values["left_out_at"])
    history, written_size = values["step_history"]
    loop.counters.restore_history(history)
    weights.writes.restore_sizes(written_size)
    loop.transport.guard.restore(
        values["accepted_movement"] if same_schedule else {},
        values["movement_by_replica"] if same_schedule and same_replicas else {},
    )

    unknown = [name for name in by_name["tracked"] if name not in parameters]
    not_restored = {
        f"the weights and outer state of {listed(unknown)}, which this model lacks": bool(unknown),
        f"each replica's own values of the frozen {listed(misfits)}, which are sharded differently": bool(misfits),
        "the local steps since the last sync": not keeps_round and min(values["synced_at"]) < steps,
        "the compression's error feedback": not keeps_errors and values["settings"]["compression"] in ("int8", "int4"),
        f"the state of the outer optimizer, which was {values['family']}": not same_family,
        f'the outer momentum, which was built up for `merge="{merge}"` and starts again from zero': not same_merge,
    }
    return [what for what, lost in not_restored.items() if lost]


def keep_options(loop: Loop, values: Mapping[str, Any]) -> None:
    """Keep the saved run's rule and tuned options, unless the user has set others."""
    settings = loop.settings.with_saved_rule(values["settings"])
    names = () if values["is_tuning"] else settings.to_tune
    loop.take_options(settings.tuned(values["settings"]) if names else settings)
    if names and loop.groups.rank == 0:
        kept = as_arguments({name: getattr(loop.settings, name) for name in names})
        log.warning(f"DiLoCo: a resumed run is not tuned again. It keeps {kept}. Set them to change them.")


def adopt_momentum(loop: Loop, steps: int, read: Reader) -> None:
    """Take over only the outer momentum, from a run that has made `steps` steps under the paper's rule."""
    loop.take_options(loop.settings.with_saved_rule({"merge": "mean", "brake": False}).tuned({}))
    loop.continue_from(steps, [steps] * loop.schedule.fragments, ())
    for segment in loop.weights.segments:
        for bucket in segment.buckets:
            _restore_optimizer(segment, bucket, {}, read, ["momentum_buffer"])


def _restore_optimizer(segment: Segment, bucket: Bucket, scalars: dict, read: Reader, keys: list[str]) -> None:
    start, stop = bucket.owned
    if stop <= start:
        return
    for key in keys:
        values = segment.weights.new_zeros(stop - start)
        if _fill(f"outer/{key}", segment, start, values, read):
            bucket.state[key] = values
    for span in segment.spans(start, stop):
        bucket.state.update(deepcopy(scalars.get(span.name, {})))


def _restore_brakes(weights: GlobalWeights, read: Reader) -> None:
    for block in weights.own_blocks():
        stored = _brake_slice(block, brake.initial_state(outer_dtype(block.source.parameter)))
        if read(*stored):
            weights.brakes[block.key] = stored.values


def _brake_slice(block: Block, state: Tensor) -> StateSlice:
    """Describe a brake's state as a small tensor of its own, which doesn't depend on how the block is sharded."""
    return StateSlice(f"brake/{block.rows.start}", replace(block.source, parameter=nn.Parameter(state)), 0, state)


def _errors(bucket: Bucket) -> Iterator[tuple[str, int, Tensor]]:
    if bucket.sent_error is not None:
        yield "sent_error", bucket.start, bucket.sent_error.view(-1)[: bucket.stop - bucket.start]
    if bucket.update_error is not None:
        yield "update_error", bucket.owned[0], bucket.update_error.view(-1)[: bucket.owned[1] - bucket.owned[0]]


def _slices(kind: str, segment: Segment, start: int, values: Tensor) -> list[StateSlice]:
    spans = segment.spans(start, start + len(values))
    return [StateSlice(kind, segment.source_of(span), span.start, values[span.in_buffer]) for span in spans]


def _fill(kind: str, segment: Segment, start: int, out: Tensor, read: Reader) -> bool:
    found = [read(*piece) for piece in _slices(kind, segment, start, out)]
    return any(found)


def outer_keys(kinds: list[str]) -> list[str]:
    return sorted({kind.removeprefix("outer/") for kind in kinds if kind.startswith("outer/")})


def to_dict(loop: Loop) -> dict[str, Any]:
    """Return a copy of this rank's state that `torch.load(weights_only=True)` accepts."""
    values, slices = export(loop, once=False)
    tensors: dict[tuple[str, str], list[tuple[int, Tensor]]] = {}
    for kind, source, start, part in slices:
        tensors.setdefault((kind, source.name), []).append((start, part.to("cpu", copy=True)))
    return {"version": VERSION, "layout": _layout(loop), "values": deepcopy(values), "tensors": tensors}


def from_dict(loop: Loop, saved: dict[str, Any]) -> None:
    def read(kind: str, source: LocalParameter, start: int, out: Tensor) -> bool:
        pieces = saved["tensors"].get((kind, stored_name(source.name)), [])
        for origin, part in pieces:
            first, last = max(start, origin), min(start + len(out), origin + len(part))
            if first < last:
                out[first - start : last - start].copy_(part[first - origin : last - origin])
        return bool(pieces)

    gather_or_raise(loop.groups.world, lambda: _check_format(saved))
    saved = upgrade_outer_loop_dict(saved)
    keep_options(loop, saved["values"])
    gather_or_raise(loop.groups.world, lambda: _check_fits(loop, saved))
    stored_name = NameMatcher(saved["layout"]["model"])
    not_restored = restore(loop, saved["values"], read, outer_keys([kind for kind, _ in saved["tensors"]]))
    if not_restored:
        warn_on_first_rank(f"Loading the state could not carry over {'; '.join(not_restored)}.")


def _check_format(saved: Any) -> None:
    if not isinstance(saved, Mapping) or not {"version", "layout", "values", "tensors"} <= saved.keys():
        raise ValueError("This is not an OuterLoop's state. Pass what its `state_dict()` returned on this rank.")
    if saved["version"] > VERSION:
        raise ValueError(f"This state has version {saved['version']}, above {VERSION}. Upgrade lightning-diloco.")


def _check_fits(loop: Loop, saved: dict[str, Any]) -> None:
    own = _layout(loop)
    stored = saved["layout"] | {"model": NameMatcher(own["model"]).rename_keys(saved["layout"]["model"])}
    if changed := [key for key, value in own.items() if stored[key] != value]:
        raise ValueError(
            f"This state was saved with another {' and '.join(changed)}. "
            "Give each rank its own state, in an OuterLoop built like the one that saved it."
        )


def _layout(loop: Loop) -> dict[str, Any]:
    """Return the facts that decide which slices a rank holds."""
    topology = loop.groups.topology
    settings = loop.settings
    return {
        "rank": loop.groups.rank,
        "merge": settings.merge,
        "number of ranks": (topology.world_size, topology.ranks_per_replica),
        "model": {item.name: tuple(item.parameter.shape) for item in loop.weights.parameters},
        "bucket size, compression or fragment count": (
            settings.outer_bucket_mb,
            settings.compression,
            loop.schedule.fragments,
        ),
    }
