"""Small multi-view data, and a classifier that learns it in a moment."""

import numpy as np
import pytest
from scipy import sparse

from simkernels.ciml import CIMLClassifier, baselines

TINY = {
    "hidden_sizes": (8,),
    "classifier_size": 8,
    "common_dim": 2,
    "unique_dim": 2,
    "epochs": 12,
    "batch_size": 32,
    "learning_rate": 0.05,
    "random_state": 0,
}


def tiny(**changes):
    return CIMLClassifier(**TINY | changes)


def blobs(rows=60, sizes=(3, 3, 4), seed=0):
    """Three classes, far apart in every view. View v is high in column (class + v) % 3."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % 3
    views = [6 * np.eye(size)[(labels + v) % 3] for v, size in enumerate(sizes)]
    return [view + rng.normal(size=view.shape) for view in views], labels


def words(rows=60, width=300, seed=0):
    """Sparse counts for the labels of `blobs`. A row has 8 words, and half are its class's own."""
    rng = np.random.default_rng(seed)
    own = 10 * (np.arange(rows) % 3)[:, None] + rng.integers(10, size=(rows, 4))
    columns = np.hstack([own, rng.integers(30, width, size=(rows, 4))]).ravel()
    places = np.arange(rows).repeat(8), columns
    return sparse.csr_array((np.ones(len(columns)), places), (rows, width))


@pytest.fixture
def few_trees(monkeypatch):
    for name in ("TREES_TO_TUNE", "TREES_TO_PREDICT", "MOST_ROUNDS"):
        monkeypatch.setattr(baselines, name, 10)
