"""From each view's code to parts that are what their names say.

The label terms push all that they can through the network's C, shared or not. So after training,
the common part is taken along the directions on which the views' codes agree, by generalised
canonical correlation. A view's unique part is what the common part leaves of its code. Only
held-out rows can tell how many directions are real, since on training rows even noise agrees.

G is the width of a view's code, C that of the common part and U that of a unique one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from simkernels.ciml.training import Encoded
from simkernels.files.arrays import Array

# Of a covariance's mean variance, added before it is inverted.
RIDGE = 0.01
# A direction is common if what the views share explains more of it than what they do not.
LEAST_CORRELATION = 0.5
LEAST_STANDARD_ERRORS = 3.0
# A unique part always keeps the directions with this share of its first one's score.
LEADING_SHARE = 0.5
# The accuracy that the unique parts may give up together, to be rid of their other directions.
TOLERANCE = 0.005


@dataclass(frozen=True)
class Separation:
    """Columns beyond a part's rank are 0."""

    means: Array  # [V, 1, G]
    to_common: Array  # [V, G, C]
    from_common: Array  # [V, C, G]
    to_unique: Array  # [V, G, U]

    @classmethod
    def fit(cls, encoded: Encoded, widths: tuple[int, int], ranks: Sequence[int]) -> Separation:
        """`widths` is (C, U). `ranks` has the common part's, and the least of each unique part."""
        has = encoded.present[..., None]
        counts = has.sum(axis=1, keepdims=True).clip(min=1)
        means = (encoded.codes * has).sum(axis=1, keepdims=True) / counts
        centred = (encoded.codes - means) * has
        to_common = _agreeing_directions(centred, encoded.present, widths[0])
        to_common[..., ranks[0] :] = 0
        to_common /= _or_one(_common(centred @ to_common, has).std(axis=0))
        common = _common(centred @ to_common, has)
        from_common, to_unique = [], []
        for view, rows in enumerate(encoded.present):
            codes = centred[view, rows]
            from_common.append(np.linalg.pinv(common[rows], 1e-6) @ codes)
            rest = codes - common[rows] @ from_common[-1]
            scores, axes = _plainest_directions(rest, encoded.linear[view, rows])
            kept = (np.arange(len(axes)) < ranks[1 + view]) | (scores > LEADING_SHARE * scores[0])
            to_unique.append((axes * kept)[:, : widths[1]])
        return cls(means, to_common, np.array(from_common), np.array(to_unique))

    def fits(self, views: int, common: int, unique: int) -> bool:
        code = common + unique
        shapes = [(1, code), (code, common), (common, code), (code, unique)]
        return [part.shape for part in vars(self).values()] == [(views, *s) for s in shapes]

    def __call__(self, encoded: Encoded) -> Array:
        """Z, [n, C + V * U]."""
        has = encoded.present[..., None]
        common = _common(self._variates(encoded), has)
        unique = (encoded.codes - self.means - common @ self.from_common) @ self.to_unique * has
        return np.hstack([common, *unique])

    def _variates(self, encoded: Encoded) -> Array:
        """[V, n, C]: each view's share of the common part."""
        return np.asarray(
            (encoded.codes - self.means) @ self.to_common * encoded.present[..., None]
        )

    def agreed(self, held_out: Encoded) -> int:
        """On how many of the common directions the views of these rows agree."""
        variates, has = self._variates(held_out), held_out.present.astype(float)
        pairs = ~np.eye(len(has), dtype=bool)
        # Each pair of views is compared on the rows that have both.
        both = (has @ has.T)[..., None]
        sums, squares = (np.einsum("vnc,wn->vwc", x, has) for x in (variates, variates**2))
        means = sums / _or_one(both)
        products = np.einsum("vnc,wnc->vwc", variates, variates) - sums * means.swapaxes(0, 1)
        squares = (squares - sums * means).clip(min=0)
        scales = np.sqrt(squares * squares.swapaxes(0, 1))
        correlations = products[pairs].sum(axis=0) / _or_one(scales[pairs].sum(axis=0))
        # By Fisher's transform, which keeps it below 1 on few rows.
        chance = np.tanh(LEAST_STANDARD_ERRORS / np.sqrt(_or_one((has.sum(axis=0) > 1).sum() - 3)))
        return int((correlations > max(LEAST_CORRELATION, chance)).sum())


def choose_ranks(
    training: tuple[Encoded, Array], held_out: tuple[Encoded, Array], widths: tuple[int, int]
) -> list[int]:
    """The common part's rank, and the fewest directions that the label needs of each view."""
    ranks = [widths[0]] + [widths[1]] * len(training[0].present)
    ranks[0] = Separation.fit(training[0], widths, ranks).agreed(held_out[0])
    separation = Separation.fit(training[0], widths, ranks)
    probe = _Discriminant(separation(training[0]), training[1])
    z, labels = separation(held_out[0]), held_out[1]

    def accuracy(unique_ranks: list[int]) -> float:
        unique = np.arange(widths[1]) < np.array(unique_ranks)[:, None]
        return probe.accuracy(z, labels, np.append(np.ones(widths[0], bool), unique))

    enough = accuracy(ranks[1:]) - TOLERANCE
    steps = [0, *np.unique(np.geomspace(1, widths[1], 10).round().astype(int)).tolist()]
    # All views shrink together first, or the last would have to make up for the others.
    alike = next(rank for rank in steps if accuracy([rank] * len(ranks[1:])) >= enough)
    unique = [alike] * len(ranks[1:])
    for view in range(len(unique)):
        trials = ([*unique[:view], rank, *unique[view + 1 :]] for rank in steps)
        unique = next(trial for trial in trials if accuracy(trial) >= enough)
    return [ranks[0], *unique]


def principal_axes(centred: Array) -> tuple[Array, Array]:
    """The variances, largest first, and their axes as columns."""
    variances, axes = np.linalg.eigh(centred.T @ centred / max(len(centred), 1))
    return variances[::-1].clip(min=0), axes[:, ::-1]


class _Discriminant:
    """Linear discriminant analysis on any subset of the columns, from one pass over the rows."""

    def __init__(self, rows: Array, labels: Array) -> None:
        self.classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        self.means = np.array([rows[codes == code].mean(axis=0) for code in range(len(counts))])
        within = rows - self.means[codes]
        ridge = np.diag(_or_one(RIDGE * rows.var(axis=0)))
        self.covariance, self.priors = within.T @ within / len(rows) + ridge, np.log(counts)

    def accuracy(self, rows: Array, labels: Array, columns: Array) -> float:
        means = self.means[:, columns].T
        slopes = np.linalg.solve(self.covariance[np.ix_(columns, columns)], means)
        logits = rows[:, columns] @ slopes - (means * slopes).sum(axis=0) / 2 + self.priors
        return float(np.mean(self.classes[logits.argmax(axis=1)] == labels))


def _whitener(centred: Array, ridge: float = RIDGE) -> Array:
    variances, axes = principal_axes(centred)
    return np.asarray(axes / np.sqrt(_or_one(variances + ridge * variances.mean())))


def _plainest_directions(centred: Array, linear: Array) -> tuple[Array, Array]:
    """Scores and directions, first those that vary much and are most nearly linear in the view.

    A code also holds products of shared and private factors, from which the shared ones could be
    read. They vary as much as the private factors do, but no linear map of the view gives them.
    """
    linear = linear - linear.sum(axis=0) / max(len(linear), 1)
    whitener, basis = _whitener(centred, ridge=1.0), linear @ _whitener(linear)
    scores, axes = principal_axes(basis @ (basis.T @ centred @ whitener) / max(len(basis), 1))
    return scores, whitener @ axes


def _agreeing_directions(centred: Array, present: Array, width: int) -> Array:
    """[V, G, width], by falling correlation between the views."""
    whiteners = [_whitener(codes[rows]) for codes, rows in zip(centred, present, strict=True)]
    white = centred @ np.array(whiteners)
    between = np.hstack(list(white)).T @ np.hstack(list(white))
    between -= block_diag(*(white.swapaxes(1, 2) @ white))
    directions = np.linalg.eigh(between)[1][:, ::-1][:, :width]
    return np.asarray(np.array(whiteners) @ directions.reshape(len(centred), -1, width))


def _common(variates: Array, has: Array) -> Array:
    return np.asarray(variates.sum(axis=0) / has.sum(axis=0))


def _or_one(divisors: Array) -> Array:
    return np.where(divisors > 0, divisors, 1.0)
