"""What differs under Ray Train, which starts the ranks itself and tells Lightning neither their nodes nor devices."""

import os
from importlib import import_module
from typing import Any

import torch


def is_in_use(strategy: Any) -> bool:
    return type(strategy.cluster_environment).__name__ == "RayLightningEnvironment"


def node_count(world_size: int) -> int:
    """Return the number of nodes. If they hold unlike numbers of ranks, count them all as one."""
    nodes, rest = divmod(world_size, int(os.environ["LOCAL_WORLD_SIZE"]))
    return 1 if rest else nodes


def device() -> torch.device:
    return import_module("ray.train.torch").get_device()
