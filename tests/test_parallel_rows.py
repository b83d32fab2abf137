"""Rows that all point nearly one way, as those of an untrained deep network do."""

import calls
import pytest
import torch
from accuracy import assert_close, assert_matches_formula, value_and_gradient
from batches import draw, randn
from calls import COSINE, DOT, each

import simkernels as sk
from simkernels.backends import panels
from simkernels.ops import matches, retry

LABELS = torch.arange(96) % 6


def untrained(layers: int, seed: int = 0) -> torch.Tensor:
    """The outputs of a ReLU network with about torch's initial weights."""
    x = randn(len(LABELS), 32, seed=seed)
    for layer in range(layers):
        weights = randn(33, 32, seed=100 * seed + layer + 1) / (3 * 32) ** 0.5
        x = (x.relu() if layer else x) @ weights[1:] + weights[0]
    return x.float()


def best_matches(similarity) -> list[calls.Call]:
    f, flvmi = sk.FacilityLocation(similarity), sk.FacilityLocation(similarity, mi="flvmi")
    return [
        calls.class_max(similarity),
        *(make(f) for make in [calls.total_information, calls.per_class, calls.total_correlation]),
        *(make(g) for make in [calls.mutual_information, calls.per_pair] for g in [f, flvmi]),
    ]


def assert_gradient_within(tolerance, call, z):
    gradient = value_and_gradient(call.run, z, LABELS)[1]
    want = value_and_gradient(call.formula, z.cpu().double(), LABELS)[1]
    assert_close(gradient, want, tolerance, what="gradient")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Nothing may be read from the rows."""
    for module in (retry, matches):
        monkeypatch.setattr(module, "host_entries", lambda rows: None)


@pytest.mark.parametrize("layers", [10, 14])
@each(
    [
        *best_matches(COSINE),
        *best_matches(DOT),
        *calls.DEFAULT_LOSSES,
        calls.supcon(),
        calls.total_information(sk.GraphCut(COSINE)),
        *calls.pairwise_similarity(COSINE),
    ]
)
def test_on_the_cpu_the_gradient_is_that_of_float64(backend, call, layers):
    if backend.name == "triton":
        pytest.skip("only rows on the CPU are checked for this")
    assert_gradient_within(1e-7, call, untrained(layers))


@pytest.mark.usefixtures("as_on_a_gpu")
@each([*best_matches(COSINE), *best_matches(sk.RBF())])
def test_the_winners_are_right_in_float32_too(backend, call):
    assert_gradient_within(1e-4, call, untrained(10).to(backend.device))


@each(best_matches(COSINE))
def test_the_winners_are_right_in_each_of_two_bundles(backend, call):
    z = torch.where(torch.arange(len(LABELS))[:, None] < 48, untrained(10), untrained(10, seed=1))
    assert_gradient_within(1e-4, call, z.to(backend.device))


@pytest.mark.parametrize("entries", [30, 10**6])
@each(best_matches(COSINE))
def test_a_zero_row_is_the_best_match_of_rows_that_point_away(backend, call, entries, monkeypatch):
    monkeypatch.setattr(panels, "piece_entries", lambda rows: entries)
    z, labels = draw(call, (2, 9, 3, 7), device=backend.device)
    z[torch.where(labels == labels.min())[0][0]] = 0
    assert_matches_formula(call, z, labels)
