"""Cuts a batch into microbatches, and joins their outputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


@dataclass(frozen=True)
class Batch:
    """The arguments of `pipeline_step`. Each field may be a tensor or any nesting of tuples, lists and dicts."""

    inputs: Any
    target: Any
    keywords: dict[str, Any]

    @property
    def size(self) -> int:
        sizes = [len(leaf) for leaf in tree_leaves(self.inputs) if isinstance(leaf, Tensor) and leaf.dim()]
        if not sizes or not sizes[0]:
            raise ValueError(
                "The inputs of `pipeline_step` must hold a tensor with at least one sample in dimension 0."
            )
        return sizes[0]

    def describe(self) -> str:
        """Describe everything in the batch that can affect the shapes of the tensors between stages."""
        leaves = tree_leaves((self.inputs, self.keywords))
        shown = [
            f"{tuple(leaf.shape)} {leaf.dtype}" if isinstance(leaf, Tensor) else leaf
            for leaf in leaves
            if isinstance(leaf, Tensor | int | None)
        ]
        return ", ".join(map(str, [*shown, *self.keywords]))

    def cut(self, count: int) -> list[list["Batch"]]:
        """Cut the batch into at most `count` microbatches, whose sizes differ by at most one.

        They are returned in one or two lists, one list for each size.
        A tensor whose length is not the batch size, such as a causal mask, goes whole into every microbatch.
        """
        size = self.size
        targets = [tuple(leaf.shape) for leaf in tree_leaves(self.target) if isinstance(leaf, Tensor)]
        if targets and not any(shape[:1] == (size,) for shape in targets):
            raise ValueError(
                f"The target of `pipeline_step` must have the batch's {size} samples in dimension 0, but its shape is "
                f"{', '.join(map(str, targets))}. Flatten it in `loss_fn` instead."
            )
        leaves = tree_leaves((self.inputs, self.target, self.keywords))
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves) and torch.is_grad_enabled():
            raise ValueError(
                "`pipeline_step` got a tensor that requires a gradient, which only the stages' parameters can. "
                "Move its computation into a stage, or detach the tensor."
            )
        count = min(count, size)
        by_size: dict[int, list[Batch]] = {}
        stop = 0
        for index in range(count):
            start = stop
            stop = start + size // count + (index < size % count)
            by_size.setdefault(stop - start, []).append(self._rows(slice(start, stop), size))
        return list(by_size.values())

    def copy(self) -> "Batch":
        return Batch(*tree_map_only(Tensor, Tensor.clone, (self.inputs, self.target, self.keywords)))

    def _rows(self, rows: slice, size: int) -> "Batch":
        def take(tensor: Tensor) -> Tensor:
            return tensor[rows] if tensor.shape[:1] == (size,) else tensor

        return Batch(*tree_map_only(Tensor, take, (self.inputs, self.target, self.keywords)))


def join_outputs(outputs: list[Any], device: torch.device) -> Any:
    """Concatenate the microbatches' tensors. Scalars are stacked."""

    def join(*leaves: Any) -> Any:
        return torch.cat(torch.atleast_1d(leaves)).to(device) if isinstance(leaves[0], Tensor) else leaves[0]

    return tree_map(join, *outputs)
