"""Runs hooks on the global weights, keeps the weights that they write, and warns when the ranks' weights differ."""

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
from lightning_diloco.replica.placement import shared_buffers

_LIKELY_CAUSE = (
    "The likely cause is a callback or hook that swaps in weights of its own, such as an EMA, which has followed one "
    "replica's local weights. Use `EMAWeightAveraging`, or keep the average in frozen parameters, which are merged."
)


class HookWeights:
    def __init__(self, loop: Loop, rewrites: int) -> None:
        self._loop = loop
        # How often a hook has replaced the global weights.
        self.rewrites = rewrites
        # A checksum of the weights that hooks have swapped in for this validation, or 0 if they swapped in none.
        self._scored_fingerprint = 0

    @contextmanager
    def global_weights(self, hooks: str, survives_errors: bool = False) -> Iterator[None]:
        """Put the global weights into the model while hooks run. Every rank must enter this context.

        `hooks` names the hooks in messages. `survives_errors` is for a call after whose error training may go on.
        """
        loop = self._loop
        if loop.finished or loop.swap.parked_local is not None:
            yield
            return
        self._scored_fingerprint = 0
        with loop.global_weights(survives_errors):
            yield
            written = loop.swap.written()
            flags = Flag.WEIGHTS_WRITTEN if written else Flag.NONE
            headers = loop.meet(f"the end of {hooks}", flags=flags, fingerprint=self._scored_fingerprint)
            self._check_scored_alike(headers)
            if agreed_flags(headers) & Flag.WEIGHTS_WRITTEN:
                self._keep_written(written, hooks)
            loop.swap.keep_written_buffers()

    def note_scored(self) -> None:
        """Record a checksum of any weights that hooks have swapped in. Call it at a validation's first batch."""
        if self._loop.swap.written():
            parameters = [item.parameter for item in self._loop.weights.parameters]
            self._scored_fingerprint = 1 + checksum(fingerprints(parameters))

    def written_so_far(self) -> set[str]:
        """Return the names of the parameters that the running hooks have written, for a save inside those hooks.

        Weights that were swapped in only for validation don't count.
        """
        if self._scored_fingerprint:
            return set()
        self._loop.swap.keep_written_buffers()
        return self._loop.swap.written()

    def _check_scored_alike(self, headers: list[Header]) -> None:
        size = self._loop.groups.topology.ranks_per_replica
        if any(header.fingerprint != headers[rank % size].fingerprint for rank, header in enumerate(headers)):
            rank_zero_warn(f"The replicas scored different weights in validation. {_LIKELY_CAUSE}")

    def _keep_written(self, written: Collection[str], hooks: str) -> None:
        """Keep the weights that hooks have written.

        They become the global weights if all ranks wrote the same values and the run allows it.
        Otherwise they count as local weights, and the next sync takes their mean.
        """
        loop = self._loop
        by_rank = loop.groups.world.gather_objects(written)
        names = set().union(*by_rank)
        differing = self._differing({p.name: p.parameter for p in loop.weights.parameters if p.name in names})
        is_global = not differing and loop.rebase(names)
        loop.swap.keep_as_local(set().union(*(by_rank[rank] for rank in loop.groups.replica.ranks)))
        self.rewrites += is_global
        if not is_global:
            loop.writes.add(names)
        elif min(loop.synced_at) < loop.steps:
            rank_zero_warn(
                f"{listed(names)} were written to in {hooks}, in the middle of a round. They are the global weights "
                "now, and their local steps since the last sync are lost. Write at a multiple of `sync_every` steps, "
                "or in `on_train_batch_end`."
            )

    def check_ranks_agree(self, broadcast_buffers: bool) -> None:
        weights = self._loop.weights
        reshard(weights.model)
        stage = self._loop.groups.position.stage
        suffix = f" (stage {stage})" if stage else ""
        buffers = {name + suffix: buffer for name, buffer in shared_buffers(weights.model, broadcast_buffers).items()}
        if differing := self._differing({item.name: item.parameter for item in weights.parameters} | buffers):
            rank_zero_warn(f"After `fit` the ranks hold different values of {listed(differing)}. {_LIKELY_CAUSE}")

    def _differing(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """Return the names of the tensors for which two ranks hold different values of the same shard.

        Every rank must call this.
        """
        held = {(name, Shard.of(tensor).offset): tensor for name, tensor in tensors.items() if local(tensor).numel()}
        own = dict(zip(held, fingerprints(list(held.values())), strict=True))
        first: dict[tuple[str, tuple[int, ...]], int] = {}
        differing: set[str] = set()
        for rank_fingerprints in self._loop.groups.world.gather_objects(own):
            for (name, offset), fingerprint in rank_fingerprints.items():
                if first.setdefault((name, offset), fingerprint) != fingerprint:
                    differing.add(name)
        return differing
