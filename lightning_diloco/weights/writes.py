"""Trained parameters that the user's code writes too: clamps, masks, resets and rollbacks.

The outer rule would extrapolate such a write, and a codec would round it.
So a parameter that was written travels with the buffers, and its exact mean replaces the rule's result.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_diloco.comm.tensors import local
from lightning_diloco.weights.merging import NamedTensors
from lightning_diloco.weights.write_watch import WriteWatch

# A parameter that is written in two syncs within this many rounds is taken to have a constraint.
_RECURRING_ROUNDS = 3


class Writes:
    def __init__(self) -> None:
        # The parameters that have a `G`. The dict is replaced when they change.
        self.parameters: Mapping[str, Tensor] = {}
        # Returns the names of the parameters whose sync is due so many steps from now.
        self.due_in: Callable[[int], Collection[str]] = lambda _: ()
        self._watch = WriteWatch()
        # False while no known optimizer makes the steps, because then every step would look like a write.
        self.is_watching = False
        self._has_ever_stepped = False
        self._has_stepped = False
        # How far the sample has been written and stepped since `end_step`.
        self._written_size: Tensor | float = 0.0
        self._stepped_size: Tensor | float = 0.0
        # All replicas agree on these two: the round in which each parameter was last merged as written, and the
        # parameters that are always sent, because their constraint may not bite in every round and replica.
        self._merged_in: dict[str, int] = {}
        self._constrained: set[str] = set()
        # A clamp that follows the step also follows the sync, so `G` itself can be one step out of bounds.
        # These are the parameters that have just been merged, and their values once the user's code has seen them.
        self._just_merged: set[str] = set()
        self.shown: NamedTensors = {}

    def before_optimizer(self) -> None:
        if self._watch.is_on:
            self._written_size = self._written_size + self._watch.stop()
            if self._just_merged:
                self.shown |= self.read(self._just_merged)

    def after_optimizer(self, *_: Any) -> None:
        self.is_watching = self._has_stepped = self._has_ever_stepped = True
        self._just_merged = set()
        # The loop has yet to count this step, so the gap that begins now leads to the step after the next.
        self._stepped_size = self._stepped_size + self._watch.start(self.parameters, self.due_in(2))

    def end_step(self) -> tuple[Tensor | float, Tensor | float]:
        """Return how far the sample was written and stepped in the step that the loop is about to count."""
        if not self._has_stepped and self.is_watching:  # the step was skipped, or made by an unknown optimizer
            self._watch.cancel()
            self.is_watching = self._has_ever_stepped
            self.restart()
        sizes = self._written_size, self._stepped_size
        self._written_size = self._stepped_size = 0.0
        self._has_stepped = False
        return sizes

    def note_pending(self) -> None:
        """Look at the gap so far, as before a sync."""
        with self.ignored():
            pass

    def restart(self) -> None:
        if self.is_watching:
            self._watch.start(self.parameters, self.due_in(1))

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """Don't count what is written inside this context. It is for the package's own writes."""
        was_on = self._watch.is_on
        self.before_optimizer()
        try:
            yield
        finally:
            if was_on:
                self.restart()

    def add(self, names: Collection[str]) -> None:
        self._watch.written().update(self.parameters.keys() & names)

    def take(self, names: Collection[str]) -> set[str]:
        """Return which of these parameters must be sent as written, and forget their writes."""
        written = self._watch.written()
        taken = (written | self._constrained).intersection(names)
        written.difference_update(names)
        return taken

    def unsent(self, names: Collection[str], round_number: int) -> NamedTensors:
        """Copy the parameters that were written while their sync was in flight. Applying it would undo the write.

        A recurring write needs no protection, because it comes again.
        """
        written = self._watch.written().intersection(names)
        return self.read({name for name in written if not self._recurs(name, round_number)})

    def note_merged(self, synced: Collection[str], written: Collection[str], round_number: int) -> None:
        """Record a sync of the `synced` parameters, of which `written` were merged as written."""
        self._constrained |= {name for name in written if self._recurs(name, round_number)}
        self._merged_in |= dict.fromkeys(written, round_number)
        self._just_merged = self._just_merged.difference(synced).union(written)
        self.forget_shown(synced)

    def forget_shown(self, names: Collection[str]) -> None:
        self.shown = {name: value for name, value in self.shown.items() if name not in names}

    def _recurs(self, name: str, round_number: int) -> bool:
        return name in self._merged_in and round_number - self._merged_in[name] <= _RECURRING_ROUNDS

    def read(self, names: Collection[str]) -> NamedTensors:
        return {name: local(self.parameters[name]).to("cpu", copy=True) for name in sorted(names)}

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            local(self.parameters[name]).copy_(value)

    def release(self) -> None:
        self.before_optimizer()
        self._watch.release()

    def state_dict(self) -> dict[str, Any]:
        self.note_pending()
        return {
            "written": dict.fromkeys(sorted(self._watch.written()), True),
            "merged_in": dict(self._merged_in),
            "constrained": dict.fromkeys(sorted(self._constrained), True),
            "just_merged": dict.fromkeys(sorted(self._just_merged), True),
            "shown": dict(self.shown),
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Restore what `state_dict` returned. Entries for other stages' parameters, or other shards, are dropped."""
        own = {kind: {n: v for n, v in named.items() if n in self.parameters} for kind, named in state.items()}
        self._watch.written().clear()
        self.add(own["written"])
        self._merged_in = own["merged_in"]
        self._constrained = set(own["constrained"])
        self._just_merged = set(own["just_merged"])
        self.shown = {name: v for name, v in own["shown"].items() if v.shape == local(self.parameters[name]).shape}

    @property
    def written_size(self) -> float:
        return float(self._written_size)

    def restore_sizes(self, written_size: float) -> None:
        self._written_size = written_size
