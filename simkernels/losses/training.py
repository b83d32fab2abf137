"""The measures with the weights that training needs. docs/losses.md gives the reasons.

Below, K is the number of classes in the batch, N its number of rows, and n_c the size of class c.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
import torch

from simkernels import checks
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.batch import Batch, Scalar, summed, upload
from simkernels.losses.base import Loss
from simkernels.ops.logdet import logdet_total
from simkernels.ops.reductions import weighted_total
from simkernels.similarity import Kind, Phi, rbf

_SHARED_SETTINGS = {"variance_weight": checks.non_negative, "normalize": checks.flag}


class _TrainingLoss(Loss):
    """A measure that separates the classes, plus variance_weight * Var, which tightens them.

    Var is the mean of the classes' variances, each weighted in proportion to 1 / sqrt(n_c).
    """

    def __init__(self, variance_weight: float, normalize: bool) -> None:
        super().__init__()
        self.variance_weight = variance_weight
        self.normalize = normalize

    @property
    def unit_length(self) -> bool:
        return self.normalize

    @abstractmethod
    def measure(self, batch: Batch) -> Scalar: ...

    def evaluate(self, batch: Batch) -> Scalar:
        value = self.measure(batch)
        if not self.variance_weight:
            return value
        counts = batch.groups.counts
        shares = 1 / np.sqrt(counts)
        # A class's squared distances sum to 2 n^2 times its variance.
        weights = PairWeights(
            shares / (counts * counts) * (0.5 * self.variance_weight / summed(shares))
        )
        return value + weighted_total(batch, Phi(Kind.SQUARED_DISTANCE), Reduction.SUM, weights)


class GraphCutLoss(_TrainingLoss):
    """The mean RBF similarity between two classes, averaged over the pairs of classes, plus Var.

    This is the graph cut of each class with every row weighted by 1 / n_c.
    """

    settings: ClassVar = {"tau": checks.positive, **_SHARED_SETTINGS}

    def __init__(
        self, tau: float = 0.45, variance_weight: float = 0.05, normalize: bool = True
    ) -> None:
        super().__init__(variance_weight, normalize)
        self.tau = tau

    def measure(self, batch: Batch) -> Scalar:
        classes = len(batch.groups)
        if classes == 1:
            return 0.0
        shares = 1 / batch.groups.counts
        weights = PairWeights(0.0, shares / (classes * (classes - 1)), shares)
        return weighted_total(batch, rbf(self.tau), Reduction.SUM, weights)


class FacilityLocationLoss(_TrainingLoss):
    """The mean RBF similarity of a row to its nearest row in another class, plus Var.

    This is facility location's total information, less its constant N, divided by N (K - 1).
    """

    settings: ClassVar = {"tau": checks.positive, **_SHARED_SETTINGS}

    def __init__(
        self, tau: float = 0.45, variance_weight: float = 0.1, normalize: bool = True
    ) -> None:
        super().__init__(variance_weight, normalize)
        self.tau = tau

    def measure(self, batch: Batch) -> Scalar:
        classes = len(batch.groups)
        if classes == 1:
            return 0.0
        weights = PairWeights(0.0, 1 / (batch.rows.shape[0] * (classes - 1)))
        return weighted_total(batch, rbf(self.tau), Reduction.MAX, weights)


class LogDetLoss(_TrainingLoss):
    """(lam * the sum of f(C_c) - f(V)) / K, plus Var.

    f(A) = logdet(I + U U^T), where U holds the rows of A, each divided by sqrt(jitter * n_c).
    With lam = 1 this is LogDet's total correlation. It costs O(N d min(N, d)).
    """

    settings: ClassVar = {"jitter": checks.positive, "lam": checks.non_negative, **_SHARED_SETTINGS}

    def __init__(
        self,
        jitter: float = 1.0,
        lam: float = 0.5,
        variance_weight: float = 0.2,
        normalize: bool = True,
    ) -> None:
        super().__init__(variance_weight, normalize)
        self.jitter = jitter
        self.lam = lam

    def measure(self, batch: Batch) -> Scalar:
        counts, phi = batch.groups.counts, Phi(Kind.DOT)
        scales = upload(((self.jitter * counts) ** -0.5).repeat(counts)[:, None], batch.rows)
        grad = None if batch.grad is None else torch.zeros_like(batch.grad)
        scaled = Batch(batch.rows * scales, batch.groups, grad)
        value = logdet_total(scaled.merged(), phi, 1.0, -1 / len(counts))
        if self.lam:
            value += logdet_total(scaled, phi, 1.0, self.lam / len(counts))
        if batch.grad is not None and grad is not None:
            batch.grad.addcmul_(grad, scales)
        return value
