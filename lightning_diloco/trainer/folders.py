"""Which folders a Trainer's checkpoints go to, and which checkpoint a `ckpt_path` means."""

import os

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_diloco.checkpoint import search
from lightning_diloco.checkpoint.saver import Saver
from lightning_diloco.checkpoint.search import Candidate
from lightning_diloco.checkpoint.storage_waits import on_first_rank
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import run_or_raise
from lightning_diloco.replica.layout import Layout
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.urls import checked_url
from lightning_diloco.trainer import slurm
from lightning_diloco.trainer.checkpoint_callback import CheckpointMixin
from lightning_diloco.trainer.stock_callbacks import is_dry_run, of_kind


class Folders:
    def __init__(self, trainer: Trainer, layout: Layout, world: Context, saver: Saver) -> None:
        """Build it before the callbacks' `setup`, which would meet a bad bucket on one rank only. Collective."""
        self._trainer, self._layout, self._world, self._saver = trainer, layout, world, saver
        self._fitting = trainer.state.fn == TrainerFn.FITTING
        self._writes = self._fitting and not is_dry_run(trainer)
        root = run_or_raise(world, lambda: checked_url(trainer.default_root_dir))
        self._default = layout.own_folder(os.path.join(root, "checkpoints"))
        for callback in of_kind(self._trainer, CheckpointMixin):
            callback.dirpath = callback.dirpath or self._default
        # A folder that Lightning picks carries the logger's version, so the next run would not look there.
        self._chosen = [callback for callback in of_kind(self._trainer, ModelCheckpoint) if callback.dirpath]
        self._open(self._chosen)
        for callback in self._chosen:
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

    def for_last(self) -> Folder:
        """Where a pre-emption saves."""
        return self._folder(self._chosen[0]) if self._chosen else Folder(self._default, None, self._saver.policy)

    def resolve(self, path: str | None) -> Candidate | None:
        """The same answer on every rank, verified. None only if there is nothing to load."""
        callbacks = of_kind(self._trainer, ModelCheckpoint)
        self._open(callbacks)
        # Before the search, or a writer that is on its way out could commit after it.
        for callback in callbacks if self._writes else ():
            self._saver.claim(self._folder(callback))
        folders = list({folder.root: folder for folder in [*map(self._folder, callbacks), self.for_last()]}.values())
        world = self._world
        candidates = on_first_rank(world, lambda: self._candidates(path, folders), f"look for the checkpoint {path!r}")
        if not candidates and path == "last":
            places = ", ".join(folder.url() for folder in folders)
            if not self._fitting:
                raise FileNotFoundError(f'`ckpt_path="last"`, but there is no checkpoint in {places}.')
            rank_zero_info(f"DiLoCo: there is no checkpoint in {places} yet, so this is a new run.")
        return search.first_sound(candidates, world) if candidates else None

    def _candidates(self, path: str | None, folders: list[Folder]) -> list[Candidate]:
        if path == "last":
            return search.newest_first(folders)
        if self._fitting and slurm.was_requeued():
            # A requeued job goes on from its own saves, whatever it was first started from.
            saves = search.newest_first(folders)
            if any(save.manifest and save.manifest.slurm_job == slurm.job_id() for save in saves):
                return saves
        if path is None:
            return []
        folder, name = self._saver.following_link(path.rstrip("/") or path)
        folder = next((known for known in folders if known.root == folder.root), folder)
        candidates = search.starting_at(folder, name)
        if self._fitting or candidates[0].side is None:
            return candidates
        # Evaluation gets the weights that were asked for or an error, and an unsharded model's need no side folder.
        return candidates[:1] if candidates[0].manifest else [Candidate(folder, name)]
