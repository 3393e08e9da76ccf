"""The header that ranks exchange whenever they meet, so that a mismatch raises an error and doesn't hang."""

import struct
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from enum import IntFlag, auto
from functools import reduce
from operator import or_
from typing import Any

from lightning_diloco.algorithm.guard import Movement
from lightning_diloco.comm.groups import Groups
from lightning_diloco.patches import do_nothing

SYNC, SAVE, STOP_REQUEST, CATCH_UP = "a sync", "a save", "a request to stop", "a point to catch up"
_LAYOUT = struct.Struct("<48sqqII??dIqqqd" + "dddI?dd??")  # a `Header`, and then its `Movement`
_NO_MOVEMENT = Movement()


class Flag(IntFlag):
    """Requests that any rank can raise, and that all ranks then see at the same step."""

    NONE = 0
    STOP = auto()
    PREEMPT = auto()
    REQUEUE = auto()
    SAVE = auto()
    UPLOADING = auto()
    UPLOAD_FAILED = auto()
    OUT_OF_TIME = auto()
    VALIDATE = auto()
    WEIGHTS_WRITTEN = auto()
    # The rank comes to catch up because it is about to save.
    BEFORE_SAVE = auto()


class OutOfStepError(RuntimeError):
    """Ranks came to a meeting for different reasons."""


@dataclass(frozen=True)
class Header:
    occasion: str
    step: int
    batches: int = 0
    # A checksum of whatever else the ranks of one pipeline stage must agree on.
    signature: int = 0
    flags: int = 0
    finite: bool = True
    has_buffers: bool = False
    loss_sum: float = 0.0
    loss_count: int = 0
    optimizer_steps: int = 0
    # A fingerprint of the weights, at meetings where the ranks compare them.
    fingerprint: int = 0
    # The size of the message that has the rank's changed buffers.
    buffer_bytes: int = 0
    step_seconds: float = 0.0
    movement: Movement = _NO_MOVEMENT


def agreed_flags(headers: list[Header]) -> Flag:
    return Flag(reduce(or_, (header.flags for header in headers)))


def meet(own: Header, groups: Groups, meanwhile: Callable[[], None] = do_nothing) -> list[Header]:
    """Exchange headers until all ranks have come for the same reason, and return every rank's header.

    `meanwhile` is called once, while the headers travel.
    In two cases a rank returns without agreement, and the other ranks wait here for its next meeting:

    - A rank that requests a stop gets an empty list, unless all ranks request it at this step.
    - A rank that comes to catch up gets the headers as they are.
    """
    while True:
        headers = _gather(own, groups, meanwhile)
        meanwhile = do_nothing
        if _agree(headers, groups):
            return headers
        if own.occasion == STOP_REQUEST:
            return []
        if any(header.occasion == STOP_REQUEST for header in headers):
            continue
        if not _can_catch_up(headers):
            raise OutOfStepError(_describe_mismatch(headers, groups))
        if own.occasion == CATCH_UP:
            return headers


def _agree(headers: list[Header], groups: Groups) -> bool:
    occasions = {header.occasion for header in headers}
    signatures = {(groups.topology.position(rank).stage, header.signature) for rank, header in enumerate(headers)}
    if len(occasions) > 1 or len(signatures) > groups.topology.stages:
        return False
    # A replica that has skipped a step reaches a sync or a save at the same step as the others, but some batches later.
    # It reaches any other occasion after the same number of batches, but at an earlier step.
    by_batch = not occasions & {SYNC, SAVE, STOP_REQUEST} and len({header.batches for header in headers}) == 1
    return occasions == {CATCH_UP} or by_batch or len({header.step for header in headers}) == 1


def _can_catch_up(headers: list[Header]) -> bool:
    """Return whether the ranks that came to catch up lag only because they have skipped steps or have ended."""
    waiting = [header for header in headers if header.occasion == CATCH_UP]
    ahead = min((header for header in headers if header.occasion != CATCH_UP), key=lambda header: header.step)

    def lags(own: Header) -> bool:
        own_steps = (own.step, own.optimizer_steps)
        steps_ahead = (ahead.step, ahead.optimizer_steps)
        owes_save = own_steps == steps_ahead and own.batches > ahead.batches and bool(own.flags & Flag.SAVE)
        has_skipped_or_ended = own.batches >= ahead.batches or bool(own.flags & Flag.STOP)
        return owes_save or (own_steps < steps_ahead and has_skipped_or_ended)

    return bool(waiting) and all(map(lags, waiting))


def _gather(own: Header, groups: Groups, meanwhile: Callable[[], None]) -> list[Header]:
    packed = _LAYOUT.pack(own.occasion.encode(), *astuple(own)[1:-1], *own.movement)
    return [_unpacked(*_LAYOUT.unpack(row)) for row in groups.headers.gather_bytes(packed, meanwhile)]


def _unpacked(occasion: bytes, *values: Any) -> Header:
    split = -len(Movement._fields)
    return replace(Header(occasion.rstrip(b"\0").decode(), *values[:split]), movement=Movement(*values[split:]))


def _describe_mismatch(headers: list[Header], groups: Groups) -> str:
    places: dict[tuple[int, str, int, int], list[int]] = {}
    for rank, header in enumerate(headers):
        replica = groups.topology.position(rank).replica
        occasion = SAVE if header.flags & Flag.BEFORE_SAVE else header.occasion
        places.setdefault((replica, occasion, header.step, header.batches), []).append(rank)
    counts_batches = any(header.batches for header in headers)  # only a Trainer counts them
    report = "; ".join(
        f"replica {replica} (ranks {ranks}) reached {occasion} at step {step}"
        + (f", after {batches} batches" if counts_batches else "")
        for (replica, occasion, step, batches), ranks in places.items()
    )
    return (
        f"The replicas are out of step: {report}. Give every rank the same number of batches (`limit_train_batches` "
        "or `max_steps` can cap them), and validate, save, freeze and unfreeze on all ranks at the same step."
    )
