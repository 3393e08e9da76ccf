"""Names of tensors: matched whichever model was compiled or wrapped, and listed in messages."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)(\.|$)")


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".")


class NameMatcher:
    """Spells any name as `names` do. One that they lack stays as it is."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {_unwrapped(name): name for name in names}

    def __call__(self, name: str) -> str:
        return self._names.get(_unwrapped(name), name)

    def __contains__(self, name: str) -> bool:
        return _unwrapped(name) in self._names

    def rename_keys(self, named: Mapping[str, Any]) -> Any:
        """A copy of the same class, so that a `state_dict` keeps its metadata."""
        result: Any = copy(named)
        result.clear()
        result.update({self(name): value for name, value in named.items()})
        return result


def listed(names: Iterable[str], most: int = 5) -> str:
    every = sorted(names)
    return ", ".join(every[:most]) + f" and {len(every) - most} more" * (len(every) > most)
