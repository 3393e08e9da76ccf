"""Supports both of Lightning's namespaces, `lightning.pytorch` and `pytorch_lightning`.

They have the same code, but their classes are distinct objects. This package imports `lightning.pytorch`.
It looks up a class's counterpart in `pytorch_lightning` only if the user has imported that.
"""

import sys
from typing import TYPE_CHECKING, Any, TypeVar

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

# The mixins' bases for type checking. At run time, each mixin is combined with the class of one namespace.
if TYPE_CHECKING:
    from lightning.pytorch import Callback as AnyCallback
    from lightning.pytorch.callbacks import ModelCheckpoint as AnyModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy as AnyDDPStrategy
else:
    AnyCallback = AnyDDPStrategy = AnyModelCheckpoint = object

__all__ = ["AnyCallback", "AnyDDPStrategy", "AnyModelCheckpoint"]

T = TypeVar("T")
NEW = "lightning.pytorch"
OLD = "pytorch_lightning"
# For each namespace, the module from which users import this package's classes.
PUBLIC_MODULE = {NEW: "lightning_diloco", OLD: "lightning_diloco.pytorch_lightning"}


def namespace_of(instance: object) -> str:
    return OLD if any(kind.__module__.partition(".")[0] == OLD for kind in type(instance).__mro__) else NEW


def _under_old_name(stock: Any) -> Any:
    """Return the `pytorch_lightning` counterpart of a class, function or module of Lightning.

    Return `stock` itself if it is not Lightning's, or if the counterpart's module has not been imported.
    """
    is_module = not hasattr(stock, "__qualname__")
    name = stock.__name__ if is_module else stock.__module__
    module = sys.modules.get(name.replace(NEW, OLD).replace("lightning.fabric", "lightning_fabric"))
    if module is None:
        return stock
    return module if is_module else getattr(module, stock.__qualname__)


def counterpart(stock: T, instance: object) -> T:
    """Return the counterpart of `stock` in the namespace of `instance`, which is a Trainer, a module or a strategy."""
    return _under_old_name(stock) if namespace_of(instance) == OLD else stock


def in_both_namespaces(*kinds: type[T]) -> tuple[type[T], ...]:
    """Return the classes and their counterparts, for `isinstance`. A Trainer takes callbacks from both namespaces."""
    return (*kinds, *map(_under_old_name, kinds))


def overrides(module: LightningModule, hook: str) -> bool:
    return is_overridden(hook, module, counterpart(LightningModule, module))
