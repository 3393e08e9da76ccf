"""Gets a fragment ready for its sync, and describes it to the other replicas."""

import math

from lightning_diloco.algorithm.guard import Movement
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.comm.checksums import checksum
from lightning_diloco.engine.counters import RoundCounters
from lightning_diloco.engine.meetings import SYNC, Flag, Header
from lightning_diloco.engine.transport import Contribution
from lightning_diloco.weights.global_weights import GlobalWeights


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
    changed = buffers.prepare_sync() if fragment == weights.schedule.last_fragment else {}
    movement = Movement()
    if is_guarded:
        is_first_round = weights.schedule.round_of(counters.steps_trained) == 1
        sizes = (*weights.movement(fragment)[:2], buffers.largest_change(changed))
        movement = Movement(*sizes, counters.steps[fragment], is_first_round)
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
        finite=is_finite and buffers.are_finite(changed),
        has_buffers=bool(changed),
        loss_sum=loss_sum,
        loss_count=loss_count,
        optimizer_steps=counters.optimizer_steps,
        step_seconds=step_seconds,
        movement=movement,
    )
    return Contribution(header, changed, counters.samples_of(fragment), counters.first_batch)
