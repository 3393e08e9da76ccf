"""The same results on GPUs. Two ranks can share one over Gloo, and NCCL needs one each."""

import pytest
import torch

from lightning_diloco import DiLoCoCheckpoint, DiLoCoStrategy
from tests.ranks import run
from tests.training import Regressor, assert_identical, make_trainer, reference, weights_of

FAST = {"sync_every": 3, "momentum_warmup_steps": 6}
STREAMING = {"fragments": 2, "overlap_steps": 2}


def fit(options, share_gpu=True, ckpt_path=None, dropout=0.0, **trainer_options):
    devices = [torch.device("cuda", 0 if share_gpu else index) for index in range(2)]
    backend = "gloo" if share_gpu else "nccl"
    strategy = DiLoCoStrategy(**FAST | options, parallel_devices=devices, process_group_backend=backend)
    trainer = make_trainer(strategy, accelerator="cuda", devices="auto", max_steps=11, **trainer_options)
    trainer.fit(model := Regressor(dropout=dropout), ckpt_path=ckpt_path)
    return weights_of(model)


@pytest.mark.gpu(1)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("options", [{}, STREAMING])
def test_over_gloo(options, offload):
    results = run(fit, 2, options | {"offload": offload})
    assert_identical(*results)
    torch.testing.assert_close(results[0], reference(Regressor(), 11, **FAST | options), rtol=0, atol=1e-4)


@pytest.mark.gpu(2)
@pytest.mark.parametrize(
    ("options", "layout"), [({"outer_backend": "nccl"}, (2, 1)), ({"ranks_per_replica": 2}, (1, 2))]
)
def test_over_nccl(options, layout):
    results = run(fit, 2, options, share_gpu=False)
    assert_identical(*results)
    torch.testing.assert_close(results[0], reference(Regressor(), 11, *layout, **FAST), rtol=0, atol=1e-4)


def resume(folder):
    options = STREAMING | {"compression": "int4"}
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=4, save_top_k=-1, filename="{step}")
    return fit(options, dropout=0.3, callbacks=[saver]), fit(options, dropout=0.3, ckpt_path=folder / "step=4.ckpt")


@pytest.mark.gpu(1)
def test_a_compressed_run_resumes_exactly(tmp_path):
    assert_identical(*(weights for pair in run(resume, 2, tmp_path) for weights in pair))
