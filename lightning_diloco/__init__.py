"""DiLoCo for PyTorch Lightning. Importing the package registers the strategy name "diloco"."""

from lightning_diloco import comm
from lightning_diloco.outer.loop import OuterLoop
from lightning_diloco.trainer.callback import DiLoCoCallback
from lightning_diloco.trainer.strategy import DiLoCoStrategy

__all__ = [
    "DiLoCoCallback",
    "DiLoCoStrategy",
    "OuterLoop",
    "comm",
]
