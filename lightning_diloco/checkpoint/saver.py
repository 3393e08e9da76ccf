"""Takes a snapshot of a run, uploads it and waits for its commit."""

import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import fsspec

from lightning_diloco.checkpoint.catalog import KEY, SIDES, UNREADABLE, VERSION, Catalog, SaveManifest
from lightning_diloco.checkpoint.claim import WriterClaim
from lightning_diloco.checkpoint.cleanup import CleanUp
from lightning_diloco.checkpoint.lineage import Lineage
from lightning_diloco.checkpoint.pretrained import describe_pretrained
from lightning_diloco.checkpoint.rank_snapshot import SaveContents, take_snapshot
from lightning_diloco.checkpoint.search import Candidate
from lightning_diloco.checkpoint.storage_waits import gather_from_storage, on_first_rank
from lightning_diloco.checkpoint.stored_weights import is_hyperparameter_key
from lightning_diloco.checkpoint.upload import StagedPart, Staging, Upload
from lightning_diloco.comm.context import RankSet
from lightning_diloco.comm.groups import gather_or_raise, run_or_raise
from lightning_diloco.comm.nested import copy_with
from lightning_diloco.comm.tensors import reshard
from lightning_diloco.comm.world import warn_on_first_rank
from lightning_diloco.engine.meetings import Flag
from lightning_diloco.patches import do_nothing
from lightning_diloco.replica.replica import Replica
from lightning_diloco.storage import pickles
from lightning_diloco.storage.folder import Folder, split_url
from lightning_diloco.storage.retries import RetryPolicy
from lightning_diloco.tasks import LongWait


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


class Saver:
    """Writes a run's checkpoints, with at most one save in flight.

    `open`, `claim`, `save`, `remove` and `wait` are collective.
    """

    def __init__(self, world: RankSet, timeout: timedelta, lineage: Lineage) -> None:
        self._world = world
        self.policy = RetryPolicy(timeout.total_seconds(), retries_until_timeout=True)
        self.lineage = lineage
        self._clean_up = CleanUp(lineage, self.policy.timeout_seconds)
        self._folders: dict[str, SaveFolder] = {}
        # The claims by folder. Only rank 0 acquires its claims.
        self._claims: dict[str, WriterClaim] = {}
        self._lost_claims: dict[str, WriterClaim] = {}
        self._staging = Staging()
        self._request: SaveRequest | None = None
        self._in_flight: tuple[Upload, SaveFolder, SaveRequest] | None = None
        # The file and the save that this run resumed from. The file is never removed.
        self._resumed_url: str | None = None
        self._resumed: SaveManifest | None = None
        # The time from the start of the latest save to its commit.
        self.seconds = 0.0

    def note_resumed(self, found: Candidate, is_same_run: bool = True) -> None:
        self._resumed_url = found.url
        self._resumed = found.manifest
        if found.side:
            self.lineage.resume(found.side, found.ancestors, is_same_run)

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
            self._folders[folder.root] = SaveFolder(Catalog(folder), all(seen))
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

    def own_last_file(self, folder: Folder) -> str:
        """Return the URL of last.ckpt, or of last-v1.ckpt and so on where other runs have taken that name.

        The folder stays claimed, so that two runs that are pre-empted together can't choose the same name.
        """

        def choose() -> str:
            pointers = Catalog(folder).pointers()
            names = (f"last-v{number}.ckpt" if number else "last.ckpt" for number in count())
            own = {name for name, side in pointers.items() if side and side != UNREADABLE and self.lineage.owns(side)}
            taken = {name for name in pointers.keys() - own if folder.url(name) != self._resumed_url}
            return folder.url(next(name for name in names if name not in taken))

        self.wait()
        self.open(folder)
        self.claim(folder, is_brief=True)
        return on_first_rank(self._world, choose, f"list {folder.url()}")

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
            needs_side_folder = contents.is_sharded or (resumable and target.is_shared)
            if replica is None or not needs_side_folder:
                self._save_single_file(contents, folder, name, claim)
                return
            manifest = SaveManifest(
                side=on_first_rank(world, partial(self._new_side, target, claim), f"list {folder.url()}"),
                step=contents.step,
                round=contents.loop.round if contents.loop else 0,
                resumable=resumable,
                topology=asdict(replica.groups.topology),
                settings=contents.settings.summary(),
                names=[self.folder(url)[1] for url in saves],
                slurm_job=contents.slurm_job,
                experiment=contents.experiment,
                ancestors=self.lineage.ancestors,
                figures=dict(contents.figures),
            )

            def after_commit() -> None:
                self.seconds = time.monotonic() - started
                # Until training has begun, the resume still reads its side folder.
                keep = self._resumed.side if self._resumed and self._resumed.step == manifest.step else None
                self._clean_up.run(folder, claim, self._removable(request.removals), manifest, keep)

            before_commit = partial(self._clean_up.before_replacing, folder, manifest.names)
            part = self._stage(contents, replica, manifest)
            self._in_flight = Upload(target.catalog, part, claim, before_commit, after_commit), target, request
            if not request.in_background:
                self.wait()
                self._staging = Staging()

    def _new_side(self, target: SaveFolder, claim: WriterClaim) -> str:
        claim.check()
        return self.lineage.new_side(target.catalog.sides(), claim.token)

    def _stage(self, contents: SaveContents, replica: Replica, manifest: SaveManifest) -> StagedPart:
        """Copy this rank's part of the save to host memory.

        The user's code runs first, because it may fail on one rank alone and the snapshot runs collectives.
        """
        rank = self._world.rank
        reshard(replica.model)
        progress = run_or_raise(self._world, lambda: contents.progress() if contents.is_resumable else {})
        snapshot = take_snapshot(contents, replica, progress)

        def copy() -> StagedPart:
            pieces = [(piece, self._staging.copy(tensor)) for piece, tensor in snapshot.slices]
            main = None if rank else self._staged_checkpoint(contents.checkpoint(progress))
            self._staging.finish()
            blob = pickles.dumps(snapshot.values)
            if main is not None:
                main[KEY] = self._entry(contents) | {"side": f"{SIDES}/{manifest.side}"}
                _warn_of_unsafe_types(blob)
            return StagedPart(manifest, rank, pieces, blob, main)

        return run_or_raise(self._world, copy)

    def _staged_checkpoint(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        # Hyperparameters don't change, and may hold whole modules.
        changing = {key: value for key, value in checkpoint.items() if not is_hyperparameter_key(key)}
        return checkpoint | copy_with(changing, self._staging.copy)

    def _entry(self, contents: SaveContents) -> dict[str, Any]:
        """Return this package's entry in a .ckpt, which is what a resume from the file alone knows of the run."""
        entry: dict[str, Any] = {"version": VERSION, "run": self.lineage.run, "settings": contents.settings.summary()}
        if replica := contents.replica:
            entry["data_shards"] = replica.groups.topology.data_shard(0)[1]
            with replica.whole_model():
                entry |= {"pretrained": found} if (found := describe_pretrained(replica.model)) else {}
        return entry

    def _save_single_file(self, contents: SaveContents, folder: Folder, name: str, claim: WriterClaim) -> None:
        """Write one file with the first rank's state, and no side folder."""
        if contents.is_resumable:
            warn_on_first_rank(
                f"The ranks don't all see {folder.url()}, so checkpoints there lack the outer momentum and each "
                "rank's state, and a run can't be resumed exactly. Save to a shared file system or to S3."
            )

        def write() -> None:
            claim.check()
            self._clean_up.before_replacing(folder, [name])
            folder.write(name, pickles.dumps(contents.checkpoint() | {KEY: self._entry(contents)}))
            self._clean_up.run(folder, claim, ())

        on_first_rank(self._world, write, f"write {folder.url(name)}")
        _forget_listings(folder)

    def remove(self, url: str) -> None:
        self.wait()
        url = self._world.broadcast_object(url)
        folder = self.folder(url)[0]
        self.open(folder)
        with self._writing(folder) as claim:
            on_first_rank(
                self._world, lambda: self._clean_up.run(folder, claim, self._removable([url])), f"remove {url}"
            )
        _forget_listings(folder)

    def _removable(self, urls: list[str]) -> list[tuple[Folder, str]]:
        return [(folder, name) for folder, name in map(self.folder, urls) if folder.url(name) != self._resumed_url]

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
            self._staging = Staging()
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


def _warn_of_unsafe_types(blob: memoryview) -> None:
    """Warn at the first save, so that the user doesn't find out at the first resume."""
    if refused := pickles.refused_types(blob):
        warn_on_first_rank(
            f"Checkpoints hold {refused}, which resuming won't load, because that could run code. Store plain values "
            "instead, or admit the classes with `torch.serialization.add_safe_globals`."
        )


def _lies_in(folder: Folder, root: str) -> bool:
    return f"{folder.root}/".startswith(f"{root}/")


def _forget_listings(folder: Folder) -> None:
    """Clear the cached listings of the file system that Lightning and users get, so that they see the new files."""
    if not folder.is_local:
        fsspec.core.url_to_fs(folder.url(), **(folder.storage_options or {}))[0].invalidate_cache()
