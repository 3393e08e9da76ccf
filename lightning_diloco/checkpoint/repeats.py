"""Keeps out of a side folder what the .ckpt, or the first rank's part, holds already."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, reduce
from operator import getitem
from typing import Any, TypeGuard

import torch
from torch import Tensor

from lightning_diloco.comm.checksums import checksum
from lightning_diloco.comm.context import RankSet
from lightning_diloco.comm.tensors import same_bits
from lightning_diloco.storage.records import DamagedError

# The keys and indices that lead to a value in a .ckpt.
Path = tuple[str | int, ...]

# These stand in place of a buffer.
_IN_CKPT, _AS_FIRST_RANKS = "in the .ckpt", "the first rank's global value"
_GLOBAL, _LOCAL = "global_buffers", "local_buffers"
_LEAST_BUFFER_BYTES = 2**16


def is_plain(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized and value.numel() > 0


def paths_by_address(value: Any, path: Path = ()) -> Iterator[tuple[int, Path]]:
    """Yield the address and the path of each contiguous tensor in a .ckpt."""
    if is_plain(value) and value.is_contiguous():
        yield value.data_ptr(), path
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(key) in (str, int):
                yield from paths_by_address(item, (*path, key))


def follow(path: Path, main: Mapping[str, Any], url: str) -> Tensor:
    try:
        return reduce(getitem, path, main)  # type: ignore[arg-type, return-value]
    except (LookupError, TypeError):
        raise DamagedError(f"{url} needs the entry {list(path)} of its .ckpt, which is gone.") from None


def leave_out_repeated_buffers(by_name: dict[str, Any], state_dict: Mapping[str, Any], world: RankSet) -> None:
    """Replace large buffers that are stored elsewhere, such as constant tables, with a mark. Collective."""
    large = {
        (kind, name): value
        for kind in (_GLOBAL, _LOCAL)
        for name, value in by_name[kind].items()
        if is_plain(value) and value.nbytes >= _LEAST_BUFFER_BYTES
    }
    digests = {key: (value.shape, str(value.dtype), checksum(value)) for key, value in large.items()}
    first_ranks = world.broadcast_object(digests)
    for kind in (_GLOBAL, _LOCAL):
        by_name[kind] = dict(by_name[kind])
    for (kind, name), value in large.items():
        if world.rank > 0 or kind == _LOCAL:
            if first_ranks.get((_GLOBAL, name)) == digests[kind, name]:
                by_name[kind][name] = _AS_FIRST_RANKS
        elif is_plain(state_dict.get(name)) and same_bits(value, state_dict[name].cpu()):
            by_name[kind][name] = _IN_CKPT


def with_buffers_filled_in(
    values: dict[str, Any], first_ranks: Callable[[], dict[str, Any]], main: Mapping[str, Any]
) -> dict[str, Any]:
    """Undo `leave_out_repeated_buffers` in one rank's values."""
    by_name = values["outer"]["by_name"]
    first_ranks = cache(first_ranks)
    for named in (by_name[_GLOBAL], by_name[_LOCAL]):
        for name in [name for name, value in named.items() if isinstance(value, str)]:
            stored = named[name] if named[name] == _IN_CKPT else first_ranks()["outer"]["by_name"][_GLOBAL][name]
            named[name] = follow(("state_dict", name), main, "A side folder") if isinstance(stored, str) else stored
    return values
