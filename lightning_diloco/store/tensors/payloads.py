"""The contents of a slice, and how the members' slices are merged into one.

Each slice is a safetensors file. A "wire" is a tensor of bytes in that file, such as the output of a codec.
"""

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
from lightning_diloco.storage.parts import Chunk
from lightning_diloco.store.bucket.records import Marker, RunPosition
from lightning_diloco.store.bucket.slices import RunModel, Slice, union
from lightning_diloco.store.bucket.spool import joined, mmap_zeros
from lightning_diloco.store.protocol.transfers import MergeTask
from lightning_diloco.weights.assignment import BlockKey
from lightning_diloco.weights.merging import WRITTEN, NamedTensors, merge

# Up to this many compressed uploads are passed on unchanged instead of being merged.
# A site then still downloads at most two payloads, and no value is rounded twice.
_MAX_PASSED_ON = 2
# Replaces a value that the codec has rounded to zero, because an exact zero means that no replica moved that weight.
_NEARLY_ZERO = 1e-30

Brakes = dict[BlockKey, Tensor]


class Merged(NamedTuple):
    """A merged slice, decoded from the bytes that its merger published. It has the same bits on every machine."""

    # The input of `Rule.update`.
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
    """Pack byte tensors in the format of `pack({"slice": ...})`, without the copies that safetensors makes."""
    ranges = pairwise(accumulate(map(len, wires), initial=0))
    entries = {
        f"slice/{n}": {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for n, (a, b) in enumerate(ranges)
    }
    header = json.dumps(entries | {"__metadata__": {"notes": json.dumps(notes)}}).encode()
    header += b" " * (-len(header) % 8)
    return joined(len(header).to_bytes(8, "little"), header, *map(as_bytes, wires))


def unpack_wires(data: Chunk) -> tuple[list[Tensor], Any]:
    """Return the wires and the notes of a slice. The wires may share the memory of `data`."""
    entries, notes, body = _read_header(data)
    values = torch.frombuffer(joined(body), dtype=torch.uint8)
    return [values[slice(*entries[f"slice/{n}"]["data_offsets"])] for n in range(len(entries))], notes


def _read_header(data: Chunk) -> tuple[dict[str, Any], Any, memoryview]:
    """Split a safetensors file into its tensors' entries, its notes, and the bytes after the header."""
    end = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(bytes(data[8:end]))
    return entries, json.loads(entries.pop("__metadata__")["notes"]), memoryview(data)[end:]


def pack_values(values: Tensor) -> memoryview:
    return pack_wires([values.view(torch.uint8)])


def unpack_values(data: Chunk, dtype: torch.dtype = torch.uint8) -> Tensor:
    return unpack_wires(data)[0][0].view(dtype)


def zeros_for(slice_: Slice, codec: Codec, device: torch.device | str = "cpu") -> Tensor:
    """Allocate zeros for a slice's values, padded to whole blocks of the codec."""
    size = slice_.size + -slice_.size % codec.multiple
    if torch.device(device).type == "cpu":
        return torch.frombuffer(mmap_zeros(size * slice_.dtype.itemsize), dtype=slice_.dtype)
    return torch.zeros(size, dtype=slice_.dtype, device=device)


def encode(values: Tensor, codec: Codec, error: Tensor | None = None) -> Tensor:
    """Encode the values as a wire. This may overwrite `values`, or return a view of them."""
    if codec.is_lossless:
        return values.view(torch.uint8)
    wire = values.new_empty(1, codec.size(len(values), values.dtype), dtype=torch.uint8)
    codec.encode(values[None], wire, None if error is None else error[None])
    return wire[0]


def decode(wire: Tensor, slice_: Slice, codec: Codec) -> Tensor:
    """Decode a wire into a slice's values. The result may share the wire's memory."""
    if codec.is_lossless:
        return wire.view(slice_.dtype)
    values = zeros_for(slice_, codec, wire.device)
    codec.decode(wire[None], values[None])
    return values


def read_merged(data: Chunk, slice_: Slice, codec: Codec, device: torch.device) -> Merged:
    """Decode a merged slice.

    Its values are the sum of the first wires, each weighted by its entry in `notes["shares"]`.
    `notes["moved"]` and `notes["brakes"]`, if present, are the positions of further wires.
    """
    wires, notes = unpack_wires(data)
    terms = (decode(wire.to(device), slice_, codec).mul_(s) for wire, s in zip(wires, notes["shares"], strict=False))
    values = next(terms)
    for term in terms:
        values.add_(term)
    if "moved" in notes:
        is_moved = _unpack_mask(wires[notes["moved"]], len(values)).to(device)
        values.masked_fill_(is_moved.logical_and_(values == 0), _NEARLY_ZERO)
    if "brakes" not in notes:
        return Merged(values, notes, ())
    brake_wires = wires[notes["brakes"]].chunk(len(slice_.spans))
    return Merged(values, notes, [part.clone().view(slice_.dtype) for part in brake_wires])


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
    """Builds the merge tasks of the sync that led to `head`.

    `kept` and `brakes` are the global buffers and the brakes before that sync.
    """

    def __init__(
        self, model: RunModel, head: RunPosition, kept: NamedTensors, brakes: Brakes, device: torch.device
    ) -> None:
        self._model = model
        self._plan = head.plan
        self._members = head.manifest.members
        self._kept = kept
        self._codec = CODECS[head.plan.settings["compression"]]()
        self._rule = rule_of(head.plan.settings)
        self._moved = moved_in(head)
        self._ending = head.ending
        self._brakes = brakes
        self._device = device

    def tasks(self) -> Iterator[MergeTask]:
        if senders := [member for member in self._members if member.has_buffers]:
            yield MergeTask(0, [(member, 0) for member in senders], partial(self._merge_buffers, senders))
        for target in self._model.sync_slices(self._moved, self._plan):
            sources = [(member, source) for member in self._members for source in self._sources(member, target)]
            numbers = [(member, source.number) for member, source in sources]
            yield MergeTask(target.number, numbers, partial(self._merge_slice, target, sources))

    def _sources(self, member: Marker, target: Slice) -> list[Slice]:
        """Return the member's slices that overlap `target`.

        A member that has trained a different set of parameters has cut its upload differently.
        """
        if member.moved == self._moved:
            return [target]
        return [
            source for source in self._model.sync_slices(member.moved, self._plan) if any(_overlaps(source, target))
        ]

    def _merge_slice(
        self, target: Slice, sources: Sequence[tuple[Marker, Slice]], uploads: Iterator[Chunk | None]
    ) -> Chunk:
        codec = self._codec
        total = sum(member.samples for member in self._members)
        is_matrix = self._ending is Ending.NONE and bool(self._model.row_blocks(target.spans[0].name, self._rule))
        passes_on = len(sources) <= _MAX_PASSED_ON and all(source == target for _, source in sources)
        passes_on &= not (codec.is_lossless or is_matrix)
        mean = zeros_for(target, codec)
        square = 0.0
        wires = []
        shares = []
        sound = set()
        for data, (member, source) in zip(uploads, sources, strict=True):
            if data is not None:
                wire = unpack_values(data)
                share = member.samples / total
                values = decode(wire, source, codec)
                overlaps = [(slice(source.size), slice(source.size))] if source == target else _overlaps(source, target)
                for in_source, in_target in overlaps:
                    square += share * _square(values[in_source])
                    mean[in_target].add_(values[in_source].mul_(share))
                sound.add(member.replica)
                if passes_on:
                    wires.append(wire)
                    shares.append(share)
        damaged = {member.replica: member.samples for member, _ in sources if member.replica not in sound}
        if damaged and sound:
            scale = total / (total - sum(damaged.values()))
            square = square * scale
            shares = [share * scale for share in shares]
            mean.mul_(scale)
        notes: dict[str, Any] = {"norm": _square(mean), "square": square, "damaged": sorted(damaged)}
        extras = self._merge_matrices(target, mean, sound) if is_matrix and sound else {}
        if not wires:
            if self._rule.keeps_unmoved and codec.wants_error_feedback:
                extras["moved"] = _pack_mask(mean != 0)
            wires = [encode(mean, codec)]
            shares = [1.0]
        notes |= {"shares": shares} | {name: number for number, name in enumerate(extras, start=len(wires))}
        return pack_wires([*wires, *extras.values()], notes)

    def _merge_matrices(self, target: Slice, mean: Tensor, sound: set[int]) -> dict[str, Tensor]:
        """Merge the slice's matrix blocks in place. Return the wire of their brakes, if they have any."""
        samples = [member.samples for member in self._members if member.replica in sound]
        # The effective number of replicas: so many equal shares would average away as much noise as these shares.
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
            (unpack(data)[0] if data else {}, member.samples) for data, member in zip(uploads, senders, strict=True)
        )
        samples = sum(member.samples for member in self._members)
        buffers, written = merge(changes, samples, self._kept)
        return pack({"buffer": buffers, WRITTEN: written})


def _overlaps(source: Slice, target: Slice) -> Iterator[tuple[slice, slice]]:
    """Yield the values that two slices have in common, as pairs of a range of `source` and a range of `target`."""
    for source_span, target_span in ((a, b) for a in source.spans for b in target.spans if a.name == b.name):
        start, stop = max(source_span.start, target_span.start), min(source_span.stop, target_span.stop)
        if start < stop:
            first, second = (span.offset + start - span.start for span in (source_span, target_span))
            yield slice(first, first + stop - start), slice(second, second + stop - start)


def _square(values: Tensor) -> float:
    return torch.dot(values, values).item()
