"""Says in plain words where a run's time went, what held it back, and which setting would help."""

import math
from collections.abc import Sequence

import numpy as np

from lightning_diloco.command.report.run_log import RunLog
from lightning_diloco.names import counted, format_bytes, format_seconds
from lightning_diloco.tuning.cost_model import GOOD_SHARE


def verdict(run: RunLog) -> list[str]:
    """Return sentences, of which the first is the headline. Backticks enclose settings."""
    if not any(len(series.steps) for series in run.metrics.values()):
        return ["This run has logged nothing yet.", run.state]
    if not run.is_diloco:
        timing = ["This log has none of DiLoCo's metrics, so it is shown for comparison."]
    elif not run.parts:
        timing = ["This log lacks the times of the rounds, so it doesn't show what held the run back."]
    else:
        timing = _timing(run)
    return [*timing, *_health(run), *_totals(run), run.state]


def comparison(runs: Sequence[RunLog]) -> str:
    """Compare the validation losses at the last step that all the runs have reached."""
    losses = {index: run.loss(of_validation=True).finite() for index, run in enumerate(runs)}
    losses = {index: loss for index, loss in losses.items() if len(loss.steps)}
    if len(losses) < 2:
        return ""
    step = min(loss.steps[-1] for loss in losses.values())
    figures = (f"{np.interp(step, *loss):.4g} for run {index + 1}" for index, loss in losses.items())
    return f"At step {step:,.0f} the validation loss is {', '.join(figures)}."


def _timing(run: RunLog) -> list[str]:
    total = run.round_seconds.values.sum()
    shares = {part: seconds.sum() / total for part, seconds in run.parts.items()}
    computing = shares.pop("computing")
    headline = f"It spent {computing:.0%} of its {format_seconds(total)} computing."
    slowest, slow_share = _slowest_replica(run)
    # A log has only the first replica's waits, and that replica doesn't wait if it is the slowest.
    if slowest is not None and slow_share >= max(1 - GOOD_SHARE, shares["transfer"], shares["saving"]):
        return [
            headline,
            f"Replica {slowest} held it back: the fastest replica waited for {slow_share:.0%} of its time.",
            "Check that replica's hardware and data loading, or let each go at its own pace with `StoreExchange`.",
        ]
    if computing >= GOOD_SHARE:
        return [headline, "Nothing held it back, and no setting would gain much."]
    cause = max(shares, key=shares.__getitem__)
    if cause == "transfer":
        return [headline, f"The link held it back: transfers took {shares[cause]:.0%}.", _link_advice(run, computing)]
    if cause == "saving":
        advice = "Save with `DiLoCoCheckpoint`, which uploads in the background, or less often with `every_n_rounds`."
        return [headline, f"Saves held it back: they took {shares[cause]:.0%}.", advice]
    if run.by_replica("share"):
        advice = (
            "A lower `grace_seconds` shortens the wait for a site that has died, and a higher `sync_every` the rest."
        )
    else:
        advice = "Their steps vary, which a higher `sync_every` evens out."
    return [headline, f"Waiting for other replicas held it back: that took {shares[cause]:.0%}.", advice]


def _slowest_replica(run: RunLog) -> tuple[int | None, float]:
    """Return the slowest replica of one job, and the share of its time that the fastest waits. Sites don't wait."""
    known = {replica: series.finite().values for replica, series in run.by_replica("step_seconds").items()}
    medians = {replica: float(np.median(values)) for replica, values in known.items() if values.sum() > 0}
    if run.by_replica("share") or max(medians.values(), default=0) <= 0:
        return None, 0.0
    slowest = max(medians, key=medians.__getitem__)
    share = 1 - min(medians.values()) / medians[slowest]
    return (slowest, share) if share > 0.1 else (None, 0.0)


def _link_advice(run: RunLog, computing: float) -> str:
    advice = 'Use `strategy="diloco_auto"`, or set `compression="int4"` and `overlap_steps` yourself.'
    steps = run.round_seconds.steps
    if len(steps) < 2 or computing <= 0:
        return advice
    sync_every = round(np.median(np.diff(steps)))
    ratio = run.parts["transfer"].sum() / run.parts["computing"].sum()
    enough = math.ceil(sync_every * ratio * GOOD_SHARE / (1 - GOOD_SHARE))
    if enough <= sync_every:
        return advice
    return f"{advice} Without those, `sync_every` would have to rise from {sync_every:,} to about {enough:,}."


def _health(run: RunLog) -> list[str]:
    sentences = []
    if count := int((run.own("left_out").values > 0).sum()):
        sentences.append(f"A replica was left out in {counted(count, 'round')}: check its data and learning rate.")
    loss = run.loss(of_validation=False)
    if len(broken := loss.steps[~np.isfinite(loss.values)]):
        sentences.append(f"The loss was not finite {counted(len(broken), 'time')}, first at step {broken[0]:,.0f}.")
    return sentences


def _totals(run: RunLog) -> list[str]:
    sentences = [f"It reached step {run.last_step:,}."]
    if len(validation := run.loss(of_validation=True).finite().values):
        sentences.append(f"Its last validation loss is {validation[-1]:.4g}.")
    if sent := run.own("bytes_sent").finite().values.sum():
        sentences.append(f"Each replica sent {format_bytes(sent)}.")
    return sentences
