"""The public classes for code that uses `pytorch_lightning`. Importing this registers the strategy names there."""

import lightning
import pytorch_lightning as pl

from lightning_diloco import OuterLoop, Pipeline, StoreExchange, ZeRO1, comm, load_global_weights
from lightning_diloco.trainer.callback import CallbackMixin
from lightning_diloco.trainer.checkpoint_callback import CheckpointMixin
from lightning_diloco.trainer.strategy import StrategyMixin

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

_RELEASE = lightning.__version__.split(".")[:2]
if pl.__version__.split(".")[:2] != _RELEASE:
    raise ImportError(
        f"pytorch-lightning is at {pl.__version__} and lightning at {lightning.__version__}, but DiLoCo needs the same "
        f'release of both. Run `pip install "pytorch-lightning=={".".join(_RELEASE)}.*"`.'
    )


# The ignores are needed because mypy sees the mixins as subclasses of the classes in `lightning.pytorch`.
class DiLoCoCallback(CallbackMixin, pl.Callback):  # type: ignore[misc]
    __doc__ = CallbackMixin.__doc__


class DiLoCoCheckpoint(CheckpointMixin, pl.callbacks.ModelCheckpoint):  # type: ignore[misc]
    __doc__ = CheckpointMixin.__doc__


class DiLoCoStrategy(StrategyMixin, pl.strategies.DDPStrategy):  # type: ignore[misc]
    __doc__ = StrategyMixin.__doc__
    _callback_class = DiLoCoCallback


DiLoCoStrategy.register_strategies(pl.strategies.StrategyRegistry)
