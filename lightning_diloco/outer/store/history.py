"""A run's outer state at any sync: a snapshot, and the manifests after it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from lightning_diloco.outer.store import records
from lightning_diloco.outer.store.ledger import Ledger
from lightning_diloco.outer.store.records import Manifest, Marker, Run, Snapshot, UnusableError


class State(Protocol):
    """The outer state, as far as the protocol knows it. It is never changed, so threads can share it."""

    @property
    def digest(self) -> str: ...
    def after(self, manifest: Manifest, payloads: Sequence[bytes]) -> Any: ...
    def dump(self) -> bytes: ...


Loader = Callable[[Run, bytes], State]


class Head(NamedTuple):
    """The state after `manifest`."""

    state: Any
    manifest: Manifest

    @property
    def next_index(self) -> int:
        return self.manifest.index + 1


def load(ledger: Ledger, run: Run, snapshot: Snapshot, loader: Loader) -> Head:
    return Head(loader(run, ledger.verified(snapshot.name("safetensors"), snapshot.checksum)), snapshot.manifest)


def payload_of(ledger: Ledger, index: int, marker: Marker) -> bytes:
    return ledger.verified(records.post_name(index, marker.replica, marker.incarnation, "payload"), marker.checksum)


def advance(ledger: Ledger, head: Head, known: Mapping[str, bytes] | None = None, strict: bool = True) -> Head | None:
    """Apply the next manifest, if there is one. `known` has payloads by checksum that need no download."""
    manifest = None if head.manifest.final else ledger.manifest(head.next_index)
    if manifest is None:
        return None
    if manifest.base != head.state.digest and (strict or manifest.final):
        raise UnusableError(f"the global weights here differ from the run's at step {head.manifest.step}")
    payloads = [(known or {}).get(m.checksum) or payload_of(ledger, manifest.index, m) for m in manifest.members]
    return Head(head.state.after(manifest, payloads), manifest)


def replay(ledger: Ledger, head: Head, strict: bool = True) -> Head:
    while later := advance(ledger, head, strict=strict):
        head = later
    return head
