"""Removes checkpoint files, and then the side folders that no file names any more."""

import math
import re
import warnings
from collections.abc import Collection
from contextlib import suppress

from lightning_diloco.checkpoint.catalog import MANIFEST, SIDES, UNREADABLE, Catalog, SaveManifest
from lightning_diloco.checkpoint.claim import WriterClaim
from lightning_diloco.checkpoint.lineage import Lineage, sequence_of
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.retries import RetryPolicy

# Clean-up delays the next save and a pre-empted job's exit, so in an outage it gives up after this long.
_PATIENCE_SECONDS = 30.0
_LEFTOVER = re.compile(r"\..+\.[0-9a-f]{8}\.(draft|probe)")


class CleanUp:
    """Runs on the first rank. It touches another run's side folder only if this job has replaced that run's file."""

    def __init__(self, lineage: Lineage, timeout_seconds: float) -> None:
        self._lineage = lineage
        self._policy = RetryPolicy(min(_PATIENCE_SECONDS, timeout_seconds))
        self._catalogs: dict[str, Catalog] = {}
        # The files that are still to be removed, and the folders that are still to be swept.
        self._files: list[tuple[Catalog, str]] = []
        self._unswept: list[Catalog] = []
        # The side folders whose file this job has replaced or removed, and the files that it has looked at for that.
        self._released: set[str | None] = set()
        self._seen_urls: set[str] = set()
        self._leftovers: set[str] = set()
        self._may_abort = True

    def _catalog(self, folder: Folder) -> Catalog:
        return self._catalogs.setdefault(folder.root, Catalog(folder.with_policy(self._policy)))

    def before_replacing(self, folder: Folder, names: Collection[str]) -> None:
        """Note which saves these files name. If that fails, their side folders merely stay."""
        self._files = [(at, name) for at, name in self._files if at.folder.root != folder.root or name not in names]
        catalog = self._catalog(folder)
        if unseen := {name for name in names if folder.url(name) not in self._seen_urls}:
            self._seen_urls.update(map(folder.url, unseen))
            with suppress(OSError):
                self._released.update(map(catalog.pointer, unseen & catalog.folder.entries().keys()))

    def run(
        self,
        folder: Folder,
        claim: WriterClaim,
        removals: Collection[tuple[Folder, str]],
        committed: SaveManifest | None = None,
        keep: str | None = None,
    ) -> None:
        """Remove files and sweep their folders. A failure is only a warning, because the save itself is safe."""
        for place, name in removals:
            self.before_replacing(place, [name])
            self._files.append((self._catalog(place), name))
        catalog = self._catalog(folder)
        catalog.forget(committed.names if committed else ())
        self._unswept = list(dict.fromkeys([*self._unswept, catalog, *(at for at, _ in self._files)]))
        try:
            claim.check(self._policy)
            self._abort_uploads(catalog.folder, committed.names if committed else ())
            while self._files:
                self._files[0][0].folder.remove(self._files[0][1])
                del self._files[0]
            while self._unswept:
                self._sweep(self._unswept[0], keep)
                del self._unswept[0]
            self._remove_leftovers(catalog.folder)
        except (OSError, ValueError) as error:
            # Move the first file to the back, so that a file that can never be removed doesn't block the others.
            self._files = self._files[1:] + self._files[:1]
            warnings.warn(
                f"Old checkpoints in {folder.url()} were not cleared away. The next save tries again. {error}",
                stacklevel=1,
            )

    def _sweep(self, catalog: Catalog, keep: str | None) -> None:
        # A higher number can only be that of a job which has just taken the folder over.
        highest = self._lineage.sequence or math.inf
        named = {keep, *catalog.pointers().values()}
        unnamed = [side for side in catalog.sides() if side not in named and sequence_of(side) <= highest]
        obsolete = {side for side in unnamed if self._may_remove(catalog, side)}
        if manifests := list(catalog.manifests(obsolete)):
            # A file that the user has renamed to another suffix still has its size.
            pointers = catalog.pointers(sizes={manifest.file_bytes for manifest in manifests})
            obsolete -= set(pointers.values())
            obsolete -= {m.side for m in manifests if any(pointers.get(name) == UNREADABLE for name in m.names)}
        for side in obsolete:
            catalog.folder.remove(f"{SIDES}/{side}", recursive=True)

    def _abort_uploads(self, folder: Folder, names: Collection[str]) -> None:
        if not self._may_abort:
            return
        try:
            folder.abort_uploads("", self._is_stale_upload)
            for name in names:  # MinIO lists only the uploads of a whole name
                folder.abort_uploads(name, lambda rest: not rest)
        except OSError as error:
            # This needs a permission that saving doesn't need.
            self._may_abort = not isinstance(error, PermissionError)

    def _is_stale_upload(self, name: str) -> bool:
        """Return whether a file that is being uploaded belongs to an earlier save. No upload of this job is open."""
        if name.startswith(f"{SIDES}/"):
            return name.removeprefix(f"{SIDES}/")[:8] < f"{self._lineage.sequence:08d}"
        return name.endswith(".ckpt") and "/" not in name

    def _may_remove(self, catalog: Catalog, side: str) -> bool:
        # Without a manifest, the save was killed before any file could name it.
        return self._lineage.owns(side) or side in self._released or MANIFEST not in catalog.side(side).entries()

    def _remove_leftovers(self, folder: Folder) -> None:
        """Remove a draft only when it is seen a second time. A new one may be another job's, such as an export's."""
        leftovers = {name for name in folder.entries() if _LEFTOVER.fullmatch(name)}
        for name in leftovers & self._leftovers:
            folder.remove(name)
        self._leftovers = leftovers
