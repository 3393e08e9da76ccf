"""What a release has stored continues to that release's own result. The files here are never regenerated."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_diloco import DiLoCoCheckpoint, OuterLoop, Pipeline, ZeRO1, load_global_weights
from lightning_diloco.command.main import main
from lightning_diloco.store.reading import read_global_weights
from tests.ranks import join_process_group, launch, run, succeeded
from tests.replica.models import FAST, Tiny, check, parts_of, trainer_for
from tests.samples.model import STEPS, STREAMING, Targets, pattern
from tests.store.sites import both
from tests.store.test_dealing import halving_by_epoch, ranks_of
from tests.store.test_dealing import start as start_dealt
from tests.training import assert_identical, make_trainer, reference, weights_of

HERE = Path(__file__).parent
# Unlike element-wise arithmetic, they round by machine.
MATRIX_PRODUCTS = 1e-3


# The last sync that each sample had started, where the run makes more.
LAST_SYNC = {"int4": 8, "isotropic": 4, "spectral": 7, "bucket-isotropic": 8}


def assert_ends_as_it_did(weights, name, tolerance=1e-6):
    """Later syncs take the first replica's buffers, where the release that ended the run took the mean of two."""
    expected = load_file(HERE / f"{name}-final.safetensors")
    steps = range(LAST_SYNC.get(name, 12) + 1, STEPS + 1)
    if name == "int4":
        steps = steps[1:-1]  # the syncs in flight drop steps 9 and 13
    expected["running"] += sum(pattern((5,), 2 * step - 1) - pattern((5,), 2 * step) for step in steps) / 2
    torch.testing.assert_close(dict(weights), expected, rtol=0, atol=tolerance)


def resume_streaming():
    trainer = make_trainer(STREAMING, max_steps=STEPS, use_distributed_sampler=False)
    trainer.fit(model := Targets(), ckpt_path=HERE / "checkpoint-v1-int4/last.ckpt")
    return weights_of(model)


def test_a_checkpoint_with_int4_fragments_buffers_and_a_sync_in_flight():
    for outcome in succeeded(launch(resume_streaming, 2)):
        assert_ends_as_it_did(outcome.value, "int4")
        assert not [text for text in outcome.warnings if "could not carry" in text]


def resume_pipeline(strategy):
    trainer_for(strategy).fit(model := Tiny(), ckpt_path=HERE / "checkpoint-v1-pipeline/last.ckpt")
    return parts_of(model)


@pytest.mark.sharding
@pytest.mark.parametrize(
    "strategy",
    [
        {"pipeline": Pipeline(stages=2, microbatches=2), "zero1": ZeRO1(), "ranks_per_replica": 4},
        {"ranks_per_replica": 2},
    ],
    ids=["as saved", "under DDP"],
)
def test_a_checkpoint_of_a_pipeline_with_a_tie_and_zero1(strategy):
    """It is of step 4, one step into the second round."""
    stored = load_global_weights(HERE / "checkpoint-v1-pipeline/last.ckpt")
    torch.testing.assert_close(stored, dict(reference(Tiny(), 3, 2, 2, **FAST)), rtol=0, atol=1e-5)
    check(run(resume_pipeline, 2 * strategy["ranks_per_replica"], strategy), reference(Tiny(), 7, 2, 2, **FAST))


def continue_a_plain_loop():
    rank, model = join_process_group(), Targets()
    loop = OuterLoop(model, optimizer := model.configure_optimizers(), **STREAMING)
    saved = torch.load(HERE / f"state-v1-int4/rank-{rank}.pt", weights_only=True)
    loop.load_state_dict(saved["outer"])
    optimizer.load_state_dict(saved["inner"])
    assert loop.steps == 8
    while loop.steps < STEPS:
        optimizer.zero_grad()
        model.training_step(1 + rank + 2 * loop.steps).backward()
        optimizer.step()
        loop.step()
    loop.finish()
    return weights_of(model)


def test_an_outer_loops_state_with_int4_fragments_buffers_and_a_sync_in_flight():
    for weights in run(continue_a_plain_loop, 2):
        assert_ends_as_it_did(weights, "int4")


@pytest.mark.parametrize(("sample", "final"), [("bucket-v1-int4", "bucket"), ("bucket-v2-int4", "bucket-v2")])
def test_a_stopped_bucket_with_int4_fragments_buffers_and_manifests_after_its_snapshot(tmp_path, sample, final):
    folder = shutil.copytree(HERE / sample, tmp_path / "run")
    assert main(["inspect", str(folder / "store")]) == 0
    assert main(["export", str(folder / "store"), str(tmp_path / "out.safetensors")]) == 0
    saved = load_global_weights(folder / "checkpoints/replica-0/last.ckpt")
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), dict(saved), rtol=0, atol=0)
    options = {"callbacks": [DiLoCoCheckpoint(folder / "checkpoints")], "resume": "last", "max_steps": STEPS}
    strategy = STREAMING | {"overlap_steps": 0}
    first, _ = both(folder / "store", model=Targets, strategy=strategy, use_distributed_sampler=False, **options)
    assert first["steps"] == [13]
    assert_ends_as_it_did(first["weights"], final)


def resume_with(options, sample):
    trainer = make_trainer(options, max_steps=STEPS, use_distributed_sampler=False)
    trainer.fit(model := Targets(), ckpt_path=HERE / sample / "last.ckpt")
    return weights_of(model)


# The isotropic samples are from before that merge had a brake. The spectral ones are from inside the opening.
@pytest.mark.parametrize(
    ("rule", "options"), [("isotropic", {}), ("isotropic", {"merge": "isotropic"}), ("spectral", {})], ids=str
)
def test_a_checkpoint_continues_under_its_own_rule(rule, options):
    for outcome in succeeded(launch(resume_with, 2, {"sync_every": 4} | options, f"checkpoint-v1-{rule}")):
        assert_ends_as_it_did(outcome.value, rule, tolerance=MATRIX_PRODUCTS)
        assert not [text for text in outcome.warnings if "could not carry" in text]


def test_a_checkpoint_of_the_first_release_continues_under_the_mean_when_no_rule_is_set():
    for weights in run(resume_with, 2, STREAMING | {"momentum_warmup_steps": None}, "checkpoint-v1-int4"):
        assert_ends_as_it_did(weights, "int4")


@pytest.mark.parametrize(
    ("sample", "final", "options", "tolerance"),
    [
        ("bucket-v1-int4", "bucket", STREAMING | {"overlap_steps": 0, "momentum_warmup_steps": None}, 1e-6),
        ("bucket-v2-isotropic", "bucket-isotropic", {}, MATRIX_PRODUCTS),
        ("bucket-v2-isotropic", "bucket-isotropic", {"merge": "isotropic"}, MATRIX_PRODUCTS),
        ("bucket-v2-spectral", "bucket-spectral", {"compression": "int4"}, 1e-6),
    ],
)
def test_a_bucket_continues_under_its_own_rule(tmp_path, sample, final, options, tolerance):
    folder = shutil.copytree(HERE / sample, tmp_path / "run")
    saved = load_global_weights(folder / "checkpoints/replica-0/last.ckpt")
    assert_identical(dict(saved), read_global_weights(folder / "store"))
    resume = {"callbacks": [DiLoCoCheckpoint(folder / "checkpoints")], "resume": "last", "max_steps": STEPS}
    strategy = {"sync_every": 4} | options
    first, _ = both(folder / "store", model=Targets, strategy=strategy, use_distributed_sampler=False, **resume)
    assert_ends_as_it_did(first["weights"], final, tolerance)


def test_a_checkpoint_of_format_2_with_int4_fragments_and_a_sync_in_flight():
    for weights in run(resume_with, 2, STREAMING, "checkpoint-v2-int4"):
        torch.testing.assert_close(weights, load_file(HERE / "checkpoint-v2-final.safetensors"), rtol=0, atol=1e-6)


def test_a_stopped_bucket_of_format_3(tmp_path):
    folder = shutil.copytree(HERE / "bucket-v3-int4", tmp_path / "run")
    resume = {"callbacks": [DiLoCoCheckpoint(folder / "checkpoints")], "resume": "last", "max_steps": STEPS}
    strategy = STREAMING | {"overlap_steps": 0}
    first, _ = both(folder / "store", model=Targets, strategy=strategy, use_distributed_sampler=False, **resume)
    assert first["steps"] == [13]
    torch.testing.assert_close(first["weights"], load_file(HERE / "bucket-v3-final.safetensors"), rtol=0, atol=1e-6)


def test_a_bucket_of_format_3_whose_sites_were_killed_in_the_second_of_three_dealt_epochs(tmp_path):
    url = shutil.copytree(HERE / "bucket-v3-dealt", tmp_path / "run")
    options = {"schedule": halving_by_epoch, "max_epochs": 3, "store": {"grace_seconds": 2, "min_replicas": 2}}
    options["pace"] = 0.05  # so that a busy machine does not make one site the faster, which would be dealt more
    first, _ = ranks_of(*(start_dealt(url, replica, **options) for replica in (0, 1)))
    assert len(first["rates"]) == 48 and first["weights"].unique().tolist() == [(1 + 0.5 + 0.25) / 2]
