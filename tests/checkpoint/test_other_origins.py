"""Resuming with another number of replicas, from ordinary checkpoints, and from hand-written scripts' runs."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_diloco import DiLoCoCheckpoint, load_global_weights
from tests.ranks import launch, run, succeeded
from tests.training import WORKED, OneWeight, make_trainer

SAMPLE = Path(__file__).parent / "samples" / "version-1"


def fit(folder, steps, strategy=WORKED, model=OneWeight, ckpt_path="last", **saver):
    callbacks = [DiLoCoCheckpoint(folder, **saver)]
    trainer = make_trainer(strategy, max_steps=steps, limit_val_batches=0, callbacks=callbacks)
    trainer.fit(module := model(), ckpt_path=ckpt_path)
    return next(module.parameters()).item()


@pytest.mark.parametrize(("replicas", "mean_slope"), [(1, 1), (3, 3)])
def test_another_number_of_replicas_keeps_the_global_weights_and_momentum(tmp_path, replicas, mean_slope):
    run(fit, 2, tmp_path, 4, every_n_train_steps=3, save_top_k=-1)
    outcomes = succeeded(launch(fit, replicas, tmp_path, 4, ckpt_path=tmp_path / "epoch=0-step=3.ckpt"))
    d = 0.1 * mean_slope
    assert [outcome.value for outcome in outcomes] == [pytest.approx(0.468 - 0.7 * (d + 0.9 * (0.36 + d)))] * replicas
    (warning,) = (text for text in outcomes[0].warnings if "could not carry over" in text)
    assert "local steps since the last sync" in warning and "there were 2 replicas" in warning


class WithMomentum(OneWeight):
    def slope(self):
        return 1.0

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(100))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit_with_ddp(path):
    trainer = make_trainer("ddp", max_steps=2, limit_val_batches=0)
    trainer.fit(WithMomentum())
    trainer.save_checkpoint(path)


def test_a_ddp_checkpoint_is_a_starting_point(tmp_path):
    run(fit_with_ddp, 2, tmp_path / "last.ckpt")
    # DDP leaves 0.75 and an inner momentum of 1.5. The next two steps move by 0.1 * 1.75 and 0.05 * 1.875.
    expected = 0.75 - 0.7 * 1.9 * (0.175 + 0.09375)
    assert run(fit, 2, tmp_path, 4, model=WithMomentum) == [pytest.approx(expected)] * 2
    assert load_global_weights(tmp_path / "last.ckpt")["weight"] == pytest.approx(expected)


class Wrapper(WithMomentum):
    """Holds the script's model as an attribute."""

    def __init__(self):
        super().__init__()
        del self.weight
        self.model = nn.Linear(1, 1, bias=False)

    def training_step(self, batch, batch_idx):
        return self.model.weight.sum()


@pytest.mark.parametrize(
    ("path", "inner_step", "velocity"),
    [("", 4, 0.4), ("checkpoints/node_0000/latest.pt", 0, None), ("last", 4, 0.4)],
)
def test_a_hand_written_scripts_run_is_a_starting_point(tmp_path, path, inner_step, velocity):
    for node, inner_momentum in enumerate([2.0, 6.0]):
        optimizer = torch.optim.SGD([weight := torch.zeros(1, 1)], lr=0.05, momentum=0.5)
        optimizer.state[weight]["momentum_buffer"] = torch.full((1, 1), inner_momentum)
        (folder := tmp_path / f"checkpoints/node_{node:04d}").mkdir(parents=True)
        saved = {"outer_step": 2, "inner_step": inner_step, "model": {"weight": torch.full((1, 1), 0.5)}}
        saved |= {
            "optimizer": optimizer.state_dict(),
            "velocity": velocity and {"weight": torch.full((1, 1), velocity)},
        }
        torch.save(saved, folder / "latest.pt")
    # Steps 5 and 6 run at 0.05, with inner momenta of (2, 2) on one node and (4, 3) on the other.
    d = 0.05 * (4 + 7) / 2
    expected = 0.5 - 0.7 * (d + 0.9 * (0.9 * (velocity or 0) + d))
    ckpt_path = path if path == "last" else tmp_path / path
    assert run(fit, 2, tmp_path, 6, model=Wrapper, ckpt_path=ckpt_path) == [pytest.approx(expected)] * 2


def test_the_stored_sample_of_format_1_resumes(tmp_path):
    """The sample is step 3 of the worked case, in the middle of its second round."""
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    assert load_global_weights(folder / "last.ckpt")["weight"] == pytest.approx(0.468)
    assert run(fit, 2, folder, 4) == [pytest.approx(-0.2908)] * 2
