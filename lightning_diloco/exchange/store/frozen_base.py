"""The parameters that a run began without. Sites compare digests of them, and move only what differs."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from torch import Tensor

from lightning_diloco.comm.buckets import MB
from lightning_diloco.comm.tensors import flat_views, local, local_reals, reshard
from lightning_diloco.exchange.store.conversion import extent_of
from lightning_diloco.exchange.store.digests import digests_of
from lightning_diloco.exchange.store.records import FrozenSet, RunRecord, UnusableError
from lightning_diloco.exchange.store.routing import Router
from lightning_diloco.exchange.store.site import Site
from lightning_diloco.exchange.store.slices import RunModel
from lightning_diloco.exchange.store.spool import DiskSpool
from lightning_diloco.exchange.store.team import Team
from lightning_diloco.outer.global_weights import GlobalWeights
from lightning_diloco.replica.placement import LocalParameter

# So little is stored with the run at once, which costs less than asking for it and lets `export` give the whole model.
SMALL_BYTES = MB


class FrozenBase:
    """Collective. Tensor subclasses, such as quantized ones, have no bytes to compare, and are each site's own."""

    def __init__(self, weights: GlobalWeights, model: RunModel, site: Site, team: Team, incarnation: int) -> None:
        self._weights, self._model, self._site, self._team = weights, model, site, team
        self._job, self._serial = (site.replica, incarnation), 0
        self._given: set[str] = set()

    def digests(self, names: Collection[str]) -> dict[str, str]:
        return digests_of(((item.name, local_reals(item.parameter)) for item in self._held(names)), self._team)

    def lacking(self, run: RunRecord, names: Collection[str]) -> set[str]:
        """Those whose values here are not the run's."""
        return {name for name, digest in self.digests(run.frozen.keys() & names).items() if digest != run.frozen[name]}

    def give_if_small(self, run: RunRecord) -> None:
        size = sum(self._model.size(name) * self._model.dtypes[name].to_real().itemsize for name in run.frozen)
        if size <= SMALL_BYTES:
            self._team.wait(self.give(run, run.frozen.keys()))

    def give(self, run: RunRecord, names: Collection[str]) -> "Future[None] | None":
        """Start to upload those that still have the run's values here. Returns the upload, if there is one."""
        names = set(names) - self._given - self.lacking(run, names)
        if not names:
            return None
        self._given, self._serial, transfers = self._given | names, self._serial + 1, self._site.transfers
        held, spool, mask = self._held(names), DiskSpool(), self._model.mask(names)
        router = Router(self._team, self._model.shapes, [*map(extent_of, held)])
        slices = self._model.frozen_slices(mask)

        def read(position: int, where: slice, out: Tensor) -> None:
            out.copy_(local_reals(held[position].parameter).reshape(-1)[where])

        def upload() -> None:
            transfers.upload(record.folder, spool)
            if self._team.rank == 0 and transfers.await_uploads(record.folder, len(slices), lambda: False):
                self._site.files.write(f"{record.folder}.json", record.dump())

        router.gather_into(spool, slices, read)
        record = FrozenSet(*self._job, self._serial, mask, len(slices))
        return self._team.clock.submit(upload)

    def stored(self) -> list[FrozenSet]:
        """Not collective."""
        return self._site.files.sound_records(FrozenSet, "frozen")

    def take(self, names: Collection[str], stored: Sequence[FrozenSet]) -> set[str]:
        """Write the run's values to the first holder of each of these that is stored. Returns their names."""
        taken: set[str] = set()
        for record in stored:
            if wanted := set(self._model.named(record.parameters)) & set(names) - taken:
                with suppress(UnusableError):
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
        numbers = [each.number for each in slices if self._team.owner(each.number) == self._team.rank]
        spool = self._team.on_each(partial(self._site.transfers.download, record.folder, numbers))
        router = Router(self._team, self._model.shapes, [*map(extent_of, held)])
        router.scatter_from(spool, slices, write)

    def _held(self, names: Collection[str]) -> list[LocalParameter]:
        reshard(self._weights.model)
        own = (item for item in self._weights.parameters if item.name in names and item.holders.rank == 0)
        return [item for item in own if type(local(item.parameter)) is Tensor]
