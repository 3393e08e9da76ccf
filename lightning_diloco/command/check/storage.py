"""Tries each operation that checkpoints and sites need, in a scratch folder, and measures the store."""

import os
import statistics
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lightning_diloco.command.check.findings import Findings, Speed
from lightning_diloco.patches import do_nothing
from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.multipart import PARTS_AT_ONCE, MultipartUpload
from lightning_diloco.storage.retries import RetryPolicy
from lightning_diloco.tasks import side_by_side

_PATIENCE_SECONDS = 15.0
_CONTENT = b"lightning-diloco check"
# The size of each of the files that travel together. It grows until they take long enough to time.
_FIRST_BYTES, _MOST_BYTES, _ENOUGH_SECONDS = 2**16, 2**24, 0.5
_UNREACHED = (
    "Check that the bucket or folder exists, and the endpoint and credentials. For S3 those are in AWS_ENDPOINT_URL, "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and must allow s3:PutObject."
)
_NO_CREATE = (
    "Sites need create-if-absent writes, and checkpoints don't. Use a store that honours `If-None-Match: *`, such as "
    "S3 or a recent MinIO, or a file system with hard links."
)


def check_storage(url: str, findings: Findings) -> Speed | None:
    """Return the store's speed, or None if it could not be measured. Nothing is left behind that can be removed."""
    folder = Folder(url, policy=RetryPolicy(_PATIENCE_SECONDS))
    new_folders = [
        path for path in (Path(folder.root), *Path(folder.root).parents) if folder.is_local and not path.exists()
    ]
    scratch = _Scratch(folder.child(f".diloco-check-{uuid.uuid4().hex[:8]}"), findings)
    try:
        return scratch.try_all()
    finally:
        scratch.remove()
        for path in [Path(scratch.folder.root), *new_folders] if folder.is_local else ():
            with suppress(OSError):
                path.rmdir()


class _Scratch:
    def __init__(self, folder: Folder, findings: Findings) -> None:
        self.folder = folder
        self._findings = findings
        # The files that may exist. They are removed by name, because listing may be denied.
        self._names: set[str] = set()

    def try_all(self) -> Speed | None:
        folder = self.folder
        if not self._try("write", partial(self._write, "file", _CONTENT), _UNREACHED):
            self._names.clear()
            return None
        can_read = self._try("read", self._read, self._allow("s3:GetObject"))
        self._try("list", self._list, self._allow("s3:ListBucket"))
        if can_read:
            self._try(
                "tell a missing file", self._read_missing, self._allow("s3:ListBucket, with no limit on prefixes")
            )
            self._try("replace", self._replace, "Use a store that shows a write at once.")
            self._try("create if absent", self._create, _NO_CREATE)
            self._try("copy", self._copy, "Use a store that can copy an object.")
        if folder.is_s3:
            self._try("upload in parts", self._upload_parts, "Use a store with multipart uploads.")
            rights = "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload"
            self._try("free a killed upload", self._abort_parts, self._allow(rights))
        is_measured = (
            can_read and self._try("latency", self._time_requests) and self._try("throughput", self._time_files)
        )
        if not is_measured:
            return None
        figures = self._findings.figures
        both_ways = 2e6 / 8 / (1 / figures["upload_mbit"] + 1 / figures["download_mbit"])
        return Speed(both_ways, (figures["read_ms"] + figures["write_ms"]) / 2000)

    def remove(self) -> None:
        def remove_all() -> None:
            list(side_by_side((partial(self.folder.remove, name) for name in self._names), PARTS_AT_ONCE))

        if self._names:
            self._try("delete", remove_all, f"{self._allow('s3:DeleteObject')} Remove {self.folder.url()} by hand.")

    def _allow(self, rights: str) -> str:
        return f"Allow {rights}." if self.folder.is_s3 else "Check the permissions."

    def _try(self, name: str, action: Callable[[], str | None], remedy: str = "Check the network.") -> bool:
        try:
            self._findings.add(name, action() or "")
        except OSError as error:
            self._findings.add(name, f"{str(error).rstrip('.')}. {remedy}", ok=False)
            return False
        return True

    def _write(self, name: str, data: bytes) -> None:
        self._names.add(name)
        self.folder.write(name, data)

    def _expect(self, name: str, data: bytes) -> None:
        if self.folder.read(name) != data:
            raise OSError("What was read is not what should be there")

    def _read(self) -> None:
        self._expect("file", _CONTENT)
        if self.folder.read("file", 2, 5) != _CONTENT[2:5]:
            raise OSError("The store ignores the range of a read")

    def _list(self) -> None:
        if "file" not in self.folder.entries():
            raise OSError("A listing lacks the file that was just written")

    def _read_missing(self) -> None:
        with suppress(FileNotFoundError):
            self.folder.read_small("missing")
            raise OSError("A file that does not exist could be read")

    def _replace(self) -> None:
        self._write("file", _CONTENT[::-1])
        self._expect("file", _CONTENT[::-1])

    def _create(self) -> None:
        self._names.add("created")
        if not self.folder.create("created", _CONTENT) or self.folder.create("created", b"another"):
            raise OSError("A second write replaced the first")

    def _copy(self) -> None:
        self._names.add("copy")
        self.folder.copy("file", "copy")
        self._expect("copy", self.folder.read("file"))

    def _begin_upload(self, name: str) -> MultipartUpload:
        self._names.add(name)
        return MultipartUpload(
            lambda: self.folder.fs, self.folder.url(name), [lambda: {"Body": _CONTENT}], len(_CONTENT)
        )

    def _upload_parts(self) -> None:
        upload = self._begin_upload("parts")
        try:
            self.folder.transfer("write", "parts", partial(upload.complete, do_nothing))
        finally:
            upload.abort()

    def _abort_parts(self) -> None:
        upload = self._begin_upload("aborted")
        self.folder.transfer("write", "aborted", upload.send)
        try:
            if not self.folder.abort_uploads("aborted", lambda _: True):
                raise OSError("The upload was not listed")
        except OSError:
            # Complete it instead, so that it can be deleted like any file.
            self.folder.transfer("write", "aborted", partial(upload.complete, do_nothing))
            raise

    def _time_requests(self) -> str:
        actions: dict[str, Callable[[], object]] = {
            "write_ms": partial(self._write, "file", _CONTENT),
            "read_ms": partial(self.folder.read_small, "file"),
        }
        figures = {
            name: 1000 * statistics.median(_seconds(action) for _ in range(5)) for name, action in actions.items()
        }
        self._findings.figures |= figures
        return "{write_ms:,.1f} ms a write, {read_ms:,.1f} ms a read".format(**figures)

    def _time_files(self) -> str:
        def together(action: Callable[[str], object]) -> float:
            actions = (partial(action, f"large-{number}") for number in range(PARTS_AT_ONCE))
            return _seconds(lambda: list(side_by_side(actions, PARTS_AT_ONCE)))

        figures = self._findings.figures
        size = _FIRST_BYTES
        while True:
            # The bytes are random, so that nothing on the way can compress them.
            up = together(partial(self._write, data=os.urandom(size))) - figures["write_ms"] / 1000
            down = together(self.folder.read_small) - figures["read_ms"] / 1000
            if max(up, down) >= _ENOUGH_SECONDS or size == _MOST_BYTES:
                break
            size *= 4
        megabits = 8e-6 * size * PARTS_AT_ONCE
        figures |= {"upload_mbit": megabits / max(up, 1e-3), "download_mbit": megabits / max(down, 1e-3)}
        return "{upload_mbit:,.0f} Mbit/s up, {download_mbit:,.0f} Mbit/s down".format(**figures)


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
