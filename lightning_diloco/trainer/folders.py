"""Decides which folders a Trainer's checkpoints go to, and which checkpoint a `ckpt_path` refers to."""

import os

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_diloco.checkpoint import search
from lightning_diloco.checkpoint.saver import Saver
from lightning_diloco.checkpoint.search import Candidate
from lightning_diloco.checkpoint.storage_waits import on_first_rank
from lightning_diloco.checkpoint.verification import first_usable
from lightning_diloco.comm.context import RankSet
from lightning_diloco.comm.groups import run_or_raise
from lightning_diloco.replica.layout import Layout
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.urls import checked_url
from lightning_diloco.trainer import slurm
from lightning_diloco.trainer.checkpoint_callback import CheckpointMixin
from lightning_diloco.trainer.stock_callbacks import callbacks_of_type, is_dry_run


class Folders:
    def __init__(self, trainer: Trainer, layout: Layout, world: RankSet, saver: Saver) -> None:
        """Check and open the checkpoint folders. Every rank must call this.

        Call it before the callbacks' `setup`, where a bad bucket would raise an error on one rank only.
        """
        self._trainer = trainer
        self._layout = layout
        self._world = world
        self._saver = saver
        self._fitting = trainer.state.fn == TrainerFn.FITTING
        self._writes = self._fitting and not is_dry_run(trainer)
        root = run_or_raise(world, lambda: checked_url(trainer.default_root_dir))
        self._default_url = layout.own_folder(os.path.join(root, "checkpoints"))
        for callback in callbacks_of_type(self._trainer, CheckpointMixin):
            callback.dirpath = callback.dirpath or self._default_url
        # Leave out the callbacks whose folder Lightning picks.
        # Such a path contains the logger's version, so the next run would not look there.
        self._callbacks_with_folder = [
            callback for callback in callbacks_of_type(self._trainer, ModelCheckpoint) if callback.dirpath
        ]
        self._open(self._callbacks_with_folder)
        # All experiments in a working directory share the default folder, so saves there name theirs.
        is_default = all(getattr(callback, "has_default_folder", False) for callback in self._callbacks_with_folder)
        self.experiment = _experiment_of(trainer) if is_default and world.rank == 0 else None
        for callback in self._callbacks_with_folder:
            if self._fitting and not isinstance(callback, CheckpointMixin) and not self._folder(callback).is_local:
                rank_zero_warn(
                    f"A stock ModelCheckpoint points at the remote folder {callback.dirpath}. Lightning itself can't "
                    'find "last" there, and every upload stalls training. Use DiLoCoCheckpoint instead.'
                )

    def _folder(self, callback: ModelCheckpoint) -> Folder:
        return Folder(str(callback.dirpath), getattr(callback, "storage_options", None), self._saver.policy)

    def _open(self, callbacks: list[ModelCheckpoint]) -> None:
        for callback in callbacks:
            callback.dirpath = self._layout.own_folder(checked_url(self._world.broadcast_object(str(callback.dirpath))))
            if self._writes:
                target = self._saver.open(self._folder(callback))
                if isinstance(callback, CheckpointMixin) and not target.is_shared:
                    raise ValueError(
                        f"The ranks don't all see the same files in {callback.dirpath}, and each must write its own "
                        "part of a checkpoint there. Give DiLoCoCheckpoint a shared folder or an s3:// URL."
                    )

    def preemption_folder(self) -> Folder:
        """Return the folder that last.ckpt is saved to on a pre-emption."""
        return (
            self._folder(self._callbacks_with_folder[0])
            if self._callbacks_with_folder
            else Folder(self._default_url, None, self._saver.policy)
        )

    def _all_folders(self) -> list[Folder]:
        callbacks = callbacks_of_type(self._trainer, ModelCheckpoint)
        return list(
            {folder.root: folder for folder in [*map(self._folder, callbacks), self.preemption_folder()]}.values()
        )

    def is_own(self, folder: Folder) -> bool:
        """Return whether this job saves to `folder`. A checkpoint from elsewhere begins a run of its own."""
        return any(folder.root == own.root for own in self._all_folders())

    def resolve(self, path: str | None) -> Candidate | None:
        """Find and verify the checkpoint that `path` refers to, or return None if there is nothing to load.

        Every rank gets the same answer.
        """
        callbacks = callbacks_of_type(self._trainer, ModelCheckpoint)
        self._open(callbacks)
        # Claim the folders first. Otherwise a job that is still exiting could commit a newer save after the search.
        if self._writes:
            for callback in callbacks:
                self._saver.claim(self._folder(callback))
        folders = self._all_folders()
        world = self._world
        candidates = on_first_rank(world, lambda: self._candidates(path, folders), f"look for the checkpoint {path!r}")
        if not candidates and path == "last":
            places = ", ".join(folder.url() for folder in folders)
            if not self._fitting:
                raise FileNotFoundError(f'`ckpt_path="last"`, but there is no checkpoint in {places}.')
            # A site's log says whether it has begun the run or joined it.
            if not self._layout.site:
                rank_zero_info(f"DiLoCo: there is no checkpoint in {places} yet, so this is a new run.")
        return first_usable(candidates, world, self._fitting) if candidates else None

    def _candidates(self, path: str | None, folders: list[Folder]) -> list[Candidate]:
        is_requeued = self._fitting and slurm.was_requeued()
        saves = search.newest_first(folders) if path == "last" or is_requeued else []
        # A requeued job resumes from its own saves, whichever `ckpt_path` it was first started with.
        own = (
            save.run for save in saves if is_requeued and save.manifest and save.manifest.slurm_job == slurm.job_id()
        )
        run = next(own, self._saver.lineage.run)
        if known := [save for save in saves if save.run == run]:
            return known
        if path == "last":
            return search.of_one_run(self._of_this_experiment(saves))
        if path is None:
            return []
        folder, name = self._saver.resolve_link(path.rstrip("/") or path)
        return search.starting_at(next((known for known in folders if known.root == folder.root), folder), name)

    def _of_this_experiment(self, saves: list[Candidate]) -> list[Candidate]:
        labels = {save.run: save.manifest.experiment for save in reversed(saves) if save.manifest}
        own = [save for save in saves if self.experiment is None or labels.get(save.run) in (None, self.experiment)]
        if saves and not own:
            rank_zero_warn(
                f"{saves[0].url} is not resumed, because its run logged to {labels[saves[0].run]!r}, and this one logs "
                f"to {self.experiment!r}. To continue that run, give its path as `ckpt_path`."
            )
        return own


def _experiment_of(trainer: Trainer) -> str:
    """Return where the first logger's versions lie, relative to the Trainer's root folder."""
    if (logger := trainer.logger) is None:
        return ""
    folder = os.path.join(logger.save_dir or trainer.default_root_dir, str(logger.name))
    return os.path.relpath(folder, trainer.default_root_dir)
