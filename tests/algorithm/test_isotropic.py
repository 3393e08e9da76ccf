"""The isotropic merge, against a singular value decomposition in one process."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_diloco import DiLoCoCheckpoint, OuterLoop, Pipeline, ZeRO1
from lightning_diloco.algorithm.flattening import flatten
from tests.checkpoint.test_exact_resume import check as check_resumes
from tests.ranks import join_process_group, launch, run, succeeded
from tests.reference_rule import flattened
from tests.replica.models import Tiny, check, fit, run_each
from tests.training import Regressor, assert_identical, make_trainer, reference, weights_of

ISOTROPIC = {"sync_every": 3, "momentum_warmup_steps": 6, "merge": "isotropic"}
STREAMING = {"fragments": 2, "overlap_steps": 1}


def test_two_singular_values_worked_by_hand():
    # 0.6 and 0.8 go through five steps of the polynomial to 0.7229 and 1.1192. 6.6454 / 1.7752 scales them back.
    merged = flatten(torch.diag(torch.tensor([3.0, 4.0])), steps=5)
    torch.testing.assert_close(merged, torch.diag(torch.tensor([0.7229, 1.1192])) * 6.6454 / 1.7752, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shape", [(300, 700), (700, 300), (1100, 1100)])
def test_a_matrix_that_is_multiplied_in_strips(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(flatten(matrix, steps=5), flattened(matrix, steps=5), rtol=0, atol=5e-4)


def awkward_means():
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return {
        "zero": torch.zeros(4, 5),
        "rank_one": draw(6, 1) * draw(1, 9),
        "tall": draw(70_000, 3),
        "wide": draw(2, 300),
        "one_row": draw(1, 7),
        "kernel": draw(8, 3, 3, 3),
        "tiny": draw(5, 5) * 1e-30,
        "empty": torch.zeros(0, 3),
        "vector": draw(11),
    }


def merge_awkward_tensors(options):
    rank, means = join_process_group(), awkward_means()
    model = nn.ParameterDict({name: torch.zeros_like(mean) for name, mean in means.items()})
    model["kernel"] = model["kernel"].detach().to(memory_format=torch.channels_last)
    loop = OuterLoop(model, sync_every=1, merge="isotropic", outer_lr=1, outer_momentum=0, **options)
    for name, mean in means.items():
        model[name].data -= mean * rank
    loop.step()
    return weights_of(model)


@pytest.mark.parametrize("options", [{}, {"outer_bucket_mb": 0.05}])
def test_zero_deficient_tall_tiny_and_convolutional_tensors(options):
    results = run(merge_awkward_tensors, 3, options)
    assert_identical(*results)
    for name, mean in awkward_means().items():
        expected, scale = flattened(mean, steps=5) if mean.dim() > 1 else mean, 1e-30 if name == "tiny" else 1
        torch.testing.assert_close(-results[0][name] / scale, expected / scale, rtol=0, atol=5e-4, msg=name)


def fit_tiny(strategy, **model):
    return fit(Tiny(**model), ISOTROPIC | strategy, precision="64-true")


def check_layouts(size, layouts):
    """`layouts` has (replicas, data ranks, the strategy's options, the model's)."""
    results = run_each(size, {name: partial(fit_tiny, its, **model) for name, (_, _, its, model) in layouts.items()})
    for name, (replicas, data_ranks, strategy, _) in layouts.items():
        schedule = {key: strategy[key] for key in STREAMING if key in strategy}
        check(results[name], reference(Tiny().double(), 7, replicas, data_ranks, **ISOTROPIC | schedule), 1e-9)


def test_unsharded_layouts_and_bucket_sizes_match_the_reference():
    layouts = {
        "four": (4, 1, {}, {}),
        "small buckets": (4, 1, {"outer_bucket_mb": 0.0005, "offload": True} | STREAMING, {}),
        "ddp": (2, 2, {"ranks_per_replica": 2, "outer_bucket_mb": 0}, {}),
        "zero": (2, 2, {"ranks_per_replica": 2, "zero1": ZeRO1()} | STREAMING, {}),
    }
    check_layouts(4, layouts)


@pytest.mark.sharding
@pytest.mark.system
def test_sharded_layouts_match_the_reference():
    layouts = {
        "fsdp": (2, 2, {"ranks_per_replica": 2} | STREAMING, {"fsdp": "root"}),
        "rows": (2, 1, {"tensor_parallel_size": 2, "outer_bucket_mb": 0.0002}, {"tensor": "rows"}),
        "pipeline": (2, 1, {"pipeline": Pipeline(stages=2)} | STREAMING, {}),
        "columns and ddp": (1, 2, {"tensor_parallel_size": 2, "ranks_per_replica": 4}, {"tensor": "columns"}),
        "rows and fsdp": (
            1,
            2,
            {"tensor_parallel_size": 2, "ranks_per_replica": 4},
            {"tensor": "rows", "fsdp": "blocks"},
        ),
    }
    check_layouts(4, layouts)


def fit_regressor(strategy, ckpt_path=None, **options):
    model = Regressor()
    make_trainer(strategy, **{"max_steps": 11, "limit_val_batches": 0} | options).fit(model, ckpt_path=ckpt_path)
    return weights_of(model)


def test_both_legs_of_each_codec_round_as_the_reference_does():
    cases = {name: ISOTROPIC | STREAMING | {"compression": name} for name in ("bf16", "int8", "int4")}
    fits = {
        name: partial(fit_regressor, its | {"outer_bucket_mb": 0}, precision="64-true") for name, its in cases.items()
    }
    for name, results in run_each(3, fits).items():
        assert_identical(*results)
        expected = reference(Regressor().double(), 11, 3, blocks_by_tensor=True, **cases[name])
        torch.testing.assert_close(results[0], expected, rtol=0, atol=1e-9, msg=name)


def test_it_resumes_exactly(tmp_path):
    strategy = {"merge": "isotropic", "compression": "int4", "outer_bucket_mb": 0.001} | STREAMING
    check_resumes(tmp_path, [3, 5, 7], strategy=strategy)


def resume_under(folder, saved, resumed):
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=6, save_top_k=-1, filename="{step}")
    fit_regressor(ISOTROPIC | {"merge": saved}, callbacks=[saver], max_steps=6)
    options = {"max_steps": 9, "ckpt_path": folder / "step=6.ckpt"}
    with_momentum = fit_regressor(ISOTROPIC | {"merge": resumed, "outer_lr": 1, "outer_momentum": 0.5}, **options)
    # From zero momentum, the first step is 1 + 0.5 times the merged pseudo-gradient.
    return with_momentum, fit_regressor(ISOTROPIC | {"merge": resumed, "outer_lr": 1.5, "outer_momentum": 0}, **options)


@pytest.mark.parametrize(("saved", "resumed"), [("mean", "isotropic"), ("isotropic", "mean")])
def test_the_other_merge_resumes_with_a_fresh_momentum_and_says_so(tmp_path, saved, resumed):
    outcome = succeeded(launch(resume_under, 2, tmp_path, saved, resumed))[0]
    torch.testing.assert_close(*outcome.value)
    assert any(f'momentum, which was built up for `merge="{saved}"`' in text for text in outcome.warnings)
