"""Holds a script's signal handlers back during a sync, because a handler may call `fabric.save`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_NUMBERS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """Run the handlers of signals that arrive inside this context only when it ends."""
    numbers = _NUMBERS if threading.current_thread() is threading.main_thread() else []
    handlers: dict[int, Any] = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    arrived: list[tuple[int, Any]] = []
    for number in handlers:
        signal.signal(number, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
