"""Helpers around torch's DistributedDataParallel: checks its options, and covers parameters that it would miss."""

from collections.abc import Sequence
from inspect import signature

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_diloco.comm.context import Context
from lightning_diloco.patches import Patch


def ddp_option_names(*strategies: type) -> set[str]:
    """Return the options that these strategies and DDP accept.

    A replica of one rank builds no DDP wrapper, so nothing else would notice a typo.
    """
    return {name for cls in (*strategies, DistributedDataParallel) for name in signature(cls).parameters}


class DdpCoverage:
    """Tracks which parameters a DDP wrapper averages: only those that were trainable when it was built."""

    def __init__(self, wrapper: DistributedDataParallel, parameters: Sequence[Tensor], data: Context) -> None:
        self._wrapper = wrapper
        self._parameters = parameters
        self._data = data
        self._covered = [parameter.requires_grad for parameter in parameters]
        self._uncovered = [parameter for parameter in parameters if not parameter.requires_grad]
        if data.size > 2 and not wrapper.find_unused_parameters and not wrapper.static_graph:
            self._settle_buckets()

    @property
    def is_outdated(self) -> bool:
        return self._covered != [parameter.requires_grad for parameter in self._parameters]

    def average_uncovered(self) -> None:
        """Average the gradients that DDP misses because the training step itself has unfrozen their parameters."""
        if unfrozen := [parameter for parameter in self._uncovered if parameter.requires_grad]:
            self._data.all_reduce_gradients(nn.ParameterList(unfrozen)).wait()

    def release(self) -> None:
        """Remove the wrapper's hooks. Call this before another wrapper takes over the parameters."""
        self._wrapper._remove_autograd_hooks()

    def _settle_buckets(self) -> None:
        """Run a dummy backward pass, because DDP regroups its buckets after the first one.

        With three or more ranks, the grouping decides how sums are rounded.
        Without this pass, the first step of a resumed run would differ from that step in an unbroken run.
        """
        model = self._wrapper.module
        trainable = [p for p in self._parameters if p.requires_grad]
        gradients = [parameter.grad for parameter in trainable]
        # DDP expects these parameters to have sparse gradients.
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
