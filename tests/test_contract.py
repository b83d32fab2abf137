"""Every backend meets the contract for every kind and reduction, even those that no op uses yet."""

import numpy as np
import pytest
import torch
from accuracy import GRADIENT_TOLERANCE, VALUE_TOLERANCE, assert_close
from batches import randn

from simkernels.backends import backend_for
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.batch import Batch, Groups
from simkernels.similarity import Kind, Phi

SUM, MAX, LOGSUMEXP = Reduction


class Side:
    """Rows sorted by label, in float64 for the formula and as a `Batch` for a backend."""

    def __init__(self, sizes: dict[int, int], seed: int = 0, has_grad: bool = True):
        counts, labels = (np.array(list(part), np.int64) for part in (sizes.values(), sizes))
        self.groups, self.has_grad = Groups.of_sizes(counts, labels), has_grad
        self.labels = torch.from_numpy(labels.repeat(counts))
        rows = randn(counts.sum(), 35, seed=seed) / 9 + 0.05
        self.rows = rows.float().double().requires_grad_()

    def on(self, backend, dtype=torch.float32) -> Batch:
        """Its gradient already holds something, since a backend must add."""
        rows = self.rows.detach().to(backend.device, dtype, copy=True)
        return Batch(rows, self.groups, rows / 64 if self.has_grad else None)


SIZES = {0: 3, 2: 1, 3: 35, 7: 2, 8: 9}
OTHER_SIZES = {-4: 2, 2: 5, 3: 1, 5: 20, 8: 40, 9: 1}
X, Y = Side(SIZES), Side(OTHER_SIZES, 1)
FIXED_X, FIXED_Y, EMPTY = Side(SIZES, 0, False), Side(OTHER_SIZES, 1, False), Side({})

each_two = pytest.mark.parametrize(
    ("x", "y"),
    [(X, Y), (X, FIXED_Y), (FIXED_X, Y)],
    ids=["both", "fixed_columns", "fixed_rows"],
)
each_phi = pytest.mark.parametrize(
    "phi",
    [Phi(kind, gain, 0.7) for kind in Kind for gain in (3.0, -0.6)],
    ids=lambda phi: f"{phi.kind.name}{phi.gain:+}",
)


def each_reduction(*reductions: Reduction):
    return pytest.mark.parametrize("reduction", reductions, ids=lambda reduction: reduction.name)


def dense(x: Side, y: Side, phi: Phi) -> torch.Tensor:
    if phi.kind == Kind.DOT:
        return phi.gain * x.rows @ y.rows.T
    distances = torch.linalg.vector_norm(x.rows[:, None] - y.rows, dim=2)
    if phi.kind == Kind.RBF:
        return phi.gain * torch.exp(-phi.decay * distances**2)
    return phi.gain * (distances if phi.kind == Kind.DISTANCE else distances**2)


def reduce(values: torch.Tensor, counted: torch.Tensor, reduction: Reduction) -> torch.Tensor:
    if reduction == SUM:
        return torch.where(counted, values, 0).sum(-1)
    values = torch.where(counted, values, -torch.inf)
    return values.amax(-1) if reduction == MAX else values.logsumexp(-1)


def by_class(values: torch.Tensor, y: Side, reduction: Reduction) -> torch.Tensor:
    return reduce(values, torch.from_numpy(y.groups.labels)[:, None, None] == y.labels, reduction)


def is_itself(x: Side, y: Side) -> torch.Tensor:
    return torch.eye(len(x.rows), len(y.rows), dtype=torch.bool) & (x is y)


def prepare(backend, *sides: Side, dtype=torch.float32):
    """The kernels, and the `Batch` of each side."""
    batches = {side: side.on(backend, dtype) for side in sides}
    return backend_for(batches[sides[0]].rows), batches


def check_added(batches: dict[Side, Batch], want: torch.Tensor, upstream=None) -> None:
    for side, batch in batches.items():
        if side.has_grad:
            (gradient,) = torch.autograd.grad(want, side.rows, upstream, retain_graph=True)
            added = batch.grad.cpu() - side.rows / 64
            assert_close(added, gradient, GRADIENT_TOLERANCE[batch.grad.dtype], what="gradient")


@each_phi
@each_reduction(SUM, LOGSUMEXP)
def test_row_reduce_matches_dense_torch(backend, phi, reduction):
    kernels, batches = prepare(backend, X)
    same = X.labels[:, None] == X.labels
    want = reduce(dense(X, X, phi), torch.stack([same & ~is_itself(X, X), ~same]), reduction)
    values = kernels.row_reduce(batches[X], phi, reduction)
    assert torch.equal(values.cpu() == -torch.inf, want == -torch.inf)
    assert_close(values.nan_to_num(torch.nan, 0, 0), want.nan_to_num(0, 0, 0), 1e-5)

    # Given values above the true logsumexp, the gradient shrinks by the exponential of the excess.
    upstream, excess = randn(*want.shape, seed=1), randn(*want.shape, seed=2).abs()
    given = values + excess.to(values)
    kernels.row_reduce_grad(batches[X], phi, reduction, given, upstream.to(values))
    check_added(batches, want, upstream * (1 if reduction == SUM else torch.exp(-excess)))


def check_class_reduce(backend, x, y, phi, reduction, panel) -> None:
    kernels, batches = prepare(backend, x, y)
    values = dense(x, y, phi)[panel.start : panel.stop]
    want = by_class(values, y, reduction)
    problem = batches[x], batches[y], phi, reduction, panel
    table = kernels.class_reduce(*problem)
    assert_close(table.values, want, 1e-5)
    if reduction == MAX:
        assert torch.equal(values.T.gather(0, table.winners.cpu().long()), want)
    upstream = randn(*want.shape, seed=1)
    kernels.class_reduce_grad(*problem, table, upstream.to(table.values))
    check_added(batches, want, upstream)


@each_two
@pytest.mark.parametrize("phi", [Phi(Kind.DOT), Phi(Kind.RBF, 1.0, 0.7)], ids=["DOT", "RBF"])
def test_winners_in_large_classes_give_each_side_its_gradient(backend, any_order, x, y, phi):
    y = Side({2: 41, 5: 30}, 1, y.has_grad)
    check_class_reduce(backend, x, y, phi, MAX, range(5, 41))


each_panel = pytest.mark.parametrize("panel", [range(50), range(5, 41)], ids=["whole", "panel"])


@each_phi
@each_reduction(*Reduction)
@each_panel
def test_class_reduce_matches_dense_torch(backend, phi, reduction, panel):
    check_class_reduce(backend, X, X, phi, reduction, panel)


@each_phi
@each_reduction(*Reduction)
@each_panel
@each_two
def test_class_reduce_takes_two_sides(backend, x, y, phi, reduction, panel):
    check_class_reduce(backend, x, y, phi, reduction, panel)


def random_weights(x: Side, y: Side) -> PairWeights:
    own, row = randn(2, len(x.groups), seed=3).numpy()
    return PairWeights(own, row, randn(len(y.groups), seed=4).numpy())


def check_weighted_total(backend, x, y, phi, reduction, weights, dtype=torch.float32) -> None:
    kernels, batches = prepare(backend, x, y, dtype=dtype)
    own, row, column = map(torch.from_numpy, weights[:3])
    same = torch.from_numpy(y.groups.labels[:, None] == x.groups.labels)
    by_pair = torch.where(same, own, torch.outer(column, row))
    values = dense(x, y, phi) * (weights.with_self | ~is_itself(x, y))
    terms = by_pair[:, x.groups.classes()] * by_class(values, y, reduction)
    bare = {side: Batch(batch.rows, batch.groups) for side, batch in batches.items()}
    for given in (bare, batches):
        total = kernels.weighted_total(given[x], given[y], phi, reduction, weights)
        total = torch.as_tensor(total, dtype=dtype)
        assert_close(total, terms.sum(), VALUE_TOLERANCE[dtype], terms.abs().sum().item())
    check_added(batches, terms.sum())


@each_phi
@each_reduction(SUM, MAX)
def test_weighted_total_matches_dense_torch(backend, phi, reduction):
    check_weighted_total(backend, X, X, phi, reduction, random_weights(X, X))


@each_phi
@each_reduction(SUM, MAX)
@each_two
def test_weighted_total_takes_two_sides(backend, x, y, phi, reduction):
    check_weighted_total(backend, x, y, phi, reduction, random_weights(x, y))


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
@pytest.mark.parametrize("y", [X, Y], ids=["one_side", "two_sides"])
def test_a_sum_may_leave_out_the_row_itself_and_the_other_classes(backend, y, kind):
    weights = random_weights(X, y)
    weights = weights._replace(row=0 * weights.row, with_self=False)
    check_weighted_total(backend, X, y, Phi(kind, 1.3, 0.7), SUM, weights, torch.float64)


@pytest.mark.parametrize("kind", [Kind.SQUARED_DISTANCE, Kind.RBF], ids=lambda kind: kind.name)
@each_reduction(SUM, MAX)
@pytest.mark.parametrize(("x", "y"), [(X, EMPTY), (EMPTY, Y)], ids=["no_columns", "no_rows"])
def test_a_total_with_an_empty_side_is_zero(backend, x, y, kind, reduction):
    kernels, batches = prepare(backend, x, y)
    weights = random_weights(x, y)
    assert kernels.weighted_total(batches[x], batches[y], Phi(kind, 1, 1), reduction, weights) == 0
    assert all(torch.equal(batch.grad, batch.rows / 64) for batch in batches.values())


def literal_contrast(x: Side, columns: list[Side], gain: float) -> torch.Tensor:
    logits = torch.cat([dense(x, y, Phi(Kind.DOT, gain)) for y in columns], 1)
    counted = ~torch.cat([is_itself(x, y) for y in columns], 1)
    positives = counted & (x.labels[:, None] == torch.cat([y.labels for y in columns]))
    counts = positives.sum(1)
    means = reduce(logits, positives, SUM) / counts.clamp_min(1)
    return torch.where(counts > 0, reduce(logits, counted, LOGSUMEXP) - means, 0)


CONTRASTS = {
    "itself": (X, [X], False),
    "other_rows": (X, [Y], False),
    "fixed_rows": (FIXED_X, [Y], False),
    "a_bank": (X, [X, FIXED_Y], False),
    "a_shard": (X, [Y, X, EMPTY], False),
    "mirrored": (X, [Y], True),
    "mirrored_with_negatives": (X, [Y, Side({3: 4, 11: 30}, 2)], True),
    "mirrored_and_fixed": (X, [FIXED_Y], True),
}


@pytest.mark.parametrize("gain", [10.0, 150.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("x", "columns", "mirrored"), CONTRASTS.values(), ids=CONTRASTS)
def test_contrast_matches_its_formula(backend, x, columns, mirrored, dtype, gain):
    kernels, batches = prepare(backend, x, *columns, dtype=dtype)
    want = literal_contrast(x, columns, gain)
    if mirrored:
        want = torch.cat([want, literal_contrast(columns[0], [x], gain)])
    upstream = randn(len(want), seed=1)
    for weights in (None, upstream.to(batches[x].rows)):
        terms = kernels.contrast(batches[x], [batches[y] for y in columns], gain, weights, mirrored)
        assert_close(terms, want, VALUE_TOLERANCE[dtype])
    check_added(batches, want, upstream)


@pytest.mark.parametrize(
    ("x", "y"),
    [(X, EMPTY), (EMPTY, Y), (Side({1: 1}),) * 2],
    ids=["no_columns", "no_rows", "one_row"],
)
def test_a_contrast_with_no_pair_is_zero(backend, x, y):
    kernels, batches = prepare(backend, x, y)
    weights = batches[x].rows.new_ones(len(x.rows))
    assert torch.equal(kernels.contrast(batches[x], [batches[y]], 5.0, weights), 0 * weights)
    assert all(torch.equal(batch.grad, batch.rows / 64) for batch in batches.values())
