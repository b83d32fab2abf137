"""Invariances and inequalities that the theory gives, on seeded random batches."""

import random

import calls
import literal
import pytest
import torch
from accuracy import assert_close, value_and_gradient
from batches import draw, generator, randn
from calls import POSITIVE_DEFINITE, RBF, SCALARS, SET_FUNCTIONS, SIMILARITIES, each

import simkernels as sk

SEEDS = range(3)
ROUNDING = 1e-9


def describe(f) -> str:
    return f"{literal.kind(f)}-{literal.kind(f.similarity)}"


def random_batch(call, seed: int, device: str):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 14) for _ in range(rng.randint(2, 7))]
    return draw(call, sizes, rng.randint(3, 20), dtype=torch.float64, device=device, seed=seed)


@each(SCALARS)
def test_permuting_rows_permutes_the_gradient_and_keeps_the_value(backend, call):
    for seed in SEEDS:
        z, labels = random_batch(call, seed, backend.device)
        order = torch.randperm(len(z), generator=generator(seed + 50))
        value, gradient = value_and_gradient(call.run, z, labels)
        moved_value, moved_gradient = value_and_gradient(call.run, z[order], labels[order])
        assert_close(moved_value, value, 1e-10)
        assert_close(moved_gradient, gradient[order], 1e-10, what="gradient")


@each(SCALARS)
def test_renaming_labels_changes_nothing(backend, call):
    for seed in SEEDS:
        z, labels = random_batch(call, seed, backend.device)
        names = torch.randperm(100, generator=generator(seed)).to(labels) - 50
        value, gradient = value_and_gradient(call.run, z, labels)
        renamed_value, renamed_gradient = value_and_gradient(call.run, z, names[labels])
        assert_close(renamed_value, value, 1e-10)
        assert_close(renamed_gradient, gradient, 1e-10, what="gradient")


@each(SCALARS)
def test_rotating_the_rows_keeps_the_value(backend, call):
    z, labels = random_batch(call, 0, backend.device)
    rotation = torch.linalg.qr(randn(z.shape[1], z.shape[1])).Q.to(z)
    assert_close(call.run(z @ rotation, labels), call.run(z, labels), 1e-10)


@pytest.mark.parametrize("f", SET_FUNCTIONS, ids=describe)
def test_per_class_terms_come_in_ascending_order_of_label(backend, f):
    z, labels = random_batch(calls.per_class(f), 0, backend.device)
    terms = sk.total_information(f, z, labels, per_class=True)
    assert_close(sk.total_information(f, z, -labels, per_class=True), terms.flip(0), 1e-10)


def gains(f, z: torch.Tensor) -> torch.Tensor:
    """f(A + last row) - f(A) as A grows through the other rows, with V fixed."""

    def value(members: torch.Tensor) -> torch.Tensor:
        return sk.total_information(f, z, (~members).long(), per_class=True)[0]

    index = torch.arange(len(z))
    last = index == len(z) - 1
    return torch.stack([value((index < n) | last) - value(index < n) for n in range(1, len(z))])


@pytest.mark.parametrize(
    "f",
    [
        sk.GraphCut(RBF, lam=0.6),  # a graph cut is submodular only for non-negative similarities
        *(sk.FacilityLocation(s) for s in SIMILARITIES),
        *(sk.LogDet(s, jitter=0.1) for s in POSITIVE_DEFINITE),
    ],
    ids=describe,
)
def test_a_row_adds_less_to_a_larger_set(backend, f):
    for seed in SEEDS:
        z = (randn(10, 4, seed=seed) / 2).to(backend.device)
        assert (gains(f, z).diff() <= ROUNDING).all()


@pytest.mark.parametrize("f", calls.RBF_FUNCTIONS, ids=describe)
def test_total_correlation_is_not_negative(backend, f):
    for seed in SEEDS:
        z, labels = random_batch(calls.per_class(f), seed, backend.device)
        assert sk.total_correlation(f, z, labels) >= -ROUNDING


@pytest.mark.parametrize("lam", [0.0, 1.0, 7.5])
@pytest.mark.parametrize("similarity", SIMILARITIES, ids=literal.kind)
def test_graph_cut_total_correlation_is_twice_the_cut_whatever_lam_is(backend, similarity, lam):
    f = sk.GraphCut(similarity, lam=lam)
    z, labels = random_batch(calls.per_class(f), 1, backend.device)
    cut = literal.mutual_information(f, z, labels)
    assert_close(sk.total_correlation(f, z, labels), 2 * cut, 1e-10)
