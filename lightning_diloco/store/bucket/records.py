"""The JSON files in a run's bucket.

A run is a sequence of manifests, each a sync, a change of settings or an end. A job is one start of a replica, and its
incarnation counts these starts. File names are built from numbers, never read from a record.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from typing_extensions import override

from lightning_diloco.algorithm.rule import RULES, Ending
from lightning_diloco.algorithm.schedule import Schedule
from lightning_diloco.migrations import upgrade_settings
from lightning_diloco.storage.records import DamagedError, Record

VERSION = 2
RUN = "run.json"
# Why a replica that came to a sync is not one of its members.
DIVERGED, OUTLIER, DIFFERENT, DAMAGED, EMPTY = "diverged", "outlier", "different", "damaged", "empty"

R = TypeVar("R", bound=Record)


class MissingError(DamagedError):
    """A slice is not there, or not yet."""


def sha256_checksum(data: bytes) -> str:
    return f"{len(data)}:{hashlib.sha256(data).hexdigest()[:32]}"


def checksum_of(content: Any) -> str:
    return sha256_checksum(json.dumps(content, sort_keys=True).encode())


def sync_folder(index: int) -> str:
    return f"syncs/{index:09d}"


def job_folder(index: int, replica: int, incarnation: int) -> str:
    return f"{sync_folder(index)}/{replica:d}-{incarnation:d}"


def post_name(index: int, replica: int, incarnation: int, kind: str) -> str:
    return f"{job_folder(index, replica, incarnation)}.{kind}"


def manifest_name(index: int) -> str:
    return f"{sync_folder(index)}/manifest.json"


def merged_name(index: int, number: int, attempt: int) -> str:
    return f"{sync_folder(index)}/{number:d}-{attempt:d}.merged"


def slice_name(folder: str, number: int) -> str:
    return f"{folder}/{number:d}.slice"


def floor_name(index: int) -> str:
    return f"snapshots/{index:09d}.floor"


def version_of(run: bytes) -> int:
    try:
        version = json.loads(run)["version"]
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{RUN} is damaged") from None
    if version not in range(1, VERSION + 1):
        raise ValueError(f"This run has format version {version}, not {VERSION}. Upgrade lightning-diloco.")
    return version


@dataclass
class BucketRecord(Record):
    """Its file has a checksum, so that a changed digit is noticed as surely as a truncation."""

    VERSION: ClassVar[int] = VERSION

    @classmethod
    @override
    def _seal(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"version": cls.VERSION, "checksum": checksum_of(fields), "content": fields}

    @classmethod
    @override
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        # The version of run.json is the whole run's, so another one here can only be damage.
        if document["version"] != cls.VERSION or document["checksum"] != checksum_of(document["content"]):
            raise DamagedError(f"{url} is damaged")
        return document["content"]


@dataclass
class Marker(BucketRecord):
    """Says that a job's upload is complete, or why it has none."""

    replica: int
    incarnation: int
    step: int
    # The digest of the fragment's state that the job started from, and whether it got there by skipping damage.
    base: str = ""
    is_fallback: bool = False
    exclusion: str = ""
    # The parameters that take part, as a mask, and whether buffers come with them.
    moved: str = "0"
    has_buffers: bool = False
    samples: Any = 0
    # For one step of one data rank.
    batch: float = 0.0
    # Seconds a step, or 0 if not known yet.
    pace: float = 0.0
    # Why the job asks the run to end, if it does.
    stop: str = ""
    loss_sum: float = 0.0
    loss_count: int = 0
    # A checksum of the job's first batch, or 0 if its data is known to be its own.
    first_batch: int = 0
    # The fields of a `Movement`, if the job measures it.
    movement: list[Any] = field(default_factory=list)
    # A checksum of the job's `Profile`.
    profile: str = ""


@dataclass
class RunPlan(BucketRecord):
    """What live sites must agree on. A manifest can replace it."""

    settings: dict[str, Any]
    fragment_of: dict[str, int]
    slice_mb: float

    def __post_init__(self) -> None:
        self.settings = upgrade_settings(self.settings)

    @property
    def schedule(self) -> Schedule:
        opening = RULES[self.settings["merge"]].opening
        return Schedule(self.settings["sync_every"], self.settings["fragments"], opening=opening)


@dataclass
class SyncManifest(BucketRecord):
    """One decision. That of a sync has a `fragment`, a change has a `plan`, and an end has `ended_by`."""

    index: int
    step: int
    # The schedule's number for the sync that follows.
    next_sync: int
    author: int = 0
    fragment: int | None = None
    # The digest of the state that it applies to: the fragment's, or at an end the whole. May be empty.
    base: str = ""
    members: list[Marker] = field(default_factory=list)
    # Those that came but don't count, each with its `exclusion`.
    left_out: list[Marker] = field(default_factory=list)
    # For the whole run: each replica's accepted samples, the parameters that have a `G`, and the guard's memory.
    totals: list[int | float] = field(default_factory=list)
    tracked: str = "0"
    accepted: list[Any] = field(default_factory=list)
    plan: RunPlan | None = None
    ended_by: int | None = None
    reason: str = ""

    @property
    def final(self) -> bool:
        return self.ended_by is not None

    @property
    def attending(self) -> list[Marker]:
        return self.members + self.left_out

    def following(self, author: int, **changes: Any) -> "SyncManifest":
        """The next one, with what this one hands down."""
        kept: dict[str, Any] = {"totals": list(self.totals), "tracked": self.tracked, "accepted": self.accepted}
        return replace(SyncManifest(self.index + 1, self.step, self.next_sync, author), **kept | changes)


class RunPosition(NamedTuple):
    """A place in the run: after `manifest`, where `plan` holds."""

    manifest: SyncManifest
    plan: RunPlan

    @property
    def next_index(self) -> int:
        return self.manifest.index + 1

    @property
    def ending(self) -> Ending:
        """Whether the sync that led here is its fragment's last, because a site has asked the run to end."""
        last = self.manifest
        if not (RULES[self.plan.settings["merge"]].has_ending and any(marker.stop for marker in last.attending)):
            return Ending.NONE
        return Ending.PLAIN_MEAN if last.members else Ending.UNDO_MOMENTUM

    def after(self, manifest: SyncManifest) -> "RunPosition":
        return RunPosition(manifest, manifest.plan or self.plan)

    def after_lost(self, index: int) -> "RunPosition":
        """As if the manifests up to `index`, which can't be read, were syncs."""
        last = self.manifest
        next_sync = last.next_sync + index - last.index
        step = max(last.step, self.plan.schedule.step_of(next_sync - 1))
        return self.after(replace(last, index=index, step=step, next_sync=next_sync, plan=None, ended_by=None))


@dataclass
class Snapshot(BucketRecord):
    """Names a folder of slices with the whole outer state after `manifest`."""

    replica: int
    incarnation: int
    serial: int
    manifest: SyncManifest
    plan: RunPlan
    # One for each fragment.
    digests: list[str]
    # The outer optimizer's tensors, the number of files, and their size.
    keys: list[str]
    slices: int
    size: int

    @property
    def head(self) -> RunPosition:
        return RunPosition(self.manifest, self.plan)

    @property
    def index(self) -> int:
        """The first manifest that it lacks."""
        return self.manifest.index + 1

    @property
    def folder(self) -> str:
        return f"snapshots/{self.index:09d}-{self.replica:d}-{self.incarnation:d}-{self.serial:d}"


@dataclass
class Profile(BucketRecord):
    """What sites need not share, but usually should. Values are Python literals, or else the name of their type."""

    optimizers: dict[str, str] = field(default_factory=dict)
    hyperparameters: dict[str, str] = field(default_factory=dict)


@dataclass
class RunRecord(BucketRecord):
    """What never changes in a run, and the state that it began with."""

    model: dict[str, Any]
    origin: Snapshot
    # A digest of each parameter that was frozen at the start.
    frozen: dict[str, str]
    profile: Profile
    # The argument of the model's constructor that takes the hyperparameters.
    hparams_name: str | None = None
    # The Trainer's `global_step` at the run's step 0, if known.
    first_global_step: int | None = None
    # Whether it continues a run of version 1, whose files it leaves in place.
    is_carried_over: bool = False


@dataclass
class FrozenSet(BucketRecord):
    """Names a folder of slices with the values of some frozen parameters."""

    replica: int
    incarnation: int
    serial: int
    parameters: str
    slices: int

    @property
    def folder(self) -> str:
        return f"frozen/{self.replica:d}-{self.incarnation:d}-{self.serial:d}"


@dataclass
class StateRequest(BucketRecord):
    """Asks a live site for these frozen parameters, or without any for a snapshot."""

    parameters: str = ""


@dataclass
class Heartbeat(BucketRecord):
    # Tells apart two jobs that claim one incarnation.
    token: str
    period: float
    count: int = 0
    # A checksum of the settings that the job was started with.
    settings: str = ""
    # The snapshot that this job is loading, which clean-up must keep.
    loading: int | None = None
    has_state: bool = False
    left: bool = False
    # For `inspect`.
    status: dict[str, Any] = field(default_factory=dict)
