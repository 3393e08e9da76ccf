"""Sites of unlike layouts in one run, and what each rank of one holds and moves."""

import math
import random
import signal
from functools import partial

import pytest
import torch

from lightning_diloco import DiLoCoCheckpoint, Pipeline, StoreExchange, ZeRO1
from lightning_diloco.comm.parts import Shard
from lightning_diloco.storage.folder import Folder
from lightning_diloco.store.reading import describe_run, read_global_weights
from tests.checkpoint.runs import At, send_own_group
from tests.ranks import Job, succeeded
from tests.replica.models import FAST, Tiny, assemble, check, parts_of, trainer_for
from tests.training import assert_identical, reference

pytestmark = pytest.mark.sharding

# name: (ranks, the strategy's options, the model's)
LAYOUTS = {
    "one device": (1, {}, {}),
    "FSDP2": (2, {}, {"fsdp": "root"}),
    "ZeRO-1": (2, {"zero1": ZeRO1()}, {}),
    "tensor parallel": (2, {"tensor_parallel_size": 2}, {"tensor": "columns"}),
    "pipeline": (2, {"pipeline": Pipeline(stages=2, microbatches=2)}, {}),
}
# Slices of 256 values, which cut through the tensors and their shards.
SLICED = {"outer_bucket_mb": 0.001}
# Enough for four sites to stay within the first epoch, as `SameData` never reshuffles.
SIZE = 112


class SameData(Tiny):
    """A site's batch is the same however many data ranks share it, so one reference serves every layout."""

    def __init__(self, **options):
        super().__init__(size=SIZE, **options)

    def train_dataloader(self):
        loader, strategy = super().train_dataloader(), self._trainer and self.trainer.strategy
        if not strategy:
            return loader
        sampler = torch.utils.data.DistributedSampler(loader.dataset, strategy.num_replicas, strategy.replica)
        data, rank = strategy.groups.data.size, strategy.groups.data.rank
        return torch.utils.data.DataLoader(loader.dataset, 4 // data, sampler=list(sampler)[rank::data])


class Riding(SameData):
    """Has a frozen parameter that differs by seed, one that changes, and a buffer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.blocks[0].up.requires_grad_(False)
        self.blocks[1].down.requires_grad_(False)
        self.blocks[1].register_buffer("seen", torch.zeros(2))

    def on_train_batch_start(self, *_):
        block, size = self.blocks[1], 0.01 * (1 + self.trainer.strategy.replica)
        if not block.down.weight.is_meta:
            block.down.weight.data.add_(size)
            block.seen += size


def site(url, replica, replicas, layout, scenarios):
    _, strategy, model_options = LAYOUTS[layout]
    results, written, write = {}, [], Folder.write
    Folder.write = lambda folder, name, *chunks: (written.append(name), write(folder, name, *chunks))
    for name, (model, options) in scenarios.items():
        exchange = StoreExchange(f"{url}/{name}", replica=replica, replicas=replicas, grace_seconds=600)
        trainer = trainer_for(strategy | SLICED | options | {"exchange": exchange}, use_distributed_sampler=False)
        trainer.fit(module := model(seed=replica, **model_options))
        held = sum(len(segment.weights) for segment in trainer.strategy.loop.weights.segments)
        results[name] = parts_of(module), held, sum(n.startswith("syncs") and n.endswith("slice") for n in written)
        written.clear()
    return results


def run_sites(url, layouts, scenarios):
    """By scenario and site, each rank's result."""
    jobs = [Job(site, LAYOUTS[name][0], url, n, len(layouts), name, scenarios) for n, name in enumerate(layouts)]
    sites = [[outcome.value for outcome in succeeded(job.wait(280))] for job in jobs]
    return {name: [[rank[name] for rank in ranks] for ranks in sites] for name in scenarios}


@pytest.mark.system
def test_four_layouts_match_the_reference_with_the_same_bits(tmp_path):
    adam = {"outer_optimizer": partial(torch.optim.Adam, lr=0.02, eps=0.01), "momentum_warmup_steps": 1000}
    exact = {"plain": {}, "isotropic": {"merge": "isotropic"}, "adam": adam}
    scenarios = {name: (SameData, options) for name, options in exact.items()}
    scenarios |= {
        "int4": (SameData, {"compression": "int4", "fragments": 2, "overlap_steps": 1}),
        "riding": (Riding, {}),
    }
    found = run_sites(tmp_path, ["one device", "FSDP2", "pipeline", "tensor parallel"], scenarios)

    weights = {name: assemble([rank[0] for site in sites for rank in site]) for name, sites in found.items()}
    for name, options in exact.items():
        torch.testing.assert_close(weights[name], reference(Tiny(size=SIZE), 7, 4, **FAST | options), rtol=0, atol=1e-4)
    lossless = reference(Tiny(size=SIZE), 7, 4, **FAST, fragments=2, overlap_steps=1)
    torch.testing.assert_close(weights["int4"], lossless, rtol=0, atol=0.02)
    # The buffer has the first site's seven steps of 0.01, and the frozen parameter their mean of 0.025.
    torch.testing.assert_close(weights["riding"]["blocks.1.seen"], torch.full((2,), 0.07))
    torch.testing.assert_close(weights["riding"]["blocks.1.down.weight"], Tiny().blocks[1].down.weight + 0.175)
    assert torch.equal(weights["riding"]["blocks.0.up.weight"], Tiny().blocks[0].up.weight)
    for name in scenarios:
        assert [replica["share"] for replica in describe_run(tmp_path / name)["replicas"]] == [0.25] * 4, name
        if name != "adam":
            assert_identical(weights[name], read_global_weights(tmp_path / name))

    ((_, values, uploads),), *others = found["plain"]
    for ranks in others:
        assert [sum(rank[1] for rank in ranks), sum(rank[2] for rank in ranks)] == [values, uploads]
        assert all(rank[1] < 0.6 * values and rank[2] < uploads for rank in ranks)


def interrupted(url, layout, stop_at=None):
    _, strategy, model_options = LAYOUTS[layout]
    exchange = StoreExchange(url / "run", replica=0, replicas=1, snapshot_every_n_rounds=1)
    callbacks = [DiLoCoCheckpoint(url), *[At(stop_at, partial(send_own_group, signal.SIGTERM))] * bool(stop_at)]
    trainer = trainer_for(
        strategy | SLICED | {"exchange": exchange}, callbacks=callbacks, use_distributed_sampler=False
    )
    trainer.fit(model := SameData(**model_options), ckpt_path="last")
    return parts_of(model)


def test_a_site_comes_back_under_another_layout(tmp_path):
    assert [outcome.exit_code for outcome in Job(interrupted, 2, tmp_path, "tensor parallel", 4).wait()] == [143] * 2
    outcomes = succeeded(Job(interrupted, 2, tmp_path, "pipeline").wait())
    check([outcome.value for outcome in outcomes], reference(Tiny(size=SIZE), 7, 1, **FAST))


def test_a_range_of_a_shard_is_found_in_the_whole_parameter():
    dice = random.Random(0)
    for _ in range(200):
        whole = [dice.randint(1, 5) for _ in range(dice.randint(1, 3))]
        offset = [dice.randrange(size) for size in whole]
        shape = [dice.randint(1, size - start) for size, start in zip(whole, offset, strict=True)]
        region = tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
        numbered = torch.arange(math.prod(whole))
        shard, extent = numbered.view(whole)[region].flatten(), Shard(tuple(offset), tuple(shape))
        assert torch.equal(numbered[extent.positions(0, len(shard), whole, 0)], shard)
        assert all(extent.count_before(at, whole) == (shard < at).sum() for at in range(len(numbered) + 1))
