"""Tracks the TCP connections of the package's own process groups.

torch does not expose them, so they are found in Linux's /proc: they are the sockets that appear while a group connects.
"""

import os
import socket
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A connection is probed after this much silence. Some firewalls forget one after only 240 s.
KEEP_ALIVE_SECONDS = 30
# This is the most that Linux allows, so that an outage between two syncs doesn't end a connection.
_UNANSWERED_PROBES = 127
# How long a closing rank waits for a peer to acknowledge its last message.
_DELIVERY_SECONDS = 5.0
_ESTABLISHED = 1
# The fields `tcpi_unacked` and `tcpi_notsent_bytes` of the kernel's `struct tcp_info`.
_UNDELIVERED = struct.Struct("24xI116xI")

# File descriptors by inode. The inode shows when a descriptor has been closed and reused.
Sockets = dict[int, int]

# The connections of all open groups. The dict is replaced, never changed in place, so that threads can share it.
_to_peers: Sockets = {}


@contextmanager
def recording(found: Sockets) -> Iterator[None]:
    """Add the connections that torch opens in this block to `found`, and turn on keep-alive against firewalls."""
    global _to_peers
    before = _all_sockets()
    yield
    new = {inode: descriptor for inode, descriptor in _all_sockets().items() if inode not in before}
    # Listeners are included, because they pass keep-alive on to the connections that they accept later.
    for inode, connection in _duplicates(new, only_established=False):
        if _belongs_to_torch(new[inode], connection):
            _keep_alive(connection)
            found[inode] = new[inode]
    known = _to_peers | found
    _to_peers = {inode: known[inode] for inode, _ in _duplicates(known)}


def are_known() -> bool:
    """Return whether any connection was found, which takes a /proc."""
    return bool(_to_peers)


def count_ended() -> int:
    """Count the connections to peers that have been closed or reset."""
    return len(_to_peers) - sum(1 for _ in _duplicates(_to_peers))


def disconnect_all() -> None:
    """End all connections to peers. This makes every wait in Gloo fail, and nothing else can interrupt such a wait."""
    _shut_down(_to_peers)


def close(sockets: Sockets) -> None:
    """End these connections after the peers have received what was sent. Gloo's own close would drop that data."""
    global _to_peers
    _to_peers = {inode: descriptor for inode, descriptor in _to_peers.items() if inode not in sockets}
    deadline = time.monotonic() + _DELIVERY_SECONDS
    while time.monotonic() < deadline and any(
        _has_undelivered_data(connection) for _, connection in _duplicates(sockets)
    ):
        time.sleep(0.005)
    _shut_down(sockets)


def _belongs_to_torch(descriptor: int, connection: socket.socket) -> bool:
    """Return whether torch opened this socket, rather than a thread of the user's at the same time.

    Python marks its sockets as not inheritable, and Gloo and NCCL don't. A rendezvous socket is recognised by its port.
    """
    if os.get_inheritable(descriptor):
        return True
    ports = [connection.getsockname()[1]]
    with suppress(OSError):  # a listener has no peer
        ports.append(connection.getpeername()[1])
    return os.environ.get("MASTER_PORT") in [str(port) for port in ports]


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _UNANSWERED_PROBES)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEP_ALIVE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEP_ALIVE_SECONDS)


def _has_undelivered_data(connection: socket.socket) -> bool:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _UNDELIVERED.size)
    return any(_UNDELIVERED.unpack(info.ljust(_UNDELIVERED.size, b"\0")))


def _shut_down(sockets: Sockets) -> None:
    for _, connection in _duplicates(sockets):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _all_sockets() -> Sockets:
    found = {}
    for path in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # closed since the listing
            if stat.S_ISSOCK((status := os.fstat(int(path.name))).st_mode):
                found[status.st_ino] = int(path.name)
    return found


def _duplicates(sockets: Sockets, *, only_established: bool = True) -> Iterator[tuple[int, socket.socket]]:
    """Yield the inode and a temporary duplicate of each TCP socket in `sockets` that is still open."""
    for inode, descriptor in sockets.items():
        with suppress(OSError):
            if os.fstat(descriptor).st_ino != inode:
                continue
            # With this type Python leaves the blocking mode alone, whatever `socket.setdefaulttimeout` says.
            with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as duplicate:
                state = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]  # fails for other kinds
                if state == _ESTABLISHED or not only_established:
                    yield inode, duplicate
