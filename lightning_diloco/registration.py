"""Registers the strategy names as soon as Lightning is imported, and never imports it for that."""

import warnings
from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from lightning_diloco.patches import Patch

# Importing each of these registers its names with `lightning`.
_FOR_LIGHTNING = ("lightning_diloco.trainer.strategy", "lightning_diloco.fabric")


def register_when_imported() -> None:
    """At once for a package that is imported already."""
    register_post_import_hook(_with_lightning, "lightning")
    register_post_import_hook(_with_pytorch_lightning, "pytorch_lightning")


def _with_lightning(_: ModuleType) -> None:
    for name in _FOR_LIGHTNING:
        import_module(name)


def _with_pytorch_lightning(_: ModuleType) -> None:
    # Both write their messages to the logger of the one that was imported last, which our import must not change.
    messages = import_module("lightning_utilities.core.rank_zero")
    try:
        with Patch.MESSAGE_LOGGER.replace(messages, messages.log):
            import_module("lightning_diloco.pytorch_lightning")
    except ImportError as error:  # of another version, which this program may not even train with
        warnings.warn(f'`strategy="diloco"` is not available to `pytorch_lightning`. {error}', stacklevel=1)
