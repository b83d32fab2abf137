"""The losses of the code release of "SCoRe: Submodular Combinatorial Representation Learning".

They take that code's arguments and give its values, which are not those of the measures in the
rest of this package. `device` and `use_singleton` are accepted and, as there, have no effect.
Below, c is temperature / 0.07 and n_i is the size of row i's class.
"""

from abc import abstractmethod
from typing import ClassVar, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from simkernels import checks, functions
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, upload
from simkernels.losses.base import Loss
from simkernels.ops.entry import through_autograd
from simkernels.ops.reductions import farthest_pair, row_reduce
from simkernels.similarity import Dot, Kind, Phi

__all__ = ["FacilityLocation", "GraphCut", "LogDet"]

Metric: TypeAlias = Literal["cosSim", "rbf", "euclidean"]

_BASE_TEMPERATURE = 0.07
_check_metric = checks.one_of("cosSim", "rbf", "euclidean")


class _PairLoss(Loss):
    """A loss on the similarity that `metric` names."""

    settings: ClassVar = {
        "metric": _check_metric,
        "lamda": checks.number,
        "temperature": checks.positive,
    }

    def __init__(self, metric: Metric, lamda: float, temperature: float) -> None:
        super().__init__()
        self.metric = metric
        self.lamda = lamda
        self.temperature = temperature

    @property
    def unit_length(self) -> bool:
        return self.metric == "cosSim"

    @abstractmethod
    def mean_term(self, batch: Batch, phi: Phi, shift: float) -> Tensor:
        """The loss before its factor c, for the similarity shift + phi. Differentiable."""

    def evaluate(self, batch: Batch) -> Tensor:
        scale = self.temperature / _BASE_TEMPERATURE
        return through_autograd(batch, lambda batch: scale * self.mean_term(*self._metric(batch)))

    def _metric(self, batch: Batch) -> tuple[Batch, Phi, float]:
        rows = batch.rows
        if self.metric == "cosSim":
            return batch, Phi(Kind.DOT), 0.0
        if self.metric == "rbf":
            return batch, Phi(Kind.RBF, decay=1 / rows.shape[1]), 0.0
        # 1 - distance / the largest distance
        largest = torch.dist(*farthest_pair(batch))
        if not (known := largest.item()) > 0:
            return batch, Phi(Kind.SQUARED_DISTANCE), 1.0  # all rows are equal
        if rows.requires_grad:
            # This stretch is exactly 1, so it rounds no row, but it gives `largest` its gradient.
            fixed = rows.detach()
            rows = rows.addcmul(fixed - fixed[0], largest.detach() / largest - 1)
        return Batch(rows, batch.groups), Phi(Kind.DISTANCE, -1 / known), 1.0


class FacilityLocation(_PairLoss):
    """c * lamda * the mean over rows of log(n_i + the sum of exp(s_ij) over other classes)."""

    def __init__(
        self,
        metric: Metric = "euclidean",
        lamda: float = 0.5,
        use_singleton: bool = False,
        device: object = None,
        temperature: float = 0.7,
    ) -> None:
        super().__init__(metric, lamda, temperature)

    def mean_term(self, batch: Batch, phi: Phi, shift: float) -> Tensor:
        other = row_reduce(batch, phi, Reduction.LOGSUMEXP)[1]
        counts = batch.groups.counts
        own = upload((np.log(counts) - shift).repeat(counts), other)
        return self.lamda * (torch.logaddexp(own, other).mean() + shift)


class GraphCut(_PairLoss):
    """-c * the mean over rows of log(lamda * P_i / Q_i).

    P_i sums s_ij over the rest of row i's class, and Q_i over the other classes. With `is_cf` the
    loss is c * lamda * the mean of Q_i / (n_i - 1). A row whose term is undefined is left out of
    the mean, and the loss is 0 if none remains.
    """

    settings: ClassVar = {**_PairLoss.settings, "is_cf": checks.flag}

    def __init__(
        self,
        metric: Metric = "euclidean",
        lamda: float = 0.5,
        temperature: float = 0.7,
        is_cf: bool = False,
        device: object = None,
    ) -> None:
        super().__init__(metric, lamda, temperature)
        self.is_cf = is_cf

    def mean_term(self, batch: Batch, phi: Phi, shift: float) -> Tensor:
        sums = row_reduce(batch, phi, Reduction.SUM)  # P and Q, [2, n]
        sizes = batch.groups.counts.repeat(batch.groups.counts).astype(float)
        shifts = shift * np.array([sizes - 1, len(sizes) - sizes])
        if shift:
            sums = sums + upload(shifts, sums)
        if self.is_cf:
            weights = (sizes > 1) / (sizes - 1).clip(1) / max((sizes > 1).sum(), 1)
            return sums[1].dot(upload(self.lamda * weights, sums))
        # The farthest pair's similarity is 0, and must not pass for positive through rounding.
        noise = upload(16 * torch.finfo(sums.dtype).eps * shifts, sums)
        signs = sums.detach().sign() * (sums.detach().abs() > noise)
        defined = self.lamda * signs.prod(0) > 0
        logs = sums.where(defined, 1).abs().log()
        terms = logs[1] - logs[0] - defined * sums.new_full((), np.log(abs(self.lamda) or 1))
        return terms.sum() / defined.sum().clamp_min(1)


class LogDet(Loss):
    """The total correlation of LogDet(Dot(), 0.5), whatever `metric` says.

    Without `is_cf` the loss is -c * its total information / K.
    """

    settings: ClassVar = {
        "metric": _check_metric,
        "temperature": checks.positive,
        "is_cf": checks.flag,
    }
    unit_length = False
    _function = functions.LogDet(Dot(), jitter=0.5)

    def __init__(
        self,
        metric: Metric = "cosSim",
        device: object = None,
        temperature: float = 0.7,
        is_cf: bool = True,
    ) -> None:
        super().__init__()
        self.metric = metric
        self.temperature = temperature
        self.is_cf = is_cf

    def evaluate(self, batch: Batch) -> Tensor:
        if self.is_cf:
            return self._function.correlation(batch)
        weight = -self.temperature / _BASE_TEMPERATURE / len(batch.groups)
        return self._function.total(batch, weight)
