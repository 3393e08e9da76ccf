"""Converts values that earlier releases stored to the current format, so that no other code sees an old format.

A whole bucket of format version 1 is migrated by `store/version1.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

# The kinds of outer state by name that releases after the first have added.
_LATER_NAMED = (
    *("cohorts", "written_buffers"),
    *(f"writes/{kind}" for kind in ("written", "merged_in", "constrained", "just_merged", "shown")),
)


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the settings that earlier releases did not store.

    Release 0.1.0 may store no `merge`, which stands for "mean". Before 0.3.0, no rule had a brake.
    """
    return {**stored, "merge": stored.get("merge", "mean"), "brake": stored.get("brake", False)}


def upgrade_outer_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the values of `engine.state.export` that earlier releases did not store."""
    steps = stored["steps"]
    defaults = {
        "ended_at": 0,
        "is_tuning": False,
        "steps_trained": ([steps - step for step in stored["synced_at"]], steps),
        "accepted_movement": {},
        "movement_by_replica": {},
        "step_history": ([], 0.0),
        "sent_buffers": None,
        "left_out_at": None,
    }
    upgraded = {
        "settings": upgrade_settings(stored["settings"]),
        "in_flight": [(apply_at, {"outliers": (), **report}) for apply_at, report in stored["in_flight"]],
        "by_name": {kind: {} for kind in _LATER_NAMED} | stored["by_name"],
    }
    return defaults | dict(stored) | upgraded


def upgrade_outer_loop_dict(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a stored `OuterLoop.state_dict()` to the current format."""
    layout = {"merge": "mean", **stored["layout"]}
    return {**stored, "layout": layout, "values": upgrade_outer_state(stored["values"])}


def upgrade_fabric_progress(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the values of `FabricRun.progress` that earlier releases did not store."""
    return {"steps_ahead": 0, "evaluations": {"are_shared": True, "recent_steps": []}, **stored}


def parameter_order(optimizer: Mapping[str, Any], stepped: Sequence[str], stages: int) -> list[list[str]] | None:
    """Return the parameter names in each of a saved optimizer's groups, or None if they can't be known.

    Release 0.1.0 stored no order. For an optimizer that was not split, the order can be recovered from `stepped`,
    which names the stepped parameters in the optimizer's own order.
    """
    if optimizer.get("order"):
        return optimizer["order"]
    groups = [group["params"] for group in optimizer["extras"]["param_groups"]]
    count = sum(map(len, groups))
    if stages > 1 or (stepped and (optimizer["is_split"] or len(stepped) != count)):
        return None
    return [[stepped[position] if stepped else "" for position in group] for group in groups]
