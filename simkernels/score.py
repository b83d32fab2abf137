"""The losses of the code release of "SCoRe: Submodular Combinatorial Representation Learning".

They take that code's arguments and give its values, which are not those of the measures in the
rest of this package. `device` and `use_singleton` are accepted and, as there, have no effect.
Below, c is temperature / 0.07 and n_i is the size of row i's class.
"""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
import torch

from simkernels import checks, functions
from simkernels.backends import backend_for
from simkernels.backends.contract import Reduction
from simkernels.batch import Array, Batch, Floats, Scalar, namespace, summed, upload
from simkernels.losses.base import Loss
from simkernels.ops.reductions import farthest_pair, row_total
from simkernels.ops.retry import NeedsFloat64, known_to_fail
from simkernels.similarity import Dot, Kind, Phi

__all__ = ["FacilityLocation", "GraphCut", "LogDet"]

Metric: TypeAlias = Literal["cosSim", "rbf", "euclidean"]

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
    def summarise(self, values: Any, sizes: Floats, shift: float) -> tuple[Scalar, Array]:
        """The loss and its slopes, from the `reduction` of s - shift and each row's class size.

        `values` is an `Array`, so this uses only what NumPy and torch have in common.
        """

    def evaluate(self, batch: Batch) -> Scalar:
        counts, width = batch.groups.counts, batch.rows.shape[1]
        sizes = counts.repeat(counts).astype(np.float64)

        def total(phi: Phi, shift: float = 0.0) -> Scalar:
            summarise = partial(self.summarise, sizes=sizes, shift=shift)
            return row_total(batch, phi, self.reduction, summarise)

        if self.metric != "euclidean":
            return total(Phi(Kind.DOT) if self.unit_length else Phi(Kind.RBF, decay=1 / width))
        largest, *ends = farthest_pair(batch)
        if batch.rows.dtype != torch.float64 and (largest < 1e-12 or largest > 1e15):
            raise NeedsFloat64  # its square is near the end of float32's range
        if not largest > 0:
            return total(Phi(Kind.SQUARED_DISTANCE), 1.0)  # all rows are equal
        value = total(Phi(Kind.DISTANCE, -1 / largest), 1.0)
        if batch.grad is not None:
            # Scaling all rows leaves the loss as it is, which fixes its slope in `largest`.
            light, (first, second) = backend_for(batch.rows).light, ends
            growth = light((batch.rows - batch.rows[0]).mul_(batch.grad).sum())
            rows, grad = light(batch.rows), light(batch.grad)
            with np.errstate(all="ignore"):
                step = (rows[second] - rows[first]) / largest * (growth / largest)
                grad[first] += step
                grad[second] -= step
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

    def summarise(self, values: Any, sizes: Floats, shift: float) -> tuple[Scalar, Array]:
        weight = self.temperature / _BASE_TEMPERATURE * self.lamda
        xp, share = namespace(values), weight / len(sizes)
        # Every similarity is at most 1, so this is at most e times the number of rows.
        others = xp.exp(values[1] + shift)
        sums = others + upload(sizes, values)
        slopes = xp.zeros_like(values)
        slopes[1] = others / sums * share
        return summed(xp.log(sums)) * share, slopes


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

    def summarise(self, values: Any, sizes: Floats, shift: float) -> tuple[Scalar, Array]:
        xp, c = namespace(values), self.temperature / _BASE_TEMPERATURE
        terms = np.array([sizes - 1, len(sizes) - sizes])
        shifts = upload(shift * terms, values)
        sums = values + shifts  # P and Q
        if self.is_cf:
            weights = (sizes > 1) / (sizes - 1).clip(1) / max((sizes > 1).sum(), 1)
            slopes = upload(c * self.lamda * np.array([0 * weights, weights]), values)
            return summed(sums[1] * slopes[1]), slopes
        # Between far classes an RBF sum underflows, and its row would be left out.
        may_underflow = self.metric == "rbf" and sums.dtype != xp.float64
        if may_underflow and known_to_fail(sums < upload(1e-25 * terms, sums)):
            raise NeedsFloat64
        # The farthest pair's similarity is 0, and must not pass for positive through rounding.
        is_nonzero = abs(sums) > 16 * xp.finfo(sums.dtype).eps * shifts
        ratios = self.lamda * sums[0] / sums[1]
        is_defined = is_nonzero[0] & is_nonzero[1] & (ratios > 0)
        count = is_defined.sum(dtype=sums.dtype)
        weight = -c / (count + (count == 0))
        slopes = xp.where(is_defined, weight / sums, 0)
        slopes[1] *= -1
        return summed(weight * xp.log(xp.where(is_defined, ratios, 1))), slopes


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
