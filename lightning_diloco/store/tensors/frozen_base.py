"""The parameters that a run began without. Sites compare digests of them, and move only what differs."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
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
from lightning_diloco.store.tensors.digests import digests_of
from lightning_diloco.store.tensors.local_state import real_shard
from lightning_diloco.store.tensors.routing import Router
from lightning_diloco.weights.global_weights import GlobalWeights

# So little is stored with the run at once, which costs less than asking for it and lets `export` give the whole model.
SMALL_BYTES = MB


class FrozenBase:
    """Collective. Tensor subclasses, such as quantized ones, have no bytes to compare, and are each site's own."""

    def __init__(
        self, weights: GlobalWeights, model: RunModel, site: Site, ranks: SingleRank, incarnation: int
    ) -> None:
        self._weights, self._model, self._site, self._ranks = weights, model, site, ranks
        self._job, self._serial = (site.replica, incarnation), 0
        self._given: set[str] = set()

    def digests(self, names: Collection[str]) -> dict[str, str]:
        return digests_of(((item.name, local_reals(item.parameter)) for item in self._held(names)), self._ranks)

    def lacking(self, run: RunRecord, names: Collection[str]) -> set[str]:
        """Those whose values here are not the run's."""
        return {name for name, digest in self.digests(run.frozen.keys() & names).items() if digest != run.frozen[name]}

    def give_if_small(self, run: RunRecord) -> None:
        size = sum(self._model.size(name) * self._model.dtypes[name].to_real().itemsize for name in run.frozen)
        if size <= SMALL_BYTES:
            self._ranks.wait(self.give(run, run.frozen.keys()))

    def give(self, run: RunRecord, names: Collection[str]) -> "Future[None] | None":
        """Start to upload those that still have the run's values here. Returns the upload, if there is one."""
        names = set(names) - self._given - self.lacking(run, names)
        if not names:
            return None
        self._given, self._serial, transfers = self._given | names, self._serial + 1, self._site.transfers
        held, spool, mask = self._held(names), DiskSpool(), self._model.mask(names)
        router = self._router(held)
        slices = self._model.frozen_slices(mask)

        def read(position: int, where: slice, out: Tensor) -> None:
            out.copy_(local_reals(held[position].parameter).reshape(-1)[where])

        def upload() -> None:
            transfers.upload(record.folder, spool)
            if self._ranks.rank == 0 and transfers.await_uploads(record.folder, len(slices), lambda: False):
                self._site.files.write(f"{record.folder}.json", record.dump())

        router.gather_into(spool, slices, read)
        record = FrozenSet(*self._job, self._serial, mask, len(slices))
        return self._ranks.clock.submit(upload)

    def stored(self) -> list[FrozenSet]:
        """Not collective."""
        return self._site.files.sound_records(FrozenSet, "frozen")

    def take(self, names: Collection[str], stored: Sequence[FrozenSet]) -> set[str]:
        """Write the run's values to the first holder of each of these that is stored. Returns their names."""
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
        slices = [
            s for s in self._model.frozen_slices(record.parameters) if any(span.name in names for span in s.spans)
        ]
        numbers = [each.number for each in slices if self._ranks.owner(each.number) == self._ranks.rank]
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
