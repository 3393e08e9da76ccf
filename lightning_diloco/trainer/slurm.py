"""Identifies the current SLURM job, and requeues it."""

import logging
import os
import subprocess
from collections.abc import Callable

log = logging.getLogger("lightning_diloco")


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return job_id() is not None and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def requeue(terminated: bool, instead: Callable[[], object] | None = None) -> None:
    """Put this job back into the queue, unless the job is meant to end. If `instead` is given, call it to do so.

    The job's state is checked first, because `scontrol requeue` would also revive a job that is being cancelled.
    A SIGTERM (`terminated`) counts as a cancellation, unless SLURM lists a pre-emption time for the job.
    A pre-empted job must requeue itself: before 24.05, SLURM does not requeue a job that exits within its GraceTime.
    """
    job = job_id()
    try:
        # A heterogeneous job has a line for each component, and is requeued as a whole through the first.
        listing = _run("squeue", "--noheader", "--Format=State:|,PreemptTime:|,HetJobID:", f"--jobs={job}")
        components = [[field.strip() for field in line.split("|")] for line in listing.splitlines()]
        states = {state for state, _, _ in components}
        if states != {"RUNNING"}:
            log.warning(f"SLURM job {job} is {' and '.join(sorted(states)) or 'gone'}, so it is not requeued.")
        elif terminated and not any(preempted[:1].isdigit() for _, preempted, _ in components):
            log.warning(f"SLURM job {job} was terminated and not pre-empted, so it is not requeued.")
        elif instead is not None:
            instead()
        else:
            job = components[0][2] if components[0][2].isdigit() else job
            log.warning(f"Requeueing SLURM job {job}.")
            _run("scontrol", "requeue", str(job))
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "stderr", None) or error
        log.error(
            f"Could not requeue SLURM job {job} from here. Its checkpoint is saved: have the batch script requeue it "
            f"on this exit code, as examples/slurm.sbatch does, or submit it again. Cause: {cause}"
        )


def _run(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
