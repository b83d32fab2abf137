"""Small multi-view data, and a classifier that learns it in a moment."""

import numpy as np

from simkernels.ciml import CIMLClassifier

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
