"""A model's global weights, by fragment."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_diloco.algorithm.codecs import CODECS
from lightning_diloco.algorithm.guard import Movement
from lightning_diloco.algorithm.memory import Workspace
from lightning_diloco.algorithm.rule import Rule
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.tensors import local, local_reals, reshard
from lightning_diloco.names import listed
from lightning_diloco.replica.placement import LocalParameter, private_names
from lightning_diloco.weights.assignment import Block, BlockKey, assign_blocks, blocks_of
from lightning_diloco.weights.buffers import Buffers
from lightning_diloco.weights.frozen import OptimizedParameters
from lightning_diloco.weights.merging import WRITTEN, Changes, NamedTensors
from lightning_diloco.weights.segment import Ownership, Segment, outer_dtype
from lightning_diloco.weights.writes import Writes


class GlobalWeights:
    """Holds the global buffers, and `G` for every parameter that has been trainable. Frozen parameters need no `G`."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[LocalParameter],
        groups: Groups,
        settings: Settings,
        ownership: Ownership,
        is_staged: bool = False,
    ) -> None:
        self.model = model
        self.parameters = list(parameters)
        self.is_staged = is_staged
        self.device = next(model.parameters(), torch.empty(0)).device
        self._settings = settings
        self.schedule = settings.schedule
        self._ownership = ownership
        self.codec = CODECS[settings.compression]()
        self.rule = settings.rule
        self.buffers = Buffers(model, {item.name: item.parameter for item in parameters}, groups.data)
        self.writes = Writes()
        self._replica = groups.replica
        self._workspace = Workspace()
        # Fragments are planned on the unsplit model, so that a replica's layout doesn't change the result.
        sizes: dict[bool, dict[str, int]] = {True: {}, False: {}}
        own = [
            (p.name, p.parameter.requires_grad, p.parameter.numel() * p.parameter.element_size()) for p in parameters
        ]
        for stage in groups.pipeline.gather_objects(own):
            for name, trainable, size in stage:
                sizes[trainable][name] = size
        self.trainable_bytes = sum(sizes[True].values())
        self._sizes = sizes[True], sizes[False]
        self.fragment_of = self.schedule.assign_fragments(*self._sizes)
        # None if the optimizers are not all known. Any parameter that requires a gradient then counts as trained.
        self._optimized: OptimizedParameters | None = None
        self.is_first_replica = groups.position.replica == 0
        self.reset()

    def reset(
        self,
        also: Collection[str] = (),
        unfreeze_groups: Mapping[str, int] | None = None,
        fragment_of: Mapping[str, int] | None = None,
        trained: Collection[str] = (),
    ) -> None:
        """Take the model's weights as `G`: the trainable ones, and those named in `also`."""
        self.fragment_of |= fragment_of or {}
        self.fragments: list[list[Segment]] = [[] for _ in range(self.schedule.fragments)]
        self._untracked = list(self.parameters)
        # The brake state of each of `own_blocks`, from its first merge on.
        self.brakes: dict[BlockKey, Tensor] = {}
        # The parameters that have been trainable at some step since their fragment was last sent.
        self.trained = set(trained)
        self._idle = list(self.parameters)
        # Parameters that were unfrozen together share segments.
        # A resumed run must form the same segments, so that it rounds in the same way.
        self.unfreeze_groups: dict[str, int] = {}
        trainable = set(self._trainable(self.parameters))
        wanted = [item for item in self.parameters if item in trainable or item.name in also]
        self.writes.parameters = {}
        group_of = {item.name: (unfreeze_groups or {}).get(item.name, 0) for item in wanted}
        for unfreeze_group in sorted(set(group_of.values())):
            self._track([item for item in wanted if group_of[item.name] == unfreeze_group])
        # Segments that were made during training, and whose `G` the replicas have yet to compare.
        self.unconfirmed: set[Segment] = set()
        self.watch_frozen()

    def take_over(self, previous: "GlobalWeights") -> None:
        """Continue from `previous` in this layout. The model must hold the previous `G`, with no sync in flight."""
        self._optimized = previous._optimized
        self.writes = previous.writes
        self.reset(
            previous.tracked,
            previous.unfreeze_groups,
            self.schedule.assign_fragments(*previous._sizes),
            previous.trained,
        )
        unconfirmed = {name for segment in previous.unconfirmed for name in segment.names}
        self.unconfirmed = {segment for segment in self.segments if unconfirmed.intersection(segment.names)}
        self.buffers = previous.buffers

    def ddp_bytes(self, steps: int, replicas: int) -> float:
        """Return what each replica would send in so many steps, if it averaged its gradients with the others'."""
        return steps * self.trainable_bytes * 2 * (replicas - 1) / replicas

    def watch_frozen(self) -> None:
        """Watch the parameters that have no `G`, and assume that all replicas share their current values."""
        self.buffers.watch({item.name: item.parameter for item in self._untracked})

    def train_only(self, optimized: OptimizedParameters) -> None:
        """Treat parameters that no optimizer steps as frozen, even if they require a gradient.

        Call this before the first step.
        """
        before = self._trainable(self.parameters)
        self._optimized = optimized
        if self._trainable(self.parameters) != before:
            self.reset()

    def _trainable(self, items: list[LocalParameter], is_stepping: bool = False) -> list[LocalParameter]:
        """Select what an optimizer can move. At its step, that includes a frozen parameter that has a gradient."""
        found = [
            item for item in items if item.parameter.requires_grad or (is_stepping and item.parameter.grad is not None)
        ]
        if not found or self._optimized is None:
            return found
        optimized = self._optimized.ids()
        return [item for item in found if id(item.parameter) in optimized]

    @property
    def segments(self) -> list[Segment]:
        return [segment for fragment in self.fragments for segment in fragment]

    @property
    def tracked(self) -> set[str]:
        """The parameters that have a `G`."""
        return {name for segment in self.segments for name in segment.names}

    def own_blocks(self) -> list[Block]:
        """Return the blocks whose brakes this rank keeps.

        In one job, they are the blocks that the rank merges. At a site, they are those whose first holder it is.
        """
        if not self._ownership.sends_updates:
            held = [item for segment in self.segments if segment.holders.rank == 0 for item in segment.parameters]
            return blocks_of(held, self.rule)
        owned = (s for s in self.segments if s.assignment and s.assignment.owner == self._ownership.owner)
        return [block for segment in owned for block, _ in segment.block_ranges(0, len(segment.weights))]

    def take_brakes(self, brakes: Mapping[BlockKey, Tensor]) -> None:
        self.brakes = {block.key: brakes[block.key] for block in self.own_blocks() if block.key in brakes}

    def follow_rule(self, rule: Rule) -> None:
        """Switch to another rule. Only a site can, because its layout is the same under every rule."""
        assert not self._ownership.sends_updates
        self.rule = rule

    def global_parameters(self) -> Iterator[tuple[LocalParameter, Tensor]]:
        """Yield `G` for each parameter's shard, in the parameter's dtype, on the shard's first holder.

        Collective over the replica.
        """
        parts: dict[LocalParameter, list[tuple[int, Tensor]]] = {}
        for segment in self.segments:
            for item, where, values in segment.global_parts():
                parts.setdefault(item, []).append((where.start, values))
        for item, found in parts.items():
            blocks = [values for _, values in sorted(found, key=lambda part: part[0])]
            whole = blocks[0] if len(blocks) == 1 else torch.cat([block.cpu() for block in blocks])
            reals = local_reals(item.parameter)
            whole = whole.view(reals.shape).to(reals.dtype)
            yield item, torch.view_as_complex(whole.clone()) if item.parameter.is_complex() else whole

    def note_trainable(self, is_stepping: bool = False) -> None:
        """Record which parameters are trainable, and give a `G` to any that were just unfrozen.

        Call this before each backward pass and inner step, while such a parameter is still equal in all replicas.
        """
        if not self._idle or not (found := self._trainable(self._idle, is_stepping)):
            return
        self.trained.update(item.name for item in found)
        self._idle = [item for item in self._idle if item.name not in self.trained]
        if unfrozen := [item for item in found if item.name not in self.writes.parameters]:
            before = set(self.segments)
            self._track(unfrozen)
            self.unconfirmed |= set(self.segments) - before

    def track(self, names: Collection[str]) -> None:
        """Give a `G` to these parameters, which another replica has begun to train."""
        if wanted := [item for item in self._untracked if item.name in names]:
            reshard(self.model)
            self._track(wanted)

    def note_moved(self) -> None:
        """Mark as trained every parameter that is trainable or differs from `G`, so a fragment can be sent again."""
        self.note_trainable()
        for segment in self.segments:
            self.trained |= segment.moved()

    def take_in_copies(self) -> None:
        """Treat `baseline = deepcopy(policy)` as a write to the old baseline, which no optimizer has ever moved.

        That baseline has a `G` if the optimizer was given all parameters. Its tensors take their places again.
        """
        reshard(self.model)
        if self._optimized is None:
            return
        for name, new in list(self.model.named_parameters()):
            old = self.writes.parameters.get(name, new)
            # A replacement that gets gradients is meant to be trained, and is refused at the sync.
            is_copy = old is not new and type(old) is type(new) and old.shape == new.shape and new.grad is None
            if is_copy and id(new) not in self._optimized.ids() and id(old) in self._optimized.never_stepped():
                local(old).copy_(local(new))
                path, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(path), attribute, old)

    def prepare_sync(self, fragment: int) -> list[tuple[str, int]]:
        """Get a fragment ready for its sync. Return the name and unfreeze group of each parameter that takes part."""
        self.take_in_copies()
        frozen: dict[str, Any] = self.buffers.frozen_now()
        for item in self._untracked:
            item.parameter = frozen.get(item.name, item.parameter)
        known = {id(item.parameter) for item in self.parameters}
        unknown = [name for name, parameter in self.model.named_parameters() if id(parameter) not in known]
        if new := [name for name in unknown if name not in private_names(self.model)]:
            raise ValueError(
                f"The parameters {listed(new)} were added or replaced after the replicas were set up, and can't be "
                "synced. Create them earlier, under a Trainer in `setup` or `configure_model`, and unfreeze them later."
            )
        moving = set()
        for segment in self.fragments[fragment]:
            segment.prepare_sync(self.trained, self.rule)
            moving |= self.trained.intersection(segment.names)
            if segment.frozen_names:
                self.writes.add(segment.frozen_names & segment.moved())
        self.trained -= moving
        self._idle = [item for item in self.parameters if item.name not in self.trained]
        return sorted((name, self.unfreeze_groups[name]) for name in moving)

    def names_in(self, fragments: Collection[int]) -> set[str]:
        return {name for fragment in fragments for segment in self.fragments[fragment] for name in segment.names}

    def take_changes(self, fragment: int) -> Changes:
        """Return what bypasses the rule in a fragment's sync. Collective over the replica."""
        changes = self.buffers.prepare_sync() if fragment == self.schedule.last_fragment else {}
        # A write may show in only one of a parameter's shards.
        by_rank = self._replica.gather_objects(self.writes.take(self.names_in([fragment])))
        written = set().union(*by_rank) & self.writes.parameters.keys()
        return {kind: named for kind, named in (changes | {WRITTEN: self.writes.read(written)}).items() if named}

    def movement(self, fragment: int) -> Movement:
        """Measure how far this rank's share has moved. Call this after `prepare_sync`.

        The norm is NaN or infinite if the weights are.
        """
        segments = [segment for segment in self.fragments[fragment] if len(segment.weights)]
        found = [value for segment in segments for value in segment.movement(self._workspace)]
        if not found:
            return Movement()
        weights_squared = torch.stack([segment.estimate_square() for segment in segments]).sum(0, keepdim=True)
        # The sums and the maxima of the tiles take turns.
        weights_square, *values = torch.cat([weights_squared, *found]).tolist()
        norm = math.sqrt(sum(values[::2]))
        return Movement(norm, math.sqrt(max([0.0, *values[1::2]])), weights_norm=math.sqrt(weights_square))

    def apply(self, fragments: Collection[int], merged: NamedTensors, step: int) -> None:
        """Complete `x = G` for fragments whose sync has ended. The last fragment also brings the buffers.

        A blocking sync has written each rank's share already, so the shares only remain to be spread.
        `merged` has the buffers, and the means of the parameters that were written.
        """
        for fragment in sorted(fragments):
            reshard(self.model)
            for segment in self.fragments[fragment]:
                segment.apply()
        names = self.names_in(fragments)
        written = {name: value for name, value in merged.items() if name in names}
        if written:
            for segment in self.segments:
                segment.set_global(written)
                segment.drop_momentum(written.keys())
        self.writes.write(written)
        self.writes.note_merged(names, written.keys(), self.schedule.round_of(step))
        if self.schedule.last_fragment in fragments:
            self.buffers.adopt(merged)

    def write_shares(self, fragments: Collection[int]) -> None:
        """Copy `G` into this rank's share of `x`, after `G` was updated in place. `apply` then spreads the shares."""
        reshard(self.model)
        for fragment in fragments:
            for segment in self.fragments[fragment]:
                segment.write_share(0, segment.weights)

    def rebase(self, names: Collection[str]) -> None:
        """Make these parameters' current values the new `G`. The values must be the same in all replicas."""
        for segment in self.segments:
            segment.read_named(names, segment.weights)
            segment.drop_momentum(names)
        self.writes.forget_shown(names)

    def clear_error_feedback(self) -> None:
        for segment in self.segments:
            for bucket in segment.buckets:
                if bucket.sent_error is not None:
                    bucket.sent_error.zero_()

    def leave_device(self) -> None:
        self.writes.release()
        self._workspace = Workspace()
        for segment in self.segments:
            segment.leave_device()

    def overwrite_local(self) -> None:
        """Set `x = G` for every parameter and buffer."""
        reshard(self.model)
        for segment in self.segments:
            segment.write_local(segment.weights)
        self.writes.write(self.writes.shown)
        self.writes.take(self.writes.parameters)  # what was written is gone
        self.buffers.write_local(self.buffers.global_values)

    def _track(self, parameters: list[LocalParameter]) -> None:
        by_segment_key: dict[tuple[int, tuple[int, ...], str], list[LocalParameter]] = {}
        # Sorted, because the stages that share a parameter list it in different orders.
        for item in sorted(parameters, key=lambda item: item.name):
            key = (self.fragment_of[item.name], item.holders.ranks, str(outer_dtype(item.parameter)))
            by_segment_key.setdefault(key, []).append(item)
        ownership = self._ownership
        build = partial(
            Segment, settings=self._settings, codec=self.codec, ownership=ownership, is_staged=self.is_staged
        )
        for (fragment, holders, _), items in sorted(by_segment_key.items(), key=lambda entry: entry[0]):
            blocks = blocks_of(items, self.rule) if ownership.sends_updates else []
            matrices = {block.source for block in blocks}
            if others := [item for item in items if item not in matrices]:
                self.fragments[fragment].append(build(others))
            block_groups = assign_blocks(
                blocks, ownership.owners, len(holders), self._settings.outer_bucket_mb, first=fragment
            )
            for assignment, block_group in block_groups.items():
                sources = [block.source for block in block_group]
                self.fragments[fragment].append(build(sources, assignment=assignment, blocks=block_group))
        known = self.buffers.release([item.name for item in parameters])
        if known:
            for segment in self.segments:
                segment.set_global(known)
        self.unfreeze_groups |= dict.fromkeys((item.name for item in parameters), len(self.unfreeze_groups))
        self.writes.parameters = {**self.writes.parameters, **{item.name: item.parameter for item in parameters}}
        tracked = set(parameters)
        self._untracked = [item for item in self._untracked if item not in tracked]
