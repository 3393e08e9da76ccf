"""Restores a Trainer's position in its loops and its data from a checkpoint."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar

from lightning_diloco import random_state
from lightning_diloco.checkpoint.sources import CheckpointSource
from lightning_diloco.names import NameMatcher
from lightning_diloco.replica.replica import Replica
from lightning_diloco.trainer.compat import trainer_state
from lightning_diloco.trainer.resume.data import DataPosition, is_stateful, warn_of_repeats
from lightning_diloco.trainer.resume.reloads import Reloads
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type
from lightning_diloco.weights.buffers import Buffers


class Resumption:
    def __init__(self, trainer: Trainer, replica: Replica, source: CheckpointSource) -> None:
        self._trainer = trainer
        self._replica = replica
        self.source = source
        self._continues_epoch = False
        self.has_restored_loops = False
        # The hook in which the save was made, and its owners that were still to be called.
        self._hook, self._waiting = source.progress.get("waiting", ("", []))

    def restore_loops(self) -> str | None:
        """Correct the counters that Lightning has just restored.

        Return the phase in which the save was made if an epoch is under way, and None otherwise.
        """
        progress = self.source.progress
        trainer_state.known_metrics(self._trainer).update(progress.get("metrics", {}))
        owes_epoch_end = self._hook == "on_train_epoch_end" and bool(self._waiting) and self._trainer.is_last_batch
        self._continues_epoch = trainer_state.repair_restored_counters(self._trainer, owes_epoch_end)
        self.has_restored_loops = True
        if "batches" in progress:
            trainer_state.set_batches(self._trainer, *progress["batches"])
        return progress.get("phase", "done") if self._continues_epoch else None

    def restore_loaders(self, reloads: Reloads) -> None:
        progress = self.source.progress
        reloads.restore(progress.get("reloads", {}), with_random_state="random" in progress)

    def unfinished_hook(self) -> tuple[str, list[str]] | None:
        """Return the epoch hook that Lightning is about to repeat, if any, and the owners that have not run it yet."""
        is_starting = self._hook == "on_train_epoch_start" and not self._continues_epoch
        is_ending = self._hook == "on_train_epoch_end" and self._continues_epoch and self._trainer.is_last_batch
        return (self._hook, self._waiting) if is_starting or is_ending else None

    def restore_rank(self, data: DataPosition, buffers: Buffers) -> None:
        """Restore the data position, buffers, gradients and random state. Call it just before the first batch."""
        trainer = self._trainer
        source = self.source
        if self._continues_epoch:
            # Lightning skips `on_train_epoch_start` in an epoch that is under way, but these two callbacks need it.
            for callback in callbacks_of_type(trainer, ProgressBar, GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self._restore_data(data)
        source.warn_of_not_restored(self._replica.groups.world)
        stored = NameMatcher(dict(self._replica.model.named_buffers())).rename_keys(source.progress.get("buffers", {}))
        buffers.write_local(stored)
        source.load_gradients(self._replica)
        if "random" in source.progress:
            random_state.restore(source.progress["random"], self._replica.device)

    def _restore_data(self, data: DataPosition) -> None:
        trainer = self._trainer
        progress = self.source.progress
        has_begun = self._continues_epoch and trainer_state.batches_this_epoch(trainer) > 0
        within_epoch = has_begun and not trainer.is_last_batch
        position = progress["data"] if "data" in progress else self._estimate_position(within_epoch)
        if within_epoch and not position:
            warn_of_repeats("a loader that `training_step` reads through `dataloader_iter`")
        data.continue_from(position, within_epoch)
        if not within_epoch and self._reloads_in(trainer.current_epoch + has_begun):
            data.drop_position()

    def _reloads_in(self, epoch: int) -> bool:
        period = self._trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if built := self.source.progress.get("reloads", {}).get("train"):
            return 0 < period <= epoch - built["epoch"]
        return period > 0 and epoch % period == 0

    def _estimate_position(self, within_epoch: bool) -> list[dict[str, Any]]:
        """Estimate the data position from the batch counters, for a checkpoint that has no position for this rank."""
        trainer = self._trainer
        replica = self._replica
        batches = trainer_state.batches_this_epoch(self._trainer)
        if within_epoch:
            # Lightning's sampler uses the same order for any number of shards.
            # So scaling the batch count by the change in shards leaves about the same samples to train on.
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
