"""Gets a fragment ready for its sync, and describes it to the other replicas."""

import math

from lightning_diloco.algorithm.guard import Movement, lacks_progress, shows_damage
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.comm.checksums import checksum
from lightning_diloco.engine.counters import RoundCounters
from lightning_diloco.engine.meetings import SYNC, Flag, Header
from lightning_diloco.engine.transport import Contribution
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.merging import AVERAGED, Changes, flattened


def prepare_contribution(
    planned: PlannedSync,
    weights: GlobalWeights,
    counters: RoundCounters,
    flags: Flag,
    is_guarded: bool,
    step_seconds: float,
) -> Contribution:
    fragment = planned.fragment
    buffers = weights.buffers
    moving = weights.prepare_sync(fragment)
    changes = weights.take_changes(fragment)
    movement = _movement(weights, counters, fragment, changes) if is_guarded else Movement()
    # A norm can overflow although the weights are finite, so without a finite norm, check the weights themselves.
    has_finite_norm = is_guarded and math.isfinite(movement.norm)
    is_finite = has_finite_norm or all(segment.is_finite() for segment in weights.fragments[fragment])
    loss_sum, loss_count = counters.take_loss()
    header = Header(
        SYNC,
        planned.step,
        counters.batches or planned.step,
        signature=checksum((fragment, moving)),
        flags=flags,
        finite=is_finite and buffers.are_finite(flattened(changes)),
        has_buffers=bool(changes),
        loss_sum=loss_sum,
        loss_count=loss_count,
        optimizer_steps=counters.optimizer_steps,
        step_seconds=step_seconds,
        movement=movement,
    )
    return Contribution(header, changes, counters.samples_of(fragment), counters.steps[fragment], counters.figures)


def _movement(weights: GlobalWeights, counters: RoundCounters, fragment: int, changes: Changes) -> Movement:
    averaged = changes.get(AVERAGED, {})
    steps = counters.history(fragment)
    return weights.movement(fragment)._replace(
        frozen=weights.buffers.largest_frozen_change(averaged),
        statistics=weights.buffers.largest_statistics_change(averaged),
        steps=counters.steps[fragment],
        is_first_round=weights.schedule.round_of(counters.steps_trained) == 1,
        shows_damage=shows_damage(steps),
        lacks_progress=lacks_progress(steps),
    )
