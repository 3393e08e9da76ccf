"""Measures how long training is blocked by other replicas, and how long its own steps take."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.peer_waits import PeerError, labelling_waits, watched

log = logging.getLogger("lightning_diloco")


class BlockedTime:
    def __init__(self, device: torch.device, groups: Groups) -> None:
        self._device = device
        self._groups = groups
        self.seconds = 0.0
        # The time in saves, apart from their meetings.
        self.save_seconds = 0.0
        # A failed collective leaves the process groups in an unknown state.
        self.failure: RuntimeError | None = None

    @contextmanager
    def during(self, round_number: int) -> Iterator[None]:
        if self.failure is not None:
            raise RuntimeError(f"The replicas can't meet any more: {self.failure}")
        self.wait_for_device()
        started = time.perf_counter()
        try:
            own_device = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
            when = labelling_waits(f"in round {round_number}")
            with own_device, when, torch.no_grad(), torch.profiler.record_function("diloco.sync"):
                yield
        except RuntimeError as error:
            self.failure = error
            if isinstance(error, PeerError):  # log it now, because a launcher may kill this rank before its traceback
                log.error(error)
            raise
        finally:
            self.seconds += time.perf_counter() - started

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.perf_counter() - self.seconds
        yield
        self.save_seconds += time.perf_counter() - self.seconds - started

    def wait_for_device(self) -> None:
        """Wait for the GPU. NCCL's collectives return at once, so this also waits for the replica's other ranks."""
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            watched(self._groups.rank, "its GPU, which may be waiting for another rank", stream.synchronize)


class StepTimer:
    def __init__(self, blocking: BlockedTime) -> None:
        self._blocking = blocking
        self._began = self._now()
        self._is_plain = False
        # The durations of steps. A plain step directly follows another step.
        # An interrupted step also includes the start of training, a validation or a save.
        self._plain: list[float] = []
        self._interrupted: list[float] = []
        self._mean = 0.0

    def end_steps(self, count: int) -> None:
        durations = self._plain if self._is_plain else self._interrupted
        durations.extend([(self._now() - self._began) / count] * count)
        self._began = self._now()
        self._is_plain = True

    def note_interruption(self) -> None:
        self._began = self._now()
        self._is_plain = False

    @property
    def median(self) -> float:
        """The median step time since the last `take_mean`. Unlike the mean, it ignores a single slow or quick step."""
        return statistics.median_low(self._plain or self._interrupted or [0.0])

    @property
    def latest(self) -> float:
        return self.median or self._mean

    def take_mean(self) -> float:
        """Return the mean step time since the last call, or the previous mean if no step has ended since."""
        if steps := self._plain or self._interrupted:
            self._mean = statistics.fmean(steps)
            self._plain = []
            self._interrupted = []
        return self._mean

    def _now(self) -> float:
        return time.perf_counter() - self._blocking.seconds
