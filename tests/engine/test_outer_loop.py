"""OuterLoop in a plain PyTorch loop, and the schedule under it."""

import io
import math
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lightning_diloco import OuterLoop
from lightning_diloco.algorithm.codecs import Codec
from lightning_diloco.algorithm.schedule import Schedule
from tests.ranks import assert_all_fail, join_process_group, launch, run


def test_every_fragment_count_gives_one_evenly_spaced_sync_each():
    for sync_every in range(1, 13):
        for fragments in range(1, sync_every + 1):
            schedule = Schedule(sync_every, fragments)
            slots = [
                s for step in range(1, 2 * sync_every + 1) for s in schedule.due(schedule.syncs_by(step - 1), step)
            ]
            steps = [slot.step for slot in slots]
            assert [slot.fragment for slot in slots] == [*range(fragments)] * 2 and steps[-1] == 2 * sync_every
            assert steps == [schedule.step_of(number) for number in range(2 * fragments)]
            gaps = Counter(later - earlier for earlier, later in zip([0, *steps], steps, strict=False))
            assert max(gaps) - min(gaps) <= 1


def test_the_largest_tensor_goes_first_into_the_lightest_fragment():
    assigned = Schedule(2, fragments=2).assign_fragments({"a": 3, "b": 8, "c": 4, "d": 2}, {"frozen": 99})
    assert assigned == {"b": 0, "c": 1, "a": 1, "d": 1, "frozen": 0}


def build(rank, **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loop = OuterLoop(model, optimizer, sync_every=2, momentum_warmup_steps=0, **options)

    def step():
        optimizer.zero_grad()
        (loss := model.weight.sum() * (1 + 2 * loop.replica)).backward()
        optimizer.step()
        return loop.step(loss)

    return model, loop, step


def worked_case():
    rank = join_process_group()
    model, loop, step = build(rank)
    moved = [step(), step(), step()]
    with loop.global_weights():
        mid_round = model.weight.item()
    torch.save(loop.state_dict(), file := io.BytesIO())
    step()
    other_model, other_loop, other_step = build(rank)
    other_loop.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    other_step()
    other_loop.finish()
    return moved, mid_round, model.weight.item(), other_model.weight.item()


def test_the_worked_case_with_a_save_in_the_middle_of_a_round():
    after = pytest.approx(-0.2908)
    assert run(worked_case, 2) == [([False, True, False], pytest.approx(0.468), after, after)] * 2


def two_ranks_a_replica():
    rank = join_process_group()
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loop = OuterLoop(model, optimizer, ranks_per_replica=2, sync_every=2, momentum_warmup_steps=0)
    for _ in range(4):
        optimizer.zero_grad()
        (model.weight.sum() * [0, 2, 1, 5][rank]).backward()
        loop.replica_context.all_reduce_gradients(model).wait()
        optimizer.step()
        loop.step()
    return model.weight.item()


def test_the_worked_case_with_two_ranks_a_replica():
    assert run(two_ranks_a_replica, 4) == [pytest.approx(-0.2908)] * 4


def continue_the_sample():
    rank = join_process_group()
    model, loop, step = build(rank)
    loop.load_state_dict(torch.load(Path(__file__).with_name("sample_v1") / f"rank-{rank}.pt", weights_only=True))
    local = model.weight.item()
    step()
    return local, model.weight.item()


def test_the_stored_sample_continues():
    """It is the worked case after three steps, in version 1 of the state's format."""
    assert run(continue_the_sample, 2) == [pytest.approx((0.368, -0.2908)), pytest.approx((0.168, -0.2908))]


def load_the_other_ranks_state():
    rank = join_process_group()
    loop = build(rank)[1]
    state = loop.state_dict()
    state["layout"]["rank"] = 1 - rank
    loop.load_state_dict(state)


def test_another_ranks_state_is_refused():
    assert_all_fail(launch(load_the_other_ranks_state, 2), "another rank")


def test_it_needs_no_process_group_for_one_replica():
    model, loop, step = build(0)
    step()
    loop.finish()
    assert model.weight.item() == pytest.approx(1 - 0.7 * 1.9 * 0.1)


def small_values_beside_a_large_one():
    rank = join_process_group()
    model = nn.Linear(256, 1, bias=False)
    nn.init.zeros_(model.weight)
    loop = OuterLoop(model, sync_every=1, outer_lr=1, outer_momentum=0, compression="int4")
    push = torch.full((1, 256), 0.01 * (1 + rank))
    push[0, ::128] = 1
    for _ in range(100):
        model.weight.data += push
        loop.step()
    return model.weight.detach()[0]


def test_error_feedback_on_both_legs_loses_at_most_a_level_in_all():
    first, second = run(small_values_beside_a_large_one, 2)
    assert torch.equal(first, second)
    assert first[0] == pytest.approx(100, abs=0.15) and first[1:128].tolist() == pytest.approx([1.5] * 127, abs=0.15)


def step_to_sync(outer):
    outer._loop.step()
    (outcome,) = outer._loop.take_results()
    return outcome.sync


def sync_once(start, ends, dtype=torch.float32, **options):
    """Six weights go from `start` to the rank's end, and then to the plain mean."""
    rank = join_process_group()
    model = nn.Linear(6, 1, bias=False, dtype=dtype)
    nn.init.constant_(model.weight, start)
    loop = OuterLoop(model, sync_every=1, outer_lr=1, outer_momentum=0, **options)
    nn.init.constant_(model.weight, ends[rank])
    sync = step_to_sync(loop)
    return model.weight.unique().tolist(), sync.diverged, sync.norm_squared, sync.drift_squared


@pytest.mark.parametrize("compression", [None, "bf16"])
def test_norm_and_drift_of_three_replicas(compression):
    results = run(partial(sync_once, compression=compression), 3, 0, [1, 2, 6])
    assert results == [([3], (), pytest.approx(6 * 3**2), pytest.approx(6 * (2**2 + 1**2 + 3**2) / 3))] * 3


@pytest.mark.parametrize(("end", "mean", "diverged"), [(32768, 24576, ()), (-math.inf, 16384, (1,))])
def test_weights_whose_sum_overflows_have_not_diverged(end, mean, diverged):
    results = run(sync_once, 2, 16384, [16384, end], torch.float16)
    assert [result[:2] for result in results] == [([mean], diverged)] * 2


def sync_long_rows(diverged):
    rank = join_process_group()
    model = nn.Linear(1000, 501)
    loop = OuterLoop(model, sync_every=1, outer_lr=1, outer_momentum=0)
    start = parameters_to_vector(model.parameters()).detach()
    ends = start + torch.randn(3, len(start), generator=torch.Generator().manual_seed(0))
    ends[diverged, -1] = math.nan
    vector_to_parameters(ends[rank].clone(), model.parameters())
    sync = step_to_sync(loop)
    sound = (start - ends)[[replica for replica in range(3) if replica not in diverged]]
    torch.testing.assert_close(parameters_to_vector(model.parameters()), start - sound.mean(0))
    assert sync.norm_squared == pytest.approx(sound.mean(0).square().sum().item(), rel=1e-4)
    assert sync.drift_squared == pytest.approx(sound.var(0, correction=0).sum().item(), rel=1e-4)
    return sync.diverged


@pytest.mark.parametrize("diverged", [[], [0], [0, 2]])
def test_rows_of_several_tiles_give_the_plain_mean(diverged):
    assert run(sync_long_rows, 3, diverged) == [tuple(diverged)] * 3


def sync_a_strided_parameter():
    rank = join_process_group()
    model = nn.Conv2d(256, 256, 3, bias=False).to(memory_format=torch.channels_last)
    loop = OuterLoop(model, sync_every=1, outer_lr=1, outer_momentum=0)
    start = model.weight.detach().clone()
    model.weight.data.mul_(1 + 2 * rank)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        loop.step()
    torch.testing.assert_close(model.weight.detach(), 2 * start)
    return [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"].count([256, 256, 3, 3])


def test_a_strided_parameter_is_not_copied_for_each_tile():
    """At most once each to check, send and subtract it, and twice for each of the two rows written."""
    assert max(run(sync_a_strided_parameter, 2)) <= 7


def sync_by_both_paths(options):
    rank, results = join_process_group(), []
    for takes_short_cut in (True, False):
        Codec.is_lossless = takes_short_cut
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 301), nn.Linear(7, 5))
        loop, generator = OuterLoop(model, sync_every=1, **options), torch.Generator().manual_seed(rank)
        for _ in range(4):
            for parameter in model.parameters():
                parameter.data += torch.randn(parameter.shape, generator=generator) / 100
            sync = step_to_sync(loop)
        results.append((parameters_to_vector(model.parameters()).detach(), sync.norm_squared, sync.drift_squared))
    return results


@pytest.mark.parametrize(
    "options",
    [{"momentum_warmup_steps": 2, "outer_bucket_mb": 0.1}, {"outer_optimizer": partial(torch.optim.SGD, lr=0.5)}],
)
def test_the_plain_short_cut_gives_the_general_paths_result(options):
    for short, general in run(sync_by_both_paths, 3, options):
        torch.testing.assert_close(short, general, rtol=1e-5, atol=1e-7)


def wrap_in_ddp():
    join_process_group()
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    OuterLoop(model, ranks_per_replica=2)
    print("accepted within a replica")
    OuterLoop(model)


def test_a_ddp_wrapper_that_spans_replicas_is_refused():
    assert_all_fail(outcomes := launch(wrap_in_ddp, 2), "spans replicas")
    assert "accepted within a replica" in outcomes[0].output
