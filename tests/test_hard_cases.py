"""Inputs and ways of calling on which a natural implementation gives a finite wrong number."""

import calls
import pytest
import torch
from accuracy import (
    Expected,
    assert_close,
    assert_matches_formula,
    upstream_for,
    value_and_gradient,
)
from batches import draw, randn
from calls import DOT, RBF, each
from literal import unit_rows
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import simkernels as sk


def trained(labels: torch.Tensor, width: int, spread: float) -> torch.Tensor:
    """Unit rows, each within about `spread` of its class's centre."""
    centres = unit_rows(randn(int(labels.max()) + 1, width, seed=1))[labels]
    return unit_rows(centres + spread * randn(len(labels), width) / width**0.5).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_pair_of_classes_exactly_at_the_cap_is_counted_once(backend, dtype):
    call = calls.mutual_information(sk.SaturatedCoverage(RBF, alpha=1.0))
    z, labels = draw(call, (20, 20), dtype=dtype, device=backend.device)
    Expected.of(call, z, labels).check_value(call.run(z, labels))


def test_a_setting_changed_before_backward_does_not_reach_the_gradient(backend):
    f = sk.LogDet(sk.RBF(1.0), jitter=0.5)
    call = calls.per_pair(f)
    z, labels = draw(call, device=backend.device)
    expected = Expected.of(call, z, labels)
    value = call.run(z.requires_grad_(), labels)
    f.similarity.tau = 2.0
    expected.check_gradient(torch.autograd.grad(value, z, upstream_for(value))[0])


@pytest.mark.large
@pytest.mark.parametrize(("classes", "spread"), [(10, 0.1), (10, 0.03), (256, 0.01)])
def test_supcon_stays_accurate_once_its_two_terms_nearly_cancel(backend, classes, spread):
    labels = torch.arange(512) % classes
    z = trained(labels, 128, spread).to(backend.device)
    assert_matches_formula(calls.supcon(), z, labels)


def test_supcon_is_never_negative(backend):
    labels = torch.arange(64) // 2
    assert sk.SupConLoss(0.03)(trained(labels, 128, 0.01).to(backend.device), labels) >= 0


@pytest.mark.large
@each([calls.total_information(sk.LogDet(s)) for s in (sk.Cosine(), sk.RBF())])
def test_a_large_tight_class_keeps_its_gradient_with_the_default_jitter(backend, call):
    labels = torch.zeros(300, dtype=torch.long)
    assert_matches_formula(call, trained(labels, 400, 0.3).to(backend.device), labels)


@pytest.mark.parametrize("rows", range(47, 51))
def test_a_constant_column_is_singular_whatever_the_class_size(backend, rows):
    z = randn(rows, 3).to(backend.device)
    z[:, 2] = 1.0
    with pytest.raises(ValueError, match="jitter"):
        sk.total_information(sk.CovarianceLogDet(jitter=0), z, [0] * rows)


def test_covariance_of_few_large_rows_follows_their_scale(backend):
    z, labels = randn(6, 20).to(backend.device), [0] * 6
    values = [
        sk.total_information(sk.CovarianceLogDet(), scale * z, labels) for scale in (1e4, 1e6)
    ]
    # Six rows span five directions, and the variance along each grows by 100 squared.
    assert_close(values[1] - values[0], 10 * z.new_tensor(100).log(), 1e-10)


def test_autocast_around_backward_does_not_lower_the_precision(backend):
    call = calls.per_pair(sk.LogDet(DOT, jitter=0.5))
    z, labels = draw(call, (20, 30, 25), device=backend.device)
    expected = Expected.of(call, z, labels)
    with torch.autocast(backend.device, torch.bfloat16):
        gradient = value_and_gradient(call.run, z, labels)[1]
    expected.check_gradient(gradient)


@each(calls.SCALARS)
def test_activation_checkpointing_runs_the_model_twice_only(backend, call):
    runs = []

    def model(z, labels):
        runs.append(None)
        return call.run(z.sin().asin(), labels)

    z, labels = draw(call, dtype=torch.float64, device=backend.device)
    z = z / z.abs().max() / 2
    Expected.of(call, z, labels).check(
        lambda *batch: checkpoint(model, *batch, use_reentrant=False), z, labels
    )
    assert len(runs) == 2


@pytest.mark.parametrize("similarity", [DOT, sk.ShiftedEuclidean()], ids=repr)
def test_the_cut_of_a_class_that_is_nearly_everything_stays_accurate(similarity):
    z, labels = (randn(20_000, 8) + 3).float(), (torch.arange(20_000) < 2).long()
    cut = sk.ops.pairwise_similarity(z[:2].double(), z[2:].double(), similarity=similarity).sum()
    got = sk.total_information(sk.GraphCut(similarity), z, labels, per_class=True)
    assert_close(got, cut.expand(2), 1e-5)


def test_score_graph_cut_keeps_rows_whose_sums_underflow_in_float32(backend):
    labels = torch.arange(40) % 4
    z = (8 * randn(4, 64, seed=1)[labels] + randn(40, 64)).float().to(backend.device)
    assert_matches_formula(calls.score(sk.score.GraphCut("rbf")), z, labels)


@pytest.mark.parametrize("scale", [1e-20, 1e19])
def test_the_euclidean_metric_does_not_depend_on_scale(backend, scale):
    call = calls.score(sk.score.GraphCut())
    z, labels = draw(call, device=backend.device)
    assert_matches_formula(call, scale * z, labels)


def test_dot_products_may_be_changed_in_place(backend):
    x = randn(5, 3).to(backend.device).requires_grad_()
    sk.ops.pairwise_similarity(x, similarity=DOT).fill_diagonal_(0).sum().backward()
    assert_close(x.grad, 2 * (x.sum(0) - x), 1e-10)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", ["trace", "func", "forward_mode"])
def test_a_transform_that_cannot_see_the_kernels_is_refused(transform):
    z, loss = randn(6, 3), lambda z: sk.GraphCutLoss()(z, [0, 0, 1, 1, 2, 2])
    with pytest.raises(RuntimeError, match="simkernels does not run under"):
        if transform == "trace":
            torch.jit._trace.trace(loss, z)  # no longer public, but exporters may still use it
        elif transform == "func":
            torch.func.grad(loss)(z)
        else:
            with forward_ad.dual_level():
                loss(forward_ad.make_dual(z, z))


def test_a_total_past_the_range_of_float32_is_not_finite(backend):
    z = torch.full((40, 3), 1e18, device=backend.device)
    value = sk.total_information(sk.GraphCut(sk.Dot()), z, torch.arange(40) % 2)
    assert value.dtype == torch.float32
    assert not value.isfinite()


@each(calls.CALLS)
def test_the_default_device_is_not_used(backend, call):
    z, labels = draw(call, device=backend.device)
    with torch.device("meta"):
        value = call.run(z.requires_grad_(), labels)
        (gradient,) = torch.autograd.grad(value.sum(), z)
    assert gradient.device == z.device
    assert torch.equal(value, call.run(z, labels))
