"""Figures from the classes' means and covariances, each less the bias of a small sample.

A class of one row gives NaN throughout.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from simkernels.backends.closed_forms import sum_by_class
from simkernels.batch import Batch, Groups
from simkernels.ops import pairwise_distances

_CHUNK_ROWS = 2048
_MIN_POOLED_ROWS = 30


@dataclass(frozen=True)
class Moments:
    groups: Groups
    counts: Tensor  # [K]
    classes: Tensor  # [n]
    means: Tensor  # [K, d]
    residuals: Tensor  # [n, d], scaled by sqrt(n / (n - 1)) to have the class's true covariance

    @classmethod
    def of(cls, batch: Batch) -> "Moments":
        groups = batch.groups
        counts = torch.from_numpy(groups.counts).double()
        classes = torch.from_numpy(groups.classes())
        # From each class's first row, so that equal rows leave residuals of exactly zero.
        origins = batch.rows[groups.offsets[:-1]]
        residuals = batch.rows - origins[classes]
        shifts = sum_by_class(residuals, groups) / counts[:, None]
        residuals -= shifts[classes]
        residuals *= (counts / (counts - 1).clamp(min=1)).sqrt()[classes, None]
        return cls(groups, counts, classes, origins + shifts, residuals)

    def class_means(self, values: Tensor) -> Tensor:
        """[K]: the mean of a value [n] of the residuals."""
        means = sum_by_class(values[:, None], self.groups)[:, 0] / self.counts
        return means.masked_fill(self.counts < 2, torch.nan)

    def variances(self) -> Tensor:
        """[K]: the trace of each class's covariance."""
        return self.class_means(self.residuals.norm(dim=1).square())

    def dimensions(self) -> Tensor:
        """[K]: tr(C)^2 / tr(C^2), from estimates of both that are unbiased for Gaussian rows."""
        blocks = self.residuals.split(self.groups.counts.tolist())
        grams = (b @ b.T if len(b) < b.shape[1] else b.T @ b for b in blocks)
        squared, of_square = torch.tensor([(g.trace() ** 2, g.square().sum()) for g in grams]).T
        free = self.counts - 1
        divisor = (free * of_square - squared).clamp(min=0)
        ratio: Tensor = ((free + 1) * squared - 2 * of_square) / divisor
        return ratio.clamp(1, self.residuals.shape[1]).nan_to_num(0.0)


def separations(means: Tensor, variances: Tensor, counts: Tensor) -> Tensor:
    """[K, K]: squared distances between the true means. A sample mean strays by variance / n."""
    strays = variances / counts
    return (pairwise_distances(means, squared=True) - strays - strays[:, None]).clamp(min=0)


def mahalanobis_separations(moments: Moments) -> Tensor:
    """[K, K]: squared separation of two means, in units of the two classes' own variance.

    A small class cannot give a d x d covariance. So the covariance pooled over all classes picks
    the direction that separates a pair, and each class gives only its variance along that.
    """
    means, residuals, inflation = _whiten(moments)
    variances = moments.class_means(residuals.norm(dim=1).square() * inflation)
    # [a, b]: a's variance along means[b] - means[a]
    along = means.new_zeros(len(means), len(means))
    chunks = (part.split(_CHUNK_ROWS) for part in (residuals, inflation, moments.classes))
    for rows, factors, classes in zip(*chunks, strict=True):
        shadows = (rows * factors[:, None]) @ means.T
        along.index_add_(0, classes, (shadows - shadows.gather(1, classes[:, None])).square_())
    along /= moments.counts[:, None]
    gaps = separations(means, variances, moments.counts)
    variance = (along + along.T) / 2 / pairwise_distances(means, squared=True)
    return torch.where(gaps == 0, 0.0, gaps / variance)


def _whiten(moments: Moments) -> tuple[Tensor, Tensor, Tensor]:
    """Means [K, d] and residuals [n, d] under the pooled covariance, and 1 / (1 - leverage) [n].

    Whitening fits the rows that it was made from too well. By Sherman and Morrison, the last
    factor gives what a row would show had it been left out.
    """
    width, free = moments.means.shape[1], moments.counts - 1
    # Each class counts alike once it has rows enough, so that a large one does not set the metric.
    shares = free.clamp(max=max(width, _MIN_POOLED_ROWS))
    weights = (shares / moments.counts)[moments.classes]  # [n]
    scatter = moments.residuals.T @ (moments.residuals * weights[:, None])
    means = moments.means - moments.means.mean(dim=0)
    # The ridge follows each column's own scale, and fades as the rows outnumber the columns. It is
    # larger for a heavy-tailed column, such as a rarely lit pixel, whose few rows would rule.
    kurtosis = weights.sum() * (weights @ moments.residuals.pow(4)) / scatter.diagonal().square()
    scales = scatter.diagonal() * (kurtosis / 3).nan_to_num(1.0, 1.0).clamp(min=1)
    scales += 1e-6 * means.square().sum(dim=0)
    scatter.diagonal().add_(torch.where(scales > 0, scales * width / free.sum(), 1.0))
    upper = torch.linalg.cholesky(scatter, upper=True)
    means, residuals = (
        torch.linalg.solve_triangular(upper, rows, upper=True, left=False)
        for rows in (means, moments.residuals)
    )
    leverage = residuals.norm(dim=1).square() * (shares / free.clamp(min=1))[moments.classes]
    return means.contiguous(), residuals, 1 / (1 - leverage)
