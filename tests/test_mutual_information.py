"""What is particular to mutual information, and to the set functions that came with it."""

import calls
import literal
import pytest
import torch
from accuracy import assert_close, assert_matches_formula, value_and_gradient
from batches import draw, randn
from calls import COVARIANCE, DOT, FLVMI, RBF, SATURATED, SOFT_COVER, each, name_of
from test_footprint import LargestTensor

import simkernels as sk
from simkernels.backends import panels
from simkernels.functions.pairs import class_pairs, unions

FUNCTIONS = [*calls.RBF_FUNCTIONS, sk.LogDet(DOT, 0.5), SOFT_COVER, FLVMI, COVARIANCE, SATURATED]
each_function = pytest.mark.parametrize("f", FUNCTIONS, ids=name_of)


@each_function
def test_the_information_of_two_sets_matches_the_formula(backend, f):
    a, b = (randn(n, 4, seed=n).to(backend.device).requires_grad_() for n in (9, 6))
    got, want = sk.set_mutual_information(f, a, b), literal.set_mutual_information(f, a, b)
    assert_close(got, want, 1e-10)
    for pair in zip(*(torch.autograd.grad(v, (a, b)) for v in (got, want)), strict=True):
        assert_close(*pair, 1e-10, what="gradient")


def test_an_empty_set_is_refused():
    with pytest.raises(ValueError, match="a and b must not be empty"):
        sk.set_mutual_information(sk.GraphCut(RBF), torch.ones(3, 2), torch.ones(0, 2))


@pytest.mark.parametrize("width", [3, 20], ids=["tall", "wide"])
@each([make(f) for f in FUNCTIONS for make in (calls.mutual_information, calls.per_pair)])
def test_small_pieces_give_the_same_result(backend, call, width, monkeypatch):
    for module in (panels, class_pairs):
        monkeypatch.setattr(module, "piece_entries", lambda rows: 10 * width if width > 3 else 20)
    assert_matches_formula(call, *draw(call, width=width, device=backend.device))


@pytest.mark.parametrize("entries", [100, 10**6])
@pytest.mark.parametrize("make", [calls.mutual_information, calls.per_pair])
@pytest.mark.parametrize("similarity", calls.POSITIVE_DEFINITE, ids=literal.kind)
def test_unions_of_wide_rows_match_the_formula(backend, similarity, make, entries, monkeypatch):
    monkeypatch.setattr(class_pairs, "piece_entries", lambda rows: entries)
    monkeypatch.setattr(unions, "FEW_ENTRIES", 0)
    call = make(sk.LogDet(similarity, 0.1))
    assert_matches_formula(call, *draw(call, (5, 1, 9, 4, 6), 260, device=backend.device))


@pytest.mark.large
def test_the_information_of_well_separated_wide_classes_keeps_its_digits(backend, monkeypatch):
    monkeypatch.setattr(unions, "FEW_ENTRIES", 0)
    labels = torch.arange(256) % 16
    z = (randn(16, 256)[labels] + 0.5 * randn(256, 256, seed=1)) / 16
    call = calls.mutual_information(sk.LogDet(sk.RBF(1.0), 1e-2))
    got = value_and_gradient(call.run, z.float().to(backend.device), labels)[1]
    want = value_and_gradient(call.formula, z.float().double(), labels)[1]
    assert_close(got, want, 1e-4, what="gradient")  # of the result, not of the terms that cancel


def test_a_singular_union_of_wide_rows_is_named(backend, monkeypatch):
    monkeypatch.setattr(unions, "FEW_ENTRIES", 0)
    z = torch.eye(300, device=backend.device)[[0, 1, 2, 3, 4, 5, 6, 4]]
    with pytest.raises(ValueError, match=r"class 7 and class 9 together.*jitter"):
        sk.mutual_information(sk.LogDet(RBF, jitter=0), z, [2, 2, 2, 5, 7, 7, 8, 9])


@pytest.mark.parametrize("temperature", [0.024, 0.026, 1e4])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (30, 2, 11)], ids=str)
def test_a_soft_maximum_holds_with_and_without_subtracting_its_peak(target, sizes, temperature):
    f = sk.FacilityLocation(RBF, temperature)
    for call in (calls.total_information(f), calls.per_pair(f)):
        assert_matches_formula(call, *draw(call, sizes, device=target.device))


@pytest.mark.large
@pytest.mark.parametrize("f", [sk.LogDet(RBF), sk.LogDet(DOT), COVARIANCE], ids=name_of)
def test_the_unions_are_never_all_held_at_once(backend, f, monkeypatch):
    monkeypatch.setattr(class_pairs, "piece_entries", lambda rows: 2 * rows.numel())
    z = randn(400, 8).to(backend.device).requires_grad_()
    with LargestTensor() as largest:
        sk.mutual_information(f, z, torch.arange(400) % 40).backward()
    assert largest.entries < 39 * z.numel() / 4  # all unions together hold each row 39 times


def test_a_term_with_weight_zero_is_not_computed(backend):
    # The two classes are one row twice, so only their union is singular.
    z, f = torch.ones(2, 3, device=backend.device), sk.LogDet(RBF, jitter=0)
    assert sk.SIMLoss(f, mi_weight=0.0)(z, [4, 7]).item() == 0
    with pytest.raises(ValueError, match=r"class 4 and class 7 together.*jitter"):
        sk.SIMLoss(f, mi_weight=1.0)(z, [4, 7])


def test_covariance_needs_no_jitter_for_classes_with_enough_rows(backend):
    for make in (calls.total_information, calls.per_class, calls.mutual_information):
        call = make(sk.CovarianceLogDet(jitter=0))
        assert_matches_formula(call, *draw(call, (9, 30, 12), device=backend.device))
    with pytest.raises(ValueError, match=r"class 5 .*jitter"):
        call.run(*draw(call, (9, 4, 12), device=backend.device))


def test_covariance_with_its_default_jitter_is_accurate_on_float32_rows(backend):
    call = calls.sim_loss(sk.CovarianceLogDet(), ti_weight=1.0, mi_weight=0.5)
    assert_matches_formula(call, *draw(call, (3, 30, 12), width=16, device=backend.device))


@pytest.mark.parametrize("temperature", [1e-3, 1e3])
def test_a_soft_maximum_holds_at_extreme_temperatures(backend, temperature):
    call = calls.total_information(sk.FacilityLocation(DOT, temperature))
    assert_matches_formula(call, *draw(call, dtype=torch.float64, device=backend.device))


@pytest.mark.parametrize("alpha", [0.01, 0.2, 0.6, 2.0])
def test_coverage_holds_from_all_saturated_to_none(backend, alpha):
    call = calls.sim_loss(sk.SaturatedCoverage(RBF, alpha), ti_weight=0.5, mi_weight=1.0)
    assert_matches_formula(call, *draw(call, device=backend.device))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sk.FacilityLocation(RBF, temperature=0.1, mi="flvmi"), "hard maximum"),
        (lambda: sk.FacilityLocation(RBF, mi="FLQ"), "mi must be one of"),
        (lambda: sk.FacilityLocation(RBF, temperature=-1), "temperature"),
        (lambda: sk.SaturatedCoverage(sk.Cosine(), 0.1), "similarity.*RBF"),
        (lambda: sk.SaturatedCoverage(RBF, -0.1), "alpha"),
        (lambda: sk.CovarianceLogDet(-1e-6), "jitter"),
        (lambda: sk.SIMLoss(SATURATED, mi_weight=float("nan")), "mi_weight"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()
