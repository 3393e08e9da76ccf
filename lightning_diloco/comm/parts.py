"""The two ways to describe a part of a tensor: a box (`Shard`) and a flat range (`Span`)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from lightning_diloco.comm.tensors import local


class Span(NamedTuple):
    """The range from `start` to `stop` of a flattened tensor. In a flat buffer, these values begin at `offset`."""

    name: str
    start: int
    stop: int
    offset: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def in_tensor(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def in_buffer(self) -> slice:
        return slice(self.offset, self.offset + self.stop - self.start)


class Shard(NamedTuple):
    """A box of `shape` that begins at `offset` in the whole tensor."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Shard":
        """Return the part of `tensor` that this rank holds."""
        if not isinstance(tensor, DTensor):
            return Shard.whole(tensor.shape)
        _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        return Shard(tuple(offset), tuple(local(tensor).shape))

    @staticmethod
    def whole(shape: Sequence[int]) -> "Shard":
        return Shard((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects this shard from the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))

    def intersection(self, other: "Shard") -> "Shard | None":
        starts = tuple(map(max, self.offset, other.offset))
        stops = (min(first.stop, second.stop) for first, second in zip(self.slices, other.slices, strict=True))
        shape = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Shard(starts, shape) if all(size > 0 for size in shape) else None

    def relative_to(self, outer: "Shard") -> "Shard":
        """Return the same box with its offset measured from `outer`, a shard that contains it."""
        return Shard(tuple(own - origin for own, origin in zip(self.offset, outer.offset, strict=True)), self.shape)

    def count_before(self, position: int, whole_shape: Sequence[int]) -> int:
        """Count the shard's values that come before `position` in the flattened whole tensor."""
        count = 0
        for dimension, (offset, size) in enumerate(zip(self.offset, self.shape, strict=True)):
            index, position = divmod(position, math.prod(whole_shape[dimension + 1 :]))
            count += min(max(index - offset, 0), size) * math.prod(self.shape[dimension + 1 :])
            if not offset <= index < offset + size:
                break
        return count

    def positions(self, start: int, stop: int, whole_shape: Sequence[int], shift: int = 0) -> slice | Tensor:
        """Map a range of the flattened shard to positions in the flattened whole tensor, and add `shift` to them."""
        if tuple(self.shape[1:]) == tuple(whole_shape[1:]):
            shift += self.offset[0] * math.prod(whole_shape[1:])
            return slice(start + shift, stop + shift)
        rest = torch.arange(start, stop, device="cpu")
        found = torch.full((stop - start,), shift, device="cpu")
        for dimension in reversed(range(len(whole_shape))):
            found += (rest % self.shape[dimension] + self.offset[dimension]) * math.prod(whole_shape[dimension + 1 :])
            rest //= self.shape[dimension]
        return found
