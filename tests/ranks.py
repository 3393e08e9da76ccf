"""Runs a function as the ranks of a job, in real processes."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Importing these takes far longer than most tests, so ranks fork from a server that has done it once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo", "lightning", "lightning_diloco", "pytest", "s3fs"])


# Counted and not drawn, or two jobs that start together could get one port before either has bound it.
# One of the two test workers takes the even ports, and the other the odd ones.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORT_NUMBERS = itertools.count(2 * random.SystemRandom().randrange(11_000) + _WORKER, step=2)


def free_port():
    """Return a port below those that the kernel hands to outgoing connections, so that none can take it meanwhile."""
    while True:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("", 10_000 + next(_PORT_NUMBERS) % 22_000))
            return listener.getsockname()[1]


def own_rank():
    return int(os.environ["RANK"])


def join_process_group(timeout=120):
    """For ranks that use no Trainer."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    return dist.get_rank()


@dataclass
class Outcome:
    """How one rank ended. `error` is "Type: message"."""

    value: Any = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    output: str = ""
    exit_code: int | None = None


def _rank_main(function, args, kwargs, environment, folder):
    gc.freeze()  # or a collection would copy every page that came with the fork
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # what loader workers get in a user's script
    with open(f"{own_rank()}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    outcome, result_path, exit_code = Outcome(), Path(folder, f"{own_rank()}.result"), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome.value = function(*args, **kwargs)
        except BaseException as error:
            traceback.print_exc()
            outcome.error = f"{type(error).__name__}: {error}"
            exit_code = (error.code or 0) if isinstance(error, SystemExit) else 1
    outcome.warnings = [str(warning.message) for warning in caught]
    torch.save(outcome, result_path)
    sys.stdout.flush()
    os._exit(exit_code)


class Job:
    """Started ranks, for tests that act while they run. `nodes` splits them as if over that many machines."""

    def __init__(self, function, size, *args, nodes=1, env=None, **kwargs):
        self._folder = tempfile.TemporaryDirectory()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
        self.processes = []
        for rank in range(size):
            node, local_rank = divmod(rank, size // nodes)
            own = {**shared, "RANK": rank, "LOCAL_RANK": local_rank, "NODE_RANK": node, **(env or {})}
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **{key: str(value) for key, value in own.items()}}
            arguments = (function, args, kwargs, environment, self._folder.name)
            self.processes.append(PROCESSES.Process(target=_rank_main, args=arguments))
            self.processes[-1].start()

    def signal(self, signum, ranks=None):
        """Signal ranks together with their loader workers, as a scheduler does."""
        for rank in range(len(self.processes)) if ranks is None else ranks:
            with suppress(ProcessLookupError):
                os.killpg(self.processes[rank].pid, signum)

    def wait(self, timeout=180):
        deadline = time.monotonic() + timeout
        try:
            for process in self.processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(self.processes) if process.is_alive()]
        finally:
            self.signal(signal.SIGKILL)
        outcomes = [self._outcome(rank) for rank in range(len(self.processes))]
        self._folder.cleanup()
        assert not hung, f"ranks {hung} still ran after {timeout} s\n{_logs(outcomes)}"
        return outcomes

    def _outcome(self, rank):
        self.processes[rank].join()
        result, log = Path(self._folder.name, f"{rank}.result"), Path(self._folder.name, f"{rank}.log")
        outcome = torch.load(result, weights_only=False) if result.exists() else Outcome(error="died")
        outcome.output = log.read_text(errors="replace") if log.exists() else ""
        outcome.exit_code = self.processes[rank].exitcode
        return outcome


def _logs(outcomes):
    return "\n".join(f"--- rank {rank}\n{outcome.output[-4000:]}" for rank, outcome in enumerate(outcomes))


def launch(function, size, *args, timeout=180, **kwargs):
    """Run `function(*args, **kwargs)` on `size` ranks and return each one's `Outcome`."""
    return Job(function, size, *args, **kwargs).wait(timeout)


def succeeded(outcomes):
    assert all(outcome.error is None for outcome in outcomes), _logs(outcomes)
    return outcomes


def run(function, size, *args, **kwargs):
    """Like `launch`, but every rank must succeed, and the return values come back."""
    return [outcome.value for outcome in succeeded(launch(function, size, *args, **kwargs))]


def assert_all_fail(outcomes, *phrases):
    for outcome in outcomes:
        assert outcome.error and all(phrase in outcome.error for phrase in phrases), _logs(outcomes)
