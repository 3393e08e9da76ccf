"""What the loop asks of whatever joins the replicas."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_diloco.outer.buffers import NamedTensors
from lightning_diloco.outer.global_weights import GlobalWeights
from lightning_diloco.outer.header import Flag, Header
from lightning_diloco.outer.outliers import OutlierGuard
from lightning_diloco.outer.rule import Ending
from lightning_diloco.outer.schedule import Slot
from lightning_diloco.outer.settings import Settings

# What this rank asks of the others just now.
Requests = Callable[[], Flag]


class DivergedError(RuntimeError):
    """No replica has finite weights."""

    def __init__(self, step: int) -> None:
        super().__init__(
            f"The weights of every replica are NaN or infinite at step {step}. Lower the learning rate or clip the "
            "gradients, and start again from the last checkpoint."
        )


class PreemptedError(Exception):
    """The replica was asked to leave while it waited. Its state is whole, and can be saved."""

    def __init__(self, flags: Flag) -> None:
        super().__init__(flags)
        self.flags = flags


class Offer(NamedTuple):
    """What a rank brings to a sync, besides the fragment's `G - x`, which is read from the weights as it is sent."""

    header: Header
    changed_buffers: NamedTensors
    samples: int
    # A checksum of the rank's first batch, or 0 if its data is known to be its own.
    first_batch: int


class Timing(NamedTuple):
    """Where the time of a sync went, in seconds."""

    transfer: float
    # For slower replicas.
    wait: float
    # Of an inner step, by replica.
    steps: Mapping[int, float]
    # What `transfer` has carried, where that is more than `Sync.bytes_sent`: a site sends and receives in turn.
    bytes_carried: int = 0


@dataclass(frozen=True)
class Sync:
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
    timing: Timing | None = None


@dataclass(frozen=True)
class Outcome:
    """Where the run stands: the syncs before `next_sync` are decided, and it has made at least `step` steps."""

    next_sync: int
    step: int
    # The fragments that become `x = G`. With the last one, the global buffers take these values.
    fragments: Collection[int] = ()
    buffers: NamedTensors = field(default_factory=dict)
    sync: Sync | None = None
    flags: Flag = Flag.NONE
    # Whether some replica has asked the run to end, and whether it has ended.
    is_ending: bool = False
    is_over: bool = False


class Progress(NamedTuple):
    """What the other replicas' pace asks of this one between syncs."""

    # The step at which they are closing a sync without it, or 0.
    closing_step: int = 0
    # Whether to apply the syncs in flight before their time.
    applies_early: bool = False
    flags: Flag = Flag.NONE


class Transfer(Protocol):
    """A sync under way."""

    def result(self) -> Outcome:
        """Wait for the sync, and hand the segments their new `G`. Collective over the replica."""

    def settle(self) -> Outcome | None:
        """Wait until it uses neither the weights nor a process group. Returns what a save must keep of it."""


class Exchange(Protocol):
    """Every rank of a job makes the same calls in the same order."""

    replica: int
    replicas: int
    # `join` may replace their rule by the run's.
    settings: Settings
    # Laid out as this exchange shares out the work.
    weights: GlobalWeights
    guard: OutlierGuard
    weighs_by_samples: bool
    steps_can_jump: bool
    # The most steps from a rank's request until all the job's ranks know of it.
    steps_to_agree: int

    def join(self, step: int, settings: Mapping[str, Any]) -> Outcome:
        """Enter the run with `step` steps made. `settings` are further ones that all replicas must share."""

    def poll(self, step: int, next_sync: int) -> Progress:
        """Called after every inner step."""

    def start(self, slot: Slot, offer: Offer) -> Transfer: ...

    def end(self, step: int) -> Outcome:
        """End the run with `G` as it is."""

    def rebase(self, names: Collection[str]) -> bool:
        """Take what all the job's ranks have written to these parameters for `G`, if the run allows it."""

    def check_can_rewind(self) -> None:
        """Raise unless a replica that has joined may replace its outer state."""

    def describe(self, step: int) -> str:
        """The replicas, in words that the number of ranks in each can follow."""

    def summarize(self, steps: int, bytes_sent: float) -> list[str]:
        """Lines on the traffic of a `fit`."""

    def close(self) -> None: ...


class Tuner(Protocol):
    """Chooses the options that the user has left to it. All calls are collective."""

    def choose(self, settings: Settings, weights: GlobalWeights, step: int, step_seconds: float) -> Settings:
        """Measure the link. No sync is due before `step` under the result."""

    def review(self, step_seconds: float) -> Settings | None:
        """After each sync of the opening. Gives other options if the steps have turned out unlike the first ones."""

    def build(self, settings: Settings) -> Exchange:
        """An exchange that takes the model's present weights for `G`."""


@dataclass(frozen=True)
class Completed:
    """A transfer that needs no more waiting."""

    outcome: Outcome

    def result(self) -> Outcome:
        return self.outcome

    def settle(self) -> Outcome:
        return self.outcome
