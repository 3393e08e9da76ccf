"""Tells whether two processes run on one node."""

import os
import socket
from contextlib import suppress
from pathlib import Path


def process_table() -> str | None:
    """Identify this host, boot and PID namespace. Two processes with the same result see each other's ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return None
