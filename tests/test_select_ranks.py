"""`select` on three gloo ranks gives the picks of one process."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import World
from test_select import FUNCTIONS, draw

import simkernels as sk


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    ranks = World(3, tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


def on_rank(arguments):
    return [part.numpy() for part in sk.select(**arguments, group=dist.group.WORLD)]


def assert_as_one_process(world, cuts, by_row, **shared):
    want = sk.select(**by_row, **shared)
    parts = [{name: np.split(by_row[name], cuts)[rank] for name in by_row} for rank in range(3)]
    for indices, gains, counts in world.run(on_rank, [(part | shared,) for part in parts]):
        assert indices.tolist() == want.indices.tolist(), shared
        assert gains == pytest.approx(want.gains.numpy(), rel=1e-6, abs=1e-6)
        assert counts.tolist() == want.counts.tolist()


def test_each_function_picks_as_one_process_does(world):
    rows = draw(200)[np.random.default_rng(0).integers(200, size=400)]
    for f in FUNCTIONS:
        for extra in ({}, {"query": draw(3, seed=1), "given": [5, 399]}):
            assert_as_one_process(world, [90, 90], {"rows": rows}, k=12, f=f, **extra)


def test_lists_classes_and_the_approximation_pick_as_one_process_does(world):
    rows = draw(12_000)
    assert_as_one_process(world, [900, 2000], {"rows": rows[:4200]}, k=300)
    assert_as_one_process(world, [900, 2000], {"rows": rows}, k=9, exact=False, seed=3)
    names = np.array(["b"] * 20 + ["a"] * 8 + ["c", "-100"])
    by_row = {"rows": rows[:30], "labels": names, "scores": rows[30:60, 0]}
    assert_as_one_process(world, [0, 22], by_row, k=9)


def test_one_rank_s_error_reaches_all(world):
    good, bad = {"rows": draw(9), "k": 2}, {"rows": torch.full((4, 5), torch.nan), "k": 2}
    outcomes = world.attempt(on_rank, [(good,), (bad,), (good,)])
    assert all("Row 0 of rows is not finite" in str(outcome) for outcome in outcomes)
    assert "On rank 1" in str(outcomes[0])
    outcomes = world.attempt(on_rank, [(good,), (good | {"k": 3},), (good,)])
    assert all("the same k" in str(outcome) for outcome in outcomes)
