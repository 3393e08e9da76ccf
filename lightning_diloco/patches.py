"""The ways in which the package changes other libraries' objects: a subclass where possible, otherwise a `Patch`.

tests/test_patches.py has a test for each `Patch`, which fails when the library no longer works as the patch expects.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from enum import Enum, unique
from functools import update_wrapper
from typing import Any, TypeVar

T = TypeVar("T")
# A function that returns the context in which a method is to run.
Around = Callable[[], AbstractContextManager[object]]

_MISSING = object()


@unique
class Patch(Enum):
    """The attributes that are replaced on single objects, each with its reason. A patch changes no class."""

    TRAINER_SAVE = "save_checkpoint", "No hook comes before a save, whose hooks must see the global weights."
    INFERENCE_MODE = "inference_mode", "FSDP2 can't train on the weights that it gathered in inference mode."
    MODULE_TO_CPU = "cpu", "Teardown would move DTensors off the device of their mesh."
    MODULE_NO_SYNC = "no_sync", "Scripts call it on `trainer.model`, which is the bare module where there is no DDP."
    MODULE_FORWARD = "forward", "Only a backward pass makes DDP settle its buckets, and none may depend on data."

    # The user owns the callbacks and the module, so they can't be replaced by instances of subclasses.
    EPOCH_START_PROGRESS = "on_train_epoch_start", "A save inside this hook must record whose turn is still to come."
    BATCH_END_PROGRESS = "on_train_batch_end", "A save inside this hook must record whose turn is still to come."
    VALIDATION_END_PROGRESS = "on_validation_end", "A save inside this hook must record whose turn is still to come."
    EPOCH_END_PROGRESS = "on_train_epoch_end", "A save inside this hook must record whose turn is still to come."
    TIMER_BATCH_END = "on_train_batch_end", "Timer would broadcast its clock to all replicas after every batch."
    AVERAGING_BATCH_END = "on_train_batch_end", "WeightAveraging would average one replica's local weights."
    AVERAGING_SWAP = "_swap_models", "A save within a validation would take the average for the weights."
    CHECKPOINT_BATCH_END = "on_train_batch_end", "ModelCheckpoint would save too early, or broadcast its clock."
    CHECKPOINT_SAVE = "_save_checkpoint", "Subclasses export the model here, so it must hold the global weights."
    CHECKPOINT_RANKING = "_save_topk_checkpoint", "ModelCheckpoint would rank the same global weights twice."
    EARLY_STOPPING_CHECK = "_run_early_stopping_check", "EarlyStopping would count the same global weights twice."
    RATE_SEARCH = "lr_find", "The search runs the fit loop inside `fit`, and its steps must not count."
    VALIDATION_CLOCK = "_last_val_time", "Each rank would validate by its own clock."
    PLATEAU_STEP = "step", "ReduceLROnPlateau would count the same global weights twice."
    PLATEAU_STATE = "state_dict", "A scheduler stores all its attributes, and would store the patch above."

    COMBINED_LOADERS = "_flattened", "The public setter would keep the stand-ins that track each loader's position."
    LOADER_GENERATOR = "generator", "Each pass over a loader must cost the same random draws, resumed or not."
    LOADER_SAMPLER = "sampler", "A resumed pass skips indices, so that it loads none of the skipped samples."
    LOADER_BATCH_SAMPLER = "batch_sampler", "A resumed pass skips batches, so that it loads none of their samples."
    SAMPLER_RESET = "reset", "Lightning's sampler wrapper would draw a new order at each `iter`, and at each site."
    WORKER_TERMINATE = "terminate", "Loader workers block SIGTERM, so their parent must end them with another signal."

    ZERO1_STEP = "step", "ZeRO-1 steps shards, in the optimizer object that schedulers and callbacks already hold."
    FABRIC_INPUT = "convert_input", "Fabric has no other call that precedes each forward pass and is not compiled."
    FABRIC_FORWARD = "forward_context", "Fabric has nothing else that surrounds a forward pass and is not compiled."
    DTENSOR_RNG_TRACKER = "_rng_tracker", "torch would build it with a broadcast over all replicas."
    MESSAGE_LOGGER = "log", "Importing `lightning` would redirect the messages of `pytorch_lightning`."

    def __init__(self, attribute: str, reason: str) -> None:
        self.attribute = attribute
        self.reason = reason

    def set(self, owner: object, value: object) -> None:
        """Replace the attribute for the rest of the object's life."""
        vars(owner)[self.attribute] = value

    def replace(self, owner: object, value: object) -> AbstractContextManager[None]:
        """Return a context in which the attribute has another value."""
        return replaced(owner, self.attribute, value)

    def wrap(self, owner: object, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        """Return a context in which the method is replaced by a call of `wrapper(method, *args, **kwargs)`."""
        return self.replace(owner, _WrappedMethod(owner, self.attribute, wrapper))

    def surround(self, owner: object, around: Around) -> AbstractContextManager[None]:
        """Return a context in which every call of the method runs inside `with around()`."""

        def call_inside(method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
            with around():
                return method(*args, **kwargs)

        return self.wrap(owner, call_inside)


class _WrappedMethod:
    """A method that `Patch.wrap` has replaced.

    Users copy and pickle their modules and callbacks. Such a copy gets the original method instead of this object.
    """

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._method = getattr(owner, name)
        self._wrapper = wrapper
        self.hides_own_attribute = has_own_attribute(owner, name)
        update_wrapper(self, self._method, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __reduce__(self) -> Any:
        return self._method.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self._method, memo)


def has_own_attribute(owner: object, name: str) -> bool:
    """Return whether the attribute is set on the instance itself, and not by its class or by `Patch.wrap`."""
    value = vars(owner).get(name, _MISSING)
    return value.hides_own_attribute if isinstance(value, _WrappedMethod) else value is not _MISSING


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value inside the context. For another library's object, use a `Patch` instead."""
    before = vars(owner).get(name, _MISSING)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _MISSING:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def with_overrides(stock: T, mixin: type, **class_attributes: object) -> T:
    """Return an instance of a subclass of `stock`'s class, with the methods of `mixin` and the state of `stock`.

    The subclass is built at run time, because its base depends on Lightning's namespace and may be the user's class.
    Both objects share one `__dict__`. A copy or a pickle of the returned object has the class of `stock`.
    """
    base = type(stock)

    def reduce_to_stock(_: object, protocol: int) -> Any:
        return (object.__new__, (base,), *stock.__reduce_ex__(protocol)[2:])

    members = {"__module__": base.__module__, "__reduce_ex__": reduce_to_stock, **class_attributes}
    instance: T = object.__new__(type(base.__name__, (mixin, base), members))
    instance.__dict__ = stock.__dict__
    return instance


@contextmanager
def overriding(owner: object, name: str, mixin: type, **class_attributes: object) -> Iterator[None]:
    """Add the methods of `mixin` to an attribute of `owner`, such as a Trainer's loop, inside the context."""
    stock = getattr(owner, name)
    setattr(owner, name, with_overrides(stock, mixin, **class_attributes))
    try:
        yield
    finally:
        setattr(owner, name, stock)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
