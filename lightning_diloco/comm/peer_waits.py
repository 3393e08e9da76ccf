"""Wraps every wait for other ranks, so that long waits are reported and failures are explained."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch

from lightning_diloco.comm import sockets
from lightning_diloco.comm.peer_watchdog import watch
from lightning_diloco.tasks import Task, is_in_task

T = TypeVar("T")


# How long past `timeout` torch may take to raise its own error, which says how many ranks have connected.
_SLACK_SECONDS = 2.0
_BULK_LOOKUP = "GLOO_ENABLE_STORE_V2_API"

_when: ContextVar[str] = ContextVar("when", default="")


@contextmanager
def labelling_waits(when: str) -> Iterator[None]:
    """Add `when`, such as "in round 3", to the messages about waits inside this block."""
    token = _when.set(when)
    try:
        yield
    finally:
        _when.reset(token)


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ranks if len(ranks) <= 8 else [*ranks[:3], "...", ranks[-1]]
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(map(str, shown))}"


@dataclass(frozen=True)
class PeerWaiter:
    """Runs the calls in which `rank` waits for a set of peers. `name` is what messages call those peers."""

    rank: int
    name: str
    timeout: timedelta

    def wait(self, operation: str, action: Callable[[], T]) -> T:
        """Call `action`, which blocks in `operation` for at most `timeout`. Raise `PeerError` if a peer is lost."""
        try:
            return watched(self.rank, f"{self.name} in {operation}", action)
        except PeerError:
            raise
        except RuntimeError as error:
            message = explain_failure(error, self.rank, _when.get() or f"in {operation}", self.timeout)
            if message is None:
                raise
            raise PeerError(f"{message} Cause: {error}") from error

    def connect(self, action: Callable[[], T], made: sockets.Sockets) -> T:
        """Call `action`, which connects to the peers, and add the sockets that it opens to `made`.

        `action` runs on another thread, because torch's retries ignore both Ctrl-C and `timeout`.
        """
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def connect() -> T:
            if device is not None:
                torch.cuda.set_device(device)
            with sockets.recording(made), _addresses_in_one_request():
                return action()

        task = Task(connect, "diloco-connect")
        what = f"a connection to {self.name}"
        watched(self.rank, what, lambda: task.join(self.timeout.total_seconds() + _SLACK_SECONDS))
        error = task.exception() if task.done() else TimeoutError("No answer came.")
        if isinstance(error, Exception) and (message := explain_no_connection(error, self.rank, what, self.timeout)):
            raise PeerError(f"{message} Cause: {error}") from error
        return task.result()


@contextmanager
def _addresses_in_one_request() -> Iterator[None]:
    """Make Gloo fetch its peers' addresses together. By default each takes several round trips to the first rank."""
    is_set = _BULK_LOOKUP in os.environ
    os.environ.setdefault(_BULK_LOOKUP, "1")
    try:
        yield
    finally:
        if not is_set:
            os.environ.pop(_BULK_LOOKUP, None)


def watched(rank: int, what: str, action: Callable[[], T]) -> T:
    """Call `action`, in which `rank` waits for `what`, under the watchdog.

    A wait inside a `Task` is not watched, because the thread that waits for the task reports it.
    """
    if is_in_task():
        return action()
    return watch(rank, f"{what}, {when}" if (when := _when.get()) else what, action)


_RESET = re.compile(r"Connection reset by peer|Broken pipe|Software caused connection abort")
_CLOSED = re.compile(r"Connection closed by peer|Socket (unexpectedly )?closed|likely closed|remote process exited")
_SILENT = re.compile(r"Timed out waiting|pair closure|Connection timed out|No route to host")
_UNREACHED = re.compile(r"[Tt]imed out|wait timeout|Connect timeout|No route to host|Connection refused")
_RESUME = 'To continue from the last checkpoint, start the job again, under a Trainer with `ckpt_path="last"`.'
# After one connection of a dying process has ended, its other connections may take this long to end.
_DYING_SECONDS = 1.0


class PeerError(RuntimeError):
    """A peer, or the connection to it, has failed.

    This is not a `TimeoutError`, because callers assume that their state is still consistent after a timeout.
    """


def explain_failure(error: Exception, rank: int, when: str, timeout: timedelta) -> str | None:
    """Describe why a collective failed and what to do. Return None if `error` is not about a peer."""
    # Only the first system call sees a reset. To later calls, the connection just looks closed.
    if _RESET.search(str(error)) or _CLOSED.search(str(error)):
        if sockets.are_known() and not _other_connections_end():
            return (
                f"A connection of rank {rank} was reset {when}, though its peer seems to be alive. Unless another "
                f"rank's log has an earlier error, suspect a firewall or NAT on the way. {_RESUME}"
            )
        cause = "its connections were reset or closed. Either it has exited, or the network dropped them all"
    elif _SILENT.search(str(error)):
        cause = f"it did not answer within `timeout` ({timeout}). It is stuck or slow, or the network is down"
    else:
        return None
    return f"Rank {rank} lost a peer {when}: {cause}. Check the other ranks' logs. {_RESUME}"


def explain_no_connection(error: Exception, rank: int, what: str, timeout: timedelta) -> str | None:
    """Like `explain_failure`, for an error that occurs while the ranks are still connecting."""
    if _RESET.search(str(error)) or _CLOSED.search(str(error)):
        return f"A connection was reset or closed while rank {rank} waited for {what}. Check the other ranks' logs."
    if isinstance(error, TimeoutError) or _UNREACHED.search(str(error)):
        return (
            f"Rank {rank} gave up waiting for {what} (`timeout` is {timeout}). Check that all ranks have started, and "
            "that they reach each other on all ports of the interface that GLOO_SOCKET_IFNAME names."
        )
    return None


def _other_connections_end() -> bool:
    """Return whether at least two connections end within `_DYING_SECONDS`.

    This tells a dead peer from a firewall's reset: a process has several connections to each peer, and all of them
    end when it dies.
    """
    deadline = time.monotonic() + _DYING_SECONDS
    while sockets.count_ended() < 2:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
