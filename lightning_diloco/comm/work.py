"""One handle for many collectives in flight."""

from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol


class Operation(Protocol):
    def wait(self) -> Any: ...

    def is_completed(self) -> bool: ...


def _call(wait: Callable[[], Any]) -> Any:
    return wait()


class Work:
    """A handle for several operations, which may be other `Work` handles. Results are in place once it has completed.

    It has no thread of its own: callbacks run inside the call to `wait` or `is_completed` that finds it finished.
    `waiter` receives each operation's `wait` method, and must call it.
    """

    def __init__(self, *operations: Operation, waiter: Callable[[Callable[[], Any]], Any] = _call) -> None:
        self._waiter = waiter
        self._pending: deque[tuple[Operation, Callable[[], object] | None]] = deque((op, None) for op in operations)
        self._callbacks: list[Callable[[Work], object]] = []
        self._error: Exception | None = None

    def add(self, operation: Operation, then: Callable[[], object] | None = None) -> None:
        """Add `operation` to this handle. `then` is called after the operation has succeeded."""
        self._pending.append((operation, then))

    def on_finish(self, callback: "Callable[[Work], object]") -> "Work":
        """Call `callback(work)` once, when every operation has succeeded or one has failed."""
        self._callbacks.append(callback)
        self._advance(block=False)
        return self

    def is_completed(self) -> bool:
        """Return whether `wait` would return or raise at once."""
        self._advance(block=False)
        return not self._pending

    def wait(self) -> None:
        """Block until all operations have finished, and raise the first failure."""
        self._advance(block=True)
        if self._error is not None:
            raise self._error

    def exception(self) -> Exception | None:
        """Return the first failure so far, without blocking."""
        self._advance(block=False)
        return self._error

    def __enter__(self) -> "Work":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # Wait even if the block has raised. Otherwise the operations would write into tensors that are used again.
        self._advance(block=True)
        if error is None:
            self.wait()

    def _advance(self, block: bool) -> None:
        while self._pending and (block or self._pending[0][0].is_completed()):
            operation, then = self._pending.popleft()
            try:
                self._waiter(operation.wait)
                if then is not None:
                    then()
            except Exception as error:
                # Drop the other operations: each would take a whole timeout to fail for the same reason.
                self._error = error
                self._pending.clear()
        while not self._pending and self._callbacks:
            self._callbacks.pop(0)(self)
