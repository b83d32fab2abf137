"""Logistic regression on all views, which is one of the votes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import rel_entr
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from simkernels.ciml.samples import Samples, joined, unit_views
from simkernels.files.arrays import Array, Matrix

# scikit-learn's alpha, for views of unit length.
PENALTY = 1 / 3
# A column's classes are counted with this many rows of all classes, so a rare one stands out less.
PRIOR_ROWS = 10
EMPHASIS_POWER = 0.35


@dataclass(frozen=True)
class Linear:
    """W is the number of columns of all scaled views."""

    emphasis: Array  # [W]: the weight of a sparse view's column, before its rows are normalised
    slopes: Array  # [W, K] float32
    intercepts: Array  # [K]
    usual: Array  # [V, K]: what each view adds to the logits on average, and so when it is missing

    @classmethod
    def fit(cls, samples: Samples, labels: Array, weights: Array, classes: int) -> Linear:
        targets = sparse.csr_array((weights, labels, np.arange(len(labels) + 1)))
        emphasis = np.concatenate([_emphasis(view, targets) for view in unit_views(samples)])
        views = _emphasised(samples, emphasis)
        # L-BFGS would hold 25 copies of the slopes, which is too much for wide sparse views.
        model = LogisticRegression(alpha=PENALTY, solver="newton-cg")
        with warnings.catch_warnings():  # A rough optimum votes as well as an exact one.
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "(?i).*(line search|unique classes)")
            model.fit(joined(views), labels, weights)
        slopes, intercepts = np.zeros((len(emphasis), classes), np.float32), np.zeros(classes)
        fitted = model.classes_[-len(model.coef_) :]  # Of two classes, only the second has slopes.
        slopes[:, fitted], intercepts[fitted] = model.coef_.T, model.intercept_
        pairs = zip(views, _by_view(slopes, samples), strict=True)
        totals = np.array([view.sum(axis=0) @ own for view, own in pairs])
        usual = totals / samples.present.sum(axis=1, keepdims=True).clip(min=1)
        return cls(emphasis, slopes, intercepts, usual)

    def fits(self, views: int, columns: int, classes: int) -> bool:
        shapes = [(columns,), (columns, classes), (classes,), (views, classes)]
        return [part.shape for part in vars(self).values()] == shapes

    def __call__(self, samples: Samples) -> Array:
        logits = joined(_emphasised(samples, self.emphasis)).astype(np.float64) @ self.slopes
        return np.asarray(logits + self.intercepts + ~samples.present.T @ self.usual)


def _emphasis(view: Matrix, targets: Matrix) -> Array:
    """Grows with the divergence of the classes of a column's rows from those of all rows."""
    if not sparse.issparse(view):
        return np.ones(view.shape[1], np.float32)
    overall = targets.sum(axis=0) / targets.sum()
    by_sign = np.array([(marks.T @ targets).toarray() for marks in (view > 0, view < 0)])
    counts = by_sign + PRIOR_ROWS * overall  # [2, columns, K]
    divergences = rel_entr(counts / counts.sum(axis=2, keepdims=True), overall).sum(axis=2)
    return np.asarray((divergences.max(axis=0) + 1e-4) ** EMPHASIS_POWER, np.float32)


def _emphasised(samples: Samples, emphasis: Array) -> list[Matrix]:
    views = [
        normalize(view @ sparse.diags_array(own)) if sparse.issparse(view) else view
        for view, own in zip(samples.views, _by_view(emphasis, samples), strict=True)
    ]
    return unit_views(replace(samples, views=views))


def _by_view(by_column: Array, samples: Samples) -> list[Array]:
    return np.split(by_column, np.cumsum([view.shape[1] for view in samples.views])[:-1])
