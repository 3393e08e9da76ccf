"""The mean of the replicas' weights between two syncs. It holds every step so far, and training never sees it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_diloco.comm.checksums import fingerprints
from lightning_diloco.comm.tensors import local, reshard
from lightning_diloco.engine.loop import Loop
from lightning_diloco.weights.merging import NamedTensors, merge


class ReplicaMean:
    def __init__(self, loop: Loop) -> None:
        """Average over the replicas whose weights are finite. Every rank must call this, after a meeting."""
        self._weights = weights = loop.weights
        groups = loop.groups
        reshard(weights.model)
        is_finite = all(groups.replica.gather_objects(all(segment.is_finite() for segment in weights.segments)))
        by_replica = groups.peers.gather_objects((is_finite, weights.buffers.changes()))
        members = [(changes, 1) for counts, changes in by_replica if counts]
        values, _ = merge(members, len(members), weights.buffers.synced_values)
        if members:
            values |= self._average_parameters(loop, len(members), is_finite)
        tensors = {**weights.buffers.mergeable(), **weights.writes.parameters}
        self._pairs: list[tuple[Tensor, Tensor]] = [
            (tensor, values[name].to(tensor.device, copy=values[name].is_cpu))
            for name, tensor in tensors.items()
            if tensor is not None and name in values and local(tensor).shape == values[name].shape
        ]
        self._fingerprints = self._read_fingerprints()
        self._is_held = False

    def _average_parameters(self, loop: Loop, members: int, is_member: bool) -> NamedTensors:
        weights = self._weights
        with weights.writes.ignored():
            shares = {segment: segment.read_local() for segment in weights.segments}
            for segment, share in shares.items():
                total = share.clone() if is_member else torch.zeros_like(share)
                if len(total):
                    loop.groups.peers.all_reduce(total).wait()
                segment.write_local(total.div_(members))
            means = {name: local(parameter).clone() for name, parameter in weights.writes.parameters.items()}
            for segment, share in shares.items():
                segment.write_local(share)
        return means

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the mean in the model, unless the user has put in other weights since. No other rank takes part."""
        reshard(self._weights.model)
        if self._is_held or self._read_fingerprints() != self._fingerprints:
            yield
            return
        with self._weights.writes.ignored():
            self._exchange()
            try:
                yield
            finally:
                reshard(self._weights.model)
                self._exchange()

    def _exchange(self) -> None:
        self._is_held = not self._is_held
        with torch.inference_mode(False):
            for tensor, other in self._pairs:
                values = local(tensor).clone()
                local(tensor).data.copy_(other)
                other.copy_(values)

    def _read_fingerprints(self) -> list[int]:
        return fingerprints([tensor for tensor, _ in self._pairs])
