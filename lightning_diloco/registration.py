"""Registers the strategy names as soon as the user imports Lightning, without importing Lightning first."""

import warnings
from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from lightning_diloco.patches import Patch

# Importing these modules registers the strategy names with `lightning`.
_FOR_LIGHTNING = ("lightning_diloco.trainer.strategy", "lightning_diloco.fabric")


def register_when_imported() -> None:
    """Register the names with each Lightning package when it is imported, or now if it has been imported already."""
    register_post_import_hook(_with_lightning, "lightning")
    register_post_import_hook(_with_pytorch_lightning, "pytorch_lightning")


def _with_lightning(_: ModuleType) -> None:
    for name in _FOR_LIGHTNING:
        import_module(name)


def _with_pytorch_lightning(_: ModuleType) -> None:
    # Both Lightning packages write their messages to the logger of whichever was imported last.
    # The import below also imports `lightning`, and must not change that logger.
    messages = import_module("lightning_utilities.core.rank_zero")
    try:
        with Patch.MESSAGE_LOGGER.replace(messages, messages.log):
            import_module("lightning_diloco.pytorch_lightning")
    except ImportError as error:
        # The two packages' versions differ. Only warn, because the program may not train with `pytorch_lightning`.
        warnings.warn(f'`strategy="diloco"` is not available to `pytorch_lightning`. {error}', stacklevel=1)
