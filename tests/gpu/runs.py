"""Fits on the chosen device, and their comparison with the reference, which runs on the CPU."""

import os
from datetime import timedelta

import lightning as L
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from tests.replica.models import FAST, Tiny, parts_of
from tests.rigs.device import DEVICE, devices_of
from tests.training import make_trainer

STEPS = 8
STREAMING = {"fragments": 2, "overlap_steps": 1}
# The default rule. The helpers' own warm-up would ask for the paper's.
SPECTRAL = {"sync_every": 3, "momentum_warmup_steps": None}


class TinyForGloo(Tiny):
    """Its tensor parallelism needs only all-reduces: a DTensor's all-gather over Gloo crashes on CUDA."""

    def tensor_plan(self):
        return {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}


class OnDevice(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        assert {parameter.device.type for parameter in module.parameters()} == {DEVICE}


def trainer_on_device(strategy, nodes=1, callbacks=(), **options):
    """Over Gloo, unless `strategy` says otherwise, because NCCL refuses ranks that share a GPU."""
    if torch.distributed.is_initialized():  # the end of a run removes the variable
        os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
    per_node = int(os.environ["WORLD_SIZE"]) // nodes
    first = int(os.environ["RANK"]) // per_node * per_node
    placed = {"parallel_devices": devices_of(range(first, first + per_node)), "process_group_backend": "gloo"}
    defaults = {"max_steps": STEPS, "val_check_interval": 3, "check_val_every_n_epoch": None, "gradient_clip_val": 0.5}
    return make_trainer(
        FAST | placed | {"timeout": timedelta(seconds=100)} | strategy,
        **{"accelerator": DEVICE, "devices": "auto", "num_nodes": nodes} | defaults | options,
        callbacks=[OnDevice(), *callbacks],
    )


def fit(build, strategy, ckpt_path=None, **options):
    trainer_on_device(strategy, **options).fit(model := build(), ckpt_path=ckpt_path)
    return parts_of(model)


def assert_moved_like(weights, expected, start, share):
    """For runs that round differently: the parameters end within `share` of the way that the reference went."""

    def distance(other):
        names = dict(start.named_parameters())
        return torch.cat([(other[name].float() - expected[name].float()).flatten() for name in names]).norm()

    found = distance(weights) / distance(start.state_dict())
    print(f"off by {found:.2g} of the way")
    assert found < share
