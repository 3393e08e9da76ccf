"""Writes a large object to S3 in parallel parts, because S3 limits the speed of each connection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning_diloco.storage.parts import Part
from lightning_diloco.storage.retries import ReportProgress
from lightning_diloco.tasks import Task, side_by_side

# The S3 client keeps ten connections, and heartbeats need some of them.
PARTS_AT_ONCE = 8
_ABORT_SECONDS = 5.0


class MultipartUpload:
    """Uploads one object in parts. It appears only with `complete`.

    After a failure, each method can be called again and goes on.
    `file_system` returns the s3fs instance to use, which is a new one after its keys have expired.
    """

    def __init__(self, file_system: Callable[[], Any], url: str, parts: Sequence[Part], part_bytes: int) -> None:
        self._file_system = file_system
        self._bucket, self._key, _ = file_system().split_path(url)
        self._parts = parts
        self._part_bytes = part_bytes
        self._id: str | None = None
        self._tags: dict[int, str] = {}

    def send(self, progress: ReportProgress) -> None:
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]
        missing = [number for number in range(len(self._parts)) if number not in self._tags]
        for _ in side_by_side((partial(self._send_part, number) for number in missing), PARTS_AT_ONCE):
            progress(len(self._tags) * self._part_bytes)

    def complete(self, check: Callable[[], None], progress: ReportProgress) -> None:
        """Make the object appear. `check` is called just before, and may raise to prevent that."""
        self.send(progress)
        parts = [{"PartNumber": number + 1, "ETag": tag} for number, tag in sorted(self._tags.items())]
        check()
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})
        self._id = None

    def abort(self) -> None:
        """Free the parts of an upload that was not completed. If the store doesn't answer, a later sweep does."""
        if self._id is not None:
            Task(partial(self._call, "abort_multipart_upload", UploadId=self._id)).join(_ABORT_SECONDS)

    def _send_part(self, number: int) -> None:
        arguments = self._parts[number]()
        method = "upload_part" if "Body" in arguments else "upload_part_copy"
        reply = self._call(method, UploadId=self._id, PartNumber=number + 1, **arguments)
        self._tags[number] = reply.get("CopyPartResult", reply)["ETag"]

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            return self._file_system().call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)
        except FileNotFoundError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") != "NoSuchUpload":
                raise
            # It was aborted, or completed by a request whose reply was lost. The next try begins a new one.
            self._id, self._tags = None, {}
            raise OSError("The store no longer knows the upload.") from error


def abort_uploads(file_system: Any, url: str, is_stale: Callable[[str], bool]) -> int:
    """Abort and count the stale uploads whose URLs begin with `url`. `is_stale` gets the rest of each."""
    bucket, _, prefix = url.partition("://")[2].partition("/")
    uploads = file_system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", ())
    stale = [upload for upload in uploads if is_stale(upload["Key"].removeprefix(prefix))]
    for upload in stale:
        file_system.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
    return len(stale)
