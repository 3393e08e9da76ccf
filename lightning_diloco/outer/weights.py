"""A model's global weights, by fragment."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.placement import Placed, reshard
from lightning_diloco.outer.buffers import Buffers, Values
from lightning_diloco.outer.codecs import CODECS
from lightning_diloco.outer.schedule import assign_fragments
from lightning_diloco.outer.segment import Segment, outer_dtype
from lightning_diloco.outer.settings import Settings


class GlobalWeights:
    """`G` for every parameter that has been trainable, and the global buffers. Frozen parameters cost nothing.

    `owner` and `split` are passed on to each `Segment`.
    """

    def __init__(
        self,
        model: nn.Module,
        placed: Sequence[Placed],
        groups: Groups,
        settings: Settings,
        owner: tuple[int, int],
        split: bool = True,
    ) -> None:
        self.model, self.placed = model, list(placed)
        self._settings, self._owner, self._split = settings, owner, split
        self.codec = CODECS[settings.compression]()
        self.buffers = Buffers(model)
        # Planned on the unsplit model, so that a replica's layout doesn't change the result.
        sizes: dict[bool, dict[str, int]] = {True: {}, False: {}}
        own = [(p.name, p.parameter.requires_grad, p.parameter.numel() * p.parameter.element_size()) for p in placed]
        for stage in groups.pipeline.gather_objects(own):
            for name, trainable, size in stage:
                sizes[trainable][name] = size
        self.trainable_bytes = sum(sizes[True].values())
        self.fragment_of = assign_fragments(sizes[True], sizes[False], settings.fragments)
        # The local shares and buffers, while the model shows the global ones.
        self.hidden: tuple[dict[Segment, Tensor], Values] | None = None
        self.start_over()

    def start_over(self, also: Collection[str] = (), cohorts: Mapping[str, int] | None = None) -> None:
        """Take the model's weights as `G`: the trainable ones, and those named in `also`."""
        self.fragments: list[list[Segment]] = [[] for _ in range(self._settings.fragments)]
        self._untracked = list(self.placed)
        # Names that were trainable at some step since their fragment last left.
        self.trained: set[str] = set()
        # Parameters that were unfrozen together share segments. A resume must form the same ones, to round alike.
        self.cohorts: dict[str, int] = {}
        wanted = [item for item in self.placed if item.parameter.requires_grad or item.name in also]
        cohort_of = {item.name: (cohorts or {}).get(item.name, 0) for item in wanted}
        for cohort in sorted(set(cohort_of.values())):
            self._track([item for item in wanted if cohort_of[item.name] == cohort])

    @property
    def segments(self) -> list[Segment]:
        return [segment for fragment in self.fragments for segment in fragment]

    def note_trainable(self) -> None:
        """Call before each inner step, while a parameter that was just unfrozen is still equal in all replicas."""
        self.trained.update(item.name for item in self.placed if item.parameter.requires_grad)
        if unfrozen := [item for item in self._untracked if item.parameter.requires_grad]:
            self._track(unfrozen)

    def note_moved(self) -> None:
        """Count as trained what is trainable or differs from `G`, for a fragment that has to leave a second time."""
        self.note_trainable()
        for segment in self.segments:
            for span, part in segment.local_parts(0, len(segment.weights)):
                if not part.equal(segment.weights[span.in_range].to(part)):
                    self.trained.add(span.placed.name)

    def depart(self, fragment: int) -> list[str]:
        """Get a fragment ready for its exchange, and name the parameters that take part."""
        reshard(self.model)
        known = {id(item.parameter) for item in self.placed}
        if new := [name for name, parameter in self.model.named_parameters() if id(parameter) not in known]:
            raise ValueError(
                f"The parameters {', '.join(new)} were added or replaced after the replicas were set up, and can't be "
                "synced. Create them earlier, under a Trainer in `setup` or `configure_model`, and unfreeze them later."
            )
        moving = []
        for segment in self.fragments[fragment]:
            names = {item.name for item in segment.placed}
            segment.resting = names - self.trained
            moving += sorted(names & self.trained)
            self.trained -= names
            segment.stage()
        return sorted(moving)

    def overwrite_local(self) -> None:
        """`x = G`, for every parameter and buffer."""
        reshard(self.model)
        for segment in self.segments:
            segment.write_local(segment.weights)
        self.buffers.write_local(self.buffers.kept)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Put `G` into the model, and the local weights back afterwards."""
        if self.hidden is not None:
            yield
            return
        reshard(self.model)
        self.hidden = shares, buffers = {s: s.read_local() for s in self.segments}, self.buffers.read_local()
        self.overwrite_local()
        # Not restored after an error, which may be one rank's alone: restoring is collective.
        yield
        self.hidden = None
        reshard(self.model)
        for segment, share in shares.items():
            segment.write_local(share)
        self.buffers.write_local(buffers)

    def state_dict(self) -> dict[str, Any]:
        """The `state_dict` that an unsharded model would have with `G` in it. Collective over the replica."""
        state = self.model.state_dict()
        if self.hidden is not None:
            return state
        live = {_identity(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        tensors = {key: _identity(value) for key, value in state.items() if isinstance(value, Tensor)}
        if not live.issuperset(tensors.values()):  # an override or a hook has made copies of the local weights
            with self.shown():
                return deepcopy(self.model.state_dict())
        kept = self.buffers.kept
        values = {_identity(item.parameter): value for s in self.segments for item, value in s.global_parameters()}
        values |= {_identity(buffer): kept[name] for name, buffer in self.model.named_buffers() if name in kept}
        state.update({key: values[its] for key, its in tensors.items() if its in values and state[key].numel()})
        return state

    def _track(self, placed: list[Placed]) -> None:
        alike: dict[tuple[int, tuple[int, ...], str], list[Placed]] = {}
        # Sorted, because the stages that share a parameter list it in different orders.
        for item in sorted(placed, key=lambda item: item.name):
            if not torch.is_floating_point(item.parameter):
                raise TypeError(f"Parameter {item.name} is {item.parameter.dtype}. Store it as real numbers.")
            key = (self.fragment_of[item.name], item.holders.ranks, str(outer_dtype(item.parameter)))
            alike.setdefault(key, []).append(item)
        for key in sorted(alike):
            self.fragments[key[0]].append(Segment(alike[key], self._settings, self.codec, self._owner, self._split))
        self.cohorts |= dict.fromkeys((item.name for item in placed), len(self.cohorts))
        tracked = set(placed)
        self._untracked = [item for item in self._untracked if item not in tracked]


def _identity(tensor: Tensor) -> tuple:
    """What a tensor has in common with its detached self."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
