"""`make benchmark-gpu`, on a small model."""

import sys

import pytest

from benchmarks.gpu import SYNCS
from tests.rigs.device import ON_CUDA
from tests.system.commands import ROOT, run

pytestmark = pytest.mark.system


def test_the_benchmark_gives_every_figure_and_stores_them_only_for_a_gpu(tmp_path):
    small = ["--width=32", "--depth=1", "--context=8", "--batch-size=2", "--sync-every=2", "--rounds=2"]
    output = run(sys.executable, "-m", "benchmarks.gpu", *small, cwd=ROOT, env={"BENCHMARK_RESULTS": tmp_path})
    figures = [float(line.split()[-1]) for line in output.splitlines() if "milliseconds" in line or "peak MB" in line]
    assert len(figures) == 4 + 2 * len(SYNCS) and min(figures) > 0
    assert (tmp_path / "gpu.json").exists() == ON_CUDA
