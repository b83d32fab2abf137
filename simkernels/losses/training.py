"""The measures with the weights that training needs. docs/losses.md gives the reasons.

Below, n_c is the size of class c, and row i has the weight w_i = n_c ** -balance of its class.
"""

import math
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from simkernels import checks
from simkernels.backends.closed_forms import by_autograd, sum_by_class, widened
from simkernels.backends.contract import LogMean, PairWeights, Reduction, Volume
from simkernels.backends.precision import for_full_products
from simkernels.batch import Batch, Floats, Groups, Scalar, upload
from simkernels.losses.base import Loss
from simkernels.losses.log_mean import log_mean_between_classes
from simkernels.objectives.sides import Sides, joined
from simkernels.ops.logdet import logdet_total, singular, stack_logdets
from simkernels.ops.reductions import weighted_total
from simkernels.similarity import Kind, Phi, rbf

_SHARED_SETTINGS = {
    "variance_weight": checks.non_negative,
    "normalize": checks.flag,
    "balance": checks.fraction,
}


class _TrainingLoss(Loss):
    """A measure that separates the classes, plus a multiple of Var, which tightens them.

    Var is the mean of the classes' sample variances, each weighted by its rows' total weight.
    A class of one row has variance 0.
    """

    takes_columns = True

    # The factors of the measure and of variance_weight * Var. They give the gradient about the
    # size of SupCon's, so that one learning rate suits both.
    _scale: ClassVar[float]
    _pull: ClassVar[float]
    # Once the columns' mean class size is past this, both shrink as its square root grows.
    _size_limit: ClassVar[float] = math.inf
    _usual_balance: ClassVar[float]

    def __init__(self, variance_weight: float, normalize: bool, balance: float) -> None:
        super().__init__()
        self.variance_weight = variance_weight
        self.normalize = normalize
        self.balance = balance

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A loss that release 0.1.0 stored has no `balance`."""
        state = {"balance": self._usual_balance} | state
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    @property
    def unit_length(self) -> bool:
        return self.normalize

    @abstractmethod
    def measure(self, batch: Sides, columns: Groups, weights: Floats) -> Scalar:
        """The first term, from the classes of the columns, and w_i for each class of rows."""

    def _log_mean(self, reduction: Reduction, tau: object, column_power: float) -> LogMean | None:
        if not (self.normalize and isinstance(tau, float)):
            return None
        pull = self._pull * self.variance_weight
        return LogMean(
            reduction,
            rbf(tau).decay,
            self._scale,
            -self.balance,
            column_power,
            pull,
            self._size_limit,
        )

    def _size_factor(self, columns: Groups) -> float:
        return min(1.0, math.sqrt(self._size_limit * len(columns) / int(columns.counts.sum())))

    def _weights(self, classes: Groups) -> Floats:
        """Each class's w_i. Those of all rows sum to 1."""
        weights: Floats = classes.counts.astype(np.float64) ** -self.balance
        return weights / float(weights.dot(classes.counts))

    def evaluate(self, batch: Sides) -> Scalar:
        rows, columns = batch.row_classes, batch.column_classes
        if not (len(rows) and len(columns)):
            return 0.0
        weights = self._weights(rows)
        value = self.measure(batch, columns, weights)
        if not self.variance_weight:
            return value
        # A class's squared distances sum to 2 n (n - 1) times its variance.
        within = weights / np.maximum(columns.select(columns.counts, rows) - 1, 1)
        pull = self._pull * self.variance_weight * self._size_factor(columns)
        return value + self._within_classes(batch, Phi(Kind.SQUARED_DISTANCE, pull / 2), within)

    def _within_classes(self, batch: Sides, phi: Phi, weights: Floats) -> Scalar:
        return batch.weighted_total(phi, Reduction.SUM, PairWeights(weights))

    def _log_between(
        self, batch: Sides, columns: Groups, tau: float, reduction: Reduction, pairs: PairWeights
    ) -> Scalar:
        scale = self._scale * self._size_factor(columns)
        value = log_mean_between_classes(batch, rbf(tau), reduction, pairs, scale, self.normalize)
        batch.note_slope(-1 / tau, of_distances=True)
        return value


class GraphCutLoss(_TrainingLoss):
    """2.5 log(cut) + 100 variance_weight Var.

    The cut is the mean RBF similarity of two rows in different classes, weighted by w_i w_j.
    `balance` runs from 0, where all rows weigh the same, to 1, where all classes do.
    """

    learnable = "tau"
    settings: ClassVar = {"tau": checks.learnable, **_SHARED_SETTINGS}
    _scale, _pull = 2.5, 100.0
    _usual_balance = 0.5

    def __init__(
        self,
        tau: float | Tensor = 0.45,
        variance_weight: float = 0.05,
        normalize: bool = True,
        balance: float = _usual_balance,
    ) -> None:
        super().__init__(variance_weight, normalize, balance)
        self.tau = tau

    def recipe(self) -> LogMean | None:
        return self._log_mean(Reduction.SUM, self.tau, -self.balance)

    def measure(self, batch: Sides, columns: Groups, weights: Floats) -> Scalar:
        rows = batch.row_classes
        column_weights = weights if columns is rows else self._weights(columns)
        if len(rows) == len(columns) == 1 and rows.labels[0] == columns.labels[0]:
            return 0.0
        within = (weights * rows.counts).dot(columns.select(column_weights * columns.counts, rows))
        pairs = PairWeights(0.0, weights / (1 - within), column_weights)
        return self._log_between(batch, columns, float(self.tau), Reduction.SUM, pairs)


class FacilityLocationLoss(_TrainingLoss):
    """(1.5 log(cover) + 37.5 variance_weight Var) min(1, sqrt(128 / the mean class size)).

    The cover is the mean, over rows weighted by w_i and over the other classes, of the row's RBF
    similarity to its nearest row in that class. `balance` runs from 0, where all rows weigh the
    same, to 1, where all classes do.
    """

    learnable = "tau"
    settings: ClassVar = {"tau": checks.learnable, **_SHARED_SETTINGS}
    _scale, _pull = 1.5, 37.5
    # SupCon's gradient averages over a class, and so shrinks as it grows. A maximum's does not.
    _size_limit = 128.0
    _usual_balance = 0.4

    def __init__(
        self,
        tau: float | Tensor = 0.45,
        variance_weight: float = 0.1,
        normalize: bool = True,
        balance: float = _usual_balance,
    ) -> None:
        super().__init__(variance_weight, normalize, balance)
        self.tau = tau

    def recipe(self) -> LogMean | None:
        return self._log_mean(Reduction.MAX, self.tau, 0.0)

    def measure(self, batch: Sides, columns: Groups, weights: Floats) -> Scalar:
        rows = batch.row_classes
        others = (weights * rows.counts).dot(len(columns) - (rows.places_in(columns) >= 0))
        if not others:
            return 0.0
        pairs = PairWeights(0.0, weights, 1 / float(others))
        return self._log_between(batch, columns, float(self.tau), Reduction.MAX, pairs)


class LogDetLoss(_TrainingLoss):
    """3 (lam * the sum of f(C_c) - f(V)) + 33 variance_weight Var.

    f(A) = logdet(I + 8 / jitter * the sum over A of w_i z_i z_i^T), with the w_i of V summing to 1.
    With lam = 1 the first term is LogDet's total correlation. It costs O(N d min(N, d)).
    `balance` runs from 0, where all rows weigh the same, to 1, where all classes do.
    """

    settings: ClassVar = {"jitter": checks.positive, "lam": checks.non_negative, **_SHARED_SETTINGS}
    _scale, _pull = 3.0, 33.0
    _usual_balance = 0.4

    def __init__(
        self,
        jitter: float = 1.0,
        lam: float = 0.0,
        variance_weight: float = 0.2,
        normalize: bool = True,
        balance: float = _usual_balance,
    ) -> None:
        super().__init__(variance_weight, normalize, balance)
        self.jitter = jitter
        self.lam = lam

    def recipe(self) -> Volume | None:
        if self.lam or not self.normalize:
            return None
        pull = self._pull * self.variance_weight
        return Volume(8 / self.jitter, -self._scale, -self.balance, pull)

    def evaluate(self, batch: Sides) -> Scalar:
        """It is no sum over rows, so it takes all sets as one."""
        if not batch.others:
            return super().evaluate(batch)
        with joined([batch, *batch.others]) as everything:
            return super().evaluate(Sides([everything]))

    def measure(self, batch: Sides, columns: Groups, weights: Floats) -> Scalar:
        phi, roots = Phi(Kind.DOT), columns.select(np.sqrt(8 / self.jitter * weights), batch.groups)
        scales = upload(roots.repeat(batch.groups.counts)[:, None], batch.rows)
        scaled = Batch(batch.rows * scales, batch.groups, batch.grad)
        if batch.shard:
            value: Scalar = _logdet_of_shards(batch, scaled.rows, -self._scale)
        else:
            value = logdet_total(scaled.merged(), phi, 1.0, -self._scale)
        if self.lam:
            value += logdet_total(scaled, phi, 1.0, self._scale * self.lam)
        if batch.grad is not None:
            batch.grad.mul_(scales)  # it holds no other term yet
        return value

    def _within_classes(self, batch: Sides, phi: Phi, weights: Floats) -> Scalar:
        if not batch.shard:
            return super()._within_classes(batch, phi, weights)
        # No shard has the others' rows. But a class's pairs sum to 2 n times its rows' distances
        # to their mean, and that sum has no slope in the mean.
        rows, classes = batch.rows, batch.row_classes
        sums = widened(rows.new_zeros(len(classes), rows.shape[1]))
        sums[upload(batch.groups.places_in(classes), rows)] += sum_by_class(rows, batch.groups)
        means = (batch.total(sums) / upload(classes.counts[:, None], rows)).to(rows.dtype)
        centres = Batch(means, Groups.of_sizes(np.ones_like(classes.counts), classes.labels))
        own = PairWeights(classes.select(2 * classes.counts * weights, batch.groups))
        return batch.total(weighted_total(batch, centres, phi, Reduction.SUM, own))


def _logdet_of_shards(batch: Sides, rows: Tensor, weight: float) -> Tensor:
    """weight * logdet(I + Z^T Z), for the Z that has these rows of every shard."""
    wide = for_full_products(rows)
    gram = batch.total(wide.T @ wide).to(rows.dtype)[None]
    gram.diagonal(dim1=1, dim2=2).add_(1)
    inverse = None if batch.grad is None else torch.zeros_like(gram)
    logdet = partial(stack_logdets, complaint=lambda _: singular("the whole batch", 1.0))
    value = by_autograd(lambda gram: logdet(gram).sum(), gram, inverse)
    if batch.grad is not None and inverse is not None:
        batch.grad.add_(wide @ inverse[0].to(wide), alpha=2 * weight)
    return weight * value
