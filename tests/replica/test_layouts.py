"""With two replicas, every layout trains like the unsplit model in one process."""

from functools import cache, partial

import pytest
import torch

from lightning_diloco.replica.pipeline.runner import Pipeline
from lightning_diloco.replica.zero1 import ZeRO1
from tests.replica.models import FAST, Tiny, check, fit, parts_of, run_each, tokens, trainer_for
from tests.training import reference

pytestmark = pytest.mark.sharding

TENSOR, DATA, FOUR = {"tensor_parallel_size": 2}, {"ranks_per_replica": 2}, {"ranks_per_replica": 4}
PIPELINE, ZERO = {"pipeline": Pipeline(stages=2, microbatches=2)}, {"zero1": ZeRO1()}
STREAMING = {"fragments": 2, "overlap_steps": 1}

# name: (ranks in a replica, data ranks, the strategy's options, the model's)
LAYOUTS = {
    "ddp": (2, 2, DATA, {}),
    "zero1": (2, 2, DATA | ZERO, {}),
    "tensor by rows": (2, 1, TENSOR, {"tensor": "rows"}),
    "tensor by columns": (2, 1, TENSOR, {"tensor": "columns"}),
    "fsdp of the root": (2, 2, DATA, {"fsdp": "root"}),
    "fsdp beside plain parameters": (2, 2, DATA, {"fsdp": "blocks"}),
    "1f1b": (2, 1, PIPELINE, {}),
    "gpipe": (2, 1, {"pipeline": Pipeline(stages=2, microbatches=3, schedule="gpipe")}, {}),
    "pipeline and data": (4, 2, PIPELINE | FOUR, {}),
    "pipeline and zero1": (4, 2, PIPELINE | FOUR | ZERO, {}),
    "pipeline and tensor": (4, 1, PIPELINE | TENSOR, {"tensor": "rows"}),
    "pipeline and fsdp": (4, 2, PIPELINE | FOUR, {"fsdp": "parts"}),
    "tensor and data": (4, 2, TENSOR | FOUR, {"tensor": "columns"}),
    "tensor and zero1": (4, 2, TENSOR | FOUR | ZERO, {"tensor": "rows"}),
    "tensor and fsdp": (4, 2, TENSOR | FOUR, {"tensor": "rows", "fsdp": "blocks"}),
}
EACH_KIND = {name: LAYOUTS[name] for name in ("zero1", "tensor by rows", "fsdp of the root", "1f1b")}


def train_and_validate(size, strategy, model_options):
    model = Tiny(**model_options)
    accumulate = 4 // size
    validation = {"limit_val_batches": 1.0, "num_sanity_val_steps": 1, "val_check_interval": 7 * accumulate}
    trainer = trainer_for(
        strategy, gradient_clip_val=0.5, accumulate_grad_batches=accumulate, check_val_every_n_epoch=None, **validation
    )
    trainer.fit(model)
    return parts_of(model), {key: value.item() for key, value in trainer.callback_metrics.items()}


@cache
def runs(size):
    chosen = {name: layout[2:] for name, layout in LAYOUTS.items() if layout[0] == size}
    return run_each(2 * size, {name: partial(train_and_validate, size, *options) for name, options in chosen.items()})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.system if its[0] > 2 else ()) for name, its in LAYOUTS.items()]
)
def test_a_layout_trains_validates_and_sends_like_the_unsplit_model(name):
    size, data_ranks = LAYOUTS[name][:2]
    parts, metrics = zip(*runs(size)[name], strict=True)
    model = Tiny()
    weights = check(parts, reference(model, 7, data_ranks=data_ranks, accumulate=4 // size, clip=0.5, **FAST))
    assert torch.equal(weights["head.weight"], weights["embed.weight"])
    model.load_state_dict(weights)
    for each in metrics:
        assert each["val_loss"] == pytest.approx(model.loss(tokens(24).tensors).item(), abs=1e-5)
    # Of two replicas each sends one model a round, the tied weight once. An odd share is padded by one value.
    model_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    assert model_bytes <= metrics[0]["diloco/bytes_sent"] <= model_bytes + 4 * 3 * size


def fit_new(model_class, strategy, model_options, **options):
    return fit(model_class(**model_options), strategy, gradient_clip_val=0.5, **options)


@pytest.mark.system
def test_a_pipeline_with_tensor_parallelism_and_zero1():
    strategy = PIPELINE | TENSOR | ZERO | {"ranks_per_replica": 8}
    parts = run_each(8, {"all": partial(fit_new, Tiny, strategy, {"tensor": "rows"}, max_steps=4)})["all"]
    weights = check(parts, reference(Tiny(), 4, replicas=1, data_ranks=2, clip=0.5, **FAST))
    assert torch.equal(weights["head.weight"], weights["embed.weight"])


class Thawing(Tiny):
    """Has an unused parameter. The first stage starts frozen, tied weight and all, and a later weight freezes."""

    def __init__(self, **options):
        super().__init__(**options)
        self.unused = torch.nn.Parameter(torch.ones(1))
        self.change_what_trains(0)

    def change_what_trains(self, step):
        self.embed.requires_grad_(step >= 3)
        self.blocks[0].requires_grad_(step >= 2)
        self.blocks[1].up.weight.requires_grad_(step < 5)

    def on_train_batch_start(self, batch, batch_idx):
        self.change_what_trains(self.global_step + 1)


def run_each_kind(model_class, outer):
    return run_each(4, {n: partial(fit_new, model_class, v[2] | outer, v[3]) for n, v in EACH_KIND.items()}).items()


@pytest.mark.system
def test_frozen_thawed_and_unused_parameters_with_streaming_and_offload():
    for name, parts in run_each_kind(Thawing, STREAMING | {"offload": True}):
        options = {"data_ranks": LAYOUTS[name][1], "clip": 0.5, "before_step": Thawing.change_what_trains}
        check(parts, reference(Thawing(), 7, **options, **FAST, **STREAMING))


@pytest.mark.system
def test_compression_keeps_replicas_and_ties_bit_equal():
    for name, parts in run_each_kind(Tiny, STREAMING | {"compression": "int8"}):
        exact = reference(Tiny(), 7, data_ranks=LAYOUTS[name][1], clip=0.5, **FAST, **STREAMING)
        weights = check(parts, exact, tolerance=2e-3)
        assert torch.equal(weights["head.weight"], weights["embed.weight"])
