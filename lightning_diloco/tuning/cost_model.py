"""Predicts the time lost to a link, and chooses the mildest options that hide it. Assumes equally fast replicas."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from lightning_diloco.algorithm.codecs import CODECS
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.store.bucket.slices import slice_count

GOOD_SHARE = 0.95
# The predicted compute share must reach this. The two points above `GOOD_SHARE` cover noise and Gloo's polling.
_SAFE_SHARE = 0.97
# On a CPU, each step's bookkeeping takes a point or two more, so this is tried first.
_SAFE_SHARE_ON_CPU = 0.985
# A choice assumes only this part of the link's rate. Otherwise a transfer that just fits its overlap is often late.
_SAFE_RATE = 0.85
# For the same reason, it assumes that a round trip between replicas is so much longer than measured.
_SAFE_DELAY = 1.25
# A choice leaves this much of the overlap unused.
# Replicas reach a sync at different times, and a transfer shares the CPU with training.
_SPARE_STEPS = 0.75
# TCP holds a connection back for this long after a silence, or under BBR every 10 s.
# That alone is no reason for longer rounds, but where they are chosen anyway, their overlap covers it too.
_SPARE_ROUND_TRIPS = 2.5
# The training time that a sync costs, in passes over the weights, without and with compression. These are cautious:
# on some CPUs the arithmetic alone takes half as many.
_PASSES, _PASSES_TO_COMPRESS = 11, 20
# The bytes that a core sends and receives in a second. That time is lost to a model that trains on the CPU.
_CORE_BYTES_PER_SECOND = 5e8
# Half a round trip for the header, one for the way to the owners and back, and about half for TCP after a silence.
# Gloo's handshakes cost none, because they travel beside the header.
_ROUND_TRIPS = 2
# A sync through a store makes 15 requests one after another, and two more for every eight slices.
_REQUESTS, _REQUESTS_PER_SLICE = 15, 2 / 8
# If a sync spends less than this on the link, the cost can't be told from the machine's noise.
_NEGLIGIBLE_SECONDS = 0.05
# Longer rounds cost quality unless the run has many of them. A run of unknown length is assumed to be short.
_FEWEST_ROUNDS, ASSUMED_STEPS = 20, 1000


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Predicts the time and memory that syncs take. `parameters` is the number of trainable values, taken as fp32."""

    parameters: int
    replicas: int
    step_seconds: float
    # The time of one pass of a replica over its weights and `G`.
    pass_seconds: float = 0.0
    # The time of a replica's part of the rule's matrix products, for one sync of the whole model.
    rule_seconds: float = 0.0
    # The payload that a replica can send, and at the same time receive.
    bytes_per_second: float
    round_trip_seconds: float = 0.0
    through_store: bool = False
    trains_on_cpu: bool = False
    # The length of the whole run, if it is known.
    steps: int | None = None
    # The memory that a replica can spare for its outer state, including `G`.
    free_bytes: float = math.inf

    @property
    def longest_round(self) -> int:
        return (ASSUMED_STEPS if self.steps is None else self.steps) // _FEWEST_ROUNDS

    def memory_bytes(self, settings: Settings) -> float:
        """Return the size of a replica's outer state."""
        has_feedback = CODECS[settings.compression]().wants_error_feedback
        if self.through_store:  # G, all of the momentum, the staged pseudo-gradient and one error feedback
            return 4 * self.parameters * (3 + has_feedback)
        # G and a replica's share of the momentum, their two error feedbacks, and the staged pseudo-gradient.
        return 4 * self.parameters * ((1 + 1 / self.replicas) * (1 + has_feedback) + bool(settings.overlap_steps))

    def fits_in_memory(self, settings: Settings) -> bool:
        """Return whether the outer state fits, with a spare copy of the model for validation or a change of options."""
        return self.memory_bytes(settings) + 4 * self.parameters <= self.free_bytes

    def payload(self, compression: str | None) -> float:
        codec = CODECS[compression]()
        return self.parameters * codec.size(2 * codec.multiple, torch.float32) / (2 * codec.multiple)

    def sent_bytes(self, compression: str | None) -> float:
        """Return the bytes that each replica sends to average the whole model once."""
        replicas = self.replicas
        return self.payload(compression) * (1 + 1 / replicas if self.through_store else 2 - 2 / replicas)

    def link_seconds(self, compression: str | None) -> float:
        """Return the time to move the bytes of one sync of the whole model.

        A site can download only what has been uploaded, so its upload and download times add up.
        """
        if not self.through_store:
            return self.sent_bytes(compression) / self.bytes_per_second
        moved = self.sent_bytes(compression) + (2 - 1 / self.replicas) * self.payload(compression)
        slices = slice_count(self.parameters, Settings.outer_bucket_mb, self.replicas)
        return moved / self.bytes_per_second + slices * _REQUESTS_PER_SLICE * self.round_trip_seconds

    @property
    def latency_seconds(self) -> float:
        return self.round_trip_seconds * (_REQUESTS if self.through_store else _ROUND_TRIPS)

    def local_seconds(self, compression: str | None) -> float:
        """Return the time of a sync's arithmetic. Overlap doesn't hide it, because it runs on the training device."""
        return (_PASSES_TO_COMPRESS if compression else _PASSES) * self.pass_seconds

    def is_link_negligible(self, compression: str | None) -> bool:
        seconds = self.link_seconds(compression) + self.latency_seconds
        return seconds <= max(self.local_seconds(compression), _NEGLIGIBLE_SECONDS)

    def compute_share(self, settings: Settings, spare_steps: float = 0.0) -> float:
        """Predict the share of the time that is spent computing, after the opening.

        The schedule is simulated, because fragments may queue for the link.
        """
        schedule = replace(settings.schedule, opening=())
        fragments = settings.fragments
        # Measure this many rounds, but simulate twice as many, because the first rounds only fill the queue.
        rounds = 4
        seconds = self.link_seconds(settings.compression) / fragments + self.latency_seconds
        starts = [schedule.step_of(sync) for sync in range(2 * rounds * fragments)]
        events = [
            (step + schedule.overlap_steps * is_end, is_end, sync)
            for sync, step in enumerate(starts)
            for is_end in (0, 1)
        ]
        arithmetic = self.local_seconds(settings.compression) + self.rule_seconds
        if self.trains_on_cpu:
            arithmetic += self.sent_bytes(settings.compression) / _CORE_BYTES_PER_SECOND
        # A fragment's arithmetic happens between the start and the end of its sync, so it uses up some of the overlap.
        overlap_used = min(
            arithmetic / fragments + spare_steps * self.step_seconds, schedule.overlap_steps * self.step_seconds
        )
        blocked = link_is_free_at = 0.0
        arrivals: dict[int, float] = {}
        blocked_by: dict[int, float] = {}
        for step, is_end, sync in sorted(events):
            now = step * self.step_seconds + blocked
            if is_end:
                blocked += max(0.0, arrivals[sync] - now)
                blocked_by[sync] = blocked
            else:
                link_is_free_at = max(now, link_is_free_at) + seconds
                arrivals[sync] = link_is_free_at + overlap_used
        computing = rounds * settings.sync_every * self.step_seconds
        # Leave out the last round too, because nothing follows it that could be delayed.
        last = len(starts) - fragments - 1
        lost = blocked_by[last] - blocked_by[last - rounds * fragments]
        return computing / (computing + lost + rounds * arithmetic)

    def opening_seconds(self, settings: Settings) -> float:
        """Return how long the syncs of the opening block training."""
        steps = [step for step in settings.schedule.opening_steps if self.steps is None or step <= self.steps]
        on_link = self.link_seconds(settings.compression) + settings.fragments * self.latency_seconds
        return len(steps) * (on_link + self.local_seconds(settings.compression) + self.rule_seconds)

    def choose(self, settings: Settings, first_step: int = 0) -> Settings:
        """Choose the mildest values for `settings.to_tune` that are fast enough, or else the fastest allowed ones."""
        plain = settings.tuned({})
        if self.is_link_negligible(plain.compression):
            return plain
        round_trip = self.round_trip_seconds * (1 if self.through_store else _SAFE_DELAY)
        cautious = replace(self, bytes_per_second=_SAFE_RATE * self.bytes_per_second, round_trip_seconds=round_trip)
        pause_seconds = 0 if self.through_store else _SPARE_ROUND_TRIPS * self.round_trip_seconds
        allowed = []
        for candidate in _candidates(settings, self.longest_round):
            has_room = self.fits_in_memory(candidate) or self.memory_bytes(candidate) <= self.memory_bytes(plain)
            if has_room and candidate.schedule.step_of(0) >= first_step:
                is_longer = candidate.sync_every > settings.sync_every
                spare_steps = _SPARE_STEPS + is_longer * pause_seconds / self.step_seconds
                allowed.append((candidate, cautious.compute_share(candidate, spare_steps)))
        goals = (_SAFE_SHARE_ON_CPU, _SAFE_SHARE) if self.trains_on_cpu else (_SAFE_SHARE,)
        fast_enough = (candidate for goal in goals for candidate, share in allowed if share >= goal)
        fastest, _ = max(
            [(plain, cautious.compute_share(plain, _SPARE_STEPS)), *allowed], key=lambda pair: round(pair[1], 3)
        )
        return next(fast_enough, fastest)


def _candidates(settings: Settings, longest_round: int) -> Iterator[Settings]:
    """Yield the candidate settings, from the least to the most risk to the model's quality.

    Overlap discards steps, so it is at most a tenth of a round.
    """

    def values(name: str, choices: Any) -> Any:
        return choices if name in settings.to_tune else [getattr(settings, name)]

    longer = [steps for steps in (50, 100, 200, 500) if steps <= longest_round]
    for sync_every in values("sync_every", sorted({settings.sync_every, *longer})):
        overlaps = values("overlap_steps", sorted({sync_every * share // 100 for share in range(11)}))
        compressions = values("compression", (None, "bf16", "int8", "int4"))
        for overlap, compression, fragments in product(overlaps, compressions, values("fragments", (1, 2, 4))):
            chosen = {"sync_every": sync_every, "overlap_steps": overlap, "compression": compression}
            with suppress(ValueError):  # these values conflict with options that the user has set
                yield settings.tuned(chosen | {"fragments": fragments})
