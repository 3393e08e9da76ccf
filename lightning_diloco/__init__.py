"""DiLoCo for PyTorch Lightning. Importing the package, before or after Lightning, registers the name "diloco"."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_diloco import comm
from lightning_diloco.checkpoint.stored_weights import load_global_weights
from lightning_diloco.mistakes import shorten_uncaught_mistakes
from lightning_diloco.outer_loop import OuterLoop
from lightning_diloco.registration import register_when_imported
from lightning_diloco.replica.pipeline.runner import Pipeline
from lightning_diloco.replica.zero1 import ZeRO1
from lightning_diloco.store.options import StoreExchange

__all__ = [
    "DiLoCoCallback",
    "DiLoCoCheckpoint",
    "DiLoCoStrategy",
    "OuterLoop",
    "Pipeline",
    "StoreExchange",
    "ZeRO1",
    "comm",
    "load_global_weights",
]

# These classes are loaded at their first use, because they import Lightning, which takes seconds.
_LAZY = {
    "DiLoCoCallback": "trainer.callback",
    "DiLoCoCheckpoint": "trainer.checkpoint_callback",
    "DiLoCoStrategy": "trainer.strategy",
}

if TYPE_CHECKING:
    from lightning_diloco.trainer.callback import DiLoCoCallback
    from lightning_diloco.trainer.checkpoint_callback import DiLoCoCheckpoint
    from lightning_diloco.trainer.strategy import DiLoCoStrategy
else:

    def __getattr__(name: str) -> type:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


register_when_imported()
shorten_uncaught_mistakes()
