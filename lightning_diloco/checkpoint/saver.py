"""Takes a snapshot of a run, uploads it and waits for its commit."""

import os
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import fsspec
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_diloco.checkpoint.catalog import KEY, SIDES, VERSION, Catalog, SaveManifest
from lightning_diloco.checkpoint.claim import WriterClaim
from lightning_diloco.checkpoint.rank_snapshot import RankSnapshot, SaveContents, take_snapshot
from lightning_diloco.checkpoint.storage_waits import gather_from_storage, on_first_rank
from lightning_diloco.checkpoint.stored_weights import is_hyperparameter_key
from lightning_diloco.checkpoint.upload import StagedPart, Staging, Upload
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.groups import gather_or_raise, run_or_raise
from lightning_diloco.comm.tensors import reshard
from lightning_diloco.comm.world import warn_on_first_rank
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.patches import do_nothing
from lightning_diloco.replica.replica import Replica
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder, split_url
from lightning_diloco.storage.retries import RetryPolicy
from lightning_diloco.tasks import LongWait

# Clean-up delays the next save and a pre-empted job's exit, so in an outage it gives up after this long.
_CLEAN_UP_SECONDS = 30.0


@dataclass(frozen=True)
class SaveRequest:
    """The files in one folder that get the same snapshot, and the files to remove after they are committed."""

    saves: list[str]
    removals: list[str] = field(default_factory=list)
    in_background: bool = False
    on_commit: Callable[[], None] = do_nothing


class SaveFolder(NamedTuple):
    """A folder that this run saves to."""

    catalog: Catalog
    # Whether all ranks see the same files there.
    is_shared: bool
    # The same folder, with the short timeout of clean-up.
    for_clean_up: Catalog


class Saver:
    """Writes a run's checkpoints, with at most one save in flight.

    `open`, `claim`, `save`, `remove` and `wait` are collective.
    """

    def __init__(self, world: Context, timeout: timedelta) -> None:
        self._world = world
        self.policy = RetryPolicy(timeout.total_seconds(), retries_until_timeout=True)
        # By folder: the resumable save that was last committed there.
        self._latest: dict[str, SaveManifest] = {}
        self._folders: dict[str, SaveFolder] = {}
        # The claims by folder. Only rank 0 acquires its claims.
        self._claims: dict[str, WriterClaim] = {}
        self._lost_claims: dict[str, WriterClaim] = {}
        # Files that clean-up has yet to remove.
        self._obsolete: list[str] = []
        self._staging = Staging()
        self._request: SaveRequest | None = None
        self._in_flight: tuple[Upload, SaveFolder, SaveRequest] | None = None
        # The file and the save that this run resumed from. Neither is ever removed.
        self._resumed_url: str | None = None
        self._resumed: SaveManifest | None = None
        # The time from the start of the latest save to its commit.
        self.seconds = 0.0

    def note_resumed(self, url: str, manifest: SaveManifest | None) -> None:
        self._resumed_url = url
        self._resumed = manifest

    def open(self, folder: Folder) -> SaveFolder:
        """Return the `SaveFolder` for `folder`.

        On first use, check that every rank can write, list, read and delete there.
        """
        if folder.root not in self._folders:
            world = self._world
            purpose = f"try out {folder.url()}"
            token = world.broadcast_object(uuid.uuid4().hex[:8])
            first_probe, own_probe = (f".rank{rank}.{token}.probe" for rank in (0, world.rank))
            try:
                gather_from_storage(world, lambda: folder.write(own_probe, b"probe"), purpose)
                seen = gather_from_storage(
                    world, lambda: folder.read(own_probe) and first_probe in folder.entries(), purpose
                )
                gather_from_storage(world, lambda: folder.remove(own_probe), purpose)
            except OSError as error:
                raise type(error)(
                    f"Checkpoints can't be kept in {folder.url()}. Check that the bucket or folder exists, and the "
                    f"endpoint, credentials and permissions. {error}"
                ) from error
            with_short_timeout = folder.with_policy(RetryPolicy(min(_CLEAN_UP_SECONDS, self.policy.timeout_seconds)))
            self._folders[folder.root] = SaveFolder(Catalog(folder), all(seen), Catalog(with_short_timeout))
        return self._folders[folder.root]

    def claim(self, folder: Folder, is_brief: bool = False) -> WriterClaim:
        """Become the folder's only writer until `finish_and_release`, or raise."""
        if folder.root not in self._claims:
            claim = self._lost_claims.get(folder.root) or WriterClaim(folder, is_brief)
            try:
                on_first_rank(self._world, claim.acquire, f"claim {folder.url()}")
            except BaseException:
                claim.release()
                raise
            self._claims[folder.root] = claim
        return self._claims[folder.root]

    @contextmanager
    def _writing(self, folder: Folder, in_background: bool = False) -> Iterator[WriterClaim]:
        """Yield the claim that covers `folder`.

        If the run has no claim yet, a blocking write claims the folder only for this block, so jobs can take turns.
        """
        # A callback's `filename` may name subfolders.
        above = [claim for root, claim in self._claims.items() if in_background and _lies_in(folder, root)]
        is_brief = folder.root not in self._claims and not in_background
        claim = above[0] if above else self.claim(folder, is_brief)
        try:
            yield claim
        finally:
            if is_brief:
                self._claims.pop(folder.root).release()

    def folder(self, url: str, storage_options: dict[str, Any] | None = None) -> tuple[Folder, str]:
        """Like `split_url`, but by default use the storage options that this folder or a parent was opened with."""
        folder, name = split_url(url)
        above = [opened.catalog.folder for root, opened in self._folders.items() if _lies_in(folder, root)]
        known = next((parent.storage_options for parent in above if parent.storage_options), None)
        return Folder(folder.root, storage_options or known, self.policy), name

    def resolve_link(self, url: str) -> tuple[Folder, str]:
        """Like `folder`, but resolve a symbolic link, because a save's side folder lies beside the link's target."""
        folder, name = self.folder(url)
        is_link = folder.is_local and os.path.islink(folder.url(name))
        return self.folder(os.path.realpath(folder.url(name))) if is_link else (folder, name)

    @contextmanager
    def with_request(self, request: SaveRequest) -> Iterator[None]:
        """Make a call to `trainer.save_checkpoint` inside this block carry out `request`."""
        self._request = request
        try:
            yield
        finally:
            self._request = None

    def save(self, contents: SaveContents, url: str, storage_options: dict[str, Any] | None) -> None:
        world = self._world
        request = self._request or SaveRequest([url])
        started = time.monotonic()
        self.wait()
        # Use rank 0's file names, because a metric that isn't synced gives each rank a different name.
        saves, removals = world.broadcast_object((request.saves, request.removals))
        request = replace(request, saves=saves, removals=removals)
        folder, name = self.folder(saves[0], storage_options)
        target = self.open(folder)
        replica = contents.replica
        resumable = contents.is_resumable
        if contents.is_sharded and not target.is_shared:
            raise ValueError(
                f"A sharded model must be saved where all ranks see the same files, unlike {folder.url()}."
            )
        with self._writing(folder, request.in_background) as claim:
            self._obsolete = [url for url in self._obsolete if url not in saves]
            needs_side_folder = contents.is_sharded or (resumable and target.is_shared)
            if replica is None or not needs_side_folder:
                self._save_single_file(contents, folder, name, claim)
                return
            step = contents.step
            latest = self._latest.get(folder.root, self._resumed)
            previous = None
            if latest is not None:
                previous = latest.previous if latest.step == step else latest.side
            manifest = SaveManifest(
                side=on_first_rank(world, partial(self._new_side, target, claim), f"list {folder.url()}"),
                step=step,
                round=contents.loop.round if contents.loop else 0,
                resumable=resumable,
                topology=asdict(replica.groups.topology),
                settings=contents.settings.summary(),
                names=[self.folder(url)[1] for url in saves],
                previous=previous,
                slurm_job=contents.slurm_job,
            )

            def after_commit() -> None:
                self.seconds = time.monotonic() - started
                self._clean_up(target, claim, manifest, request.removals)

            snapshot = self._snapshot(contents, replica)
            part = run_or_raise(world, partial(self._stage, snapshot, contents.main, manifest, contents.is_sharded))
            self._in_flight = Upload(target.catalog, part, claim.check, after_commit), target, request
            if not request.in_background:
                self.wait()
                self._staging = Staging()

    def _new_side(self, target: SaveFolder, claim: WriterClaim) -> str:
        claim.check()
        return target.catalog.new_side()

    def _snapshot(self, contents: SaveContents, replica: Replica) -> RankSnapshot:
        """Take this rank's snapshot.

        The user's code runs first, because it may fail on one rank alone and the snapshot runs collectives.
        """
        reshard(replica.model)
        progress = run_or_raise(self._world, lambda: contents.progress() if contents.is_resumable else {})
        return take_snapshot(contents, replica, progress)

    def _stage(
        self, snapshot: RankSnapshot, checkpoint: dict[str, Any], manifest: SaveManifest, is_sharded: bool
    ) -> StagedPart:
        rank = self._world.rank
        values = snapshot.values
        pieces = [(piece, self._staging.copy(tensor)) for piece, tensor in snapshot.slices]
        main = self._main(checkpoint, manifest, is_sharded) if rank == 0 else None
        self._staging.finish()
        blob = pickles.dumps(values)
        if main is not None:
            hyperparameters = {key: value for key, value in main.items() if is_hyperparameter_key(key)}
            manifest = replace(manifest, unsafe_hyperparameters=pickles.refused_types(pickles.dumps(hyperparameters)))
            # Warn at the first save, so that the user doesn't find out at the first resume.
            if refused := pickles.refused_types(blob):
                warn_on_first_rank(
                    f"Checkpoints hold {refused}, which resuming won't load, because that could run code. Store "
                    "plain values instead, or admit the classes with `torch.serialization.add_safe_globals`."
                )
        return StagedPart(manifest, rank, pieces, blob, main)

    def _main(self, checkpoint: dict[str, Any], manifest: SaveManifest, is_sharded: bool) -> dict[str, Any]:
        main = {key: value for key, value in checkpoint.items() if not (is_sharded and key == "state_dict")}
        main = apply_to_collection(main, Tensor, self._staging.copy, allow_frozen=True)
        if "state_dict" in main and hasattr(checkpoint["state_dict"], "_metadata"):
            main["state_dict"]._metadata = checkpoint["state_dict"]._metadata
        return main | {KEY: {"version": VERSION, "side": f"{SIDES}/{manifest.side}"}}

    def _save_single_file(self, contents: SaveContents, folder: Folder, name: str, claim: WriterClaim) -> None:
        """Write one file with the first rank's state, and no side folder."""
        if contents.is_resumable:
            warn_on_first_rank(
                f"The ranks don't all see {folder.url()}, so checkpoints there lack the outer momentum and each "
                "rank's state, and a run can't be resumed exactly. Save to a shared file system or to S3."
            )
        checkpoint = contents.main
        is_split = contents.replica and (contents.replica.splits_optimizer or contents.replica.is_sharded)
        if contents.optimizer_states is not None and not is_split:
            checkpoint = checkpoint | {"optimizer_states": contents.optimizer_states}

        def write() -> None:
            claim.check()
            folder.write(name, pickles.dumps(checkpoint))

        on_first_rank(self._world, write, f"write {folder.url(name)}")
        _forget_listings(folder)

    def remove(self, url: str) -> None:
        self.wait()
        url = self._world.broadcast_object(url)
        folder = self.folder(url)[0]
        target = self.open(folder)
        latest = self._latest.get(folder.root)
        with self._writing(folder) as claim:
            on_first_rank(self._world, lambda: self._clean_up(target, claim, latest, [url]), f"remove {url}")
        _forget_listings(folder)

    def _clean_up(self, target: SaveFolder, claim: WriterClaim, latest: SaveManifest | None, urls: list[str]) -> None:
        """Remove `urls` and old side folders. A failure is only a warning, because the save itself is safe."""
        catalog = target.for_clean_up
        self._obsolete += urls
        try:
            claim.check(catalog.folder.policy)
            while self._obsolete:
                folder, name = self.folder(self._obsolete[0])
                if folder.url(name) != self._resumed_url:
                    folder.with_policy(catalog.folder.policy).remove(name)
                del self._obsolete[0]
            if latest is not None:
                catalog.clear_before(latest, keep=[latest.previous, self._resumed.side if self._resumed else None])
        except (OSError, ValueError) as error:
            # Move the first file to the back, so that a file that can never be removed doesn't block the others.
            self._obsolete = self._obsolete[1:] + self._obsolete[:1]
            warnings.warn(
                f"Old checkpoints in {catalog.folder.url()} were not cleared away. The next save tries again. {error}",
                stacklevel=1,
            )

    def flags(self) -> Flag:
        if self._in_flight is None:
            return Flag.NONE
        task = self._in_flight[0].task
        if not task.done():
            return Flag.UPLOADING
        return Flag.UPLOAD_FAILED if task.exception() else Flag.NONE

    def wait(self, unless_stalled: bool = False) -> bool:
        """Wait until the save in flight is committed, and return True. If it failed on any rank, raise on all ranks.

        With `unless_stalled`, return False once any rank's upload has made no progress for half a minute.
        """
        if self._in_flight is None:
            return True
        upload, target, request = self._in_flight
        long_wait = LongWait()
        try:
            while True:
                ranks = gather_or_raise(self._world, upload.status)
                if all(rank.has_ended for rank in ranks):
                    break
                if unless_stalled and any(rank.is_stalled for rank in ranks):
                    return False
                if all(rank.is_written for rank in ranks):
                    upload.expect_parts()
                if self._world.rank == 0:
                    long_wait.report_if_due(f"for {request.saves[0]} to be saved.")
        except (OSError, KeyboardInterrupt) as error:
            self._in_flight = None
            upload.task.abandon()
            if isinstance(error, KeyboardInterrupt):
                raise
            raise type(error)(f"Saving {request.saves[0]} failed. Earlier checkpoints are intact. {error}") from error
        except Exception:
            self._finish_alone()
            raise
        self._in_flight = None
        if upload.manifest.resumable:
            self._latest[target.catalog.folder.root] = upload.manifest
        _forget_listings(target.catalog.folder)
        request.on_commit()
        return True

    def finish_and_release(self) -> None:
        """Finish the save in flight if possible, and release all claims. Call this when an entry point ends.

        It doesn't communicate with other ranks, because they may be gone.
        """
        claims, self._claims = self._claims, {}
        try:
            self._finish_alone()
        finally:
            self._lost_claims |= {root: claim for root, claim in claims.items() if claim.is_lost}
            for claim in claims.values():
                claim.release()

    def _finish_alone(self) -> None:
        """Wait for the save in flight without the other ranks, and warn if it fails."""
        if self._in_flight is not None:
            upload = self._in_flight[0]
            self._in_flight = None
            if error := upload.finish_alone(is_urgent=sys.exc_info()[0] is KeyboardInterrupt):
                warn_on_first_rank(f"The save in flight failed too: {error}")


def _lies_in(folder: Folder, root: str) -> bool:
    return f"{folder.root}/".startswith(f"{root}/")


def _forget_listings(folder: Folder) -> None:
    """Clear the cached listings of the file system that Lightning and users get, so that they see the new files."""
    if not folder.is_local:
        fsspec.core.url_to_fs(folder.url(), **(folder.storage_options or {}))[0].invalidate_cache()
