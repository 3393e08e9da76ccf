"""Registers the strategy names as soon as the user imports Lightning, without importing Lightning first."""

import warnings
from argparse import ArgumentParser
from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from lightning_diloco.mistakes import suggest_options_in
from lightning_diloco.patches import Patch

# Importing these modules registers the strategy names with `lightning`.
_FOR_LIGHTNING = ("lightning_diloco.trainer.strategy", "lightning_diloco.fabric")


def register_when_imported() -> None:
    """Register the names with each Lightning package when it is imported, or now if it has been imported already."""
    register_post_import_hook(_with_lightning, "lightning")
    register_post_import_hook(_with_pytorch_lightning, "pytorch_lightning")
    register_post_import_hook(_with_lightning_fabric, "lightning_fabric")
    register_post_import_hook(_with_cli, "lightning.pytorch.cli")
    register_post_import_hook(_with_cli, "pytorch_lightning.cli")
    register_post_import_hook(_with_ray_train, "ray.train.lightning")


def _with_lightning(_: ModuleType) -> None:
    for name in _FOR_LIGHTNING:
        import_module(name)


def _import_keeping_logger(name: str) -> ModuleType:
    """Import a module that imports `lightning`.

    All Lightning packages write their messages to the logger of whichever was imported last, and that must not change.
    """
    messages = import_module("lightning_utilities.core.rank_zero")
    with Patch.MESSAGE_LOGGER.replace(messages, messages.log):
        return import_module(name)


def _with_pytorch_lightning(_: ModuleType) -> None:
    try:
        _import_keeping_logger("lightning_diloco.pytorch_lightning")
    except ImportError as error:
        # The two packages' versions differ. Only warn, because the program may not train with `pytorch_lightning`.
        warnings.warn(f'`strategy="diloco"` is not available to `pytorch_lightning`. {error}', stacklevel=1)


def _with_lightning_fabric(package: ModuleType) -> None:
    _import_keeping_logger("lightning_diloco.fabric.strategy").register_with(package)


def _with_cli(module: ModuleType) -> None:
    # Without jsonargparse the class still exists, but is no parser.
    if issubclass(module.LightningArgumentParser, ArgumentParser):
        suggest_options_in(module.LightningArgumentParser)


def _with_ray_train(package: ModuleType) -> None:
    # Ray's `prepare_trainer` takes only its own strategies. Their base class is abstract, so it can adopt another.
    package.RayDDPStrategy.register(import_module("lightning_diloco.trainer.strategy").DiLoCoStrategy)
