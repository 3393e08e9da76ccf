"""What a site says about how it trains, so that others can notice a difference and `export` can keep it."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_diloco.engine.front_end import FrontEnd
from lightning_diloco.replica.agreement import differences
from lightning_diloco.store.bucket.records import Profile

# These choose a kernel, and not what it computes.
_NOT_COMPARED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def profile_of(optimizers: Sequence[Optimizer], front_end: FrontEnd, is_fresh: bool) -> Profile:
    """Schedulers move a group's values, so only an optimizer that `is_fresh` shows more than it was built with."""
    settings = {}
    for index, optimizer in enumerate(optimizers):
        label = f"optimizer {index}" if len(optimizers) > 1 else "the optimizer"
        settings[label] = type(optimizer).__name__
        own = {key: value for key, value in optimizer.defaults.items() if key not in _NOT_COMPARED}
        settings |= {f"{key} of {label}": _literal(value) for key, value in own.items()}
        for number, group in enumerate(optimizer.param_groups):
            values = {key: group[key] for key in own.keys() & group.keys() if is_fresh}
            values |= {"lr": group["initial_lr"]} if "initial_lr" in group else {}
            settings |= {f"{key} of group {number} of {label}": _literal(value) for key, value in values.items()}
    return Profile(settings, {str(key): _literal(value) for key, value in front_end.hyperparameters.items()})


def contrast(theirs: Profile, own: Profile, there: str) -> str:
    """In words, and empty if they agree in all that both state."""
    both = [its.optimizers | its.hyperparameters for its in (theirs, own)]
    first, second = ({key: value for key, value in its.items() if key in both[0] and key in both[1]} for its in both)
    return differences(first, second, (there, "here"))


def hyperparameters_in(profile: Profile) -> tuple[dict[str, Any], list[str]]:
    """The values, and the names of those that were no literals."""
    values = {}
    for name, text in profile.hyperparameters.items():
        with suppress(ValueError, SyntaxError):
            values[name] = ast.literal_eval(text)
    return values, sorted(profile.hyperparameters.keys() - values.keys())


def _literal(value: Any) -> str:
    text = repr(value.item() if isinstance(value, Tensor) and value.numel() == 1 else _plain(value))
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(text)
        return text
    return f"<{type(value).__name__}>"


def _plain(value: Any) -> Any:
    return {key: _plain(its) for key, its in value.items()} if isinstance(value, Mapping) else value
