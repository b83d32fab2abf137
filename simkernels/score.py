"""The losses of the code release of "SCoRe: Submodular Combinatorial Representation Learning".

They take that code's arguments and give its values, which are not those of the measures in the
rest of this package. `device` and `use_singleton` are accepted and, as there, have no effect.
Below, c is temperature / 0.07 and n_i is the size of row i's class.
"""

from abc import abstractmethod
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from simkernels import checks, functions
from simkernels.backends import backend_for
from simkernels.backends.closed_forms import row_dots
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Floats, Scalar, upload
from simkernels.losses.base import Loss
from simkernels.ops.entry import through_autograd
from simkernels.ops.reductions import farthest_pair
from simkernels.ops.retry import NeedsFloat64, known_to_fail
from simkernels.similarity import Dot, Kind, Phi

__all__ = ["FacilityLocation", "GraphCut", "LogDet"]

type Metric = Literal["cosSim", "rbf", "euclidean"]

_BASE_TEMPERATURE = 0.07
_check_metric = checks.one_of("cosSim", "rbf", "euclidean")


class _PairLoss(Loss):
    """A loss on the similarity that `metric` names.

    "cosSim" is the cosine, "rbf" is exp(-|x - y|^2 / d), and "euclidean" is 1 - |x - y| / the
    batch's largest distance.
    """

    settings: ClassVar = {
        "metric": _check_metric,
        "lamda": checks.number,
        "temperature": checks.positive,
    }

    reduction: ClassVar[Reduction]

    def __init__(self, metric: Metric, lamda: float, temperature: float) -> None:
        super().__init__()
        self.metric = metric
        self.lamda = lamda
        self.temperature = temperature

    @property
    def unit_length(self) -> bool:
        return self.metric == "cosSim"

    @abstractmethod
    def summarise(self, values: Tensor, sizes: Floats, shift: float) -> tuple[Tensor, Tensor]:
        """The loss and its slopes, from the `row_reduce` of s - shift and each row's class size."""

    def _total(self, batch: Batch, phi: Phi, shift: float = 0.0) -> Scalar:
        """A term. Autograd would take a tenth longer for these slopes, on a thousand rows."""
        sizes = batch.groups.counts.repeat(batch.groups.counts).astype(np.float64)
        if phi.kind == Kind.DOT and self.reduction == Reduction.SUM:

            def closed_form(batch: Batch) -> Tensor:
                values = row_dots(batch.rows, batch.groups)
                total, slopes = self.summarise(values.detach(), sizes, shift)
                return total + ((values - values.detach()) * slopes).sum()

            return through_autograd(batch, closed_form)
        backend = backend_for(batch.rows)
        values = backend.row_reduce(batch, phi, self.reduction)
        total, slopes = self.summarise(values, sizes, shift)
        if batch.grad is not None:
            backend.row_reduce_grad(batch, phi, self.reduction, values, slopes)
        return total

    def evaluate(self, batch: Batch) -> Scalar:
        rows, total = batch.rows, partial(self._total, batch)
        if self.metric != "euclidean":
            return total(Phi(Kind.DOT) if self.unit_length else Phi(Kind.RBF, 1, 1 / rows.shape[1]))
        largest, first, second = farthest_pair(batch)
        if rows.dtype != torch.float64 and (largest < 1e-12 or largest > 1e15):
            raise NeedsFloat64  # its square is near the end of float32's range
        if not largest > 0:
            return total(Phi(Kind.SQUARED_DISTANCE), 1.0)  # all rows are equal
        value = total(Phi(Kind.DISTANCE, -1 / largest), 1.0)
        if batch.grad is not None:
            # Scaling all rows leaves the loss as it is, which fixes its slope in `largest`.
            from_first = rows - rows[first]
            direction = from_first[second] / largest
            step = direction * (from_first.mul_(batch.grad).sum() / largest)
            batch.grad[first].add_(step)
            batch.grad[second].sub_(step)
        return value


class FacilityLocation(_PairLoss):
    """c * lamda * the mean over rows of log(n_i + the sum of exp(s_ij) over other classes)."""

    reduction = Reduction.LOGSUMEXP

    def __init__(
        self,
        metric: Metric = "euclidean",
        lamda: float = 0.5,
        use_singleton: bool = False,
        device: object = None,
        temperature: float = 0.7,
    ) -> None:
        super().__init__(metric, lamda, temperature)

    def summarise(self, values: Tensor, sizes: Floats, shift: float) -> tuple[Tensor, Tensor]:
        share = self.temperature / _BASE_TEMPERATURE * self.lamda / len(sizes)
        # Every similarity is at most 1, so this is at most e times the number of rows.
        others = values[1].add(shift).exp_()
        sums = others + upload(sizes, values)
        slopes = torch.zeros_like(values)
        slopes[1].addcdiv_(others, sums, value=share)
        return sums.log_().sum().mul_(share), slopes


class GraphCut(_PairLoss):
    """-c * the mean over rows of log(lamda * P_i / Q_i).

    P_i sums s_ij over the rest of row i's class, and Q_i over the other classes. With `is_cf` the
    loss is c * lamda * the mean of Q_i / (n_i - 1). A row whose term is undefined is left out of
    the mean, and the loss is 0 if none remains.
    """

    settings: ClassVar = {**_PairLoss.settings, "is_cf": checks.flag}
    reduction = Reduction.SUM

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

    def summarise(self, values: Tensor, sizes: Floats, shift: float) -> tuple[Tensor, Tensor]:
        c, terms = self.temperature / _BASE_TEMPERATURE, np.array([sizes - 1, len(sizes) - sizes])
        shifts = upload(shift * terms, values)
        sums = values + shifts  # P and Q
        if self.is_cf:
            weights = (sizes > 1) / (sizes - 1).clip(1) / max(int((sizes > 1).sum()), 1)
            slopes = upload(c * self.lamda * np.array([0 * weights, weights]), values)
            return sums[1].dot(slopes[1]), slopes
        # Between far classes an RBF sum underflows, and its row would be left out.
        may_underflow = self.metric == "rbf" and sums.dtype != torch.float64
        if may_underflow and known_to_fail(sums < upload(1e-25 * terms, sums)):
            raise NeedsFloat64
        # The farthest pair's similarity is 0, and must not pass for positive through rounding.
        is_zero = sums.abs() <= shifts.mul_(16 * torch.finfo(sums.dtype).eps)
        ratios = torch.div(*sums.unbind()).mul_(self.lamda)
        is_undefined = is_zero.any(0).logical_or_(ratios <= 0)
        scale = (len(sizes) - is_undefined.sum(dtype=sums.dtype)).clamp_min_(1).div_(-c)
        slopes = sums.mul_(scale).reciprocal_().masked_fill_(is_undefined, 0)
        slopes[1].neg_()
        return ratios.masked_fill_(is_undefined, 1).log_().sum().div_(scale), slopes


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

    def evaluate(self, batch: Batch) -> Scalar:
        if self.is_cf:
            return self._function.correlation(batch)
        weight = -self.temperature / _BASE_TEMPERATURE / len(batch.groups)
        return self._function.total(batch, weight)
