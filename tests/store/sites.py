"""Starts sites as separate jobs, each with a real `Trainer.fit`."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.reading import describe_run, is_run
from tests.ranks import Job, succeeded
from tests.rigs.tools import wait_until
from tests.training import OneWeight, Regressor, assert_identical, make_trainer, weights_of

FAST = {"sync_every": 3, "momentum_warmup_steps": 6}
# Long enough that no site is ever left behind. Nothing waits for it unless a test is failing.
PATIENT = 600


class Worked(OneWeight):
    def __init__(self, seed):
        super().__init__()

    def train_dataloader(self):
        return DataLoader(range(1200))


class _OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


class FixedShards(Regressor):
    """Its loader iterates in a way of its own, so the run can't deal its samples."""

    def train_dataloader(self):
        return _OwnLoader(super().train_dataloader().dataset, self.hparams.batch_size, shuffle=True)


class Script(L.Callback):
    """Records a site's steps. Each takes at least `pace` seconds, and `actions[step](trainer)` precedes that step."""

    def __init__(self, pace, actions):
        self.pace, self.actions = pace, dict(actions or {})
        self.steps, self.rates, self.rounds = [], {}, {}

    def on_train_batch_start(self, trainer, *_):
        step = trainer.global_step + 1
        for due in sorted(due for due in self.actions if due <= step):
            self.actions.pop(due)(trainer)
        self.steps.append(step)
        self.rates[step] = trainer.optimizers[0].param_groups[0]["lr"]
        time.sleep(self.pace)

    def on_train_batch_end(self, trainer, *_):
        metrics = {name.removeprefix("diloco/"): float(value) for name, value in trainer.callback_metrics.items()}
        if "round" in metrics:
            self.rounds.setdefault(int(metrics["round"]), metrics)


def train(url, replica, *, model=Regressor, strategy=FAST, store=None, pace=0, actions=None, resume=None, **options):
    module, script = model(seed=replica), Script(pace, actions)
    exchange = StoreExchange(url, **{"replica": replica, "replicas": 2, "grace_seconds": PATIENT} | (store or {}))
    options = {"max_steps": 11, "limit_val_batches": 0, **options, "callbacks": [script, *options.get("callbacks", ())]}
    trainer = make_trainer({"exchange": exchange, "timeout": timedelta(seconds=100), **strategy}, **options)
    trainer.fit(module, ckpt_path=resume)
    seen = {name: getattr(script, name) for name in ("steps", "rates", "rounds")}
    return seen | {"weights": weights_of(module), "end": trainer.global_step, "scored": getattr(module, "scored", None)}


def start(url, replica, ranks=1, **options):
    return Job(train, ranks, str(url), replica, **options)


def results(*jobs):
    """Each site's first rank's result, once all ranks of all sites have ended at one step with the same weights."""
    sites = [[outcome.value for outcome in succeeded(outcomes)] for outcomes in [job.wait(120) for job in jobs]]
    assert_identical(*(rank["weights"] for site in sites for rank in site))
    assert len({rank["end"] for site in sites for rank in site}) == 1
    return [site[0] for site in sites]


def both(url, **options):
    return results(start(url, 0, **options), start(url, 1, **options))


def assert_matches(result, expected, tolerance=1e-5):
    torch.testing.assert_close(result["weights"], expected, rtol=0, atol=tolerance)


def wait_for_step(url, step):
    wait_until(lambda: is_run(url) and describe_run(url)["step"] >= step, f"step {step}")


def send(number, trainer):
    os.kill(os.getpid(), number)


def die(trainer):
    send(signal.SIGKILL, trainer)


def await_file(path, trainer=None):
    wait_until(Path(path).exists, path)


def touch_and_await(folder, replica, trainer=None):
    """Let two sites start their training together."""
    (folder / f"started-{replica}").touch()
    await_file(folder / f"started-{1 - replica}")
