"""What makes a save's .ckpt a checkpoint that Lightning itself can resume from."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor

from lightning_diloco.comm.tensors import is_dtensor


def is_finite(state: Mapping[Any, Mapping[str, Any]]) -> bool:
    """Return whether an optimizer's state is finite. That of a replica that has diverged is not, until a sync."""
    values = (value for entry in state.values() for value in entry.values() if isinstance(value, Tensor))
    return all(is_dtensor(value) or value.is_sparse or value.isfinite().all() for value in values)


def without_diverged_state(optimizer_states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Empty the states that would ruin sound weights at their first step."""
    return [saved if is_finite(saved.get("state", {})) else saved | {"state": {}} for saved in optimizer_states]


def settled_loops(loops: dict[str, Any], progress: Mapping[str, Any]) -> dict[str, Any]:
    """Return Lightning's counters with the save's batch marked as done, and its epoch too after the last batch.

    Otherwise, if fewer devices make the epoch longer, Lightning would continue it and step its schedulers again.
    """
    loops = deepcopy(loops)
    loop = loops["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]
    epochs = loop["epoch_progress"]
    total, this_epoch = progress.get("batches", (batches["total"]["processed"], batches["current"]["processed"]))
    started = epochs["current"]["started"]
    has_ended = epochs["current"]["processed"] == epochs["current"]["started"]
    was_last = batches["is_last_batch"] and this_epoch == batches["current"]["ready"]
    # Reaching `max_steps` runs the end-of-epoch hooks even if the epoch has batches left.
    is_under_way = started > 0 and not was_last and (this_epoch > 0 or not has_ended)
    batches["total"] = dict.fromkeys(batches["total"], total)
    batches["current"] = dict.fromkeys(batches["current"], this_epoch if is_under_way else 0)
    batches["is_last_batch"] = False
    for tracker in (epochs["total"], epochs["current"]):
        done = tracker["started"] - is_under_way
        tracker.update(ready=tracker["started"], processed=done, completed=done)

    # Update the loggers' step. Lightning increments it only after a batch's hooks and its validation.
    steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]["completed"]
    logged = loop["epoch_loop.state_dict"]
    logged["_batches_that_stepped"] = steps or logged["_batches_that_stepped"] + (progress["phase"] != "done")
    return loops
