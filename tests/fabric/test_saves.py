"""`fabric.save` and `fabric.load`."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.fabric.plugins import MixedPrecision
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_diloco import OuterLoop, StoreExchange, ZeRO1, load_global_weights
from lightning_diloco.command.main import main
from lightning_diloco.tuning import cost_model
from tests.fabric.loops import FAST, Usual, Weight, Worked, make_fabric, warnings_in
from tests.ranks import run
from tests.training import WORKED, Regressor, assert_identical, make_trainer, weights_of

SAMPLE = Path(__file__).parent / "samples" / "version-1"


def usual(strategy, seed, is_scaled=False, **options):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    fabric = make_fabric(FAST | strategy, plugins=[MixedPrecision("16-mixed", "cpu", scaler)] if is_scaled else None)
    module = Regressor(seed, dropout=0.3, batchnorm=True)
    torch.manual_seed(seed + fabric.global_rank)
    return Usual(fabric, module, **options)


def resume_exactly(url, strategy, at=4, **options):
    """Returns the replicas' mean at the save."""
    unbroken = usual(strategy, 0, **options).train(at)
    local = weights_of(unbroken.module)
    with warnings_in(found := []):
        unbroken.fabric.save(url, unbroken.state | {"rank": unbroken.fabric.global_rank})
    replicas = unbroken.fabric.all_gather(local)
    # As under DDP, a replica's buffers are those of its first rank.
    replicas = {name: each[:: strategy.get("ranks_per_replica", 1)] for name, each in replicas.items()}
    saved = {name: each.mean(0) if each.is_floating_point() else each[0] for name, each in replicas.items()}
    expected = unbroken.train(at + 6).finish()

    for is_set_up in (True, False):
        resumed = usual(strategy, 7, set_up=is_set_up, **options)
        with warnings_in(found):
            assert resumed.fabric.load(url, resumed.state) == {"rank": resumed.fabric.global_rank}
        assert (resumed.state["batches"], resumed.fabric.strategy.steps) == (at, at // resumed.accumulate)
        if is_set_up:
            assert_identical(
                dict(resumed.module.named_parameters()), {k: local[k] for k, _ in resumed.module.named_parameters()}
            )
        else:
            resumed.set_up()
        assert_identical(expected, resumed.train(at + 6).finish())
    resumed.fabric.load(url, resumed.state)
    assert_identical(expected, resumed.train(at + 6).finish())
    assert not found
    return saved


def one_rank_a_replica(url):
    resume_exactly(f"{url}/scaled.ckpt", {}, is_scaled=True)
    return resume_exactly(f"{url}/last.ckpt", {"fragments": 2, "overlap_steps": 1, "compression": "int4"})


def check_readers(url, weights, folder, capsys, step):
    stored = dict(load_global_weights(f"{url}/last.ckpt"))
    torch.testing.assert_close(stored, weights)
    assert main(["export", f"{url}/last.ckpt", f"{folder}/out.safetensors"]) == 0
    assert_identical(safetensors.torch.load_file(f"{folder}/out.safetensors"), stored)
    assert main(["export", f"{url}/last.ckpt", f"{folder}/out.ckpt", "--resumable"]) == 2
    assert "Trainer" in capsys.readouterr().err
    assert main(["inspect", url, "--json"]) == 0
    newest = json.loads(capsys.readouterr().out)["checkpoints"][0]
    assert (newest["step"], newest["resumable"], newest["layout"]["replicas"]) == (step, True, 2)


def test_a_save_on_s3_resumes_exactly_and_the_tools_read_it(bucket, tmp_path, capsys):
    check_readers(bucket.url + "/run", run(one_rank_a_replica, 2, bucket.url + "/run")[0], tmp_path, capsys, 4)


def two_ranks_a_replica(url):
    resume_exactly(f"{url}/zero1.pth", {"ranks_per_replica": 2, "zero1": ZeRO1()})
    return resume_exactly(f"{url}/last.ckpt", {"ranks_per_replica": 2}, at=4, accumulate=3)


def test_a_local_save_resumes_within_an_accumulation(tmp_path, capsys):
    check_readers(str(tmp_path), run(two_ranks_a_replica, 4, str(tmp_path))[0], tmp_path, capsys, 1)


def tuned(url):
    cost_model._NEGLIGIBLE_SECONDS = 5  # so that a busy machine chooses alike each time
    for at in (2, 7):  # before and after the choice
        resume_exactly(f"{url}/{at}.ckpt", {"tune": True, "sync_every": 6}, at)
    loop = Usual(make_fabric("diloco_auto")).train(4)
    assert loop.fabric.strategy.metrics == {} and loop.fabric.strategy.settings.to_tune
    loop.train(7).finish()
    assert loop.fabric.strategy.metrics["diloco/round"] == 1 and loop.fabric.strategy.metrics["diloco/bytes_sent"] > 0
    with pytest.raises(ValueError, match="was not saved by a Trainer"):
        make_trainer("diloco").fit(Regressor(), ckpt_path=f"{url}/7.ckpt")


def test_a_tuned_run_resumes_and_has_metrics_and_a_trainer_refuses_its_save(tmp_path):
    run(tuned, 2, str(tmp_path))


def two_models(url):
    def build(order):
        fabric, state = make_fabric(WORKED), {}
        for name in order:
            worked = Worked(fabric)
            state |= {name: worked.model, f"{name} optimizer": worked.optimizer}
        state["loader"] = fabric.setup_dataloaders(StatefulDataLoader(range(20)))
        return fabric, state

    def step(name):
        state[name].zero_grad()
        fabric.backward(state[name]((1.0 + 2 * fabric.global_rank) * (1 + (name == "b"))))
        state[f"{name} optimizer"].step()

    fabric, state = build("ab")
    for name in "abababa":
        step(name)
    assert next(iter(state["loader"])) == fabric.global_rank
    fabric.save(url, state)
    assert {k: round(v.item(), 5) for k, v in load_global_weights(url).items()} == {
        "a.weight": 0.068,
        "b.weight": -0.464,
    }
    with warnings_in(found := []):
        fabric.save(f"{url}.part", {key: state[key] for key in ("a", "a optimizer")})
    assert any("lacks a model" in text for text in found) == fabric.is_global_zero

    fabric, state = build("ab")
    fabric.load(url, state)
    assert next(iter(state["loader"])) == 2 + fabric.global_rank
    step("b")
    assert [state[name].weight.item() for name in "ab"] == pytest.approx([-0.2908, -1.5816], abs=1e-5)
    fabric, state = build("ba")
    with pytest.raises(ValueError, match="another order of"):
        fabric.load(url, state)


def to_and_from_ddp(folder):
    ddp = Worked(make_fabric("ddp")).train(1, slope=5.0)
    ddp.optimizer.param_groups[0]["lr"] = 0.2
    ddp.fabric.save(f"{folder}/ddp.ckpt", ddp.state | {"epoch": 3})
    worked = Worked()
    assert worked.fabric.load(f"{folder}/ddp.ckpt", worked.state) == {"epoch": 3}
    assert worked.train(3).strategy.steps == 3
    worked.fabric.save(f"{folder}/diloco.ckpt", worked.state)
    ddp.fabric.load(f"{folder}/diloco.ckpt", ddp.state)
    assert ddp.weight == round(0.5 - 1.33 * 0.8 - 0.4, 5)


def parts_of_a_save(folder):
    url, worked = f"{folder}/whole.ckpt", Worked().train(3)
    worked.fabric.save(url, worked.state | {"global_step": "mine"})
    with pytest.raises(KeyError, match="contains a key 'absent'"):
        worked.fabric.load(url, worked.state | {"absent": 1})
    with pytest.raises(FileNotFoundError, match="missing"):
        worked.fabric.load(f"{folder}/missing.ckpt", worked.state)
    with pytest.raises(ValueError, match="use the keys state_dict themselves"):
        worked.fabric.save(url, worked.state | {"state_dict": 1})
    assert worked.train(1).finish() == -0.2908

    assert set(worked.fabric.load(url, {"model": worked.model})) == {"optimizer", "global_step"}
    assert worked.weight == 0.268
    with warnings_in(found := []):
        everything = worked.fabric.load(url)
    assert set(everything) == {"model", "optimizer", "global_step"} and everything["global_step"] == "mine"
    assert any("Only the weights" in text for text in found) == worked.fabric.is_global_zero

    worked = Worked()
    worked.fabric.load(url, state := worked.state | {"absent": 1, "global_step": None}, strict=False)
    assert (state["absent"], state["global_step"], worked.train(1).weight) == (1, "mine", -0.2908)

    worked = Worked(ranks_per_replica=2)
    with warnings_in(found := []):
        worked.fabric.load(url, worked.state)
    assert (worked.weight, worked.strategy.steps) == (0.468, 3)
    assert any("the local steps since the last sync" in text for text in found) == worked.fabric.is_global_zero

    fabric, module = make_fabric(WORKED), Weight()
    fabric.load(url, {"model": module, "optimizer": (optimizer := torch.optim.SGD(module.parameters()))})
    torch.nn.init.zeros_(module.weight)
    with warnings_in(found := []):
        fabric.setup(module, optimizer)[0](1.0)
    assert any("written to weight since `fabric.load`" in text for text in found) == fabric.is_global_zero

    fabric, module = make_fabric(), Regressor()
    model, _ = fabric.setup(module, torch.optim.SGD(module.parameters()))
    fabric.save(f"{folder}/head.ckpt", {"model": model}, filter={"model": lambda name, _: "head" in name})
    assert set(load_global_weights(f"{folder}/head.ckpt")) == {"head.weight", "head.bias"}


def after_finish(folder):
    worked = Worked().train(2)
    worked.finish()
    worked.fabric.save(f"{folder}/final.ckpt", worked.state)
    worked = Worked()
    worked.fabric.load(f"{folder}/final.ckpt", worked.state)
    assert (worked.finish(), worked.train(2).finish()) == (0.468, -0.2908)


def weights_alone(folder):
    worked = Worked().train(1)
    fabric, raw = worked.fabric, f"{folder}/raw-{worked.fabric.global_rank}.pt"
    torch.save({"weight": torch.tensor([2.0])}, raw)
    fabric.save(f"{folder}/early.ckpt", {"model": worked.model})
    fabric.save(f"{folder}/as a dict.ckpt", {"model": worked.model.state_dict()})
    for name in ("early", "as a dict"):
        assert torch.load(f"{folder}/{name}.ckpt")["model"]["weight"] == pytest.approx(0.8)
    fabric.load_raw(raw, worked.model)
    assert worked.train(1).finish() == round(2 - 1.33 * 0.2, 5)

    worked = Worked()
    worked.fabric.load_raw(raw, worked.model)
    assert worked.train(2).finish() == 1.468


def on_one_rank_only(folder):
    worked = Worked().train(1)
    with pytest.raises(RuntimeError, match=r"reached a save at step .*reached a sync"):
        worked.fabric.save(f"{folder}/one.ckpt", worked.state) if worked.fabric.is_global_zero else worked.train(9)


def an_outer_loop_in_the_state(folder):
    for strategy in ("ddp", "diloco"):
        fabric, model = make_fabric(strategy), Weight()
        with pytest.raises(RuntimeError, match="can't keep an OuterLoop"):
            fabric.save(f"{folder}/outer.ckpt", {"model": model, "outer": OuterLoop(model)})
    assert not Path(folder, "outer.ckpt").exists()


def stored_sample(folder):
    """It is `Worked().train(3)`, saved with "note" set to each rank's number."""
    worked = Worked()
    assert worked.fabric.load(f"{folder}/sample/last.ckpt", worked.state) == {"note": worked.fabric.global_rank}
    assert worked.train(1).finish() == -0.2908


def idioms(folder):
    two_models(f"{folder}/two.ckpt")
    for scenario in (to_and_from_ddp, parts_of_a_save, weights_alone, an_outer_loop_in_the_state, stored_sample):
        scenario(folder)
    after_finish(folder)
    on_one_rank_only(folder)


def test_idioms_give_the_worked_numbers_or_a_message(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "sample")
    run(idioms, 2, str(tmp_path))


def alone(folder, resumes):
    site = Worked(exchange=StoreExchange(f"{folder}/store", replica=0, replicas=1, grace_seconds=1))
    url = f"{folder}/site.ckpt"
    if resumes:
        site.fabric.load(url, site.state)
        assert site.train(1, slope=2.0).finish() == -0.2908
        return
    site.train(3, slope=2.0).fabric.save(url, site.state)
    with pytest.raises(ValueError, match="the store holds the outer state"):
        site.fabric.load(url, site.state)
    with pytest.raises(RuntimeError, match="One site can't replace the weights"):
        site.fabric.load(url, {"model": site.model})

    fabric, model = make_fabric("auto"), Weight()
    (outer := OuterLoop(model)).step()
    fabric.save(f"{folder}/outer.ckpt", {"outer": outer})
    fabric.load(f"{folder}/outer.ckpt", {"outer": (outer := OuterLoop(model))})
    assert outer.steps == 1


def test_a_site_resumes_and_one_rank_can_save_an_outer_loop(tmp_path):
    for resumes in (False, True):
        run(alone, 1, str(tmp_path), resumes)
