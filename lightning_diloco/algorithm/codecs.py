"""How values become bytes on the wire.

Codecs work on matrices with one row for each peer: `values` is (rows, width) in fp32 or fp64, with a width that
`multiple` divides, and `wire` is (rows, size(width)) bytes. They write only into buffers that they are given.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_diloco.algorithm.arithmetic import greatest
from lightning_diloco.algorithm.memory import CACHE_BYTES


class Codec:
    """No compression, and the base of the other codecs."""

    multiple = 1
    is_lossless = True
    wants_error_feedback = False

    def size(self, width: int, dtype: torch.dtype) -> int:
        """Bytes in a row."""
        return width * dtype.itemsize

    def values_for(self, wire: Tensor, spare: Tensor) -> Tensor:
        """Where to keep the values of `wire`: in `spare`, or in `wire` itself, which makes coding free."""
        return wire.view(spare.dtype)

    def encode(self, values: Tensor, wire: Tensor, error: Tensor | None = None) -> None:
        """Write `values` to `wire`, using them up. `error` is added first, and then holds what was rounded away."""
        wire.view(values.dtype).copy_(values)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        """Gives the same bits on every machine."""
        values.copy_(wire.view(values.dtype))


class BFloat16(Codec):
    is_lossless = False

    def size(self, width: int, dtype: torch.dtype) -> int:
        return 2 * width

    def values_for(self, wire: Tensor, spare: Tensor) -> Tensor:
        return spare

    def encode(self, values: Tensor, wire: Tensor, error: Tensor | None = None) -> None:
        wire.view(torch.bfloat16).copy_(values)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        values.copy_(wire.view(torch.bfloat16))


class BlockQuantizer(Codec):
    """Signed integers of 8 or 4 bits, with one scale for each block. A row holds the integers, then the scales."""

    is_lossless = False
    wants_error_feedback = True

    def __init__(self, bits: int, block: int) -> None:
        self.bits, self.multiple, self.largest = bits, block, 2 ** (bits - 1) - 1

    def size(self, width: int, dtype: torch.dtype) -> int:
        return width * self.bits // 8 + width // self.multiple * dtype.itemsize

    def values_for(self, wire: Tensor, spare: Tensor) -> Tensor:
        return spare

    def encode(self, values: Tensor, wire: Tensor, error: Tensor | None = None) -> None:
        integers, scales, blocks = self._parts(wire, values)
        wholes = (blocks, scales) if error is None else (blocks, scales, error.view_as(blocks))
        count = -(-2 * values.nbytes // CACHE_BYTES) if values.is_cpu else 1
        for tile in zip(*(whole.chunk(count, dim=1) for whole in wholes), strict=True):
            self._round(*tile)
        if self.bits == 4:
            # low + 16 * high fits a signed byte, and float arithmetic is vectorised where bit shifts are not.
            low, high = values.chunk(2, dim=1)
            values = low.add_(high, alpha=16)
        integers.copy_(values)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        integers, scales, blocks = self._parts(wire, values)
        if self.bits == 4:
            low, high = values.chunk(2, dim=1)
            torch.mul(low.copy_(integers), 1 / 16, out=high).round_()
            low.sub_(high, alpha=16)
        else:
            values.copy_(integers)
        blocks.mul_(scales)

    def _round(self, blocks: Tensor, scales: Tensor, error: Tensor | None = None) -> None:
        """Choose `scales`, and replace `blocks` by whole multiples of them."""
        exact = blocks if error is None else error.add_(blocks)
        limits = torch.finfo(blocks.dtype)
        magnitudes = exact.abs() if error is None else torch.abs(exact, out=blocks)
        # Slightly under the true scale, so that the largest float doesn't decode to infinity.
        peaks = greatest(magnitudes, dim=-1).mul_((1 - 4 * limits.eps) / self.largest)
        torch.clamp(peaks, min=limits.tiny, out=scales)
        torch.div(exact, scales, out=blocks).round_()
        if error is not None:
            exact.addcmul_(blocks, scales, value=-1)
        if self.bits == 4:  # a NaN stays in its block's scale, and must not reach the other block that shares the byte
            blocks.nan_to_num_(0)

    def _parts(self, wire: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        split = values.shape[1] * self.bits // 8
        scales = wire[:, split:].view(values.dtype).unsqueeze(-1)
        return wire[:, :split].view(torch.int8), scales, values.unflatten(1, (-1, self.multiple))


CODECS: dict[str | None, Callable[[], Codec]] = {
    None: Codec,
    "bf16": BFloat16,
    "int8": partial(BlockQuantizer, bits=8, block=256),
    "int4": partial(BlockQuantizer, bits=4, block=128),
}
