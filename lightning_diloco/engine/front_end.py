"""What the loop needs to know about the program that drives it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_diloco.engine.meetings import Flag

# Gives what this rank asks of the others at this moment, such as a stop or a save.
Requests = Callable[[], Flag]


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """The defaults are those of a loop that its user writes, about which little is known."""

    requests: Requests = lambda: Flag.NONE
    # If the loop has all the optimizers, a parameter that none of them steps counts as frozen.
    gives_all_optimizers: bool = False
    # None if the end of the run is not known.
    steps_left: Callable[[], int | None] = lambda: None

    # Only sites need the rest.
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    # The argument of the model's constructor that takes the hyperparameters.
    hparams_name: str | None = None
    # The Trainer's `global_step` at the loop's step 0, or None if the two count differently.
    first_global_step: Callable[[], int | None] = lambda: None
    # Whether the loop's state comes from a checkpoint. A site that has tuned joins after step 0 without one.
    has_resumed: Callable[[], bool] = lambda: False
    why_stopping: Callable[[], str] = lambda: "its loop has finished"
