"""A replica with finite but wrong weights is left out, named and restarted, and a sound one never is."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback

from lightning_diloco.algorithm.guard import Movement, OutlierGuard
from tests.ranks import Job, launch, succeeded
from tests.store import sites
from tests.training import Regressor, assert_identical, dataset, make_trainer, weights_of

ROUNDS, STEPS = {"sync_every": 8, "momentum_warmup_steps": 200}, 64
UNBRAKED_ISOTROPIC = {"merge": "isotropic", "outer_lr": 2.0}


def scale(model, by):
    for parameter in model.parameters():
        parameter.data.mul_(by)


DAMAGE = {
    "scaled up": partial(scale, by=1000),
    "scaled to the edge of float32": partial(scale, by=1e37),
    "scaled a little": partial(scale, by=5),
    "zeroed": partial(scale, by=0),
    "negated": partial(scale, by=-1),
    "one element": lambda model: model.head.weight.data[0, 0].fill_(5),
    "a buffer": lambda model: model.net[1].running_mean.fill_(1000),
    "a frozen parameter": lambda model: model.net[1].bias.data.fill_(1000),
    "a hundred times the rate": lambda model: model.trainer.optimizers[0].param_groups[0].update(lr=1.0),
}


class Steady(Regressor):
    def __init__(self, seed=0):
        super().__init__(batchnorm=True, batch_size=8)
        self.net[1].bias.requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.003)


class Damages(Callback):
    def __init__(self, damage, steps, replica=1):
        self.damage, self.steps, self.replica = damage, steps, replica

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.strategy.replica == self.replica and trainer.global_step in self.steps:
            DAMAGE[self.damage](model)


def loss_of(weights):
    (model := Steady().eval()).load_state_dict(weights)
    return model.loss(dataset().tensors).item()


def fit(damage=None, steps=(21,), model=Steady, **strategy):
    module, callbacks = model(), [Damages(damage, steps)] if damage else []
    make_trainer(ROUNDS | strategy, max_steps=STEPS, limit_val_batches=0, callbacks=callbacks).fit(module)
    return weights_of(module)


def left_out(outcome):
    return [text.partition(" and was left")[0] for text in outcome.warnings if "left out" in text]


def each(scenarios):
    return [fit(**scenario) for scenario in scenarios]


@pytest.mark.parametrize("replicas", [2, pytest.param(4, marks=pytest.mark.system)])
def test_a_blow_up_of_any_size_or_shape(replicas):
    outcomes = succeeded(launch(each, replicas, [{}, *({"damage": damage} for damage in DAMAGE)]))
    assert_identical(*(outcome.value for outcome in outcomes))
    healthy, *damaged = map(loss_of, outcomes[0].value)
    assert not [damage for damage, loss in zip(DAMAGE, damaged, strict=True) if not loss < 2 * healthy]
    for texts in map(left_out, outcomes):
        assert all(text.startswith("Replica 1 ") for text in texts)
        assert sum(text.endswith("round 3") for text in texts) == len(DAMAGE)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(2, {}), (4, {"ranks_per_replica": 2, "compression": "int4", "fragments": 2, **UNBRAKED_ISOTROPIC})],
)
@pytest.mark.system
def test_a_replica_that_is_wrong_round_after_round(ranks, options):
    scenarios = [options, options | {"damage": "scaled up", "steps": range(3, STEPS, 8)}]
    first = succeeded(launch(each, ranks, scenarios))[0]
    healthy, damaged = map(loss_of, first.value)
    assert damaged < 2 * healthy and len({text.split()[-1] for text in left_out(first)}) == STEPS // 8


@pytest.mark.parametrize("factor", [None, 1e9])
def test_the_option_loosens_or_disables_it(factor):
    first = succeeded(launch(fit, 2, "scaled up", outlier_factor=factor))[0]
    assert loss_of(first.value) > 100 and not left_out(first)


class WarmsUpAndThaws(Steady):
    def on_train_batch_start(self, *_):
        self.net.requires_grad_(self.global_step >= 27)
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * min(1, (self.global_step / 40) ** 3)


def test_a_warm_up_and_unfreezing_keep_their_numbers():
    scenarios = [{"model": WarmsUpAndThaws, "outlier_factor": factor} for factor in (4, None)]
    first = succeeded(launch(each, 3, scenarios))[0]
    assert_identical(*first.value)
    assert not left_out(first)


def test_a_site_that_brings_one_step_makes_no_outlier_of_one_that_brings_thirty():
    slow, fast = Movement(0.1, 0.01, steps=1), Movement(3.0, 0.3, steps=30)
    assert OutlierGuard(4).outliers(0, {0: slow, 1: fast}) == set()
    assert OutlierGuard(4).outliers(0, {0: slow._replace(steps=30), 1: fast}) == {1}


def test_a_hard_batch_makes_no_outlier_of_a_converged_replica():
    """These are the digits classifier's figures, in its first round and in its 51st."""
    guard, calm = OutlierGuard(4), Movement(0.035, 0.0077, steps=30)
    for usual in [Movement(1.16, 0.03, steps=30), *[calm] * 49]:
        guard.accept(0, [usual] * 2)
    assert guard.outliers(0, {0: calm, 1: Movement(0.398, 0.0205, steps=30)}) == set()
    assert guard.outliers(0, {0: calm, 1: Movement(5, 0.0205, steps=30)}) == {1}


def through_a_store(url, steps):
    options = {"model": Steady, "strategy": ROUNDS, "max_steps": STEPS, "callbacks": [Damages("scaled up", steps)]}
    jobs = [Job(sites.train, 1, str(url), replica, **options) for replica in range(2)]
    outcomes = [succeeded(job.wait())[0] for job in jobs]
    assert_identical(*(outcome.value["weights"] for outcome in outcomes))
    return loss_of(outcomes[0].value["weights"]), [left_out(outcome) for outcome in outcomes]


def test_through_a_store(tmp_path):
    healthy, texts = through_a_store(tmp_path / "healthy", ())
    assert texts == [[], []]
    damaged, texts = through_a_store(tmp_path / "damaged", (21, 29, 37))
    assert damaged < 2 * healthy and texts[0] == texts[1]
    assert [(text.split()[1], text.split()[-1]) for text in texts[0]] == [("1", "3"), ("1", "4"), ("1", "5")]


def fit_and_log(steps):
    trainer = make_trainer(ROUNDS, max_steps=32, limit_val_batches=0, callbacks=[Damages("scaled up", steps)])
    trainer.fit(Steady())
    return {name: trainer.callback_metrics[f"diloco/{name}"].item() for name in ("left_out", "train_loss")}


def test_a_run_with_a_lasting_fault_does_not_look_healthy():
    first = succeeded(launch(fit_and_log, 2, range(3, 32, 8)))[0]
    assert first.value["left_out"] == 1 and first.value["train_loss"] > 100
    assert "Replica 1 was left out of 4 of 4 syncs" in first.output
    assert any("THIS RUN WAS NOT HEALTHY" in text for text in first.warnings)
