"""What the loop asks of whatever joins the replicas."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_diloco.algorithm.guard import OutlierGuard
from lightning_diloco.algorithm.rule import Ending
from lightning_diloco.algorithm.schedule import PlannedSync
from lightning_diloco.algorithm.settings import Settings
from lightning_diloco.engine.meetings import Flag, Header
from lightning_diloco.weights.buffers import NamedTensors
from lightning_diloco.weights.global_weights import GlobalWeights


class PreemptedError(Exception):
    """The replica was asked to leave while it waited. Its state is whole, and can be saved."""

    def __init__(self, flags: Flag) -> None:
        super().__init__(flags)
        self.flags = flags


class Contribution(NamedTuple):
    """What a rank brings to a sync, besides the fragment's `G - x`, which is read from the weights as it is sent."""

    header: Header
    changed_buffers: NamedTensors
    samples: int
    # A checksum of the rank's first batch, or 0 if its data is known to be its own.
    first_batch: int


class SyncTiming(NamedTuple):
    """Where the time of a sync went, in seconds."""

    transfer: float
    # For slower replicas.
    wait: float
    # Of an inner step, by replica.
    steps: Mapping[int, float]
    # What `transfer` has carried, where that is more than `SyncReport.bytes_sent`: a site sends and receives in turn.
    bytes_carried: int = 0


@dataclass(frozen=True)
class SyncReport:
    """The record of one sync. But for its timing, it is the same on every rank."""

    fragment: int
    step: int
    # Replicas that were left out because their weights were not finite.
    diverged: tuple[int, ...] = ()
    loss_sum: float = 0.0
    loss_count: int = 0
    # Of the mean pseudo-gradient, and the mean over replicas of their distance from it, both squared.
    norm_squared: float = 0.0
    drift_squared: float = 0.0
    bytes_sent: float = 0.0
    has_buffers: bool = False
    outliers: tuple[int, ...] = ()
    ending: Ending = Ending.NONE
    # Where replicas are weighed: the samples accepted from each, and the checksums of their first batches.
    samples: Mapping[int, int] = field(default_factory=dict)
    first_batches: tuple[int, ...] = ()
    timing: SyncTiming | None = None


@dataclass(frozen=True)
class SyncResult:
    """Where the run stands: the syncs before `next_sync` are decided, and it has made at least `step` steps."""

    next_sync: int
    step: int
    # The fragments that become `x = G`. With the last one, the global buffers take these values.
    fragments: Collection[int] = ()
    buffers: NamedTensors = field(default_factory=dict)
    sync: SyncReport | None = None
    flags: Flag = Flag.NONE
    # Whether some replica has asked the run to end, and whether it has ended.
    is_ending: bool = False
    is_over: bool = False


class PeerProgress(NamedTuple):
    """What the other replicas' pace asks of this one between syncs."""

    # The step at which they are closing a sync without it, or 0.
    closing_step: int = 0
    # Whether to apply the syncs in flight before their time.
    applies_early: bool = False
    flags: Flag = Flag.NONE


class PendingSync(Protocol):
    """A sync under way."""

    def result(self) -> SyncResult:
        """Wait for the sync, and hand the segments their new `G`. Collective over the replica."""

    def settle(self) -> SyncResult | None:
        """Wait until it uses neither the weights nor a process group. Returns what a save must keep of it."""


class Transport(Protocol):
    """Carries a sync between the replicas. Every rank of a job makes the same calls in the same order."""

    replica: int
    replicas: int
    # True where each replica is a job of its own. Then replicas are weighed by their samples, the step can jump,
    # and the outer state belongs to the run, so that no replica may replace it.
    is_site: bool
    # `join` may replace their rule by the run's.
    settings: Settings
    # Each transport shares out the work in its own way, so it lays the global weights out.
    weights: GlobalWeights
    guard: OutlierGuard

    def join(self, step: int, settings: Mapping[str, Any]) -> SyncResult:
        """Enter the run with `step` steps made. `settings` are further ones that all replicas must share."""

    def poll(self, step: int, next_sync: int) -> PeerProgress:
        """Say what the other replicas' pace asks of this one. It is called after every inner step."""

    def start(self, planned: PlannedSync, contribution: Contribution) -> PendingSync:
        """Start to send a fragment's `G - x`."""

    def end(self, step: int) -> SyncResult:
        """End the run with `G` as it is."""

    def describe_traffic(self, steps: int, bytes_sent: float) -> list[str]:
        """Return the lines for the summary at the end of a `fit`."""

    def close(self) -> None:
        """Free the transport's threads and memory."""


class Tuner(Protocol):
    """Chooses the options that the user has left to it. All calls are collective."""

    def choose(self, settings: Settings, weights: GlobalWeights, step: int, step_seconds: float) -> Settings:
        """Measure the link. No sync is due before `step` under the result."""

    def review(self, step_seconds: float) -> Settings | None:
        """After each sync of the opening. Gives other options if the steps have turned out unlike the first ones."""

    def build(self, settings: Settings) -> Transport:
        """An exchange that takes the model's present weights for `G`."""


@dataclass(frozen=True)
class CompletedSync:
    """A transfer that needs no more waiting."""

    stored: SyncResult

    def result(self) -> SyncResult:
        return self.stored

    def settle(self) -> SyncResult:
        return self.stored
