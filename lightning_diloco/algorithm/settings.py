"""The options of the outer loop, checked once."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from torch.optim import Optimizer

from lightning_diloco.algorithm.codecs import CODECS
from lightning_diloco.algorithm.custom_optimizer import TorchOuterOptimizer
from lightning_diloco.algorithm.rule import RULES, Rule
from lightning_diloco.algorithm.schedule import Schedule
from lightning_diloco.comm.buckets import check_cap
from lightning_diloco.comm.topology import check_count
from lightning_diloco.names import counted

OptimizerCallable = Callable[[Iterable], Optimizer]
# Each connection costs three threads, and one socket for every other replica.
_MOST_CONNECTIONS = 32
MOST_FRAGMENTS = 10_000
# With its momentum, the outer step must keep at least this share of the pseudo-gradient.
_LEAST_OUTER_STEP = 0.05
TUNABLE = ("sync_every", "compression", "fragments", "overlap_steps")
# Marks an option that the user has not set. It is needed because LightningCLI passes defaults as if they were typed.
DEFAULT = "default"
# Maps each option that replaces a constant of the rule to that constant's name.
_CONSTANTS = {"outer_lr": "lr", "outer_momentum": "momentum", "momentum_warmup_steps": "warmup_steps"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    sync_every: int = 30
    # None stands for the merge's own constant.
    outer_lr: float | None = None
    outer_momentum: float | None = None
    momentum_warmup_steps: int | None = None
    outer_optimizer: OptimizerCallable | None = None
    outer_backend: str = "gloo"
    outer_bucket_mb: float = 8
    outer_connections: int = 4
    offload: bool = False
    compression: str | None = None
    fragments: int = 1
    overlap_steps: int = 0
    merge: str = "spectral"
    outlier_factor: float | None = 4.0
    # The options that are still to be chosen by measurement. Until then they hold their defaults.
    to_tune: tuple[str, ...] = ()
    # These two are not options. They are derived from which options the user has set.
    has_brake: bool = True
    follows_saved_rule: bool = False

    @staticmethod
    def option_names() -> set[str]:
        return {field.name for field in fields(Settings)} - {"to_tune", "has_brake", "follows_saved_rule"} | {"tune"}

    @staticmethod
    def from_options(*, tune: bool = False, **options: Any) -> "Settings":
        """Build the settings from the options as the user gave them."""
        if not isinstance(tune, bool):
            raise ValueError(f"`tune` must be True or False, but is {tune!r}.")
        unset = tuple(name for name in TUNABLE if options.get(name, DEFAULT) == DEFAULT)
        given = {name: value for name, value in options.items() if name not in unset}
        given |= _rule_meant_by(given)
        counts = [given.get("fragments", 1), given.get("overlap_steps", 0)]
        if tune and "sync_every" in unset and all(isinstance(count, int) for count in counts):
            given["sync_every"] = max(Settings.sync_every, counts[0], counts[1] + 1)
        settings = Settings(**given, to_tune=unset if tune else ())
        rule = settings.rule
        if rule.optimizer is None and rule.lr / (1 - rule.momentum) < _LEAST_OUTER_STEP:
            raise ValueError(
                f"`outer_lr` is {rule.lr:g}, so the run would learn almost nothing. It is not a rate like Adam's: it "
                "is the share of the replicas' progress that a sync keeps. Leave it out, or give a value near 1."
            )
        return settings

    def tuned(self, chosen: Mapping[str, Any]) -> "Settings":
        """Return a copy that takes the options in `to_tune` from `chosen`."""
        return replace(self, **{name: chosen[name] for name in self.to_tune if name in chosen}, to_tune=())

    def with_saved_rule(self, saved: Mapping[str, Any]) -> "Settings":
        """Return settings that continue a saved run's rule, unless the user has asked for another rule.

        `saved` is that run's `summary`.
        """
        merge = saved["merge"]
        has_brake = saved["brake"]
        if self.follows_saved_rule:
            constants: dict[str, Any] = {name: saved.get(name) for name in _CONSTANTS}
            return replace(self, merge=merge, has_brake=has_brake, **constants)
        return replace(self, has_brake=False) if merge == self.merge and not has_brake else self

    def __post_init__(self) -> None:
        self._require("merge", self.merge in list(RULES), f"one of {list(RULES)}")
        object.__setattr__(self, "has_brake", self.has_brake and RULES[self.merge].has_brake)
        if self.merge == "spectral":
            reason = 'left out under `merge="spectral"`, whose brake and ending act on its own momentum'
            self._require("outer_optimizer", self.outer_optimizer is None, reason)
        for name, constant in _CONSTANTS.items():
            value = getattr(RULES[self.merge], constant)
            if self.outer_optimizer is not None:
                is_unchanged = getattr(self, name) in (None, value, getattr(RULES["mean"], constant))
                self._require(name, is_unchanged, "left out when `outer_optimizer` is given, which takes its place")
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        for name, minimum in [("sync_every", 1), ("fragments", 1), ("overlap_steps", 0), ("momentum_warmup_steps", 0)]:
            check_count(name, getattr(self, name), minimum)
        check_count("outer_connections", self.outer_connections, 1)
        self._require("outer_connections", self.outer_connections <= _MOST_CONNECTIONS, f"at most {_MOST_CONNECTIONS}")
        check_cap("outer_bucket_mb", self.outer_bucket_mb)
        real = int | float
        self._require("outer_lr", isinstance(self.outer_lr, real) and 0 < self.outer_lr < math.inf, "a number above 0")
        in_range = isinstance(self.outer_momentum, real) and 0 <= self.outer_momentum < 1
        self._require("outer_momentum", in_range, "at least 0 and below 1")
        self._require("fragments", self.fragments <= self.sync_every, f"at most `sync_every` ({self.sync_every})")
        self._require("fragments", self.fragments <= MOST_FRAGMENTS, f"at most {MOST_FRAGMENTS}")
        self._require("overlap_steps", self.overlap_steps < self.sync_every, f"below `sync_every` ({self.sync_every})")
        self._require("compression", self.compression in list(CODECS), f"one of {list(CODECS)}")
        self._require("offload", isinstance(self.offload, bool), "True or False")
        self._require("outer_backend", self.outer_backend in ("gloo", "nccl"), '"gloo" or "nccl"')
        if self.overlap_steps:
            reason = '"gloo" with `overlap_steps`, because NCCL calls from two threads can deadlock'
            self._require("outer_backend", self.outer_backend == "gloo", reason)
        is_factor = self.outlier_factor is None or (isinstance(self.outlier_factor, real) and self.outlier_factor > 1)
        self._require("outlier_factor", is_factor, "a number above 1, or None")
        _ = self.rule  # refuses an `outer_optimizer` that can't be used

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.sync_every, self.fragments, self.overlap_steps, RULES[self.merge].opening)

    @property
    def rule(self) -> Rule:
        return rule_of(self.rule_options(), self._custom_optimizer)

    def rule_options(self) -> dict[str, Any]:
        """Return the options that `rule_of` needs, as plain values."""
        if self._custom_optimizer is not None:
            return {"merge": self.merge, "outer_optimizer": self._custom_optimizer.description, "brake": False}
        return {"merge": self.merge, **{name: getattr(self, name) for name in _CONSTANTS}, "brake": self.has_brake}

    @cached_property
    def _custom_optimizer(self) -> TorchOuterOptimizer | None:
        return None if self.outer_optimizer is None else TorchOuterOptimizer(self.outer_optimizer)

    def summary(self) -> dict[str, Any]:
        """Return the options that all replicas must agree on, as plain values."""
        names = ("sync_every", "outer_backend", "outer_bucket_mb", "compression", "fragments", "overlap_steps")
        return {name: getattr(self, name) for name in (*names, "outlier_factor")} | self.rule_options()

    def describe(self) -> str:
        """Say how often the replicas sync, and name the options that are not at their defaults."""
        if self.to_tune:
            return "tuning the syncs to the link"
        usual = Settings(merge=self.merge).summary() | {
            "merge": Settings().merge,
            "brake": self.rule_options()["brake"],
        }
        changed = {name: value for name, value in self.summary().items() if value != usual.get(name)}
        changed.pop("sync_every", None)
        return f"syncing every {counted(self.sync_every, 'step')}" + f", with {as_arguments(changed)}" * bool(changed)

    def job_summary(self) -> dict[str, Any]:
        """Return the options that the ranks of one job must agree on."""
        return self.summary() | {"outer_connections": self.outer_connections, "options to tune": self.to_tune}

    def _require(self, name: str, holds: bool, requirement: str) -> None:
        if not holds:
            raise ValueError(f"`{name}` must be {requirement}, but is {getattr(self, name)!r}.")


def _rule_meant_by(options: Mapping[str, Any]) -> dict[str, Any]:
    """Infer the rule from the user's options. Setting an option of the DiLoCo paper, but no `merge`, selects "mean"."""
    given = {name for name in (*_CONSTANTS, "outer_optimizer") if options.get(name) is not None}
    merge = options.get("merge", DEFAULT)
    is_unset = merge == DEFAULT and not given
    if merge == DEFAULT:
        merge = "mean" if given else "spectral"
    # A user's own constants for the isotropic merge are taken to be tuned without a brake.
    has_brake = merge != "isotropic" or given <= {"momentum_warmup_steps"}
    return {"merge": merge, "has_brake": has_brake, "follows_saved_rule": is_unset}


def rule_of(summary: Mapping[str, Any], optimizer: TorchOuterOptimizer | None = None) -> Rule:
    constants = {constant: summary[name] for name, constant in _CONSTANTS.items() if name in summary}
    rule = replace(RULES[summary["merge"]], optimizer=optimizer, **constants)
    return rule if summary["brake"] else replace(rule, has_brake=False, safe_weight=1.0)


def as_arguments(options: Mapping[str, Any]) -> str:
    texts = {name: f'"{value}"' if isinstance(value, str) else value for name, value in options.items()}
    return ", ".join(f"{name}={text}" for name, text in texts.items())
