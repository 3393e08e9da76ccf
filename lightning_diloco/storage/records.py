"""The base class of the JSON files that describe saves and runs. Each file has typed fields and a format version."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar

import msgspec
from typing_extensions import Self

MOST_BYTES = 64 * 2**20
MOST_NESTING = 32
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
# The seconds between two heartbeats. Other jobs wait for several of them, and no release writes more than 5.
Period = Annotated[float, msgspec.Meta(gt=0, le=60)]


class DamagedError(OSError):
    """A stored file is missing, has changed, or doesn't fit the state to which it should be applied."""


def check_version(version: object, url: str, newest: int) -> None:
    if not isinstance(version, int) or version > newest:
        raise ValueError(
            f"{url} has format version {version}, and this release reads up to {newest}. Upgrade lightning-diloco."
        )


def parse_json(data: bytes, url: str) -> dict[str, Any]:
    """Return the JSON object in a file's bytes. Raise DamagedError if there is none, or if it exceeds a limit."""
    if len(data) > MOST_BYTES:
        raise DamagedError(f"{url} is damaged: a record has at most {MOST_BYTES >> 20} MB")
    too_deep = DamagedError(f"{url} is damaged: a record is nested at most {MOST_NESTING} deep")
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise DamagedError(f"{url} is damaged") from error
    if not isinstance(document, dict):
        raise DamagedError(f"{url} is damaged")
    level: list[Any] = [document]
    for _ in range(MOST_NESTING):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return document
    raise too_deep


@dataclass
class Record:
    """A dataclass that is stored as JSON, together with its format version.

    A format with a checksum overrides `_seal` and `_unseal`. `__post_init__` may refuse values with a ValueError.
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
            return msgspec.convert(cls._unseal(parse_json(data, url), url), cls)
        except msgspec.ValidationError as error:
            raise DamagedError(f"{url} is damaged: {error}") from error
        except (KeyError, TypeError) as error:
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
