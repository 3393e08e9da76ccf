"""The package installs from a wheel and from a git URL, and trains outside the checkout."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.system.commands import HAND_WORKED, ROOT, assert_hand_worked, run

PIP = (sys.executable, "-m", "pip")


def _wheel(folder):
    # Built from a copy, so that nothing stale in the checkout's build folder gets in.
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    run(*PIP, "wheel", "--no-deps", "./source", cwd=folder)
    return next(folder.glob("*.whl"))


def _git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.system
@pytest.mark.parametrize("source", [_wheel, _git_url], ids=["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, source):
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--target", site, source(tmp_path), cwd=tmp_path)
    assert {path.name.split("-")[0] for path in site.iterdir()} <= {"lightning_diloco", "bin"}
    assert (site / "lightning_diloco" / "py.typed").exists()

    run(sys.executable, shutil.copy(HAND_WORKED, tmp_path), tmp_path, cwd=tmp_path, env={"PYTHONPATH": site})
    plan = ("plan", "--parameters=1B", "--step-seconds=1", "--bandwidth-mbit=1000")
    assert "Recommended" in run(site / "bin/lightning-diloco", *plan, cwd=tmp_path, env={"PYTHONPATH": site})
    for report in assert_hand_worked(tmp_path):
        assert Path(report["package"]).is_relative_to(site)
