"""Takes a Trainer to where a checkpoint left it, in its loops and in its data."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar

from lightning_diloco.checkpoint import random_state
from lightning_diloco.checkpoint.sources import CheckpointSource
from lightning_diloco.names import NameMatcher
from lightning_diloco.replica.replica import Replica
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.resume.data import DataPosition, is_stateful, warn_of_repeats
from lightning_diloco.trainer.stock_callbacks import of_kind
from lightning_diloco.weights.buffers import Buffers


class Resumption:
    def __init__(self, trainer: Trainer, replica: Replica, source: CheckpointSource) -> None:
        self._trainer, self._replica, self.source = trainer, replica, source
        self._continues_epoch = self.has_restored_loops = False
        # The hook in which the save was made, and those of its owners that were still to be called.
        self._hook, self._waiting = source.progress.get("waiting", ("", []))

    def restore_loops(self) -> str | None:
        """Call when Lightning has restored its counters. If an epoch is under way, returns the save's phase in it."""
        progress = self.source.progress
        trainer_state.known_metrics(self._trainer).update(progress.get("metrics", {}))
        owes_epoch_end = self._hook == "on_train_epoch_end" and bool(self._waiting) and self._trainer.is_last_batch
        self._continues_epoch, self.has_restored_loops = (
            trainer_state.settle_counters(self._trainer, owes_epoch_end),
            True,
        )
        if "batches" in progress:
            trainer_state.set_batches(self._trainer, *progress["batches"])
        return progress.get("phase", "done") if self._continues_epoch else None

    def unfinished_hook(self) -> tuple[str, list[str]] | None:
        """An epoch's hook that is about to be called again, and the owners for which it would be the first time."""
        is_starting = self._hook == "on_train_epoch_start" and not self._continues_epoch
        is_ending = self._hook == "on_train_epoch_end" and self._continues_epoch and self._trainer.is_last_batch
        return (self._hook, self._waiting) if is_starting or is_ending else None

    def restore_rank(self, data: DataPosition, buffers: Buffers) -> None:
        """The last things to restore before the first batch."""
        trainer, source = self._trainer, self.source
        # Lightning fires no `on_train_epoch_start` in an epoch that is under way, and these two depend on it.
        for callback in of_kind(trainer, ProgressBar, GradientAccumulationScheduler) if self._continues_epoch else ():
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
        data.continue_from(self._data_position())
        source.warn_of_losses(self._replica.groups.world)
        stored = NameMatcher(dict(self._replica.model.named_buffers())).rename_keys(source.progress.get("buffers", {}))
        buffers.write_local(stored)
        source.load_gradients(self._replica)
        if "random" in source.progress:
            random_state.restore(source.progress["random"], self._replica.device)

    def _data_position(self) -> list[dict[str, Any]]:
        trainer, progress = self._trainer, self.source.progress
        has_begun = self._continues_epoch and trainer_state.batches_this_epoch(trainer) > 0
        within_epoch = has_begun and not trainer.is_last_batch
        position = progress["data"] if "data" in progress else self._estimate_position(within_epoch)
        if within_epoch and not position:
            warn_of_repeats("a loader that `training_step` reads through `dataloader_iter`")
        period = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        gets_new_loaders = period and not within_epoch and (trainer.current_epoch + has_begun) % period == 0
        return [] if gets_new_loaders else position

    def _estimate_position(self, within_epoch: bool) -> list[dict[str, Any]]:
        """From the counters, for a checkpoint that has none for this rank."""
        trainer, replica, batches = self._trainer, self._replica, trainer_state.batches_this_epoch(self._trainer)
        if within_epoch:
            # Lightning's sampler deals the same order to any number of shards, so about the same samples are left.
            shards = replica.groups.topology.data_shard(0)[1]
            batches = batches * self.source.progress.get("data_shards", shards) // shards
            batches = int(min(batches, trainer.num_training_batches))
            batches -= batches % trainer.accumulate_grad_batches
            trainer_state.set_batches_this_epoch(trainer, batches)
        states = iter(self.source.loader_states if replica.count * replica.groups.data.size == 1 else ())
        return [
            {"yielded": batches, "loader": next(states, None) if is_stateful(loader) else None}
            for loader in trainer_state.train_loaders(trainer)
        ]
