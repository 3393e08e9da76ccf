"""The outer step. All merges use this formula and differ only in its constants. Every kind of sync calls it.

`d` is the mean over M replicas of `G - x`, and `t` is a matrix's trust, which the brake keeps between 0 and 1.

    D = t * (mean_weight * d + flat_weight * M ** replica_power * flatten(d)) + (1 - t) * safe_weight * d
    u = t * momentum * u + D
    G = G - lr * (D + t * momentum * u)

A tensor that is not a matrix has `D = safe_weight * d`, and full momentum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

import torch
from torch import Tensor

from lightning_diloco.algorithm import brake
from lightning_diloco.algorithm.arithmetic import OptimizerState, copy_zeros
from lightning_diloco.algorithm.custom_optimizer import TorchOuterOptimizer
from lightning_diloco.algorithm.flattening import flatten
from lightning_diloco.algorithm.memory import Scratch, allocate, fresh_scratch

# A block of a tall matrix has at least this many values, and at least this many times more rows than columns.
_BLOCK_VALUES, _BLOCK_ASPECT = 2**20, 4

# For each matrix in a flat tensor: its range, and the state of its brake.
Matrices = Sequence[tuple[slice, Tensor | None]]


class Ending(Enum):
    """What a fragment's last sync does in place of the usual step, under a rule that has an ending."""

    NONE = auto()
    # The run ends between two syncs, so its last sync takes the plain mean.
    PLAIN_MEAN = auto()
    # The run ends with a sync that was not known to be the last. An extra sync undoes that sync's momentum term.
    UNDO_MOMENTUM = auto()


@dataclass(frozen=True, kw_only=True)
class Rule:
    lr: float
    momentum: float
    # The momentum rises from 0 over this many inner steps.
    warmup_steps: int = 0
    # The number of Newton-Schulz steps. With 0, no tensor counts as a matrix.
    flattening_steps: int = 0
    mean_weight: float = 0.0
    flat_weight: float = 1.0
    replica_power: float = 0.0
    safe_weight: float = 1.0
    # Without a brake, the trust is always 1.
    has_brake: bool = False
    # Whether a weight that no replica has moved stays as it is, and loses its momentum.
    keeps_unmoved: bool = False
    # The number of syncs in each of the first rounds.
    opening: tuple[int, ...] = ()
    has_ending: bool = False
    shortest_side: int = 1
    splits_tall_matrices: bool = False
    # A custom outer optimizer, which replaces `lr` and the momentum.
    optimizer: TorchOuterOptimizer | None = None
    # Whether `update` must give the same bits on all machines. It then avoids the fused multiply-add, which some lack.
    is_portable: bool = False

    def merge(
        self, mean: Tensor, replicas: float, brake_state: Tensor | None, scratch: Scratch = fresh_scratch
    ) -> Tensor | None:
        """Overwrite a matrix's `d` with `D`, and return the brake's new state. Machines may round `D` differently."""
        smallest, largest = mean.aminmax()
        scale = torch.maximum(largest, -smallest).clamp(min=torch.finfo(mean.dtype).tiny)
        with torch.autocast(mean.device.type, enabled=False):
            brake_state = brake.advance(brake_state, mean) if self.has_brake else None
            flat = flatten(mean.div_(scale), self.flattening_steps, scratch)
        if self.keeps_unmoved:
            copy_zeros(mean, flat)
        trust = self._trust(brake_state, mean)
        mean.mul_(scale * (trust * self.mean_weight + (1 - trust) * self.safe_weight))
        mean.addcmul_(flat, scale * trust * self.flat_weight * replicas**self.replica_power)
        return brake_state

    def _step(self, merged: Tensor, velocity: Tensor, momentum: Tensor | float, ending: Ending) -> None:
        """Overwrite `D` with what is to be subtracted from `G`, and update `u`."""
        if ending is Ending.NONE:
            self._add_scaled(merged, momentum, velocity, out=velocity)
            if self.keeps_unmoved:
                copy_zeros(merged, velocity)
            self._add_scaled(merged, momentum, velocity, out=merged).mul_(self.lr)
            return
        if ending is Ending.UNDO_MOMENTUM:
            self._add_scaled(merged, -self.lr * momentum, velocity, out=merged)
        velocity.zero_()

    def update(
        self,
        values: Tensor,
        weights: Tensor,
        state: OptimizerState,
        step: int,
        ending: Ending = Ending.NONE,
        matrices: Matrices = (),
    ) -> None:
        """Overwrite the flat `values` with what is to be subtracted from `weights`.

        For matrices, `values` holds the output of `merge`, and `matrices` gives each matrix's range and brake state.
        For other tensors, `values` holds `d`. It also holds `d` in a run's ending, which skips `merge`.
        """
        if self.optimizer is not None:
            self.optimizer.update(values, weights, state)
            return
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = allocate(len(values), values.dtype, values.device, pin=False).zero_()
        momentum = self.momentum * (min(1, step / self.warmup_steps) if self.warmup_steps else 1)
        if not matrices and ending is Ending.NONE and self.safe_weight != 1:
            values.mul_(self.safe_weight)
        for part, brake_state in matrices or [(slice(None), None)]:
            trusted_momentum = self._trust(brake_state, values) * momentum
            self._step(values[part], state["momentum_buffer"][part], trusted_momentum, ending)

    def _trust(self, brake_state: Tensor | None, like: Tensor) -> Tensor | float:
        return brake_state[0].to(like.device) if self.has_brake and brake_state is not None else 1.0

    def row_blocks(self, shape: Sequence[int]) -> list[range]:
        """Return the row ranges of a tensor that `merge` treats as matrices. A tensor that is not a matrix has none.

        A convolution kernel has one row for each index of its first dimension.
        A very tall matrix is split into blocks, so that the replicas share the work and none needs memory for it all.
        """
        if not self.flattening_steps or len(shape) < 2:
            return []
        rows, columns = shape[0], math.prod(shape[1:])
        if min(rows, columns) < self.shortest_side:
            return []
        fewest_rows = max(_BLOCK_VALUES // columns, _BLOCK_ASPECT * columns)
        count = max(1, rows // fewest_rows) if self.splits_tall_matrices else 1
        return [range(start, stop) for start, stop in pairwise(rows * index // count for index in range(count + 1))]

    @property
    def family(self) -> str:
        """The name of the optimizer's class. Optimizers of one family can take over each other's state."""
        return self.optimizer.family if self.optimizer else "SGD"

    def _add_scaled(self, base: Tensor, factor: Tensor | float, other: Tensor, out: Tensor) -> Tensor:
        if self.is_portable:
            return torch.add(base, other * factor, out=out)
        if isinstance(factor, Tensor):
            return torch.addcmul(base, other, factor, out=out)
        return torch.add(base, other, alpha=factor, out=out)


RULES = {
    # Under Adam each replica divides by its own gradient noise, so their mean moves up to sqrt(M) times less than DDP.
    # Flattening boosts the directions in which the replicas have not converged yet, but not the sharp directions.
    "spectral": Rule(
        lr=1.0,
        momentum=0.6,
        flattening_steps=3,
        mean_weight=0.2,
        flat_weight=0.9,
        replica_power=0.4,
        safe_weight=0.7,
        has_brake=True,
        keeps_unmoved=True,
        opening=(8, 4, 2, 2),
        has_ending=True,
        shortest_side=2,
        splits_tall_matrices=True,
    ),
    # DiLoCo, arXiv 2311.08105.
    "mean": Rule(lr=0.7, momentum=0.9, warmup_steps=1000),
    # IsoLoCo, arXiv 2607.03011.
    "isotropic": Rule(lr=2.0, momentum=0.8, warmup_steps=300, flattening_steps=5, safe_weight=0.35, has_brake=True),
}
