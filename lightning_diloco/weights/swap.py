"""Puts the global weights into the model for a while, and keeps what is written over them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor

from lightning_diloco.comm.tensors import local, reshard, same_bits
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.merging import NamedTensors
from lightning_diloco.weights.segment import Segment


class LocalWeights(NamedTuple):
    """A rank's shares of `x`, and its buffers."""

    shares: dict[Segment, Tensor]
    buffers: NamedTensors


class WeightSwap:
    def __init__(self, weights: GlobalWeights) -> None:
        self._weights = weights
        self.parked_local: LocalWeights | None = None

    @contextmanager
    def global_weights(self, survives_errors: bool = False) -> Iterator[None]:
        """Hold the global weights in the model. Entering and leaving are both collective over the replica.

        With `survives_errors`, the local weights also come back after an error. The error may occur on one rank alone,
        so each rank then keeps whole copies of the parameters, and not just its shares.
        """
        if self.parked_local is not None:
            yield
            return
        self._weights.take_in_copies()
        with self._weights.writes.ignored(), self._swapped(survives_errors):
            yield

    @contextmanager
    def _swapped(self, survives_errors: bool) -> Iterator[None]:
        weights = self._weights
        reshard(weights.model)
        shared = {item for s in weights.segments if survives_errors and s.holders.size > 1 for item in s.parameters}
        copies = [(item.parameter, local(item.parameter).to("cpu", copy=True)) for item in shared]
        local_weights = LocalWeights({s: s.read_local() for s in weights.segments}, weights.buffers.read_local())
        self.parked_local = local_weights
        weights.overwrite_local()
        try:
            yield
        except BaseException:
            if survives_errors:
                self._restore_local(
                    local_weights, [segment for segment in local_weights.shares if segment.holders.size == 1]
                )
                for parameter, values in copies:
                    local(parameter).copy_(values)
            raise
        self._restore_local(local_weights, local_weights.shares)

    def _restore_local(self, local_weights: LocalWeights, segments: Collection[Segment]) -> None:
        self.parked_local = None
        reshard(self._weights.model)
        for segment in segments:
            segment.write_local(local_weights.shares[segment])
        self._weights.buffers.write_local(local_weights.buffers)

    def written(self) -> set[str]:
        """Return the parameters that no longer hold `G` within this rank's shares."""
        self._weights.take_in_copies()
        if self.parked_local is None:
            return set()
        writes = self._weights.writes
        moved = {name for segment in self.parked_local.shares for name in segment.moved()} - writes.shown.keys()
        now = writes.read(writes.shown.keys())
        return moved | {name for name, value in writes.shown.items() if not same_bits(value, now[name])}

    def keep_as_local(self, names: Collection[str]) -> None:
        assert self.parked_local is not None
        for segment, share in self.parked_local.shares.items():
            segment.read_named(names, share)

    def keep_written_buffers(self) -> None:
        if self.parked_local is not None:
            written = self._weights.buffers.written()
            self.parked_local.buffers.update(written)
            self._weights.buffers.override({name: (value, False) for name, value in written.items()})

    def state_dict(self) -> dict[str, Any]:
        """Return an unsharded model's `state_dict`, which holds `G` on the job's first rank.

        Collective over the replica.
        """
        model = self._weights.model
        state = self._weights.model.state_dict()
        if self.parked_local is not None:
            return state
        live = {_identity(tensor) for tensor in (*model.parameters(), *model.buffers())}
        identities = {k: _identity(v) for k, v in state.items() if isinstance(v, Tensor) and "_extra_state" not in k}
        if not live.issuperset(identities.values()):  # an override or a hook has made copies of the local weights
            with self.global_weights():
                return deepcopy(model.state_dict())
        self._weights.writes.note_pending()
        if self._weights.is_first_replica:
            values = {_identity(item.parameter): value for item, value in self._weights.global_parameters()}
            kept = self._weights.buffers.global_values | self._weights.writes.shown
            named = (*model.named_buffers(), *model.named_parameters())
            values |= {_identity(tensor): kept[name] for name, tensor in named if name in kept}
            for key, identity in identities.items():
                if identity in values and state[key].numel():
                    state[key] = values[identity]
        return state


def _identity(tensor: Tensor) -> tuple:
    """Return a key that is the same for a tensor and for its `detach()`."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
