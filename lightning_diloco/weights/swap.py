"""Puts the global weights into the model for a while, and keeps what is written over them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor

from lightning_diloco.comm.tensors import local, reshard
from lightning_diloco.weights.buffers import NamedTensors
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.segment import Segment


class LocalWeights(NamedTuple):
    """A rank's shares of `x`, and its buffers."""

    shares: dict[Segment, Tensor]
    buffers: NamedTensors


class WeightSwap:
    def __init__(self, weights: GlobalWeights) -> None:
        self._weights = weights
        self.set_aside: LocalWeights | None = None

    @contextmanager
    def global_weights(self, survives_errors: bool = False) -> Iterator[None]:
        """Collective over the replica, as is the way back.

        An error may be one rank's alone. To come back from it, a rank must keep whole copies instead of its shares.
        """
        if self.set_aside is not None:
            yield
            return
        weights = self._weights
        reshard(weights.model)
        shared = {item for s in weights.segments if survives_errors and s.holders.size > 1 for item in s.parameters}
        copies = [(item.parameter, local(item.parameter).to("cpu", copy=True)) for item in shared]
        own = LocalWeights({s: s.read_local() for s in weights.segments}, weights.buffers.read_local())
        self.set_aside = own
        weights.overwrite_local()
        try:
            yield
        except BaseException:
            if survives_errors:
                self._come_back(own, [segment for segment in own.shares if segment.holders.size == 1])
                for parameter, values in copies:
                    local(parameter).copy_(values)
            raise
        self._come_back(own, own.shares)

    def _come_back(self, own: LocalWeights, segments: Collection[Segment]) -> None:
        self.set_aside = None
        reshard(self._weights.model)
        for segment in segments:
            segment.write_local(own.shares[segment])
        self._weights.buffers.write_local(own.buffers)

    def written(self) -> set[str]:
        """The parameters that no longer hold `G`, as far as this rank's shares show."""
        reshard(self._weights.model)
        return {name for segment in (self.set_aside.shares if self.set_aside else ()) for name in segment.moved()}

    def keep_as_local(self, names: Collection[str]) -> None:
        assert self.set_aside is not None
        for segment, share in self.set_aside.shares.items():
            segment.read_named(names, share)

    def keep_written_buffers(self) -> None:
        if self.set_aside is not None:
            written = self._weights.buffers.written()
            self.set_aside.buffers.update(written)
            self._weights.buffers.override({name: (value, False) for name, value in written.items()})

    def state_dict(self) -> dict[str, Any]:
        """An unsharded model's `state_dict`, with `G` in it on the job's first rank. Collective over the replica."""
        model, state = self._weights.model, self._weights.model.state_dict()
        if self.set_aside is not None:
            return state
        live = {_identity(tensor) for tensor in (*model.parameters(), *model.buffers())}
        tensors = {k: _identity(v) for k, v in state.items() if isinstance(v, Tensor) and "_extra_state" not in k}
        if not live.issuperset(tensors.values()):  # an override or a hook has made copies of the local weights
            with self.global_weights():
                return deepcopy(model.state_dict())
        if self._weights.is_first_replica:
            values = {_identity(item.parameter): value for item, value in self._weights.global_parameters()}
            kept, named = self._weights.buffers.global_values, (*model.named_buffers(), *model.named_parameters())
            values |= {_identity(tensor): kept[name] for name, tensor in named if name in kept}
            state.update({key: values[its] for key, its in tensors.items() if its in values and state[key].numel()})
        return state


def _identity(tensor: Tensor) -> tuple:
    """What a tensor has in common with its detached self."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
