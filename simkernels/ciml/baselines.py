"""Simple classifiers of the joined views, for CIML to be compared with."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from simkernels.ciml import inputs
from simkernels.ciml.scaling import Scaling
from simkernels.files.arrays import Array

SVM = "RBF SVM, tuned"
# The SVM holds the similarity of every pair of training rows.
MOST_SVM_ROWS = 12_000
# As multiples of 1 / the mean squared distance between two rows.
GAMMAS = (0.1, 0.5, 2.0)
COSTS = (1.0, 10.0, 100.0)
FOLDS = 3


class JoinedViews(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """CIML's own scaling, with the training mean for a missing view."""

    def fit(self, views: list[Array], labels: Any = None) -> Self:
        self.scalings_ = [Scaling.fit(view) for view in inputs.separate(views, None)[0]]
        return self

    def transform(self, views: list[Array]) -> Array:
        views = inputs.separate(views, None)[0]
        scaled = [scaling(view) for scaling, view in zip(self.scalings_, views, strict=True)]
        joined: Array = np.nan_to_num(np.hstack(scaled))
        return joined


class TunedSVM(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """C and gamma come from cross-validation within the training rows.

    One precomputed matrix serves every C and fold, which is several times faster than SVC's own.
    """

    def fit(self, rows: Array, labels: Array) -> Self:
        self.rows_ = rows
        unit = 1 / (2 * float(rows.var(axis=0).sum()) or 1.0)
        folds = _folds(labels)
        searches = {
            gamma: GridSearchCV(SVC(kernel="precomputed"), {"C": COSTS}, cv=folds).fit(
                rbf_kernel(rows, gamma=gamma), labels
            )
            for gamma in unit * np.array(GAMMAS)
        }
        self.gamma_, self.search_ = max(searches.items(), key=lambda item: item[1].best_score_)
        return self

    def predict(self, rows: Array) -> Any:
        return self.search_.predict(rbf_kernel(rows, self.rows_, gamma=self.gamma_))


def _folds(labels: Array) -> list[tuple[Array, Array]]:
    """Folds that each train on two classes or more. Too few rows are scored on themselves."""
    everything = np.arange(len(labels))
    can_stratify = np.unique(labels, return_counts=True)[1].min() >= FOLDS
    count = min(FOLDS, len(labels))
    splitter = (StratifiedKFold if can_stratify else KFold)(count, shuffle=True, random_state=0)
    folds = [fold for fold in splitter.split(everything, labels) if len(set(labels[fold[0]])) > 1]
    return folds or [(everything, everything)]


def baselines(samples: int) -> dict[str, Any]:
    """Estimators of a list of views, by name."""
    models = {
        SVM: TunedSVM(),
        "logistic regression": LogisticRegression(max_iter=1000),
        "commonest class": DummyClassifier(),
    }
    if samples > MOST_SVM_ROWS:
        del models[SVM]
    return {name: make_pipeline(JoinedViews(), model) for name, model in models.items()}
