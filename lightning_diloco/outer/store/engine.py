"""The outer loop of a site. Its first rank holds the whole outer state, and alone reads and writes the store."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from lightning_diloco.comm.groups import Groups, together
from lightning_diloco.comm.placement import Placed, align, same_bits
from lightning_diloco.outer.buffers import Values
from lightning_diloco.outer.engine import Engine
from lightning_diloco.outer.exchange import DivergedError, Sync, Transfer
from lightning_diloco.outer.header import Flag
from lightning_diloco.outer.settings import Settings
from lightning_diloco.outer.store import model as bridge
from lightning_diloco.outer.store.agent import Agent, start_agent
from lightning_diloco.outer.store.crew import Crew, PreemptedError
from lightning_diloco.outer.store.exchange import StoreExchange
from lightning_diloco.outer.store.history import Head
from lightning_diloco.outer.store.records import DIFFERENT, DIVERGED, EMPTY, Manifest, Marker, checksum
from lightning_diloco.outer.store.site import NoneFiniteError, Origin, Site
from lightning_diloco.outer.store.tensors import encode_payload, pack
from lightning_diloco.outer.weights import GlobalWeights

log = logging.getLogger("lightning_diloco")


@dataclass
class StoreSync(Sync):
    # The samples that the sync accepted, by replica.
    samples: dict[int, int] = field(default_factory=dict)


class Sent(NamedTuple):
    """A sync that this site has launched. Only the first rank has its `result`."""

    due: float
    result: "Future[Head] | None"
    sync: int
    is_finite: bool = True
    size: int = 0


class News(NamedTuple):
    """What the first rank tells the others of a new head."""

    manifest: Manifest
    # The fragments that become `x = G`.
    fragments: set[int]
    parameters: set[str]
    fragment_of: dict[str, int]
    buffers: Values
    norm_squared: float
    drift_squared: float


class StoreEngine(Engine):
    """Call `join` before the first step. `steps` follows the run, and `skipped` counts by how much it has jumped.

    `in_flight` stays empty: a sync that has left lives in the store, so that saving never waits for another site.
    """

    def __init__(
        self,
        exchange: StoreExchange,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        placed: Sequence[Placed],
        groups: Groups,
        settings: Settings,
    ) -> None:
        if any(item.holders.size != groups.world.size for item in placed):
            raise ValueError("`StoreExchange` needs the whole model on every rank of a site. Use DDP or ZeRO-1 in it.")
        if len(set(groups.world.gather_objects((exchange.replica, exchange.replicas)))) > 1:
            raise ValueError("The ranks of this job differ in `replica` or `replicas`. They number jobs, not ranks.")
        self._store = exchange
        super().__init__(model, optimizers, placed, groups, settings)
        self.crew = Crew(self.groups, exchange.grace_seconds)
        # What this rank has trained on since each fragment last became `x = G`.
        self.samples = [0] * self.settings.fragments
        self.skipped = self.first_batch = 0
        # Whether some site has asked the run to end, and the last manifest that was applied.
        self.is_ending = False
        self.manifest = Manifest(-1, 0, "")
        self._agent: Agent | None = None
        self._head: Head | None = None
        self._sent: deque[Sent] = deque()
        self._next_sync = 0
        self._has_joined = self._is_hurried = self._is_lagging = self._is_finishing = False
        self._stepped_at: float | None = None

    def join(self, shared: Mapping[str, Any]) -> None:
        """Enter the run at its current step. `shared` holds further settings that all sites must agree on."""
        self.in_flight.clear()
        result = None
        if self.groups.rank == 0:
            self._agent = start_agent(self._store, self.settings, self.rule)
            settings = {**self.settings.summary(), "replicas": self.num_replicas, **shared}
            del settings["outer_backend"], settings["outer_bucket_mb"]
            result = self._agent.submit(partial(self._enter, self._agent.site, settings))
        self._adopt(result, leave_on=Flag.PREEMPT)  # a requeue needs a checkpoint, and waits for the first step
        self._has_joined = True
        with self._blocking():
            align(self.weights.placed, [], self.groups)  # spreads the frozen parameters
        if self.steps >= self._step_of(self._next_sync) + self.settings.sync_every and not self.manifest.final:
            raise ValueError(
                f"This site's checkpoint is from step {self.steps}, but the run at {self._store.url} is only at step "
                f"{self.manifest.step}. Start without the checkpoint to join that run, or use a new URL."
            )
        # The checkpoint may date from a wait for a sync, which has used up `trained` and the error feedback already.
        self.weights.note_moved()
        for fragment in self._due():
            self._zero_error_feedback()
            self._launch(fragment)
        with suppress(PreemptedError):  # the first step comes back to this wait
            self._apply_until(self.steps)

    def note_samples(self, samples: int) -> None:
        self.samples = [earlier + samples for earlier in self.samples]

    def step(self) -> list[Sync]:
        """A site that sees a round closing without it jumps to the round's end, and sends what it has so far."""
        closing, can_apply, has_failed = self.crew.agree(*self._watch())
        if has_failed:
            self._adopt(self._submit(lambda site: None))  # raises on every rank
        applied = self._apply_until(math.inf) if closing or can_apply else []
        self._is_hurried = bool(closing)
        self._skip_to(closing - 1)
        applied += super().step()
        self._stepped_at = time.perf_counter()
        return applied

    def finish(self) -> list[Sync]:
        """Also ends the run, for all sites."""
        self._is_finishing = True
        applied = super().finish()
        self.abandon_round()
        return applied

    def abandon_round(self) -> None:
        self.finished = False
        if self._has_joined and not self.manifest.final:
            self._sent.append(Sent(math.inf, self._submit(partial(Site.end, step=self.steps)), self._next_sync))
            self._apply_until(math.inf)
        super().abandon_round()

    def wait(self) -> None:
        for segment in self.weights.segments if self._head else ():
            bridge.show_optimizer(segment, self._head.state)  # type: ignore[union-attr]

    def close(self) -> None:
        super().close()
        if self._agent is not None:
            self._agent.close()

    def _connect(self, model: nn.Module, placed: Sequence[Placed]) -> None:
        self.replica, self.num_replicas = self._store.replica, self._store.replicas
        # A payload is encoded at its launch, so overlap needs no second copy of the pseudo-gradient.
        unstaged = replace(self.settings, overlap_steps=0)
        self.weights = GlobalWeights(model, placed, self.groups, unstaged, owner=(0, 1), split=False)

    def _step_of(self, sync: int) -> int:
        rounds, fragment = divmod(sync, self.settings.fragments)
        return rounds * self.settings.sync_every + (fragment + 1) * self.settings.sync_every // self.settings.fragments

    def _syncs_due(self, first: int) -> int:
        return len(list(takewhile(lambda sync: self._step_of(sync) <= self.steps, count(first))))

    def _due(self, finishing: bool = False) -> list[int]:
        """Fragments always take turns, so that sites which disagree on the step still agree on a sync's fragment."""
        syncs = len(super()._due(finishing)) if finishing else max(self._syncs_due(self._next_sync), self._is_hurried)
        return [(self._next_sync + n) % self.settings.fragments for n in range(0 if self.manifest.final else syncs)]

    def _send(self, transfer: Transfer) -> None:
        sync, result, payload = self._next_sync, None, b""
        headers, samples = zip(*self.groups.replica.gather_objects((transfer.header, self.samples)), strict=True)
        marker = Marker(
            self.replica,
            0,
            min(self.steps, self._step_of(sync)),
            samples=sum(its[transfer.fragment] for its in samples),
            stop=self._is_finishing or any(header.flags & Flag.STOP for header in headers),
            loss_sum=sum(header.loss_sum for header in headers),
            loss_count=sum(header.loss_count for header in headers),
            first_batch=self.first_batch,
        )
        is_finite = all(header.finite for header in headers)
        if self._agent is not None and self._head is not None:
            marker.pace = self._agent.pace
            if not all(bridge.holds(segment, self._head.state) for segment in transfer.segments):
                marker.excuse = DIFFERENT
            elif not (is_finite and marker.samples):
                marker.excuse = EMPTY if is_finite else DIVERGED
            else:
                payload = encode_payload(transfer.segments, transfer.changed_buffers, self.weights.codec)
            names = [item.name for segment in transfer.segments for item in segment.placed]
            digests = {name: self._head.state.digests.get(name) for name in names}
            result = self._submit(partial(_offer, sync=sync, marker=marker, payload=payload, digests=digests))
        self._sent.append(Sent(self.steps + self.settings.overlap_steps, result, sync, is_finite, len(payload)))
        self._next_sync, self._is_lagging = sync + 1, self._is_hurried

    def _receive(self, step: float) -> Sync | None:
        if not self._sent or self._sent[0].due > step:
            return None
        sent, news = self._sent[0], self._adopt(self._sent[0].result)
        manifest, members = news.manifest, news.manifest.members
        while self._sent and (self._sent[0].sync <= manifest.index or manifest.final):
            self._sent.popleft()
        if manifest.final:
            return None
        if self.replica not in (member.replica for member in members) or manifest.index > sent.sync:
            self._zero_error_feedback()
        diverged = {marker.replica for marker in manifest.left_out if marker.excuse == DIVERGED}
        return StoreSync(
            manifest.index % self.settings.fragments,
            manifest.step,
            diverged=tuple(sorted(diverged if sent.is_finite else diverged | {self.replica})),
            loss_sum=sum(member.loss_sum for member in members),
            loss_count=sum(member.loss_count for member in members),
            norm_squared=news.norm_squared,
            drift_squared=news.drift_squared,
            bytes_sent=sent.size,
            samples={member.replica: member.samples for member in members},
        )

    def _watch(self) -> tuple[int, bool, bool]:
        """On the first rank: the step to jump to, whether to apply early, and whether the agent has failed."""
        agent = self._agent
        if agent is None:
            return 0, False, False
        if self._stepped_at is not None:
            agent.note_step(time.perf_counter() - self._stepped_at)
        # Only now, so that nobody waits for a site that can't step.
        if agent.site.has_to_announce:
            agent.submit(agent.site.announce)
        # With overlap, a site that lags might never reach the step at which a sync is due.
        can_apply = self._is_lagging and any(self._sent) and all(s.result and s.result.done() for s in self._sent)
        return agent.closing_step(self._next_sync, self.steps + 1), can_apply, agent.failure is not None

    def _skip_to(self, step: int) -> None:
        self.skipped += max(0, step - self.steps)
        self.steps = max(step, self.steps)

    def _submit(self, job: Callable[[Site], None]) -> "Future[Head] | None":
        return None if self._agent is None else self._agent.submit(partial(job, self._agent.site))

    def _enter(self, site: Site, settings: dict[str, Any]) -> None:
        """Runs on the agent's thread, while the training thread waits."""
        weights, model = self.weights, bridge.describe(self.weights)
        frozen = bridge.frozen_parameters(weights)
        packed = pack({"frozen": {name: value.to("cpu", copy=True) for name, value in frozen.items()}})
        site.join(
            partial(bridge.require_same_run, settings=settings, model=model, step=self.steps, url=self._store.url),
            lambda: Origin(
                settings, model, self._syncs_due(0), self.steps, bridge.initial_state(weights, self.rule), packed
            ),
        )
        if checksum(packed) != site.run.frozen_checksum:
            for name, value in bridge.read_frozen(site.ledger, site.run).items():
                if name in frozen:
                    frozen[name].copy_(value)

    def _adopt(self, result: "Future[Head] | None", leave_on: Flag = Flag.PREEMPT | Flag.REQUEUE) -> News:
        """Wait for the agent's result, and make the model follow it."""
        with self._blocking():
            self.crew.wait(result, None if self._agent is None else self._agent.site, leave_on)
        news = together(self.groups.replica, lambda: None if result is None else self._read(result))[0]
        assert news is not None
        weights, fragments = self.weights, news.fragments
        with self._blocking():
            if not news.parameters <= bridge.tracked(weights) or news.fragment_of != weights.fragment_of:
                weights.overwrite_local()
                weights.fragment_of = news.fragment_of
                weights.start_over(also=news.parameters | bridge.tracked(weights))
                fragments = set(range(self.settings.fragments))
            self._skip_to(news.manifest.step)
            for fragment in sorted(fragments):
                for segment in weights.fragments[fragment]:
                    for name, part in bridge.parts(segment):
                        part.copy_(self._head.state.weights.get(name, part))  # type: ignore[union-attr]
                    segment.write_local(segment.weights)
                self.synced_at[fragment], self.samples[fragment] = self.steps, 0
            if self.settings.fragments - 1 in fragments:
                weights.buffers.adopt(news.buffers)
            if fragments and not self._sent:  # a site that rejoins
                self._zero_error_feedback()
        self.manifest, self._next_sync = news.manifest, max(self._next_sync, news.manifest.index + 1)
        self.is_ending |= news.manifest.final or any(marker.stop for marker in news.manifest.attending)
        return news

    def _read(self, result: "Future[Head]") -> News:
        assert self._agent is not None
        if not result.done():
            raise self.crew.timed_out(self._agent.site)
        if isinstance(result.exception(), NoneFiniteError):
            raise DivergedError(
                f"The weights of every replica are NaN or infinite at step {self.steps}. Lower the learning rate or "
                "clip the gradients, and start the sites again."
            )
        before, (state, manifest), weights, total = self._head, result.result(), self.weights, self.settings.fragments
        self._head, fragment_of = result.result(), self._agent.site.run.model["fragment_of"]
        kept = weights.buffers.kept
        buffers = {n: v for n, v in state.buffers.items() if n in kept and not same_bits(kept[n], v)}
        if manifest.final or (before is None and manifest.step > self.steps):
            fragments = set(range(total))
        elif before is None:
            # What still equals the run's weights keeps the local steps of the site's checkpoint.
            fragments = {f for f in range(total) if not all(bridge.holds(s, state) for s in weights.fragments[f])}
        else:
            fragments = {sync % total for sync in range(before.next_index, manifest.index + 1)[:total]}
            fragments |= {fragment_of[n] for n in state.weights if state.digests[n] != before.state.digests.get(n)}
        fragments |= {total - 1} if buffers else set()
        return News(
            manifest, fragments, set(state.weights), fragment_of, buffers, state.norm_squared, state.drift_squared
        )


def _offer(site: Site, sync: int, marker: Marker, payload: bytes, digests: dict[str, str | None]) -> None:
    """`digests` are those of the weights that the payload was taken from."""
    if marker.excuse == DIFFERENT:
        log.warning(
            f"DiLoCo: the global weights of replica {site.replica} are damaged. It reloads them from a snapshot."
        )
        site.restore()
    elif not marker.excuse and any(site.head.state.digests.get(name) != digests[name] for name in digests):
        marker.excuse = EMPTY  # they were repaired since
    while site.head.next_index == sync and not site.head.manifest.final:
        site.sync(marker, payload)
