"""The names under which the strategies are registered. Each of DDP's names has its counterpart."""

from itertools import product
from typing import Any

# Some libraries, such as scvi-tools, shard their data only if "ddp" is a part of the strategy's name.
_PREFIXES = ("diloco", "diloco_ddp")
_START_METHODS = {"": "popen", "_spawn": "spawn", "_fork": "fork", "_notebook": "fork"}
_UNUSED_PARAMETERS = {
    "": {},
    "_find_unused_parameters_true": {"find_unused_parameters": True},
    "_find_unused_parameters_false": {"find_unused_parameters": False},
}


def register_names(registry: Any, strategy: type) -> None:
    """Register every name with a Trainer's or Fabric's registry, of either namespace."""
    registry.register("diloco_auto", strategy, description="DiLoCo, tuned to the link", override=True, tune=True)
    for prefix, (launch, start_method), (unused, options) in product(
        _PREFIXES, _START_METHODS.items(), _UNUSED_PARAMETERS.items()
    ):
        description = "DiLoCo: local steps, rare syncs"
        name = f"{prefix}{launch}{unused}"
        registry.register(name, strategy, description=description, override=True, start_method=start_method, **options)
