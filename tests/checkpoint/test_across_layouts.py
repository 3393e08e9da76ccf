"""A checkpoint from the middle of a round goes on under another layout, as the unsplit reference does."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_diloco import DiLoCoCheckpoint, Pipeline, ZeRO1, load_global_weights
from tests.ranks import run
from tests.replica.models import FAST, Tiny, assemble, check, parts_of, tokens, trainer_for
from tests.training import assert_identical, reference

pytestmark = pytest.mark.sharding

# name: (ranks a replica, the strategy's options, the model's options)
LAYOUTS = {
    "plain": (1, {}, {}),
    "rows": (2, {"tensor_parallel_size": 2}, {"tensor": "rows"}),
    "columns": (2, {"tensor_parallel_size": 2}, {"tensor": "columns"}),
    "pipeline": (2, {"pipeline": Pipeline(stages=2, microbatches=2)}, {}),
    "ddp": (2, {}, {}),
    "zero": (2, {"zero1": ZeRO1()}, {}),
    "fsdp": (2, {}, {"fsdp": "root"}),
}
STREAMING = {"fragments": 2, "overlap_steps": 1}


def fit_as(layout, folder, ckpt_path=None, options=STREAMING):
    ranks, strategy, model = LAYOUTS[layout]
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=4, save_top_k=-1, filename="{step}")
    trainer = trainer_for(strategy | options | {"ranks_per_replica": ranks}, callbacks=[saver] if folder else [])
    trainer.fit(module := Tiny(**model), ckpt_path=ckpt_path)
    return parts_of(module)


def save_all(layouts, folder):
    return {layout: fit_as(layout, f"{folder}/{layout}") for layout in layouts}


def resume_all(pairs, folder):
    return {(old, new): fit_as(new, None, f"{folder}/{old}/step=4.ckpt") for old, new in pairs}


def check_pairs(folder, pairs, data_ranks):
    expected, unbroken = reference(Tiny(), 7, 2, data_ranks, **FAST | STREAMING), {}
    for ranks in (1, 2):
        if olds := sorted({old for old, _ in pairs if LAYOUTS[old][0] == ranks}):
            results = run(save_all, 2 * ranks, olds, folder)
            unbroken |= {old: check([result[old] for result in results], expected) for old in olds}
    for old, weights in unbroken.items():
        assert_identical(weights, load_global_weights(f"{folder}/{old}/last.ckpt"))
        Tiny().load_state_dict(load_global_weights(f"{folder}/{old}/step=4.ckpt"))
    for ranks in (1, 2):
        if chosen := [(old, new) for old, new in pairs if LAYOUTS[new][0] == ranks]:
            results = run(resume_all, 2 * ranks, chosen, folder)
            for old, new in chosen:
                weights = check([result[old, new] for result in results], expected)
                if old == new:
                    assert_identical(unbroken[old], weights)


@pytest.mark.system
def test_between_tensor_parallel_pipelined_and_unsplit(tmp_path):
    pairs = [("rows", "plain"), ("plain", "rows"), ("rows", "columns"), ("pipeline", "plain"), ("plain", "pipeline")]
    check_pairs(tmp_path, [*pairs, ("pipeline", "rows"), ("rows", "rows"), ("pipeline", "pipeline")], data_ranks=1)


@pytest.mark.system
def test_between_ddp_zero_and_fsdp(tmp_path):
    pairs = [("zero", "ddp"), ("ddp", "zero"), ("fsdp", "zero"), ("zero", "fsdp"), ("zero", "zero"), ("fsdp", "fsdp")]
    check_pairs(tmp_path, pairs, data_ranks=2)


@pytest.mark.system
def test_on_s3(bucket):
    check_pairs(bucket.url, [("rows", "plain")], data_ranks=1)


class SameBatches(Tiny):
    """Every rank reads the same data, so the result doesn't depend on the number of data ranks."""

    def train_dataloader(self):
        return DataLoader([tokens()[:4]] * 60, batch_size=None)


def fit_with_zero(size, folder, ckpt_path=None):
    strategy = {"zero1": ZeRO1(), "ranks_per_replica": size}
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=4, save_top_k=-1, filename="{step}")
    trainer_for(strategy, callbacks=[saver]).fit(module := SameBatches(), ckpt_path=ckpt_path)
    return parts_of(module)


def test_to_another_zero_size(tmp_path):
    expected = assemble(run(fit_with_zero, 2, 2, tmp_path / "two"))
    check(run(fit_with_zero, 3, 3, tmp_path / "three", tmp_path / "two/step=4.ckpt"), expected)


def resume_compressed(layout, folder):
    options = STREAMING | {"compression": "int4"}
    return fit_as(layout, folder, options=options), fit_as(layout, None, folder / "step=4.ckpt", options)


@pytest.mark.parametrize("layout", ["rows", "pipeline"])
@pytest.mark.system
def test_error_feedback_of_sharded_models_resumes_exactly(tmp_path, layout):
    unbroken, resumed = zip(*run(resume_compressed, 4, layout, tmp_path), strict=True)
    assert_identical(assemble(unbroken), assemble(resumed))


def save_after_fit_and_validate(folder):
    strategy = {"tensor_parallel_size": 2}
    trainer = trainer_for(strategy, limit_val_batches=1)
    trainer.fit(model := Tiny(tensor="rows"))
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    scores = [trainer.validate(model, verbose=False)]
    other = trainer_for({"pipeline": Pipeline(stages=2, microbatches=2)}, limit_val_batches=1)
    scores.append(other.validate(Tiny(seed=5), ckpt_path=folder / "weights.ckpt", verbose=False))
    return parts_of(model), scores


def test_a_sharded_models_weights_alone_can_be_saved_and_evaluated(tmp_path):
    results = run(save_after_fit_and_validate, 2, tmp_path)
    assert_identical(assemble([parts for parts, _ in results]), load_global_weights(tmp_path / "weights.ckpt"))
    torch.testing.assert_close(*results[0][1], atol=1e-6, rtol=0)
