"""The base class of the JSON files that describe saves and runs. Each file has typed fields and a format version."""

import json
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import msgspec
from typing_extensions import Self


class DamagedError(OSError):
    """A stored file is missing, has changed, or doesn't fit the state to which it should be applied."""


def check_version(version: object, url: str, newest: int) -> None:
    if not isinstance(version, int) or version > newest:
        raise ValueError(
            f"{url} has format version {version}, and this release reads up to {newest}. Upgrade lightning-diloco."
        )


@dataclass
class Record:
    """A dataclass that is stored as JSON, together with its format version.

    A format with a checksum overrides `_seal` and `_unseal`.
    """

    VERSION: ClassVar[int] = 1

    def dump(self) -> bytes:
        # Convert to JSON and back first, so that a checksum covers the values as a reader will see them.
        return json.dumps(self._seal(json.loads(json.dumps(asdict(self))))).encode()

    @classmethod
    def parse(cls, data: bytes, url: str) -> Self:
        """Build a record from a file's bytes.

        Raises DamagedError if the file is damaged, and ValueError if a later release wrote it.
        """
        try:
            return msgspec.convert(cls._unseal(json.loads(data), url), cls)
        except (json.JSONDecodeError, UnicodeError, msgspec.ValidationError, KeyError, TypeError) as error:
            raise DamagedError(f"{url} is damaged") from error

    @classmethod
    def _seal(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the file's JSON document."""
        return {"version": cls.VERSION, **fields}

    @classmethod
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        """Check a file's JSON document, and return its fields."""
        check_version(document["version"], url, cls.VERSION)
        return document
