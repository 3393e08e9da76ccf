"""The interfaces that the loop uses to reach the other replicas, and the records that pass through them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_diloco.algorithm.guard import OutlierGuard
from lightning_diloco.algorithm.rule import Ending
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.engine.meetings import Flag, Header
from lightning_diloco.weights.global_weights import GlobalWeights
from lightning_diloco.weights.merging import Changes, NamedTensors


class PreemptedError(Exception):
    """The replica was asked to leave while it waited. Its state is consistent, and can be saved."""

    def __init__(self, flags: Flag) -> None:
        super().__init__(flags)
        self.flags = flags


class Contribution(NamedTuple):
    """What a rank sends in a sync besides the fragment's `G - x`, which the transport reads from the weights."""

    header: Header
    changes: Changes
    samples: int
    # The steps that the rank has made itself since the fragment's last sync.
    steps: int
    figures: Mapping[str, float]


class SyncTiming(NamedTuple):
    """Where the time of a sync went, in seconds."""

    transfer: float
    # The wait for slower replicas.
    wait: float
    # The duration of an inner step, by replica.
    steps: Mapping[int, float]
    # The bytes moved during `transfer`, if they exceed `SyncReport.bytes_sent`. A site sends and receives in turn.
    bytes_carried: int = 0


@dataclass(frozen=True)
class SyncReport:
    """The record of one sync. Apart from its timing, it is the same on every rank."""

    fragment: int
    step: int
    # Replicas that were left out because their weights were not finite.
    diverged: tuple[int, ...] = ()
    loss_sum: float = 0.0
    loss_count: int = 0
    # The squared norm of the mean pseudo-gradient, and the replicas' mean squared distance from that mean.
    norm_squared: float = 0.0
    drift_squared: float = 0.0
    bytes_sent: float = 0.0
    has_buffers: bool = False
    outliers: tuple[int, ...] = ()
    ending: Ending = Ending.NONE
    # Only for sites: each replica's part in the update, and the samples that went into it.
    shares: Mapping[int, float] = field(default_factory=dict)
    samples: int = 0
    timing: SyncTiming | None = None


@dataclass(frozen=True)
class SyncResult:
    """Where the run stands: the syncs before `next_sync` are decided, and the run has made at least `step` steps."""

    next_sync: int
    step: int
    # The fragments to set to `G`. If the last fragment is among them, the global buffers take the values in `buffers`.
    # `buffers` also has the means of these fragments' parameters that were written.
    fragments: Collection[int] = ()
    buffers: NamedTensors = field(default_factory=dict)
    sync: SyncReport | None = None
    flags: Flag = Flag.NONE
    # Whether some replica has asked the run to end, and whether it has ended.
    is_ending: bool = False
    is_over: bool = False


class PeerProgress(NamedTuple):
    """What this replica must do between syncs to keep pace with the others."""

    # The step at which the others are closing a sync without this replica, or 0.
    closing_step: int = 0
    # Whether to apply the syncs in flight before they are due.
    applies_early: bool = False
    flags: Flag = Flag.NONE


class PendingSync(Protocol):
    """A sync under way."""

    def result(self) -> SyncResult:
        """Wait for the sync, and hand the segments their new `G`. Collective over the replica."""

    def settle(self) -> SyncResult | None:
        """Wait until the sync uses neither the weights nor a process group. Return what a save must store, if any."""


class Transport(Protocol):
    """Carries a sync between the replicas. Every rank of a job makes the same calls in the same order."""

    replica: int
    replicas: int
    # Whether each replica is a job of its own. If so, replicas are weighted by their samples, and the step can jump.
    # The outer state then belongs to the run, and no replica may replace it.
    is_site: bool
    # `join` may replace the rule in these settings with the run's rule.
    settings: Settings
    # The transport builds the global weights, because their layout depends on how it divides the work.
    weights: GlobalWeights
    guard: OutlierGuard

    def join(self, step: int, settings: Mapping[str, Any]) -> SyncResult:
        """Join the run after `step` steps. `settings` holds further settings that all replicas must share."""

    def poll(self, step: int, next_sync: int) -> PeerProgress:
        """Return what this replica must do to keep pace with the others. Called after every inner step."""

    def start(self, planned: PlannedSync, contribution: Contribution) -> PendingSync:
        """Start to send a fragment's `G - x`.

        Without overlap, a transport may complete the sync here, and write `G` and this rank's share of `x`.
        """

    def end(self, step: int) -> SyncResult:
        """End the run with `G` as it is."""

    def publish(self, figures: Mapping[str, float]) -> None:
        """Show these figures to whoever inspects the run from outside. Not collective."""

    def describe_replicas(self, step: int) -> str:
        """Return a description such as "4 replicas of 8 ranks"."""

    def describe_traffic(self, steps: int, bytes_sent: float) -> list[str]:
        """Return the lines for the summary at the end of a `fit`."""

    def close(self) -> None:
        """Free the transport's threads and memory."""


class Tuner(Protocol):
    """Chooses the options that the user has left to it. All calls are collective."""

    def choose(self, settings: Settings, weights: GlobalWeights, step: int, step_seconds: float) -> Settings:
        """Measure the link, and return options under which no sync is due before `step`."""

    def review(self, step_seconds: float) -> Settings | None:
        """Return new options if the step time differs from the first measurement. Called after each opening sync."""

    def build(self, settings: Settings) -> Transport:
        """Build a transport that takes the model's current weights as `G`."""


@dataclass(frozen=True)
class CompletedSync:
    """A `PendingSync` whose result is already known."""

    stored: SyncResult

    def result(self) -> SyncResult:
        return self.stored

    def settle(self) -> SyncResult:
        return self.stored
