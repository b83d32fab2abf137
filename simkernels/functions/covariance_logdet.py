"""The log-determinant of a set's covariance."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends import closed_forms
from simkernels.batch import Batch, Integers, Scalar, upload
from simkernels.functions.by_unions import UnionFunction
from simkernels.functions.pairs.class_pairs import PairFunction
from simkernels.functions.pairs.unions import column_products, union_namer, unions_are_tall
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
        phi = self.similarity.phi
        return class_logdets(_in_float64(batch), phi, self.jitter, name, of_covariance=True)

    def class_total(self, batch: Batch, weight: float, name: Namer | None = None) -> Scalar:
        phi = self.similarity.phi
        return logdet_total(_in_float64(batch), phi, self.jitter, weight, name, of_covariance=True)

    def has_shortcut(self, batch: Batch) -> bool:
        return unions_are_tall(batch)

    def shortcut(self, batch: Batch) -> tuple[Tensor, PairFunction]:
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

        roots = closed_forms.covariance_roots(_in_float64(batch).rows, groups)
        covariances = column_products(roots, groups, self.jitter)
        means = closed_forms.moments(batch.rows, groups).means_from(batch.rows[:1].detach())
        moments = torch.cat([covariances, means[:, None]], 1)  # [K, d + 1, d]
        return self.per_class(batch), PairFunction(
            values, moments, np.full(len(groups), width * width)
        )


def _in_float64(batch: Batch) -> Batch:
    if batch.rows.dtype != torch.float64:
        raise NeedsFloat64
    return batch
