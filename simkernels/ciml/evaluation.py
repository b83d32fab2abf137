"""Scores over repeated splits, and the paper's variants of the model."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, precision_recall_fscore_support
from sklearn.model_selection import train_test_split

from simkernels.ciml.classifier import CIMLClassifier
from simkernels.ciml.loading import Views
from simkernels.files.arrays import Array, Matrix

TEST_SHARE = 0.2

#: Table V, then the network without what held-out rows add to it, and with no term but the first.
ABLATIONS: dict[str, dict[str, float]] = {
    "no common loss (CIML-v1)": {"beta3": 0.0},
    "no unique loss (CIML-v2)": {"beta4": 0.0},
    "the network alone": {"holdout": 0.0},
    "cross-entropy alone": {"holdout": 0.0, "beta3": 0.0, "beta4": 0.0},
}

#: Figures 2, 3 and 4: two settings each, with their values.
SWEEPS: dict[str, dict[str, tuple[float, ...]]] = {
    "compression": dict.fromkeys(("beta1", "beta2"), (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)),
    "weights": {"beta3": (1.0, 10.0, 100.0, 1000.0), "beta4": (0.001, 0.01, 0.1, 1.0)},
    "dimensions": dict.fromkeys(("common_dim", "unique_dim"), (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class Split:
    """The views and the labels of each side."""

    train: tuple[list[Matrix], Array]
    test: tuple[list[Matrix], Array]
    seed: int


def make_split(views: list[Matrix], labels: Array, seed: int) -> Split:
    """A stratified 80/20 split. A class of one sample goes to the training side."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    alone, classes = sizes[codes] == 1, int((sizes > 1).sum())
    if classes < 2:
        raise ValueError("To evaluate, at least two classes need two samples or more.")
    rows = np.flatnonzero(~alone)
    tested = max(classes, round(TEST_SHARE * len(rows)))
    train, test = train_test_split(rows, test_size=tested, stratify=codes[rows], random_state=seed)
    sides = np.concatenate([train, np.flatnonzero(alone)]), test
    training, testing = (([view[side] for view in views], labels[side]) for side in sides)
    return Split(training, testing, seed)


def fit(model: Any, split: Split, watch: bool = False) -> Any:
    """A fitted copy of `model`. CIML takes the split's seed, and may `watch` its test accuracy."""
    if isinstance(model, CIMLClassifier):
        seeded = clone(model).set_params(random_state=split.seed)
        return seeded.fit(*split.train, split.test if watch else None)
    return clone(model).fit(*split.train)


def score(fitted: Any, split: Split) -> dict[str, float]:
    """Accuracy, and macro precision and F1, in %. For CIML, also its mean confidence in %,
    and the mean CKA between those of its parts that are not empty.
    """
    views, labels = split.test
    guesses = fitted.predict(views)
    precision, _, f1, _ = precision_recall_fscore_support(
        labels, guesses, average="macro", zero_division=0.0
    )
    shares = {"accuracy": accuracy_score(labels, guesses), "precision": precision, "F1": f1}
    scores = {name: 100 * float(share) for name, share in shares.items()}
    if isinstance(fitted, CIMLClassifier):
        z = fitted.transform(views)
        pairs = combinations((z[:, span] for span in fitted.parts_.values() if z[:, span].any()), 2)
        scores["confidence"] = 100 * float(fitted.predict_proba(views).max(axis=1).mean())
        scores["CKA"] = float(np.mean([linear_cka(a, b) for a, b in pairs] or 0))
    return scores


def linear_cka(a: Array, b: Array) -> float:
    """1 for representations alike up to rotation and scale, and 0 for uncorrelated ones."""
    a, b = (x - x.mean(axis=0, dtype=np.float64) for x in (a, b))
    scale = np.linalg.norm(a.T @ a) * np.linalg.norm(b.T @ b)
    return float(np.linalg.norm(a.T @ b) ** 2 / scale) if scale else 0.0


def spread(trials: list[dict[str, float]], name: str) -> str:
    """The mean and the standard deviation of one score."""
    values = [trial[name] for trial in trials if name in trial]
    if not values:
        return ""
    form = ".2f" if name == "CKA" else ".1f"
    deviation = f" ± {np.std(values, ddof=1):{form}}" if len(values) > 1 else ""
    return f"{np.mean(values):{form}}{deviation}"


def digit_views() -> Views:
    """scikit-learn's 8 × 8 digits as three views: each half's pixels, and the ink in each line."""
    digits = load_digits()
    top, bottom = np.split(digits.data, 2, axis=1)
    profiles = np.hstack([digits.images.sum(axis=1), digits.images.sum(axis=2)])
    names = ["top", "bottom", "profiles"]
    return Views([top, bottom, profiles], digits.target, None, names, [None] * 3)
