"""What a slice holds, and how the members' slices become one. Each is a safetensors file."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lightning_diloco.algorithm.codecs import CODECS, Codec
from lightning_diloco.algorithm.rule import Ending
from lightning_diloco.algorithm.settings import rule_of
from lightning_diloco.comm.parts import Span
from lightning_diloco.comm.tensors import as_bytes
from lightning_diloco.storage.folder import Chunk
from lightning_diloco.store.bucket.records import Marker, RunPosition
from lightning_diloco.store.bucket.slices import RunModel, Slice, union
from lightning_diloco.store.bucket.spool import joined, mapped
from lightning_diloco.store.protocol.transfers import MergeTask
from lightning_diloco.weights import buffers
from lightning_diloco.weights.assignment import BlockKey
from lightning_diloco.weights.buffers import NamedTensors

# So many compressed uploads are passed on as they are. That stays within two payloads, and rounds nothing twice.
_PASSED_ON = 2
# Stands for a value that the codec has rounded to zero, because a true zero says that no replica moved that weight.
_NEARLY_ZERO = 1e-30

Brakes = dict[BlockKey, Tensor]


class Merged(NamedTuple):
    """A slice as its merger has published it. It has the same bits on every machine."""

    # What `Rule.update` takes.
    values: Tensor
    notes: dict[str, Any]
    # The new state of the brake of each of the slice's spans, if the rule has advanced them.
    brake_states: Sequence[Tensor]


def pack(groups: Mapping[str, NamedTensors], notes: Any = None) -> bytes:
    tensors = {f"{group}/{name}": value.contiguous() for group in groups for name, value in groups[group].items()}
    return safetensors.torch.save(tensors, {"notes": json.dumps(notes)})


def unpack(data: Chunk) -> tuple[dict[str, NamedTensors], Any]:
    groups: dict[str, NamedTensors] = {}
    for key, value in sorted(safetensors.torch.load(bytes(data)).items()):
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = value
    return groups, _read_header(data)[1]


def pack_wires(wires: Sequence[Tensor], notes: Any = None) -> memoryview:
    """Like `pack({"slice": ...})` for bytes, without the library's copies on the heap."""
    ranges = pairwise(accumulate(map(len, wires), initial=0))
    entries = {
        f"slice/{n}": {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for n, (a, b) in enumerate(ranges)
    }
    header = json.dumps(entries | {"__metadata__": {"notes": json.dumps(notes)}}).encode()
    header += b" " * (-len(header) % 8)
    return joined(len(header).to_bytes(8, "little"), header, *map(as_bytes, wires))


def unpack_wires(data: Chunk) -> tuple[list[Tensor], Any]:
    """The wires may share the memory of `data`."""
    entries, notes, body = _read_header(data)
    values = torch.frombuffer(joined(body), dtype=torch.uint8)
    return [values[slice(*entries[f"slice/{n}"]["data_offsets"])] for n in range(len(entries))], notes


def _read_header(data: Chunk) -> tuple[dict[str, Any], Any, memoryview]:
    """The tensors' entries, the notes, and what follows them."""
    end = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(bytes(data[8:end]))
    return entries, json.loads(entries.pop("__metadata__")["notes"]), memoryview(data)[end:]


def pack_values(values: Tensor) -> memoryview:
    return pack_wires([values.view(torch.uint8)])


def unpack_values(data: Chunk, dtype: torch.dtype = torch.uint8) -> Tensor:
    return unpack_wires(data)[0][0].view(dtype)


def room_for(each: Slice, codec: Codec, device: torch.device | str = "cpu") -> Tensor:
    """Zeros, in whole blocks."""
    size = each.size + -each.size % codec.multiple
    if torch.device(device).type == "cpu":
        return torch.frombuffer(mapped(size * each.dtype.itemsize), dtype=each.dtype)
    return torch.zeros(size, dtype=each.dtype, device=device)


def encode(values: Tensor, codec: Codec, error: Tensor | None = None) -> Tensor:
    """Uses up the values."""
    if codec.is_lossless:
        return values.view(torch.uint8)
    wire = values.new_empty(1, codec.size(len(values), values.dtype), dtype=torch.uint8)
    codec.encode(values[None], wire, None if error is None else error[None])
    return wire[0]


def decode(wire: Tensor, each: Slice, codec: Codec) -> Tensor:
    """May share the wire's memory."""
    if codec.is_lossless:
        return wire.view(each.dtype)
    codec.decode(wire[None], (values := room_for(each, codec, wire.device))[None])
    return values


def read_merged(data: Chunk, each: Slice, codec: Codec, device: torch.device) -> Merged:
    """The wires hold one term of a sum for each share. The notes give the numbers of any further wires."""
    wires, notes = unpack_wires(data)
    terms = (decode(wire.to(device), each, codec).mul_(s) for wire, s in zip(wires, notes["shares"], strict=False))
    values = next(terms)
    for term in terms:
        values.add_(term)
    if "moved" in notes:
        is_moved = _unpack_mask(wires[notes["moved"]], len(values)).to(device)
        values.masked_fill_(is_moved.logical_and_(values == 0), _NEARLY_ZERO)
    if "brakes" not in notes:
        return Merged(values, notes, ())
    return Merged(
        values, notes, [part.clone().view(each.dtype) for part in wires[notes["brakes"]].chunk(len(each.spans))]
    )


def _pack_mask(mask: Tensor) -> Tensor:
    packed = zlib.compress(np.packbits(mask.numpy()).tobytes(), level=1)
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def _unpack_mask(wire: Tensor, size: int) -> Tensor:
    packed = zlib.decompressobj().decompress(as_bytes(wire), max_length=size // 8 + 1)
    return torch.from_numpy(np.unpackbits(np.frombuffer(packed, np.uint8), count=size).view(np.bool_))


def block_of(span: Span, model: RunModel) -> BlockKey:
    return span.name, span.start // model.row_size(span.name)


def moved_in(head: RunPosition) -> str:
    return union(*(member.moved for member in head.manifest.members))


class SyncMerge:
    """The tasks of the sync that led to `head`. `kept` and `brakes` are the global buffers and the brakes before it."""

    def __init__(
        self, model: RunModel, head: RunPosition, kept: NamedTensors, brakes: Brakes, device: torch.device
    ) -> None:
        self._model, self._plan, self._members, self._kept = model, head.plan, head.manifest.members, kept
        self._codec, self._rule = CODECS[head.plan.settings["compression"]](), rule_of(head.plan.settings)
        self._moved, self._ending, self._brakes, self._device = moved_in(head), head.ending, brakes, device

    def tasks(self) -> Iterator[MergeTask]:
        if senders := [member for member in self._members if member.has_buffers]:
            yield MergeTask(0, [(member, 0) for member in senders], partial(self._merge_buffers, senders))
        for target in self._model.sync_slices(self._moved, self._plan):
            sources = [(member, each) for member in self._members for each in self._sources(member, target)]
            numbers = [(member, each.number) for member, each in sources]
            yield MergeTask(target.number, numbers, partial(self._merge_slice, target, sources))

    def _sources(self, member: Marker, target: Slice) -> list[Slice]:
        """A member that has trained other parameters than the rest has cut its upload otherwise."""
        if member.moved == self._moved:
            return [target]
        return [each for each in self._model.sync_slices(member.moved, self._plan) if any(_common(each, target))]

    def _merge_slice(
        self, target: Slice, sources: Sequence[tuple[Marker, Slice]], uploads: Iterator[Chunk | None]
    ) -> Chunk:
        codec, total = self._codec, sum(member.samples for member in self._members)
        is_matrix = self._ending is Ending.NONE and bool(self._model.row_blocks(target.spans[0].name, self._rule))
        passes_on = len(sources) <= _PASSED_ON and all(each == target for _, each in sources)
        passes_on &= not (codec.is_lossless or is_matrix)
        mean, square, wires, shares, sound = room_for(target, codec), 0.0, [], [], set()
        for data, (member, each) in zip(uploads, sources, strict=True):
            if data is not None:
                wire, share = unpack_values(data), member.samples / total
                values = decode(wire, each, codec)
                for there, here in [(slice(each.size),) * 2] if each == target else _common(each, target):
                    square += share * _square(values[there])
                    mean[here].add_(values[there].mul_(share))
                sound.add(member.replica)
                wires += [wire] * passes_on
                shares += [share] * passes_on
        damaged = {member.replica: member.samples for member, _ in sources if member.replica not in sound}
        if damaged and sound:
            scale = total / (total - sum(damaged.values()))
            square, shares = square * scale, [share * scale for share in shares]
            mean.mul_(scale)
        notes: dict[str, Any] = {"norm": _square(mean), "square": square, "damaged": sorted(damaged)}
        extras = self._merge_matrices(target, mean, sound) if is_matrix and sound else {}
        if not wires:
            if self._rule.keeps_unmoved and codec.wants_error_feedback:
                extras["moved"] = _pack_mask(mean != 0)
            wires, shares = [encode(mean, codec)], [1.0]
        notes |= {"shares": shares} | {name: number for number, name in enumerate(extras, start=len(wires))}
        return pack_wires([*wires, *extras.values()], notes)

    def _merge_matrices(self, target: Slice, mean: Tensor, sound: set[int]) -> dict[str, Tensor]:
        """Merge the slice's blocks in place. Returns the wire of their brakes, if they have any."""
        samples = [member.samples for member in self._members if member.replica in sound]
        # Unequal shares average away as much noise as this many equal ones.
        replicas = sum(samples) ** 2 / sum(count**2 for count in samples)
        states = []
        for span in target.spans:
            matrix = mean[span.in_buffer].to(self._device).view(-1, self._model.row_size(span.name))
            states.append(self._rule.merge(matrix, replicas, self._brakes.get(block_of(span, self._model))))
            mean[span.in_buffer] = matrix.view(-1)
        advanced = [state for state in states if state is not None]
        return {"brakes": torch.cat(advanced).cpu().view(torch.uint8)} if advanced else {}

    def _merge_buffers(self, senders: Sequence[Marker], uploads: Iterator[Chunk | None]) -> bytes:
        changes = (
            (unpack(data)[0]["buffer"] if data else {}, member.samples)
            for data, member in zip(uploads, senders, strict=True)
        )
        samples = sum(member.samples for member in self._members)
        persistent = self._model.description["tensors"]
        return pack({"buffer": buffers.merge(changes, samples, self._kept, persistent.__contains__)})


def _common(source: Slice, target: Slice) -> Iterator[tuple[slice, slice]]:
    """The values that both hold, as ranges of each."""
    for there, here in ((a, b) for a in source.spans for b in target.spans if a.name == b.name):
        start, stop = max(there.start, here.start), min(there.stop, here.stop)
        if start < stop:
            first, second = (span.offset + start - span.start for span in (there, here))
            yield slice(first, first + stop - start), slice(second, second + stop - start)


def _square(values: Tensor) -> float:
    return torch.dot(values, values).item()
