"""Runs never mix, however their folders are shared or their files are moved."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.command.main import main
from tests.checkpoint.runs import At, saves_in, send_own_group, train
from tests.checkpoint.test_other_origins import SAMPLE, fit
from tests.ranks import Job, assert_all_fail, launch, run, succeeded
from tests.training import Regressor, assert_identical, make_trainer

OTHER = partial(Regressor, seed=5)


def test_a_path_is_the_checkpoint_that_is_loaded_and_last_ignores_a_visitor(tmp_path, unbroken):
    run(train, 2, tmp_path / "a", steps=6, model=OTHER)
    run(train, 2, tmp_path / "b", steps=2)
    visitor = shutil.copy(tmp_path / "a/last.ckpt", tmp_path / "b/from_a.ckpt")
    assert run(train, 2, None, ckpt_path=visitor)[0][1] == 6
    assert_identical((unbroken, 2), *run(train, 2, tmp_path / "b"))


def test_two_runs_in_a_folder_are_both_named_and_both_kept(tmp_path, unbroken, capsys):
    run(train, 2, tmp_path, steps=4)
    run(train, 2, tmp_path, steps=6, model=OTHER, ckpt_path=None)
    assert_all_fail(launch(train, 2, tmp_path), "2 runs", f"{tmp_path}/last.ckpt", f"{tmp_path}/last-v1.ckpt")
    assert main(["export", str(tmp_path), str(tmp_path / "out.safetensors")]) == 2
    assert "2 runs" in capsys.readouterr().err
    assert_identical((unbroken, 4), *run(train, 2, tmp_path, ckpt_path=tmp_path / "last.ckpt"))
    assert sorted(saves_in(tmp_path)) == [6, 8]


def test_a_fall_back_does_not_cross_into_another_run(tmp_path):
    run(train, 2, tmp_path, steps=4)
    run(train, 2, tmp_path, steps=6, model=OTHER, ckpt_path=None)
    (tmp_path / "last-v1.ckpt").write_bytes(b"cut short")
    assert_all_fail(launch(train, 2, None, ckpt_path=tmp_path / "last-v1.ckpt"), "last-v1.ckpt is damaged")
    assert_all_fail(launch(train, 2, tmp_path), "2 runs")


def test_clean_up_spares_the_side_folder_of_a_file_that_is_away(tmp_path, unbroken):
    run(train, 2, tmp_path / "run", steps=4, saver={"save_top_k": 0})
    (tmp_path / "run/last.ckpt").rename(tmp_path / "away.ckpt")
    run(train, 2, tmp_path / "run", steps=6, model=OTHER)
    back = (tmp_path / "away.ckpt").rename(tmp_path / "run/back.ckpt")
    assert_identical((unbroken, 4), *run(train, 2, None, ckpt_path=back))


def overwrite(path):
    for _ in range(3):
        (trainer := make_trainer(max_steps=1, limit_val_batches=0)).fit(Regressor())
        trainer.save_checkpoint(path)


def test_a_file_that_a_later_run_overwrites_takes_its_side_folder_along(tmp_path):
    run(overwrite, 1, tmp_path / "model.ckpt")
    assert len(list(tmp_path.glob(".diloco/*"))) == 1


def experiment(folder, name, signal_at=None, **options):
    os.chdir(folder)
    callbacks = [At(signal_at, partial(send_own_group, signal.SIGTERM)), ModelCheckpoint()]
    options = {"ckpt_path": None if signal_at else "last"} | options
    return train(None, callbacks=callbacks, logger=CSVLogger("logs", name), **options)


def test_two_experiments_that_are_pre_empted_in_one_directory_each_continue(tmp_path, unbroken):
    for job in [Job(experiment, 2, tmp_path, "a", 3), Job(experiment, 2, tmp_path, "b", 5, model=OTHER)]:
        assert_all_fail(job.wait(), "SIGTERM")
    assert_identical((unbroken, 4), *run(experiment, 2, tmp_path, "a"))
    assert run(experiment, 2, tmp_path, "b", model=OTHER)[0][1] == 6
    third = succeeded(launch(experiment, 2, tmp_path, "c"))[0]
    assert third.value[1] == 0 and any("is not resumed" in text for text in third.warnings)


def test_runs_that_start_from_one_checkpoint_are_two_runs(tmp_path):
    run(train, 2, tmp_path / "base", steps=2)
    for steps in (4, 6):
        run(train, 2, tmp_path / "tuned", steps=steps, ckpt_path=tmp_path / "base/last.ckpt")
    assert_all_fail(launch(train, 2, tmp_path / "tuned"), "2 runs")


def test_a_run_that_comes_back_from_a_copy_is_still_one_run(tmp_path):
    run(train, 2, tmp_path / "run", steps=4, saver={"save_top_k": -1})
    copy = shutil.copy(tmp_path / "run/last.ckpt", tmp_path)
    run(train, 2, tmp_path / "run", steps=6, saver={"save_top_k": -1}, ckpt_path=copy)
    assert run(train, 2, tmp_path / "run", saver={"save_top_k": -1})[0][1] == 6


def test_a_folder_with_old_and_new_saves_keeps_what_its_files_name(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    (old,) = saves_in(folder).values()
    kept = Path(shutil.copy(folder / "last.ckpt", folder / "old.ckpt"))
    run(fit, 2, folder, 4, save_top_k=0)
    assert old.exists() and run(fit, 2, tmp_path / "other", 4, ckpt_path=kept) == [pytest.approx(-0.2908)] * 2
    kept.unlink()
    run(fit, 2, folder, 6, save_top_k=0)
    assert list(saves_in(folder)) == [6]


def fit_twice(folder):
    trainer = make_trainer(max_steps=2, limit_val_batches=0, callbacks=[DiLoCoCheckpoint(folder, save_top_k=-1)])
    trainer.fit(model := Regressor())
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(model)


def test_a_second_fit_of_one_trainer_is_the_same_run(tmp_path):
    run(fit_twice, 1, tmp_path)
    assert run(train, 1, tmp_path, strategy={"momentum_warmup_steps": None})[0][1] == 4
