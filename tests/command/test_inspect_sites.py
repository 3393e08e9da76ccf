"""What `inspect` shows of a run's sites, and what they say of each other."""

import json
import re
import signal
from functools import partial

import pytest
import torch

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.command.main import main
from lightning_diloco.store.reading import describe_sites
from tests.ranks import succeeded
from tests.rigs.tools import wait_until
from tests.store.sites import Worked, await_file, both, start, wait_for_step
from tests.training import WORKED, Regressor, assert_identical


def test_a_live_a_dead_and_an_ended_run(tmp_path, capsys):
    def inspect(*arguments):
        assert main(["inspect", str(tmp_path), *arguments]) == 0
        return capsys.readouterr().out

    url = tmp_path / "store"
    options = {"model": Worked, "strategy": WORKED, "max_steps": 8, "store": {"grace_seconds": 2, "min_replicas": 2}}
    jobs = [start(url, 0, actions={5: partial(await_file, tmp_path / "never")}, **options)]
    wait_for_step(url, 0)
    jobs.append(start(url, 1, actions={5: partial(await_file, tmp_path / "never")}, **options))
    wait_until(lambda: [site["step"] for site in describe_sites(url).values()] == [4, 4], "the heartbeats")

    facts = json.loads(inspect("--json"))
    assert (facts["state"], facts["step"], facts["max_steps"], facts["url"]) == ("running", 4, 8, str(url))
    for site, slope in zip(facts["replicas"], (1, 3), strict=True):
        assert (site["alive"], site["share"]) == (True, 0.5) and site["steps_per_second"] > 0
        # Two steps from 0.468, of 0.1 times the slope each.
        assert site["pseudo_gradient_norm"] == pytest.approx(0.2 * slope)
        assert site["loss"] == pytest.approx(slope * (0.468 - 0.05 * slope))
        assert min(site[f"{part}_seconds"] for part in ("upload", "download", "waiting")) > 0
    text = inspect()
    assert "4 of 8 (50%)" in text and "running at 2 of 2 sites" in text and "pseudo-gradient norm 0.6, upload" in text

    for job in jobs:
        job.signal(signal.SIGKILL)
        job.wait()
    text = inspect()
    assert "stopped: no site is alive" in text and text.count("DEAD") == 2

    jobs = [start(url, replica, **options) for replica in (0, 1)]
    states = [json.loads(line)["state"] for line in inspect("--watch", "0.2", "--json").splitlines()]
    assert len(states) > 1 and states[-1] == "ended"
    for job in jobs:
        succeeded(job.wait())
    text = inspect("--watch")
    assert "it reached `max_steps` (8)" in text and "sync_every=2" in text and "replicas=" not in text


def test_a_last_sync_without_steps_leaves_the_figures_of_the_round_before(tmp_path):
    both(tmp_path, strategy={"sync_every": 3}, max_steps=12)
    assert [site["pseudo_gradient_norm"] > 0 for site in describe_sites(tmp_path).values()] == [True, True]


class Hasty(Regressor):
    def __init__(self, seed):
        super().__init__(seed)
        self.hparams.update(batch_size=48)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1.0, eps=1e-4)


class Shaped(Regressor):
    def __init__(self, seed, widths=(1, 2), act=torch.tanh, token="made-up-token"):
        super().__init__(seed)
        self.hparams.update(batch_size=2, widths=widths, act=act, token=token)


def test_sites_warn_of_each_others_settings_and_keep_their_hyperparameters(tmp_path):
    url = tmp_path / "run"
    models = partial(Shaped, widths=(3, 4)), Hasty
    options = {"max_steps": 9, "callbacks": [DiLoCoCheckpoint(tmp_path / "saves")]}
    jobs = [start(url, replica, model=model, **options) for replica, model in enumerate(models)]
    first, second = (succeeded(job.wait())[0] for job in jobs)
    assert "lr of the optimizer is 1.0 at replica 1 but 0.01 here" in first.output
    assert "lr of the optimizer is 0.01 at replica 0 but 1.0 here" in second.output
    assert any("lr of the optimizer is 0.01 at the run's start" in text for text in second.warnings)
    assert "replica 1 counts 48 samples a step and rank, this one 2" in first.output
    assert "made-up-token" not in second.output + "".join(second.warnings)
    assert not [path for path in url.rglob("*.*") if path.is_file() and b"made-up-token" in path.read_bytes()]
    saves = str(tmp_path / "saves/replica-0")
    assert main(["export", str(url), str(tmp_path / "out.ckpt"), "--hyperparameters-from", saves]) == 0
    model = Shaped.load_from_checkpoint(tmp_path / "out.ckpt")
    assert (model.hparams.seed, model.hparams.widths) == (0, (3, 4))
    assert_identical(first.value["weights"], dict(model.state_dict()))


def test_the_validation_loss_and_the_time_left_of_a_store_and_of_its_sites_checkpoints(tmp_path, capsys):
    def inspect(name, *flags):
        assert main(["inspect", str(tmp_path / name), *flags]) == 0
        return capsys.readouterr().out

    options = {"max_steps": 1009, "pace": 0.05, "limit_val_batches": 1, "val_check_interval": 3}
    options |= {"callbacks": [DiLoCoCheckpoint(tmp_path / "saves", every_n_rounds=3)]}
    options |= {"actions": {10: partial(await_file, tmp_path / "never")}}
    jobs = [start(tmp_path / "store", replica, **options) for replica in (0, 1)]
    wait_until(lambda: len(list(tmp_path.glob("saves/replica-*/last.ckpt"))) == 2, "the saves")
    run, saves = (json.loads(inspect(name, "--json")) for name in ("store", "saves"))
    assert [save["step"] for save in saves["checkpoints"]] == [9, 9]
    for facts in (run, *saves["checkpoints"]):
        # 1000 steps of at least 50 ms each.
        assert facts["seconds_left"] >= 50 and 0 < facts["validation_loss"] < 10
    # The validation of step 9 comes after that step's sync and save, so only the heartbeats have it.
    wait_until(lambda: json.loads(inspect("store", "--json"))["validation_step"] == 9, "the heartbeats")
    for name, step in (("store", 9), ("saves", 6)):
        assert "time left" in (text := inspect(name)) and re.search(rf"validation +loss [\d.]+ at step {step}\n", text)
    assert "1 replica of" in inspect("saves")
    for job in jobs:
        job.signal(signal.SIGKILL)
        job.wait()
