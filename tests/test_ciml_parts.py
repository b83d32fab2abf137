"""Planted factors land in the part of Z that is named for them, under the default settings."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from simkernels.ciml import CIMLClassifier

# The model learns from the first rows. A probe learns from the next, and is scored on the rest.
FITTED, PROBED, ROWS = 800, 1800, 2800
WIDTH, NOISE = 20, 0.3
FOUND_ACCURACY, MOST_OVER_CHANCE = 0.9, 0.1
FOUND_VARIANCE, MOST_STRAY_VARIANCE = 0.7, 0.1


def view_of(rng, *factors):
    """A random linear image of the factors, with noise. Classes count as their indicators."""
    columns = [np.eye(f.max() + 1)[f] if f.dtype.kind == "i" else f[:, None] for f in factors]
    mixed = sum(c @ rng.normal(size=(c.shape[1], WIDTH)) for c in columns)
    return mixed + NOISE * rng.normal(size=(ROWS, WIDTH))


def parts_of(views, labels):
    model = CIMLClassifier(random_state=0).fit([v[:FITTED] for v in views], labels[:FITTED])
    z = model.transform(views).astype(np.float64)
    return {name: z[:, span] for name, span in model.parts_.items()}


def probe(part, factor):
    """Accuracy for classes, and the share of the variance for a number."""
    model = LogisticRegression(max_iter=500) if factor.dtype.kind == "i" else LinearRegression()
    pipeline = make_pipeline(StandardScaler(), model)
    pipeline.fit(part[FITTED:PROBED], factor[FITTED:PROBED])
    return pipeline.score(part[PROBED:], factor[PROBED:])


def test_nothing_is_common_to_a_view_and_noise():
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=ROWS)
    parts = parts_of([view_of(rng, labels), rng.normal(size=(ROWS, WIDTH))], labels)
    assert probe(parts["common"], labels) < 1 / 10 + MOST_OVER_CHANCE
    assert probe(parts["unique_1"], labels) > FOUND_ACCURACY


def test_nothing_is_common_to_views_that_each_know_half_of_the_label():
    rng = np.random.default_rng(1)
    first, second = rng.integers(3, size=(2, ROWS))
    labels = 3 * first + second
    parts = parts_of([view_of(rng, first), view_of(rng, second)], labels)
    assert probe(parts["common"], labels) < 1 / 9 + MOST_OVER_CHANCE


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_each_factor_is_found_in_its_own_part_and_in_no_other(kind):
    rng = np.random.default_rng(2)
    if kind == "classes":
        factors = rng.integers(3, size=(3, ROWS))
        labels = np.array([9, 3, 1]) @ factors
        found, stray = FOUND_ACCURACY, 1 / 3 + MOST_OVER_CHANCE
    else:
        factors = rng.normal(size=(3, ROWS))
        labels = np.digitize(factors.sum(axis=0), [-1.2, 0, 1.2])
        found, stray = FOUND_VARIANCE, MOST_STRAY_VARIANCE
    shared, first, second = factors
    parts = parts_of([view_of(rng, shared, first), view_of(rng, shared, second)], labels)
    scores = np.array([[probe(part, factor) for factor in factors] for part in parts.values()])
    assert scores.diagonal().min() > found, scores
    assert scores[~np.eye(3, dtype=bool)].max() < stray, scores
