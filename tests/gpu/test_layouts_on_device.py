"""Every layout trains, saves and resumes on the device: in two replicas, or in one if that has four ranks."""

from functools import partial

import pytest
import torch

from lightning_diloco import DiLoCoCheckpoint, Pipeline, ZeRO1, load_global_weights
from tests.gpu.runs import SPECTRAL, STEPS, STREAMING, TinyForGloo, assert_moved_like, fit
from tests.replica.models import FAST, Tiny, assemble, check, run_each
from tests.rigs.device import ON_CUDA
from tests.training import assert_identical, reference

pytestmark = pytest.mark.system

DATA, FOUR, TENSOR = {"ranks_per_replica": 2}, {"ranks_per_replica": 4}, {"tensor_parallel_size": 2}
PIPELINE, ZERO = {"pipeline": Pipeline(stages=2, microbatches=2)}, {"zero1": ZeRO1()}
SQUEEZED = STREAMING | {"compression": "int8", "offload": True}

# name: (ranks in a replica, data ranks, the strategy's options, the model's)
LAYOUTS = {
    "one rank": (1, 1, {}, {}),
    "ddp": (2, 2, DATA, {}),
    "zero1": (2, 2, DATA | ZERO, {}),
    "tensor": (2, 1, TENSOR, {"tensor": "rows"}),
    "fsdp": (2, 2, DATA, {"fsdp": "root"}),
    "pipeline": (2, 1, PIPELINE, {}),
    "pipeline and zero1": (4, 2, PIPELINE | FOUR | ZERO, {}),
    "pipeline and tensor": (4, 1, PIPELINE | TENSOR, {"tensor": "rows"}),
    "tensor and fsdp": (4, 2, TENSOR | FOUR, {"tensor": "rows", "fsdp": "blocks"}),
}


def cases(most_ranks):
    return [
        pytest.param(name, marks=[pytest.mark.sharding] * ("pipeline" in name or "fsdp" in name))
        for name, layout in LAYOUTS.items()
        if layout[0] <= most_ranks
    ]


def fit_and_save(build, strategy, folder, **options):
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=4, save_top_k=-1, filename="{step}")
    return fit(build, strategy, callbacks=[saver], **options)


def train_save_and_resume(name, model_class, folder, backend, nodes):
    size, data_ranks, strategy, model_options = LAYOUTS[name]
    build, strategy = partial(model_class, **model_options), strategy | {"process_group_backend": backend}
    scenarios = {
        "plain": partial(fit, build, strategy, nodes=nodes),
        "bf16": partial(fit, build, strategy, nodes=nodes, precision="bf16-mixed"),
        "saved": partial(fit_and_save, build, strategy | SQUEEZED, folder, nodes=nodes),
        # An exchange is in flight at this step.
        "resumed": partial(fit, build, strategy | SQUEEZED, folder / "step=4.ckpt", nodes=nodes),
        "spectral": partial(fit_and_save, build, strategy | SPECTRAL, folder / "spectral", nodes=nodes),
        "spectral, resumed": partial(fit, build, strategy | SPECTRAL, folder / "spectral/step=4.ckpt", nodes=nodes),
    }
    replicas = min(2, 4 // size)
    results = run_each(replicas * size, scenarios, nodes=nodes)

    expected = partial(reference, Tiny(), STEPS, replicas, data_ranks, clip=0.5, **FAST)
    check(results["plain"], expected(), tolerance=1e-4)
    assert_moved_like(assemble(results["bf16"]), expected(), Tiny(), share=0.15)
    assert_moved_like(weights := assemble(results["saved"]), expected(**STREAMING), Tiny(), share=0.03)
    assert_identical(weights, assemble(results["resumed"]), dict(load_global_weights(folder / f"step={STEPS}.ckpt")))
    assert_moved_like(weights := assemble(results["spectral"]), expected(**SPECTRAL), Tiny(), share=0.01)
    assert_identical(weights, assemble(results["spectral, resumed"]))


@pytest.mark.parametrize("name", cases(most_ranks=4))
def test_over_gloo(name, tmp_path):
    train_save_and_resume(name, TinyForGloo, tmp_path, "gloo", nodes=1)


@pytest.mark.skipif(ON_CUDA and torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank of a replica")
@pytest.mark.parametrize("name", cases(most_ranks=2)[1:])
def test_two_nodes_with_nccl_inside_and_gloo_between(name, tmp_path):
    train_save_and_resume(name, Tiny, tmp_path, None, nodes=2)
