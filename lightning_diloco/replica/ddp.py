"""What a replica needs of torch's DistributedDataParallel beyond averaging."""

from collections.abc import Iterable, Sequence
from inspect import signature

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_diloco.comm.context import Context
from lightning_diloco.patches import Patch


def unknown_options(given: Iterable[str], ddp_strategy: type) -> set[str]:
    """A replica of one rank builds no wrapper, which is what would otherwise notice a typo."""
    return set(given).difference(*(signature(taker).parameters for taker in (ddp_strategy, DistributedDataParallel)))


class DdpCoverage:
    """Which parameters a wrapper averages: only ever those that were trainable when it was built."""

    def __init__(self, wrapper: DistributedDataParallel, parameters: Sequence[Tensor], data: Context) -> None:
        self._wrapper, self._parameters, self._data = wrapper, parameters, data
        self._covered = [parameter.requires_grad for parameter in parameters]
        if data.size > 2 and not wrapper.find_unused_parameters and not wrapper.static_graph:
            self._settle_buckets()

    @property
    def is_outdated(self) -> bool:
        return self._covered != [parameter.requires_grad for parameter in self._parameters]

    def average_uncovered(self) -> None:
        """For those that the training step itself has unfrozen."""
        uncovered = (p for p, is_covered in zip(self._parameters, self._covered, strict=True) if not is_covered)
        if unfrozen := [parameter for parameter in uncovered if parameter.requires_grad]:
            self._data.all_reduce_gradients(nn.ParameterList(unfrozen)).wait()

    def release(self) -> None:
        """Call before another wrapper takes the parameters over."""
        self._wrapper._remove_autograd_hooks()

    def _settle_buckets(self) -> None:
        """DDP regroups its buckets after its first backward pass, so a dummy one goes first.

        From three ranks on, the grouping decides how sums are rounded. A resumed run's first step would differ.
        """
        model, trainable = self._wrapper.module, [p for p in self._parameters if p.requires_grad]
        gradients = [parameter.grad for parameter in trainable]
        # DDP expects sparse gradients of these.
        sparse = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}

        def touch(parameter: Tensor) -> Tensor:
            if parameter in sparse:
                return nn.functional.embedding(parameter.new_zeros(1).long(), parameter, sparse=True).sum()
            return parameter.sum().real

        model.zero_grad()
        with Patch.MODULE_FORWARD.replace(model, lambda _: sum(map(touch, trainable)) * 0):
            self._wrapper(None).backward()
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.grad = gradient
