"""The TCP connections of the package's own process groups.

torch gives no handle on them, so they are found in Linux's /proc, as the sockets that appear while a group connects.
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
# The most that Linux allows, so that an outage between two syncs ends no connection.
_UNANSWERED_PROBES = 127
# How long a closing rank waits for a peer to acknowledge its last message.
_DELIVERY_SECONDS = 5.0
_ESTABLISHED = 1
# The fields `tcpi_unacked` and `tcpi_notsent_bytes` of the kernel's `struct tcp_info`.
_UNDELIVERED = struct.Struct("24xI116xI")

# File descriptors by inode. The inode shows when a descriptor has been closed and reused.
Sockets = dict[int, int]

# The connections of all groups that are open. The dict is replaced and never changed, so that threads can share it.
_to_peers: Sockets = {}


@contextmanager
def recording(found: Sockets) -> Iterator[None]:
    """Add the connections that torch makes inside to `found`, and keep them alive through firewalls."""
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


def count_ended() -> int:
    """How many of the connections to peers have been closed or reset."""
    return len(_to_peers) - sum(1 for _ in _duplicates(_to_peers))


def disconnect_all() -> None:
    """End all connections to peers. That fails every wait in Gloo, which nothing else can interrupt."""
    _shut_down(_to_peers)


def close(sockets: Sockets) -> None:
    """End these connections, once the peers have received what was sent. Gloo's own closing would drop that."""
    global _to_peers
    _to_peers = {inode: descriptor for inode, descriptor in _to_peers.items() if inode not in sockets}
    deadline = time.monotonic() + _DELIVERY_SECONDS
    while time.monotonic() < deadline and any(_has_undelivered_data(each) for _, each in _duplicates(sockets)):
        time.sleep(0.005)
    _shut_down(sockets)


def _belongs_to_torch(descriptor: int, connection: socket.socket) -> bool:
    """Tell torch's sockets from those that another thread of the user's has opened at the same time.

    Python marks each of its sockets as not inheritable, and Gloo and NCCL don't. The rendezvous is known by its port.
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
    """Yield the inode and a temporary duplicate of each that is a TCP socket and still open."""
    for inode, descriptor in sockets.items():
        with suppress(OSError):
            if os.fstat(descriptor).st_ino != inode:
                continue
            # With this type Python leaves the blocking mode alone, whatever `socket.setdefaulttimeout` says.
            with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as duplicate:
                state = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]  # fails for other kinds
                if state == _ESTABLISHED or not only_established:
                    yield inode, duplicate
