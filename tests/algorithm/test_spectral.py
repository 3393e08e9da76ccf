"""The default rule in one job, against hand-worked numbers and the reference in one process."""

from functools import partial
from itertools import islice

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Timer
from torch import nn

from lightning_diloco import DiLoCoCheckpoint, DiLoCoStrategy, OuterLoop, Pipeline, ZeRO1, load_global_weights
from lightning_diloco.algorithm import brake, rule
from lightning_diloco.algorithm.schedule import Schedule
from lightning_diloco.fabric import DiLoCoFabricStrategy
from tests.algorithm.test_isotropic import awkward_means
from tests.checkpoint.runs import At
from tests.checkpoint.test_exact_resume import check as check_resumes
from tests.ranks import join_process_group, launch, own_rank, run, succeeded
from tests.reference_rule import ReferenceRule
from tests.replica.models import Tiny, check, fit, run_each
from tests.training import OneWeight, Regressor, assert_identical, make_trainer, reference, shard_batches, weights_of

# The helpers' own warm-up would ask for the paper's rule.
DEFAULT_RULE = {"sync_every": 3, "momentum_warmup_steps": None}
STREAMING = {"fragments": 2, "overlap_steps": 1}
# The steps reach past the opening.
BLOCK_VALUES, STEPS = 20, 17


def test_the_opening_cuts_four_rounds_and_moves_all_fragments_at_once():
    schedule = Schedule(30, fragments=2, overlap_steps=3, opening=(8, 4, 2, 2))
    slots = [slot for step in range(1, 151) for slot in schedule.due(schedule.syncs_by(step - 1), step)]
    opening = [4, 8, 12, 15, 19, 23, 27, 30, 38, 45, 53, 60, 75, 90, 105, 120]
    expected = [(step, fragment, step) for step in opening for fragment in (0, 1)] + [(135, 0, 138), (150, 1, 153)]
    assert [(slot.step, slot.fragment, slot.apply_at) for slot in slots] == expected
    assert [schedule.step_of(slot.number) for slot in slots] == [slot.step for slot in slots]
    assert Schedule(3, opening=(8, 4, 2, 2)).opening_steps == [1, 2, 3, 4, 5, 6, 8, 9, 11, 12]


def fit_one_weight(sync_every, steps):
    model = OneWeight()
    make_trainer({"sync_every": sync_every}, max_steps=steps, val_check_interval=1).fit(model)
    return model.scored


def test_a_vector_worked_by_hand():
    cases = {"after a sync": (1, 2), "after steps": (16, 3), "before any sync": (30, 2)}
    results = run_each(2, {name: partial(fit_one_weight, *case) for name, case in cases.items()})
    # d is 0.2 a step, and D = u = 0.14. Then u = 0.224, and the ending takes its 0.6 * 0.224 back.
    assert results["after a sync"] == [pytest.approx([1 - 0.224, 1 - 0.224 - 0.14])] * 2
    # D = u = 0.28 after two steps. The third is the plain mean.
    assert results["after steps"] == [pytest.approx([1, 1 - 0.448, 1 - 0.448 - 0.2])] * 2
    assert results["before any sync"] == [pytest.approx([1, 1 - 0.4])] * 2


def sync_diagonals(diagonals):
    join_process_group()
    model = nn.ParameterList([torch.zeros(2, 2)])
    loop, seen = OuterLoop(model, sync_every=1), []
    for diagonal in diagonals:
        model[0].data -= torch.diag(torch.tensor(diagonal))
        loop.step()
        seen.append(model[0].detach().clone())
    loop.finish()
    return [*seen, model[0].detach()]


def test_a_matrix_and_its_brake_worked_by_hand():
    # Three steps of the polynomial take 0.6 and 0.8 to 0.8011 and 1.0895, and 6.7612 / 1.8287 scales them back.
    mean, flat = torch.tensor([3.0, 4.0]), torch.tensor([0.8011, 1.0895]) * 6.7612 / 1.8287
    boosted = 0.2 * mean + 0.9 * 4**0.4 * flat
    first = -1.6 * boosted
    # The second points straight back, so the trust falls to 1 - 0.5 + 0.025.
    merged = -(0.525 * boosted + 0.475 * 0.7 * mean)
    velocity = 0.525 * 0.6 * boosted + merged
    expected = [first, first - merged - 0.525 * 0.6 * velocity, first - merged]
    for seen in run(sync_diagonals, 4, [[3.0, 4.0], [-3.0, -4.0]]):
        torch.testing.assert_close(seen, [torch.diag(values) for values in expected], rtol=0, atol=2e-3)


def test_a_sketch_keeps_the_inner_product_of_low_rank_matrices_of_a_usual_width():
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for _ in range(10):
        shared = draw(1, 1024)
        first, second = (brake.sketch(draw(256, 1) * shared) for _ in range(2))
        # The matrices are nearly orthogonal. Folds of their own width would make the sketches parallel.
        assert abs(torch.cosine_similarity(first, second, dim=0)) < 0.3


def means_of_three_syncs():
    means = awkward_means() | {"large": torch.randn(300, 420, generator=torch.Generator().manual_seed(1))}
    sparse = {name: mean * (torch.arange(mean.numel()).view(mean.shape) % 3 > 0) for name, mean in means.items()}
    return [means, {name: -mean for name, mean in means.items()}, sparse]


def sync_awkward_tensors(options):
    rank, rounds = join_process_group(), means_of_three_syncs()
    model = nn.ParameterDict({name: torch.zeros_like(mean) for name, mean in rounds[0].items()})
    model["kernel"] = model["kernel"].detach().to(memory_format=torch.channels_last)
    loop, seen = OuterLoop(model, sync_every=1, **options), []
    for means in rounds:
        for name, mean in means.items():
            model[name].data -= mean * rank
        loop.step()
        seen.append(weights_of(model))
    return seen


@pytest.mark.parametrize("options", [{}, {"outer_bucket_mb": 0.05}])
def test_zero_deficient_tall_tiny_and_convolutional_tensors_and_weights_that_nobody_moved(options):
    results, rounds = run(sync_awkward_tensors, 3, options), means_of_three_syncs()
    assert_identical(*results)
    for name in rounds[0]:
        plain, weights, scale = ReferenceRule(), 0, 1e-30 if name == "tiny" else 1
        for means, seen in zip(rounds, results[0], strict=True):
            weights = weights - plain.update(name, None, means[name], 3, 0)
            torch.testing.assert_close(seen[name] / scale, weights / scale, rtol=0, atol=2e-3, msg=name)
        is_still = rounds[2][name] == 0
        assert torch.equal(results[0][2][name][is_still], results[0][1][name][is_still])


def test_only_very_tall_matrices_are_cut_into_blocks():
    blocks = rule.RULES["spectral"].row_blocks
    assert blocks((14336, 4096)) == [range(14336)] and blocks((64, 250_000)) == [range(64)]
    assert blocks((7,)) == blocks((1, 7)) == blocks((7, 1, 1)) == blocks((0, 7)) == []
    embedding = blocks((250_000, 64))
    assert len(embedding) == 15 and [row for rows in embedding for row in rows] == list(range(250_000))
    assert rule.RULES["isotropic"].row_blocks((250_000, 64)) == [range(250_000)]


def cut_into_small_blocks(*_):
    """Then the tiny models' matrices count as very tall, and shards cut across their blocks."""
    rule._BLOCK_VALUES, rule._BLOCK_ASPECT = BLOCK_VALUES, 0


def fit_tiny(strategy, **model):
    cut_into_small_blocks()
    return fit(Tiny(**model), DEFAULT_RULE | strategy, precision="64-true", max_steps=STEPS)


def tiny_reference(replicas, data_ranks, strategy, **options):
    schedule = DEFAULT_RULE | {key: strategy[key] for key in STREAMING if key in strategy}
    return reference(Tiny().double(), STEPS, replicas, data_ranks, block_values=BLOCK_VALUES, **schedule | options)


def check_layouts(size, layouts):
    """`layouts` has (replicas, data ranks, the strategy's options, the model's)."""
    results = run_each(size, {name: partial(fit_tiny, its, **model) for name, (_, _, its, model) in layouts.items()})
    for name, (replicas, data_ranks, strategy, _) in layouts.items():
        check(results[name], tiny_reference(replicas, data_ranks, strategy), 1e-9)


def test_unsharded_layouts_and_bucket_sizes_match_the_reference():
    layouts = {
        "four": (4, 1, {}, {}),
        "one": (1, 4, {"ranks_per_replica": 4}, {}),
        "small buckets": (4, 1, {"outer_bucket_mb": 0.0002, "offload": True} | STREAMING, {}),
        "ddp": (2, 2, {"ranks_per_replica": 2, "outer_bucket_mb": 0}, {}),
        "zero": (2, 2, {"ranks_per_replica": 2, "zero1": ZeRO1()} | STREAMING, {}),
    }
    check_layouts(4, layouts)


SHARDED = {
    "fsdp": (2, 2, {"ranks_per_replica": 2} | STREAMING, {"fsdp": "root"}),
    "rows": (2, 1, {"tensor_parallel_size": 2, "outer_bucket_mb": 0.0002}, {"tensor": "rows"}),
    "pipeline": (2, 1, {"pipeline": Pipeline(stages=2)} | STREAMING, {}),
    "columns and ddp": (1, 2, {"tensor_parallel_size": 2, "ranks_per_replica": 4}, {"tensor": "columns"}),
    "rows and fsdp": (1, 2, {"tensor_parallel_size": 2, "ranks_per_replica": 4}, {"tensor": "rows", "fsdp": "blocks"}),
}


@pytest.mark.sharding
@pytest.mark.system
def test_sharded_layouts_match_the_reference():
    check_layouts(4, SHARDED)


def resume_under_other_layouts(folder):
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=8, save_top_k=-1, filename="{step}")
    cut_into_small_blocks()
    options = {"precision": "64-true", "max_steps": STEPS, "limit_val_batches": 0}
    strategy = DEFAULT_RULE | {"ranks_per_replica": 2}
    make_trainer(strategy, callbacks=[saver], **options).fit(Tiny(fsdp="root"))
    make_trainer(strategy | {"outer_bucket_mb": 0}, **options).fit(model := Tiny(), ckpt_path=folder / "step=8.ckpt")
    return weights_of(model)


@pytest.mark.sharding
def test_the_brakes_and_the_momentum_carry_over_to_another_layout(tmp_path):
    for weights in run(resume_under_other_layouts, 4, tmp_path):
        torch.testing.assert_close(weights, dict(tiny_reference(2, 2, {})), rtol=0, atol=1e-9)


def fit_regressor(strategy, ckpt_path=None, **options):
    model = Regressor()
    trainer = make_trainer(strategy, **{"max_steps": STEPS, "limit_val_batches": 0} | options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return weights_of(model)


def save_blocks(folder):
    cut_into_small_blocks()
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=7, save_top_k=-1, filename="{step}")
    fit_regressor(DEFAULT_RULE | {"ranks_per_replica": 2}, callbacks=[saver], val_check_interval=6, max_steps=8)
    model, seen = Regressor(), []
    model.on_validation_start = lambda: seen.append(weights_of(model))
    make_trainer(DEFAULT_RULE | {"ranks_per_replica": 2}, val_check_interval=6, max_steps=8).fit(model)
    return seen[0]


def test_a_checkpoint_puts_the_global_weights_of_blocks_together(tmp_path):
    validated = run(save_blocks, 4, tmp_path)[0]
    assert_identical(dict(validated), load_global_weights(tmp_path / "step=7.ckpt"))


def test_both_legs_of_each_codec_round_as_the_reference_does():
    cases = {name: DEFAULT_RULE | STREAMING | {"compression": name} for name in ("bf16", "int8", "int4")}
    fits = {n: partial(fit_regressor, its | {"outer_bucket_mb": 0}, precision="64-true") for n, its in cases.items()}
    for name, results in run_each(3, fits).items():
        assert_identical(*results)
        expected = reference(Regressor().double(), STEPS, 3, blocks_by_tensor=True, **cases[name])
        torch.testing.assert_close(results[0], expected, rtol=0, atol=1e-9, msg=name)


def fit_with_nothing_set(steps):
    model, rounds = Regressor(), []
    trainer = make_trainer("diloco", max_steps=steps, limit_val_batches=0, precision="64-true", logger=RoundLog(rounds))
    trainer.fit(model)
    return weights_of(model), rounds


class RoundLog(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self, rounds):
        super().__init__()
        self.log_metrics = lambda metrics, step: rounds.append((metrics["diloco/round"], step))


def test_the_one_word_runs_it_and_a_round_keeps_its_meaning():
    results = run_each(2, {steps: partial(fit_with_nothing_set, steps) for steps in (8, 60, 70)})
    for steps, rounds in {8: [(1, 8)], 60: [(1, 30), (2, 60)], 70: [(1, 30), (2, 60), (3, 70)]}.items():
        weights, logged = results[steps][0]
        torch.testing.assert_close(weights, reference(Regressor().double(), steps, merge="spectral"), rtol=0, atol=1e-9)
        assert logged == rounds


@pytest.mark.parametrize("options", [{}, {"compression": "int4", "outer_bucket_mb": 0.001} | STREAMING])
def test_it_resumes_exactly_from_inside_the_opening_after_it_and_at_the_end(tmp_path, options):
    steps = partial(dict, max_epochs=5)
    check_resumes(tmp_path, [1, 7, 12, 13, 15, 20], strategy=DEFAULT_RULE | options, options=steps)


def run_out_of_time(trainer):
    next(each for each in trainer.callbacks if isinstance(each, Timer))._offset = 10**6


def pause_and_go_on(folder):
    callbacks = [DiLoCoCheckpoint(folder, every_n_rounds=1), At(6, run_out_of_time)]
    fit_regressor(DEFAULT_RULE, callbacks=callbacks, max_time="00:01:00:00")
    watcher = At()
    resumed = fit_regressor(DEFAULT_RULE, ckpt_path=folder / "last.ckpt", callbacks=[watcher])
    only_by_time = fit_regressor(DEFAULT_RULE, callbacks=[At(6, run_out_of_time)], max_time="00:01:00:00", max_steps=-1)
    return watcher.first_step, resumed, fit_regressor(DEFAULT_RULE), only_by_time


def test_a_job_that_runs_out_of_time_ends_the_run_only_if_that_has_no_other_limit(tmp_path):
    for first_step, resumed, unbroken, only_by_time in run(pause_and_go_on, 2, tmp_path):
        assert first_step == 6
        assert_identical(unbroken, resumed)
        torch.testing.assert_close(only_by_time, reference(Regressor(), 6, **DEFAULT_RULE), rtol=0, atol=1e-4)


def solve_within_each_round(merge):
    """Every replica lands on a noisy solution in each round. Returns the distance from the true one."""
    generator = torch.Generator().manual_seed(join_process_group())
    model = nn.Linear(32, 16)
    loop = OuterLoop(model, sync_every=30, merge=merge)
    while loop.steps < 900:
        for parameter in model.parameters():
            parameter.data = 1 + 0.1 * torch.randn(parameter.shape, generator=generator)
        loop.step()
    return max((parameter - 1).square().mean().sqrt().item() for parameter in model.parameters())


@pytest.mark.parametrize("merge", ["spectral", "isotropic"])
def test_the_brake_keeps_a_task_that_each_replica_solves_from_diverging(merge):
    # The mean of four replicas is 0.05 off.
    assert run(solve_within_each_round, 4, merge)[0] < 0.1


@pytest.mark.parametrize(
    ("options", "merge", "has_brake"),
    [
        ({}, "spectral", True),
        ({"sync_every": 10, "compression": "int4", "tune": True}, "spectral", True),
        ({"merge": "spectral", "outer_lr": 0.5}, "spectral", True),
        ({"outer_lr": 0.7}, "mean", False),
        ({"outer_momentum": 0}, "mean", False),
        ({"momentum_warmup_steps": 0}, "mean", False),
        ({"outer_optimizer": partial(torch.optim.SGD, lr=1)}, "mean", False),
        ({"merge": "isotropic"}, "isotropic", True),
        ({"merge": "isotropic", "outer_lr": 2.0}, "isotropic", False),
        ({"merge": "isotropic", "outer_momentum": 0.8}, "isotropic", False),
    ],
)
def test_which_rule_the_options_mean(options, merge, has_brake):
    settings = DiLoCoStrategy(**options).settings
    assert (settings.merge, settings.rule.has_brake) == (merge, has_brake)


def test_another_outer_optimizer_is_refused_beside_it():
    with pytest.raises(ValueError, match='`outer_optimizer` must be left out under `merge="spectral"`'):
        DiLoCoStrategy(merge="spectral", outer_optimizer=partial(torch.optim.SGD, lr=1))


def resume_with_no_rule_set(folder, saved):
    saver = DiLoCoCheckpoint(folder, every_n_train_steps=7, save_top_k=-1, filename="{step}")
    unbroken = fit_regressor({"sync_every": 3} | saved, callbacks=[saver])
    return unbroken, fit_regressor({"sync_every": 3}, ckpt_path=folder / "step=7.ckpt")


def test_a_saved_run_keeps_its_own_rule(tmp_path):
    rules = [{"merge": "mean"}, {"outer_lr": 0.5}, {"merge": "isotropic"}, {"merge": "isotropic", "outer_lr": 1.5}]
    for number, saved in enumerate(rules):
        for outcome in succeeded(launch(resume_with_no_rule_set, 2, tmp_path / str(number), saved)):
            assert_identical(*outcome.value)
            assert not [text for text in outcome.warnings if "could not carry" in text]


def finish_twice():
    rank = join_process_group()

    def build():
        model = nn.ParameterList([torch.zeros(20, 20)])
        return model, OuterLoop(model, sync_every=2, compression="int4")

    (model, loop), generator = build(), torch.Generator().manual_seed(rank)
    for _ in range(4):
        model[0].data += torch.randn(20, 20, generator=generator)
        loop.step()
    loop.finish()
    loaded, again = build()
    again.load_state_dict(loop.state_dict())
    again.finish()
    return weights_of(model), weights_of(loaded)


def test_a_run_that_has_ended_is_not_ended_again():
    for weights in run(finish_twice, 2):
        assert_identical(*weights)


class RollsBack(Regressor):
    def on_train_epoch_end(self):
        for parameter in self.parameters():
            parameter.data.fill_(5.0)
        self.trainer.should_stop = True


def roll_back_and_stop(fragments):
    make_trainer({"sync_every": 2, "fragments": fragments}, max_epochs=9, limit_val_batches=0).fit(model := RollsBack())
    return torch.cat([parameter.flatten() for parameter in model.parameters()]).unique().tolist()


@pytest.mark.parametrize("fragments", [1, 2])
def test_a_run_that_stops_right_after_a_write_ends_with_what_was_written(fragments):
    assert run(roll_back_and_stop, 2, fragments) == [[5.0], [5.0]]


def leave_bf16_weights_idle():
    generator = torch.Generator().manual_seed(join_process_group())
    model = nn.Linear(32, 200, dtype=torch.bfloat16)
    loop = OuterLoop(model, sync_every=1)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    loop.step()
    moved = weights_of(model)
    for _ in range(20):
        loop.step()
    return moved, weights_of(model)


def test_idle_weights_stay_still_though_bf16_cannot_hold_their_global_values():
    for weights in run(leave_bf16_weights_idle, 2):
        assert_identical(*weights)


def train_without_a_trainer(front_end, steps):
    model = Regressor().double()
    inner = model.configure_optimizers()
    optimizer, schedule = inner["optimizer"], DEFAULT_RULE | STREAMING
    if front_end == "fabric":
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy=DiLoCoFabricStrategy(**schedule), precision="64-true")
        fabric.launch()
        (wrapped, optimizer), loop = fabric.setup(model, optimizer), fabric.strategy
    else:
        join_process_group()
        wrapped, loop = model, OuterLoop(model, optimizer, **schedule)
    for inputs, targets in islice(shard_batches(model, own_rank(), 2), steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(wrapped(inputs.double()).double(), targets.double())
        fabric.backward(loss) if front_end == "fabric" else loss.backward()
        optimizer.step()
        inner["lr_scheduler"]["scheduler"].step()
        if front_end == "plain":
            loop.step()
    loop.finish()
    return weights_of(model)


@pytest.mark.parametrize("steps", [12, 17])
@pytest.mark.parametrize("front_end", ["fabric", "plain"])
def test_loops_that_learn_of_their_end_only_afterwards_match_the_reference(front_end, steps):
    assert_identical(*(weights := run(train_without_a_trainer, 2, front_end, steps)))
    expected = reference(Regressor().double(), steps, **DEFAULT_RULE | STREAMING)
    torch.testing.assert_close(weights[0], expected, rtol=0, atol=1e-6)
