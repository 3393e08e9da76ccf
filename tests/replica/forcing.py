"""Makes torch and Lightning take, on a CPU, the branches that they keep for CUDA."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.loops import _TrainingEpochLoop
from torch import nn
from torch.distributed.tensor import _random as dtensor_random

from lightning_diloco import DiLoCoStrategy


def root_device_is(name):
    return mock.patch.object(DiLoCoStrategy, "root_device", torch.device(name))


class RegistersHooks(DiLoCoStrategy):
    def _register_ddp_hooks(self):
        with root_device_is("cuda"):
            super()._register_ddp_hooks()


class CpuSyncBatchNorm(nn.SyncBatchNorm):
    """torch's own in a group of one rank. In a larger one it fails, for want of a CPU kernel."""

    def forward(self, inputs):
        with mock.patch.object(torch._C, "_get_privateuse1_backend_name", lambda: "cpu"):
            return super().forward(inputs)


class _Gpu(str):
    type = "cuda"


@contextmanager
def dtensor_rng_tracking():
    """The tracker is built and synchronised as on a GPU. Only its offsets, which need Philox, are left out."""
    generator = {"get_rng_state": torch.get_rng_state, "set_rng_state": torch.set_rng_state}
    tracker = {"_rng_tracker": None, "_resolve_device": lambda device_mesh: _Gpu("cpu")}
    with (
        mock.patch.multiple(torch.cpu, create=True, **generator),
        mock.patch.multiple(dtensor_random, _get_device_handle=lambda _: torch.cpu, **tracker),
        mock.patch.object(dtensor_random.OffsetBasedRNGTracker, "distribute_region_enabled", False),
    ):
        yield


def observed(scenario, *args, **kwargs):
    """The scenario's result, or its ValueError as text, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = scenario(*args, **kwargs)
        except ValueError as error:
            result = str(error)
    return result, [str(warning.message) for warning in caught]


@contextmanager
def steps_that_use_the_world():
    """Yields a list that gets each batch in which a collective ran on the default group, but for an epoch's last."""

    def count():
        return dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()

    def advance(loop, fetcher, stock=_TrainingEpochLoop.advance):
        before = count()
        stock(loop, fetcher)
        if count() > before and not loop.trainer.is_last_batch:
            found.append(loop.total_batch_idx)

    found = []
    with mock.patch.object(_TrainingEpochLoop, "advance", advance):
        yield found
