"""The JSON files in a run's bucket.

A run is a sequence of manifests. Each manifest records a sync, a change of settings or the end of the run.
A job is one start of a replica, and its incarnation is the count of that replica's starts.
File names are always built from numbers, and never read from a record.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec
import torch
from typing_extensions import override

from lightning_diloco.algorithm.rule import RULES, Ending
from lightning_diloco.algorithm.schedule import Schedule
from lightning_diloco.algorithm.settings import TUNABLE, Settings
from lightning_diloco.migrations import upgrade_settings
from lightning_diloco.storage.records import Count, DamagedError, Period, Record, parse_json
from lightning_diloco.store.data.ledger import DataLedger, DataReport

VERSION = 3
RUN = "run.json"
# Why a replica that came to a sync is not one of its members.
DIVERGED = "diverged"
OUTLIER = "outlier"
DIFFERENT = "different"
DAMAGED = "damaged"
EMPTY = "empty"

R = TypeVar("R", bound=Record)
# A set of parameters. See `RunModel`.
Mask = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")]
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_MOST_REPLICAS = 100_000
_MOST_VALUES = 2**40


class MissingError(DamagedError):
    """A slice is not in the store. It may still be written later."""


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


def manifest_name(index: int, attempt: int = 0) -> str:
    """Return a manifest's name. If an empty file has taken the name of one attempt, the next attempt's counts."""
    return f"{sync_folder(index)}/manifest{f'-{attempt:d}' if attempt else ''}.json"


def merged_name(index: int, number: int, attempt: int) -> str:
    return f"{sync_folder(index)}/{number:d}-{attempt:d}.merged"


def slice_name(folder: str, number: int) -> str:
    return f"{folder}/{number:d}.slice"


def floor_name(index: int) -> str:
    return f"snapshots/{index:09d}.floor"


def version_of(run: bytes) -> int:
    version = parse_json(run, RUN).get("version")
    if not isinstance(version, int):
        raise DamagedError(f"{RUN} is damaged")
    if version not in range(1, VERSION + 1):
        raise ValueError(f"This run has format version {version}, not {VERSION}. Upgrade lightning-diloco.")
    return version


@dataclass
class BucketRecord(Record):
    """A record with a checksum, so that a changed digit is detected as reliably as a truncated file."""

    VERSION: ClassVar[int] = VERSION
    # Later versions have only added fields.
    OLDEST_VERSION: ClassVar[int] = 2

    @classmethod
    @override
    def _seal(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"version": cls.VERSION, "checksum": checksum_of(fields), "content": fields}

    @classmethod
    @override
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        # A later release would show in run.json, so an unknown version here can only be damage.
        is_known = document["version"] in range(cls.OLDEST_VERSION, cls.VERSION + 1)
        if not is_known or document["checksum"] != checksum_of(document["content"]):
            raise DamagedError(f"{url} is damaged")
        return document["content"]


@dataclass
class Marker(BucketRecord):
    """Announces that a job's upload for a sync is complete, or says why the job has no upload."""

    replica: Count
    incarnation: Count
    step: Count
    # The digest of the fragment's state that the job started from.
    base: str = ""
    # Whether the job reached that state by skipping damaged files.
    is_fallback: bool = False
    exclusion: str = ""
    # The mask of the parameters in the upload, and whether the upload also has buffers.
    moved: Mask = "0"
    has_buffers: bool = False
    samples: Count = 0
    # The number of samples in one step of one data rank.
    batch: float = 0.0
    # Seconds per step, or 0 if not known yet.
    pace: float = 0.0
    # Why the job asks the run to end, if it does.
    stop: str = ""
    loss_sum: float = 0.0
    loss_count: Count = 0
    # For data that is not dealt: a checksum of the job's first batch, or 0, and the batches read in the current pass.
    first_batch: int = 0
    stream_position: Count = 0
    # The fields of a `Movement`, if the job measures it.
    movement: list[Any] = field(default_factory=list)
    # A checksum of the job's `Profile`.
    profile: str = ""
    # The steps that the job has made itself since the fragment's last sync.
    steps: Count = 0
    data: DataReport | None = None
    # Whether the job has come only because its data has run out. Its `stop` then counts only if the run's has too.
    is_out_of_data: bool = False
    # The job's metrics of the round before this sync, and the loss and step of its latest validation.
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def is_idle(self) -> bool:
        """Whether the job brings nothing, and only waits to be dealt some data."""
        return self.is_out_of_data and not self.samples


@dataclass
class RunPlan(BucketRecord):
    """The settings on which all live sites must agree. A manifest can replace the plan."""

    settings: dict[str, Any]
    fragment_of: dict[str, Count]
    slice_mb: Annotated[float, msgspec.Meta(ge=0, le=1e9)]

    def __post_init__(self) -> None:
        self.settings = settings = upgrade_settings(self.settings)
        names = {*TUNABLE, "merge", "outlier_factor"}
        if "outer_optimizer" not in settings:
            names |= {"outer_lr", "outer_momentum", "momentum_warmup_steps"}
        if any(settings.get(name) is None for name in names - {"compression", "outlier_factor"}):
            raise ValueError("a setting is missing")
        options: dict[str, Any] = {name: settings.get(name) for name in names}
        Settings(**options)
        limits = settings.get("max_steps", 0), self.max_epochs
        if not 0 < settings["replicas"] <= _MOST_REPLICAS or not all(isinstance(limit, int) for limit in limits):
            raise ValueError(f"a run has 1 to {_MOST_REPLICAS} sites, and a whole number of steps and epochs")
        if any(fragment >= settings["fragments"] for fragment in self.fragment_of.values()):
            raise ValueError("a parameter is in no fragment")

    @property
    def max_epochs(self) -> int:
        """The run's limit, or -1 if it has none or doesn't deal its data."""
        return self.settings.get("max_epochs", -1)

    @property
    def schedule(self) -> Schedule:
        opening = RULES[self.settings["merge"]].opening
        return Schedule(self.settings["sync_every"], self.settings["fragments"], opening=opening)


@dataclass
class SyncManifest(BucketRecord):
    """One decision of the run. A sync sets `fragment`, a change of settings `plan`, and an end `ended_by`."""

    index: Annotated[int, msgspec.Meta(ge=-1, le=2**53)]
    step: Count
    # The schedule's number for the sync that follows.
    next_sync: Count
    author: Count = 0
    fragment: Count | None = None
    # The digest of the state to which the manifest applies: of one fragment for a sync, and of all for an end.
    # It may be empty.
    base: str = ""
    members: list[Marker] = field(default_factory=list)
    # The jobs that came to the sync but are not members. Each marker's `exclusion` says why.
    left_out: list[Marker] = field(default_factory=list)
    # These cover the whole run so far: the samples accepted from each replica, the mask of the parameters that have
    # a `G`, and the history of the outlier guard.
    totals: list[int | float] = field(default_factory=list)
    tracked: Mask = "0"
    accepted: list[Any] = field(default_factory=list)
    plan: RunPlan | None = None
    ended_by: Count | None = None
    reason: str = ""
    # The guard's history of each replica. Like `accepted`, it covers the whole run so far.
    by_replica: list[Any] = field(default_factory=list)
    # Like `totals`, but each sync's samples are split by the members' shares in its update.
    credits: list[float] = field(default_factory=list)
    # None in a run whose data is not dealt.
    ledger: DataLedger | None = None

    @property
    def final(self) -> bool:
        return self.ended_by is not None

    @property
    def attending(self) -> list[Marker]:
        return self.members + self.left_out

    @property
    def shares(self) -> dict[int, float]:
        """Each member's part in the sync's update. It is weighed by its samples, and moves further with every step."""
        weights = {member.replica: member.samples * max(1, member.steps) for member in self.members}
        return {replica: weight / (sum(weights.values()) or 1) for replica, weight in weights.items()}

    @property
    def credits_by_replica(self) -> list[float]:
        """The `credits` of all replicas. The syncs of a run from before there were any count by their samples."""
        known = self.credits or self.totals
        return [*known, *[0.0] * (len(self.totals) - len(known))]

    def following(self, author: int, **changes: Any) -> "SyncManifest":
        """Return the next manifest. It inherits this one's step, sync number and run-wide fields, then `changes`."""
        run_wide = "totals", "credits", "tracked", "accepted", "by_replica", "ledger"
        kept: dict[str, Any] = {name: getattr(self, name) for name in run_wide}
        return replace(SyncManifest(self.index + 1, self.step, self.next_sync, author), **kept | changes)


class RunPosition(NamedTuple):
    """A position in the run: the last manifest, and the plan that is in force after it."""

    manifest: SyncManifest
    plan: RunPlan

    @property
    def next_index(self) -> int:
        return self.manifest.index + 1

    @property
    def ending(self) -> Ending:
        """The ending that the last sync applies. A sync has one only if a site has asked the run to end."""
        last = self.manifest
        if not (RULES[self.plan.settings["merge"]].has_ending and any(marker.stop for marker in last.attending)):
            return Ending.NONE
        return Ending.PLAIN_MEAN if last.members else Ending.UNDO_MOMENTUM

    def after(self, manifest: SyncManifest) -> "RunPosition":
        return RunPosition(manifest, manifest.plan or self.plan)

    def after_lost(self, index: int) -> "RunPosition":
        """Return the position after manifest `index`, assuming that the unreadable manifests up to it were syncs."""
        last = self.manifest
        next_sync = last.next_sync + index - last.index
        step = max(last.step, self.plan.schedule.step_of(next_sync - 1))
        return self.after(replace(last, index=index, step=step, next_sync=next_sync, plan=None, ended_by=None))


@dataclass
class Snapshot(BucketRecord):
    """Describes a folder of slices that hold the whole outer state after `manifest`."""

    replica: Count
    incarnation: Count
    serial: Count
    manifest: SyncManifest
    plan: RunPlan
    # One digest for each fragment.
    digests: list[str]
    # The keys of the outer optimizer's tensors, the number of slice files, and their total size in bytes.
    keys: list[str]
    slices: Count
    size: Count

    @property
    def head(self) -> RunPosition:
        return RunPosition(self.manifest, self.plan)

    @property
    def index(self) -> int:
        """The index of the first manifest that the snapshot doesn't include."""
        return self.manifest.index + 1

    @property
    def folder(self) -> str:
        return f"snapshots/{self.index:09d}-{self.replica:d}-{self.incarnation:d}-{self.serial:d}"


@dataclass
class Profile(BucketRecord):
    """Settings that sites need not share, but usually should. Each value is a Python literal or a type's name."""

    optimizers: dict[str, str] = field(default_factory=dict)
    # Only runs of version 2 have these. They often hold tokens, so they now stay at their site.
    hyperparameters: dict[str, str] = field(default_factory=dict)


@dataclass
class _Model:
    """The types in a model's description."""

    tensors: dict[str, tuple[list[Count], str]]
    buffers: list[str]
    frozen: list[str]
    keys: dict[str, str]
    extra_state: list[str] = field(default_factory=list)


def check_model(description: dict[str, Any]) -> None:
    model = msgspec.convert(description, _Model)
    if any(dtype not in DTYPES or math.prod(shape) > _MOST_VALUES for shape, dtype in model.tensors.values()):
        raise msgspec.ValidationError(f"a tensor has no known dtype, or over {_MOST_VALUES} values")


@dataclass
class RunRecord(BucketRecord):
    """The facts that never change in a run, and the snapshot that the run began with."""

    model: dict[str, Any]
    origin: Snapshot
    # A digest of each parameter that was frozen at the start.
    frozen: dict[str, str]
    profile: Profile
    # In version 2, the argument of the model's constructor that takes the hyperparameters.
    hparams_name: str | None = None
    # The Trainer's `global_step` at the run's step 0, if known.
    first_global_step: int | None = None
    # Whether this run continues a run of version 1, whose files stay in place.
    is_carried_over: bool = False
    # The version under which the run began.
    format_version: int = VERSION
    # A checksum of the seed of the site that began the run.
    seed: int | None = None

    def __post_init__(self) -> None:
        check_model(self.model)

    @classmethod
    @override
    def _unseal(cls, document: dict[str, Any], url: str) -> dict[str, Any]:
        return {"format_version": 2} | super()._unseal(document, url)


@dataclass
class FrozenSet(BucketRecord):
    """Describes a folder of slices that hold the values of some frozen parameters."""

    replica: Count
    incarnation: Count
    serial: Count
    parameters: Mask
    slices: Count

    @property
    def folder(self) -> str:
        return f"frozen/{self.replica:d}-{self.incarnation:d}-{self.serial:d}"


@dataclass
class StateRequest(BucketRecord):
    """Asks a live site to store a snapshot."""


@dataclass
class Heartbeat(BucketRecord):
    # Tells apart two jobs that claim one incarnation.
    token: str
    period: Period
    count: Count = 0
    # A checksum of the settings that the job was started with.
    settings: str = ""
    # The snapshot that this job is loading, which clean-up must keep.
    loading: Count | None = None
    has_state: bool = False
    left: bool = False
    # The figures that `inspect` shows.
    status: dict[str, Any] = field(default_factory=dict)
    # A checksum of the job's host and working directory, by which a restarted job finds its number again.
    origin: str = ""
