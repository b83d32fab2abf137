"""Accuracy in half precision, and where the fast forms of the formulas cancel."""

import calls
import literal
import pytest
import torch
from accuracy import GRADIENT_TOLERANCE, Expected, assert_close, assert_matches_formula
from batches import draw, randn, shuffled_labels
from calls import CALLS, EVERY_COMBINATION, RBF, SCALARS, each

import simkernels as sk

# Calls that depend on the differences of rows alone, so that moving the rows changes nothing.
BY_DISTANCE = [
    call
    for call in EVERY_COMBINATION
    if literal.kind(call.similarity) not in ("Dot", "Cosine") and not call.normalizes
]
SIZES = (35, 3, 21, 11)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each(CALLS)
def test_half_precision_rows_are_accumulated_in_float32(backend, call, dtype):
    assert_matches_formula(call, *draw(call, dtype=dtype, device=backend.device))


@each(CALLS)
def test_autocast_does_not_lower_the_precision(backend, call):
    def under_autocast(z, labels):
        with torch.autocast(z.device.type, dtype=torch.bfloat16):
            return call.run(z, labels)

    z, labels = draw(call, device=backend.device)
    Expected.of(call, z, labels).check(under_autocast, z, labels)


@each([calls.sim_loss(f, ti_weight=1e-8) for f in calls.RBF_FUNCTIONS])
def test_a_loss_scale_rescues_a_gradient_too_small_for_float16(backend, call):
    z, labels = draw(call, dtype=torch.float16, device=backend.device)
    exact = z.double().requires_grad_()
    (2.0**22 * call.formula(exact, labels)).backward()
    (2.0**22 * call.run(z.requires_grad_(), labels)).backward()
    assert_close(z.grad, exact.grad, GRADIENT_TOLERANCE[torch.float16], what="gradient")


@each(SCALARS)
def test_float64_rows_keep_their_precision(backend, call):
    assert_matches_formula(call, *draw(call, dtype=torch.float64, device=backend.device))


@each(BY_DISTANCE)
def test_rows_far_from_the_origin_stay_accurate(backend, call):
    assert_matches_formula(call, *draw(call, SIZES, centres=3000.0, device=backend.device))


@pytest.mark.parametrize("clusters_are_classes", [True, False], ids=["by_class", "mixed"])
@each(BY_DISTANCE)
def test_tight_clusters_far_apart_stay_accurate(backend, call, clusters_are_classes):
    cluster = shuffled_labels(SIZES, seed=0 if clusters_are_classes else 1).unique(
        return_inverse=True
    )[1]
    centres = 100 * randn(len(SIZES), 5, seed=7)[cluster]
    assert_matches_formula(call, *draw(call, SIZES, centres=centres, device=backend.device))


@pytest.mark.parametrize("spread", [2, 4, 8, 16, 32])
@each([calls.total_information(f) for f in calls.RBF_FUNCTIONS])
def test_accuracy_holds_on_both_sides_of_the_switch_to_direct_differences(target, call, spread):
    centres = spread * literal.unit_rows(randn(3, 16, seed=7))[torch.arange(sum(SIZES)) % 3]
    assert_matches_formula(call, *draw(call, SIZES, 16, centres=centres, device=target.device))


@pytest.mark.parametrize("gap", [1e-2, 1e-5])
@each(BY_DISTANCE)
def test_near_duplicates_stay_accurate(backend, call, gap):
    z, labels = draw(call, device=backend.device)
    twins = z + gap * randn(*z.shape, seed=5).to(z)
    assert_matches_formula(call, torch.cat([z, twins]), torch.cat([labels, labels + 1]))


@pytest.mark.parametrize("squared", [False, True])
def test_the_distance_between_near_duplicates_is_accurate_entry_by_entry(target, squared):
    x = randn(40, 19).float().to(target.device)
    y = x + 1e-4 * randn(40, 19, seed=1).to(x)
    got = sk.ops.pairwise_distances(x, y, squared=squared).diagonal()
    assert_close(got, literal.pairwise_distances(x, y, squared=squared).diagonal(), 1e-5)


@pytest.mark.parametrize("squared", [False, True])
def test_self_distance_is_exactly_zero_and_so_is_its_gradient(target, squared):
    x = (10 + randn(70, 19)).float().to(target.device).requires_grad_()
    diagonal = sk.ops.pairwise_distances(x, squared=squared).diagonal()
    diagonal.sum().backward()
    assert not diagonal.any()
    assert not x.grad.any()


def test_the_distance_between_equal_rows_is_zero_and_so_is_its_gradient(target):
    x = (10 + randn(70, 19)).float().to(target.device).requires_grad_()
    diagonal = sk.ops.pairwise_distances(x, x.detach().clone()).diagonal()
    diagonal.sum().backward()
    assert not diagonal.any()
    assert not x.grad.any()


def test_rbf_self_similarity_is_exactly_one(target):
    x = randn(70, 19).float().to(target.device)
    assert (sk.ops.pairwise_similarity(x, similarity=RBF).diagonal() == 1).all()


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 16), (torch.float64, 42)], ids=str)
def test_rbf_falls_all_the_way_to_zero(target, dtype, reach):
    x = torch.zeros(1, 1, dtype=dtype, device=target.device)
    y = torch.cat([torch.linspace(0, reach, 145), torch.tensor([1e3, 1e6, 1e12])])[:, None].to(x)
    got = sk.ops.pairwise_similarity(x, y, similarity=sk.RBF())
    want = literal.pairwise_similarity(x, y, similarity=sk.RBF())
    rtol = 1e-5 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(got.double(), want, rtol=rtol, atol=100 * torch.finfo(dtype).tiny)
    assert not got[0, -4:].any()


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e20, 1e30])
@each(calls.pairwise_distances(squared=False))
def test_distances_hold_where_their_squares_would_leave_float32(backend, call, scale):
    if backend.device != "cpu":
        pytest.skip("only rows on the CPU are checked for this")
    z, labels = draw(call)
    assert_matches_formula(call, scale * z, labels)
