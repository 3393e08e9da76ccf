"""A local or remote folder whose files appear whole or not at all."""

import errno
import io
import os
import sys
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from lightning_diloco.patches import do_nothing
from lightning_diloco.storage import multipart, parts
from lightning_diloco.storage.multipart import MultipartUpload
from lightning_diloco.storage.parts import Chunk, Part
from lightning_diloco.storage.records import MOST_BYTES
from lightning_diloco.storage.retries import ReportProgress, RetryPolicy, StorageOperation
from lightning_diloco.storage.urls import checked_url, is_remote
from lightning_diloco.tasks import side_by_side

T = TypeVar("T")


class _Crc32:
    """Takes the checksum of what is written to it. With `copy`, that file gets the bytes in place of its own."""

    def __init__(self, copy: IO[bytes] | None = None) -> None:
        self._size = self._crc = 0
        self._copy = copy
        if copy:
            copy.truncate(copy.seek(0))

    def write(self, chunk: Chunk) -> None:
        if self._copy:
            self._copy.write(chunk)
        self._size = self._size + len(chunk)
        self._crc = zlib.crc32(chunk, self._crc)

    def __str__(self) -> str:
        return f"{self._size}:{self._crc:08x}"


Sink = TypeVar("Sink", _Crc32, io.BytesIO)


def crc32_checksum(chunks: Iterable[Chunk]) -> str:
    checksum = _Crc32()
    for chunk in chunks:
        checksum.write(chunk)
    return str(checksum)


def split_url(
    url: str | os.PathLike, storage_options: dict[str, Any] | None = None, policy: RetryPolicy | None = None
) -> tuple["Folder", str]:
    """Split a file's URL into the folder that holds the file, and the file's name."""
    # Drop repeated slashes before the name, which joining paths often produces.
    parent, slash, name = os.fspath(url).rpartition("/")
    full_url = checked_url(url if parent.endswith(":/") else parent.rstrip("/") + slash + name)
    parent, name = os.path.split(full_url)
    if not name or (is_remote(full_url) and not is_remote(parent)):
        raise ValueError(f"{os.fspath(url)!r} names a folder or a bucket, and not a file in one.")
    return Folder(parent or ".", storage_options, policy), name


class Folder:
    """Reads and writes the files below one path or URL.

    File names are relative and use "/". Every failure is raised as an OSError that names the URL and the cause.
    """

    def __init__(
        self, url: str | os.PathLike, storage_options: dict[str, Any] | None = None, policy: RetryPolicy | None = None
    ) -> None:
        url = checked_url(url)
        self.storage_options = storage_options
        self.policy = policy or RetryPolicy()
        self.is_local = not is_remote(url)
        self.root = Path(url).absolute().as_posix() if self.is_local else url.rstrip("/")

    @property
    def fs(self) -> Any:
        if self.is_local:
            return fsspec.filesystem("file")
        # fsspec caches one instance for each process, so looking it up every time is safe after a fork.
        # Listings are not cached, because a cached listing would hide what other jobs have written.
        return fsspec.core.url_to_fs(self.root, **{**(self.storage_options or {}), "use_listings_cache": False})[0]

    @property
    def is_s3(self) -> bool:
        return self.root.startswith(("s3://", "s3a://"))

    def url(self, name: str = "") -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def child(self, name: str) -> "Folder":
        return Folder(self.url(name), self.storage_options, self.policy)

    def with_policy(self, policy: RetryPolicy) -> "Folder":
        """Return the same folder with another retry policy."""
        return Folder(self.root, self.storage_options, policy)

    def write(self, name: str, *chunks: Chunk, check: Callable[[], None] = do_nothing) -> None:
        """Write the concatenated chunks to a file, replacing any earlier content.

        In every try, `check` is called as late as possible, and may raise to prevent the write.
        """

        def write_local(progress: ReportProgress) -> None:
            try:
                self._write_local(name, chunks, progress, partial(_check_and_replace, check))
            except FileNotFoundError:  # the folder was removed in the middle of the write
                self._write_local(name, chunks, progress, partial(_check_and_replace, check))

        if self._needs_parts(sum(map(len, chunks))):
            with self._sending_parts(name, *parts.uploading(chunks)) as complete:
                complete(check)
        else:
            self.transfer("write", name, write_local if self.is_local else partial(self._upload, name, chunks, check))

    @contextmanager
    def drafting(self, names: Sequence[str], data: Chunk, draft: str) -> Iterator[Callable[[Callable[[], None]], None]]:
        """Store `data` where no reader sees it yet. Yield a function that publishes it under all the names.

        That function takes a `check`, as `write` does. A local folder keeps the data in the file `draft` meanwhile.
        """

        def rename(check: Callable[[], None]) -> None:
            for name in names[:-1]:
                self.copy(draft, name, check)
            replace = partial(_check_and_replace, check, Path(self.url(draft)), Path(self.url(names[-1])))
            self._request("write", names[-1], replace)

        def publish(write_first: Callable[[Callable[[], None]], None], check: Callable[[], None]) -> None:
            write_first(check)
            for name in names[1:]:
                self.copy(names[0], name, check)

        if self.is_local:
            self.write(draft, data)
            yield rename
        elif self._needs_parts(len(data)):
            with self._sending_parts(names[0], *parts.uploading([data])) as complete:
                yield partial(publish, complete)
        else:
            yield partial(publish, lambda check: self.write(names[0], data, check=check))

    def _needs_parts(self, size: int) -> bool:
        return self.is_s3 and size > parts.PART_BYTES

    @contextmanager
    def _sending_parts(
        self, name: str, requests: Sequence[Part], part_bytes: int
    ) -> Iterator[Callable[[Callable[[], None]], None]]:
        upload = MultipartUpload(lambda: self.fs, self.url(name), requests, part_bytes)
        try:
            self.transfer("write", name, upload.send)
            yield lambda check: self.transfer("write", name, partial(upload.complete, check))
        finally:
            upload.abort()

    def create(self, name: str, *chunks: Chunk) -> bool:
        """Write a small file unless it exists. Return whether the file now holds the chunks."""

        def create_or_compare(progress: ReportProgress) -> bool:
            try:
                if self.is_local:
                    self._write_local(name, chunks, progress, os.link)
                else:
                    self.fs.pipe_file(self.url(name), parts.body(chunks), mode="create")
                return True
            except OSError as error:
                # Compare the contents, because stores report an existing file in different ways.
                # A retried request may also find the file that its own first try has created.
                with suppress(FileNotFoundError):
                    return bool(self.fs.cat_file(self.url(name)) == b"".join(chunks))
                raise error

        return self.transfer("create", name, create_or_compare)

    def copy(self, source: str, name: str, check: Callable[[], None] = do_nothing) -> None:
        """Copy `source` to `name`, inside the store if it can. `check` is as in `write`."""

        def copy_local(progress: ReportProgress) -> None:
            with open(self.url(source), "rb") as file:
                chunks = iter(partial(file.read, parts.PART_BYTES), b"")
                self._write_local(name, chunks, progress, partial(_check_and_replace, check))

        def copy_remote(_: ReportProgress) -> None:
            check()
            self.fs.cp_file(self.url(source), self.url(name))

        if self.is_local:
            self.transfer("write", name, copy_local)
        elif "abfs" in self.fs.protocol:  # adlfs's own copy returns when it has only begun
            self.write(name, self.read(source), check=check)
        elif self._needs_parts(size := self._request("read", source, lambda: self.fs.size(self.url(source)))):
            with self._sending_parts(name, *parts.copying(self.url(source), size)) as complete:
                complete(check)
        else:
            self.transfer("write", name, copy_remote)

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        first = start or 0
        if stop is not None and stop - first <= parts.PART_BYTES:
            return self._request("read", name, lambda: self.fs.cat_file(self.url(name), start=first, end=stop))
        return self._download(name, io.BytesIO, first, sys.maxsize if stop is None else stop).getvalue()

    def read_small(self, name: str, most_bytes: int = sys.maxsize) -> bytes:
        """Read a file, up to `most_bytes`. Unlike in `read`, a small file takes only one request."""

        def first_part() -> bytes:
            try:
                return self.fs.cat_file(self.url(name), start=0, end=None if is_whole else parts.PART_BYTES)
            except OSError as error:
                if error.errno != errno.EINVAL:  # S3 refuses a range request for an empty file
                    raise
                return self.fs.cat_file(self.url(name))

        # Only S3 and a local file take a range that reaches past the file's end. gcsfs, for one, fails on it.
        is_whole = most_bytes == sys.maxsize and not self.is_s3
        if not (is_whole or self.is_local or self.is_s3):
            return self._download(name, io.BytesIO, 0, most_bytes).getvalue()
        data = self._request("read", name, first_part)
        return data if is_whole or len(data) < parts.PART_BYTES else self.read(name, 0, most_bytes)

    def read_record(self, name: str) -> bytes:
        """Read a record. Of a file that is too large to be one, read only enough to show that."""
        return self.read_small(name, MOST_BYTES + 1)

    def read_with(self, name: str, reader: Callable[[IO[bytes]], T]) -> T:
        """Call `reader` on the open, seekable file. A storage failure is raised even if `reader` catches it."""

        def run() -> T:
            with self._open(name, block_size=2**20) as file:
                watched: Any = _WatchedFile(file)
                result = reader(watched)
            if watched.failure:
                raise watched.failure
            return result

        return self._request("read", name, run)

    def checksum(self, name: str, copy: IO[bytes] | None = None) -> str:
        """Return a file's size and CRC-32. With `copy`, also write the file there."""
        return str(self._download(name, partial(_Crc32, copy)))

    def modified(self, name: str) -> datetime:
        return self._request("read", name, lambda: self.fs.modified(self.url(name)))

    def entries(self, name: str = "") -> dict[str, dict[str, Any]]:
        """Return fsspec's details of a subfolder's direct children, by name. A missing subfolder counts as empty."""
        try:
            found = self._request("list", name, lambda: self.fs.ls(self.url(name), detail=True))
        except FileNotFoundError:
            return {}
        folder_path = self.fs._strip_protocol(self.url(name)).rstrip("/")
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: entry
            for entry in found
            if entry["name"].rstrip("/") != folder_path
        }

    def remove(self, name: str, recursive: bool = False) -> None:
        """Remove a file, or with `recursive` a subfolder. It is not an error if it doesn't exist."""
        if recursive and not self.is_local:
            # Recurse here, because fsspec's `rm` treats brackets in a path as a glob pattern.
            for child, entry in self.entries(name).items():
                self.remove(f"{name}/{child}", recursive=entry["type"] == "directory")
            return
        url = self.url(name)
        with suppress(FileNotFoundError):
            self._request(
                "remove", name, lambda: self.fs.rm(url, recursive=True) if recursive else self.fs.rm_file(url)
            )

    def abort_uploads(self, prefix: str, is_stale: Callable[[str], bool]) -> int:
        """Abort the multipart uploads that a killed process has left, and count them. S3 bills for their parts.

        `is_stale` gets what follows `prefix` in a file's name.
        """
        abort = partial(multipart.abort_uploads, url=f"{self.root}/{prefix}", is_stale=is_stale)
        return self._request("abort the uploads in", "", lambda: abort(self.fs)) if self.is_s3 else 0

    def _open(self, name: str, **options: Any) -> Any:
        file = self.fs.open(self.url(name), "rb", **options)
        if getattr(file, "details", {}).get("type") == "directory":
            raise IsADirectoryError("It is a folder.")
        return file

    def _download(self, name: str, new_sink: Callable[[], Sink], start: int = 0, stop: int = sys.maxsize) -> Sink:
        """Download a range of a file into a sink. A retry resumes where it failed, unless the file has changed."""
        sink = new_sink()
        position: int = start
        version = None

        def run(progress: ReportProgress) -> Sink:
            nonlocal sink, position, version
            with self._open(name, cache_type="none") as file:
                if version is None or version != file.details:
                    sink = new_sink()
                    position = start
                    version = getattr(file, "details", None)
                end: int = min(stop, file.size)
                ranges = list(pairwise([*range(position, end, parts.PART_BYTES), end]))
                for block in self._read_ranges(name, file, ranges):
                    sink.write(block)
                    position += len(block)
                    progress(position - start)
            return sink

        return self.transfer("read", name, run)

    def _read_ranges(self, name: str, file: Any, ranges: list[tuple[int, int]]) -> Iterator[bytes]:
        """Yield ranges of an open file. Those of a remote file come through several connections at once."""

        def read(source: Any, start: int, stop: int) -> bytes:
            source.seek(start)
            return source.read(stop - start)

        def read_apart(start: int, stop: int) -> bytes:
            with self._open(name, cache_type="none") as own:
                if own.details != file.details:
                    raise OSError("It was replaced while it was being read.")
                return read(own, start, stop)

        if len(ranges) < 2 or not self.fs.async_impl:
            return (read(file, *each) for each in ranges)
        return side_by_side((partial(read_apart, *each) for each in ranges), multipart.PARTS_AT_ONCE)

    def _write_local(
        self,
        name: str,
        chunks: Iterable[Chunk],
        progress: ReportProgress,
        publish: Callable[[Path, Path], None],
    ) -> None:
        target = Path(self.url(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft")
        try:
            with draft.open("wb") as file:
                for piece in parts.cut(chunks, parts.PART_BYTES):
                    file.write(piece)
                    progress(file.tell())
                file.flush()
                os.fsync(file.fileno())
                progress(file.tell())
            publish(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    def _upload(self, name: str, chunks: Sequence[Chunk], check: Callable[[], None], progress: ReportProgress) -> None:
        size = sum(len(chunk) for chunk in chunks)
        if size <= parts.PART_BYTES:
            check()
            self.fs.pipe_file(self.url(name), parts.body(chunks))
            return
        part_bytes = parts.size_of_parts(size)
        # With autocommit, an exception would commit the truncated object over the old one.
        file = self.fs.open(self.url(name), "wb", block_size=part_bytes, autocommit=False)
        try:
            for piece in parts.cut(chunks, part_bytes):
                file.write(piece)
                if file.tell() % part_bytes == 0:  # an incomplete part has only been buffered
                    progress(file.tell())
            file.close()
            progress(size)
            check()
            file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True
            raise

    def _request(self, verb: str, name: str, action: Callable[[], T]) -> T:
        def run(_: ReportProgress) -> T:
            try:
                return action()
            except FileNotFoundError:
                if not self.is_local:
                    raise
            # NFS remembers for up to a minute that a name was missing, unless the folder that holds it is opened.
            for parent in reversed(Path(name).parents):
                os.close(os.open(Path(self.root, parent), os.O_RDONLY))
            return action()

        return self.transfer(verb, name, run)

    def transfer(self, verb: str, name: str, action: Callable[[ReportProgress], T]) -> T:
        """Run an operation on a file, under this folder's retry policy."""
        return StorageOperation(verb, self.url(name), action, self.policy, lambda: self.fs.clear_instance_cache()).run()


def _check_and_replace(check: Callable[[], None], draft: Path, target: Path) -> None:
    check()
    os.replace(draft, target)


class _WatchedFile:
    """Wraps a file and records storage failures, to tell them apart from a parser's errors on a damaged file."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        self.seek = file.seek
        self.tell = file.tell
        self.seekable = file.seekable
        self.failure: Exception | None = None
        file.seek(0)

    def read(self, count: int = -1) -> bytes:
        remaining = max(0, self._size - self.tell())
        try:
            return self._file.read(remaining if count < 0 else min(count, remaining))
        except Exception as error:
            self.failure = error
            raise
