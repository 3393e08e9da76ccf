"""The usual Fabric loops, against hand-worked numbers and the single-process reference."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lightning_diloco import StoreExchange, ZeRO1
from lightning_diloco.fabric import DiLoCoFabricStrategy
from tests.fabric.loops import FAST, Usual, Weight, Worked, make_fabric, warnings_in
from tests.ranks import Job, run, succeeded
from tests.training import WORKED, Regressor, assert_identical, reference

STREAMING = {"fragments": 2, "overlap_steps": 1, "compression": "int8"}


def two_replicas():
    compiled = Usual(make_fabric(FAST), set_up=False)
    compiled.state["model"] = torch.compile(compiled.module, backend="eager", fullgraph=True)
    compiled.set_up()
    return {
        "by name": Usual(make_fabric("diloco")).train(32).finish(),
        "streaming": Usual(make_fabric(FAST | STREAMING)).train(8).finish(),
        "batchnorm": Usual(make_fabric(FAST), Regressor(batchnorm=True)).train(8).finish(),
        "bf16-mixed": Usual(make_fabric(FAST, precision="bf16-mixed")).train(8).finish(),
        "bf16-true": Usual(make_fabric(FAST, precision="bf16-true")).train(8).finish(),
        "compiled": compiled.train(8).finish(),
    }


def test_the_usual_loop_is_diloco():
    first, second = run(two_replicas, 2)
    assert_identical(first, second)
    expected = {
        "by name": (reference(Regressor(), 32), 1e-5),
        "streaming": (reference(Regressor(), 8, **FAST, **STREAMING), 1e-5),
        "batchnorm": (reference(Regressor(batchnorm=True), 8, **FAST), 1e-5),
        "bf16-mixed": (reference(Regressor(), 8, autocast=True, **FAST), 2e-3),
        "bf16-true": (reference(Regressor().bfloat16(), 8, **FAST), 1e-2),
        "compiled": (reference(Regressor(), 8, **FAST), 1e-5),
    }
    for name, (weights, tolerance) in expected.items():
        torch.testing.assert_close(first[name], weights, rtol=0, atol=tolerance, msg=lambda text, n=name: n + text)


def unfreeze_at_3(module, step):
    module.head.requires_grad_(step >= 3)


def two_ranks_a_replica():
    options, found = FAST | {"ranks_per_replica": 2}, {}
    for name, more in {"ddp": {}, "zero1": {"zero1": ZeRO1()}}.items():
        found[name] = Usual(make_fabric(options | more), accumulate=2, clip=0.1).train(16).finish()

    unfreeze_at_3(module := Regressor(), 0)
    usual = Usual(make_fabric(options), module, clip=0.1).train(2)
    unfreeze_at_3(module, 3)
    found["unfrozen"] = usual.train(8).finish()

    worked = Worked(ranks_per_replica=2)
    with worked.fabric.no_backward_sync(worked.model):
        worked.fabric.backward(worked.model(float(worked.fabric.global_rank)))
    gradients = [worked.model.weight.grad.item()]
    worked.fabric.backward(worked.model(0.0))
    copies = [copy.deepcopy(worked.model), pickle.loads(pickle.dumps(worked.model))]
    assert [each(2.0).item() for each in copies] == [2.0, 2.0]
    gradients.append(worked.model.weight.grad.item())

    worked.train(1)
    with pytest.raises(RuntimeError, match=r"reached `global_weights\(\)`; rank . reached a forward pass"):
        worked.train(1) if worked.fabric.global_rank % 2 else worked.strategy.global_weights()
    worked.finish()
    return found, gradients


def test_several_ranks_a_replica_accumulate_and_clip():
    results, gradients = zip(*run(two_ranks_a_replica, 4), strict=True)
    assert_identical(*results)
    plain = reference(Regressor(), 8, data_ranks=2, accumulate=2, clip=0.1, **FAST)
    unfreeze_at_3(frozen := Regressor(), 0)
    unfrozen = reference(frozen, 8, data_ranks=2, clip=0.1, before_step=unfreeze_at_3, **FAST)
    torch.testing.assert_close(results[0], {"ddp": plain, "zero1": plain, "unfrozen": unfrozen}, rtol=0, atol=1e-5)
    assert gradients == ([0, 0.5], [1, 0.5], [2, 2.5], [3, 2.5])


def evaluate_and_go_on():
    worked = Worked().train(3)
    with worked.strategy.global_weights():
        assert worked.weight == 0.468
        with pytest.raises(RuntimeError, match="step` was called inside `global_weights"):
            worked.optimizer.step()
    assert worked.weight == [0.368, 0.168][worked.strategy.replica]
    assert (worked.train(1).finish(), worked.strategy.steps) == (-0.2908, 4)


def go_on_after_finish():
    worked = Worked().train(2)
    worked.finish()
    assert worked.train(2).finish() == -0.2908
    worked.model.load_state_dict({"weight": torch.ones(1)})
    assert (worked.train(2).finish(), worked.strategy.steps) == (0.468, 2)
    assert Worked(worked.fabric).train(2).finish() == 0.468
    with pytest.raises(RuntimeError, match="belongs to a run that has finished"):
        worked.train(1)


def overflow_in_one_replica():
    from lightning.fabric.plugins import MixedPrecision

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    worked = Worked(make_fabric(WORKED, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]))
    worked.train(1, slope=[1.0, torch.inf][worked.strategy.replica]).train(1)
    # The replicas have moved 0.2 and 0.3.
    assert (worked.weight, scaler.get_scale()) == (round(1 - 1.33 * 0.25, 5), [4, 2][worked.strategy.replica])
    worked.finish()


def adversarial(critic_steps):
    """The generator's graph is built before the critic steps, so no sync may come between them."""
    fabric = make_fabric(WORKED | {"sync_every": 2 * critic_steps})
    generator, critic = fabric.setup_module(Weight()), fabric.setup_module(Weight())
    teacher = fabric.setup_module(Weight().requires_grad_(False))
    optimizers = fabric.setup_optimizers(*(torch.optim.SGD(each.parameters(), lr=0.1) for each in (critic, generator)))
    slope = 1.0 + 2 * fabric.strategy.replica
    for _ in range(4):
        fake = generator(torch.tensor(slope, requires_grad=True)) * teacher(1.0)
        for _ in range(critic_steps):
            critic.zero_grad()
            fabric.backward(critic(slope / critic_steps))
            optimizers[0].step()
        generator.zero_grad()
        fabric.backward(fake)
        optimizers[1].step()
    assert fabric.strategy.steps == 4 * critic_steps
    assert [each.weight.item() for each in (generator, critic)] == pytest.approx([-0.2908] * 2, abs=1e-5)
    fabric.strategy.finish()


def optimizers_that_take_turns():
    worked = Worked()
    later = worked.fabric.setup_optimizers(torch.optim.SGD(worked.model.parameters(), lr=0.1))
    assert worked.train(2).weight == 0.468
    worked.optimizer = later
    assert worked.train(2).weight == -0.2908
    worked.finish()

    worked = Worked().train(2)
    worked.optimizer = worked.fabric.setup_optimizers(torch.optim.SGD(worked.model.parameters(), lr=0.1))
    assert worked.train(2).finish() == -0.2908


def marked_methods_get_the_precision():
    fabric = make_fabric(precision="bf16-mixed")
    module, dtypes = Regressor(), []
    module.head.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    fabric.setup(module).training_step((torch.ones(2, 6), torch.ones(2, 3)), 0)
    assert dtypes == [torch.bfloat16]


def uneven_loops():
    worked = Worked()
    worked.train([2, 4][worked.strategy.replica])
    with warnings_in(found := []):
        # In the second round only replica 1 moves, by 0.6.
        assert worked.finish() == round(0.468 - 0.7 * (0.3 + 0.9 * 0.66), 5)
    assert any("finished after 2 steps" in text for text in found) == (worked.strategy.replica == 0)

    worked = Worked()
    with pytest.raises(RuntimeError, match=r"reached a barrier at step 1.*reached a sync at step 2.*finish\(\)"):
        worked.train(1 + worked.strategy.replica).fabric.barrier()


def collectives_between_syncs():
    worked = Worked(sync_every=6)
    fabric, rank = worked.fabric, worked.fabric.global_rank
    for _ in range(4):
        worked.train(1)
        assert fabric.all_reduce(float(rank), group=worked.strategy.replica_context.group) == rank
        assert fabric.all_reduce(float(rank)) == 0.5
    assert (fabric.all_gather(rank).tolist(), fabric.broadcast(rank, src=1)) == ([0, 1], 1)
    worked.finish()


def misuse():
    worked = Worked()
    with pytest.raises(RuntimeError, match=r"`SGD.step\(\)` was called past Fabric"):
        torch.optim.SGD(worked.model.parameters()).step()
    with pytest.raises(ValueError, match="needs a plain model"):
        worked.fabric.setup(nn.parallel.DistributedDataParallel(Weight()))
    with pytest.raises(ValueError, match="The ranks' models differ"):
        worked.fabric.setup(nn.Linear(1, 1 + worked.fabric.global_rank))
    worked.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(5))]})
    with pytest.warns(UserWarning, match=r"in no model, the first of shape \(5,\)"):
        worked.train(1)
    with pytest.raises(RuntimeError, match="A model got its optimizer after training had begun"):
        Worked(worked.fabric)


def idioms():
    evaluate_and_go_on()
    go_on_after_finish()
    overflow_in_one_replica()
    adversarial(critic_steps=1)
    adversarial(critic_steps=3)
    optimizers_that_take_turns()
    marked_methods_get_the_precision()
    collectives_between_syncs()
    uneven_loops()
    misuse()


def test_idioms_give_the_worked_numbers_or_a_message():
    run(idioms, 2)


def site(url, replica):
    exchange = StoreExchange(url, replica=replica, replicas=2, min_replicas=2, grace_seconds=600)
    if url.endswith("weighed"):
        worked = Worked(exchange=exchange)
        for _ in range(2):
            worked.optimizer.zero_grad()
            worked.fabric.backward(worked.model(torch.ones(1 + 2 * replica)).sum())
            worked.optimizer.step()
        weight = worked.finish()
        with pytest.raises(RuntimeError, match="has ended the run for all sites"):
            worked.train(1)
        return weight
    return Usual(make_fabric(FAST | {"exchange": exchange}), Regressor()).train(8).finish()


def both_runs(folder, replica):
    return site(f"{folder}/usual", replica), site(f"{folder}/weighed", replica)


def test_sites_meet_in_a_store(tmp_path):
    jobs = [Job(both_runs, 1, str(tmp_path), replica) for replica in range(2)]
    first, second = (succeeded(job.wait())[0].value for job in jobs)
    assert_identical(first, second)
    torch.testing.assert_close(first[0], reference(Regressor(), 8, by_site=True, **FAST), rtol=0, atol=1e-5)
    # One sample moved the weight by 0.2, and three by 0.6.
    assert first[1] == round(1 - 1.33 * 0.5, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2, "zero1": ZeRO1()}, "`zero1` can't go on top of a sharded model"),
        ({"pipeline": object()}, "`pipeline` can't be used under Fabric"),
        ({"ddp_comm_hook": print}, "`ddp_comm_hook` can't be used under Fabric"),
        ({"sync_evry": 2}, "has no option sync_evry"),
        ({"sync_every": 0}, "`sync_every` must be"),
        ({"exchange": "s3://bucket"}, "`exchange` must be"),
    ],
)
def test_options_are_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DiLoCoFabricStrategy(**options)
