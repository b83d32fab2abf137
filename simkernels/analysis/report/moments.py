"""Figures from the classes' means and covariances, each less the bias of a small sample.

A class of one row gives NaN throughout.
"""

import numpy as np
import torch
from torch import Tensor

from simkernels.analysis.report.inputs import LabelledRows, in_pieces
from simkernels.backends.closed_forms import sum_by_class
from simkernels.batch import Integers
from simkernels.ops import pairwise_distances, pairwise_similarity
from simkernels.similarity import Dot

_MIN_POOLED_ROWS = 30


class Moments:
    """Two passes over the rows: for the means, and for all that is measured from them."""

    def __init__(self, rows: LabelledRows) -> None:
        self.rows = rows
        self.counts = torch.from_numpy(rows.groups.counts).double()  # [K]
        self.means = means_of(rows)  # [K, d]
        self.centre = self.means.median(dim=0).values  # [d]
        # Each class counts alike once it has rows enough, so that no large one sets the metric.
        self.shares = (self.counts - 1).clamp(max=max(rows.width, _MIN_POOLED_ROWS))  # [K]
        self.scatter = self.means.new_zeros(rows.width, rows.width)  # pooled by those shares
        self.squared_radii = self.means.new_empty(len(rows))  # of the residuals
        self._gram_squares = torch.zeros_like(self.counts)
        self._fourth_powers = self.means.new_zeros(rows.width)
        self._add_up()

    def residuals(self, places: Integers) -> Tensor:
        """Scaled by sqrt(n / (n - 1)), to have the class's true covariance."""
        classes = self.rows.classes[places]
        scales = (self.counts / (self.counts - 1).clamp(min=1)).sqrt()
        return self.rows.take(places).sub_(self.means[classes]).mul_(scales[classes, None])

    def class_means(self, values: Tensor) -> Tensor:
        """[K]: the mean of a value [n] of the residuals."""
        means = sum_by_class(values[:, None], self.rows.groups)[:, 0] / self.counts
        return means.masked_fill(self.counts < 2, torch.nan)

    def variances(self) -> Tensor:
        """[K]: the trace of each class's covariance."""
        return self.class_means(self.squared_radii)

    def dimensions(self) -> Tensor:
        """[K]: tr(C)^2 / tr(C^2), from estimates of both that are unbiased for Gaussian rows."""
        squared, of_square = (self.variances() * self.counts).square(), self._gram_squares
        free = self.counts - 1
        divisor = (free * of_square - squared).clamp(min=0)
        ratio: Tensor = ((free + 1) * squared - 2 * of_square) / divisor
        return ratio.clamp(1, self.rows.width).nan_to_num(0.0)

    def ridge(self, strength: float, capped: bool = False) -> Tensor:
        """[d], to add to the scatter's diagonal. It follows each column's own scale.

        It is larger for a heavy-tailed column, such as a rarely lit pixel, whose few rows would
        rule. Wrong labels also make heavy tails, in just the columns that tell classes apart. So
        a `capped` ridge is nowhere over the median column's.
        """
        kurtosis = self.shares.sum() * self._fourth_powers / self.scatter.diagonal().square()
        scales = self.scatter.diagonal() * (kurtosis / 3).nan_to_num(1.0, 1.0).clamp(min=1)
        scales += 1e-6 * (self.means - self.means.mean(dim=0)).square().sum(dim=0)
        if capped:
            scales.clamp_(max=scales[scales > 0].median())
        return torch.where(scales > 0, scales * strength, 1.0)

    def whitening(self, ridge: Tensor) -> Tensor:
        """[d, d]: the directions in which the scatter with this ridge is the identity."""
        lower = torch.linalg.cholesky(torch.diag(ridge).add_(self.scatter))
        identity = torch.eye(len(lower), dtype=lower.dtype)
        inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
        return inverse.contiguous()

    def _add_up(self) -> None:
        """A class's Gram matrix is taken on its smaller side. A d x d one serves the pool too."""
        groups, weights = self.rows.groups, self.shares / self.counts
        is_tall = groups.counts >= self.rows.width
        for own in np.flatnonzero(is_tall):
            gram = torch.zeros_like(self.scatter)
            for places in in_pieces(groups.members(np.array([own]))):
                gram += dots(self._noted_residuals(places).T)
            self._gram_squares[own] = gram.norm().square()
            self.scatter.addcmul_(gram, weights[int(own)])
        short = np.flatnonzero(~is_tall)
        # Several at once, since each update of the scatter takes d^2 however few rows it has.
        batches = groups.counts[short].cumsum() // self.rows.width
        for batch in np.unique(batches):
            classes = short[batches == batch]
            places = groups.members(classes)
            residuals = self._noted_residuals(places)
            blocks = residuals.split(groups.counts[classes].tolist())
            for index, block in zip(classes.tolist(), blocks, strict=True):
                self._gram_squares[index] = dots(block).square().sum()
            self.scatter += dots(residuals.mul_(weights.sqrt()[self.rows.classes[places], None]).T)

    def _noted_residuals(self, places: Integers) -> Tensor:
        residuals = self.residuals(places)
        squares = residuals.square()
        self.squared_radii[places] = squares.sum(dim=1)
        weights = (self.shares / self.counts)[self.rows.classes[places]]
        self._fourth_powers += weights @ squares.square_()
        return residuals


def means_of(rows: LabelledRows) -> Tensor:
    # From each class's first row, so that equal rows leave residuals of exactly zero.
    origins = rows.take(rows.groups.offsets[:-1])
    sums = torch.zeros_like(origins)
    for places in rows.pieces():
        classes = rows.classes[places]
        sums.index_add_(0, classes, rows.take(places).sub_(origins[classes]))
    return origins + sums / torch.from_numpy(rows.groups.counts)[:, None]


def dots(x: Tensor, y: Tensor | None = None) -> Tensor:
    """x @ y.T. Of x with itself, our kernel takes only half."""
    return pairwise_similarity(x, y, similarity=Dot())


def separations(means: Tensor, variances: Tensor, counts: Tensor) -> Tensor:
    """[K, K]: squared distances between the true means. A sample mean strays by variance / n."""
    strays = variances / counts
    return (pairwise_distances(means, squared=True) - strays - strays[:, None]).clamp(min=0)


def mahalanobis_separations(moments: Moments) -> Tensor:
    """[K, K]: squared separation of two means, in units of the two classes' own variance.

    A small class cannot give a d x d covariance. So the covariance pooled over all classes picks
    the direction that separates a pair, and each class gives only its variance along that.
    """
    rows, free = moments.rows, moments.counts - 1
    # The ridge fades as the rows outnumber the columns.
    directions = moments.whitening(moments.ridge(rows.width / float(free.sum())))
    means = dots(moments.means - moments.means.mean(dim=0), directions)
    weights = moments.shares / free.clamp(min=1)
    squared_radii = torch.empty_like(moments.squared_radii)
    # [a, b]: a's variance along means[b] - means[a]
    along = means.new_zeros(len(means), len(means))
    for places in rows.pieces():
        residuals, classes = dots(moments.residuals(places), directions), rows.classes[places]
        squares = residuals.square().sum(dim=1)
        # Whitening fits the rows that it was made from too well. By Sherman and Morrison, this
        # factor gives what a row would show had it been left out.
        inflation = 1 / (1 - squares * weights[classes])
        squared_radii[places] = squares * inflation
        shadows = dots(residuals, means).mul_(inflation[:, None])
        along.index_add_(0, classes, (shadows - shadows.gather(1, classes[:, None])).square_())
    along /= moments.counts[:, None]
    gaps = separations(means, moments.class_means(squared_radii), moments.counts)
    variance = (along + along.T) / 2 / pairwise_distances(means, squared=True)
    return torch.where(gaps == 0, 0.0, gaps / variance)
