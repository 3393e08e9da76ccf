"""Fabric's own launchers."""

import os
import subprocess
import sys

import pytest

from tests.system.commands import ROOT


@pytest.mark.parametrize("method", ["fork", *(pytest.param(m, marks=pytest.mark.system) for m in ("popen", "spawn"))])
def test_a_script_trains_and_gets_its_summary_without_finish(method):
    command, environment = [sys.executable, "-m", "tests.fabric.script", method], {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0 and "weight 0.468" in result.stdout, result.stderr
    assert result.stderr.count("DiLoCo: 1 round, 3 steps") == 1
