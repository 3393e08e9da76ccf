"""A step never waits for the device, and pinned memory is exact and given back."""

import weakref

import lightning as L
import pytest
import torch
from torch import nn

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.algorithm import memory
from tests.gpu.runs import fit
from tests.ranks import run
from tests.replica.models import assemble
from tests.rigs.device import ON_CUDA
from tests.training import Regressor, assert_identical

pytestmark = pytest.mark.system
# Just above a power of two, to which torch would round it up.
LARGE = 2**22 + 1


class Large(Regressor):
    def __init__(self):
        super().__init__(batchnorm=True)
        self.large = nn.Parameter(torch.ones(LARGE))
        self.register_buffer("table", torch.ones(100, 100))

    def loss(self, batch):
        return super().loss(batch) * self.large.mean()

    def transfer_batch_to_device(self, batch, device, _):
        return [part.to(device, non_blocking=True) for part in batch]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


class ForbidsWaits(L.Callback):
    """Makes torch raise if anything waits for the device, from the start of step 4 to that of step 7."""

    def on_train_batch_start(self, trainer, *_):
        if ON_CUDA:
            torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.global_step < 6 else "default")


def steps_without_waits():
    return fit(Large, {"sync_every": 20}, callbacks=[ForbidsWaits()], limit_val_batches=0, gradient_clip_val=None)


def test_no_step_between_two_syncs_waits_for_the_device():
    assert assemble(run(steps_without_waits, 2))["large"].max() < 1


def save_and_resume_offloaded(folder):
    pinned, unpin = [], memory._unpin

    def note_unpinned(address, pages, process):
        pinned.append(len(pages))
        unpin(address, pages, process)

    memory._unpin = note_unpinned
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=4, save_top_k=-1, filename="{step}")
    weights = fit(Large, {"offload": True}, callbacks=[saver])
    resumed = fit(Large, {"offload": True}, folder / "step=4.ckpt")
    held_by_torch = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) if ON_CUDA else 0
    return weights, resumed, pinned, held_by_torch, sum(each.alive for each in finalizers())


def finalizers():
    return [each for each in weakref.finalize._registry if each.peek() and each.peek()[1] is memory._unpin]


def test_pinned_memory_is_exact_and_ends_with_the_fit(tmp_path):
    weights, resumed, sizes, held_by_torch, still_pinned = zip(
        *run(save_and_resume_offloaded, 2, tmp_path), strict=True
    )
    assert_identical(assemble(weights), assemble(resumed))
    assert bool(sizes[0]) == ON_CUDA and all(size < 1.2 * 4 * LARGE for size in sizes[0])
    assert max(held_by_torch) < LARGE and still_pinned == (0, 0)
