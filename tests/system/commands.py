"""Runs commands as a user would, and checks what `hand_worked.py` leaves behind."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HAND_WORKED = Path(__file__).with_name("hand_worked.py")


@contextmanager
def started(command, cwd, env=None):
    """Yields a function that waits for the command's success and returns its output. Leaves no process behind."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **{key: str(value) for key, value in (env or {}).items()}}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, start_new_session=True, **streams)

        def output():
            with suppress(subprocess.TimeoutExpired):
                process.wait(240)
            log.seek(0)
            text = log.read()
            assert process.returncode == 0, f"{command} gave {process.returncode}:\n{text[-6000:]}"
            return text

        try:
            yield output
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run(*command, cwd, env=None):
    with started(command, cwd, env) as output:
        return output()


def assert_hand_worked(folder, replicas=(0, 1), environment="LightningEnvironment"):
    """The replicas' mean gradients are 1 and 3. Returns each rank's report.

    Round 1: d = 0.4, u = 0.4, G = 1 - 0.7 * (0.4 + 0.9 * 0.4) = 0.468.
    Round 2: d = 0.4, u = 0.76, G = 0.468 - 0.7 * (0.4 + 0.9 * 0.76) = -0.2908.
    """
    expected = [[1, 0.9, 0.468, 0.368, -0.2908], [1, 0.7, 0.468, 0.168, -0.2908]]
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
    assert [(report["replica"], report["environment"]) for report in reports] == [(r, environment) for r in replicas]
    for report in reports:
        assert report["weights"] == pytest.approx(expected[report["replica"]], abs=1e-6)
        assert report["weights"][-1] == json.loads((folder / "after_fit.json").read_text())
    return reports
