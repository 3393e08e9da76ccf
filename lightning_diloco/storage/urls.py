"""Checks and normalizes paths and URLs. A spelling that could mean two different places is refused."""

import os
import re
from urllib.parse import unquote

import fsspec

_URL = re.compile(r"([a-z][a-z0-9+._-]+)://(.*)", re.IGNORECASE)
# Also matches "file:/path", because pathlib and Lightning reduce the three slashes to one.
_FILE_URL = re.compile(r"(?:file|local):(?://localhost|//|(?!//))(/.*)", re.IGNORECASE)


def is_remote(url: str) -> bool:
    """Return whether `url`, which must come from `checked_url`, is remote."""
    return _URL.fullmatch(url) is not None


def checked_url(url: str | os.PathLike) -> str:
    """Return the normalized path or URL, or raise ValueError if it is ambiguous.

    A path loses its "file://" and has "~" expanded. A URL gets its scheme in lower case. Nothing else changes.
    """
    text = os.fspath(url)
    if not text.strip():
        raise _refusal(text, "it is empty")
    if text != text.strip() or re.search(r"[\x00-\x1f]|/\s+/", text):
        raise _refusal(text, "it has a stray space or a control character. Remove that")
    if "://" in text and "::" in text.partition("[")[0]:  # an IPv6 address stands in brackets
        raise _refusal(text, 'fsspec takes "::" for a chain of file systems. Name one place, without it')
    if local := _FILE_URL.fullmatch(text):
        return _checked_path(unquote(local[1]))
    if remote := _URL.fullmatch(text):
        return _checked_remote(text, remote[1].lower(), remote[2])
    return _checked_path(text)


def _checked_path(text: str) -> str:
    for found in re.finditer(r"^(\w\w+):|/\s*(\w\w+):(?=/|$)", text):
        if (scheme := (found[1] or found[2]).lower()) in _schemes():
            example = "a plain path" if scheme in ("file", "local") else f'a string such as "{scheme}://bucket/run"'
            raise _refusal(
                text,
                f'it is a local path with "{scheme}:" in it. It was probably a URL, changed by a typo, pathlib or '
                f"ModelCheckpoint. Give {example}. If a folder does have that name, rename it",
            )
    path = os.path.expanduser(text)
    if path.startswith("~"):
        raise _refusal(text, 'there is no such home folder. For a name that starts with "~", put "./" before it')
    return path


def _checked_remote(text: str, scheme: str, rest: str) -> str:
    if scheme in ("file", "local"):
        raise _refusal(text, f'"{scheme}://" must be followed by an absolute path, as in "{scheme}:///data/run"')
    if scheme not in _schemes():
        raise _refusal(text, f'fsspec knows no "{scheme}://". Check the spelling')
    bucket, *folders = rest.rstrip("/").split("/")
    if scheme in ("s3", "s3a") and not re.fullmatch(r"[\w.:-]+", bucket):
        raise _refusal(text, f'a bucket\'s name must follow "{scheme}://", as in "{scheme}://bucket/run"')
    if scheme not in ("http", "https") and {"", ".", ".."} & set(folders):
        raise _refusal(text, 'stores disagree on what a double slash, "." or ".." means. Spell it without them')
    return f"{scheme}://{rest}"


def _schemes() -> set[str]:
    return {*fsspec.available_protocols(), *fsspec.registry}


def _refusal(text: str, reason: str) -> ValueError:
    return ValueError(f"{text!r} can't be used as a path or URL: {reason}.")
