"""Each call gives the value and the gradient of its formula."""

import math

import calls
import pytest
import torch
from accuracy import Expected, assert_close, assert_matches_formula
from batches import draw
from calls import CALLS, EVERY_COMBINATION, RBF, each

import simkernels as sk


@each(EVERY_COMBINATION)
def test_value_and_gradient_match_the_formula(backend, call):
    z, labels = draw(call, (37, 1, 18, 2, 9), width=11, device=backend.device)
    expected = Expected.of(call, z, labels)
    expected.check(call.run, z, labels)
    expected.check(call.run, z.double(), labels)


@each(CALLS)
def test_gradient_matches_finite_differences(backend, call):
    z, labels = draw(call, (4, 1, 2), width=3, dtype=torch.float64, device=backend.device)
    assert torch.autograd.gradcheck(lambda rows: call.run(rows, labels), z.requires_grad_())


@each(
    [
        calls.total_information(sk.GraphCut(RBF, lam=0)),
        calls.total_information(sk.GraphCut(sk.Dot(), lam=0)),
        calls.total_information(sk.GraphCut(sk.RBF(tau=3), lam=2)),
        calls.total_information(sk.GraphCut(sk.ShiftedEuclidean(shift=-4.0))),
        calls.total_information(sk.FacilityLocation(sk.RBF(tau=0.3))),
        calls.total_information(sk.LogDet(RBF, jitter=0)),
        calls.total_information(sk.LogDet(sk.Cosine(), jitter=0)),
        calls.total_information(sk.LogDet(sk.Dot(), jitter=100.0)),
        calls.sim_loss(sk.FacilityLocation(RBF), ti_weight=0.25),
        calls.sim_loss(sk.LogDet(RBF), ti_weight=-2),
        calls.sim_loss(sk.GraphCut(RBF), ti_weight=0.0),
        calls.default_loss(sk.GraphCutLoss(variance_weight=0)),
        calls.default_loss(sk.FacilityLocationLoss(variance_weight=0)),
        calls.default_loss(sk.LogDetLoss(lam=1, variance_weight=0)),
    ]
)
def test_parameters_at_the_ends_of_their_range_match_the_formula(backend, call):
    assert_matches_formula(call, *draw(call, width=40, device=backend.device))


def test_defaults_are_the_documented_ones():
    assert sk.RBF().tau == 1.0
    assert sk.ShiftedEuclidean().shift == 0.0
    assert sk.GraphCut(RBF).lam == 1.0
    assert sk.LogDet(RBF).jitter == 1e-3


@pytest.mark.parametrize(
    ("similarity", "expected"),
    [
        (sk.Dot(), -12.0),
        (sk.Cosine(), -0.6),
        (sk.RBF(tau=5.0), math.exp(-65 / 50)),
        (sk.ShiftedEuclidean(shift=2.0), -63.0),
    ],
    ids=repr,
)
def test_similarity_of_two_rows_worked_by_hand(backend, similarity, expected):
    x, y = torch.tensor([[[3.0, 4.0]], [[-4.0, 0.0]]], device=backend.device)
    got = sk.ops.pairwise_similarity(x, y, similarity=similarity)
    assert got.item() == pytest.approx(expected, rel=1e-5)


def test_a_maximum_is_not_floored_at_zero(target):
    z = torch.tensor([[1.0], [2.0], [-3.0]], device=target.device)
    assert sk.ops.class_max(z, [0, 0, 1], sk.Dot()).tolist() == [[2, -3], [4, -6], [-3, 9]]
    assert sk.total_information(sk.FacilityLocation(sk.Dot()), z, [0, 0, 1]).item() == 3


def test_a_tied_maximum_gets_a_valid_subgradient(target):
    z = torch.tensor([[0.0], [1.0], [-1.0]], device=target.device, requires_grad=True)
    sk.ops.class_max(z, [0, 1, 1], sk.ShiftedEuclidean())[0, 1].backward()
    # Row 1 takes a share w of the pull from row 0, and row 2 takes the rest.
    w = -z.grad[1].item() / 2
    assert 0 <= w <= 1
    assert z.grad.flatten().tolist() == pytest.approx([4 * w - 2, -2 * w, 2 - 2 * w], abs=1e-6)


def test_graph_cut_with_shifted_euclidean_recovers_within_class_variance(backend):
    f = sk.GraphCut(sk.ShiftedEuclidean(), lam=0.0)
    z, labels = draw(calls.per_class(f), device=backend.device)
    classes = [z[labels == label].double() for label in labels.unique()]
    want = torch.stack([2 * len(c) ** 2 * c.var(0, correction=0).sum() for c in classes])
    assert_close(sk.total_information(f, z, labels, per_class=True), want, 1e-5)
