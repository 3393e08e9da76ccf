"""The ways in which gcsfs and adlfs differ from s3fs, on file systems in memory that behave as their source does."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lightning_diloco.storage.folder import Folder
from lightning_diloco.storage.retries import RetryPolicy


class Particular(MemoryFileSystem):
    protocol = ("particular", "abfs")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("particular://"))

    def cat_file(self, path, start=None, end=None, **_):
        if "secret" in path:
            raise OSError(f"Forbidden: {path}")
        if end is not None and end > self.size(path):
            raise RuntimeError("The requested range cannot be satisfied., 416")
        return super().cat_file(path, start, end)

    def cp_file(self, source, target, **_):
        self.pipe_file(target, b"")  # the copy has only begun


@pytest.fixture
def folder(tmp_path):
    fsspec.register_implementation("particular", Particular, clobber=True)
    return Folder(f"particular://bucket/{tmp_path.name}", policy=RetryPolicy(20, retries_until_timeout=True))


def test_no_read_reaches_past_the_end_of_a_file(folder):
    folder.write("small", b"content")
    assert folder.read_small("small") == folder.read_record("small") == b"content"


def test_a_copy_is_whole_when_it_returns(folder):
    folder.write("source", b"content")
    folder.copy("source", "target")
    assert folder.read_small("target") == b"content"


def test_a_refusal_is_no_outage(folder):
    folder.write("secret", b"content")
    with pytest.raises(PermissionError, match="Forbidden"):
        folder.read_small("secret")
