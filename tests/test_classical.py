"""The classical statistics, against NumPy statements of their definitions."""

import itertools
from functools import partial

import literal
import numpy as np
import pytest
import torch
from accuracy import assert_close
from batches import randn, shuffled_labels

import simkernels as sk
from simkernels import analysis

TOLERANCE = 1e-10
SIZES = (9, 30, 6, 14, 13)
CALLS = {
    "variance": partial(analysis.within_class_variance, per_class=True),
    "generalized": partial(analysis.generalized_variance, per_class=True, jitter=1e-3),
    "means": partial(analysis.mean_separation, weighted=True),
    "means_per_pair": partial(analysis.mean_separation, per_pair=True),
    "mahalanobis": partial(analysis.mahalanobis_separation, jitter=1e-3),
    "coverage": partial(analysis.nearest_mode_coverage, similarity=sk.RBF(1.5)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def draw(sizes=SIZES, width=4):
    labels = shuffled_labels(sizes)
    return randn(len(labels), width) * (1 + labels[:, None] / 5) + labels[:, None] / 3, labels


def classes_of(z, labels):
    return [z[labels == label].numpy() for label in labels.unique()]


def covariance(rows):
    return np.cov(rows.T, bias=True)


def check(got, want):
    assert got.dtype == torch.float64
    assert_close(got, torch.as_tensor(np.asarray(want)), TOLERANCE)


def test_two_squares_give_the_values_worked_by_hand():
    corners = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
    z, labels = np.concatenate([corners, 2 * corners + [5, 0]]), [0] * 4 + [1] * 4
    check(analysis.within_class_variance(z, labels), 8.0 + 32)
    check(analysis.generalized_variance(z, labels), np.log(16))
    check(analysis.mean_separation(z, labels), 25.0)
    check(analysis.mahalanobis_separation(z, labels), 25 / 2.5)
    coverage = analysis.nearest_mode_coverage(z, labels, sk.ShiftedEuclidean())
    check(coverage, [[0.0, -2 * (5 + 17)], [-2 * (5 + 37), 0]])


def test_within_class_variance_is_size_times_total_variance():
    z, labels = draw()
    want = [len(rows) * rows.var(0).sum() for rows in classes_of(z, labels)]
    check(analysis.within_class_variance(z, labels, per_class=True), want)


@pytest.mark.parametrize(("width", "jitter"), [(4, 0.0), (20, 0.1)])
def test_generalized_variance_is_the_logdet_of_each_covariance(width, jitter):
    z, labels = draw(width=width)
    matrices = [covariance(rows) + jitter * np.eye(width) for rows in classes_of(z, labels)]
    got = analysis.generalized_variance(z, labels, per_class=True, jitter=jitter)
    check(got, np.linalg.slogdet(matrices).logabsdet)


def check_pairs(call, z, labels, formula):
    classes = classes_of(z, labels)
    want = np.array([[formula(a, b) for b in classes] for a in classes])
    check(call(z, labels, per_pair=True), want)
    check(call(z, labels), want.sum() / 2)


@pytest.mark.parametrize("weighted", [False, True])
def test_mean_separation_is_the_squared_distance_between_means(backend, weighted):
    def formula(a, b):
        return (len(a) * len(b) if weighted else 1) * np.square(a.mean(0) - b.mean(0)).sum()

    check_pairs(partial(analysis.mean_separation, weighted=weighted), *draw(), formula)


# At the larger width the pairs go in more than one chunk.
@pytest.mark.parametrize(("width", "jitter"), [(4, 0.0), (340, 0.1)])
def test_mahalanobis_separation_pools_each_pair_by_size(width, jitter):
    def formula(a, b):
        pooled = (len(a) * covariance(a) + len(b) * covariance(b)) / (len(a) + len(b))
        gap = a.mean(0) - b.mean(0)
        return gap @ np.linalg.solve(pooled + jitter * np.eye(width), gap)

    call = partial(analysis.mahalanobis_separation, jitter=jitter)
    check_pairs(call, *draw(width=width), formula)


@pytest.mark.parametrize(
    "similarity", [sk.RBF(1.5), sk.Cosine(), sk.Dot(), sk.ShiftedEuclidean(0.3)], ids=repr
)
def test_coverage_sums_each_rows_best_match_in_the_other_class(backend, similarity):
    z, labels = draw()
    s = literal.pairwise_similarity(z, similarity=similarity)
    masks = [labels == label for label in labels.unique()]
    want = [s[a][:, b].amax(1).sum() for a, b in itertools.product(masks, masks)]
    got = analysis.nearest_mode_coverage(z.to(backend.device), labels, similarity)
    check(got.flatten(), want)


@each_call
def test_any_layout_of_the_same_rows_gives_the_same_result(call):
    z, labels = draw()
    z = z.half()
    want, array = call(z.double(), labels), z.numpy()
    check(call(z, labels), want)
    check(call(array[::-1], labels.tolist()[::-1]), want)
    check(call(np.broadcast_to(array.astype(">f4"), array.shape), labels.numpy()), want)
    check(call(torch.cat([z, 9 * z[:3]]), [*labels.tolist(), -100, -100, -100]), want)
    check(call(array.reshape(4, 18, 4), None), call(z, torch.arange(4).repeat_interleave(18)))


@each_call
def test_rows_far_from_the_origin_lose_no_accuracy(call):
    z, labels = draw()
    z = z.float().double()  # so that the move is exact
    check(call(z + 2.0**20, labels), call(z, labels))


@each_call
def test_the_gradient_matches_finite_differences(call):
    z, labels = draw((4, 3, 5), width=2)
    assert torch.autograd.gradcheck(lambda rows: call(rows, labels), z.requires_grad_())


@each_call
@pytest.mark.parametrize("labels", [[], [3], [3, 3, 3], [1, 2, 3], [-100, -100]], ids=str)
def test_a_degenerate_batch_gives_a_finite_value_and_gradient(call, labels):
    z = randn(len(labels), 4).requires_grad_()
    value = call(z, labels)
    assert value.isfinite().all()
    assert torch.autograd.grad(value.sum(), z)[0].isfinite().all()


@each_call
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_gives_no_finite_number(call, bad):
    z, labels = draw()
    z[5, 1] = bad
    assert not call(z, labels).isfinite().any()


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (analysis.generalized_variance, "class 5"),
        (analysis.mahalanobis_separation, "class 5 and class 8 together"),
    ],
)
def test_a_singular_covariance_is_named(call, culprit):
    with pytest.raises(ValueError, match=f"{culprit} is not positive definite.*jitter=0"):
        call(*draw((20, 3, 2)))


@each_call
@pytest.mark.parametrize(
    ("z", "labels", "error", "words"),
    [
        ([[1.0]], [0], TypeError, "embeddings .* got list"),
        (np.array([["a"]]), [0], TypeError, "embeddings .* got an array of <U1"),
        (torch.ones(2, 2, dtype=torch.int64), [0, 1], TypeError, "embeddings .* got torch.int64"),
        (np.ones(3), [0, 1, 2], ValueError, r"embeddings .* got shape \[3\]"),
        (np.ones((3, 2)), [0, 1], ValueError, "labels has 2 entries"),
    ],
)
def test_bad_input_is_named(call, z, labels, error, words):
    with pytest.raises(error, match=words):
        call(z, labels)


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (analysis.within_class_variance, "per_class", 1),
        (analysis.generalized_variance, "jitter", -1.0),
        (analysis.mean_separation, "weighted", "yes"),
        (analysis.mahalanobis_separation, "jitter", torch.tensor(1.0)),
        (analysis.nearest_mode_coverage, "similarity", "rbf"),
    ],
)
def test_a_bad_option_is_named(call, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        call(*draw(), **{name: value})
