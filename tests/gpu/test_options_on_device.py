"""Precisions, the outer step's options, buffers, the store and `OuterLoop` on the device."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from lightning_diloco import DiLoCoCheckpoint, OuterLoop, StoreExchange
from tests.comm.test_collectives import every_collective
from tests.gpu.runs import SPECTRAL, STEPS, STREAMING, assert_moved_like, fit
from tests.ranks import Job, join_process_group, run, succeeded
from tests.replica.models import FAST, assemble, check, run_each
from tests.rigs.device import DEVICE, ON_CUDA, devices_of
from tests.training import Regressor, assert_identical, reference, shard_batches, weights_of

pytestmark = pytest.mark.system
two_gpus = pytest.mark.skipif(ON_CUDA and torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")

WithBuffers = partial(Regressor, batchnorm=True)
# name: (options that the reference has too, others, how far from the reference as a share of its movement)
OUTER = {
    "plain": ({}, {}, 0.002),
    "offload": ({}, {"offload": True}, 0.002),
    "small buckets": ({}, {"outer_bucket_mb": 0.0002}, 0.002),
    "overlap": (STREAMING, {}, 0.002),
    "overlap and offload": (STREAMING, {"offload": True}, 0.002),
    "outer Adam": (
        {"outer_optimizer": partial(torch.optim.Adam, lr=0.01, eps=1e-2)},
        {"momentum_warmup_steps": None},
        0.002,
    ),
    "bf16": ({"compression": "bf16"}, {}, 0.01),
    "int8": ({"compression": "int8"}, {}, 0.02),
    "int4, overlap and offload": (STREAMING | {"compression": "int4"}, {"offload": True}, 0.15),
    "spectral": (SPECTRAL, {}, 0.01),
    "spectral, int4, overlap and offload": (SPECTRAL | STREAMING | {"compression": "int4"}, {"offload": True}, 0.15),
    "isotropic": ({"merge": "isotropic"}, {}, 0.01),
}
PRECISIONS = {"64-true": 0.002, "16-mixed": 0.03, "bf16-mixed": 0.15, "bf16-true": 0.3}


def expected(build=WithBuffers, **options):
    return reference(build(), STEPS, clip=0.5, **FAST | options)


def fit_in(precision):
    if precision != "16-mixed":
        return fit(WithBuffers, {}, precision=precision)
    # By name, a CPU would get bf16. The scale is low enough that no step is skipped.
    return fit(WithBuffers, {}, plugins=[MixedPrecision(precision, DEVICE, torch.amp.GradScaler(DEVICE, 256.0))])


def resume_with_dropout(folder):
    build, strategy = partial(WithBuffers, dropout=0.3), STREAMING | {"compression": "int4"}
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=4, save_top_k=-1, filename="{step}")
    return fit(build, strategy, callbacks=[saver]), fit(build, strategy, folder / "step=4.ckpt")


def fit_twice():
    model = Regressor()
    optimizers = model.configure_optimizers()
    model.configure_optimizers = lambda: optimizers
    first = fit(lambda: model, {})
    return first, fit(lambda: model, {}), optimizers["optimizer"].state[model.head.weight]["step"].item()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios = {name: partial(fit, WithBuffers, shared | own) for name, (shared, own, _) in OUTER.items()}
    scenarios |= {precision: partial(fit_in, precision) for precision in PRECISIONS}
    resume = partial(resume_with_dropout, tmp_path_factory.mktemp("resume"))
    return run_each(2, scenarios | {"resume": resume, "twice": fit_twice})


@pytest.mark.parametrize("name", OUTER)
def test_an_option_of_the_outer_step(name, results):
    options, _, share = OUTER[name]
    assert_moved_like(assemble(results[name]), expected(**options), WithBuffers(), share)


def test_buffers_are_merged(results):
    check(results["plain"], expected(), tolerance=1e-4)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_precision(precision, results):
    assert_moved_like(assemble(results[precision]), expected(), WithBuffers(), PRECISIONS[precision])


def test_a_compressed_run_with_dropout_resumes_exactly(results):
    assert_identical(*map(assemble, zip(*results["resume"], strict=True)))


def test_a_second_fit_goes_on_with_the_same_optimizer(results):
    first, second, steps = zip(*results["twice"], strict=True)
    assert steps == (2 * STEPS, 2 * STEPS)
    assert not torch.equal(assemble(first)["head.weight"], assemble(second)["head.weight"])


def test_a_comm_hook_stays_in_the_replica():
    """Lightning registers it on CUDA only."""
    strategy = {"ranks_per_replica": 2, "ddp_comm_hook": fp16_compress_hook}
    weights = assemble(run(fit, 4, Regressor, strategy))
    assert_moved_like(weights, expected(Regressor, data_ranks=2), Regressor(), share=0.01)


def with_sync_batchnorm():
    model = WithBuffers()
    # It has no CPU kernel.
    return nn.SyncBatchNorm.convert_sync_batchnorm(model) if ON_CUDA else model


def test_a_sync_batchnorm_stays_in_the_replica():
    check(run(fit, 2, with_sync_batchnorm, {}), expected(), tolerance=1e-4)


def site(url, replica, options):
    return fit(WithBuffers, options | {"exchange": StoreExchange(url, replica=replica, replicas=2, grace_seconds=100)})


@pytest.mark.parametrize(
    ("options", "offload"),
    [({}, False), (STREAMING | {"compression": "int8"}, True), (SPECTRAL | {"compression": "int8"}, False)],
)
def test_two_sites(options, offload, tmp_path):
    jobs = [Job(site, 1, str(tmp_path / "run"), replica, options | {"offload": offload}) for replica in range(2)]
    weights = assemble([outcome.value for outcomes in [job.wait() for job in jobs] for outcome in succeeded(outcomes)])
    assert_moved_like(weights, expected(by_site=True, **options), WithBuffers(), share=0.02 if options else 0.002)


def plain_loop():
    rank = join_process_group()
    (device,) = devices_of([rank])
    model = WithBuffers().to(device)
    inner = model.configure_optimizers()
    outer = OuterLoop(model, inner["optimizer"], **FAST, **STREAMING)
    for _, batch in zip(range(STEPS), shard_batches(model, rank, 2), strict=False):
        model.zero_grad()
        model.loss([part.to(device) for part in batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        inner["optimizer"].step()
        inner["lr_scheduler"]["scheduler"].step()
        outer.step()
    outer.finish()
    return weights_of(model)


def test_outer_loop():
    assert_identical(*(weights := run(plain_loop, 2)))
    assert_moved_like(weights[0], expected(**STREAMING), WithBuffers(), share=0.002)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=two_gpus)])
def test_collectives(backend):
    assert run(every_collective, 2, 0.001, DEVICE, backend) == [[0, 10], [1, 11]]


@two_gpus
def test_nccl_between_replicas():
    strategy = {"outer_backend": "nccl" if ON_CUDA else "gloo", "process_group_backend": "cpu:gloo,cuda:nccl"}
    check(run(fit, 2, WithBuffers, strategy), expected(), tolerance=1e-4)
