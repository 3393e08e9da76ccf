"""The isotropic merge through a store, where one site computes each part and the others take its bytes."""

import os
import signal

import torch

from lightning_diloco.algorithm import rule
from lightning_diloco.store.reading import describe_run, read_global_weights
from lightning_diloco.store.tensors.payloads import unpack
from tests.ranks import assert_all_fail, succeeded
from tests.store.sites import FAST, assert_matches, both, results, start, wait_for_step
from tests.training import Regressor, assert_identical, reference

ISOTROPIC = FAST | {"merge": "isotropic"}
# So that both sites have a matrix to merge.
IN_SLICES = ISOTROPIC | {"outer_bucket_mb": 0.001}


def round_otherwise(trainer):
    flatten = rule.flatten
    rule.flatten = lambda *arguments: flatten(*arguments) * (1 + 1e-7 * 4)


def test_sites_that_round_unlike_stay_bit_equal_and_match_the_reference(tmp_path):
    options = {"strategy": ISOTROPIC | {"fragments": 2, "overlap_steps": 1}}
    first, _ = results(start(tmp_path, 0, **options), start(tmp_path, 1, actions={1: round_otherwise}, **options))
    assert_matches(first, reference(Regressor(), 11, **options["strategy"]), 1e-4)
    assert all(metrics["members"] == 2 for metrics in first["rounds"].values())
    assert_identical(first["weights"], read_global_weights(tmp_path))
    assert_all_fail(start(tmp_path, 0, strategy=options["strategy"] | {"merge": "mean"}).wait(), "merge is isotropic")


def test_the_merged_parts_travel_compressed(tmp_path):
    first, _ = both(tmp_path, strategy=IN_SLICES | {"compression": "int4", "outer_lr": 2.0}, max_steps=3)
    assert_identical(first["weights"], read_global_weights(tmp_path))
    parts = list(tmp_path.glob("syncs/*/*.merged"))
    wires = [wire for part in parts for wire in unpack(part.read_bytes()[:-4])[0]["slice"].values()]
    assert len(parts) == 3 and sum(map(len, wires)) < 4 * 322 / 2
    assert not torch.equal(first["weights"]["head.weight"], Regressor().head.weight)


def die_while_merging(trainer):
    rule.flatten = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_another_site_takes_over_the_part_of_one_that_dies(tmp_path):
    options = {"strategy": IN_SLICES, "max_steps": 3, "store": {"grace_seconds": 2, "min_replicas": 2}}
    doomed = start(tmp_path, 0, actions={1: die_while_merging}, **options)
    wait_for_step(tmp_path, 0)
    survivor = start(tmp_path, 1, **options)
    assert doomed.wait()[0].error == "died"
    assert_matches(succeeded(survivor.wait())[0].value, reference(Regressor(), 3, **ISOTROPIC), 1e-4)
    assert describe_run(tmp_path)["ended"]
