"""Takes a snapshot of a run and sees it committed."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import fsspec
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_diloco.checkpoint import pickles
from lightning_diloco.checkpoint.catalog import KEY, SIDES, VERSION, Catalog, Manifest
from lightning_diloco.checkpoint.storage import Folder, split_url
from lightning_diloco.checkpoint.upload import Staging, Upload
from lightning_diloco.checkpoint.weights import is_hyperparameter_key
from lightning_diloco.comm.groups import together
from lightning_diloco.comm.placement import reshard
from lightning_diloco.outer.header import Flag
from lightning_diloco.trainer import slurm
from lightning_diloco.trainer.internals import do_nothing
from lightning_diloco.trainer.outer_strategy import OuterStrategy
from lightning_diloco.trainer.snapshot import Part, take_part

# After an error, how long the committing rank still waits for the parts of ranks that may be dead.
_GRACE_SECONDS = 10


@dataclass
class Request:
    """Files of one folder that get the same snapshot, and files to remove once they are committed."""

    saves: list[str]
    removals: list[str] = field(default_factory=list)
    in_background: bool = False
    on_commit: Callable[[], None] = do_nothing


@dataclass
class Place:
    """A folder that this run saves to."""

    catalog: Catalog
    is_shared: bool
    # The save that was last committed here or resumed from.
    latest: Manifest | None = None


class Saver:
    """One save is in flight at a time. Every method but `flags` and `abandon` is collective."""

    def __init__(self, strategy: OuterStrategy) -> None:
        self._strategy = strategy
        self._places: dict[str, Place] = {}
        self._staging = Staging()
        self._request: Request | None = None
        self._in_flight: tuple[Upload, Place, Request] | None = None
        # The file and the save that this run resumed from. Neither is ever removed.
        self.resumed_url: str | None = None
        self.resumed: Manifest | None = None
        # From the start of the latest save to its commit.
        self.seconds = 0.0

    def place(self, folder: Folder) -> Place:
        """On first use, checks that every rank can write, list, read and delete there."""
        if folder.root not in self._places:
            world = self._strategy.groups.world
            token = world.broadcast_object(uuid.uuid4().hex[:8])
            first, own = (f".rank{rank}.{token}.probe" for rank in (0, world.rank))
            try:
                together(world, lambda: folder.write(own, b"probe"))
                seen = together(world, lambda: folder.read(own) and first in folder.entries())
                together(world, lambda: folder.remove(own))
            except OSError as error:
                raise type(error)(
                    f"Checkpoints can't be kept in {folder.url()}. Check that the bucket or folder exists, and the "
                    f"endpoint, credentials and permissions. {error}"
                ) from error
            self._places[folder.root] = Place(Catalog(folder), all(seen))
        return self._places[folder.root]

    def folder(self, url: str, storage_options: dict[str, Any] | None = None) -> tuple[Folder, str]:
        """Like `split_url`, but remembers the storage options that a folder above was opened with."""
        folder, name = split_url(url, storage_options)
        above = [
            place.catalog.folder for root, place in self._places.items() if f"{folder.root}/".startswith(f"{root}/")
        ]
        folder.storage_options = storage_options or next((f.storage_options for f in above if f.storage_options), None)
        return folder, name

    @contextmanager
    def serving(self, request: Request) -> Iterator[None]:
        """Make the `trainer.save_checkpoint` inside carry out `request`."""
        self._request = request
        try:
            yield
        finally:
            self._request = None

    def save(
        self,
        checkpoint: dict[str, Any],
        url: str,
        storage_options: dict[str, Any] | None,
        progress: Callable[[], dict[str, Any]],
    ) -> None:
        strategy, request, started = self._strategy, self._request or Request([url]), time.monotonic()
        world = strategy.groups.world
        self.wait()
        # A metric that isn't synced gives each rank another file name.
        request.saves, request.removals = world.broadcast_object((request.saves, request.removals))
        folder, name = self.folder(request.saves[0], storage_options)
        place = self.place(folder)
        resumable = "optimizer_states" in checkpoint and strategy.engine is not None
        if not strategy.is_sharded and not (resumable and place.is_shared):
            self._save_ordinary(checkpoint, folder, name, lacks_state=resumable)
            return
        if not place.is_shared:
            raise ValueError(
                f"A sharded model must be saved where all ranks see the same files, unlike {folder.url()}."
            )

        side = together(world, place.catalog.new_side if world.rank == 0 else str)[0]
        manifest = self._manifest(side, place, [self.folder(url)[1] for url in request.saves], resumable)

        def start() -> None:
            reshard(strategy.module)
            part = take_part(strategy, checkpoint, progress() if resumable else None)
            self._start(checkpoint, part, place, manifest, request, started)

        together(world, start)
        if not request.in_background:
            self.wait()
            self._staging = Staging()

    def _manifest(self, side: str, place: Place, names: list[str], resumable: bool) -> Manifest:
        strategy, latest = self._strategy, place.latest or self.resumed
        step = strategy.module.trainer.global_step
        return Manifest(
            side=side,
            step=step,
            round=strategy.engine.round() if strategy.engine else 0,
            resumable=resumable,
            topology=asdict(strategy.topology),
            settings=strategy.settings.summary(),
            names=names,
            previous=None if latest is None else latest.previous if latest.step == step else latest.side,
            slurm_job=slurm.job_id(),
        )

    def _start(
        self, checkpoint: dict[str, Any], part: Part, place: Place, manifest: Manifest, request: Request, started: float
    ) -> None:
        strategy, rank = self._strategy, self._strategy.global_rank
        values, pieces = part
        pieces = [(piece, self._staging.copy(tensor)) for piece, tensor in pieces]
        main = self._main(checkpoint, manifest) if rank == 0 else None
        self._staging.finish()
        blob = pickles.dumps(values)
        if main is not None:
            hyperparameters = {key: value for key, value in main.items() if is_hyperparameter_key(key)}
            manifest.unsafe_hyperparameters = pickles.refused_types(pickles.dumps(hyperparameters))
            # Better to hear of this at the first save than at the first resume.
            if refused := pickles.refused_types(blob):
                rank_zero_warn(
                    f"Checkpoints hold {refused}, which resuming won't load, because that could run code. Store "
                    "plain values instead, or admit the classes with `torch.serialization.add_safe_globals`."
                )

        def after_commit() -> None:
            self.seconds = time.monotonic() - started
            self._remove(place, manifest, request.removals)

        timeout = strategy.timeout.total_seconds()
        upload = Upload(place.catalog, manifest, rank, pieces, blob, main, after_commit, timeout)
        self._in_flight = upload, place, request
        upload.start()

    def _main(self, checkpoint: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        left_out = {"optimizer_states", *["state_dict"] * self._strategy.is_sharded}
        main = {key: value for key, value in checkpoint.items() if key not in left_out}
        main = apply_to_collection(main, Tensor, self._staging.copy, allow_frozen=True)
        if "state_dict" in main and hasattr(checkpoint["state_dict"], "_metadata"):
            main["state_dict"]._metadata = checkpoint["state_dict"]._metadata
        return main | {KEY: {"version": VERSION, "side": f"{SIDES}/{manifest.side}"}}

    def _save_ordinary(self, checkpoint: dict[str, Any], folder: Folder, name: str, lacks_state: bool) -> None:
        if lacks_state:
            rank_zero_warn(
                f"The ranks don't all see {folder.url()}, so checkpoints there lack the outer momentum and each "
                "rank's state, and a run can't be resumed exactly. Save to a shared file system or to S3."
            )
        if any(hasattr(optimizer, "owned_range") for optimizer in self._strategy.optimizers):
            checkpoint.pop("optimizer_states", None)
        world = self._strategy.groups.world
        together(world, lambda: folder.write(name, pickles.dumps(checkpoint)) if world.rank == 0 else None)
        _forget_listings(folder)

    def remove(self, url: str) -> None:
        self.wait()
        world = self._strategy.groups.world
        url = world.broadcast_object(url)
        place = self.place(self.folder(url)[0])
        together(world, lambda: self._remove(place, place.latest, [url]) if world.rank == 0 else None)
        _forget_listings(place.catalog.folder)

    def _remove(self, place: Place, newest: Manifest | None, urls: list[str]) -> None:
        for folder, name in map(self.folder, urls):
            if folder.url(name) != self.resumed_url:
                folder.remove(name)
        if newest is not None:
            place.catalog.clear_before(newest.side, keep=[newest.previous, self.resumed.side if self.resumed else None])

    def flags(self) -> Flag:
        if self._in_flight is None:
            return Flag.NONE
        upload = self._in_flight[0]
        return Flag.UPLOADING if not upload.ended.is_set() else Flag.UPLOAD_FAILED if upload.error else Flag.NONE

    def wait(self) -> None:
        """Return when the save in flight is committed. If it failed anywhere, raise everywhere."""
        if self._in_flight is None:
            return
        (upload, place, request), world = self._in_flight, self._strategy.groups.world
        try:
            together(world, lambda: upload.wait_for(upload.written))
            together(world, lambda: upload.wait_for(upload.ended))
        except OSError as error:
            upload.cancelled.set()
            raise type(error)(f"Saving {request.saves[0]} failed. Earlier checkpoints are intact. {error}") from error
        finally:
            self._in_flight = None if upload.ended.is_set() or upload.cancelled.is_set() else self._in_flight
        if upload.manifest.resumable:
            place.latest = upload.manifest
        _forget_listings(place.catalog.folder)
        request.on_commit()

    def abandon(self) -> None:
        """After an error: give the save in flight its chance, without talking to ranks that may be gone."""
        if self._in_flight is not None:
            upload, self._in_flight = self._in_flight[0], None
            upload.written.wait()
            upload.ended.wait(min(_GRACE_SECONDS, upload.timeout_seconds))
            upload.cancelled.set()
            upload.ended.wait()
            if upload.error is not None:
                rank_zero_warn(f"The save in flight failed too: {upload.error}")


def _forget_listings(folder: Folder) -> None:
    """The file system that Lightning and users get caches listings, and would not see what was just written."""
    fsspec.core.url_to_fs(folder.url(), **(folder.storage_options or {}))[0].invalidate_cache()
