"""What the loop needs to know about the program that drives it."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_diloco.engine.meetings import Flag

# Returns what this rank currently asks of the others, such as a stop or a save.
Requests = Callable[[], Flag]


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """Describes a front end. The defaults suit a user's own training loop, about which little is known."""

    requests: Requests = lambda: Flag.NONE
    # Whether the loop is given all optimizers. If so, a parameter that none of them steps counts as frozen.
    gives_all_optimizers: bool = False
    # DDP's option. Without it, every buffer stays its rank's own.
    broadcast_buffers: bool = True
    # Returns None if the end of the run is not known.
    steps_left: Callable[[], int | None] = lambda: None

    # Only sites need the fields below.
    # The Trainer's `global_step` at the loop's step 0, or None if the two count differently.
    first_global_step: Callable[[], int | None] = lambda: None
    # Whether the loop's state comes from a checkpoint.
    # The step doesn't tell, because a site that has tuned also joins after step 0.
    has_resumed: Callable[[], bool] = lambda: False
    why_stopping: Callable[[], str] = lambda: "its loop has finished"
