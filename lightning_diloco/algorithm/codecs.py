"""Codecs, which turn values into the bytes that are sent, and back.

A codec works on matrices with one row for each peer, and writes only into buffers that it is given.
`values` is (rows, width) in fp32 or fp64, and the width is divisible by the codec's `multiple`.
`wire` is (rows, size(width)) in bytes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_diloco.algorithm.arithmetic import greatest
from lightning_diloco.algorithm.memory import CACHE_BYTES


class Codec:
    """The codec that doesn't compress. It is also the base class of the others."""

    multiple = 1
    is_lossless = True
    wants_error_feedback = False

    def size(self, width: int, dtype: torch.dtype) -> int:
        """Return the number of bytes in an encoded row."""
        return width * dtype.itemsize

    def values_for(self, wire: Tensor, spare: Tensor) -> Tensor:
        """Return the tensor to hold the values of `wire`: `spare`, or a view of `wire` if no coding is needed."""
        return wire.view(spare.dtype)

    def encode(self, values: Tensor, wire: Tensor, error: Tensor | None = None) -> None:
        """Encode `values` into `wire`. This may overwrite `values`.

        With error feedback, `error` is added to the values first, and afterwards holds what was rounded away.
        """
        wire.view(values.dtype).copy_(values)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        """Decode `wire` into `values`. The result has the same bits on every machine."""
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
        self.bits = bits
        self.multiple = block
        self.largest = 2 ** (bits - 1) - 1

    def size(self, width: int, dtype: torch.dtype) -> int:
        return width * self.bits // 8 + width // self.multiple * dtype.itemsize

    def values_for(self, wire: Tensor, spare: Tensor) -> Tensor:
        return spare

    def encode(self, values: Tensor, wire: Tensor, error: Tensor | None = None) -> None:
        integers, scales, blocks = self._parts(wire, values)
        operands = (blocks, scales) if error is None else (blocks, scales, error.view_as(blocks))
        count = -(-2 * values.nbytes // CACHE_BYTES) if values.is_cpu else 1
        for tile in zip(*(operand.chunk(count, dim=1) for operand in operands), strict=True):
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
        """Choose `scales`, and overwrite `blocks` with their values in units of the scale, rounded to integers."""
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
