"""The ways to train on two hosts that are compared. All run the same model and batches under Lightning's Trainer."""

import time
from contextlib import ExitStack
from typing import Any

import lightning as L
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.utils.data import DataLoader, DistributedSampler

from examples.text import TextData
from examples.transformer import Transformer
from lightning_diloco import DiLoCoStrategy
from lightning_diloco.algorithm.settings import TUNABLE

SYNC_EVERY, OVERLAP_STEPS = 30, 3
INT4_STREAMING: dict[str, Any] = {"compression": "int4", "fragments": 4, "overlap_steps": OVERLAP_STEPS}
# The options of the methods that are this package. The first two have the outer rule that torchft gets.
OURS: dict[str, dict[str, Any]] = {
    "diloco": {"sync_every": SYNC_EVERY, "merge": "mean"},
    "diloco-int4-streaming": {"sync_every": SYNC_EVERY, "merge": "mean", **INT4_STREAMING},
    "diloco-auto": {"tune": True},
}
METHODS = ("ddp", "post-local-sgd", "torchft", "torchft-streaming", *OURS)
NO_SYNC, AUTO = "no-sync", "diloco-auto"


class PostLocalSGD(L.Callback):
    """torch's averager, called directly: Lightning turns post-local SGD on only for CUDA."""

    def __init__(self) -> None:
        self._averager = PeriodicModelAverager(period=SYNC_EVERY, warmup_steps=SYNC_EVERY - 1)

    def on_train_batch_end(self, trainer: L.Trainer, model: L.LightningModule, *_: Any) -> None:
        self._averager.average_parameters(model.parameters())


class Torchft(L.Callback):
    def __init__(self, address: str, streaming: bool) -> None:
        self._address, self._streaming, self._stack = address, streaming, ExitStack()

    def on_train_start(self, trainer: L.Trainer, model: Transformer) -> None:
        from benchmarks.peers import torchft_diloco

        # torchft's fragments are whole modules, and their count must divide `sync_every`.
        fragments = [nn.ModuleList([model.embedding, model.head]), *model.blocks] if self._streaming else [model]
        overlap = OVERLAP_STEPS if self._streaming else 0
        self._stack.enter_context(torchft_diloco(fragments, trainer.optimizers[0], self._address, SYNC_EVERY, overlap))

    def on_train_end(self, *_: Any) -> None:
        self._stack.close()


class Recorder(L.Callback):
    """Notes the step, the seconds since training began and the loss, after each validation."""

    def on_train_start(self, *_: Any) -> None:
        self.validations: list[dict[str, float]] = []
        self._started = time.perf_counter()

    def on_validation_end(self, trainer: L.Trainer, *_: Any) -> None:
        loss, seconds = trainer.callback_metrics["perplexity"].log().item(), time.perf_counter() - self._started
        self.validations.append({"step": trainer.global_step, "seconds": seconds, "loss": loss})


def options_of(trainer: L.Trainer) -> dict[str, Any]:
    """Those that this package runs with, after any tuning."""
    loop = getattr(trainer.strategy, "loop", None)
    return {name: getattr(loop.settings, name) for name in TUNABLE} if loop else {}


def warmup_steps(trainer: L.Trainer) -> int:
    """After so many steps the opening, or else the first round, is over, and no exchange is in flight."""
    schedule = trainer.strategy.loop.schedule
    return max(1, len(schedule.opening)) * schedule.sync_every + schedule.overlap_steps


def stop_after_this_step(trainer: L.Trainer) -> None:
    """`should_stop` would run on until the next sync."""
    trainer.fit_loop.epoch_loop.max_steps = trainer.global_step + 1


def fit(
    method: str,
    callbacks: list[L.Callback],
    *,
    seed: int = 0,
    address: str = "127.0.0.1",
    model_options: dict[str, Any] | None = None,
    data_options: dict[str, Any] | None = None,
    ours: dict[str, dict[str, Any]] = OURS,
    **trainer_options: Any,
) -> None:
    """Train as one rank of a process group whose ranks each stand for a node."""
    L.seed_everything(seed, verbose=False)
    model, data = Transformer(**model_options or {}), TextData(**data_options or {})
    data.setup("fit")
    if method == "ddp" or method in ours:
        strategy = DiLoCoStrategy(**ours[method]) if method in ours else "ddp"
        trainer_options |= {"strategy": strategy, "num_nodes": dist.get_world_size()}
    elif method == "post-local-sgd":
        callbacks = [PostLocalSGD(), *callbacks]
    elif method != NO_SYNC:
        callbacks = [Torchft(address, streaming=method == "torchft-streaming"), *callbacks]
    trainer = L.Trainer(
        accelerator="cpu",
        devices=1,
        gradient_clip_val=1.0,
        callbacks=callbacks,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        # Lightning would shard the data only for the methods that are strategies.
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"enable_checkpointing": False} | trainer_options,
    )
    training, held_out = data.training_set, data.validation_set
    trainer.fit(
        model,
        DataLoader(training, data.batch_size, sampler=DistributedSampler(training, seed=seed), drop_last=True),
        DataLoader(held_out, 32, sampler=DistributedSampler(held_out, shuffle=False)),
    )
