"""Copies a save to host memory, and writes it from there to a folder."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_diloco.algorithm.memory import allocate
from lightning_diloco.checkpoint.catalog import Catalog, SaveManifest
from lightning_diloco.checkpoint.claim import WriterClaim
from lightning_diloco.checkpoint.ordinary import without_diverged_state
from lightning_diloco.checkpoint.rank_files import StoredSlice, write_rank_files
from lightning_diloco.checkpoint.repeats import follow, is_plain, paths_by_address
from lightning_diloco.checkpoint.storage_waits import POLL_SECONDS
from lightning_diloco.comm.tensors import same_bits
from lightning_diloco.storage import pickles
from lightning_diloco.storage.parts import Chunk
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.tasks import LongWait, Task, pause

# After an error, how long a save still waits for the parts of ranks that may be dead.
_GRACE_SECONDS = 10
_HOST = torch.device("cpu")


class Staging:
    """Copies tensors to host memory, and reuses that memory for the next save. New pages cost more than the copy."""

    def __init__(self) -> None:
        self._free: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = {}
        self._used: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        """Start to copy `tensor` to the host. Call `finish` before reading the result. Tied tensors stay tied."""
        if tensor.layout != torch.strided or tensor.is_quantized or type(tensor) is not Tensor:
            return tensor.detach().to("cpu", copy=True)
        # A contiguous tensor and its flat view share one copy.
        source = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()
        identity = (source.data_ptr(), source.shape, source.stride(), source.dtype)
        if identity not in self._used:
            free = self._free.get((source.shape, source.dtype))
            target = free.pop() if free else allocate(source.numel(), source.dtype, _HOST, pin=source.is_cuda)
            target = target.view(source.shape)
            # Keep the source alive too, so that no other tensor can get its address.
            self._used[identity] = target.copy_(source, non_blocking=True), source
        return self._used[identity][0].view(tensor.shape)

    def finish(self) -> None:
        """Wait for this save's copies to complete. Later calls to `copy` may overwrite them."""
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        self._free = {}
        for target, _ in self._used.values():
            self._free.setdefault((target.shape, target.dtype), []).append(target)
        self._used = {}


class UploadStatus(NamedTuple):
    """How far one rank's upload has got."""

    is_written: bool
    has_ended: bool
    is_stalled: bool


class StagedPart(NamedTuple):
    """What one rank writes, in host memory. Only rank 0 has a `main`."""

    manifest: SaveManifest
    rank: int
    pieces: list[tuple[StoredSlice, Tensor]]
    values: Chunk
    main: dict[str, Any] | None


class Upload:
    """Writes a rank's part on a thread. The rank that has `main` then waits for all parts, and commits the save."""

    def __init__(
        self,
        catalog: Catalog,
        part: StagedPart,
        claim: WriterClaim,
        before_commit: Callable[[], None],
        after_commit: Callable[[], None],
    ) -> None:
        self.catalog = catalog
        self.manifest = part.manifest
        self._claim = claim
        self._renewals = claim.renewals
        self._before_commit = before_commit
        self._after_commit = after_commit
        self._written = threading.Event()
        # There is no deadline while other ranks may still be uploading, because each of them has its own `timeout`.
        self._parts_deadline = math.inf
        self.task = Task(partial(self._run, part))

    def status(self) -> UploadStatus:
        """Wait briefly for the upload to end, and return its status. If the upload has failed, raise its error."""
        if has_ended := self.task.join(POLL_SECONDS):
            self.task.result()
        return UploadStatus(self._written.is_set(), has_ended, self.task.is_stalled)

    def expect_parts(self, seconds: float = math.inf) -> None:
        """Limit the wait for missing parts, from now, to `seconds` or to `timeout`, whichever is shorter."""
        seconds = min(seconds, self.catalog.folder.policy.timeout_seconds)
        self._parts_deadline = min(self._parts_deadline, time.monotonic() + seconds)

    def finish_alone(self, is_urgent: bool) -> BaseException | None:
        """Wait for the upload to end without communicating with other ranks. Return its error, or None.

        With `is_urgent`, wait only for a short time.
        """
        wait = LongWait()
        deadline = time.monotonic() + (_GRACE_SECONDS if is_urgent else math.inf)
        try:
            while not self.task.join(0.1):
                if time.monotonic() > deadline or (is_urgent and self.task.is_stalled):
                    return TimeoutError("It was interrupted.")
                if self._written.is_set():
                    self.expect_parts(_GRACE_SECONDS)
                wait.report_if_due(f"for the save in flight to {self.catalog.folder.url()}, before it exits.")
            return self.task.exception()
        finally:
            self.task.abandon()

    def _run(self, part: StagedPart) -> None:
        side = self.catalog.side(self.manifest.side)
        if part.main is None:
            write_rank_files(side, part.rank, part.pieces, part.values)
            self._written.set()
            return
        main = dict(part.main)
        if "optimizer_states" in main:
            main["optimizer_states"] = without_diverged_state(main["optimizer_states"])
        write_rank_files(side, part.rank, _pointing_into(main, part.pieces), part.values)
        data = pickles.dumps(main)
        with self.catalog.committing(self.manifest, data, self._check_folder) as commit:
            self._written.set()
            self._before_commit()
            try:
                self._await_parts()
                commit()
            except FileNotFoundError:
                self._claim.check()
                if self._claim.renewals == self._renewals:
                    raise
                # The folder was removed with some ranks' parts in it. The file is of use without them.
                for name in self.manifest.names if "state_dict" in main else ():
                    self.catalog.folder.write(name, data)
        self._after_commit()

    def _check_folder(self) -> None:
        self._claim.check()
        if self._claim.renewals > self._renewals:
            raise FileNotFoundError(f"{self.catalog.folder.url()} was removed during a save.")

    def _await_parts(self) -> None:
        url = self.catalog.side(self.manifest.side).url()
        wait = LongWait()
        seconds = 0.005
        while not self.catalog.collect_parts(self.manifest):
            if time.monotonic() > self._parts_deadline:
                raise TimeoutError(f"Not every rank's part arrived in {url}. See the other ranks' logs.")
            if self._parts_deadline < math.inf:
                self._check_folder()
            wait.report_if_due(f"for the other ranks' parts in {url}.")
            seconds = min(1.5 * seconds, 1)
            pause(seconds)


def _pointing_into(
    main: dict[str, Any], pieces: list[tuple[StoredSlice, Tensor]]
) -> Iterator[tuple[StoredSlice, Tensor]]:
    """Yield the pieces, each with the path of its values in the .ckpt if they are there."""
    by_address = dict(paths_by_address(main))
    for piece, values in pieces:
        path = ("state_dict", piece.name) if piece.kind == "global" else by_address.get(values.data_ptr())
        with suppress(DamagedError):
            whole = follow(path, main, "") if path and piece.box.shape == piece.shape else None
            if is_plain(whole) and same_bits(whole.reshape(-1)[piece.start : piece.start + piece.count], values):
                piece = replace(piece, in_ckpt=path)
        yield piece, values
