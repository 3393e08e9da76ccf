"""Takes a site's ranks into a run: begins it if nobody has, and gives them its state. Collective."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_diloco.comm.groups import Groups
from lightning_diloco.exchange.store.admission import Admission, first_manifest
from lightning_diloco.exchange.store.carry_over import carry_over
from lightning_diloco.exchange.store.conversion import Holdings, require_same_model
from lightning_diloco.exchange.store.follower import Follower
from lightning_diloco.exchange.store.frozen_base import FrozenBase
from lightning_diloco.exchange.store.profiles import Driver
from lightning_diloco.exchange.store.records import FrozenSet, Head, Need, Profile, RunPlan, RunRecord, UnusableError
from lightning_diloco.exchange.store.run_files import RunFiles, probe
from lightning_diloco.exchange.store.run_state import RunState
from lightning_diloco.exchange.store.site import Site
from lightning_diloco.exchange.store.slices import RunModel
from lightning_diloco.exchange.store.team import Team
from lightning_diloco.exchange.store.version1 import OldRun
from lightning_diloco.names import listed
from lightning_diloco.outer.global_weights import GlobalWeights
from lightning_diloco.outer.settings import Settings
from lightning_diloco.replica.placement import align

# The options that decide what a sync holds, and when. The rule's come on top.
_SHARED = ("sync_every", "compression", "fragments", "overlap_steps")


class Joining:
    """After `enter` it has the parts that the site goes on with. `step` is that of the site's checkpoint."""

    def __init__(
        self, site: Site, team: Team, weights: GlobalWeights, groups: Groups, settings: Settings, step: int
    ) -> None:
        self._site, self._team, self._weights, self._groups = site, team, weights, groups
        self.settings, self._step, self._optimizer = settings, step, weights.rule.optimizer
        self.holdings = Holdings(weights, groups)
        self._model = RunModel(self.holdings.describe())
        self.state = RunState(self._model, team, self.holdings.hold, self._optimizer, weights.device)

    def enter(self, shared: Mapping[str, Any], profile: Profile, driver: Driver) -> set[str]:
        """Returns the parameters whose `G` is no longer the one that the site came with."""
        site, team, weights, state = self._site, self._team, self._weights, self.state
        if of_run := team.on_first(self._settings_of_run):
            self.settings = self.settings.continuing(of_run)
        settings = {name: getattr(self.settings, name) for name in _SHARED} | self.settings.rule_options()
        own = RunPlan(settings | dict(shared), dict(weights.fragment_of), self.settings.outer_bucket_mb or 8)
        first_step = driver.first_global_step()
        admission = Admission(site, own, self._step, partial(self._check, None if driver.has_resumed() else first_step))
        run, incarnation = team.on_first(lambda: (self._find_run(admission, profile), site.lease.incarnation))
        self.follower = Follower(site, team, state, incarnation)
        self.base = FrozenBase(weights, self._model, site, team, incarnation)
        if run is None:
            run = self._begin(admission, own, profile, driver.hparams_name, first_step)
        if run.is_carried_over:
            site.files.carried_over()
        plan = team.on_first(partial(admission.settle_plan, run))

        tracked = self._anywhere(weights.tracked)
        state.start_from(self.holdings.global_buffers(), run.frozen)
        before = state.digests_by_name(tracked)
        # A checkpoint's weights have moved on from the frozen values, and that is as it should be.
        candidates = run.frozen.keys() - self._anywhere(weights.buffers.moving) - (tracked if self._step else set())
        lacking = self.base.lacking(run, candidates)
        lacking -= self._take(lacking, team.on_first(self.base.stored) if lacking else [])
        if any(team.gather(plan.fragment_of != weights.fragment_of)):
            weights.overwrite_local()
            weights.start_over(also=weights.tracked, fragment_of=plan.fragment_of)
        state.start_from(state.buffers, run.frozen)
        self.follower.join(run, plan)
        self._ask_for(lacking)
        after = state.digests_by_name(self._anywhere(weights.tracked))
        return {name for name, its in after.items() if name not in before or its.get("") != before[name].get("")}

    def _settings_of_run(self) -> dict[str, Any] | None:
        """Those under which the run goes on, if there is one already."""
        site = self._site
        probe(site.files.store, site.token)
        files = RunFiles(site.files.store, site.files.clock, activity=site.files.activity)
        if files.version() == 1:
            with suppress(UnusableError):  # another job may be carrying it over
                return OldRun(files).plan.settings
        run = files.run()
        return files.newest_head(run).plan.settings if run else None

    def _find_run(self, admission: Admission, profile: Profile) -> RunRecord | None:
        files = self._site.files
        if files.version() == 1:
            old_files = RunFiles(files.store, files.clock)
            try:
                old = OldRun(old_files)
                require_same_model(old.model.description, self._model.description, False, files.store.url())
                admission.require_fit(old.head(old.manifests([])[0][-1]), is_alone=True)
                carry_over(self._site, old, old_files, self._optimizer, profile)
            except UnusableError:
                if old_files.version() == 1:  # or else another job has carried it over meanwhile
                    raise
            files.carried_over()
        return admission.find_run()

    def _check(self, first_step: int | None, run: RunRecord) -> None:
        url = self._site.files.store.url()
        require_same_model(run.model, self._model.description, self._step == run.origin.manifest.step == 0, url)
        if None not in (first_step, run.first_global_step) and first_step != run.first_global_step:
            raise ValueError(
                f"The run at {url} began at `global_step` {run.first_global_step}, and this site at {first_step}, "
                "which would shift its schedules. Start every site from the same ordinary checkpoint, or none from one."
            )

    def _begin(
        self, admission: Admission, plan: RunPlan, profile: Profile, hparams_name: str | None, first_step: int | None
    ) -> RunRecord:
        model, tracked = self._model, self._anywhere(self._weights.tracked)
        self.state.start_from(self.holdings.global_buffers(), {})
        self.state.gather_brakes(self._weights.brakes)
        head = Head(first_manifest(self._site.replica, plan, self._step, model.mask(tracked)), plan)
        origin, frozen = self.follower.snapshots.upload(head), self.base.digests(set(model.names) - tracked)
        own = RunRecord(dict(model.description), origin, frozen, profile, hparams_name, first_step)
        run = self._team.on_first(partial(admission.begin, own))
        if run.origin.folder == origin.folder:
            self.base.give_if_small(run)
        return run

    def _take(self, names: set[str], stored: list[FrozenSet]) -> set[str]:
        if taken := self.base.take(names, stored):
            align([item for item in self._weights.parameters if item.name in taken], [], self._groups)
            self._weights.rebase(taken)
            self._weights.watch_frozen()
            self.state.forget_digests(taken)
        return taken

    def _ask_for(self, lacking: set[str]) -> None:
        """Until a live site has stored them, or the run's state has come to hold them."""
        team, follower, tried = self._team, self.follower, list[FrozenSet]()

        def ask() -> bool:
            need, what = Need(self._model.mask(lacking)), f"a site to store the frozen {listed(lacking)}"
            return has_come() or follower.needs.ask(need, what, has_come)

        def has_come() -> bool:
            return self.base.stored() != tried

        while lacking:
            lacking -= {*self._model.named(follower.head.manifest.tracked), *team.share(list(self.state.buffers))}
            if not lacking:
                return
            if not team.on_first(ask):
                raise ValueError(
                    f"The frozen {listed(lacking)} differ from those of the run at {self._site.files.store.url()}, "
                    "and no site is alive that has the run's. Load the same base model here, or start such a site too."
                )
            tried = team.on_first(self.base.stored)
            lacking -= self._take(lacking, tried)
            follower.catch_up()

    def _anywhere(self, names: Collection[str]) -> set[str]:
        return set().union(*self._team.gather(set(names)))
