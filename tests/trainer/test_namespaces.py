"""`pytorch_lightning` gets the same package as `lightning.pytorch`, also beside it in one process."""

import pickle
import re
import shutil
import sys
from importlib import import_module

import lightning.pytorch as new
import pytest
import pytorch_lightning as old
import torch
from torch.utils.data import DataLoader

import lightning_diloco
import lightning_diloco.pytorch_lightning
from lightning_diloco.command.main import main
from tests import ranks
from tests.system.commands import ROOT, run
from tests.training import WORKED, assert_identical, dataset, weights_of

OURS = {new: lightning_diloco, old: lightning_diloco.pytorch_lightning}
QUIET = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_progress_bar": False}
both = pytest.mark.parametrize("pl", [new, old], ids=["lightning", "pytorch_lightning"])


class Linear:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(6, 3)
        self.hparams["nested"] = (old if isinstance(self, old.LightningModule) else new).utilities.AttributeDict(a=1)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)

    def train_dataloader(self):
        return DataLoader(dataset(32), batch_size=4, shuffle=True)

    val_dataloader = train_dataloader


class NewLinear(Linear, new.LightningModule): ...


class OldLinear(Linear, old.LightningModule): ...


MODELS = {new: NewLinear, old: OldLinear}


def fit(pl, folder, steps, stock=None):
    """`stock` is the namespace of the early stopping."""
    model = MODELS[pl]()
    stopper = (stock or pl).callbacks.EarlyStopping("loss", patience=99)
    averager = pl.callbacks.EMAWeightAveraging(decay=0.5)
    saver = OURS[pl].DiLoCoCheckpoint(folder, every_n_train_steps=7, save_top_k=-1)
    strategy = OURS[pl].DiLoCoStrategy(sync_every=3, momentum_warmup_steps=0)
    trainer = pl.Trainer(strategy=strategy, callbacks=[stopper, averager, saver], max_steps=steps, **QUIET)
    start = folder / "epoch=1-step=7.ckpt"
    trainer.fit(model, ckpt_path=start if start.exists() else None)
    assert isinstance(trainer.callbacks[0], OURS[pl].DiLoCoCallback)
    return weights_of(model) | {"best": stopper.best_score}


def fit_in_turns(folder):
    results = []
    for index, (first, second) in enumerate([(new, old), (old, new)]):
        results += [fit(first, folder / str(index), 12), fit(second, folder / str(index), 12)]
        results.append(fit(first, folder / f"mixed-{index}", 12, stock=second))
    return results


def test_a_run_is_the_same_in_both_with_the_callbacks_of_either_and_resumes_in_the_other(tmp_path):
    outcomes = ranks.succeeded(ranks.launch(fit_in_turns, 2, tmp_path))
    assert_identical(*(result for outcome in outcomes for result in outcome.value))
    assert main(["export", str(tmp_path / "1"), str(tmp_path / "out.ckpt")]) == 0
    assert torch.load(tmp_path / "out.ckpt", weights_only=True)["hyper_parameters"] == {"nested": {"a": 1}}
    assert outcomes[0].output.count("Restored all states") == 2
    assert not [text for text in outcomes[0].warnings if re.search("could not carry|callbacks used|ignores the", text)]


def refusals():
    errors = []
    for pl, other, model in [(new, old, NewLinear), (old, new, OldLinear)]:
        with pytest.raises(TypeError) as error:
            pl.Trainer(strategy="diloco", callbacks=[OURS[other].DiLoCoCheckpoint()], max_steps=1, **QUIET).fit(model())
        errors.append(str(error.value))
        pl.Trainer(strategy="diloco", callbacks=[OURS[other].DiLoCoCallback()], max_steps=1, **QUIET).fit(model())
    return errors


def test_a_callback_of_the_other_namespace_works_or_is_refused():
    for errors in ranks.run(refusals, 2):
        assert "Use `lightning_diloco.DiLoCoCheckpoint`" in errors[0]
        assert "Use `lightning_diloco.pytorch_lightning.DiLoCoCheckpoint`" in errors[1]


@both
def test_the_classes_belong_to_their_namespace_alone(pl):
    ours, other = OURS[pl], old if pl is new else new
    assert ours.__all__ == lightning_diloco.__all__ and all(getattr(ours, name).__doc__ for name in ours.__all__)
    assert issubclass(ours.DiLoCoCheckpoint, pl.callbacks.ModelCheckpoint)
    assert issubclass(ours.DiLoCoCallback, pl.Callback)
    strategy = pickle.loads(pickle.dumps(ours.DiLoCoStrategy(**WORKED)))
    assert type(strategy) is ours.DiLoCoStrategy is type(pl.Trainer(strategy="diloco", **QUIET).strategy)
    assert isinstance(strategy, pl.strategies.DDPStrategy) and not isinstance(strategy, other.strategies.Strategy)
    with pytest.raises(ValueError, match=f"{other.__name__} takes {OURS[other].__name__}.DiLoCoStrategy"):
        other.Trainer(strategy=strategy)


@both
def test_the_cli_knows_the_options_and_their_types(pl, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cli"])
    cli, ours = import_module(f"{pl.__name__}.cli").LightningCLI, OURS[pl]

    def trainer(sync_every):
        options = {"sync_every": sync_every, "tune": True, "compression": None, "start_method": "spawn"}
        strategy = {"class_path": f"{ours.__name__}.DiLoCoStrategy", "init_args": options}
        saver = {"class_path": "DiLoCoCheckpoint", "init_args": {"every_n_rounds": 2, "monitor": "loss"}}
        arguments = {"trainer": QUIET | {"strategy": strategy, "callbacks": [saver]}}
        return cli(MODELS[pl], args=arguments, run=False, seed_everything_default=False).trainer

    built = trainer(7)
    assert type(built.strategy) is ours.DiLoCoStrategy and built.strategy.settings.sync_every == 7
    assert built.strategy.settings.to_tune == ("fragments", "overlap_steps")
    assert type(built.checkpoint_callback) is ours.DiLoCoCheckpoint and built.checkpoint_callback.monitor == "loss"
    with pytest.raises(SystemExit):
        trainer("often")
    assert "sync_every" in capsys.readouterr().err


SPAWNS_A_SUBCLASS = """
import pytorch_lightning as pl
from lightning_diloco.pytorch_lightning import DiLoCoStrategy
from tests.trainer.test_namespaces import QUIET, OldLinear

class Mine(DiLoCoStrategy):
    def on_train_end(self):
        super().on_train_end()
        print(f"rounds: {self.loop.round}", flush=True)  # in one piece, because both ranks print at once

if __name__ == "__main__":
    model, before = OldLinear(), OldLinear().layer.weight
    pl.Trainer(strategy=Mine(sync_every=2, start_method="spawn"), max_steps=4, **QUIET).fit(model)
    assert not model.layer.weight.equal(before)
"""


@pytest.mark.system
def test_a_subclass_trains_in_spawned_ranks(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNS_A_SUBCLASS)
    assert run(sys.executable, "script.py", cwd=tmp_path, env={"PYTHONPATH": ROOT}).count("rounds: 2") == 2


# What turns a test's source into that of a user of the old name.
RENAMED = {
    r"\blightning\.pytorch\b": "pytorch_lightning",
    r"\blightning\.fabric\b": "lightning_fabric",
    r"\bimport lightning as L\b": "import pytorch_lightning as L",
    r"\bL\.pytorch\.": "L.",
    r"\bfrom lightning_diloco import\b": "from lightning_diloco.pytorch_lightning import",
    r'"lightning", "lightning_diloco"': '"lightning_diloco.pytorch_lightning"',
}


@pytest.mark.system
@pytest.mark.parametrize(
    "files",
    [
        "trainer/test_compat trainer/test_outer_step trainer/test_hooks trainer/test_scores",
        "trainer/test_validation_and_stopping trainer/test_small_surprises trainer/test_skipped_steps",
        "trainer/test_idioms",
        "trainer/test_faults trainer/test_unusual_modules",
        "checkpoint/test_exact_resume",
        "checkpoint/test_data_position",
        "checkpoint/test_saving checkpoint/test_preemption",
    ],
)
def test_the_trainers_tests_pass_under_the_old_name(files, tmp_path):
    shutil.copytree(ROOT / "tests", tmp_path / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    for path in tmp_path.glob("tests/**/*.py"):
        source = path.read_text()
        for pattern, replacement in RENAMED.items():
            source = re.sub(pattern, replacement, source)
        path.write_text(source)
    assert "import pytorch_lightning as L" in (tmp_path / "tests/training.py").read_text()
    paths = [f"tests/{name}.py" for name in files.split()]
    run(sys.executable, "-m", "pytest", "-q", "-k", "not minio", f"--basetemp={tmp_path / 'tmp'}", *paths, cwd=tmp_path)
