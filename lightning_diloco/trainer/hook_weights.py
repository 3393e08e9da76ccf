"""Shows hooks the global weights, honours what they write, and says when the ranks' weights differ."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_diloco.comm.checksums import checksum, fingerprints
from lightning_diloco.comm.parts import Shard
from lightning_diloco.comm.tensors import local, reshard
from lightning_diloco.engine.loop import Loop
from lightning_diloco.engine.meetings import Flag, Header, agreed_flags
from lightning_diloco.names import listed
from lightning_diloco.replica.placement import persistent_buffers

_LIKELY_CAUSE = (
    "The likely cause is a callback or hook that swaps in weights of its own, such as an EMA, which has followed one "
    "replica's local weights. Use `EMAWeightAveraging`, or keep the average in frozen parameters, which are merged."
)


class HookWeights:
    def __init__(self, loop: Loop, rewrites: int) -> None:
        self._loop = loop
        # How often a hook has replaced the global weights.
        self.rewrites = rewrites
        self._is_validating = False
        # Set if hooks have put other weights than the global ones in for this validation.
        self._scored_fingerprint = 0

    @contextmanager
    def global_weights(self, hooks: str, is_validation: bool = False) -> Iterator[None]:
        """All ranks must come. `hooks` names what runs inside."""
        loop = self._loop
        if loop.finished or loop.swap.set_aside is not None:
            yield
            return
        self._is_validating, self._scored_fingerprint = is_validation, 0
        with loop.global_weights():
            yield
            written = loop.swap.written()
            flags = Flag.WEIGHTS_WRITTEN if written else Flag.NONE
            headers = loop.meet(f"the end of {hooks}", flags=flags, fingerprint=self._scored_fingerprint)
            self._check_scored_alike(headers)
            if is_written := bool(agreed_flags(headers) & Flag.WEIGHTS_WRITTEN):
                self._honour(written, hooks)
            if is_written or not is_validation:
                loop.swap.keep_written_buffers()
            elif undone := loop.weights.buffers.written():
                rank_zero_warn(
                    f"Validation wrote to the buffers {listed(undone)}. That is undone when it ends, so that it can't "
                    "change training. Write them in `on_train_epoch_end`, or keep such values in attributes."
                )

    def note_scored(self) -> None:
        """Call at a validation's first batch."""
        if self._loop.swap.written():
            parameters = [item.parameter for item in self._loop.weights.parameters]
            self._scored_fingerprint = 1 + checksum(fingerprints(parameters))

    def written_so_far(self) -> set[str]:
        """For a save inside the hooks. Weights that were only swapped in to be scored don't count."""
        written = set() if self._scored_fingerprint else self._loop.swap.written()
        if written or not self._is_validating:
            self._loop.swap.keep_written_buffers()
        return written

    def _check_scored_alike(self, headers: list[Header]) -> None:
        size = self._loop.groups.topology.ranks_per_replica
        if any(header.fingerprint != headers[rank % size].fingerprint for rank, header in enumerate(headers)):
            rank_zero_warn(f"The replicas scored different weights in validation. {_LIKELY_CAUSE}")

    def _honour(self, written: Collection[str], hooks: str) -> None:
        loop = self._loop
        by_rank = loop.groups.world.gather_objects(written)
        names = set().union(*by_rank)
        differing = self._differing({p.name: p.parameter for p in loop.weights.parameters if p.name in names})
        is_global = not differing and loop.rebase(names)
        loop.swap.keep_as_local(set().union(*(by_rank[rank] for rank in loop.groups.replica.ranks)))
        self.rewrites += is_global
        if not is_global:
            reason = "The ranks wrote different values" if differing else "One site can't replace the global weights"
            rank_zero_warn(
                f"{listed(names)} were written to in {hooks}. {reason}, so they count as local weights: the next sync "
                "averages the change and passes it through the outer optimizer."
            )
        elif min(loop.synced_at) < loop.steps:
            rank_zero_warn(
                f"{listed(names)} were written to in {hooks}, in the middle of a round. They are the global weights "
                "now, and their local steps since the last sync are lost. Write at a multiple of `sync_every` steps, "
                "or in `on_train_batch_end`."
            )

    def check_ranks_agree(self) -> None:
        weights = self._loop.weights
        reshard(weights.model)
        stage = self._loop.groups.position.stage
        buffers = {
            f"{name} (stage {stage})" if stage else name: b for name, b in persistent_buffers(weights.model).items()
        }
        if differing := self._differing({item.name: item.parameter for item in weights.parameters} | buffers):
            rank_zero_warn(f"After `fit` the ranks hold different values of {listed(differing)}. {_LIKELY_CAUSE}")

    def _differing(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """Those of which two ranks hold the same part with other values. Collective."""
        held = {(name, Shard.of(tensor).offset): tensor for name, tensor in tensors.items() if local(tensor).numel()}
        own = dict(zip(held, fingerprints(list(held.values())), strict=True))
        first: dict[tuple[str, tuple[int, ...]], int] = {}
        by_rank = self._loop.groups.world.gather_objects(own)
        return {part[0] for its in by_rank for part, value in its.items() if first.setdefault(part, value) != value}
