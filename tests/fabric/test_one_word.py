"""Scripts that were written for DDP, and never call `finish`."""

import os
import signal

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_diloco import load_global_weights
from tests.fabric.loops import FAST, Usual, Weight, Worked, make_fabric
from tests.ranks import launch, run, succeeded
from tests.training import WORKED, Regressor, assert_identical, reference


@torch.no_grad()
def score(worked):
    value = worked.model.eval()(1.0).item()
    worked.model.train()
    return round(value, 5)


def score_and_save(url):
    worked = Worked().train(3)
    scored = score(worked)
    worked.fabric.save(url, worked.state)
    resumed = Worked()
    resumed.fabric.load(url, resumed.state)
    return scored, worked.train(1).weight, resumed.train(1).weight


def test_the_score_and_the_file_hold_every_step_and_change_no_later_one(tmp_path):
    assert run(score_and_save, 2, tmp_path / "last.ckpt") == [(0.268, -0.2908, -0.2908)] * 2
    assert torch.load(tmp_path / "last.ckpt")["model"]["weight"] == pytest.approx(0.468 - 0.2)


def score_on_the_first_rank():
    worked = Worked().train(3)
    scored = score(worked) if worked.fabric.is_global_zero else None
    return scored, worked.train(1).weight


@pytest.mark.system
def test_a_rank_that_scores_alone_gets_its_own_weights_and_does_not_hang():
    assert run(score_on_the_first_rank, 2) == [(0.368, -0.2908), (None, -0.2908)]


def save_from_a_handler(url):
    worked = Worked(sync_every=4)
    replica = worked.strategy.replica
    signal.signal(signal.SIGTERM, lambda *_: worked.fabric.save(url, worked.state))
    worked.train([3, 1][replica])
    os.kill(os.getpid(), signal.SIGTERM)
    resumed = Worked(sync_every=4)
    resumed.fabric.load(url, resumed.state)
    return resumed.strategy.steps, resumed.train([1, 3][replica]).finish()


def test_a_handler_saves_replicas_that_are_at_different_steps(tmp_path):
    steps, weights = zip(*run(save_from_a_handler, 2, tmp_path / "last.ckpt"), strict=True)
    assert steps == (3, 1) and weights[0] == weights[1] < 0
    assert load_global_weights(tmp_path / "last.ckpt")["weight"] == pytest.approx(0.7)


def with_a_teacher(url):
    def build():
        worked = Worked()
        teacher = worked.fabric.setup_module(Weight().requires_grad_(False))
        return worked, worked.state | {"teacher": teacher}

    def train(worked, state, steps):
        for _ in range(steps):
            state["teacher"].weight.lerp_(worked.model.weight.detach(), 0.5)
            worked.train(1)
        return state["teacher"].weight.item()

    unbroken, state = build()
    train(unbroken, state, 3)
    unbroken.fabric.save(url, state)
    expected = train(unbroken, state, 1)
    unbroken.finish()
    resumed, state = build()
    resumed.fabric.load(url, state)
    return expected, train(resumed, state, 1)


def test_a_teacher_agrees_across_replicas_and_resumes_exactly(tmp_path):
    (value,) = {value for pair in run(with_a_teacher, 2, tmp_path / "last.ckpt") for value in pair}
    # The mean student is 1, 0.8, then after the sync 0.468 and 0.268. The teacher goes 1, 0.9, 0.684 and 0.476.
    assert value == pytest.approx(0.476)


def frozen_again_before_the_step():
    worked = Worked()
    for _ in range(4):
        worked.optimizer.zero_grad()
        worked.model.requires_grad_(True)
        worked.fabric.backward(worked.model(1.0 + 2 * worked.strategy.replica))
        worked.model.requires_grad_(False)
        worked.optimizer.step()
    return worked.weight


def test_a_model_that_is_frozen_when_it_steps_is_synced():
    assert run(frozen_again_before_the_step, 2) == [-0.2908] * 2


def standalone():
    import lightning_fabric

    from lightning_diloco.fabric import DiLoCoFabricStrategy

    weights = []
    for strategy in (DiLoCoFabricStrategy(**WORKED), "diloco"):
        (fabric := lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
        weights.append(Worked(fabric).train(4).finish())
    return weights, Worked(make_fabric()).train(4).finish()


def test_the_standalone_package_takes_the_object_and_the_name():
    for weights, by_name in run(standalone, 2):
        assert weights == [-0.2908, by_name]


class Recorder:
    def __init__(self):
        self.rounds = {}

    def log_metrics(self, metrics, step):
        self.rounds[step] = metrics["diloco/round"]


def log_rounds():
    Worked(make_fabric(WORKED, loggers=[logger := Recorder()])).train(5).finish()
    return logger.rounds


def test_the_metrics_and_the_summary_are_logged():
    first = succeeded(launch(log_rounds, 2))[0]
    assert first.value == {2: 1, 4: 2, 5: 3} and "DiLoCo: 3 rounds, 5 steps" in first.output


def with_fsdp(model, mesh):
    for module in (model.head, model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def with_tensor_parallelism(model, mesh):
    plan = {"net.0": ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())}
    return parallelize_module(model, mesh["tensor_parallel"], plan)


class Even(Regressor):
    def __init__(self):
        super().__init__()
        self.net[0], self.net[4] = torch.nn.Linear(6, 16), torch.nn.Linear(16, 11)


def sharded(url, options):
    def build():
        fabric = make_fabric(FAST | {"ranks_per_replica": 2} | options)
        usual = Usual(fabric, model := fabric.setup(Even()), clip=0.1, set_up=False)
        usual.state |= {"model": model, "optimizer": fabric.setup_optimizers(usual.state["optimizer"])}
        return usual

    def end(usual):
        usual.train(8).fabric.strategy.finish()
        usual.fabric.save(f"{url}.end", {"model": usual.state["model"]})
        usual.fabric.barrier()
        return dict(load_global_weights(f"{url}.end"))

    unbroken = build().train(4)
    unbroken.fabric.save(url, unbroken.state)
    expected = end(unbroken)
    resumed = build()
    resumed.fabric.load(url, resumed.state)
    return expected, end(resumed)


@pytest.mark.sharding
@pytest.mark.parametrize(
    ("options", "data_ranks"),
    [({"parallelize_fn": with_fsdp}, 2), ({"parallelize_fn": with_tensor_parallelism, "tensor_parallel_size": 2}, 1)],
    ids=["FSDP2", "tensor"],
)
def test_a_sharded_model_trains_saves_and_resumes(tmp_path, options, data_ranks):
    unbroken, resumed = run(sharded, 4, tmp_path / "last.ckpt", options)[0]
    assert_identical(unbroken, resumed)
    expected = reference(Even(), 8, data_ranks=data_ranks, clip=0.1, **FAST)
    torch.testing.assert_close(unbroken, dict(expected), rtol=0, atol=1e-5)
