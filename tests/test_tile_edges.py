"""Every instruction set is right on sizes that straddle the edges of its tiles.

A register tile is 6 rows by 4 to 64 columns, a row block is 32 to 256 rows, and the width is
walked in chunks of 256. The shapes are drawn by seed, so that each call meets different ones.
"""

import random
from functools import cache

import calls
import literal
import pytest
import torch
from accuracy import Expected, assert_close, value_and_gradient
from batches import draw, randn, shuffled_labels
from calls import COSINE, DEFAULT_LOSSES, DOT, RBF, SHIFTED, Call, each

import simkernels as sk

ROWS = [1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 95, 96, 97]
MANY_ROWS = [191, 192, 193, 255, 256, 257, 385, 611]
WIDTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 63, 64, 65, 257, 520]

TILED = [
    *DEFAULT_LOSSES,
    calls.total_information(sk.GraphCut(RBF, lam=0.6)),
    calls.per_class(sk.GraphCut(RBF, lam=0.6)),
    calls.total_information(sk.FacilityLocation(RBF)),
    calls.total_information(sk.FacilityLocation(DOT)),
    calls.per_class(sk.FacilityLocation(SHIFTED)),
    calls.class_sums(RBF),
    calls.block_sums(RBF),
    calls.class_max(RBF),
    calls.class_max(DOT),
    # A large jitter keeps blocks of hundreds of narrow rows well conditioned.
    calls.total_information(sk.LogDet(RBF, jitter=2.0)),
    calls.class_logdet(RBF, jitter=2.0),
    calls.class_logdet(DOT, jitter=2.0),
    *calls.pairwise_distances(squared=False),
    *calls.pairwise_distances(squared=True),
    *calls.pairwise_similarity(RBF),
    *calls.pairwise_similarity(DOT),
]


def fill(n: int, choices: list[int], rng: random.Random) -> list[int]:
    """Class sizes taken from `choices` that add up to n."""
    sizes = []
    while left := n - sum(sizes):
        sizes.append(rng.choice([size for size in choices if size <= left] or [left]))
    return sizes


LAYOUTS = {
    "edges": lambda n, rng: fill(n, ROWS + MANY_ROWS[:-1], rng),
    "tiny": lambda n, rng: fill(n, [1, 2, 3], rng),
    "one": lambda n, rng: [n],
    "singletons": lambda n, rng: [1] * n,
    "giant": lambda n, rng: rng.sample([n - 6, 1, 2, 3], 4) if n > 6 else [n],
    "halves": lambda n, rng: fill(n, [n // 2 + 1], rng),
}


def shapes(call: Call, large: bool) -> list[tuple[list[int], int]]:
    """Class sizes and widths: every row count, layout and width, in a random pairing."""
    rng = random.Random(call.name)
    if large:
        counts, widths = rng.sample(MANY_ROWS[:-2], 3) + MANY_ROWS[-2:], WIDTHS[2:-2]
    else:
        counts, widths = ROWS, WIDTHS
    layouts, widths = rng.sample(list(LAYOUTS), len(LAYOUTS)), rng.sample(widths, len(widths))
    drawn = []
    for i, n in enumerate(counts):
        width = widths[i % len(widths)]
        # On a line or a circle, many rows cannot avoid ties, and unit rows on a line are all tied.
        if width < 3 and (call.normalizes or (call.takes_max and n > 33)):
            width = 3
        drawn.append((LAYOUTS[layouts[i % len(layouts)]](n, rng), width))
    if large:
        drawn.append((LAYOUTS["edges"](rng.choice(MANY_ROWS[:3]), rng), rng.choice(WIDTHS[-2:])))
    return drawn


@cache
def problem(call: Call, sizes: tuple[int, ...], width: int):
    z, labels = draw(call, sizes, width, seed=width)
    return z, labels, Expected.of(call, z, labels)


def check_shape(call: Call, sizes, width: int, device: str) -> None:
    z, labels, expected = problem(call, tuple(sizes), width)
    for dtype in (torch.float32, torch.float64):
        try:
            expected.check(call.run, z.to(device, dtype), labels)
        except AssertionError as error:
            threads = torch.get_num_threads()
            raise AssertionError(f"{error}: {dtype}, {threads=}, {width=}, {sizes=}") from None


@each(TILED)
def test_register_tile_edges_match_the_formula(target, call):
    for sizes, width in shapes(call, large=False):
        check_shape(call, sizes, width, target.device)


@pytest.mark.large
@each(TILED)
def test_row_block_edges_match_the_formula_on_any_thread_count(target, call, set_threads):
    for sizes, width in shapes(call, large=True):
        for threads in (1, 2, 3) if target.name == "cpu" else (1,):
            set_threads(threads)
            check_shape(call, sizes, width, target.device)


RAGGED_LOGDETS = [calls.class_logdet(s, jitter=2.0) for s in (RBF, DOT, COSINE)]


@pytest.mark.large
@pytest.mark.parametrize("width", [3, 16, 33, 130])
@each(RAGGED_LOGDETS)
def test_blocks_of_every_size_factor_in_one_call(target, call, width, set_threads):
    set_threads(2)
    check_shape(call, [*ROWS, 128, 129, 257, 4, 330], width, target.device)


@cache
def crowded_facility_location():
    """Each row's nearest row of each class, found class by class, then the formula on those."""
    labels = shuffled_labels([245 + k % 17 for k in range(70)])
    z = (randn(len(labels), 4) / 2).float().double()
    nearest = []
    for label in labels.unique():
        (members,) = torch.where(labels == label)
        scores = torch.addmm(z[members].square().sum(1), z, z[members].T, alpha=-2)
        nearest.append(members[scores.min(1).indices])
    winners = torch.stack(nearest, 1)

    def per_class(z, labels):
        return torch.exp(-(z[:, None] - z[winners]).square().sum(2) / (2 * RBF.tau**2)).sum(0)

    total = value_and_gradient(lambda *batch: per_class(*batch).sum(), z, labels)
    return z, labels, {True: value_and_gradient(per_class, z, labels), False: total}


@pytest.mark.large
@pytest.mark.parametrize("per_class", [False, True])
def test_facility_location_with_many_classes_that_straddle_row_blocks(per_class, set_threads):
    def run(z, labels):
        return sk.total_information(sk.FacilityLocation(RBF), z, labels, per_class=per_class)

    set_threads(2)
    z, labels, expected = crowded_facility_location()
    want_value, want_gradient = expected[per_class]
    with sk.use_backend("cpu"):
        value, gradient = value_and_gradient(run, z, labels)
        # Among a million maxima some are tied in float32, so only its value is unique.
        assert_close(run(z.float(), labels), want_value, 1e-5)
    assert_close(value, want_value, 1e-10)
    assert_close(gradient, want_gradient, 1e-10, what="gradient")


@pytest.mark.parametrize(("n", "m"), [(1, 97), (97, 1), (5, 65), (65, 7), (33, 150)])
def test_a_pairwise_op_gives_the_gradient_of_either_argument_alone(target, n, m):
    x, y = randn(n, 9, seed=1).to(target.device), randn(m, 9, seed=2).to(target.device)
    for rows, side in [
        (x, lambda op: lambda x, _: op(x, y)),
        (y, lambda op: lambda y, _: op(x, y)),
    ]:
        got = value_and_gradient(side(sk.ops.pairwise_distances), rows, None)
        want = value_and_gradient(side(literal.pairwise_distances), rows, None)
        assert_close(got[0], want[0], 1e-10)
        assert_close(got[1], want[1], 1e-10, what="gradient")
