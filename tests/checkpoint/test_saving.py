"""What is written, when, and what is cleared away."""

import os
import subprocess
import sys
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_diloco import DiLoCoCheckpoint, load_global_weights
from tests.checkpoint.runs import At, saves_in, train
from tests.ranks import assert_all_fail, launch, own_rank, run, succeeded
from tests.training import WORKED, OneWeight, Regressor, dataset, make_trainer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_rotation_keeps_the_side_folders_of_the_files_that_are_left(tmp_path):
    run(train, 2, tmp_path, steps=4)
    assert names(tmp_path) == [".diloco", "epoch=0-step=4.ckpt", "last.ckpt"]
    assert list(saves_in(tmp_path)) == [4]
    (tmp_path / ".diloco/00000003-00000000").mkdir()
    (tmp_path / ".diloco/00000003-00000000/rank-00000.bin").write_text("from a crashed save")
    (tmp_path / ".last.ckpt.01234567.draft").write_text("from a crashed commit")
    run(train, 2, tmp_path, steps=10)
    assert names(tmp_path) == [".diloco", "epoch=0-step=10.ckpt", "last.ckpt"]
    assert list(saves_in(tmp_path)) == [10] and len(names(tmp_path / ".diloco")) == 1


def count_reads_of_the_first_file(folder):
    reads = []
    sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith("=2.ckpt") and reads.append(args))
    train(folder, steps=12, saver={"save_top_k": -1})
    return len(reads)


def test_a_save_does_not_open_every_earlier_file_again(tmp_path):
    assert run(count_reads_of_the_first_file, 1, tmp_path) == [1]
    assert list(saves_in(tmp_path)) == [2, 4, 6, 8, 10, 12]


class FailingLoader(DataLoader):
    def state_dict(self):
        if getattr(self, "fails", False):
            raise KeyError("no state here")
        return {}

    def load_state_dict(self, state):
        pass


class FailsToSave(Regressor):
    """Rank 1 fails after Lightning has made its checkpoint: in the loader's state, or in pickling."""

    def train_dataloader(self):
        return FailingLoader(dataset(), batch_size=4)

    def on_save_checkpoint(self, checkpoint):
        if own_rank() == 1 and self.cause == "loader":
            self.trainer.train_dataloader.fails = True
        elif own_rank() == 1:
            checkpoint["extra"] = threading.Lock()


def fail_to_save(folder):
    errors = []
    for cause in ("loader", "pickle"):
        FailsToSave.cause = cause
        # This outer optimizer puts a collective into the snapshot.
        strategy = {"outer_optimizer": partial(torch.optim.Adam, lr=0.01), "momentum_warmup_steps": None}
        with pytest.raises((KeyError, TypeError)) as caught:
            train(folder, model=FailsToSave, strategy=strategy)
        errors.append(str(caught.value))
    return errors


def test_one_ranks_failure_in_a_snapshot_is_an_error_on_all(tmp_path):
    for loader, pickle in run(fail_to_save, 2, tmp_path):
        assert "no state here" in loader and "cannot pickle" in pickle


def fit_worked_case(make_saver, **options):
    saver = make_saver()
    trainer = make_trainer(WORKED, callbacks=[saver], **{"limit_val_batches": 0} | options)
    trainer.fit(model := OneWeight())
    if saver.monitor:
        trainer.validate(model, ckpt_path="best", verbose=False)
    return model.weight.item()


@pytest.mark.parametrize("saver", [ModelCheckpoint, DiLoCoCheckpoint])
@pytest.mark.system
def test_the_best_files_hold_the_weights_that_were_scored(tmp_path, saver):
    options = {"monitor": "weight", "mode": "max", "save_top_k": 2, "filename": "{step}"}
    best = run(
        fit_worked_case, 2, partial(saver, tmp_path, **options), max_steps=9, val_check_interval=3, limit_val_batches=1
    )
    assert best == [pytest.approx(0.468)] * 2
    assert sorted(path.name for path in tmp_path.glob("step*")) == ["step=3.ckpt", "step=6.ckpt"]
    assert load_global_weights(tmp_path / "step=3.ckpt")["weight"] == pytest.approx(0.468)


@pytest.mark.system
def test_the_end_of_training_is_saved_after_its_sync_and_opens_without_the_package(tmp_path):
    run(fit_worked_case, 2, partial(DiLoCoCheckpoint, tmp_path), max_steps=3)
    script = f"""
import sys, torch, lightning
sys.modules["lightning_diloco"] = None
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
print(Module.load_from_checkpoint({str(tmp_path / "last.ckpt")!r}).weight.item())
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(0.468 - 0.7 * (0.2 + 0.9 * 0.56), abs=1e-6)


def save_by_hand(folder):
    trainer = make_trainer(WORKED, max_steps=2, limit_val_batches=0)
    trainer.fit(OneWeight())
    trainer.save_checkpoint(folder / f"rank{own_rank()}.pt")
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    make_trainer(WORKED, max_steps=4, limit_val_batches=0).fit(model := OneWeight(), ckpt_path=folder / "rank0.pt")
    return model.weight.item()


def test_saving_after_fit_keeps_the_outer_momentum(tmp_path):
    assert run(save_by_hand, 2, tmp_path) == [pytest.approx(-0.2908)] * 2
    assert names(tmp_path) == [".diloco", "rank0.pt", "weights.ckpt"]


def test_a_timed_save_comes_at_the_first_sync_after_its_time(tmp_path):
    saver = {"every_n_rounds": None, "train_time_interval": timedelta(seconds=1000), "save_top_k": -1}
    run(train, 2, tmp_path, saver=saver, callbacks=[At(3, jump_ahead)])
    assert list(saves_in(tmp_path)) == [4, 8]


def jump_ahead(trainer):
    real = time.monotonic
    time.monotonic = lambda: real() + 1001


def separate_disks(folder, saver):
    (folder / str(own_rank())).mkdir()
    # /proc/self/cwd is one path that means another folder on each rank, like a node's own disk.
    os.chdir(folder / str(own_rank()))
    callback = saver("placeholder")
    callback.dirpath = "/proc/self/cwd/run"
    make_trainer(WORKED, max_steps=2, limit_val_batches=0, callbacks=[callback]).fit(OneWeight())


def test_without_a_shared_folder_stock_saves_warn_and_hold_the_global_weights(tmp_path):
    outcome = succeeded(launch(separate_disks, 2, tmp_path, ModelCheckpoint))[0]
    assert any("can't be resumed exactly" in text for text in outcome.warnings)
    assert load_global_weights(tmp_path / "0/run/epoch=0-step=2.ckpt")["weight"] == pytest.approx(0.468)


def test_without_a_shared_folder_background_saves_are_refused(tmp_path):
    assert_all_fail(launch(separate_disks, 2, tmp_path, DiLoCoCheckpoint), "don't all see the same files")


def load_with_hyperparameters(folder):
    train(folder, steps=3)
    return Regressor.load_from_checkpoint(folder / "last.ckpt").hparams.dropout


def test_hyperparameters_are_kept(tmp_path):
    assert run(load_with_hyperparameters, 1, tmp_path) == [0.2]
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["diloco"]["version"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_n_rounds": 0}, "at least 1"),
        ({"every_n_rounds": 1, "every_n_epochs": 1}, "at most one"),
        ({"save_weights_only": True}, "always keeps"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DiLoCoCheckpoint("folder", **options)


class SavesInVain(OneWeight):
    def on_save_checkpoint(self, checkpoint):
        pass

    def on_train_batch_end(self, *_):
        if self.global_step == 1:
            with pytest.raises(OSError):
                self.trainer.save_checkpoint("/proc/no-such-folder/x.ckpt")


def go_on_after_a_failed_save():
    make_trainer({"sync_every": 2, "outer_lr": 1.0, "outer_momentum": 0.0}, max_steps=2).fit(model := SavesInVain())
    return model.weight.item()


def test_a_failed_save_that_the_user_catches_costs_no_step():
    assert run(go_on_after_a_failed_save, 2) == pytest.approx([0.6, 0.6])
