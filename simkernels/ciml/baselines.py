"""Standard classifiers of the joined views, for CIML to be compared with.

Each gets CIML's own scaling, and is tuned by cross-validation within the training rows.
"""

import math
import warnings
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin, clone
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from simkernels.ciml import inputs
from simkernels.ciml.predictor import Intake
from simkernels.ciml.samples import joined, unit_views
from simkernels.ciml.scaling import is_mostly_zeros
from simkernels.files.arrays import Array, Matrix

LINEAR, SVM, TREES, BOOSTING = "logistic regression", "RBF SVM", "extra trees", "gradient boosting"
# The SVM holds the similarity of every pair of training rows.
MOST_SVM_ROWS = 12_000
# As multiples of 1 / the mean squared distance between two rows.
GAMMAS = (0.1, 0.5, 2.0, 4.0)
SVM_COSTS = (1.0, 3.0, 10.0, 100.0)
# As multiples of the rows' total variance.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.001)
TREES_TO_TUNE, TREES_TO_PREDICT = 100, 500
MOST_FOREST_BYTES = 2**31
DEPTHS, MOST_ROUNDS = (3, 6), 200
FOLDS, MOST_ROWS_TO_TUNE = 3, 12_000


class JoinedViews(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A missing view gets the training mean, or zeros if it is sparse."""

    def fit(self, views: list[Matrix], labels: Any = None) -> Self:
        views = inputs.separate(views, None)[0]
        self.intake_ = Intake.fit(views, list(map(is_mostly_zeros, views)))
        return self

    def transform(self, views: list[Matrix]) -> Matrix:
        samples = self.intake_(inputs.separate(views, None)[0])
        if not any(map(sparse.issparse, samples.views)):
            return joined(samples.views)
        rows = joined(unit_views(samples))
        # The trees take no 64-bit indices.
        rows.indices, rows.indptr = rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
        return rows


class _Tuned(ClassifierMixin, BaseEstimator, ABC):  # type: ignore[misc]
    @abstractmethod
    def tuned(self, rows: Matrix, labels: Array) -> Any:
        """The best estimator, not yet fitted."""

    def fit(self, rows: Matrix, labels: Array) -> Self:
        with warnings.catch_warnings():  # The weakest penalties converge slowly, and seldom win.
            warnings.simplefilter("ignore", ConvergenceWarning)
            self.best_ = self.tuned(rows, labels).fit(rows, labels)
        return self

    def predict(self, rows: Matrix) -> Any:
        return self.best_.predict(rows)


class TunedLinear(_Tuned):
    def tuned(self, rows: Matrix, labels: Array) -> Any:
        alphas = np.array(PENALTIES) * _total_variance(rows)
        return _best(LogisticRegression(max_iter=300), {"alpha": alphas}, rows, labels)


class TunedTrees(_Tuned):
    def tuned(self, rows: Matrix, labels: Array) -> Any:
        trees = ExtraTreesClassifier(TREES_TO_TUNE, random_state=0)
        options = ["log2", "sqrt", min(rows.shape[1], 3 * round(rows.shape[1] ** 0.5))]
        best = _best(trees, {"max_features": options}, rows, labels)
        # A full tree has two nodes a row, and a node holds 8 numbers and one for each class.
        size = TREES_TO_PREDICT * 2 * len(labels) * 8 * (8 + len(np.unique(labels)))
        leaf = math.ceil(size / MOST_FOREST_BYTES)
        return best.set_params(n_estimators=TREES_TO_PREDICT, min_samples_leaf=leaf)


class TunedBoosting(_Tuned):
    """The depth and the number of rounds come from one fold, since each fit is slow."""

    def tuned(self, rows: Matrix, labels: Array) -> Any:
        if sparse.issparse(rows):  # The faster estimator takes only dense rows.
            model, rounds = GradientBoostingClassifier(max_features="sqrt"), "n_estimators"
        else:
            model, rounds = HistGradientBoostingClassifier(early_stopping=False), "max_iter"
            leaf = int(np.clip(len(labels) // 20, 1, 20))
            model.set_params(max_features=0.2, l2_regularization=1.0, min_samples_leaf=leaf)
        model.set_params(learning_rate=0.1, random_state=0, **{rounds: MOST_ROUNDS})
        train, test = _folds(labels)[0]
        scores = {}
        for depth in DEPTHS:
            model.set_params(max_depth=depth).fit(rows[train], labels[train])
            for count, guesses in enumerate(model.staged_predict(rows[test]), start=1):
                scores[count, depth] = np.mean(guesses == labels[test])
        count, depth = max(scores, key=lambda key: (scores[key], key))
        return clone(model).set_params(max_depth=depth, **{rounds: count})


class TunedSVM(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """One precomputed matrix serves every C and fold, several times faster than SVC's own."""

    def fit(self, rows: Matrix, labels: Array) -> Self:
        self.rows_ = rows
        folds = _folds(labels)
        searches = {
            gamma: GridSearchCV(SVC(kernel="precomputed"), {"C": SVM_COSTS}, cv=folds).fit(
                rbf_kernel(rows, gamma=gamma), labels
            )
            for gamma in np.array(GAMMAS) / (2 * _total_variance(rows))
        }
        self.gamma_, self.search_ = max(searches.items(), key=lambda item: item[1].best_score_)
        return self

    def predict(self, rows: Matrix) -> Any:
        return self.search_.predict(rbf_kernel(rows, self.rows_, gamma=self.gamma_))


def _total_variance(rows: Matrix) -> float:
    return float(((rows**2).mean(axis=0) - rows.mean(axis=0) ** 2).clip(min=0).sum()) or 1.0


def _best(model: Any, grid: dict[str, Any], rows: Matrix, labels: Array) -> Any:
    search = GridSearchCV(model, grid, cv=_folds(labels), refit=False).fit(rows, labels)
    return model.set_params(**search.best_params_)


def _folds(labels: Array) -> list[tuple[Array, Array]]:
    """Folds that each train on two classes or more. Too few rows are scored on themselves."""
    chosen = np.sort(np.random.default_rng(0).permutation(len(labels))[:MOST_ROWS_TO_TUNE])
    can_stratify = np.unique(labels[chosen], return_counts=True)[1].min() >= FOLDS
    count = min(FOLDS, len(chosen))
    splitter = (StratifiedKFold if can_stratify else KFold)(count, shuffle=True, random_state=0)
    folds = [(chosen[a], chosen[b]) for a, b in splitter.split(chosen, labels[chosen])]
    everything = np.arange(len(labels))
    return [fold for fold in folds if len(set(labels[fold[0]])) > 1] or [(everything, everything)]


def baselines(samples: int) -> dict[str, Any]:
    """Estimators of a list of views, by name."""
    models = {
        LINEAR: TunedLinear(),
        SVM: TunedSVM(),
        TREES: TunedTrees(),
        BOOSTING: TunedBoosting(),
        "commonest class": DummyClassifier(),
    }
    if samples > MOST_SVM_ROWS:
        del models[SVM]
    return {name: make_pipeline(JoinedViews(), model) for name, model in models.items()}
