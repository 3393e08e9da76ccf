"""The bucket's format. `sample_v1` is a run whose sites were pre-empted: it must open, and continue, in every release.

It is the worked case after two of three rounds, with a snapshot of the first. `sample_v2_carried_over` is what the
first release of version 2 made of it in the third round, which ended it.
"""

import json
import shutil
from pathlib import Path

import pytest

from lightning_diloco.store.reading import describe_run, is_run, read_global_weights
from tests.store.sites import Worked, both
from tests.training import WORKED


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("sample_v1"), tmp_path / "run"))


def test_the_sample_is_described(sample):
    run = describe_run(sample)
    assert (run["step"], run["round"], run["ended"], run["snapshot_step"], run["problems"]) == (4, 2, False, 2, [])
    assert (run["settings"]["sync_every"], run["parameters"]) == (2, 1)
    assert run["replicas"] == [{"samples": 4, "share": 0.5, "recent_share": 0.5, "in_last_sync": True}] * 2
    assert run["bytes"] == sum(path.stat().st_size for path in sample.rglob("*") if path.is_file())
    assert read_global_weights(sample)["weight"].item() == pytest.approx(-0.2908)


def test_the_sample_continues(sample):
    first, _ = both(sample, model=Worked, strategy=WORKED, max_steps=6)
    # u = 0.9 * 0.76 + 0.4
    assert first["weights"]["weight"].item() == pytest.approx(-0.2908 - 0.7 * (0.4 + 0.9 * 1.084))
    assert describe_run(sample)["format_version"] == 3


def test_a_run_whose_migration_by_an_earlier_release_was_cut_short_continues(sample):
    carried_over = Path(__file__).with_name("sample_v2_carried_over")
    for name in ("syncs/000000002/manifest.json", "replicas/0/3.json", "replicas/1/3.json"):
        shutil.copy(carried_over / name, sample / name)
    first, _ = both(sample, model=Worked, strategy=WORKED, max_steps=6)
    assert first["weights"]["weight"].item() == pytest.approx(-0.2908 - 0.7 * (0.4 + 0.9 * 1.084))


def test_a_run_that_was_carried_over_is_extended_without_its_old_files(tmp_path):
    whole = Path(__file__).with_name("sample_v2_carried_over")
    shutil.copytree(whole / "v2", tmp_path / "v2")
    shutil.copy(whole / "run.json", tmp_path)
    third = -0.2908 - 0.7 * (0.4 + 0.9 * 1.084)
    for url in (whole, tmp_path):
        run = describe_run(url)
        assert (run["format_version"], run["step"], run["ended"], run["problems"]) == (2, 6, True, [])
        assert read_global_weights(url)["weight"].item() == pytest.approx(third)
    first, _ = both(tmp_path, model=Worked, strategy=WORKED, max_steps=8)
    # u = 0.9 * 1.084 + 0.4
    assert first["weights"]["weight"].item() == pytest.approx(third - 0.7 * (0.4 + 0.9 * 1.3756))


@pytest.mark.parametrize("name", ["syncs/000000001/1-2.payload", "syncs/000000001/manifest.json"])
def test_a_changed_byte_is_reported_and_never_applied(sample, name):
    data = (sample / name).read_bytes()
    changed = data.replace(b'"step": 4', b'"step": 5') if name.endswith("json") else data[:-1] + bytes([data[-1] ^ 1])
    (sample / name).write_bytes(changed)
    assert describe_run(sample)["problems"] == [f"{name} is damaged"]
    with pytest.warns(match="weights of step 2, .* is damaged"):
        assert read_global_weights(sample)["weight"].item() == pytest.approx(0.468)


def test_a_damaged_snapshot_gives_way_to_the_one_before(sample):
    (snapshot,) = sample.glob("snapshots/000000001-*.safetensors")
    snapshot.write_bytes(snapshot.read_bytes()[:-1])
    assert describe_run(sample)["problems"] == [f"snapshots/{snapshot.name} is damaged"]
    assert read_global_weights(sample)["weight"].item() == pytest.approx(-0.2908)


def test_a_later_format_and_other_folders_are_refused(sample):
    (sample / "run.json").write_text(json.dumps({"version": 4}))
    with pytest.raises(ValueError, match="format version 4"):
        describe_run(sample)
    assert is_run(sample) and not is_run(sample / "syncs") and not is_run(sample / "run.json")
    with pytest.raises(FileNotFoundError, match=r"holds no run\.json"):
        read_global_weights(sample / "syncs")
