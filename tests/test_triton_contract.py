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
GROUPS = Groups.of_sizes(np.array([3, 1, 35, 2, 9]))
CLASSES = torch.from_numpy(GROUPS.classes())
SAME, ITSELF = CLASSES[:, None] == CLASSES, torch.eye(len(CLASSES), dtype=torch.bool)
ROWS = (randn(len(CLASSES), 35) / 6 + 0.1).float().double()

each_phi = pytest.mark.parametrize(
    "phi",
    [Phi(kind, gain, 0.7) for kind in Kind for gain in (3.0, -0.6)],
    ids=lambda phi: f"{phi.kind.name}{phi.gain:+}",
)


def each_reduction(*reductions: Reduction):
    return pytest.mark.parametrize("reduction", reductions, ids=lambda reduction: reduction.name)


def dense(rows: torch.Tensor, phi: Phi) -> torch.Tensor:
    if phi.kind == Kind.DOT:
        return phi.gain * rows @ rows.T
    distances = torch.linalg.vector_norm(rows[:, None] - rows, dim=2)
    if phi.kind == Kind.RBF:
        return phi.gain * torch.exp(-phi.decay * distances**2)
    return phi.gain * (distances if phi.kind == Kind.DISTANCE else distances**2)


def reduce(values: torch.Tensor, counted: torch.Tensor, reduction: Reduction) -> torch.Tensor:
    if reduction == SUM:
        return torch.where(counted, values, 0).sum(-1)
    values = torch.where(counted, values, -torch.inf)
    return values.amax(-1) if reduction == MAX else values.logsumexp(-1)


def by_class(values: torch.Tensor, reduction: Reduction) -> torch.Tensor:
    return reduce(values, torch.arange(len(GROUPS))[:, None, None] == CLASSES, reduction)


def working_rows(backend, dtype=torch.float32):
    """The kernels, their rows, and a gradient that already holds something."""
    rows = ROWS.to(backend.device, dtype, copy=True)
    return backend_for(rows), rows, rows.clone()


def check_added(grad: torch.Tensor, want: torch.Tensor) -> None:
    assert_close(grad.cpu() - ROWS, want, GRADIENT_TOLERANCE[grad.dtype], what="gradient")


@each_phi
@each_reduction(SUM, LOGSUMEXP)
def test_row_reduce_matches_dense_torch(backend, phi, reduction):
    kernels, rows, grad = working_rows(backend)
    exact = ROWS.clone().requires_grad_()
    want = reduce(dense(exact, phi), torch.stack([SAME & ~ITSELF, ~SAME]), reduction)
    values = kernels.row_reduce(rows, GROUPS, phi, reduction)
    assert torch.equal(values.cpu() == -torch.inf, want == -torch.inf)
    assert_close(values.nan_to_num(torch.nan, 0, 0), want.nan_to_num(0, 0, 0), 1e-5)

    # Given values above the true logsumexp, the gradient shrinks by the exponential of the excess.
    upstream, excess = randn(*want.shape, seed=1), randn(*want.shape, seed=2).abs()
    given = values + excess.to(values)
    kernels.row_reduce_grad(rows, GROUPS, phi, reduction, given, upstream.to(rows), grad)
    scale = 1 if reduction == SUM else torch.exp(-excess)
    check_added(grad, *torch.autograd.grad(want, exact, upstream * scale))


@each_phi
@each_reduction(*Reduction)
@pytest.mark.parametrize("panel", [range(len(ROWS)), range(5, 41)], ids=["whole", "panel"])
def test_class_reduce_matches_dense_torch(backend, phi, reduction, panel):
    kernels, rows, grad = working_rows(backend)
    exact = ROWS.clone().requires_grad_()
    values = dense(exact, phi)[panel.start : panel.stop]
    want = by_class(values, reduction)
    table = kernels.class_reduce(rows, GROUPS, phi, reduction, panel)
    assert_close(table.values, want, 1e-5)
    if reduction == MAX:
        assert torch.equal(values.T.gather(0, table.winners.cpu().long()), want)
    upstream = randn(*want.shape, seed=1)
    kernels.class_reduce_grad(rows, GROUPS, phi, reduction, panel, table, upstream.to(rows), grad)
    check_added(grad, *torch.autograd.grad(want, exact, upstream))


def check_weighted_total(backend, phi, reduction, weights, dtype=torch.float32) -> None:
    kernels, rows, grad = working_rows(backend, dtype)
    exact = ROWS.clone().requires_grad_()
    own, row, column = map(torch.from_numpy, weights[:3])
    by_pair = torch.outer(column, row).diagonal_scatter(own)
    values = dense(exact, phi) if weights.with_self else dense(exact, phi) * ~ITSELF
    terms = by_pair[:, CLASSES] * by_class(values, reduction)
    for batch in (Batch(rows, GROUPS), Batch(rows, GROUPS, grad)):
        total = torch.as_tensor(kernels.weighted_total(batch, phi, reduction, weights), dtype=dtype)
        assert_close(total, terms.sum(), VALUE_TOLERANCE[dtype], terms.abs().sum().item())
    check_added(grad, *torch.autograd.grad(terms.sum(), exact))


WEIGHTS = PairWeights(*randn(3, len(GROUPS), seed=3).numpy())


@each_phi
@each_reduction(SUM, MAX)
def test_weighted_total_matches_dense_torch(backend, phi, reduction):
    check_weighted_total(backend, phi, reduction, WEIGHTS)


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
def test_a_sum_may_leave_out_the_row_itself_and_the_other_classes(backend, kind):
    weights = WEIGHTS._replace(row=0 * WEIGHTS.row, with_self=False)
    check_weighted_total(backend, Phi(kind, 1.3, 0.7), SUM, weights, torch.float64)
