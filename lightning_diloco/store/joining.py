"""Joins a site's ranks to a run: begins the run if it doesn't exist, and loads its state."""

import warnings
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch

from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.comm.checksums import checksum
from lightning_diloco.comm.groups import Groups
from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.names import listed
from lightning_diloco.replica.placement import align
from lightning_diloco.storage.clock import poll_intervals
from lightning_diloco.store import version1, version2
from lightning_diloco.store.bucket.files import RunFiles, probe
from lightning_diloco.store.bucket.records import FrozenSet, Profile, RunPlan, RunPosition, RunRecord
from lightning_diloco.store.bucket.slices import RunModel
from lightning_diloco.store.data.assignment import Assignment
from lightning_diloco.store.data.ledger import DataLedger, require_same_length
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.protocol.admission import Admission, first_manifest
from lightning_diloco.store.protocol.follower import Follower
from lightning_diloco.store.protocol.ranks import SingleRank
from lightning_diloco.store.protocol.site import Site
from lightning_diloco.store.reading import open_run
from lightning_diloco.store.stored_run import ReadableRun
from lightning_diloco.store.tensors.frozen_base import FrozenBase
from lightning_diloco.store.tensors.local_state import LocalState, require_same_model
from lightning_diloco.store.tensors.run_state import GLOBAL, RunState
from lightning_diloco.weights.global_weights import GlobalWeights

# The options that decide what a sync holds and when it is due. Sites must share these, and the rule's options.
_SHARED = ("sync_every", "compression", "fragments", "overlap_steps")


class Joining:
    """Joins a run. Its methods are collective, and `step` is the step of the site's checkpoint.

    After `enter`, the site takes `settings`, `follower`, `state`, `local_state` and `has_begun_run` from this object.
    """

    def __init__(
        self,
        site: Site,
        ranks: SingleRank,
        weights: GlobalWeights,
        groups: Groups,
        settings: Settings,
        step: int,
        assignment: Assignment | None,
    ) -> None:
        self._site = site
        self._ranks = ranks
        self._weights = weights
        self._groups = groups
        self.settings = settings
        self._step = step
        self._assignment = assignment
        self.has_begun_run = False
        self._optimizer = weights.rule.optimizer
        self.local_state = LocalState(weights, groups)
        self._model = RunModel(self.local_state.describe())
        self.state = RunState(self._model, ranks, self.local_state.hold, self._optimizer, weights.device)

    def enter(self, store: StoreExchange, shared: Mapping[str, Any], profile: Profile, front_end: FrontEnd) -> set[str]:
        """Join the run, and return the names of the parameters whose `G` has changed in doing so."""
        site = self._site
        ranks = self._ranks
        weights = self._weights
        state = self.state
        if run_settings := ranks.on_first(self._settings_of_run):
            self.settings = self.settings.with_saved_rule(run_settings)
        settings = {name: getattr(self.settings, name) for name in _SHARED} | self.settings.rule_options()
        settings |= {"replicas": store.expected_replicas, **shared}
        assignment = self._assignment
        if assignment:
            settings["max_epochs"] = assignment.max_epochs
        own = RunPlan(settings, dict(weights.fragment_of), self.settings.outer_bucket_mb or 8)
        first_step = front_end.first_global_step()
        check = partial(self._check, None if front_end.has_resumed() else first_step)
        step_samples = assignment.step_samples if assignment else 1
        admission = Admission(site, own, self._step, check, store.replicas is not None, step_samples)
        run, incarnation = ranks.on_first(lambda: (self._find_run(admission, profile), site.lease.incarnation))
        self.follower = Follower(site, ranks, state, incarnation)
        self._base = FrozenBase(weights, self._model, site, ranks, incarnation)
        if run is None:
            run = self._begin(admission, own, profile, first_step)
        state.digest = self._base.digest = version2.digest_of(run)
        if run.is_carried_over:
            site.files.use_migrated_folder()

        tracked = self._union_over_ranks(weights.tracked)
        state.start_from(self.local_state.global_buffers(), run.frozen)
        before = state.digests_by_name(tracked)
        # Parameters that a checkpoint has trained are expected to differ from their frozen values.
        trained = self._union_over_ranks(weights.buffers.changed_frozen) | (tracked if self._step else set())
        ranks.on_first(partial(check, run))
        self._match_frozen(run, self._base.lacking(run, run.frozen.keys() - trained))
        plan = ranks.on_first(partial(admission.agree_on_plan, run))
        if any(ranks.gather(plan.fragment_of != weights.fragment_of)):
            weights.overwrite_local()
            weights.reset(also=weights.tracked, fragment_of=plan.fragment_of)
        state.start_from(state.buffers, run.frozen)
        self.follower.join(run, plan)
        after = state.digests_by_name(self._union_over_ranks(weights.tracked))
        return {
            name
            for name, digests in after.items()
            if name not in before or digests.get(GLOBAL) != before[name].get(GLOBAL)
        }

    def _settings_of_run(self) -> dict[str, Any] | None:
        """Probe the store, and return the run's current settings, or None if there is no run yet."""
        site = self._site
        probe(site.files.store, site.token)
        run = open_run(RunFiles(site.files.store, site.files.clock, activity=site.files.activity))
        return run.overview().newest.plan.settings if run else None

    def _find_run(self, admission: Admission, profile: Profile) -> RunRecord | None:
        def check(run: ReadableRun) -> None:
            require_same_model(run.model.description, self._model.description, False, self._site.files.store.url())
            admission.check_can_join(run.overview().newest, is_alone=True)

        version1.migrate(self._site, check, self._optimizer, profile)
        return admission.find_run()

    def _check(self, first_step: int | None, run: RunRecord) -> None:
        url = self._site.files.store.url()
        require_same_model(run.model, self._model.description, self._step == run.origin.manifest.step == 0, url)
        ledger = run.origin.manifest.ledger
        if ledger and self._assignment and not self._assignment.may_change_length:
            require_same_length(ledger.order, self._assignment.ledger.order, url)
        if None not in (first_step, run.first_global_step) and first_step != run.first_global_step:
            raise ValueError(
                f"The run at {url} began at `global_step` {run.first_global_step}, and this site at {first_step}, "
                "which would shift its schedules. Start every site from the same ordinary checkpoint, or all without."
            )

    def _begin(self, admission: Admission, plan: RunPlan, profile: Profile, first_step: int | None) -> RunRecord:
        model = self._model
        tracked = self._union_over_ranks(self._weights.tracked)
        self.state.start_from(self.local_state.global_buffers(), {})
        self.state.gather_brakes(self._weights.brakes)
        head = RunPosition(
            first_manifest(self._site.replica, plan, self._step, model.mask(tracked), self._first_ledger(plan)), plan
        )
        origin = self.follower.snapshots.upload(head)
        frozen = self._base.digests(set(model.names) - tracked)
        own = RunRecord(
            dict(model.description), origin, frozen, profile, first_global_step=first_step, seed=_seed_checksum()
        )
        run = self._ranks.on_first(partial(admission.begin, own))
        self.has_begun_run = run.origin.folder == origin.folder
        if self.has_begun_run and run.frozen and self._base.is_small(run):
            self._base.upload(run.frozen.keys())
        return run

    def _first_ledger(self, plan: RunPlan) -> DataLedger | None:
        if (assignment := self._assignment) is None:
            return None
        round_samples = self.settings.sync_every * assignment.step_samples * assignment.ledger.order.shards
        return assignment.ledger.up_to(plan.max_epochs).dealt_ahead(round_samples, plan.max_epochs)

    def _match_frozen(self, run: RunRecord, differing: set[str]) -> None:
        """Refuse to join with these frozen parameters, unless they are small and another seed explains them."""
        has_other_seed = self._ranks.share(run.seed != _seed_checksum())
        if differing and has_other_seed and self._base.is_small(run):
            taken = self._base.take(differing, self._ranks.on_first(self._await_frozen))
            align([item for item in self._weights.parameters if item.name in taken], [], self._groups)
            self._weights.rebase(taken)
            self._weights.watch_frozen()
            self.state.forget_digests(taken)
            differing = differing - taken
            if taken and self._groups.rank == 0:
                warnings.warn(
                    f"The frozen {listed(taken)} differ from the run's, as this site's seed does. They now have the "
                    "run's values.",
                    stacklevel=1,
                )
        if differing:
            raise ValueError(
                f"The frozen {listed(differing)} differ from those of the run at {self._site.files.store.url()}. Load "
                "the same revision of the base model at every site. If they are drawn at random, use the same seed."
            )

    def _await_frozen(self) -> list[FrozenSet]:
        """Wait up to the grace time for the site that has just begun the run to store its frozen parameters."""
        clock = self._site.files.clock
        deadline = clock.now() + self._site.options.grace
        waits = poll_intervals(longest=1)
        while not (stored := self._base.stored()) and clock.now() < deadline:
            self._site.files.activity.will_wait("the frozen parameters", deadline - clock.now())
            clock.sleep(next(waits))
        return stored

    def _union_over_ranks(self, names: Collection[str]) -> set[str]:
        return set().union(*self._ranks.gather(set(names)))


def _seed_checksum() -> int:
    return checksum(torch.initial_seed())
