"""Signals only set a flag. All ranks then save at the next sync and exit non-zero."""

import importlib
import multiprocessing
import os
import random
import signal
import sys
import time
from functools import partial

import pytest
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from tests.checkpoint.runs import At, saves_in, send_own_group, train
from tests.ranks import Job, launch, own_rank, run, succeeded
from tests.rigs.tools import wait_until
from tests.training import Regressor, assert_identical, dataset

RARELY = {"every_n_rounds": 1000}


class WithWorker(Regressor):
    def train_dataloader(self):
        return DataLoader(dataset(), batch_size=4, num_workers=1)


def test_sigterm_to_one_rank_and_its_worker(tmp_path):
    callbacks = [At(3, partial(send_own_group, signal.SIGTERM), ranks=[1])]
    outcomes = launch(train, 2, tmp_path, saver=RARELY, callbacks=callbacks, model=WithWorker)
    assert [outcome.exit_code for outcome in outcomes] == [128 + signal.SIGTERM] * 2
    assert outcomes[0].output.count("lead time") == 1 and list(saves_in(tmp_path)) == [4]
    resumed, expected = run(train, 2, tmp_path, model=WithWorker)[0], run(train, 2, None, model=WithWorker)[0]
    assert_identical((expected[0], 4), resumed)


def test_a_signal_while_fragments_are_in_flight(tmp_path):
    strategy = {"sync_every": 4, "fragments": 2, "overlap_steps": 3, "compression": "int8"}
    outcomes = launch(train, 2, tmp_path, 12, strategy, RARELY, [At(3, partial(send_own_group, signal.SIGUSR1), [0])])
    assert [outcome.exit_code for outcome in outcomes] == [128 + signal.SIGUSR1] * 2
    # The flag leaves with the fragment of step 4, which is applied at step 7.
    assert_identical((run(train, 2, None, 12, strategy)[0][0], 7), run(train, 2, tmp_path, 12, strategy)[0])


def test_without_a_checkpoint_callback_the_default_folder_is_used(tmp_path, unbroken):
    callbacks = [At(1, partial(send_own_group, signal.SIGTERM))]
    launch(train, 2, None, callbacks=callbacks, default_root_dir=tmp_path)
    assert (tmp_path / "checkpoints/last.ckpt").exists()
    assert_identical((unbroken, 2), *run(train, 2, None, default_root_dir=tmp_path))


class CollectsOutputs(Regressor):
    def __init__(self, dropout):
        super().__init__(dropout=dropout, size=32)
        self.losses = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        max(self.losses)


def test_a_resume_never_starts_with_the_modules_epoch_end_hook(tmp_path):
    launch(train, 2, tmp_path, model=CollectsOutputs, callbacks=[At(4, partial(send_own_group, signal.SIGTERM))])
    assert run(train, 2, tmp_path, model=CollectsOutputs)[0][1] == 4


class Leisurely(WithWorker):
    """Short epochs, so that signals also meet workers that are starting, validation and saves."""

    def train_dataloader(self):
        return DataLoader(dataset(24), batch_size=4, num_workers=1)

    def on_fit_start(self):
        open(os.environ["STARTED"], "w").close()


@pytest.mark.system
def test_signals_at_seeded_moments_to_all_ranks(tmp_path):
    options = {"steps": 40, "model": Leisurely, "limit_val_batches": 1, "env": {"STARTED": tmp_path / "started"}}
    choose = random.Random(0)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGTERM):
        job = Job(train, 2, tmp_path / "run", **options | {"steps": 10**6})
        wait_until((tmp_path / "started").exists, "the start", 120)
        time.sleep(choose.uniform(0, 0.2))
        job.signal(number)
        assert [outcome.exit_code for outcome in job.wait()] == [128 + number] * 2
        (tmp_path / "started").unlink()
    options["steps"] = max(saves_in(tmp_path / "run")) + 3
    assert_identical(run(train, 2, None, **options)[0][0], run(train, 2, tmp_path / "run", **options)[0][0])


def train_with_own_handler():
    calls = []
    signal.signal(signal.SIGTERM, handler := lambda *_: calls.append(1))
    train(None, steps=2, callbacks=[At(2, partial(send_own_group, signal.SIGTERM))])
    return calls, signal.getsignal(signal.SIGTERM) is handler, signal.getsignal(signal.SIGUSR1)


def test_a_finished_run_returns_and_the_users_handlers_are_chained_and_restored():
    assert succeeded(launch(train_with_own_handler, 1))[0].value == ([1], True, signal.SIG_DFL)


def train_where_the_exception_takes_no_argument(folder):
    SIGTERMException.__init__ = lambda self: SystemExit.__init__(self, 128 + signal.SIGTERM)
    train(folder, steps=20, callbacks=[At(9, partial(send_own_group, signal.SIGUSR1))])


def test_the_exit_code_on_later_lightning_and_one_line_on_lead_time_after_many_saves(tmp_path):
    (outcome,) = launch(train_where_the_exception_takes_no_argument, 1, tmp_path)
    assert (outcome.error, outcome.exit_code) == (f"SIGTERMException: {128 + signal.SIGUSR1}", 128 + signal.SIGUSR1)
    assert outcome.output.count("lead time") == 1


def train_under_submitit(folder, **options):
    def requeue_and_exit(number, frame):
        print(f"requeued with saves {list(saves_in(folder))}")
        sys.exit(7)

    signal.signal(signal.SIGUSR2, requeue_and_exit)
    callbacks = [At(3, partial(send_own_group, signal.SIGUSR2))]
    train(folder, saver=RARELY, callbacks=callbacks, model=WithWorker, **options)


def test_submitits_handler_runs_once_and_after_the_save(tmp_path):
    first, second = launch(train_under_submitit, 2, tmp_path, env={"SUBMITIT_EXECUTOR": "local"})
    assert (first.exit_code, second.exit_code) == (7, 128 + signal.SIGUSR2)
    assert first.output.count("requeued with saves [4]") == 1 and "requeued" not in second.output


class FailsOnceSaved(CSVLogger):
    def save(self):
        if own_rank() == 0 and saves_in(self.save_dir):
            print("asked to write the log")
            raise ConnectionError

    def finalize(self, status):
        pass


def test_a_job_is_requeued_although_its_logger_fails_and_logs_are_written_although_submitit_exits(tmp_path):
    options = {"logger": FailsOnceSaved(tmp_path), "env": {"SUBMITIT_EXECUTOR": "local"}}
    first, second = launch(train_under_submitit, 2, tmp_path, **options)
    assert "requeued with saves [4]" in first.output and "asked to write the log" in first.output
    assert second.exit_code == 128 + signal.SIGUSR2


def train_as_on_windows(folder):
    for name in ("SIGURG", "SIGUSR1", "SIGUSR2", "pthread_sigmask", "sigwait"):
        delattr(signal, name)
    del multiprocessing.context.ForkProcess, multiprocessing.context.ForkServerProcess
    for name in [
        name for name in sys.modules if name.startswith(("lightning_diloco", "tests.training", "tests.checkpoint.runs"))
    ]:
        del sys.modules[name]
    runs = importlib.import_module("tests.checkpoint.runs")
    runs.train(folder, callbacks=[runs.At(3, lambda _: signal.raise_signal(signal.SIGTERM))], saver=RARELY)


def test_import_fit_and_sigterm_need_no_signal_that_windows_lacks(tmp_path):
    (outcome,) = launch(train_as_on_windows, 1, tmp_path)
    assert outcome.exit_code == 128 + signal.SIGTERM and list(saves_in(tmp_path)) == [4], outcome.output
