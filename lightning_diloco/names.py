"""Matches tensor names across compiled and wrapped models, and words lists and amounts for messages."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)(\.|$)")


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".")


class NameMatcher:
    """Translates a tensor's name to its spelling in `names`, ignoring the parts that wrappers add, such as `_orig_mod`.

    A name that has no match in `names` is returned unchanged.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {_unwrapped(name): name for name in names}

    def __call__(self, name: str) -> str:
        return self._names.get(_unwrapped(name), name)

    def __contains__(self, name: str) -> bool:
        return _unwrapped(name) in self._names

    def rename_keys(self, named: Mapping[str, Any]) -> Any:
        """Return a copy with translated keys. The copy has the same class, so a `state_dict` keeps its metadata."""
        result: Any = copy(named)
        result.clear()
        result.update({self(name): value for name, value in named.items()})
        return result


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds:.1f} s"


def listed(names: Iterable[str], most: int = 5) -> str:
    """Join the sorted names for a message. If there are more than `most`, only count the rest."""
    ordered = sorted(names)
    shown = ", ".join(ordered[:most])
    return f"{shown} and {len(ordered) - most} more" if len(ordered) > most else shown
