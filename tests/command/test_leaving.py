"""`export --resumable` and `--trained-only`."""

import copy
import shutil
from pathlib import Path

import lightning as L
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_diloco import DiLoCoCheckpoint, Pipeline, ZeRO1, load_global_weights
from lightning_diloco.command.main import main
from tests.ranks import launch, own_rank, run, succeeded
from tests.replica.models import Tiny, fit
from tests.samples.model import Targets
from tests.training import Regressor, assert_identical, make_trainer, shard_batches, weights_of

SAMPLES = Path(__file__).parents[1] / "samples"
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
# The default rule's opening would sync after every step.
EVERY_SECOND_STEP = {"sync_every": 2, "merge": "mean"}


def export(*arguments):
    assert main(["export", *map(str, arguments)]) == 0
    return arguments[1]


class Adapted(Regressor):
    """Its first layer is frozen but in the optimizer, which lists the layers backwards. The rate halves each epoch."""

    def __init__(self):
        super().__init__(size=32)
        self.net[0].requires_grad_(False)
        self.seen = []

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(list(self.parameters())[::-1], lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def on_train_start(self):
        self.start = copy.deepcopy((weights_of(self), self.optimizers().state_dict()["state"]))

    def on_train_batch_start(self, batch, batch_idx):
        rate = self.optimizers().param_groups[0]["lr"]
        self.seen.append((self.global_step, self.current_epoch, batch_idx, rate))


def leave_and_resume(folder):
    """Two ranks have 4 batches an epoch. Returns the state that rank 0 had after each step, and the resumed runs."""
    states = {}

    def note(trainer, *_):
        states[trainer.global_step] = copy.deepcopy(trainer.optimizers[0].state_dict()["state"])

    savers = [DiLoCoCheckpoint(folder / "ours", filename="{step}", every_n_rounds=1, save_top_k=-1)]
    savers.append(ModelCheckpoint(folder / "stock", "{step}", every_n_train_steps=1, save_top_k=-1))
    callbacks = [LambdaCallback(on_train_batch_end=note), *savers]
    make_trainer(EVERY_SECOND_STEP, max_steps=6, callbacks=callbacks).fit(Adapted())
    resumed = {}
    for name in ("ours/step=2", "ours/step=4", "ours/last", "stock/step=3", "stock/step=4"):
        path = folder / f"{name.replace('/', '-')}.ckpt"
        if own_rank() == 0:
            export(folder / f"{name}.ckpt", path, "--resumable")
        torch.distributed.barrier()
        for strategy in ("ddp", "diloco"):
            make_trainer(strategy, max_epochs=3).fit(model := Adapted(), ckpt_path=path)
            resumed[name, strategy] = model.start, model.seen
    return states, resumed


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    folder = tmp_path_factory.mktemp("left")
    return folder, succeeded(launch(leave_and_resume, 2, folder))


def test_ddp_and_diloco_go_on_with_the_weights_the_optimizer_the_schedule_and_the_counters(left):
    folder, outcomes = left
    states = outcomes[0].value[0]
    for outcome in outcomes:
        for (name, _), ((weights, state), seen) in outcome.value[1].items():
            step = 6 if name == "ours/last" else int(name[-1])
            assert_identical(weights, dict(load_global_weights(folder / f"{name}.ckpt")))
            assert_identical(state, states[step])
            assert seen == [(s, s // 4, s % 4, 0.01 / 2 ** (s // 4)) for s in range(step, 12)], name
    assert outcomes[0].output.count("last sync was 1 of its 3 steps ago") == outcomes[0].output.count("steps ago") == 1
    assert not [text for text in outcomes[0].warnings if "DiLoCoCheckpoint" in text]


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize("name", ["ours-step=4", "stock-step=4"])
def test_one_device_begins_the_next_epoch_after_a_save_at_the_last_batch(left, name, limit):
    path = left[0] / f"{name}.ckpt"
    L.Trainer(**QUIET, **limit).fit(model := Adapted(), ckpt_path=path, weights_only=True)
    assert model.seen == [(4 + batch, 1, batch, 0.005) for batch in range(8)]
    assert b"diloco" not in path.read_bytes().replace(bytes(left[0]), b"")
    assert torch.load(path)["loops"]["fit_loop"]["epoch_loop.state_dict"] == {"_batches_that_stepped": 4}


def test_only_the_trained_parameters(left, tmp_path):
    whole = load_global_weights(last := left[0] / "ours/last.ckpt")
    trained = safetensors.torch.load_file(export(last, tmp_path / "adapter.safetensors", "--trained-only"))
    assert_identical(trained, {key: whole[key] for key in ("net.4.weight", "net.4.bias", "head.weight", "head.bias")})
    stripped = torch.load(export(last, tmp_path / "net.ckpt", "--trained-only", "--strip-prefix=net"))
    assert stripped["state_dict"].keys() == {"4.weight", "4.bias"}


class FrozenBlock(Tiny):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks[0].requires_grad_(False)


LAYOUTS = {
    "zero1": ({}, {"zero1": ZeRO1(), "ranks_per_replica": 2}),
    "pipeline": ({}, {"pipeline": Pipeline(stages=2), "zero1": ZeRO1()}),
    "fsdp": ({"fsdp": "blocks", "tensor": "rows"}, {"tensor_parallel_size": 2}),
}


def save_layouts(folder):
    for name, (options, strategy) in LAYOUTS.items():
        saver = DiLoCoCheckpoint(folder / name)
        fit(FrozenBlock(**options), {"ranks_per_replica": 4} | strategy, callbacks=[saver], max_steps=3)


def first_replicas_optimizer(shards):
    """After the first round, in which its two data ranks have read the first two of the data's shards."""
    model = FrozenBlock()
    optimizer, scheduler = (parts := model.configure_optimizers())["optimizer"], parts["lr_scheduler"]["scheduler"]
    streams = [shard_batches(model, index, shards) for index in range(2)]
    for _ in range(3):
        optimizer.zero_grad()
        (sum(model.loss(next(stream)) for stream in streams) / 2).backward()
        optimizer.step()
        scheduler.step()
    return optimizer


@pytest.mark.sharding
@pytest.mark.system
def test_a_split_optimizer_is_put_together_as_the_unsplit_models(tmp_path):
    run(save_layouts, 4, tmp_path)
    for name in LAYOUTS:
        optimizer = first_replicas_optimizer(shards=4 if name == "zero1" else 2)
        path = export(tmp_path / name, tmp_path / f"{name}.ckpt", "--resumable")
        (found,), expected = torch.load(path)["optimizer_states"], optimizer.state_dict()
        torch.testing.assert_close(found["state"], expected["state"], rtol=1e-3, atol=1e-6)
        for key in ("params", "lr"):
            assert [g[key] for g in found["param_groups"]] == [g[key] for g in expected["param_groups"]]
        trained = safetensors.torch.load_file(export(path.with_suffix(""), f"{path}.safetensors", "--trained-only"))
        assert trained.keys() == {key for key in Tiny().state_dict() if not key.startswith("blocks.0.")}


class Diverges(Adapted):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (float("nan") if own_rank() == 0 and batch_idx == 2 else 1)


def save_with_a_diverged_replica(folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    make_trainer(EVERY_SECOND_STEP, max_steps=4, callbacks=[saver]).fit(Diverges())


def test_the_optimizer_of_a_diverged_replica_is_passed_over(tmp_path):
    run(save_with_a_diverged_replica, 2, tmp_path / "run")
    for step in (3, 4):
        path = export(tmp_path / f"run/step={step}.ckpt", tmp_path / f"{step}.ckpt", "--resumable")
        state = torch.load(path)["optimizer_states"][0]["state"]
        assert len(state) == 4 and all(s["step"] == step and s["exp_avg"].isfinite().all() for s in state.values())


def test_a_save_of_the_first_release(tmp_path):
    path = export(sample := SAMPLES / "checkpoint-v1-int4", tmp_path / "out.ckpt", "--resumable")
    trainer, model = L.Trainer(**QUIET, max_steps=8), Targets()
    model.train_dataloader = lambda: torch.utils.data.DataLoader(range(50))
    trainer.fit(model, ckpt_path=path)
    assert_identical(weights_of(model), dict(load_global_weights(sample / "last.ckpt")))
    state = trainer.optimizers[0].state
    assert [state[p]["momentum_buffer"].shape for p in model.weights.values()] == [p.shape for p in state]
    assert len(state) == 3 and trainer.global_step == 8
    trained = safetensors.torch.load_file(export(sample, tmp_path / "out.safetensors", "--trained-only"))
    assert trained.keys() == {"weights.matrix", "weights.kernel", "weights.bias"}


def test_what_cannot_be_exported_so_is_refused(tmp_path, capsys):
    sample, out = SAMPLES / "checkpoint-v1-int4", tmp_path / "out.ckpt"
    weights = export(sample, tmp_path / "weights.ckpt")
    torch.save(torch.load(weights) | {"loops": {"fit_loop": {}}}, no_optimizer := tmp_path / "no-optimizer.ckpt")
    (part,) = Path(shutil.copytree(sample, damaged := tmp_path / "damaged")).glob(".diloco/*/rank-00000.bin")
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    for *arguments, phrase in [
        (sample, tmp_path / "out.safetensors", "--resumable", "writes a .ckpt"),
        (sample, out, "--resumable", "--strip-prefix=weights", "leave out --strip-prefix"),
        (SAMPLES / "bucket-v1-int4/store", out, "--resumable", "checkpoints of one of its sites"),
        (SAMPLES / "bucket-v1-int4/store", out, "--trained-only", "checkpoints of one of its sites"),
        (SAMPLES / "checkpoint-v1-pipeline", out, "--resumable", "save again"),
        (weights, out, "--resumable", "no Trainer saved it"),
        (no_optimizer, out, "--resumable", "no optimizer state"),
        (weights, out, "--trained-only", "which parameters were trained"),
        (damaged, out, "--resumable", "rank-00000.bin"),
    ]:
        assert main(["export", *map(str, arguments)]) == 2 and phrase in capsys.readouterr().err
    assert not list(tmp_path.glob("out.*"))
