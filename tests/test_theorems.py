"""The paper's six theorems, on seeded random data and through the public API.

test_classical.py checks the classical side of each identity against NumPy.
"""

import math

import pytest
import torch
from accuracy import assert_close
from batches import randn, shuffled_labels

import simkernels as sk
from simkernels import analysis

TOLERANCE = 1e-10
WIDTH = 4
COUNTS = torch.tensor([40.0, 9, 23, 15], dtype=torch.float64)


@pytest.fixture(params=range(3), ids="seed{}".format)
def seed(request):
    return request.param


@pytest.fixture
def batch(backend, seed):
    """Uneven Gaussian classes, each with a mean and a covariance of its own."""
    labels = shuffled_labels(COUNTS.long().tolist(), seed)
    classes = labels.unique(return_inverse=True)[1]
    shapes = torch.eye(WIDTH) + 0.2 * randn(len(COUNTS), WIDTH, WIDTH, seed=seed + 10)
    noise = (shapes[classes] @ randn(len(labels), WIDTH, 1, seed=seed))[..., 0]
    return (noise + 2 * randn(len(COUNTS), WIDTH, seed=seed + 20)[classes]).to(
        backend.device
    ), labels


def modes(centres, sizes, radius, seed):
    """Rows at `radius` from each centre."""
    directions = torch.nn.functional.normalize(randn(sum(sizes), centres.shape[1], seed=seed))
    return centres.repeat_interleave(torch.tensor(sizes), dim=0) + radius * directions


def rbf_range(distances, slack, tau):
    """The least and the greatest RBF similarity at distances known to within `slack`."""
    extremes = (distances + slack, (distances - slack).clamp(min=0))
    return [torch.exp(-(extreme**2) / (2 * tau**2)) for extreme in extremes]


@pytest.mark.parametrize("shift", [0.0, 50.0])
def test_theorem_1_graph_cut_recovers_within_class_variance(batch, shift):
    """With the sign of Eq. 71; Eq. 23 has the other."""
    f = sk.GraphCut(sk.ShiftedEuclidean(shift), lam=0.0)
    scatters = analysis.within_class_variance(*batch, per_class=True).cpu()
    want = 2 * COUNTS * scatters - shift * COUNTS**2
    assert_close(sk.total_information(f, *batch, per_class=True), want, TOLERANCE)
    assert_close(sk.total_information(f, *batch), want.sum(), TOLERANCE)


@pytest.mark.parametrize("jitter", [1e-2, 1e-4, 1e-6])
def test_theorem_2_logdet_tends_to_generalized_variance(batch, jitter):
    """Eq. 77. Each eigenvalue e of Z^T Z adds log(1 + jitter / e), which brackets the gap."""
    z, labels = batch[0].clone(), batch[1]
    ratios = []
    for label in labels.unique():
        z[labels == label] -= z[labels == label].mean(0)
        ratios.append(jitter / torch.linalg.svdvals(z[labels == label].cpu()) ** 2)
    ratios = torch.stack(ratios)
    logdets = sk.total_information(sk.LogDet(sk.Dot(), jitter), z, labels, per_class=True).cpu()
    limit = WIDTH * COUNTS.log() + analysis.generalized_variance(*batch, per_class=True).cpu()
    gap = logdets - (COUNTS - WIDTH) * math.log(jitter) - limit
    assert (gap > ratios.sum(1) / 2).all() and (gap < ratios.sum(1) + TOLERANCE).all()


def influence(size, total, distance, radius, tau, seed, device):
    """Eq. 88 for a compact class, with all other rows in three classes `distance` away."""
    sizes = [size, 20, 30, total - size - 50]
    directions = torch.nn.functional.normalize(randn(3, WIDTH, seed=seed + 10))
    centres = torch.cat([torch.zeros(1, WIDTH), distance * directions])
    z, labels = modes(centres, sizes, radius, seed), torch.repeat_interleave(torch.tensor(sizes))
    f = sk.FacilityLocation(sk.RBF(tau))
    return sk.total_information(f, z.to(device), labels, per_class=True)[0].item() - size


@pytest.mark.parametrize("size", [5, 120])
def test_theorem_3_a_class_weighs_as_much_as_the_rows_outside_it(backend, seed, size):
    """Eq. 38."""
    low, high = rbf_range(torch.tensor(2.0), slack=0.02, tau=1.5)
    assert low < influence(size, 200, 2.0, 0.01, 1.5, seed, backend.device) / (200 - size) < high


def test_theorem_3_a_rare_class_needs_a_wider_margin_for_the_same_influence(backend, seed):
    """Eq. 40."""
    tau, total, rare, common, margin, radius = 1.5, 200, 5, 120, 2.0, 1e-4
    wider = math.sqrt(margin**2 + 2 * tau**2 * math.log((total - rare) / (total - common)))
    first = influence(rare, total, wider, radius, tau, seed, backend.device)
    second = influence(common, total, margin, radius, tau, seed, backend.device)
    # A distance is off by at most 2 radius, and log s falls by distance / tau^2 for each unit.
    assert abs(math.log(first / second)) < 2 * radius * (wider + margin + 2 * radius) / tau**2


@pytest.mark.parametrize("shift", [0.0, 50.0])
def test_theorem_4_weighted_ti_plus_gcmi_is_minus_the_mean_separation(batch, shift):
    """Eq. 48, in which both factors are 1 and the shift cancels."""
    f = sk.GraphCut(sk.ShiftedEuclidean(shift), lam=0.0)
    weights = (COUNTS.sum() - COUNTS) / (2 * COUNTS)
    ti = weights @ sk.total_information(f, *batch, per_class=True).cpu()
    want = -analysis.mean_separation(*batch, weighted=True)
    assert_close(ti + sk.mutual_information(f, *batch).cpu(), want, TOLERANCE)


def test_theorem_4_is_a_plain_simloss_for_balanced_classes(backend, seed):
    """Eq. 107."""
    z, labels = randn(60, WIDTH, seed=seed).to(backend.device), shuffled_labels([12] * 5, seed)
    loss = sk.SIMLoss(sk.GraphCut(sk.ShiftedEuclidean(), lam=0.0), (5 - 1) / 2, mi_weight=1.0)
    assert_close(loss(z, labels), -analysis.mean_separation(z, labels, weighted=True), TOLERANCE)


def test_theorem_5_logdet_mi_falls_with_mahalanobis_separation(batch):
    """Eqs. 116 and 117, which spell out the covariances that Eq. 55 calls constant."""
    z, labels = batch[0].cpu(), batch[1]
    covariances = torch.stack([z[labels == label].T.cov(correction=0) for label in labels.unique()])
    p = COUNTS[:, None] / (COUNTS[:, None] + COUNTS)  # [K, K], and q is its transpose
    pooled = p[..., None, None] * covariances[:, None] + p.T[..., None, None] * covariances
    volumes = analysis.generalized_variance(z, labels, per_class=True)
    separations = analysis.mahalanobis_separation(z, labels, per_pair=True)
    want = volumes[:, None] + volumes - pooled.logdet() - (p * p.T * separations).log1p()
    got = sk.mutual_information(sk.CovarianceLogDet(jitter=0.0), *batch, per_pair=True)
    assert_close(got, want.fill_diagonal_(0), TOLERANCE)


@pytest.mark.parametrize("radius", [1e-1, 1e-3, 1e-5])
def test_theorem_6_flqmi_counts_only_the_nearest_modes(backend, seed, radius):
    """Eqs. 60 and 61, within the bounds of Eq. 127."""
    tau, sizes_a, sizes_b = 2.0, [30, 5, 12], [7, 20, 3, 9]
    centres_a, centres_b = randn(3, WIDTH, seed=seed + 10), randn(4, WIDTH, seed=seed + 20)
    a = modes(centres_a, sizes_a, radius, seed).to(backend.device)
    b = modes(centres_b, sizes_b, radius, seed + 30).to(backend.device)
    distances = torch.cdist(centres_a, centres_b)
    nearest = torch.cat([distances.amin(1), distances.amin(0)])
    weights = torch.tensor(sizes_a + sizes_b, dtype=torch.float64)
    low, high = rbf_range(nearest, 2 * radius, tau)
    flqmi = sk.set_mutual_information(sk.FacilityLocation(sk.RBF(tau)), a, b)
    assert weights @ low < flqmi.item() < weights @ high

    labels = [0] * len(a) + [1] * len(b)
    coverage = analysis.nearest_mode_coverage(torch.cat([a, b]), labels, sk.RBF(tau))
    assert_close(coverage[0, 1] + coverage[1, 0], flqmi, TOLERANCE)
