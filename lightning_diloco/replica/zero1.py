"""ZeRO-1: each data rank of a replica keeps and steps one share of the inner optimizer's state."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_diloco.comm.buckets import check_cap
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.tensors import is_dtensor, local, parameters_of
from lightning_diloco.mistakes import checking_options
from lightning_diloco.patches import Patch
from lightning_diloco.replica.gradients import with_gradients
from lightning_diloco.replica.zero1_buckets import ShardPlan

_ELEMENT_WISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
# Splitting a tensor multiplies the fixed cost of its step, and below this many values that cost dominates.
_SMALL_TENSOR = 2**15


@checking_options
@dataclass(frozen=True, kw_only=True)
class ZeRO1:
    """Splits the inner optimizer's state over a replica's data ranks.

    Args:
        reduce_scatter_bucket_mb: The largest size of a bucket of gradients, counting all ranks' shares.
            With 0, each tensor is its own bucket.
        all_gather_bucket_mb: The same limit for a bucket of updated parameters.
    """

    reduce_scatter_bucket_mb: float = 4
    all_gather_bucket_mb: float = 4

    def __post_init__(self) -> None:
        for name, cap in vars(self).items():
            check_cap(name, cap)


class ShardedStep:
    """Makes `optimizer` step only this rank's share of each parameter.

    The optimizer remains the object that schedulers and callbacks know, and gains the attributes `owned_range` and
    `sharded_step`. Between steps, its groups list the whole parameters, and its state holds flat shares.
    `tied` parameters are split in the same way on every stage that has them.
    """

    def __init__(self, optimizer: Optimizer, options: ZeRO1, data: Context, tied: Collection[Tensor] = ()) -> None:
        check_element_wise(optimizer)
        self._optimizer = optimizer
        self._options = options
        self._data = data
        self._tied = set(tied)
        self._sizes: dict[Tensor, list[int]] = {}
        self._loads = [0] * data.size
        # An earlier `fit` may have patched the same optimizer already.
        earlier: ShardedStep | None = getattr(optimizer, "sharded_step", None)
        self._whole_step: Callable[..., Any] = earlier._whole_step if earlier else optimizer.step
        self._plan: _Plan | None = None
        # Callbacks that get the averaged gradients by parameter. Clipping needs these, and they exist only in the step.
        self.before_next_step: list[Callable[[dict[Tensor, Tensor]], None]] = []
        # Callbacks for when the parameters are whole again. The optimizer's own hooks see only this rank's shares.
        self.after_each_step: list[Callable[[], None]] = []

        @wraps(self._whole_step)
        def step(_: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            return self._step(closure, **kwargs)

        Patch.ZERO1_STEP.set(optimizer, MethodType(step, optimizer))
        vars(optimizer).update(owned_range=self.owned_range, sharded_step=self)
        self._adopt_parameters()

    def owned_range(self, parameter: Tensor) -> tuple[int, int]:
        """Return (start, stop) of this rank's share in the parameter's flattened local part."""
        if parameter not in self._sizes:
            self._adopt_parameters()
        sizes = self._sizes[parameter]
        start = sum(sizes[: self._data.rank])
        return start, start + sizes[self._data.rank]

    def _adopt_parameters(self) -> list[Tensor]:
        """Return the optimizer's parameters, after splitting any new ones over the ranks by their shapes alone."""
        parameters = parameters_of(self._optimizer)
        if list(map(id, parameters)) == list(map(id, self._sizes)):  # hashing tensors is slow
            return parameters
        count = self._data.size
        # Tensors this small can go to one rank whole, and the ranks' loads still differ by only about 3%.
        small = min(_SMALL_TENSOR, sum(parameter.numel() for parameter in parameters) // (32 * count))
        for parameter in (parameter for parameter in parameters if parameter not in self._sizes):
            owners = list(range(count))
            if parameter not in self._tied:
                owners.sort(key=self._loads.__getitem__)
                owners = owners[:1] if parameter.numel() <= small else owners
            self._sizes[parameter] = _split_evenly(local(parameter).numel(), owners, count)
            # Loads count whole tensors, so that tensor ranks with uneven shards make the same choices.
            for rank, size in enumerate(_split_evenly(parameter.numel(), owners, count)):
                self._loads[rank] += size
            self._cut_state(parameter)
        return parameters

    def _cut_state(self, parameter: Tensor) -> None:
        """Cut existing state down to this rank's share. Some optimizers, such as Adagrad, start with state."""
        start, stop = self.owned_range(parameter)
        state = self._optimizer.state.pop(parameter, {})
        for key, value in state.items():
            if key != "step" and isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = local(value).reshape(-1)[start:stop].clone()
        if state and stop > start:
            self._optimizer.state[parameter] = state

    def _step(self, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        used = with_gradients(self._adopt_parameters(), self._data)
        with torch.no_grad():
            plan = self._plan_for(used)
            plan.shares.average([_plain(parameter.grad) for parameter in used])
            while self.before_next_step:
                self.before_next_step.pop(0)({used[index]: mean for index, mean in plan.shares.means.items()})
            for part, copy in plan.strided:
                copy.copy_(part)
            with _swapped_parameters(self._optimizer, plan.own):
                self._whole_step(**kwargs)
            plan.shares.gather()
            for part, copy in plan.strided:
                part.copy_(copy)
        for callback in self.after_each_step:
            callback()
        return loss

    def _plan_for(self, used: list[Tensor]) -> "_Plan":
        # Moving or converting a model replaces its parameters' memory, so the key holds their addresses.
        # An old address can't be reused meanwhile, because the plan's views keep that memory allocated.
        key = [(id(parameter), _plain(parameter).data_ptr()) for parameter in used]
        if self._plan is None or self._plan.key != key:
            self._plan = None
            parts = [local(parameter) for parameter in used]
            dense = [part.contiguous() for part in parts]
            caps = self._options.reduce_scatter_bucket_mb, self._options.all_gather_bucket_mb
            sizes = [self._sizes[parameter] for parameter in used]
            shares = ShardPlan(self._data, [part.view(-1) for part in dense], sizes, *caps)
            strided = [(part, copy) for part, copy in zip(parts, dense, strict=True) if copy is not part]
            self._plan = _Plan(key, shares, {used[index]: share for index, share in shares.own.items()}, strided)
        for index, share in self._plan.shares.own.items():
            share.grad = self._plan.shares.means[index]
        return self._plan

    def release(self) -> None:
        """Free the plan and the buffers that are kept between steps."""
        self._plan = None


class _Plan(NamedTuple):
    key: list[tuple[int, int]]
    shares: ShardPlan
    # This rank's share of each parameter.
    own: dict[Tensor, Tensor]
    # Parameters without a flat view, such as channels-last ones, and the copies that stand in for them.
    strided: list[tuple[Tensor, Tensor]]


def _plain(tensor: Any) -> Tensor:
    """Like `local`, without the cost of detaching."""
    return local(tensor) if is_dtensor(tensor) else tensor


def _split_evenly(values: int, owners: Sequence[int], ranks: int) -> list[int]:
    """Split `values` evenly over the `owners`, and return each rank's count. The first owners take the remainder."""
    sizes = [0] * ranks
    for place, owner in enumerate(owners):
        sizes[owner] = values // len(owners) + (place < values % len(owners))
    return sizes


@contextmanager
def _swapped_parameters(optimizer: Optimizer, shares: dict[Tensor, Tensor]) -> Iterator[None]:
    """Replace the optimizer's parameters by their `shares` inside this block."""
    state = optimizer.state
    original_parameters = [group["params"] for group in optimizer.param_groups]
    by_id = {id(parameter): share for parameter, share in shares.items()}
    optimizer.state = defaultdict(dict, {by_id[id(key)]: entry for key, entry in state.items() if id(key) in by_id})
    for group in optimizer.param_groups:
        group["params"] = [by_id[key] for key in map(id, group["params"]) if key in by_id]
    try:
        yield
    finally:
        stepped = {id(share): entry for share, entry in optimizer.state.items()}
        state.update((key, stepped[id(share)]) for key, share in shares.items() if id(share) in stepped)
        optimizer.state = state
        for group, parameters in zip(optimizer.param_groups, original_parameters, strict=True):
            group["params"] = parameters


def check_element_wise(optimizer: Optimizer) -> None:
    """Raise unless the optimizer gives the same result on a matrix as on flat pieces of that matrix.

    This trial catches optimizers that a list of names would miss, such as LAMB and Shampoo.
    """
    if type(optimizer) in _ELEMENT_WISE:
        return
    try:
        for group in optimizer.param_groups:
            start = torch.linspace(-1, 2, 12, dtype=torch.float32, device="cpu")
            matrix = _try_steps(optimizer, group, [start.view(3, 4)])
            pieces = _try_steps(optimizer, group, start.split([5, 7]))
            if not torch.allclose(matrix, pieces, rtol=1e-4, atol=1e-6):
                raise ValueError("it gives another result on pieces than on the whole")
    except Exception as error:
        raise ValueError(
            f"ZeRO-1 steps flat pieces of tensors, so it needs an element-wise optimizer such as SGD or AdamW. "
            f"`{type(optimizer).__name__}` failed a trial on such pieces ({error}). Use it without `zero1`."
        ) from error


def _try_steps(optimizer: Optimizer, group: dict[str, Any], pieces: Sequence[Tensor]) -> Tensor:
    parameters = [torch.nn.Parameter(piece.clone()) for piece in pieces]
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in group.items() if key not in ("param_names", "fused", "capturable")}
    # A scheduler's warm-up may have set the learning rate to 0, at which every optimizer would pass.
    options |= {"params": parameters, "lr": 0.1}
    trial = type(optimizer)([options], **{key: options[key] for key in options.keys() - {"params"} if key in accepted})
    for step in range(3):
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.grad = (3 * piece + step).sin()
        trial.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters])
