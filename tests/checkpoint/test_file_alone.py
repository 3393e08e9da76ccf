"""A .ckpt that is copied, renamed, edited or mailed is still a checkpoint."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_diloco import DiLoCoCheckpoint, ZeRO1, load_global_weights
from lightning_diloco.command.main import main
from tests.checkpoint.runs import ROUNDS, At, saves_in, train
from tests.fabric.loops import Worked, make_fabric
from tests.ranks import assert_all_fail, launch, own_rank, run, succeeded
from tests.training import OneWeight, Regressor, assert_identical, make_trainer, weights_of

SAVERS = {
    "stock": lambda folder: ModelCheckpoint(folder, "saved", every_n_train_steps=6),
    "background": lambda folder: DiLoCoCheckpoint(folder, filename="saved", every_n_rounds=3),
    "by hand": lambda folder: At(7, lambda trainer: trainer.save_checkpoint(f"{folder}/saved.ckpt")),
}


class Observed(Regressor):
    """Notes what its first step finds."""

    found = None

    def on_train_batch_start(self, *_):
        if self.found is None:
            optimizer, stopper = self.trainer.optimizers[0], self.trainer.early_stopping_callback
            self.found = weights_of(self) | {
                "step": self.global_step,
                "adam's step": optimizer.state[self.head.bias].get("step", torch.zeros(())).clone(),
                "adam's mean": optimizer.state[self.head.bias].get("exp_avg", torch.zeros(3)).clone(),
                "rate": optimizer.param_groups[0]["lr"],
                "scheduler": self.lr_schedulers().last_epoch,
                "best score": stopper.best_score,
            }


def options(*callbacks):
    return {"val_check_interval": 4, "callbacks": [EarlyStopping("val_loss", patience=9), *callbacks]}


def save(folder, saver):
    trainer = make_trainer(ROUNDS, max_steps=6 if saver == "background" else 7, **options(SAVERS[saver](folder)))
    trainer.fit(Observed())
    return trainer.early_stopping_callback.best_score


def resume(path, strategy):
    if strategy == "one device":
        trainer = Trainer(devices=1, max_steps=8, logger=False, enable_checkpointing=False, **options())
    else:
        trainer = make_trainer(strategy, max_steps=8, **options())
    trainer.fit(model := Observed(), ckpt_path=path)
    assert trainer.global_step == 8
    return model.found


@pytest.mark.parametrize("saver", SAVERS)
def test_a_copy_under_any_name_resumes_under_any_strategy(tmp_path, saver):
    best = run(save, 2, tmp_path / "run", saver)[0]
    copy = shutil.copy(tmp_path / "run/saved.ckpt", tmp_path / "mailed (1).bin")
    shutil.rmtree(tmp_path / "run")
    stored = torch.load(copy, weights_only=True)
    expected = stored["state_dict"] | {"step": 6, "adam's step": torch.tensor(6.0), "scheduler": 6, "best score": best}
    expected |= {"rate": 0.01 * 0.95**6, "adam's mean": stored["optimizer_states"][0]["state"][5]["exp_avg"]}
    under_diloco = succeeded(launch(resume, 2, copy, ROUNDS))
    others = [*run(resume, 2, copy, "ddp"), *run(resume, 1, copy, "one device")]
    for found in [outcome.value for outcome in under_diloco] + others:
        torch.testing.assert_close(found, expected)
    assert "".join(outcome.output for outcome in under_diloco).count("start afresh") == 1


@pytest.mark.system
def test_it_resumes_without_this_package(tmp_path):
    run(train, 2, tmp_path, steps=4)
    script = f"""
import sys, torch, lightning
sys.modules["lightning_diloco"] = None
saved = torch.load({str(tmp_path / "last.ckpt")!r})
print(saved["global_step"], int(saved["optimizer_states"][0]["state"][0]["step"]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split() == ["4", "4"]


def test_a_copy_on_s3_resumes(bucket):
    run(train, 2, f"{bucket.url}/run", steps=4)
    bucket.write("elsewhere/model.pt", bucket.read("run/last.ckpt"))
    assert [first for _, first in run(train, 2, None, ckpt_path=f"{bucket.url}/elsewhere/model.pt")] == [4, 4]


def fabric_from_a_copy(folder):
    worked = Worked()
    worked.optimizer.param_groups[0]["lr"] = 0.2
    worked.train(1).fabric.save(folder / "run/last.ckpt", worked.state | {"epoch": 3})
    copy = shutil.copy(folder / "run/last.ckpt", folder / f"copy-{own_rank()}.pt")
    found = []
    for resumed in (Worked(), Worked(make_fabric("ddp"))):
        epoch = resumed.fabric.load(copy, resumed.state)["epoch"]
        found.append((resumed.weight, resumed.optimizer.param_groups[0]["lr"], epoch))
    return found


def test_a_copy_of_fabrics_save_resumes(tmp_path):
    assert run(fabric_from_a_copy, 2, tmp_path) == [[(0.6, 0.2, 3)] * 2] * 2


def test_an_edited_file_is_loaded_as_it_was_edited(tmp_path):
    run(train, 2, tmp_path, steps=4)
    saved = torch.load(tmp_path / "last.ckpt")
    saved["state_dict"]["head.bias"].fill_(50)
    torch.save(saved, tmp_path / "last.ckpt")
    weights, first_step = run(train, 2, tmp_path, steps=5)[0]
    assert first_step == 4 and weights["head.bias"].min() > 49


def rename_the_first_save(folder, trainer):
    trainer.strategy.saver.wait()
    if trainer.is_global_zero:
        (folder / "epoch=0-step=2.ckpt").rename(folder / "keep.pt")


def test_a_renamed_file_keeps_its_side_folder(tmp_path, unbroken):
    run(train, 2, tmp_path, callbacks=[At(3, partial(rename_the_first_save, tmp_path))])
    assert list(saves_in(tmp_path)) == [2, 8]
    assert_identical((unbroken, 2), *run(train, 2, None, ckpt_path=tmp_path / "keep.pt"))


def test_a_file_whose_optimizer_is_split_says_what_to_copy(tmp_path, capsys):
    strategy = {"ranks_per_replica": 2, "zero1": ZeRO1()}
    weights, _ = run(train, 2, tmp_path / "run", steps=4, strategy=strategy)[0]
    copy = shutil.copy(tmp_path / "run/last.ckpt", tmp_path)
    advice = f"Copy .diloco/{saves_in(tmp_path / 'run')[4].name} from"
    assert_identical(weights, dict(load_global_weights(copy)))
    assert_all_fail(launch(train, 2, None, strategy=strategy, ckpt_path=copy), advice)
    assert main(["export", copy, str(tmp_path / "out.ckpt"), "--resumable"]) == 2 and advice in capsys.readouterr().err


class FirstReplicaDiverges(OneWeight):
    def slope(self):
        return torch.nan if own_rank() == 0 and self.global_step == 2 else 1.0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def save_while_diverged(folder):
    saver = ModelCheckpoint(folder, "saved", every_n_train_steps=3)
    make_trainer(ROUNDS, max_steps=4, limit_val_batches=0, callbacks=[saver]).fit(FirstReplicaDiverges())


def test_the_file_holds_no_state_of_a_replica_that_has_diverged(tmp_path):
    run(save_while_diverged, 2, tmp_path)
    saved = torch.load(tmp_path / "saved.ckpt")
    assert saved["state_dict"]["weight"].isfinite() and saved["optimizer_states"][0]["state"] == {}
