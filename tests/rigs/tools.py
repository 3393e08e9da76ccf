"""What all rigs share: finding programs, and running servers."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager

import pytest


def unavailable(reason):
    """Skip the test, or fail it where everything is meant to be installed."""
    if os.environ.get("DILOCO_REQUIRE_RIGS"):
        pytest.fail(f"{reason}, and DILOCO_REQUIRE_RIGS forbids skipping")
    pytest.skip(reason)


def require(*programs, root=False):
    if missing := [program for program in programs if shutil.which(program) is None]:
        unavailable(f"needs {', '.join(missing)} on PATH")
    if root and os.geteuid() != 0:
        unavailable("needs root")


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def wait_until(condition, what, timeout=60):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.05)
    return value


@contextmanager
def server(command, ready, env=None):
    """Run `command` for the length of the block, which begins once `ready()` is true."""
    with tempfile.TemporaryFile("w+") as log:
        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_until(lambda: process.poll() is not None or ready(), f"{command[0]} to start")
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"{command[0]} exited with {process.returncode}:\n{log.read()}")
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
