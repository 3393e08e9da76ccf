"""Idioms of real projects, under DDP and under DiLoCo with settings that make the two the same algorithm."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.ranks import launch, succeeded
from tests.training import assert_identical, dataset, make_trainer, weights_of

LIKE_DDP = {"sync_every": 1, "outer_lr": 1.0, "outer_momentum": 0.0}


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(6, 6), nn.Linear(6, 3)
        self.extend()

    def extend(self):
        pass

    def options(self):
        return {}

    def features(self, inputs):
        return self.body(inputs).tanh()

    def loss(self, batch):
        return nn.functional.mse_loss(self.head(self.features(batch[0])), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(filter(lambda p: p.requires_grad, self.parameters()), lr=0.1)

    def train_dataloader(self):
        return DataLoader(dataset(32), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(dataset(8), batch_size=4)


class MomentumAndDecay(Plain):
    def configure_optimizers(self):
        groups = [{"params": self.body.parameters(), "weight_decay": 0.1}, {"params": self.head.parameters()}]
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Plateau(Plain):
    def configure_optimizers(self):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers(), patience=0, threshold=1)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    def options(self):
        return {"callbacks": [stock.EarlyStopping("val_loss", min_delta=9, patience=2)], "max_epochs": 9}


class WarmUpInOptimizerStep(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
        optimizer.step(closure=closure)


class GrowingAccumulation(Plain):
    def options(self):
        return {"callbacks": [stock.GradientAccumulationScheduler({0: 1, 1: 3})]}


class TiedAndRecomputed(Plain):
    def extend(self):
        self.again = nn.Linear(6, 6)
        self.again.weight = self.body.weight

    def features(self, inputs):
        return checkpoint(self.again, super().features(inputs), use_reentrant=False)


class Parametrized(Plain):
    def extend(self):
        parametrizations.weight_norm(self.body)
        parametrizations.spectral_norm(self.head)


class PrunedAtAnEpochsEnd(Plain):
    def extend(self):
        prune.identity(self.body, "weight")

    def on_train_epoch_end(self):
        self.body.weight_mask.mul_(self.body.weight_orig.abs() > 0.1)


class Complex(Plain):
    def extend(self):
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def features(self, inputs):
        return torch.fft.irfft(torch.fft.rfft(super().features(inputs)) * self.filter)


class SparseEmbedding(Plain):
    def extend(self):
        self.table = nn.Embedding(2, 6, sparse=True)

    def features(self, inputs):
        # In a sum the sparse gradient would share memory with a dense one, and DDP divides it in place.
        return super().features(inputs) * self.table((inputs[:, 0] > 0).long())


class Teacher(Plain):
    def extend(self):
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def loss(self, batch):
        return super().loss(batch) + (self.body(batch[0]) - self.teacher(batch[0])).square().mean()

    def on_train_batch_end(self, *_):
        for teacher, student in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
            teacher.data.lerp_(student.data, 0.3)


class TeacherBeforeZeroGrad(Teacher):
    on_before_zero_grad, on_train_batch_end = Teacher.on_train_batch_end, Plain.on_train_batch_end


class ClampedAfterTheBatch(Plain):
    def on_train_batch_end(self, *_):
        self.head.weight.data.clamp_(-0.2, 0.2)


class ShrunkAtAnEpochsStart(Plain):
    def on_train_epoch_start(self):
        self.head.weight.data.mul_(0.5)


class RolledBackAfterValidation(Plain):
    def on_validation_end(self):
        if self.current_epoch == 0:
            self.best = copy.deepcopy(self.state_dict())
        elif self.current_epoch == 1:
            self.load_state_dict(self.best)


class StockAverage(Plain):
    def options(self):
        return {"callbacks": [stock.EMAWeightAveraging(decay=0.5)]}


class StopsItself(Plain):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_step == 6


class EndsEpochsEarly(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


class TwoLoaders(Plain):
    def train_dataloader(self):
        return {"long": super().train_dataloader(), "short": self.val_dataloader()}

    def training_step(self, batch, batch_idx):
        return self.loss(batch["long"]) + self.loss(batch["short"])


class ScalesByAllRanks(Plain):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / self.all_gather(batch[1].abs().mean()).mean()


class ManualWithNoSync(Plain):
    def extend(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        if batch_idx % 2 == 0:
            with self.trainer.model.no_sync():
                self.manual_backward(self.loss(batch))
            return
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


class TwoOptimizersInTurn(ManualWithNoSync):
    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.body, self.head)]

    def training_step(self, batch, batch_idx):
        with self.toggled_optimizer(optimizer := self.optimizers()[batch_idx % 2]):
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()


class ThawsTheBody(Plain):
    def extend(self):
        self.head.bias.requires_grad_(False)

    def on_train_epoch_start(self):
        self.body.requires_grad_(self.current_epoch != 1)


class CountsInValidation(Plain):
    def extend(self):
        self.register_buffer("validations", torch.zeros(()))

    def on_validation_epoch_end(self):
        self.validations += 1


AGREE = [
    *(Plain, MomentumAndDecay, Plateau, WarmUpInOptimizerStep, GrowingAccumulation, TiedAndRecomputed, Parametrized),
    *(PrunedAtAnEpochsEnd, Complex, SparseEmbedding, Teacher, TeacherBeforeZeroGrad, ClampedAfterTheBatch),
    *(ShrunkAtAnEpochsStart, RolledBackAfterValidation, StockAverage, StopsItself, EndsEpochsEarly, TwoLoaders),
    *(ManualWithNoSync, TwoOptimizersInTurn, ThawsTheBody, CountsInValidation),
]
LEAVE_SOME_UNUSED = [TwoOptimizersInTurn, ThawsTheBody]


class Clipped(Plain):
    def options(self):
        return {"gradient_clip_val": 0.05}


class Normalized(Plain):
    def extend(self):
        self.body = nn.Sequential(self.body, nn.BatchNorm1d(6))


class LogsEveryStep(Plain):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        return loss


# What each says at run time.
DIFFER = {
    Clipped: "clips its own gradients",
    Normalized: "statistics are averaged",
    LogsEveryStep: "`sync_dist` in a training step covers one replica",
    ScalesByAllRanks: "`all_gather` in a training step covers one replica",
}


def under_both(idiom):
    results = []
    for strategy in ("ddp_find_unused_parameters_true" if idiom in LEAVE_SOME_UNUSED else "ddp", LIKE_DDP):
        module = idiom()
        trainer = make_trainer(strategy, **{"max_epochs": 3} | module.options())
        trainer.fit(module)
        results.append(weights_of(module) | {"step": trainer.global_step, **trainer.callback_metrics})
    return results[0], {name: value for name, value in results[1].items() if not name.startswith("diloco/")}


@pytest.mark.parametrize("idiom", AGREE)
def test_agrees_with_ddp(idiom):
    outcomes = succeeded(launch(under_both, 2, idiom))
    torch.testing.assert_close(outcomes[0].value[1], outcomes[0].value[0], rtol=0, atol=1e-5)
    assert_identical(*(outcome.value[1] for outcome in outcomes))


@pytest.mark.parametrize("idiom", DIFFER)
def test_differs_from_ddp_and_says_so(idiom):
    first = succeeded(launch(under_both, 2, idiom))[0]
    with pytest.raises(AssertionError):
        torch.testing.assert_close(*first.value, rtol=0, atol=1e-5)
    assert DIFFER[idiom] in first.output + "".join(first.warnings)
