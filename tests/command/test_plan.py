import json

import pytest

from lightning_diloco.command.main import main
from tests.system.commands import ROOT

JOB = ("--parameters=25M", "--step-seconds=0.5", "--bandwidth-mbit=100")


def plan(capsys, *arguments):
    assert main(["plan", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("method", ["ddp", "diloco", "diloco-int4-streaming"])
def test_predictions_are_within_ten_points_of_measured_jobs(capsys, method):
    rows = json.loads((ROOT / "benchmarks/results/plan_check.json").read_text())["rows"]
    rows = [row for row in rows if row["method"] == method]
    assert len({row["round_trip_ms"] for row in rows}) == 3
    for row in rows:
        settings = [f"--{key.replace('_', '-')}={value}" for key, value in row["settings"].items() if value]
        job = [f"--parameters={row['model_bytes'] // 4}", f"--step-seconds={row['no_sync_step_seconds']}"]
        link = [f"--bandwidth-mbit={row['mbit']}", f"--latency-ms={row['round_trip_ms']}"]
        predicted = plan(capsys, *job, *link, *settings)["yours" if settings else "ddp"]
        assert predicted["compute_share"] == pytest.approx(row["share"], abs=0.1), row
        assert predicted["bytes_sent_per_step"] == pytest.approx(row["sent_bytes_per_step"], rel=0.02), row


def test_hand_worked_figures(capsys):
    found = plan(capsys, *JOB, "--replicas=4", "--compression=int8", "--fragments=2", "--overlap-steps=2")
    # 100 MB, of which each of four replicas sends 3/4 twice, at 95 Mbit/s.
    assert found["ddp"]["bytes_sent_per_step"] == 150e6
    assert found["default"]["compute_share"] == pytest.approx(15 / (15 + 1200 / 95))
    assert found["default"]["extra_memory_bytes"] == 125e6
    # 260 bytes for 256 values. Two steps hide a second of each fragment's exchange.
    assert found["yours"]["compute_share"] == pytest.approx(15 / (15 + 1200 / 95 * 260 / 1024 - 2))
    assert found["yours"]["extra_memory_bytes"] == 350e6


def test_latency_costs_round_trips_and_caps_the_rate(capsys):
    found = plan(capsys, *JOB, "--latency-ms=100")
    assert found["default"]["compute_share"] == pytest.approx(15 / (15 + 800 / 95 + 0.2))
    # 12 MB are in flight, however fast the link.
    found = plan(capsys, *JOB, "--latency-ms=100", "--bandwidth-mbit=10000")
    assert found["default"]["compute_share"] == pytest.approx(15 / (15 + 100 / 120 + 0.2))


def test_a_site_moves_about_three_payloads_in_turn(capsys):
    found = plan(capsys, *JOB, "--replicas=4", "--latency-ms=100", "--store")["default"]
    # Up go 100 MB and a merged quarter. Down come a quarter of four uploads, and the other merged quarters.
    assert found["bytes_sent_per_step"] == pytest.approx(125e6 / 30)
    assert found["compute_share"] == pytest.approx(15 / (15 + 8 * (125 + 175) / 95 + 0.1 * (15 + 64 / 4)))
    assert found["extra_memory_bytes"] == 300e6


def test_overlap_cannot_outrun_the_link(capsys):
    found = plan(capsys, *JOB, "--sync-every=10", "--fragments=10", "--overlap-steps=9")
    assert found["yours"]["compute_share"] == pytest.approx(5 / (800 / 95))


def test_the_runs_length_the_free_memory_and_the_rules_time_count_as_in_tuning(capsys):
    slow = (*JOB, "--bandwidth-mbit=1")
    lengths = [
        plan(capsys, *slow, f"--steps={steps}")["recommended"]["settings"]["sync_every"] for steps in (300, 10**4)
    ]
    assert lengths == [30, 500]
    assert plan(capsys, *slow, "--free-memory-gb=0.3")["recommended"]["settings"]["compression"] == "bf16"
    found = plan(capsys, *JOB, "--rule-seconds=2")["default"]
    assert found["compute_share"] == pytest.approx(15 / (15 + 800 / 95 + 2))
    assert found["opening_seconds"] == pytest.approx(16 * (800 / 95 + 2))


def test_ddp_is_advised_where_it_is_fast_enough(capsys):
    # 2 s of work, against 0.008 s on the link.
    assert main(["plan", "--parameters=25M", "--step-seconds=2", "--bandwidth-mbit=100000"]) == 0
    assert "fast enough for DDP" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("mbit", "advice"),
    [
        (1250, 'DiLoCoStrategy(sync_every=30, compression="bf16")'),
        # At 85% of the rate int8 takes 2.09 s of a round's 14.4, and four fragments hide 2.4 with two steps.
        (120, 'DiLoCoStrategy(sync_every=30, compression="int8", fragments=4, overlap_steps=2)'),
        (0.1, "accumulate_grad_batches"),
    ],
)
def test_the_advice_follows_the_link(capsys, mbit, advice):
    assert main(["plan", "--parameters=25M", "--step-seconds=0.48", f"--bandwidth-mbit={mbit}"]) == 0
    assert advice in capsys.readouterr().out


@pytest.mark.parametrize("text", ["25000000", "25_000_000", "2.5e7", "0.025B", "25000k", "25 m"])
def test_ways_to_write_a_count(capsys, text):
    assert plan(capsys, *JOB, f"--parameters={text}")["ddp"]["bytes_sent_per_step"] == 100e6


@pytest.mark.parametrize(
    "wrong", ["--parameters=1,5B", "--parameters=100MB", "--step-seconds=0", "--bandwidth-mbit=nan", "--latency-ms=-1"]
)
def test_what_is_no_number_is_refused(capsys, wrong):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *JOB, wrong])
    assert f"not {wrong.partition('=')[2]!r}" in capsys.readouterr().err


@pytest.mark.parametrize(("wrong", "cause"), [("--replicas=1", "at least 2"), ("--fragments=31", "at most")])
def test_settings_out_of_range_are_refused(capsys, wrong, cause):
    assert main(["plan", *JOB, wrong]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("sites", [2, 4, 8, 16])
def test_a_days_traffic_and_requests_follow_those_that_were_counted(capsys, sites):
    rows = json.loads((ROOT / "benchmarks/results/scale_of_sites.json").read_text())["rows"]
    (counted,) = (row for row in rows if row["name"] == str(sites))
    size = counted["trained_bytes"]
    # Polls and heartbeats go by the clock, so the planned round must last as long as the counted one.
    job = [f"--parameters={size // 4}", f"--step-seconds={counted['seconds'] / 30}", "--bandwidth-mbit=1e9"]
    job += [f"--replicas={sites}", "--store"]
    day = plan(capsys, *job, "--price-per-gb=0.09", "--price-per-1000-requests=0.005")["default"]
    rounds = 86_400 * day["compute_share"] / counted["seconds"]
    for way in ("up", "down"):
        # The counts leave out the snapshot of two models in every tenth round.
        assert day[f"bytes_{way}_per_day"] / rounds == pytest.approx(
            sites * counted[f"bytes_{way}"] + size / 5, rel=0.02
        )
    assert day["requests_per_day"] / rounds / sites == pytest.approx(counted["requests"], rel=0.15)
    assert day["cost_per_day"] == pytest.approx(9e-11 * day["bytes_down_per_day"] + 5e-6 * day["requests_per_day"])


def test_a_price_needs_a_store(capsys):
    assert main(["plan", *JOB, "--price-per-gb=0.09"]) == 2 and "--store" in capsys.readouterr().err
