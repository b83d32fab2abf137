"""The log-determinant of a set's covariance."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends import closed_forms
from simkernels.backends.closed_forms import sum_by_class
from simkernels.batch import Batch, Integers, upload
from simkernels.functions.by_unions import UnionFunction
from simkernels.ops.class_pairs import (
    PairFunction,
    column_products,
    union_namer,
    unions_are_tall,
    unions_of_rows,
)
from simkernels.ops.logdet import Namer, class_logdets, logdet_total, singular, stack_logdets
from simkernels.ops.retry import NeedsFloat64
from simkernels.similarity import Dot


class CovarianceLogDet(UnionFunction):
    """f(A) = logdet(the covariance of A + jitter * I), where the covariance divides by |A|.

    It runs in float64, since float32 can factor these matrices and still get the gradient wrong.
    """

    settings: ClassVar = {"jitter": checks.non_negative}
    similarity = Dot()

    def __init__(self, jitter: float = 1e-6) -> None:
        self.jitter = jitter

    def per_class(self, batch: Batch, name: Namer | None = None) -> Tensor:
        roots = Batch(_covariance_roots(batch), batch.groups)
        return class_logdets(roots, self.similarity.phi, self.jitter, name, of_columns=True)

    def class_total(self, batch: Batch, weight: float) -> Tensor:
        groups, ones = batch.groups, np.ones(len(batch.groups))
        grad = None if batch.grad is None else torch.zeros_like(batch.grad)
        roots, phi = Batch(_covariance_roots(batch), groups, grad), self.similarity.phi
        value = logdet_total(roots, phi, self.jitter * ones, weight * ones, of_columns=True)
        if batch.grad is not None and grad is not None:
            # The adjoint of the roots. Autograd would take most of a small batch's time.
            classes, firsts, shares, scales = _layout(batch)
            sums = sum_by_class(grad.mul_(scales), groups)
            grad -= (sums * shares).index_select(0, classes)
            batch.grad += grad.index_copy_(
                0, firsts, sums * upload(-(groups.counts[:, None] ** -0.5), sums)
            )
        return value

    def unions(self, batch: Batch) -> PairFunction:
        if not unions_are_tall(batch):
            return unions_of_rows(batch, self.per_class)
        groups, width = batch.groups, batch.rows.shape[1]

        def values(moments: Tensor, a: Integers, b: Integers) -> Tensor:
            """With shares p and q, a union's covariance is p S_a + q S_b + p q gap gap^T."""
            p = upload(groups.counts[a] / (groups.counts[a] + groups.counts[b]), moments)
            p, first, second = p[:, None, None], upload(a, moments), upload(b, moments)
            covariances, means = moments.split(width, dim=1)
            gaps = means.index_select(0, first) - means.index_select(0, second)  # [P, 1, d]
            mixed = covariances.index_select(0, second).lerp(covariances.index_select(0, first), p)
            name = union_namer(groups, a, b)
            return stack_logdets(
                mixed.baddbmm(gaps.mT, p * (1 - p) * gaps),
                lambda pair: singular(name(pair), self.jitter),
            )

        covariances = column_products(_covariance_roots(batch), groups, self.jitter)
        means = closed_forms.moments(batch.rows, groups).means
        moments = torch.cat([covariances, means[:, None]], 1)  # [K, d + 1, d]
        return PairFunction(values, moments, np.full(len(groups), width * width))


def _covariance_roots(batch: Batch) -> Tensor:
    """Rows W, for which each class's W^T W is its covariance.

    Centred rows would sum to zero, and so make their Gram matrix singular but for the jitter. These
    are the centred rows reflected so that the first is exactly zero and the rest are free.
    """
    rows = batch.rows
    if rows.dtype != torch.float64:
        raise NeedsFloat64
    classes, firsts, shares, scales = _layout(batch)
    local = rows - rows.index_select(0, firsts[classes])
    return (local - (sum_by_class(local, batch.groups) * shares).index_select(0, classes)) * scales


def _layout(batch: Batch) -> tuple[Tensor, ...]:
    """Each row's class, each class's first row and the share of its sum to subtract, row scales."""
    groups = batch.groups
    counts, firsts = groups.counts[:, None], groups.offsets[:-1]
    scales = (counts**-0.5).repeat(groups.counts, 0)
    scales[firsts] = 0
    arrays = groups.classes(), firsts, 1 / (counts + counts**0.5), scales
    return tuple(upload(array, batch.rows) for array in arrays)
