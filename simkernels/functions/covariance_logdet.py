"""The log-determinant of a set's covariance."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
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
from simkernels.ops.entry import NeedsFloat64
from simkernels.ops.logdet import Namer, class_logdets, logdet_total, singular, stack_logdets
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
        scaled = Batch(_centred(batch.rows, batch)[0] * _scales(batch), batch.groups)
        return class_logdets(scaled, self.similarity.phi, self.jitter, name, of_columns=True)

    def class_total(self, batch: Batch, weight: float) -> Tensor:
        scales, ones = _scales(batch), np.ones(len(batch.groups))
        rows = _centred(batch.rows, batch)[0].mul_(scales)
        grad = None if batch.grad is None else torch.zeros_like(rows)
        scaled, phi = Batch(rows, batch.groups, grad), self.similarity.phi
        value = logdet_total(scaled, phi, self.jitter * ones, weight * ones, of_columns=True)
        if batch.grad is not None and grad is not None:
            batch.grad.addcmul_(_centred(grad, batch)[0], scales)  # centring is its own adjoint
        return value

    def unions(self, batch: Batch) -> PairFunction:
        residuals, means = _centred(batch.rows, batch)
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

        covariances = column_products(residuals * _scales(batch), groups, self.jitter)
        moments = torch.cat([covariances, means[:, None]], 1)  # [K, d + 1, d]
        return PairFunction(values, moments, np.full(len(groups), width * width))


def _centred(values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row less its class's mean, and those means."""
    if values.dtype != torch.float64:
        raise NeedsFloat64
    groups = batch.groups
    means = sum_by_class(values, groups) * upload(1 / groups.counts[:, None], values)
    return values - means.index_select(0, upload(groups.classes(), values)), means


def _scales(batch: Batch) -> Tensor:
    counts = batch.groups.counts
    return upload((counts**-0.5).repeat(counts)[:, None], batch.rows)
