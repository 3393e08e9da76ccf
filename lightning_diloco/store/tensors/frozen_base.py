"""The parameters that were frozen when a run began. Sites compare their digests, and transfer only small ones."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor

from lightning_diloco.comm.buckets import MB
from lightning_diloco.comm.parts import Span
from lightning_diloco.comm.tensors import flat_views, local, local_reals, reshard
from lightning_diloco.replica.placement import LocalParameter
from lightning_diloco.storage.records import DamagedError
from lightning_diloco.store.bucket.records import FrozenSet, RunRecord
from lightning_diloco.store.bucket.slices import RunModel
from lightning_diloco.store.bucket.spool import DiskSpool
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.site import Site
from lightning_diloco.store.tensors.digests import DIGEST, Part
from lightning_diloco.store.tensors.local_state import real_shard
from lightning_diloco.store.tensors.routing import Router
from lightning_diloco.weights.global_weights import GlobalWeights

# Frozen parameters up to this total size may be drawn at random. They are stored when the run begins, and a site with
# another seed takes them, as DDP's ranks take rank 0's. Larger ones are a base model, which each site must load itself.
SMALL_BYTES = MB


class FrozenBase:
    """Compares, uploads and downloads a site's frozen parameters. Its methods are collective.

    Tensor subclasses, such as quantized weights, have no plain bytes to compare, so each site keeps its own.
    """

    def __init__(
        self, weights: GlobalWeights, model: RunModel, site: Site, ranks: SingleRank, incarnation: int
    ) -> None:
        self._weights = weights
        self._model = model
        self._site = site
        self._ranks = ranks
        self._job = (site.replica, incarnation)
        self.digest = DIGEST

    def digests(self, names: Collection[str]) -> dict[str, str]:
        def part_of(item: LocalParameter) -> Part:
            values = local_reals(item.parameter).reshape(-1)
            return Part(values, real_shard(item.parameter), 0, self._model.shapes[item.name])

        return self.digest.of(((item.name, part_of(item)) for item in self._held(names)), self._ranks)

    def lacking(self, run: RunRecord, names: Collection[str]) -> set[str]:
        """Return the names of the frozen parameters whose values at this site differ from the run's."""
        return {name for name, digest in self.digests(run.frozen.keys() & names).items() if digest != run.frozen[name]}

    def is_small(self, run: RunRecord) -> bool:
        sizes = (self._model.size(name) * self._model.dtypes[name].to_real().itemsize for name in run.frozen)
        return sum(sizes) <= SMALL_BYTES

    def upload(self, names: Collection[str]) -> None:
        """Store the frozen parameters of a run that this site has begun."""
        transfers = self._site.transfers
        held = self._held(names)
        spool = DiskSpool()
        mask = self._model.mask(names)
        router = self._router(held)
        slices = self._model.frozen_slices(mask)

        def read(position: int, where: slice, out: Tensor) -> None:
            out.copy_(local_reals(held[position].parameter).reshape(-1)[where])

        router.gather_into(spool, slices, read)
        record = FrozenSet(*self._job, 1, mask, len(slices))
        self._ranks.on_each(partial(transfers.upload, record.folder, spool))
        self._ranks.on_first(partial(self._site.files.write, f"{record.folder}.json", record.dump()))

    def stored(self) -> list[FrozenSet]:
        """List the sets of frozen parameters in the store. Not collective."""
        return self._site.files.intact_records(FrozenSet, "frozen")

    def take(self, names: Collection[str], stored: Sequence[FrozenSet]) -> set[str]:
        """Download the named parameters that are stored, and return their names.

        Only the first rank that holds each shard receives the values.
        """
        taken: set[str] = set()
        for record in stored:
            if wanted := set(self._model.named(record.parameters)) & set(names) - taken:
                with suppress(DamagedError):
                    self._take(record, wanted)
                    taken |= wanted
        return taken

    def _take(self, record: FrozenSet, names: set[str]) -> None:
        def write(position: int, where: slice, values: Tensor) -> None:
            with flat_views([local_reals(held[position].parameter)]) as (flat,):
                flat[where].copy_(values)

        held = self._held(names)
        all_slices = self._model.frozen_slices(record.parameters)
        slices = [slice_ for slice_ in all_slices if any(span.name in names for span in slice_.spans)]
        numbers = [slice_.number for slice_ in slices if self._ranks.owner(slice_.number) == self._ranks.rank]
        spool = self._ranks.on_each(partial(self._site.transfers.download, record.folder, numbers))
        router = self._router(held)
        router.scatter_from(spool, slices, write)

    def _router(self, held: list[LocalParameter]) -> Router:
        spans = [Span(item.name, 0, local_reals(item.parameter).numel(), 0) for item in held]
        shards = [real_shard(item.parameter) for item in held]
        return Router(self._ranks, self._model.shapes, list(zip(shards, spans, strict=True)))

    def _held(self, names: Collection[str]) -> list[LocalParameter]:
        reshard(self._weights.model)
        own = (item for item in self._weights.parameters if item.name in names and item.holders.rank == 0)
        return [item for item in own if type(local(item.parameter)) is Tensor]
