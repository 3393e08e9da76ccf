"""A site's profile, which holds its inner optimizers' settings. Sites compare profiles to warn about differences."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_diloco.replica.agreement import differences
from lightning_diloco.store.bucket.records import Profile

# These list the parameters or choose a kernel. They don't change what the optimizer computes.
_NOT_COMPARED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def profile_of(optimizers: Sequence[Optimizer], is_fresh: bool) -> Profile:
    """Build this site's profile.

    Schedulers change the values of a parameter group, so those are included only if the optimizers are fresh.
    The optimizers' defaults and each group's initial learning rate are always included.
    """
    settings = {}
    for index, optimizer in enumerate(optimizers):
        label = f"optimizer {index}" if len(optimizers) > 1 else "the optimizer"
        settings[label] = type(optimizer).__name__
        defaults = {key: value for key, value in optimizer.defaults.items() if key not in _NOT_COMPARED}
        settings |= {f"{key} of {label}": _literal(value) for key, value in defaults.items()}
        for number, group in enumerate(optimizer.param_groups):
            values = {key: group[key] for key in defaults.keys() & group.keys()} if is_fresh else {}
            if "initial_lr" in group:
                values["lr"] = group["initial_lr"]
            settings |= {f"{key} of group {number} of {label}": _literal(value) for key, value in values.items()}
    return Profile(settings)


def describe_differences(other: Profile, own: Profile, there: str) -> str:
    """Describe how two profiles differ in the entries that both have. Return "" if they agree."""
    return differences(
        {key: value for key, value in other.optimizers.items() if key in own.optimizers},
        {key: value for key, value in own.optimizers.items() if key in other.optimizers},
        (there, "here"),
    )


def hyperparameters_in(profile: Profile) -> tuple[dict[str, Any], list[str]]:
    """Return the hyperparameters that a run of version 2 has stored as literals, and the names of the others."""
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
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
