"""Time, traffic and memory of one sync, measured from inside the ranks."""

import re
import statistics
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from examples.transformer import Transformer

# 101 MB in 100 tensors.
DEPTH = 8


def wide_model(depth: int) -> nn.Module:
    """The example's transformer at 12.6 MB a block, the same on every rank."""
    torch.manual_seed(0)
    return Transformer(width=512, depth=depth)


def bytes_of(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


class Subject:
    """A model, and a call that syncs it."""

    def __init__(self, model: nn.Module, sync: Callable[[], object], ranks_per_replica: int = 1) -> None:
        self.model, self.sync, self.replica = model, sync, dist.get_rank() // ranks_per_replica

    def drift(self) -> None:
        """Stands for a round of training: every weight moves, and differently in each replica."""
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.mul_(1 + 1e-3 * (1 + self.replica))

    def require_agreement(self) -> None:
        checksums = [None] * dist.get_world_size()
        dist.all_gather_object(checksums, [zlib.crc32(value.detach().numpy()) for value in self.model.parameters()])
        if checksums.count(checksums[0]) != len(checksums):
            raise RuntimeError("The replicas' weights differ after a sync.")


def take_turns(subjects: Mapping[str, Subject], rounds: int, sent_bytes: Callable[[], int]) -> dict[str, dict]:
    """Medians over `rounds`, after one that isn't counted. Taking turns exposes all subjects to the same noise."""
    seconds: dict[str, list[float]] = {name: [] for name in subjects}
    cpu_seconds: dict[str, list[float]] = {name: [] for name in subjects}
    traffic: dict[str, list[int]] = {name: [] for name in subjects}
    for _ in range(1 + rounds):
        for name, subject in subjects.items():
            subject.drift()
            dist.barrier()
            before = sent_bytes()
            dist.barrier()
            started, cpu_before = time.perf_counter(), time.process_time()
            subject.sync()
            elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_before
            seconds[name].append(largest(elapsed))
            cpu_seconds[name].append(largest(cpu))
            traffic[name].append(sent_bytes() - before)
    for subject in subjects.values():
        subject.require_agreement()
    return {
        name: {
            "seconds": statistics.median(seconds[name][1:]),
            "cpu_seconds": statistics.median(cpu_seconds[name][1:]),
            "sent_bytes": statistics.median_low(traffic[name][1:]),
            "all_seconds": seconds[name][1:],
        }
        for name in subjects
    }


def with_extra_memory(build: Callable[[], Subject]) -> tuple[Subject, int]:
    """The subject, and the bytes by which building it and three syncs raised the resident peak, on the worst rank."""
    before = reset_peak_memory()
    subject = build()
    for _ in range(3):
        subject.drift()
        subject.sync()
    return subject, int(largest(peak_memory() - before))


def reset_peak_memory() -> int:
    """Returns the resident bytes, from which the peak starts again."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")


def peak_memory() -> int:
    return _status_bytes("VmHWM")


def resident_code() -> int:
    """The resident bytes that belong to files, such as torch's libraries. All processes share them."""
    return _status_bytes("RssFile")


def largest(value: float) -> float:
    """Over the ranks."""
    values = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])
