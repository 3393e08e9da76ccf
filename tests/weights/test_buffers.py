"""State that rides on the weights: optimizers with weights of their own, and frozen parameters that change."""

import copy
from functools import partial

import pytest
import schedulefree
import torch
from torch import nn

from lightning_diloco.engine.optimizer_checks import check_optimizers
from tests.checkpoint.test_exact_resume import Noisy, check
from tests.ranks import assert_all_fail, launch, run
from tests.store.sites import both
from tests.training import OneWeight, make_trainer


class KeepsMasters(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().double())
            parameter.data.copy_(master.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]))


class LooksAhead(torch.optim.Adam):
    steps = 0

    def step(self, closure=None):
        super().step(closure)
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            if self.steps % 6 == 0:
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))


class Lion(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
            parameter.data.mul_(1 - 1e-5).sub_(average.lerp_(parameter.grad, 0.1).sign() * self.param_groups[0]["lr"])


class Renamed(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    "kind", [KeepsMasters, LooksAhead, schedulefree.AdamWScheduleFree, schedulefree.SGDScheduleFree]
)
def test_an_optimizer_with_weights_of_its_own_is_found_by_what_it_does(kind):
    model = nn.Linear(9, 9)
    with pytest.raises(ValueError, match=f"`{kind.__name__}` keeps a copy or an average"):
        check_optimizers([kind(model.parameters(), lr=0.1)], model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Lion, Renamed])
def test_other_optimizers_pass_and_are_left_untouched(kind):
    model = nn.Linear(9, 9)
    optimizer, before = kind(model.parameters(), lr=0.1), model.weight.clone()
    check_optimizers([optimizer], model)
    assert not optimizer.state and torch.equal(model.weight, before) and optimizer.param_groups[0]["lr"] == 0.1


def test_master_copies_outside_the_model_are_named():
    model = nn.Linear(9, 9)
    with pytest.raises(ValueError, match="outside the model in place of weight"):
        check_optimizers([torch.optim.SGD([p.detach().clone() for p in model.parameters()])], model)


class ScheduleFree(OneWeight):
    def configure_optimizers(self):
        return schedulefree.AdamWScheduleFree(self.parameters())


def fit(model, **options):
    trainer = make_trainer({"sync_every": 2, "outer_lr": 2.0, "outer_momentum": 0.0} | options, max_steps=4)
    trainer.fit(module := model())
    return [parameter.item() for parameter in module.parameters()]


def test_the_refusal_comes_on_every_rank():
    assert_all_fail(launch(fit, 2, ScheduleFree), "AdamWScheduleFree", "undo every sync")


class Taught(OneWeight):
    def __init__(self, seed=0):
        super().__init__()
        self.teacher = nn.Parameter(torch.ones(1), requires_grad=False)

    def on_before_optimizer_step(self, optimizer):
        self.teacher.data.lerp_(self.weight.data, 0.5)


# The mean student is 1, 0.8, then after the sync 0.2 and 0. The teacher goes 1, 0.9, 0.55 and 0.275.
STUDENT_AND_TEACHER = pytest.approx([-0.6, 0.275])


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_teacher_is_averaged_and_skips_the_outer_optimizer(ranks):
    assert run(fit, ranks, Taught, ranks_per_replica=ranks // 2) == [STUDENT_AND_TEACHER] * ranks


def test_a_teacher_is_averaged_through_a_store(tmp_path):
    first, _ = both(tmp_path, model=Taught, strategy={"sync_every": 2, "outer_lr": 2, "outer_momentum": 0}, max_steps=4)
    assert [value.item() for value in first["weights"].values()] == STUDENT_AND_TEACHER


class NoisyAndTaught(Noisy):
    def __init__(self, first_step):
        super().__init__()
        self.teacher, self.first_step = copy.deepcopy(self.head).requires_grad_(False), first_step

    def loss(self, batch):
        return super().loss(batch) + self.teacher(self.net(batch[0])).square().mean()

    def on_train_batch_end(self, *_):
        if self.global_step >= self.first_step:
            self.teacher.weight.data.lerp_(self.head.weight.data, 0.5)


def test_a_teacher_resumes_exactly_from_before_and_after_its_first_change(tmp_path):
    check(tmp_path, [2, 4, 5, 6, 8], partial(NoisyAndTaught, first_step=4))
