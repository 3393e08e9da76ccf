"""ZeRO-1 against the same optimizer, unsharded."""

import copy
from functools import cache, partial

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim

from lightning_diloco.comm import Context
from lightning_diloco.replica.zero1 import ShardedStep, ZeRO1, check_element_wise
from tests.ranks import join_process_group, own_rank, run
from tests.replica.models import FAST, Tiny, check, parts_of, run_each, trainer_for
from tests.training import OneWeight, assert_identical, reference

RANKS = 3
# Of any dtype: sizes that 3 doesn't divide, a scalar, an empty tensor, and one above every small cap.
SHAPES = [(7, 5), (), (0,), (2,), (40, 31), (2, 3, 2, 2), *[(4,)] * 6]
ADAM = partial(optim.AdamW, lr=0.1, eps=1e-3)
CASES = {
    "default caps": (SHAPES, [torch.float32], ADAM, ZeRO1()),
    "caps of 0": (SHAPES, [torch.float32], ADAM, ZeRO1(reduce_scatter_bucket_mb=0, all_gather_bucket_mb=0)),
    "small caps": (SHAPES, [torch.float32], ADAM, ZeRO1(reduce_scatter_bucket_mb=2e-4, all_gather_bucket_mb=5e-5)),
    "more ranks than values": ([(2,)], [torch.float32], ADAM, ZeRO1()),
    "fp64": (SHAPES, [torch.float64], ADAM, ZeRO1()),
    "mixed dtypes": (SHAPES, [torch.float32, torch.bfloat16, torch.float64], partial(optim.SGD, lr=0.5), ZeRO1()),
    "momentum": (SHAPES, [torch.float32], partial(optim.SGD, lr=0.1, momentum=0.9, foreach=True), ZeRO1()),
    "fused": (SHAPES[3:5], [torch.float32], partial(ADAM, fused=True), ZeRO1()),
    "adagrad": (SHAPES, [torch.float32], partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.5), ZeRO1()),
}


def noise(like, *seeds):
    """Multiples of 3/8, whose mean over three ranks is exact even in bf16."""
    generator = torch.Generator().manual_seed(hash(seeds))
    return torch.empty_like(like).copy_(torch.randint(-8, 8, like.shape, generator=generator) * 3 / 8)


def optimize(shapes, dtypes, build, options=None, context=None):
    """Six steps. Between them the weights are overwritten, a group is added, and the optimizer is saved and loaded."""
    weights = [torch.empty(shape, dtype=dtypes[index % len(dtypes)]) for index, shape in enumerate([*shapes, (5,)])]
    weights = [w.to(memory_format=torch.channels_last) if w.dim() == 4 else w for w in weights]
    *weights, late = parameters = [nn.Parameter(noise(weight, index)) for index, weight in enumerate(weights)]

    def new_optimizer(groups):
        optimizer = build(groups)
        if context:
            ShardedStep(optimizer, options, context)
        return optimizer

    groups = [{"params": weights[::2]}, {"params": weights[1::2], "weight_decay": 0.25}]
    optimizer = new_optimizer(groups)
    for step in range(6):
        for index, parameter in enumerate(parameters):
            # One tensor a step is used by rank 1 alone, and another by nobody.
            users = {step: [1], step + 1: []}.get(index, range(RANKS))
            gradients = {rank: noise(parameter, index, step, rank) for rank in users}
            mean = sum(gradients.values()) / RANKS if users else None
            parameter.grad = gradients.get(context.rank) if context else mean
        optimizer.step()
        if step == 1:
            weights[0].data = weights[0].data / 2
        if step == 2 and not isinstance(optimizer, optim.Adagrad):
            optimizer.add_param_group({"params": [late]})
        if step == 3:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), new_optimizer(groups)
            if len(saved["param_groups"]) == 3:
                optimizer.add_param_group({"params": [late]})
            optimizer.load_state_dict(saved)
    listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    ranges = [optimizer.owned_range(parameter) for parameter in listed] if context else None
    return [parameter.detach() for parameter in parameters], optimizer.state_dict()["state"], ranges


def count_messages(context, options):
    calls, send_receive = [], context.send_receive
    context.send_receive = lambda *args: calls.append(1) or send_receive(*args)
    parameters = [nn.Parameter(torch.ones(256)) for _ in range(12)]
    optimizer = optim.SGD(parameters)
    ShardedStep(optimizer, options, context)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    del context.send_receive
    return len(calls)


def optimize_all():
    join_process_group()
    context, kilobyte = Context(), 2**-10
    caps = [
        ZeRO1(reduce_scatter_bucket_mb=a * kilobyte, all_gather_bucket_mb=b * kilobyte) for a, b in [(4, 6), (0, 12)]
    ]
    counts = [count_messages(context, options) for options in caps]
    return {name: optimize(*case, context) for name, case in CASES.items()} | {"messages": counts}


@cache
def sharded():
    return run(optimize_all, RANKS)


@pytest.mark.parametrize("name", CASES)
def test_weights_and_state_match_the_plain_optimizer(name):
    expected_weights, expected_state, _ = optimize(*CASES[name])
    weights, states, ranges = zip(*(results[name] for results in sharded()), strict=True)
    assert_identical(*weights)
    torch.testing.assert_close(weights[0], expected_weights, rtol=0, atol=1e-12 if name == "fp64" else 1e-6)
    for state, its_ranges in zip(states, ranges, strict=True):
        assert state.keys() == {index for index in expected_state if its_ranges[index][1] > its_ranges[index][0]}
        for index, values in state.items():
            own = slice(*its_ranges[index])
            shares = {key: v if key == "step" else v.reshape(-1)[own] for key, v in expected_state[index].items()}
            torch.testing.assert_close(values, shares)


def test_each_rank_holds_a_third_of_the_state():
    sizes = [sum(values["exp_avg"].numel() for values in results["default caps"][1].values()) for results in sharded()]
    assert sum(sizes) == sum(torch.Size(shape).numel() for shape in SHAPES) + 5
    assert max(sizes) < 1.03 * sum(sizes) / RANKS


def test_each_direction_has_its_own_cap_which_the_group_size_does_not_divide():
    # Twelve tensors of 1 KB.
    assert sharded()[0]["messages"] == [3 + 2, 12 + 1]


class Lamb(optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad * parameter.norm() / parameter.grad.norm()


class Lion(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad.sign()


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "LBFGS", "SparseAdam", "Lamb"])
def test_optimizers_that_need_whole_tensors_are_refused_by_name(name):
    kind = Lamb if name == "Lamb" else getattr(optim, name, None) or pytest.skip("not in this version of torch")
    optimizer = kind([nn.Parameter(torch.ones(2, 2))], lr=0.1)
    optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    with pytest.raises(ValueError, match=f"element-wise.*`{name}`"):
        check_element_wise(optimizer)


def test_an_unknown_element_wise_optimizer_is_accepted_and_left_untouched():
    weight = nn.Parameter(torch.ones(2, 2))
    optimizer = Lion([weight], lr=0.5)
    check_element_wise(optimizer)
    assert optimizer.param_groups == [{"params": [weight], "lr": 0.5}]


ZERO = {"zero1": ZeRO1(), "ranks_per_replica": 2}


class Overflows(OneWeight):
    def slope(self):
        return float("inf") if (own_rank(), self.global_step) == (1, 0) else 1.0 + 2 * own_rank()


def fit_with_scaler():
    model, scaler = Overflows(), torch.amp.GradScaler("cpu", init_scale=4.0)
    outer = {"outer_lr": 1, "outer_momentum": 0}
    trainer_for(ZERO | outer, max_steps=3, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]).fit(model)
    return model.weight.item(), scaler.get_scale()


def clip_by_value():
    model, outer = OneWeight(), {"outer_lr": 1, "outer_momentum": 0}
    model.slope = lambda: 1.0 + 2 * own_rank()
    trainer_for(ZERO | outer, max_steps=1, gradient_clip_val=1.5, gradient_clip_algorithm="value").fit(model)
    return model.weight.item()


class TwoOptimizers(Tiny):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            optimizer.step()
            scheduler.step()

    def configure_optimizers(self):
        groups = super().configure_optimizers()["optimizer"].param_groups
        optimizers = [self.build_optimizer([group]) for group in groups]
        return optimizers, [optim.lr_scheduler.ExponentialLR(optimizer, 0.95) for optimizer in optimizers]


def fit_manually():
    model, monitor = TwoOptimizers(), LearningRateMonitor("step")
    trainer_for(ZERO, max_steps=14, callbacks=[monitor], logger=CSVLogger("logs"), log_every_n_steps=1).fit(model)
    return parts_of(model), monitor.lrs


@cache
def in_a_trainer():
    return run_each(2, {"scaler": fit_with_scaler, "value": clip_by_value, "manual": fit_manually})


def test_an_overflow_on_one_rank_skips_the_step_on_both():
    # Two of three steps are taken, each with a mean gradient of 2.
    assert in_a_trainer()["scaler"] == [(pytest.approx(0.6), 2.0)] * 2


def test_clipping_by_value_acts_on_the_mean_gradient():
    assert in_a_trainer()["value"] == [pytest.approx(1 - 0.1 * 1.5)] * 2


def test_manual_optimization_with_two_optimizers_and_their_schedulers():
    parts, rates = zip(*in_a_trainer()["manual"], strict=True)
    check(parts, reference(Tiny(), 7, replicas=1, data_ranks=2, **FAST))
    assert rates[0].keys() == {"lr-AdamW", "lr-AdamW-1"}
    assert rates[0]["lr-AdamW-1"] == pytest.approx([0.01 * 0.95**step for step in range(7)])
