"""The information between classes keeps its digits however little of it there is."""

import functools
from itertools import combinations

import calls
import literal
import mpmath
import pytest
import torch
from accuracy import GRADIENT_TOLERANCE, VALUE_TOLERANCE, assert_close, value_and_gradient
from batches import draw, randn, shuffled_labels
from calls import each

import simkernels as sk
from simkernels.functions.pairs import class_pairs, unions

MEASURES = [calls.mutual_information, calls.per_pair, calls.total_correlation]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def separated(sizes, width, apart, spread):
    """Float32 rows around the corners of a simplex whose edges have the length `apart`."""
    labels = shuffled_labels(sizes).unique(return_inverse=True)[1]
    noise = spread * randn(len(labels), width) / width**0.5
    return (apart / 2**0.5 * torch.eye(width)[labels] + noise).float(), labels


def assert_matches_the_result(call, z, labels, value_tolerance=1e-5, gradient_tolerance=1e-4):
    """The errors are taken against the result, and not against the terms that cancel in it."""
    value, gradient = value_and_gradient(call.run, z, labels)
    want, wanted_gradient = value_and_gradient(call.formula, z.cpu().double(), labels)
    assert_close(value, want, value_tolerance)
    assert_close(gradient, wanted_gradient, gradient_tolerance, what="gradient")


@pytest.mark.parametrize("spread", [0.3, 1.0])
@pytest.mark.parametrize("apart", [3, 4])
@each(
    [
        *(make(sk.LogDet(sk.RBF())) for make in MEASURES),
        calls.sim_loss(sk.LogDet(sk.RBF()), ti_weight=1e-7, mi_weight=-2.0),
    ]
)
def test_float32_rows_get_the_information_of_float64(backend, call, apart, spread):
    z, labels = separated((16, 9, 16, 12), 32, apart, spread)
    assert_matches_the_result(call, z.to(backend.device), labels)


def test_the_information_of_two_far_sets_keeps_its_digits(backend):
    z, labels = separated((16, 9), 32, 4, 0.3)
    call = calls.mutual_information(f := sk.LogDet(sk.RBF()))
    a, b = z[labels == 0].to(backend.device), z[labels == 1].to(backend.device)
    assert_close(sk.set_mutual_information(f, a, b), call.formula(z, labels), 1e-5)


def test_separated_wide_rows_keep_their_digits_in_blocks_of_one_matrix(backend, monkeypatch):
    monkeypatch.setattr(unions, "FEW_ENTRIES", 0)
    z, labels = separated((5, 1, 9, 4), 260, 4, 0.5)
    for make in MEASURES[:2]:
        assert_matches_the_result(make(sk.LogDet(sk.RBF())), z.to(backend.device), labels)


@pytest.mark.parametrize("apart", [5, 1e3])
@each([make(sk.CovarianceLogDet()) for make in MEASURES])
def test_the_covariance_of_separated_classes_keeps_its_digits(backend, call, apart):
    z, labels = separated((16, 9, 12), 6, apart, 0.3)
    assert_matches_the_result(call, z.to(backend.device), labels)


# Past float64: the formula in 150 digits, and its slope along one direction.

DIGITS, STEP = 150, "1e-40"


def logdet_in_many_digits(f, rows):
    def similarity(x, y):
        if literal.kind(f.similarity) == "RBF":
            return mpmath.exp(-(mpmath.norm(x - y) ** 2) / (2 * mpmath.mpf(f.similarity.tau) ** 2))
        lengths = mpmath.norm(x) * mpmath.norm(y) if f.unit_length else 1
        return mpmath.fdot(x, y) / lengths

    block = mpmath.matrix([[similarity(x, y) for x in rows] for y in rows])
    return mpmath.log(mpmath.det(block + f.jitter * mpmath.eye(len(rows))))


@functools.cache
def exact(case: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The information of each pair of classes and then the total correlation, and their slopes."""
    f, (z, labels) = FAR[case]

    def measures(step):
        moves = zip(z.tolist(), randn(*z.shape, seed=5).tolist(), strict=True)
        rows = [mpmath.matrix(row) + step * mpmath.matrix(move) for row, move in moves]
        classes = [[rows[i] for i in torch.where(labels == c)[0]] for c in labels.unique()]
        value = functools.partial(logdet_in_many_digits, f)
        pairs = [value(a) + value(b) - value(a + b) for a, b in combinations(classes, 2)]
        return mpmath.matrix([*pairs, sum(map(value, classes)) - value(rows)])

    with mpmath.workdps(DIGITS):
        step = mpmath.mpf(STEP)
        ahead, behind = measures(step), measures(-step)
        both = (ahead + behind) / 2, (ahead - behind) / (2 * step)
        return tuple(torch.tensor(list(map(float, v)), dtype=torch.float64) for v in both)


def nearly_orthogonal(sizes, leak):
    """Each class has two columns of its own, and this much of the others."""
    labels = shuffled_labels(sizes).unique(return_inverse=True)[1]
    is_own = torch.arange(2 * len(sizes)) // 2 == labels[:, None]
    return (randn(*is_own.shape) * torch.where(is_own, 1, leak)).float(), labels


def with_one_close_pair(z, labels):
    return torch.where(labels[:, None] == 0, z + z[labels == 1][0] - z[labels == 0][1], z), labels


FAR = {
    "5 apart": (sk.LogDet(sk.RBF()), separated((4, 1, 6, 3, 2), 5, 5, 0.3)),
    "8 apart": (sk.LogDet(sk.RBF()), separated((4, 1, 6, 3, 2), 5, 8, 0.3)),
    "no jitter": (sk.LogDet(sk.RBF(), 0), separated((4, 3, 2), 5, 8, 1.0)),
    "one close pair": (sk.LogDet(sk.RBF()), with_one_close_pair(*separated((4, 3, 2), 5, 8, 1.0))),
    "tall Dot": (sk.LogDet(sk.Dot()), nearly_orthogonal((9, 2, 7), 1e-9)),
    "Cosine": (sk.LogDet(sk.Cosine(), 0.1), nearly_orthogonal((2, 1, 3), 1e-9)),
}


@each_dtype
@pytest.mark.parametrize("case", FAR)
def test_information_that_float64_would_round_away_is_exact(backend, case, dtype):
    f, (z, labels) = FAR[case]
    z, direction = z.to(backend.device, dtype).requires_grad_(), randn(*z.shape, seed=5)
    matrix = sk.mutual_information(f, z, labels, per_pair=True)
    pairs = matrix[tuple(torch.triu_indices(*matrix.shape, 1))]
    got = [*pairs, sk.total_correlation(f, z, labels), sk.mutual_information(f, z, labels)]
    values, slopes = (torch.cat([v, v[:-1].sum(0, keepdim=True)]) for v in exact(case))
    for value, want, slope in zip(got, values, slopes, strict=True):
        assert_close(value, want, VALUE_TOLERANCE[dtype])
        gradient = torch.autograd.grad(value, z, retain_graph=True)[0].cpu().double()
        size = gradient.norm().item()  # the slope along a random direction is about as large
        assert_close((gradient * direction).sum(), slope, GRADIENT_TOLERANCE[dtype], size, "slope")


@each_dtype
@each([make(sk.LogDet(sk.RBF())) for make in MEASURES])
def test_classes_that_share_nothing_have_no_information_and_no_gradient(backend, call, dtype):
    z, labels = separated((16, 9, 12), 32, 100, 1.0)
    value, gradient = value_and_gradient(call.run, z.to(backend.device, dtype), labels)
    assert not value.any()
    assert not gradient.any()


@pytest.mark.parametrize("entries", [100, 10**6])
@each([make(sk.LogDet(s, 0.1)) for make in MEASURES for s in calls.POSITIVE_DEFINITE])
def test_the_form_with_no_difference_holds_for_any_classes(backend, call, entries, monkeypatch):
    monkeypatch.setattr(sk.LogDet, "_least_share", lambda *_: 1e9)
    monkeypatch.setattr(class_pairs, "piece_entries", lambda rows: entries)
    z, labels = draw(call, (7, 1, 12, 2, 5, 6), dtype=torch.float64, device=backend.device)
    assert_matches_the_result(call, z, labels.cpu(), 1e-10, 1e-10)


@pytest.mark.parametrize("apart", [4, 5])
@each(
    [
        calls.total_correlation(sk.FacilityLocation(sk.RBF())),
        calls.total_correlation(sk.FacilityLocation(sk.RBF(), temperature=0.05)),
        calls.total_correlation(sk.SaturatedCoverage(sk.RBF(), 0.07)),
        calls.mutual_information(sk.SaturatedCoverage(sk.RBF(), 0.07)),
    ]
)
def test_coverage_between_separated_classes_keeps_its_digits(backend, call, apart):
    z, labels = separated((16, 9, 16, 12), 32, apart, 0.3)
    assert_matches_the_result(call, z.to(backend.device), labels)


@pytest.mark.parametrize("make", [sk.LogDet, sk.SaturatedCoverage])
def test_a_shift_is_refused_where_it_would_be_left_out(make):
    class Lifted(sk.RBF):
        shift = 1.0

    with pytest.raises(ValueError, match="no shift"):
        make(Lifted(), 0.1)
